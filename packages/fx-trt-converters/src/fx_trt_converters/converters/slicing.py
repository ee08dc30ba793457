"""Reading and writing slices, and padding."""

from __future__ import annotations

from ..builder import movement
from ..builder.arithmetic import larger, smaller, where
from ..builder.movement import along, arange, from_front, narrow, take
from ..builder.value import Operand, Size, Value
from ..errors import UnsupportedError
from .table import Op, converts

PAD_MODES = {"constant": "FILL", "reflect": "REFLECT", "replicate": "CLAMP", "circular": "WRAP"}
_TO_THE_END = 2**62


def _position(index: Size, size: Size) -> Size:
    if isinstance(index, Value):
        return from_front(index, size)
    return size + index if index < 0 else index


def _bounds(size: Size, start: Size | None, end: Size | None, step: Size) -> tuple[Size, Size]:
    """The first index and the length of Python's `[start:end:step]`."""

    def clip(index: Size) -> Size:
        return smaller(larger(_position(index, size), 0), size)

    first = 0 if start is None or start == 0 else clip(start)
    last = size if end is None or (isinstance(end, int) and end >= _TO_THE_END) else clip(end)
    length = last if first == 0 else larger(last - first, 0)
    return first, length if step == 1 else (length + (step - 1)) // step


@converts("slice.Tensor slice_copy.Tensor")
def slice_(op: Op, x: Value, dim: int, start: Size | None, end: Size | None, step: Size) -> Value:
    size = x.size(dim)
    first, length = _bounds(size, start, end, step)
    return x if length is size and step == 1 else narrow(x, dim, first, length, step)


@converts("narrow narrow_copy")
def narrow_(op: Op, x: Value, dim: int, start: Size, length: Size) -> Value:
    return narrow(x, dim, _position(start, x.size(dim)), length)


@converts("select.int select_copy.int")
def select(op: Op, x: Value, dim: int, index: Size) -> Value:
    return take(x, dim, op.net.value(_position(index, x.size(dim))))


@converts("slice_scatter", cast="result")
def slice_scatter(
    op: Op, x: Value, source: Value, dim: int, start: Size | None, end: Size | None, step: Size
) -> Value:
    if 0 in source.dims:
        return x
    first, length = _bounds(x.size(dim), start, end, step)
    offsets = arange(op.net, x.size(dim)) - first
    written = (offsets >= 0) & (offsets < length * step) & (offsets % step).eq(0)
    # Positions outside the slice read an appended dummy, so the source may be empty.
    spread = take(movement.pad(source, {dim: (0, 1)}), dim, where(written, offsets // step, 0))
    return where(along(written, dim, x.rank), spread, x)


@converts("select_scatter", cast="result")
def select_scatter(op: Op, x: Value, source: Value, dim: int, index: Size) -> Value:
    written = arange(op.net, x.size(dim)).eq(_position(index, x.size(dim)))
    return where(along(written, dim, x.rank), movement.unsqueeze(source, x.axis(dim)), x)


@converts("diagonal_scatter", cast="result")
def diagonal_scatter(
    op: Op, x: Value, source: Value, offset: int, first: int, second: int
) -> Value:
    if 0 in source.dims:
        return x
    rows, columns = (along(arange(op.net, x.size(dim)), dim, x.rank) for dim in (first, second))
    # The diagonal's elements, laid along the axis on which it starts at 0.
    axis, other = (x.axis(dim) for dim in ((first, second) if offset >= 0 else (second, first)))
    source = movement.pad(source, {-1: (0, x.size(axis) - source.size(-1))})
    source = movement.unsqueeze(movement.move_axis(source, -1, axis - (other < axis)), other)
    return where((columns - rows).eq(offset), source, x)


@converts("tril triu")
def triangle(op: Op, x: Value, diagonal: Size) -> Value:
    rows = movement.unsqueeze(arange(op.net, x.size(-2)), 1)
    offsets = arange(op.net, x.size(-1)) - rows
    outside = offsets > diagonal if op.name == "tril" else offsets < diagonal
    return where(outside, op.value(0), x)


@converts("pad")
def pad(op: Op, x: Value, widths: list[Size], mode: str, fill: Operand | None = None) -> Value:
    if 0 in x.dims:
        return movement.full(op.net, op.out.shape, fill or 0, x.dtype)
    pairs = {-1 - i: (widths[2 * i], widths[2 * i + 1]) for i in range(len(widths) // 2)}
    if mode == "circular":  # This mode alone crops first, and then wraps what is left.
        x = movement.pad(x, {d: (smaller(a, 0), smaller(b, 0)) for d, (a, b) in pairs.items()})
        pairs = {d: (larger(a, 0), larger(b, 0)) for d, (a, b) in pairs.items()}
    if mode not in PAD_MODES:
        raise UnsupportedError(f"Padding mode '{mode}' is not known.")
    return movement.pad(x, pairs, PAD_MODES[mode], 0 if fill is None else fill)


@converts("constant_pad_nd")
def constant_pad(op: Op, x: Value, widths: list[Size], fill: Operand) -> Value:
    return pad(op, x, widths, "constant", fill)


@converts(*(f"reflection_pad{n}d replication_pad{n}d" for n in (1, 2, 3)))
def edge_pad(op: Op, x: Value, widths: list[Size]) -> Value:
    return pad(op, x, widths, "reflect" if op.name.startswith("reflection") else "replicate")
