"""Sums, extremes, moments, norms, scans and ranking."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..builder import movement
from ..builder.arithmetic import (
    axes_of,
    cumulative_sum,
    is_nan,
    maximum,
    product,
    reduce,
    top_k,
    where,
)
from ..builder.movement import along, arange, narrow, squeeze, take_along
from ..builder.value import Size, Value, binary
from .table import Op, converts

Dims = int | list[int] | None
_KINDS = {"sum": "SUM", "mean": "AVG", "prod": "PROD"}


@converts("sum sum.dim_IntList mean mean.dim prod prod.dim_int", cast="wide")
def total(op: Op, x: Value, dims: Dims = None, keep: bool = False) -> Value:
    return reduce(_KINDS[op.name], x, dims, keep)


@converts("amax amin max min")
def extreme(op: Op, x: Value, dims: Dims = None, keep: bool = False) -> Value:
    return reduce(op.name[-3:].upper(), x, dims, keep)


@converts("any any.dim any.dims all all.dim all.dims")
def logical(op: Op, x: Value, dims: Dims = None, keep: bool = False) -> Value:
    x = x.to(torch.bool)
    return x if dims == [] else reduce("MAX" if op.name == "any" else "MIN", x, dims, keep)


def _drop(x: Value, dim: int, keep: bool) -> Value:
    return x if keep else squeeze(x, [dim])


@converts("max.dim min.dim")
def extreme_with_index(op: Op, x: Value, dim: int, keep: bool) -> list[Value | None]:
    if 1 not in op.used:
        return [extreme(op, x, dim, keep), None]
    return [_drop(part, dim, keep) for part in top_k(x, 1, dim, op.name == "max")]


@converts("argmax argmin")
def position(op: Op, x: Value, dim: int | None, keep: bool) -> Value:
    if dim is None:
        return top_k(x.reshape([-1]), 1, 0, op.name == "argmax")[1].reshape(op.out.shape)
    return _drop(top_k(x, 1, dim, op.name == "argmax")[1], dim, keep)


@converts("topk")
def topk(op: Op, x: Value, k: Size, dim: int, largest: bool, _: bool) -> tuple[Value, Value]:
    return top_k(x, k, dim, largest)


@converts("sort sort.stable")
def sort(
    op: Op, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Value, Value]:
    return top_k(x, x.static_size(dim) if x.rank else 1, dim, descending)


@converts("kthvalue")
def kthvalue(op: Op, x: Value, k: int, dim: int, keep: bool) -> list[Value]:
    return [_drop(narrow(part, dim, k - 1, 1), dim, keep) for part in top_k(x, k, dim, False)]


@converts("median median.dim")
def median(op: Op, x: Value, dim: int | None = None, keep: bool = False) -> Value | list[Value]:
    data, axis = (x.reshape([-1]), 0) if dim is None else (x, dim)
    size = data.static_size(axis) if data.rank else 1
    value, index = kthvalue(op, data, (size + 1) // 2, axis, keep)
    if x.is_float:
        spoiled, first = (_drop(part, axis, keep) for part in top_k(is_nan(data), 1, axis, True))
        value, index = where(spoiled > 0, math.nan, value), where(spoiled > 0, first, index)
    return value if dim is None else [value, index]


@converts("var.correction std.correction var_mean.correction std_mean.correction", cast="wide")
def moments(op: Op, x: Value, dims: Dims, *, correction: float | None, keepdim: bool) -> Any:
    axes = axes_of(x, dims)
    mean = reduce("AVG", x, axes, keep=True)
    centred = x - mean
    count = op.net.value(product(map(x.size, axes)), torch.float32)
    freedom = maximum(count - (1 if correction is None else correction), 0)
    spread = reduce("SUM", centred * centred, axes, keepdim) / freedom
    if op.name.startswith("std"):
        spread = spread.unary("SQRT")
    return [spread, mean if keepdim else squeeze(mean, axes)] if "mean" in op.name else spread


@converts("linalg_vector_norm", cast="wide")
def vector_norm(op: Op, x: Value, order: float, dims: Dims, keep: bool) -> Value:
    if order == 2:
        return reduce("SUM", x * x, dims, keep).unary("SQRT")
    if order == 0:
        return reduce("SUM", (~x.eq(0)).to(x.dtype), dims, keep)
    if order == 1 or math.isinf(order):
        return reduce("SUM" if order == 1 else "MAX" if order > 0 else "MIN", abs(x), dims, keep)
    return reduce("SUM", abs(x) ** order, dims, keep) ** (1 / order)


@converts("logsumexp", cast="wide")
def logsumexp(op: Op, x: Value, dims: list[int], keep: bool) -> Value:
    peak = reduce("MAX", x, dims, keep=True)
    peak = where(peak.unary("ISINF"), 0, peak)
    result = reduce("SUM", (x - peak).unary("EXP"), dims, keep=True).unary("LOG") + peak
    return result if keep else squeeze(result, axes_of(x, dims))


@converts("cumsum", cast="wide")
def cumsum(op: Op, x: Value, dim: int) -> Value:
    return cumulative_sum(x, dim)


def _strides(x: Value, dim: int) -> list[int]:
    """1, 2, 4, ...: a scan by doubling needs that many steps."""
    return [2**power for power in range((x.static_size(dim) - 1).bit_length())] if x.rank else []


@converts("cumprod", cast="wide")
def cumprod(op: Op, x: Value, dim: int) -> Value:
    for stride in _strides(x, dim):
        x = x * movement.pad(x, {dim: (stride, -stride)}, fill=1)
    return x


@converts("cummax cummin")
def running_extreme(op: Op, x: Value, dim: int) -> list[Value]:
    if x.rank == 0:
        return [x, op.net.value(0)]
    index = movement.expand(along(arange(op.net, x.size(dim)), dim, x.rank), x.shape)
    best = x
    for stride in _strides(x, dim):
        earlier, earlier_index = (
            movement.pad(part, {dim: (stride, -stride)}, "CLAMP") for part in (best, index)
        )
        wins = binary("GREATER" if op.name == "cummax" else "LESS", earlier, best)
        wins = wins | (is_nan(earlier) & ~is_nan(best))
        best, index = where(wins, earlier, best), where(wins, earlier_index, index)
    return [take_along(x, dim, index), index]
