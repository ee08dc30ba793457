"""Pairing two models' detections, which non-maximum suppression leaves in any order and number."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnx_quant_prep.model import Array

# Boxes of one class that overlap this much (intersection over union) are the same detection.
_LEAST_OVERLAP = 0.5


@dataclass(frozen=True, eq=False)
class Matches:
    """The outputs' values for the paired detections, and how many of both models' have no pair."""

    expected: dict[str, Array]
    actual: dict[str, Array]
    paired: int
    unpaired: int


@dataclass(frozen=True, eq=False)
class Detections:
    """Outputs with one entry for each detection, and the axis of each along which these lie.

    Axis 1 means that axis 0 is the batch. `box` is an output and the first of its four columns
    that hold the boxes. `labels` has each output's columns of whole numbers, such as the class.
    """

    axes: Mapping[str, int]
    box: tuple[str, int] | None
    corners: bool
    labels: Mapping[str, Array]

    def match(self, expected: Mapping[str, Array], actual: Mapping[str, Array]) -> Matches:
        (first, first_images), (second, second_images) = map(self._tables, (expected, actual))
        closeness = self._closeness(first, second) * (first_images[:, None] == second_images)
        for name, columns in self.labels.items():
            closeness *= (first[name][:, None, columns] == second[name][:, columns]).all(axis=2)
        pairs: dict[int, int] = {}
        taken = set[int]()
        for left, right in sorted(np.argwhere(closeness).tolist(), key=lambda p: -closeness[*p]):
            if left not in pairs and right not in taken:
                pairs[left] = right
                taken.add(right)
        return Matches(
            {name: table[list(pairs)] for name, table in first.items()},
            {name: table[list(pairs.values())] for name, table in second.items()},
            len(pairs),
            len(first_images) + len(second_images) - 2 * len(pairs),
        )

    def _tables(self, outputs: Mapping[str, Array]) -> tuple[dict[str, Array], Array]:
        """[detections, columns] of each output without the padding, and each one's image."""
        tables = {name: as_table(outputs[name], axis) for name, axis in self.axes.items()}
        name, axis = next(iter(self.axes.items()))
        images = np.arange(len(tables[name])) // max(outputs[name].shape[axis], 1)
        if self.box is None:
            return tables, images
        boxes = self._boxes(tables)
        real = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        return {name: table[real] for name, table in tables.items()}, images[real]

    def _boxes(self, tables: Mapping[str, Array]) -> Array:
        assert self.box is not None
        name, start = self.box
        boxes = tables[name][:, start : start + 4]
        center = boxes[:, :2]
        half = boxes[:, 2:] / 2
        return boxes if self.corners else np.hstack([center - half, center + half])

    def _closeness(self, first: Mapping[str, Array], second: Mapping[str, Array]) -> Array:
        """Positive where two detections may be paired, and larger for the better pair."""
        if self.box is None:
            a, b = (np.hstack(list(tables.values())) for tables in (first, second))
            return np.asarray(np.nan_to_num(1 / (1 + np.abs(a[:, None] - b).sum(axis=2))))
        a = self._boxes(first)[:, None]
        b = self._boxes(second)[None]
        sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
        shared = np.maximum(sides, 0).prod(axis=2)
        areas = (a[..., 2:] - a[..., :2]).prod(axis=2) + (b[..., 2:] - b[..., :2]).prod(axis=2)
        overlap = shared / (areas - shared)
        return np.where(overlap >= _LEAST_OVERLAP, overlap, 0)


def as_table(values: Array, axis: int) -> Array:
    """One detection in each row."""
    columns = int(np.prod(values.shape[axis + 1 :]))
    return values.reshape(-1, columns).astype(np.float64)


def find_detections(
    names: Sequence[str], batches: Sequence[Mapping[str, Array]], rows: Sequence[int]
) -> Detections | None:
    """How to read `names`, the outputs that follow NMS, going by the float model's values."""
    axes = {}
    counts = {}
    for name in names:
        shapes = [batch[name].shape for batch in batches]
        batched = all(shape[:1] == (count,) for shape, count in zip(shapes, rows, strict=True))
        if batches[0][name].dtype.kind in "fiu" and all(len(shape) > batched for shape in shapes):
            axes[name] = int(batched)
            counts[name] = [shape[: batched + 1] for shape in shapes]
    if not axes:
        return None
    columns = {name: {b[name].shape[axis + 1 :] for b in batches} for name, axis in axes.items()}
    # Of outputs that differ in their counts, those that go with the boxes are the detections.
    lead = max(axes, key=lambda name: any(len(s) == 1 and s[0] >= 4 for s in columns[name]))
    axes = {n: a for n, a in axes.items() if counts[n] == counts[lead] and len(columns[n]) == 1}
    if not axes:
        return None
    tables = {n: np.vstack([as_table(b[n], axis) for b in batches]) for n, axis in axes.items()}
    whole = {name: (table == np.round(table)).all(axis=0) for name, table in tables.items()}
    flat = [name for name in axes if batches[0][name].ndim == axes[name] + 2]
    box, corners = _find_box({name: tables[name] for name in flat}, whole)
    if box is not None:
        whole[box[0]][box[1] : box[1] + 4] = False
    return Detections(axes, box, corners, {n: np.flatnonzero(w) for n, w in whole.items()})


def _find_box(
    tables: Mapping[str, Array], whole: Mapping[str, Array]
) -> tuple[tuple[str, int] | None, bool]:
    """Four columns in a row, all fractional or all whole, and whether they are two corners."""
    windows = [
        (name, start)
        for name, table in tables.items()
        for start in range(table.shape[1] - 3)
        if len(set(whole[name][start : start + 4])) == 1
    ]
    for name, start in windows:
        boxes = tables[name][:, start : start + 4]
        if (boxes[:, 2:] >= boxes[:, :2]).all():
            return (name, start), True
    for name, start in windows:
        if (tables[name][:, start + 2 : start + 4] >= 0).all():
            return (name, start), False
    return None, False
