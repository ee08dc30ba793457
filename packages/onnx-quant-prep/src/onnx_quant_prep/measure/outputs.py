"""What each output of a model holds, which decides how two models' values are compared."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.data.split import Batches
from onnx_quant_prep.errors import InputError, listing, suggestion
from onnx_quant_prep.measure.classes import ClassLayout, Origin, trace_origin
from onnx_quant_prep.measure.detections import Detections, find_detections
from onnx_quant_prep.model import Array
from onnx_quant_prep.model.walk import is_op, name_of, reads, with_nested

Kind = Literal["logits", "probabilities", "embeddings", "labels", "detections", "values"]

# A value this large that quantization leaves untouched is a mask's filler, not signal.
FILLER = 1e4
# So many classes are a vocabulary or the like, of which only the few likely ones matter.
MANY_CLASSES = 1000
_EMBEDDING_WORDS = ("embed", "hidden", "feature", "pool")
_COORDINATE_WORDS = ("box", "coord", "keypoint", "landmark")
# Positions along an axis hold different things if some are this many times as large as the rest.
_SCALE_GAP = 10
# An unnamed output is taken for logits if its vectors' means have this many times their variance.
_LARGE_OFFSET = 4.0
_EXAMINED_ROWS = 32


@dataclass(frozen=True, eq=False)
class Output:
    """`axis` holds its classes or features, `width` of them. It is None if it has no such axis.

    `offset` is the mean of logits over their classes, which softmax ignores. `bounded` tells
    that all values lie between 0 and 1. `classes` are the positions along `axis` that hold
    classes, or None if the output has none. `axis_doubt` says why `axis` is only a guess, and
    `class_doubt` why `classes` is.
    """

    name: str
    kind: Kind = "values"
    axis: int | None = None
    width: int = 0
    rank: int = 0
    offset: float = 0.0
    bounded: bool = False
    detections: Detections | None = None
    classes: slice | None = field(default_factory=lambda: slice(None))
    axis_doubt: str = ""
    class_doubt: str = ""

    @property
    def has_more_than_classes(self) -> bool:
        return self.classes is not None and len(range(self.width)[self.classes]) < self.width

    @property
    def is_vocabulary(self) -> bool:
        is_wide = self.rank == 3 and self.width >= MANY_CLASSES
        return self.kind == "logits" and is_wide and not self.has_more_than_classes


def as_array(value: Any) -> Array:
    """An output as one array. Sequences and maps are flattened."""
    if isinstance(value, Mapping):
        return np.asarray([value[key] for key in sorted(value)], np.float32)
    if isinstance(value, list):
        return np.concatenate([as_array(item).ravel() for item in value] or [np.zeros(0)])
    array = np.zeros(0) if value is None else np.asarray(value)
    return array.astype(str) if array.dtype.hasobject else array


def counted_outputs(
    chosen: Sequence[str] | None, names: list[str], uncounted: Collection[str]
) -> list[str]:
    """The outputs that the target is about. By default, all but the `uncounted` if any are left."""
    if chosen is None:
        return [name for name in names if name not in uncounted] or names
    for name in chosen:
        if name not in names:
            raise InputError(
                f"the model has no output {name!r}.{suggestion(str(name), names)} "
                f"Its outputs are {listing(names)}."
            )
    if not chosen:
        raise InputError("`outputs` names no output. Leave it out to count them all.")
    return [name for name in names if name in chosen]


def describe_outputs(
    graph: ir.Graph, names: list[str], half: Batches, layout: ClassLayout
) -> list[Output]:
    """From their names, the operators before them, and the float model's values."""
    layout.check_names(names)
    suppressed = [name for name in names if name in _after_nms(graph)]
    seen = [{name: batch[name] for name in suppressed} for batch in half.expected if suppressed]
    detections = find_detections(suppressed, seen, half.rows)
    examined = half.spread(_EXAMINED_ROWS)[:_EXAMINED_ROWS]
    values = {name_of(value): value for value in graph.outputs}
    outputs = []
    for name in names:
        if detections is not None and name in detections.axes:
            outputs.append(Output(name, "detections", detections=detections))
        elif detections is None or name not in suppressed or not _is_count(seen[0][name]):
            arrays = [half.expected[n][name] for n in examined]
            outputs.append(_describe(values.get(name) or ir.Value(name=name), arrays, layout))
    return outputs


def _is_count(values: Array) -> bool:
    """The number of detections, which pairing them checks already."""
    return values.dtype.kind in "iu" and values.size == max(values.shape, default=1)


def _after_nms(graph: ir.Graph) -> set[str]:
    after = set[ir.Value]()
    for node in graph:
        suppresses = any(is_op(each, "NonMaxSuppression") for each in with_nested(node))
        if suppresses or not after.isdisjoint(reads(node)):
            after.update(node.outputs)
    return set(map(name_of, after))


def _describe(value: ir.Value, arrays: list[Array], layout: ClassLayout) -> Output:
    name = name_of(value)
    first = arrays[0]
    if first.dtype.kind != "f":
        return Output(name, "labels")
    shapes = [array.shape for array in arrays]
    if not first.ndim or any(len(shape) != first.ndim for shape in shapes):
        return Output(name)
    origin = trace_origin(value, first.ndim)
    given_axis = layout.axis(name, first.shape)
    axis = given_axis
    axis_doubt = ""
    if axis is None:
        axis, axis_doubt = _vector_axis(value, origin, shapes)
    if axis is None or any(shape[axis] < 2 for shape in shapes) or not any(a.size for a in arrays):
        return Output(name)
    given_range = layout.range(name, min(shape[axis] for shape in shapes))
    classes = given_range or slice(None)
    vectors = [
        np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])[:, classes]
        for array in arrays
        if array.size
    ]
    bounded = all(v.min() >= 0 and v.max() <= 1 for v in vectors)
    offset, offset_power, variance = np.mean([_offset(v) for v in vectors], axis=0)
    producer = value.producer()
    word = name.lower()
    is_told = given_axis is not None or given_range is not None
    has_classes = not layout.has_no_classes(name)
    class_doubt = ""
    kind: Kind = "values"
    if bounded and all(np.allclose(v.sum(axis=1, dtype=float), 1, atol=0.01) for v in vectors):
        kind = "probabilities"
    elif "logit" in word or (producer is not None and is_op(producer, "LogSoftmax")):
        kind = "logits"
        if given_range is None and origin.is_joined_along(axis):
            class_doubt = _mixture(origin, axis, vectors, bounded)
    elif not is_told and any(each in word for each in _EMBEDDING_WORDS):
        kind = "embeddings"
        has_classes = False
    elif not is_told and any(each in word for each in _COORDINATE_WORDS):
        has_classes = False
    else:
        if given_range is None:
            class_doubt = _mixture(origin, axis, vectors, bounded)
        if not is_told and first.ndim == 3 and first.shape[axis] == 4:
            class_doubt = f"the four values along its axis {axis} may be a box"
        has_offset = offset_power > _LARGE_OFFSET * variance > 0
        if first.ndim <= 3 and not bounded and has_offset and has_classes:
            kind = "logits"
    return Output(
        name,
        kind,
        axis,
        width=first.shape[axis],
        rank=first.ndim,
        offset=float(offset) if kind == "logits" and offset_power > variance else 0.0,
        bounded=bounded,
        classes=classes if has_classes else None,
        axis_doubt=axis_doubt,
        class_doubt=axis_doubt or class_doubt,
    )


def _mixture(origin: Origin, axis: int, vectors: list[Array], bounded: bool) -> str:
    """Why the positions along the axis may hold more than classes, as a detector's rows do."""
    if origin.is_joined_along(axis):
        return f"its axis {axis} is joined from several parts, such as boxes and scores"
    if bounded or len({each.shape[1] for each in vectors}) > 1:
        return ""
    sizes = np.sort(np.max([np.abs(each).max(axis=0) for each in vectors], axis=0))
    sizes = sizes[(sizes > 0) & (sizes < FILLER)]
    if (sizes[1:] > _SCALE_GAP * sizes[:-1]).any():
        return f"some positions along its axis {axis} are far larger than the rest, as boxes are"
    return ""


def _offset(vectors: Array) -> tuple[float, float, float]:
    """The mean of the vectors' means, their power, and the variance around them."""
    real = np.ma.masked_array(vectors[:64].astype(np.float64), ~(np.abs(vectors[:64]) < FILLER))
    means = real.mean(axis=1).filled(0)
    variances = real.var(axis=1).filled(0)
    return means.mean(), np.square(means).mean(), variances.mean()


def _vector_axis(
    value: ir.Value, origin: Origin, shapes: list[tuple[int, ...]]
) -> tuple[int | None, str]:
    """The axis of the classes or features, and the reason if that is only a guess."""
    shape = shapes[0]
    last = len(shapes[0]) - 1
    declared = value.shape if value.shape is not None and len(value.shape) == len(shape) else shape
    if len(shape) == 1:  # An axis of open length is the batch.
        return (0 if isinstance(declared[0], int) else None), ""
    if len(shape) == 2:
        return last, ""
    if (traced := origin.feature_axis(shapes)) is not None:
        return traced, ""
    longer = [axis for axis in range(1, len(shape)) if any(each[axis] > 1 for each in shapes)]
    steady = [axis for axis in longer if len({each[axis] for each in shapes}) == 1]
    fixed = [axis for axis in steady if isinstance(declared[axis], int)]
    if 1 not in origin.widths:  # A layer with one output gives a map, and no classes.
        for candidates in longer, fixed, steady:
            if len(candidates) == 1:
                return candidates[0], ""
    if len(shape) == 3 and any(each in name_of(value).lower() for each in _EMBEDDING_WORDS):
        return last, ""
    doubt = f"nothing shows which axis of its shape {list(shape)} holds the classes or features"
    return (last if len(shape) == 3 else 1), doubt
