"""Reading and writing at positions that tensors give."""

from __future__ import annotations

import itertools
import math

import torch

from ..builder import movement
from ..builder.arithmetic import cumulative_sum, maximum, minimum, product, reduce, where
from ..builder.movement import along, arange, broadcast_shape, expand, from_front, take, unsqueeze
from ..builder.value import Operand, Size, Value
from ..compat.library import trt
from ..errors import UnsupportedError
from . import accumulating
from .table import Op, converts


@converts("embedding")
def embedding(op: Op, weight: Value, indices: Value, *_: object) -> Value:
    return take(weight, 0, indices)


@converts("index_select")
def index_select(op: Op, x: Value, dim: int, index: Value) -> Value:
    return take(x, dim, index.lift(1)) if x.rank else x


@converts("gather")
def gather(op: Op, x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    x, indices = x.lift(1), index.lift(1)
    return movement.take_along(_crop(x, indices, dim), dim, indices).reshape(index.shape)


def _crop(x: Value, like: Value, but: int | None = None) -> Value:
    """`x`, cut down to the sizes of `like` on all axes but one."""
    axes = [a for a in range(x.rank) if but is None or a != x.axis(but)]
    differing = [a for a in axes if x.dims[a] != like.dims[a] or x.dims[a] < 0]
    return movement.window(x, {axis: (0, like.size(axis), 1) for axis in differing})


class _Indexed:
    """`x[indices]` as one index into the rows of a tensor whose indexed axes are merged."""

    def __init__(self, x: Value, indices: list[Value | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype == torch.bool for index in given.values()):
            raise UnsupportedError("A boolean index makes shapes depend on data. Use torch.where.")
        axes = list(given)
        rest = [axis for axis in range(x.rank) if axis not in given]
        self.order = axes + rest
        self.ordered = x.permute(self.order)
        self.row_shape = [x.size(axis) for axis in rest]
        self.rows = self.ordered.reshape([product(map(x.size, axes)), *self.row_shape])
        row: Size = 0
        for axis, index in given.items():
            row = row * x.size(axis) if isinstance(row, Value) else 0
            row = row + from_front(index.to(torch.int64), x.size(axis))
        self.row = x.net.value(row)
        # The axes of the indices take the place of adjacent indexed axes, or else come first.
        before = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        n = self.row.rank
        self.result_order = [*range(n, n + before), *range(n), *range(n + before, n + len(rest))]


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


@converts("index.Tensor _unsafe_index.Tensor")
def index(op: Op, x: Value, indices: list[Value | None]) -> Value:
    indices = [part for given in indices for part in _mask_as_positions(given)]
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype != torch.bool:
        axis, positions = given[0]
        return take(x, axis, from_front(positions, x.size(axis)))
    indexed = _Indexed(x, indices)
    if any(x.dims[axis] < 0 for axis, _ in given[1:]):
        # A row's number would need the sizes on the GPU, which costs a copy in every call.
        parts = [from_front(index.to(torch.int64), x.size(axis)) for axis, index in given]
        shape = broadcast_shape(parts)
        points = movement.stack([expand(part, shape) for part in parts], -1)
        picked = op.net.emit("gather_v2", indexed.ordered, points, trt.GatherMode.ND)
        return picked.permute(indexed.result_order)
    return take(indexed.rows, 0, indexed.row).permute(indexed.result_order)


def _mask_as_positions(index: Value | None) -> list[Value | None]:
    if index is None or index.const is None or index.dtype != torch.bool:
        return [index]
    return [index.net.value(part) for part in index.const.nonzero(as_tuple=True)]


@converts("index_put _unsafe_index_put")
def index_put(op: Op, x: Value, indices: list[Value | None], new: Value, accumulate: bool) -> Value:
    new = new.to(x.dtype)
    mask = indices[-1]
    is_mask = mask is not None and mask.dtype == torch.bool and set(indices[:-1]) <= {None}
    if mask is not None and is_mask and set(new.dims) <= {1}:  # x[mask] = number
        mask = mask.reshape(mask.shape + [1] * (x.rank - mask.rank - len(indices) + 1))
        return where(mask, x + new.reshape([]) if accumulate else new.reshape([]), x)
    indexed = _Indexed(x, [part for given in indices for part in _mask_as_positions(given)])
    shape = indexed.row.shape + indexed.row_shape
    if new.rank > len(shape):
        new = new.reshape(new.shape[new.rank - len(shape) :])
    new = expand(new.lift(len(shape)).permute(_inverse(indexed.result_order)), shape)
    new = new.reshape([product(indexed.row.shape), *indexed.row_shape])
    row = indexed.row.reshape([-1])
    if 0 in row.dims:
        return x
    if accumulate:
        most = op.largest(op.examples[0].numel()), _most_positions(op, row)
        row = along(row, 0, new.rank)
        rows = accumulating.accumulate(indexed.rows, 0, row, new, "sum", True, most)
    else:
        rows = op.net.emit("scatter", indexed.rows, unsqueeze(row, 1), new, trt.ScatterMode.ND)
    return rows.reshape(indexed.ordered.shape).permute(_inverse(indexed.order))


def _most_positions(op: Op, row: Value) -> int:
    """The number of positions that the indices of an `index_put` give, at the largest sizes."""
    if row.dims[0] >= 0:
        return row.dims[0]
    shapes = [map(op.largest, x.shape[::-1]) for x in op.examples[1] if x is not None]
    return math.prod(map(max, itertools.zip_longest(*shapes, fillvalue=1)))


@converts("scatter.src scatter.value")
def scatter(op: Op, x: Value, dim: int, index: Value, new: Operand) -> Value:
    if 0 in index.dims:
        return x
    data, index = x.lift(1), index.lift(1)
    updates = _updates(op, index, new)
    mode = trt.ScatterMode.ELEMENT
    return op.net.emit("scatter", data, index, updates, mode, axis=x.axis(dim)).reshape(x.shape)


def _updates(op: Op, index: Value, new: Operand) -> Value:
    new = op.net.value(new, op.dtype)
    return _crop(new, index) if new.rank else expand(new, index.shape)


@converts("scatter_add scatter_reduce.two scatter.reduce scatter.value_reduce")
def scatter_reduce(
    op: Op,
    x: Value,
    dim: int,
    index: Value,
    new: Operand,
    reduce: str = "sum",
    include_self: bool = True,
) -> Value:
    if 0 in index.dims:
        return x
    data, index = x.lift(1), index.lift(1)
    axis = data.axis(dim)
    most = op.largest(op.examples[0].numel()), op.largest((op.examples[2].shape or [1])[axis])
    sizes = zip(op.examples[0].shape, op.examples[2].shape, strict=False)
    short = [a for a, (x_n, n) in enumerate(sizes) if a != axis and op.bounds(x_n - n) != (0, 0)]
    widths = {a: (0, data.size(a) - index.size(a)) for a in short}
    updates = movement.pad(_updates(op, index, new), widths)
    # A graph network expands one index for each edge over the features.
    repeated = {a: (0, 1, 1) for a in index.expanded_axes if a != axis and a not in short}
    index = movement.pad(movement.window(index, repeated), widths, fill=-1)
    kind = {"add": "sum", "multiply": "prod"}.get(reduce, reduce)
    result = accumulating.accumulate(data, axis, index, updates, kind, include_self, most)
    return result.reshape(x.shape)


@converts("index_reduce")
def index_reduce(
    op: Op, x: Value, dim: int, index: Value, new: Value, kind: str, *, include_self: bool
) -> Value:
    if 0 in index.dims:
        return x
    most = op.largest(op.examples[0].numel()), op.largest(op.examples[2].numel())
    data = x.lift(1)
    axis = x.axis(dim)
    index = along(index, axis, data.rank)
    result = accumulating.accumulate(data, axis, index, new.lift(1), kind, include_self, most)
    return result.reshape(x.shape)


@converts("take")
def take_flat(op: Op, x: Value, index: Value) -> Value:
    return take(x.reshape([-1]), 0, from_front(index, product(x.shape)))


@converts("put")
def put_flat(op: Op, x: Value, index: Value, new: Value, accumulate: bool) -> Value:
    if 0 in index.dims:
        return x
    flat, new = x.reshape([-1]), new.reshape([-1])
    index = from_front(index.reshape([-1]), flat.size(0))
    if not accumulate:
        return scatter(op, flat, 0, index, new).reshape(x.shape)
    most = op.largest(op.examples[0].numel()), op.largest(op.examples[1].numel())
    return accumulating.accumulate(flat, 0, index, new, "sum", True, most).reshape(x.shape)


@converts("masked_scatter")
def masked_scatter(op: Op, x: Value, mask: Value, source: Value) -> Value:
    shape = broadcast_shape([x, mask])
    mask = expand(mask, shape)
    taken = cumulative_sum(mask.reshape([-1]).to(torch.int32), 0)
    places = maximum(minimum(taken, product(source.shape)) - 1, 0)
    return where(mask, take(source.reshape([-1]), 0, places).reshape(shape), x)


@converts("nonzero_static")
def first_nonzero(op: Op, x: Value, *, size: Size, fill_value: int) -> Value:
    if 0 in x.dims:
        return movement.full(op.net, [size, x.rank], fill_value, torch.int64)
    found = x.to(torch.bool).reshape([-1])
    ranks = cumulative_sum(found.to(torch.int64), 0) - 1
    places = arange(op.net, found.size(0))
    # What is not wanted goes to places of its own past the end, so that no two writes collide.
    targets = where(found & (ranks < size), ranks, places + size)
    slots = movement.full(op.net, [found.size(0) + size], -1, torch.int64)
    flat = movement.narrow(scatter(op, slots, 0, targets, places), 0, 0, size)
    parts = [flat // product(x.shape[axis + 1 :]) % x.size(axis) for axis in range(x.rank)]
    return where(unsqueeze(flat < 0, 1), fill_value, movement.stack(parts, 1))


@converts("one_hot")
def one_hot(op: Op, x: Value, classes: Size) -> Value:
    return unsqueeze(x, -1).eq(arange(op.net, classes))


@converts("searchsorted.Tensor searchsorted.Scalar")
def searchsorted(
    op: Op, edges: Value, x: Operand, *, right: bool, side: str | None = None, **_: object
) -> Value:
    # Counting needs no order, so a `sorter` changes nothing.
    x = unsqueeze(op.net.value(x), -1)
    edges = unsqueeze(edges, -2) if edges.rank > 1 else edges
    above = edges > x if right or side == "right" else edges >= x
    return minimum(reduce("SUM", (~above).to(torch.int32), -1), edges.size(-1))


@converts("bucketize.Tensor bucketize.Scalar")
def bucketize(op: Op, x: Operand, edges: Value, *, right: bool, out_int32: bool) -> Value:
    return searchsorted(op, edges, x, right=right)
