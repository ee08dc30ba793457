"""Sorting, and the statistics that come from an order."""

from __future__ import annotations

import math

import torch

from ..builder.arithmetic import MAX_TOP_K, is_nan, maximum, minimum, reduce, top_k, where
from ..builder.control import for_each_step
from ..builder.movement import (
    along,
    arange,
    expand,
    move_axis,
    narrow,
    squeeze,
    take,
    take_along,
    unsqueeze,
)
from ..builder.value import Operand, Size, Value
from .reductions import drop_axis
from .table import Op, converts


def _ranked(op: Op, x: Value, dim: int | None, descending: bool = False) -> tuple[Value, Value]:
    """The node's first argument in order along an axis, or flattened, and the indices."""
    example = op.examples[0]
    if x.rank == 0:
        return x, op.net.value(0)
    longest = op.largest(example.numel() if dim is None or not example.dim() else example.size(dim))
    if longest <= MAX_TOP_K:
        return top_k(x, x.size(dim or 0), dim or 0, descending)
    return bitonic_sort(x, x.axis(dim or 0), descending, longest)


def bitonic_sort(x: Value, axis: int, descending: bool, longest: int) -> tuple[Value, Value]:
    """A sorting network, for more than TensorRT's own layer ranks. It is stable.

    Every comparison points the same way, so an element whose partner is past the end stays put.
    """
    net = x.net
    size = x.size(axis)
    stages = torch.tensor(
        [
            (2**level, level == top)
            for top in range(1, (longest - 1).bit_length() + 1)
            for level in range(top, 0, -1)
        ]
    )
    blocks, mirrors = (net.value(column) for column in stages.T)
    places = arange(net, size)

    def compare(step: Value, keys: Value, indices: Value) -> list[Value]:
        block = take(blocks, 0, step)
        inner = places % block
        across = where(take(mirrors, 0, step) > 0, block - 1 - inner, (inner + block // 2) % block)
        partners = places - inner + across
        partners = where(partners < size, partners, places)
        others, other_indices = take(keys, axis, partners), take(indices, axis, partners)
        a, b = (keys, others) if descending else (others, keys)
        tied = a.eq(b) | (is_nan(a) & is_nan(b))
        precedes = where(tied, other_indices < indices, (a < b) | is_nan(b))
        swap = precedes ^ along(partners < places, axis, x.rank)
        return [where(swap, others, keys), where(swap, other_indices, indices)]

    keys = x.to(torch.int32) if x.dtype == torch.bool else x
    start = [keys, expand(along(places, axis, x.rank), x.shape)]
    values, indices = for_each_step(len(stages), start, compare)
    return values, indices


@converts("topk")
def topk(op: Op, x: Value, k: Size, dim: int, largest: bool, _: bool) -> list[Value]:
    if op.largest(op.examples[1]) <= MAX_TOP_K:
        return list(top_k(x, k, dim, largest))
    return [narrow(part, dim, 0, k) for part in _ranked(op, x, dim, largest)]


@converts("sort sort.stable")
def sort(
    op: Op, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Value, Value]:
    return _ranked(op, x, dim, descending)


@converts("kthvalue")
def kthvalue(op: Op, x: Value, k: Size, dim: int, keep: bool) -> list[Value]:
    parts = topk(op, x, k, dim, False, True)
    return [drop_axis(narrow(part, dim, k - 1, 1), dim, keep) for part in parts]


def _numbers_first(op: Op, x: Value, dim: int | None) -> tuple[Value, Value, Value]:
    """The sorted values and their indices, and how many are not NaN. Those come first."""
    keys = where(is_nan(x), math.inf, x) if x.is_float else x  # TensorRT gives NaN no rank.
    count = reduce("SUM", (~is_nan(x)).to(torch.int64), dim or 0, keep=True)
    return *_ranked(op, keys, dim), count


@converts("median median.dim nanmedian nanmedian.dim")
def median(op: Op, x: Value, dim: int | None = None, keep: bool = False) -> Value | list[Value]:
    data, axis = (x.reshape([-1]), 0) if dim is None else (x.lift(1), dim)
    values, indices, count = _numbers_first(op, data, dim)
    middle = maximum(count - 1, 0) // 2
    value, index = take_along(values, axis, middle), take_along(indices, axis, middle)
    if x.is_float:
        spoiled = count < data.size(axis) if op.name == "median" else count.eq(0)
        first = top_k(is_nan(data), 1, axis, True)[1]
        value, index = where(spoiled, math.nan, value), where(spoiled, first, index)
    value, index = (drop_axis(part, axis, keep and x.rank > 0) for part in (value, index))
    return value if dim is None else [value, index]


@converts("quantile quantile.scalar nanquantile nanquantile.scalar")
def quantile(
    op: Op, x: Value, q: Operand, dim: int | None, keep: bool, *, interpolation: str
) -> Value:
    data, axis = (x.reshape([-1]), 0) if dim is None else (x.lift(1), dim)
    values, _, count = _numbers_first(op, data, dim)
    shares = op.value(q)
    rank = along(shares, axis, data.rank) * maximum(count - 1, 0).to(x.dtype)
    rounding = {"lower": "FLOOR", "higher": "CEIL", "nearest": "ROUND"}.get(interpolation)
    below, above = (rank.unary(rounding or name) for name in ("FLOOR", "CEIL"))
    low, high = (take_along(values, axis, at.to(torch.int64)) for at in (below, above))
    weight = 0.5 if interpolation == "midpoint" else rank - below
    result = low if rounding else low + (high - low) * weight
    spoiled = count < data.size(axis) if op.name == "quantile" else count.eq(0)
    result = move_axis(where(spoiled, math.nan, result), axis, 0)
    rest = result.shape[1:]
    if keep:
        rest = [1 if dim is None or a == x.axis(dim) else n for a, n in enumerate(x.shape)]
    return result.reshape([*shares.shape, *rest])


@converts("mode")
def mode(op: Op, x: Value, dim: int, keep: bool) -> list[Value]:
    """The least of the commonest values, and its last index."""
    if x.rank == 0:
        return [x, op.net.value(0)]
    op.limit_pairs(op.examples[0].numel(), op.examples[0].size(dim))
    axis = x.axis(dim)
    values, indices = _ranked(op, x, axis)
    same = unsqueeze(values, axis).eq(unsqueeze(values, axis + 1))
    counts = reduce("SUM", same.to(torch.int64), axis)
    most, first = top_k(counts, 1, axis, True)
    last = minimum(first + maximum(most, 1) - 1, x.size(axis) - 1)
    parts = (take_along(part, axis, last) for part in (values, indices))
    return [part if keep else squeeze(part, [axis]) for part in parts]
