"""Findings as text for a terminal."""

from collections.abc import Callable, Sequence

from onnx_quant_prep.errors import printable
from onnx_quant_prep.measure.fidelity import EXACT_DB
from onnx_quant_prep.report.findings import Findings

# Within these speed-ups, the difference from float is the timing's noise.
_SLOWER = 0.97
_FASTER = 1.03
_LISTED_NODES = 10


def size(count: int) -> str:
    for unit, scale in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def decibel(value: float | None) -> str:
    return "" if value is None else "exact" if value >= EXACT_DB else f"{value:.1f} dB"


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e3:.0f} ms" if seconds >= 0.1 else f"{round(seconds * 1e3, 3):.3g} ms"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [list(map(printable, row)) for row in (header, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def speed(speedup: float) -> str:
    if speedup < _SLOWER:
        return f"{1 / speedup:.2f}× slower"
    return f"{speedup:.2f}×" if speedup > _FASTER else "as fast as float"


def verdict(found: Findings) -> str:
    if found.target_met is None:
        return "Accuracy was not measured: the recipe was repeated without samples."
    if not found.target_met:
        return f"Target not met: no model was confirmed at {found.target}."
    return f"Target met: {found.target}, on {counted(found.held_out_rows, 'held-out sample')}."


def headline(found: Findings) -> list[tuple[str, str, str]]:
    """A label, a figure and its context, for each thing that was measured. Targets come first."""
    measures: list[tuple[str, dict[str, float], float | None, Callable[[float], str], str]] = [
        ("Agreement", found.agreement, found.min_agreement, "{:.1%}".format, "{:.4g}%"),
        ("KL divergence", found.kl, found.max_kl, "{:.3g}".format, "{:g}"),
        ("Cosine", found.cosine, found.min_cosine, "{:.5f}".format, "{:g}"),
        ("SQNR", found.sqnr, found.min_sqnr, decibel, "{:g} dB"),
    ]
    rows = []
    if found.metric_drop is not None:
        rows.append(("Metric drop", f"{found.metric_drop:.4g}", f"target {found.max_drop:g}"))
    for label, values, limit, show, form in sorted(measures, key=lambda each: each[2] is None):
        scale = 100 if "%" in form else 1
        target = "" if limit is None else f", target {form.format(limit * scale)}"
        for name, value in values.items():
            rows.append((label, show(value), f"output {name!r}{target}"))
    if found.equal_texts is not None:
        context = f"of {found.held_out_rows} held-out texts, each generated greedily"
        rows.append(("Equal texts", f"{found.equal_texts:.0%}", context))
    if found.speedup is not None:
        times = f"{milliseconds(found.float_seconds)} to {milliseconds(found.quantized_seconds)}"
        context = f"{times} a {found.timed_per}, {counted(found.threads, 'thread')}"
        rows.append(
            ("Speed-up" if found.speedup > _FASTER else "Speed", speed(found.speedup), context)
        )
    if found.quantized_bytes is not None:
        share = f"{found.quantized_bytes / found.original_bytes:.0%}"
        context = f"{share} of the float model's {size(found.original_bytes)}"
        rows.append(("Size", size(found.quantized_bytes), context))
        left = f"{len(found.float_nodes)} left in float"
        rows.append(("Quantized", counted(len(found.quantized_nodes), "node"), left))
    return rows


def speed_notes(found: Findings) -> list[str]:
    slower = found.speedup is not None and found.speedup < _SLOWER
    return ["The quantized model is slower than the float one on this CPU."] * slower


def remarks(found: Findings) -> list[str]:
    notes = list(found.notes)
    if found.speedup is None:
        return notes
    if found.format == "qdq":
        notes.append("The speed is ONNX Runtime's on this CPU. Time the QDQ model on its device.")
    if _SLOWER <= found.speedup <= _FASTER:
        notes.append("There is no speed-up on this CPU: the quantized model is only smaller.")
    return notes


def render_summary(found: Findings) -> str:
    blocks = [verdict(found), table((), headline(found))]
    left = [(n.module or n.name, n.reason) for n in found.nodes if n.reason and n.sqnr is not None]
    if left and found.quantized_nodes:
        rest = len(left) - _LISTED_NODES
        more = [(f"and {rest} more", "")] if rest > 0 else []
        blocks.append(table(("Left in float", "Why"), left[:_LISTED_NODES] + more))
    return "\n\n".join(filter(None, [*blocks, "\n".join(map(printable, remarks(found)))]))


def render_ranking(found: Findings) -> str:
    rows = [
        (
            n.name,
            n.module,
            decibel(n.sqnr),
            milliseconds(n.seconds_saved),
            n.scheme or f"float: {n.reason}",
        )
        for n in found.nodes
    ]
    return table(("Node", "Module", "SQNR alone", "Saves", "Decision"), rows)
