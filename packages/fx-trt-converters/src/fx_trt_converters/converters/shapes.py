"""Reshaping, transposing, joining and splitting."""

from __future__ import annotations

from typing import Any

import torch

from ..builder import movement
from ..builder.arithmetic import larger, product, smaller
from ..builder.movement import concat, narrow, window
from ..builder.value import Size, Value
from ..errors import UnsupportedError
from .table import Op, converts


@converts(
    "alias clone contiguous detach lift_fresh lift_fresh_copy positive resolve_conj resolve_neg",
    "alias_copy detach_copy conj _conj conj_physical real",
    # Dropout in training mode never gets here: tracing refuses it.
    "dropout feature_dropout alpha_dropout feature_alpha_dropout",
)
def identity(op: Op, x: Value, *_: object) -> Value:
    return x


@converts("view reshape _unsafe_view view_copy _reshape_alias")
def reshape(op: Op, x: Value, sizes: list[Size], *_: object) -> Value:
    known = zip(op.out.shape, sizes, strict=True)
    return x.reshape([static if isinstance(static, int) else size for static, size in known])


@converts("view_as reshape_as")
def reshape_as(op: Op, x: Value, other: Value) -> Value:
    return x.reshape(other.shape)


@converts("flatten.using_ints")
def flatten(op: Op, x: Value, first: int, last: int) -> Value:
    first = x.axis(first)
    last = x.axis(last)
    shape = x.shape
    return x.reshape([*shape[:first], product(shape[first : last + 1]), *shape[last + 1 :]])


@converts("unflatten.int")
def unflatten(op: Op, x: Value, dim: int, sizes: list[Size]) -> Value:
    axis = x.axis(dim)
    return reshape(op, x, [*x.shape[:axis], *sizes, *x.shape[axis + 1 :]])


@converts("unsqueeze unsqueeze_copy")
def unsqueeze(op: Op, x: Value, dim: int) -> Value:
    return movement.unsqueeze(x, dim)


@converts("squeeze squeeze.dim squeeze.dims")
def squeeze(op: Op, x: Value, dims: int | list[int] | None = None) -> Value:
    asked = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    for dim in asked if x.rank else ():
        low, high = op.bounds(op.examples[0].size(dim))
        if x.dims[dim] < 0 and low <= 1 <= high and low != high:
            raise UnsupportedError(
                f"It removes axis {dim} only when that has size 1, and an engine's ranks are "
                "fixed. Name the axes to squeeze, or let this one start at 2."
            )
    return movement.squeeze(x, [dim for dim in asked if x.rank and x.dims[dim] == 1])


@converts("permute permute_copy")
def permute(op: Op, x: Value, order: list[int]) -> Value:
    return x.permute(order)


@converts("transpose.int transpose_copy.int t t_copy mT")
def transpose(op: Op, x: Value, first: int = -2, second: int = -1) -> Value:
    return movement.transpose(x, first, second)


@converts("expand expand_copy broadcast_to")
def expand(op: Op, x: Value, sizes: list[Size], *, implicit: bool = False) -> Value:
    return movement.expand(x, sizes)


@converts("expand_as")
def expand_as(op: Op, x: Value, other: Value) -> Value:
    return movement.expand(x, other.shape)


@converts("repeat")
def repeat(op: Op, x: Value, repeats: list[Size]) -> Value:
    x = x.lift(len(repeats))
    spans = {axis: (0, x.size(axis) * n, 1) for axis, n in enumerate(repeats) if n != 1}
    return window(x, spans, "WRAP")


@converts("repeat_interleave.self_int")
def repeat_interleave(
    op: Op, x: Value, repeats: Size, dim: int | None, *, output_size: object = None
) -> Value:
    x, axis = (x.reshape([-1]), 0) if dim is None else (x, x.axis(dim))
    shape = x.shape
    shape[axis] = shape[axis] * repeats
    return narrow(movement.unsqueeze(x, axis + 1), axis + 1, 0, repeats, 0).reshape(shape)


@converts("cat concat concatenate", cast="result")
def cat(op: Op, parts: list[Value], dim: int) -> Value:
    return concat([part for part in parts if 0 not in part.dims], dim)


@converts("stack", cast="result")
def stack(op: Op, parts: list[Value], dim: int) -> Value:
    return movement.stack(parts, dim)


@converts("split.Tensor unsafe_split.Tensor")
def split(op: Op, x: Value, size: Size, dim: int) -> list[Value]:
    full = len(op.out) - 1
    return split_with_sizes(op, x, [size] * full + [x.size(dim) - size * full], dim)


@converts("chunk unsafe_chunk")
def chunk(op: Op, x: Value, chunks: int, dim: int) -> list[Value]:
    return split(op, x, (x.size(dim) + (chunks - 1)) // chunks, dim)


@converts("split_with_sizes split.sizes split_with_sizes_copy unsafe_split_with_sizes")
def split_with_sizes(op: Op, x: Value, sizes: list[Size], dim: int) -> list[Value]:
    parts = []
    start: Size = 0
    for size in sizes:
        parts.append(narrow(x, dim, start, size))
        start = start + size
    return parts


@converts("unbind.int unbind_copy.int")
def unbind(op: Op, x: Value, dim: int) -> list[Value]:
    return [movement.take(x, dim, op.net.value(index)) for index in range(len(op.out))]


@converts("flip")
def flip(op: Op, x: Value, dims: list[int]) -> Value:
    return window(x, {dim: (x.size(dim) - 1, x.size(dim), -1) for dim in dims}) if x.rank else x


@converts("roll")
def roll(op: Op, x: Value, shifts: list[Size], dims: list[int]) -> Value:
    if not dims:
        return roll(op, x.reshape([-1]), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.size(dim)
        x = window(x, {dim: ((0 - shift) % size, size, 1)}, "WRAP")
    return x


@converts("diagonal diagonal_copy")
def diagonal(op: Op, x: Value, offset: int, first: int, second: int) -> Value:
    first, second = x.axis(first), x.axis(second)
    rest = [axis for axis in range(x.rank) if axis not in (first, second)]
    rows, columns = x.size(first), x.size(second)
    length = larger(smaller(rows + min(offset, 0), columns - max(offset, 0)), 0)
    flat = x.permute([*rest, first, second]).reshape([*map(x.size, rest), rows * columns])
    return narrow(flat, -1, offset if offset >= 0 else columns * -offset, length, columns + 1)


@converts("unfold unfold_copy")
def unfold(op: Op, x: Value, dim: int, size: int, step: int) -> Value:
    if x.rank == 0:
        return x.reshape([1])
    starts = movement.arange(op.net, (x.size(dim) - size) // step + 1) * step
    indices = movement.unsqueeze(starts, 1) + movement.arange(op.net, size)
    return movement.move_axis(movement.take(x, dim, indices), x.axis(dim) + 1, -1)


@converts("as_strided as_strided_copy")
def as_strided(op: Op, x: Value, sizes: list[int], strides: list[int], offset: int | None) -> Any:
    example = op.examples[0]
    count = product(x.static_shape())
    if not all(isinstance(n, int) for n in (*sizes, *strides, offset or 0)):
        return NotImplemented
    reach = (offset or 0) + sum((n - 1) * step for n, step in zip(sizes, strides, strict=True))
    if not example.is_contiguous() or example.storage_offset() != 0 or reach >= count:
        return NotImplemented  # It reads memory whose layout the network does not share.
    positions = torch.arange(reach + 1).as_strided(sizes, strides, offset)
    return movement.take(x.reshape([-1]), 0, op.net.value(positions))


@converts("pixel_shuffle")
def pixel_shuffle(op: Op, x: Value, factor: int) -> Value:
    *batch, channels, height, width = x.shape
    channels = channels // factor**2
    blocks = x.reshape([-1, channels, factor, factor, height, width]).permute([0, 1, 4, 2, 5, 3])
    return blocks.reshape([*batch, channels, height * factor, width * factor])


@converts("pixel_unshuffle")
def pixel_unshuffle(op: Op, x: Value, factor: int) -> Value:
    *batch, channels, height, width = x.shape
    height, width = height // factor, width // factor
    blocks = x.reshape([-1, channels, height, factor, width, factor]).permute([0, 1, 3, 5, 2, 4])
    return blocks.reshape([*batch, channels * factor**2, height, width])
