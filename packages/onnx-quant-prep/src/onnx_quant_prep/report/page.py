"""Findings as one HTML file."""

from dataclasses import replace
from html import escape
from importlib.resources import files
from string import Template

from onnx_quant_prep.report.chart import render_chart
from onnx_quant_prep.report.findings import Findings
from onnx_quant_prep.report.text import decibel, headline, milliseconds, remarks, size, verdict
from onnx_quant_prep.search.records import NodeReport

_LEGEND = (
    '<p class="legend"><span><b class="chosen">●</b> chosen</span> '
    '<span><b class="measured">●</b> built and measured</span> '
    '<span><b class="measured">┄</b> predicted from single nodes</span></p>'
)
# What each word of a node's decision means.
_TERMS = {
    "per-row": "Each row of the input, such as a token, is rounded on a scale of its own.",
    "dynamic": "The input is rounded on one scale that is found for each batch.",
    "static": "The input is rounded on a fixed scale. A row beyond it is not clipped.",
    "weight-only": "The weights are stored in int8 and expanded on loading: smaller, not faster.",
    "8-bit": "The weights have 8 bits, with a scale for each small block of them.",
    "4-bit": "The weights have 4 bits, with a scale for each small block of them.",
    "int8": "The embedding table is stored in 8-bit integers.",
    "float16": "The embedding table is stored in half precision.",
    "α": "The share of the input's outliers that was moved into the weights (SmoothQuant).",
    "float channels": "So many input channels with outliers are multiplied in float.",
    "integer sum": "The residual sum after the node stays in integers too.",
}
_WEIGHTED = (
    " For agreement among many classes and for KL divergence, the chart and the table weight each "
    "class by its probability, so their decibels differ from those at the top."
)


def render_page(found: Findings) -> str:
    template = Template(files(__package__).joinpath("page.html").read_text("utf-8"))
    cards = [
        f"<div><dt>{label}</dt><dd><b>{escape(figure)}</b>{escape(context)}</dd></div>"
        for label, figure, context in headline(found)
    ]
    noisiest = min((node.sqnr for node in found.nodes if node.sqnr is not None), default=0.0)
    by_predictions = found.min_sqnr is None and (found.min_agreement or found.max_kl)
    return template.substitute(
        name=escape(found.model_name),
        verdict=escape(verdict(found)),
        outcome={True: "met", False: "missed", None: "unmeasured"}[found.target_met],
        terms=_terms(found),
        cards="".join(cards),
        notes="".join(f'<p class="note">{escape(note)}</p>' for note in remarks(found)),
        weighting=_WEIGHTED if by_predictions else "",
        chart=_chart(found) if found.curve else _no_chart(found),
        step=escape(found.timed_per)
        + (", or for one input in the encoder" if found.equal_texts is not None else ""),
        rows="\n".join(_row(rank, node, noisiest) for rank, node in enumerate(found.nodes, 1)),
    )


def _no_chart(found: Findings) -> str:
    cause = "No search was run" if found.target_met is not False else "No model was measured"
    return f"<p>{cause}, so there is no curve.</p>"


def _terms(found: Findings) -> str:
    decisions = " ".join(found.quantized_nodes.values())
    return "".join(
        f"<li><em>{term}</em> {meaning}</li>"
        for term, meaning in _TERMS.items()
        if term in decisions
    )


def _chart(found: Findings) -> str:
    """The chosen model stands at its final timing, which is also the one at the top."""
    if found.equal_texts is not None:
        scope = "<p>The chart is the decoder's, as it reads the chosen encoder's output.</p>"
        return scope + render_chart(found.curve, found.min_sqnr) + _LEGEND
    curve = [
        replace(point, speedup=found.speedup, size=found.quantized_bytes)
        if point.chosen and found.speedup
        else point
        for point in found.curve
    ]
    return render_chart(curve, found.min_sqnr) + _LEGEND


def _row(rank: int, node: NodeReport, noisiest: float) -> str:
    bar = 0 if node.sqnr is None else 100 * 10 ** ((noisiest - node.sqnr) / 10)
    details = node.op_type + (f", {node.name}" if node.module else "")
    kind = "quantized" if node.scheme else "float"
    seconds = node.seconds_saved
    saved = node.bytes_saved
    decision = escape(node.scheme or node.reason or "")
    slower = seconds is not None and round(seconds * 1e3, 3) < 0
    time = milliseconds(seconds and abs(seconds)) + " <em>slower</em>" * slower
    return (
        f'<tr class="{kind}">{_number(rank, str(rank))}'
        f'<td class="name"><span>{escape(node.module or node.name)}</span>'
        f"<small>{escape(details)}</small></td>"
        + _number(node.sqnr, f'{decibel(node.sqnr)}<i style="width:{bar:.0f}%"></i>')
        + _number(seconds, time)
        + _number(saved, "" if saved is None else size(saved))
        + f'<td class="decision"><em>{kind}</em> {decision}</td></tr>'
    )


def _number(value: float | None, content: str) -> str:
    key = "" if value is None else f"{value:.6g}"
    return f'<td class="number" data-key="{key}">{content}</td>'
