"""Signal-to-quantization-noise ratio (SQNR), for each output and for its small-valued slices."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from onnx_quant_prep.measure.comparison import Comparison, Sums
from onnx_quant_prep.measure.detections import as_table
from onnx_quant_prep.measure.outputs import FILLER, Output
from onnx_quant_prep.model import Array

# An exact output reads as this, which is past what float32 can tell apart.
EXACT_DB = 150.0
# Positions along an axis form a slice of their own below a gap, or a depth, in power.
_GAP_DB = 20
_DEPTH_DB = 40
_FLOOR_DB = 110


@dataclass(frozen=True, eq=False)
class OutputSlice:
    """A whole output in some `view`, or the `positions` along an `axis` that has `length`."""

    output: Output
    view: Literal["plain", "centered", "weighted", "unpaired"] = "plain"
    axis: int | None = None
    positions: Array | None = None
    length: int = 0

    def __str__(self) -> str:
        if self.positions is None:
            return self.output.name
        share = f"{len(self.positions)} small of {self.length} positions"
        return f"{self.output.name} (its {share} on axis {self.axis})"

    def power(self, comparison: Comparison) -> Sums:
        if self.view == "centered":
            return comparison.centered_power(self.output)
        if self.view == "weighted":
            return comparison.weighted_power(self.output)
        if self.view == "unpaired":  # Their share grows with the noise's amplitude.
            total, unpaired = comparison.agreement(self.output)
            return total, unpaired**2 / np.maximum(total, 1e-9)
        return comparison.power(self.output, self.axis, self.positions)


def decibels(signal: Any, noise: Any) -> Any:
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = np.where(noise == 0, np.inf, np.divide(signal, noise))
        return np.clip(10 * np.log10(ratio), -EXACT_DB, EXACT_DB)


class _AxisPower:
    """Mean power at each position of one axis, while that axis keeps its length."""

    def __init__(self, length: int) -> None:
        self.power = np.zeros(length)
        self.active = np.zeros(length)
        self.count = 0

    def update(self, values: Array, axis: int) -> None:
        others = tuple(each for each in range(values.ndim) if each != axis)
        self.power += np.square(values).sum(axis=others)
        self.active += np.count_nonzero(values, axis=others)
        self.count += values.size // values.shape[axis]

    def groups(self) -> list[Array]:
        """Positions of like size, largest first. Mostly zero ones are rare, not small."""
        dense = np.flatnonzero((self.active > self.count / 2) & (self.power > 0))
        order = dense[np.argsort(-self.power[dense], kind="stable")]
        levels = 10 * np.log10(self.power[order])
        groups: list[list[int]] = []
        top = previous = np.inf
        for position, level in zip(order, levels, strict=True):
            if level < levels[0] - _FLOOR_DB:
                break
            if previous - level >= _GAP_DB or top - level >= _DEPTH_DB:
                groups.append([])
                top = level
            groups[-1].append(position)
            previous = level
        return [np.sort(group) for group in groups]


def find_slices(outputs: list[Output], batches: Iterable[Mapping[str, Array]]) -> list[OutputSlice]:
    """Every output, then the groups of small values that its large ones would drown out.

    Logits are measured without the offset that softmax ignores. They are measured as they are
    too, in case a sigmoid reads them, unless they are a language model's.
    """
    centered = [OutputSlice(output, "centered") for output in outputs if output.kind == "logits"]
    plain = {output.name: output for output in outputs if not output.is_vocabulary}
    axes: dict[tuple[str, int], _AxisPower] = {}
    ragged: set[tuple[str, int]] = set()
    for batch in batches if plain else ():
        for name, output in plain.items():
            values = batch[name]
            if output.detections is not None:  # One detection in each row, as they are compared.
                values = as_table(values, output.detections.axes[name])
            if values.dtype.kind != "f" or not values.size:
                continue
            values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
            values[values <= -FILLER * 1e4] = 0
            for axis in range(1, values.ndim):
                seen = axes.setdefault((name, axis), _AxisPower(values.shape[axis]))
                if len(seen.power) == values.shape[axis]:
                    seen.update(values, axis)
                else:
                    ragged.add((name, axis))
    small = [
        OutputSlice(plain[name], "plain", axis, positions, len(seen.power))
        for (name, axis), seen in axes.items()
        if (name, axis) not in ragged
        for positions in seen.groups()[1:]
    ]
    return centered + [OutputSlice(output) for output in plain.values()] + small


def powers(
    parts: list[OutputSlice],
    expected: Mapping[str, Array],
    actual: Mapping[str, Any],
    rows: int,
    feed: Mapping[str, Array] | None = None,
) -> Array:
    """Signal and noise power of one batch, as [2, rows, parts]."""
    comparison = Comparison(expected, actual, rows, feed)
    return np.stack([part.power(comparison) for part in parts], axis=-1)
