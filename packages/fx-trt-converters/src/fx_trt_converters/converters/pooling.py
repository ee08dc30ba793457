"""Max, average and adaptive pooling."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import torch

from ..builder import movement
from ..builder.arithmetic import larger, matmul, product, reduce, smaller, top_k, where
from ..builder.movement import arange, move_axis, pad, squeeze, take, take_along, unsqueeze
from ..builder.value import Size, Value
from ..compat.library import trt
from .table import Op, converts, per_axis


@dataclass(frozen=True)
class _Axis:
    """How windows lie on one spatial axis. `dim` counts from the end."""

    dim: int
    kernel: int
    stride: int
    padding: int
    dilation: int = 1

    @property
    def reach(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def count(self, size: Size, ceil: bool) -> Size:
        room = size + (2 * self.padding - self.reach)
        if not ceil:
            return room // self.stride + 1
        # A last window that would start in the padding is left out.
        return smaller(room + (self.stride - 1), size + (self.padding - 1)) // self.stride + 1

    def after(self, size: Size, ceil: bool) -> Size:
        """The padding at the end with which rounding down gives `count` windows."""
        if not ceil:
            return self.padding
        end = (self.count(size, ceil) - 1) * self.stride + (self.reach - self.padding)
        return larger(end - size, 0)


def _axes(op: Op, kernel: list[int], stride: list[int], *rest: list[int]) -> list[_Axis]:
    n = int(next(character for character in op.name if character.isdigit()))
    settings = [per_axis(setting, n) for setting in (kernel, stride or kernel, *rest)]
    return [_Axis(dim, *row) for dim, row in enumerate(zip(*settings, strict=True), start=-n)]


def _pool(kind: str, x: Value, axes: list[_Axis], padded: bool, exclude: bool = False) -> Value:
    """The pooling layer, which takes a batch and two or three spatial axes."""
    flat = len(axes) == 1
    added = [0] * (x.rank < len(axes) + 2) + [-2] * flat
    x = x.lift(len(axes) + 2)
    result = x.net.emit(
        "pooling_nd",
        unsqueeze(x, -2) if flat else x,
        getattr(trt.PoolingType, kind),
        [1] * flat + [axis.kernel for axis in axes],
        stride_nd=[1] * flat + [axis.stride for axis in axes],
        padding_nd=[0] * flat + [axis.padding * padded for axis in axes],
        average_count_excludes_padding=exclude,
    )
    return squeeze(result, added) if added else result


@converts(*(f"max_pool{n}d max_pool{n}d_with_indices" for n in (1, 2, 3)))
def max_pool(
    op: Op,
    x: Value,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil: bool,
) -> Value | list[Value | None]:
    axes = _axes(op, kernel, stride, padding, dilation)
    lowest = -math.inf if x.is_float else torch.iinfo(x.dtype).min
    widths = {a.dim: (a.padding, a.after(x.size(a.dim), ceil)) for a in axes}
    index = None
    if x.is_float and 1 not in op.used and all(axis.dilation == 1 for axis in axes):
        result = _pool("MAX", pad(x, widths, fill=lowest) if ceil else x, axes, padded=not ceil)
    else:
        counts = [axis.count(x.size(axis.dim), ceil) for axis in axes]
        candidates = _windows(pad(x, widths, fill=lowest), axes, counts)
        result = reduce("MAX", candidates, -1)
        if 1 in op.used:
            positions = _windows(pad(_positions(x, len(axes)), widths, fill=-1), axes, counts)
            index = _first_position(candidates, result, positions)
    return [result, index] if op.name.endswith("indices") else result


def _windows(x: Value, axes: list[_Axis], counts: list[Size]) -> Value:
    """The elements of each window, along a new last axis."""
    parts = []
    for taps in itertools.product(*(range(axis.kernel) for axis in axes)):
        rows = zip(axes, taps, counts, strict=True)
        parts.append(movement.window(x, {a.dim: (t * a.dilation, n, a.stride) for a, t, n in rows}))
    return movement.stack(parts, -1)


def _positions(x: Value, spatial: int) -> Value:
    shape = x.shape[-spatial:]
    return arange(x.net, product(shape)).reshape(shape)


def _first_position(candidates: Value, best: Value, positions: Value) -> Value:
    winners = candidates.eq(unsqueeze(best, -1)) & (positions > -1)
    choice = top_k(winners, 1, -1, largest=True)[1]
    return squeeze(take_along(movement.expand(positions, candidates.shape), -1, choice), [-1])


@converts("avg_pool1d avg_pool2d avg_pool3d")
def avg_pool(
    op: Op,
    x: Value,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    ceil: bool,
    count_padding: bool,
    divisor: int | None = None,
) -> Value:
    axes = _axes(op, kernel, stride, padding)
    if not ceil and divisor is None:
        return _pool("AVERAGE", x, axes, padded=True, exclude=not count_padding)
    widths = {a.dim: (a.padding, a.after(x.size(a.dim), ceil)) for a in axes}
    mean = _pool("AVERAGE", pad(x, widths), axes, padded=False)
    if divisor is not None:
        return mean * (math.prod(axis.kernel for axis in axes) / divisor)
    for axis in axes:  # Rescale the windows that overlap padding which is not to be counted.
        size = x.size(axis.dim)
        margin = axis.padding * count_padding
        start = arange(op.net, axis.count(size, ceil)) * axis.stride - axis.padding
        inside = smaller(start + axis.kernel, size + margin) - larger(start, -margin)
        factor = op.net.value(axis.kernel / inside, x.dtype)
        mean = mean * movement.along(factor, axis.dim, x.rank)
    return mean


def _adaptive_bounds(x: Value, dim: int, count: Size) -> tuple[Value, Value]:
    steps = unsqueeze(arange(x.net, count), 1)
    size = x.size(dim)
    return steps * size // count, ((steps + 1) * size + (count - 1)) // count


@converts(
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d",
    "_adaptive_avg_pool2d _adaptive_avg_pool3d",
)
def adaptive_avg_pool(op: Op, x: Value, counts: list[Size]) -> Value:
    dims = range(-len(counts), 0)
    if all(count == 1 for count in counts):
        return reduce("AVG", x.wide(), list(dims), keep=True)
    pairs = [(x.dims[d], n) for d, n in zip(dims, counts, strict=True) if isinstance(n, int)]
    if len(pairs) == len(counts) and all(size > 0 and size % n == 0 for size, n in pairs):
        axes = [_Axis(d, size // n, size // n, 0) for d, (size, n) in zip(dims, pairs, strict=True)]
        return _pool("AVERAGE", x, axes, padded=False)
    for dim, count in zip(dims, counts, strict=True):
        start, end = _adaptive_bounds(x, dim, count)
        positions = arange(op.net, x.size(dim))
        weights = where((positions >= start) & (positions < end), 1 / (end - start), 0)
        x = move_axis(matmul(move_axis(x.wide(), dim, -1), weights, transpose_b=True), -1, dim)
    return x


@converts("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_max_pool(op: Op, x: Value, counts: list[int]) -> list[Value | None]:
    n = len(counts)
    if 1 not in op.used and all(count == 1 for count in counts):
        return [reduce("MAX", x, list(range(-n, 0)), keep=True), None]
    # The flat positions in each window. A short window repeats its last element.
    flat = torch.zeros([1] * 2 * n, dtype=torch.int64)
    for i, count in enumerate(counts):
        size = x.static_size(i - n)
        steps = torch.arange(count).unsqueeze(1)
        start = steps * size // count
        end = -(-(steps + 1) * size // count)
        taps = torch.minimum(start + torch.arange(int((end - start).max())), end - 1)
        shape = [1] * 2 * n
        shape[i], shape[n + i] = taps.shape
        flat = flat * size + taps.reshape(shape)
    positions = op.net.value(flat.flatten(n))
    candidates = take(x.reshape([*x.shape[:-n], product(x.shape[-n:])]), -1, positions)
    best = reduce("MAX", candidates, -1)
    return [best, _first_position(candidates, best, positions) if 1 in op.used else None]
