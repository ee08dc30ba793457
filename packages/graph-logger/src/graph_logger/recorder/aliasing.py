"""Follows writes that reach a tensor through another view of its memory."""

from typing import NamedTuple

from torch import Tensor

from graph_logger.recorder import internals


class Region(NamedTuple):
    """The bytes of a storage that a tensor covers, as (size, stride) from `start` up to `end`."""

    start: int
    end: int
    dimensions: tuple[tuple[int, int], ...]


def region_of(tensor: Tensor) -> Region | None:
    """Where the tensor lies in its storage, or None if strides do not describe that."""
    if tensor.is_nested:
        return None
    width = tensor.element_size()
    start = int(tensor.storage_offset()) * width
    if tensor.numel() == 0:
        return Region(start, start, ())
    strides = (stride * width for stride in tensor.stride())
    dimensions = ((width, 1), *zip(tensor.shape, strides, strict=True))
    end = start + 1 + sum((size - 1) * stride for size, stride in dimensions)
    return Region(start, end, dimensions)


def may_overlap(a: Region | None, b: Region | None) -> bool:
    """False only if the regions share no byte. Exact for the slices that `split` makes."""
    if a is None or b is None:
        return True
    if max(a.start, b.start) >= min(a.end, b.end):
        return False
    # Interleaved regions, such as two groups of columns, come apart modulo the row length.
    for period in {stride for _, stride in a.dimensions + b.dimensions if stride > 1}:
        gap = (b.start - a.start) % period
        if _reach(a, period) < gap and gap + _reach(b, period) < period:
            return False
    return True


def _reach(region: Region, period: int) -> int:
    return sum((size - 1) * (stride % period) for size, stride in region.dimensions)


class WriteLog(dict[int, list[tuple[int, int, Region | None]]]):
    """The in-place writes to each storage, oldest first, as (step, output, region)."""

    def add(self, tensor: Tensor, step: int, output: int) -> None:
        """Note that `step` wrote to the tensor's memory."""
        storage = internals.storage_id(tensor)
        if storage is not None:
            self.setdefault(storage, []).append((step, output, region_of(tensor)))

    def since(self, tensor: Tensor, step: int) -> list[tuple[int, int]]:
        """The writes after `step` that may have changed the tensor, oldest first.

        A freed storage's number is used again, but only by tensors newer than its writes.
        """
        writes = self.get(internals.storage_id(tensor) or 0)
        if not writes or writes[-1][0] <= step:
            return []
        region = region_of(tensor)
        found = []
        for writer, output, written in reversed(writes):
            if writer <= step:
                break
            if may_overlap(region, written):
                found.append((writer, output))
        return found[::-1]
