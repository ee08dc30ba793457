"""The steps so far, and which of them each live tensor came from.

Nothing here holds a tensor, so no activation outlives its use.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

from graph_logger.recorder import compat
from graph_logger.recorder.steps import Link, Source, Step


@dataclass(slots=True)
class TensorInfo:
    """What is known of a live tensor.

    Attributes:
        ref: Gives the tensor, or None once it is freed.
        links: The incoming edges that a reader of the tensor gets.
        as_of: The last step that those links account for.
        parameter: The tensor's name, if it is a parameter.
    """

    ref: Callable[[], Tensor | None]
    links: tuple[Link, ...]
    shape: tuple[Any, ...]
    as_of: int
    parameter: str | None

    def sources(self) -> list[Source]:
        """What a reader of the tensor reads."""
        sources: list[Source] = [link[:2] for link in self.links]
        return sources if self.parameter is None else [*sources, self.parameter]


def shape_of(tensor: Tensor) -> tuple[Any, ...]:
    """The tensor's shape, with None for the sizes that it does not have."""
    try:
        return tensor.shape
    except RuntimeError:
        if tensor.is_nested:
            return (tensor.size(0), *[None] * (tensor.dim() - 1))
        return (None,)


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
    return compat.storage_id(tensor) is not None and not tensor.untyped_storage().resizable()


class WriteLog(dict[int, list[tuple[int, int, Region | None]]]):
    """The in-place writes to each storage, oldest first, as (step, output, region)."""

    def __init__(self) -> None:
        self._owners: dict[int, ref[Tensor]] = {}

    def add(self, tensor: Tensor, step: int, output: int) -> None:
        """Note that `step` wrote to the tensor's memory."""
        storage = compat.storage_id(tensor)
        if storage is not None:
            self.setdefault(storage, []).append((step, output, region_of(tensor)))
            base = compat.base_of(tensor)
            self._owners[storage] = ref(tensor if base is None else base)

    def lender_of(self, tensor: Tensor) -> Tensor | None:
        """The written tensor whose memory this one has borrowed, as through DLPack."""
        if not self or not borrows_memory(tensor):
            return None
        own = compat.storage_id(tensor)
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
        writes = self.get(compat.storage_id(tensor) or 0)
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


_MAX_VIEW_CHAIN = 16


class TensorTable:
    """The steps so far, and the value of each tensor by its identity."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.values: dict[int, TensorInfo] = {}
        self.writes = WriteLog()
        # For the views that cannot be found by their base. In inference mode a view has no base,
        # and the base of a subclass is a tensor that no op was seen to give.
        self.by_storage: WeakKeyDictionary[torch.UntypedStorage, TensorInfo] = WeakKeyDictionary()

    def known(self, tensor: Tensor) -> TensorInfo | None:
        """The tensor's value, unless its id is new or was a dead tensor's."""
        value = self.values.get(id(tensor))
        return value if value is not None and value.ref() is tensor else None

    def bind(
        self, tensor: Tensor, links: tuple[Link, ...], time: int, parameter: str | None = None
    ) -> TensorInfo:
        """From now on, readers of the tensor get these links."""
        value = self.values[id(tensor)] = TensorInfo(
            ref(tensor), links, shape_of(tensor), time, parameter
        )
        return value

    def bind_wrapped(self, tensor: Tensor, value: TensorInfo) -> None:
        """Let the tensors inside a wrapper subclass stand for it, as `to_local` needs."""
        for part in compat.wrapped_tensors(tensor):
            if self.known(part) is None:
                self.bind(part, value.links, value.as_of, value.parameter)
                self.bind_wrapped(part, value)

    def alias_of(self, tensor: Tensor) -> TensorInfo | None:
        """What is known of a tensor that this one is a view of, or wraps, with its gradient."""
        base = compat.base_of(tensor)
        for other in [*compat.wrapped_tensors(tensor), *([] if base is None else [base])]:
            value = self.known(other) or self.alias_of(other)
            if value is not None and (
                tensor.requires_grad or other is base or not other.requires_grad
            ):
                return value
        is_view = base is not None or tensor.is_inference()
        if is_view and self.by_storage and compat.storage_id(tensor) is not None:
            return self.by_storage.get(tensor.untyped_storage())
        return None

    def add_source(self, step: Step, tensor: Tensor, *, preexisting: bool = False) -> TensorInfo:
        """Add a step that gives just this tensor. Earlier writes apply if it is `preexisting`."""
        index = len(self.steps)
        self.steps.append(step)
        step.outputs.append((shape_of(tensor), tensor.dtype))
        return self.bind(tensor, ((index, 0, "data"),), -1 if preexisting else index)

    def with_writes(self, tensor: Tensor, value: TensorInfo) -> TensorInfo:
        """The value, brought up to date with writes through other views of the tensor."""
        writes = self.writes.since(tensor, value.as_of)
        if not writes:
            return value
        links = [*value.links, *((step, output, "view") for step, output in writes)]
        # A loop that fills a tensor slice by slice gets a chain of edges, and not all pairs.
        implied = self._recent_ancestors(writes[-1][0])
        kept = tuple(link for link in links if link[:2] not in implied)
        return self.bind(tensor, kept, writes[-1][0], value.parameter)

    def borrowed_writes(self, tensor: Tensor) -> tuple[Link, ...]:
        """The links to what was written into memory that the tensor shares without being a view."""
        lender = self.writes.lender_of(tensor)
        value = None if lender is None else self.known(lender)
        if lender is None or value is None:
            return ()
        return tuple((*link[:2], "view") for link in self.with_writes(lender, value).links)

    def _recent_ancestors(self, index: int) -> set[tuple[int, int]]:
        """The outputs that lead to a write through its first argument, gradients and all."""
        found = set()
        for _ in range(_MAX_VIEW_CHAIN):
            step = self.steps[index]
            if step.detached or not step.links or step.links[0][2] in ("shape", "lost"):
                break
            found.add(step.links[0][:2])
            index = step.links[0][0]
        return found
