"""What the demo measured, as text for the terminal and the page."""

import textwrap
from pathlib import Path
from typing import NamedTuple

from tools.demo.classifier import TOO_HIGH
from tools.demo.int8 import BATCH_SIZE, MIN_SQNR
from tools.demo.pipeline import ANOMALY, Quantized, Results

HEADINGS = ["model", "measure", "float", "INT8", "change"]
NOISE = 0.03  # Two timings of one model differ by this share.


def table(results: Results) -> list[list[str]]:
    return [
        *_rows("classifier", "accuracy", results.accuracy),
        *_rows("detector", "AUROC", results.auroc),
    ]


def _rows(model: str, measure: str, quantized: Quantized) -> list[list[str]]:
    before = quantized.before
    after = quantized.after
    result = quantized.result
    assert result.quantized_bytes is not None
    assert result.float_seconds is not None
    assert result.quantized_seconds is not None
    sizes = [f"{size / 1e3:,.0f} kB" for size in (result.original_bytes, result.quantized_bytes)]
    shrink = result.original_bytes / result.quantized_bytes
    times = [f"{1e3 * time:.2f} ms" for time in (result.float_seconds, result.quantized_seconds)]
    ratio = result.float_seconds / result.quantized_seconds
    return [
        [model, measure, f"{before:.4f}", f"{after:.4f}", f"{after - before:+z.4f}"],
        *(["", "agreement", "", f"{share:.1%}", ""] for share in result.agreement.values()),
        ["", "SQNR", "", f"{min(result.sqnr.values()):.1f} dB", ""],
        ["", "file size", *sizes, f"{shrink:.2f}× smaller"],
        ["", f"time for {BATCH_SIZE}", *times, _speed(ratio)],
    ]


def _speed(ratio: float) -> str:
    if abs(ratio - 1) <= NOISE:
        return "as fast"
    return f"{ratio:.2f}× faster" if ratio > 1 else f"{1 / ratio:.2f}× slower"


class Note(NamedTuple):
    package: str
    text: str
    reports: tuple[str, ...]  # Files in the demo's folder.


def notes(results: Results, folder: Path) -> list[Note]:
    """Return what each package found, and the files that show it in full."""
    return [
        _health_note(results),
        _graph_note(results),
        _bank_note(results),
        _quantization_note(results),
        _engine_note(results, folder),
    ]


def _health_note(results: Results) -> Note:
    causes = [f"{finding.message} {finding.remedy}" for finding in results.findings]
    text = causes[0] if causes else f"It found nothing at a learning rate of {TOO_HIGH}."
    return Note("outfeed-layers", text, ("classifier-health.html",))


def _graph_note(results: Results) -> Note:
    graph = results.graph
    assert graph.peak_bytes is not None
    largest = max(graph.nodes, key=lambda node: node.held_bytes or 0)
    text = (
        f"The detector's training step peaks at {graph.peak_bytes / 1e6:.1f} MB. "
        f"The {largest.op} in {largest.module or 'the step itself'} holds most of any op then."
    )
    return Note("graph-logger", text, ("detector-graph.html",))


def _bank_note(results: Results) -> Note:
    rows, width = results.bank_shape
    text = (
        f"A coreset keeps {rows} of {results.rows_collected:,} rows of {width} features, and loads "
        f"into an empty model. The nearest row's label is right for {results.nearest_accuracy:.1%}."
    )
    return Note("dynbuffer", text, ("detector.ckpt",))


def _quantization_note(results: Results) -> Note:
    counts = [len(each.result.quantized_nodes) for each in (results.accuracy, results.auroc)]
    text = (
        f"It quantized {counts[0]} nodes of the classifier and {counts[1]} of the detector, "
        f"to a target of {MIN_SQNR} dB. The table has the result."
    )
    return Note("onnx-quant-prep", text, ("classifier-int8.html", "detector-int8.html"))


def _engine_note(results: Results, folder: Path) -> Note:
    if results.engine is None:
        return Note("fx-trt-converters", "TensorRT has no build for this platform.", ())
    report, error = results.engine
    assert report.precision is not None
    text = (
        f"A {(folder / 'features.engine').stat().st_size / 1e3:,.0f} kB engine of "
        f"{len(report.kernels)} kernels has {report.precision.half_share:.0%} of its work in FP16. "
        f"Checked on the CPU at {len(report.sizes)} sizes, it "
        f"{'matches' if report.matches else 'differs from'} PyTorch, "
        f"and is within {error:.2%} on the test images."
    )
    return Note("fx-trt-converters", text, ("features.txt",))


def caption(results: Results) -> str:
    return (
        f"Accuracy and AUROC are on {len(results.test.labels)} test images; the anomaly is the "
        f"digit {ANOMALY}. Times are on one CPU thread."
    )


def as_text(results: Results, folder: Path) -> str:
    lines = [
        textwrap.fill(
            note.text, 100, initial_indent=f"{note.package:19}", subsequent_indent=" " * 19
        )
        for note in notes(results, folder)
    ]
    lines.append("")
    lines += ["{:12}{:13}{:>10}{:>10}{:>15}".format(*row) for row in [HEADINGS, *table(results)]]
    lines.append(caption(results))
    return "\n".join(line.rstrip() for line in lines)
