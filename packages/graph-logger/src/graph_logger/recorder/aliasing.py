"""Follows writes that reach a tensor through another view of its memory."""

from typing import NamedTuple
from weakref import ref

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


def borrows_memory(tensor: Tensor) -> bool:
    """Whether the memory belongs to something else, as after `from_numpy`."""
    return internals.storage_id(tensor) is not None and not tensor.untyped_storage().resizable()


class WriteLog(dict[int, list[tuple[int, int, Region | None]]]):
    """The in-place writes to each storage, oldest first, as (step, output, region)."""

    def __init__(self) -> None:
        self._owners: dict[int, ref[Tensor]] = {}

    def add(self, tensor: Tensor, step: int, output: int) -> None:
        """Note that `step` wrote to the tensor's memory."""
        storage = internals.storage_id(tensor)
        if storage is not None:
            self.setdefault(storage, []).append((step, output, region_of(tensor)))
            base = internals.base_of(tensor)
            self._owners[storage] = ref(tensor if base is None else base)

    def lender_of(self, tensor: Tensor) -> Tensor | None:
        """The written tensor whose memory this one has borrowed, as through DLPack."""
        if not self or not borrows_memory(tensor):
            return None
        own = internals.storage_id(tensor)
        for storage, reference in self._owners.items():
            owner = reference()
            if storage != own and owner is not None and owner.device == tensor.device:
                memory = owner.untyped_storage()
                if 0 <= tensor.data_ptr() - memory.data_ptr() < memory.nbytes():
                    return owner
        return None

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
