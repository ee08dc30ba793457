"""The accuracy-against-speed curve as inline SVG."""

import math
from dataclasses import dataclass

from onnx_quant_prep.report.text import counted, size, speed
from onnx_quant_prep.search.records import CurvePoint

_WIDTH = 880
_HEIGHT = 320
_LEFT = 64
_RIGHT = 28
_TOP = 16
_BOTTOM = 54
# Nearly exact points would squeeze the part of the curve where decisions are made.
_SHOWN_RANGE_DB = 40


@dataclass
class _Axis:
    ticks: list[float]
    start: float
    end: float

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + min(share, 1) * (self.end - self.start), 1)


def _ticks(low: float, high: float) -> list[float]:
    span = max(high - low, 0.1)
    power = 10 ** math.floor(math.log10(span / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 8)
    first = math.floor(low / step)
    last = math.ceil(high / step + 0.05)
    return [round(count * step, 6) for count in range(first, last + 1)]


def render_chart(curve: list[CurvePoint], target: float | None) -> str:
    levels = [point.sqnr for point in curve] + ([] if target is None else [target])
    wanted = [p.sqnr for p in curve if p.chosen] + [min(levels) + _SHOWN_RANGE_DB, target or 0]
    speeds = [1.0, *(point.speedup for point in curve)]
    x = _Axis(_ticks(min(speeds), max(speeds)), _LEFT, _WIDTH - _RIGHT)
    y = _Axis(
        _ticks(min(levels), max(level for level in levels if level <= max(wanted))),
        _HEIGHT - _BOTTOM,
        _TOP,
    )

    shapes = []
    for tick in y.ticks:
        shapes.append(_line("grid", x.start, y(tick), x.end, y(tick)))
        shapes.append(_text(x.start - 8, y(tick) + 4, f"{tick:g}", "end"))
    shapes += [_text(x(tick), y.start + 22, f"{tick:g}×") for tick in x.ticks]
    shapes.append(_line("baseline", x(1), y.start, x(1), y.end))
    shapes.append(
        _text((x.start + x.end) / 2, _HEIGHT - 6, "speed against float (below 1× is slower)")
    )
    label = _text(-(y.start + y.end) / 2, 18, "SQNR (dB)")
    shapes.append(f'<g transform="rotate(-90)">{label}</g>')
    if target is not None:
        shapes.append(_line("target", x.start, y(target), x.end, y(target)))
        shapes.append(_text(x.start + 6, y(target) - 6, f"target {target:g} dB", "start"))

    shown = [point for point in curve if point.sqnr <= y.ticks[-1]]
    path = " ".join(f"{x(p.speedup)},{y(p.sqnr)}" for p in shown if not p.measured)
    shapes.append(f'<polyline class="predicted" points="{path}"/>')
    for point in sorted((p for p in shown if p.measured), key=lambda p: p.chosen):
        shapes.append(_point(point, x, y))
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="group" aria-label="Accuracy against speed">'
        f"{''.join(shapes)}</svg>"
    )


def _point(point: CurvePoint, x: _Axis, y: _Axis) -> str:
    """A dot that takes the keyboard's focus, and a label that shows while it has it."""
    kind, radius = ("chosen", 8) if point.chosen else ("measured", 5)
    facts = [counted(point.quantized_nodes, "node"), f"{point.sqnr:.1f} dB", speed(point.speedup)]
    label = f"{kind}: " + ", ".join(facts + ([] if point.size is None else [size(point.size)]))
    across = x(point.speedup)
    down = y(point.sqnr)
    anchor = "end" if across > _WIDTH / 2 else "start"
    return (
        f'<g class="point" tabindex="0" role="img" aria-label="{label}">'
        f'<circle class="{kind}" cx="{across}" cy="{down}" r="{radius}"/>'
        f"{_text(across, down - 14 if down > 2 * _TOP else down + 26, label, anchor)}</g>"
    )


def _line(kind: str, x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line class="{kind}" x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}"/>'


def _text(x: float, y: float, content: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{content}</text>'
