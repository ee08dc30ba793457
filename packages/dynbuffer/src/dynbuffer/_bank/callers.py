"""Notice a tracer, wrapper or loader that would lose, repeat or misread a bank's rows."""

import threading
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from dynbuffer import _compat
from dynbuffer._bank.store import are_identical
from dynbuffer._errors import UnsupportedError
from dynbuffer._load.tensors import Watched

NEEDS_ROOM = (
    "This loader assigns tensors by name, and cannot size a MemoryBank. For from_pretrained, list "
    "dynbuffer.PreTrainedMixin as the model's first base class. For Accelerate, first call "
    "dynbuffer.huggingface.make_room(model, checkpoint)."
)
_AVERAGING = (
    "To average weights, use torch's AveragedModel. To copy a bank, write "
    "copy.bank.load_state_dict(model.bank.state_dict())."
)


def check_writer(bank: nn.Module) -> None:
    if _compat.is_recomputing():
        raise UnsupportedError(
            "Activation checkpointing is running MemoryBank.append again, which would add the "
            "rows twice. Return them from the checkpointed function, and append them outside it."
        )
    if _compat.is_replica(bank):
        raise UnsupportedError(
            "nn.DataParallel discards what its copies of a MemoryBank append. Use "
            "DistributedDataParallel, or append outside the forward pass."
        )


def check_loader(own: Tensor) -> None:
    """Name the remedy when Accelerate is about to assign a tensor of another shape."""
    value = _compat.value_being_assigned()
    if value is not None and value.shape != own.shape:
        raise UnsupportedError(NEEDS_ROOM)


class Change:
    """When a bank last changed, and whether a state dict taken since then has been edited.

    The time is a position among the autograd nodes that a thread creates. Activation checkpointing
    repeats a forward pass. If that pass came before the change, it would now read other rows.
    """

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._position = _compat.next_node_number()
        self._readers: set[int] = set()
        self._counter: Tensor | None = None  # It counts the edits of all those state dicts.

    def watched(self, entry: Tensor) -> Tensor:
        """A state dict's entry, whose edits are counted apart from those of `bank.rows`."""
        with torch.inference_mode(False):
            if self._counter is None:
                self._counter = torch.empty(0, device="cpu")
            return _compat.with_edit_count_of(self._counter, entry).as_subclass(Watched)

    def is_written(self) -> bool:
        return self._counter is not None and _compat.edit_count(self._counter) > 0

    def check_state_dicts(self) -> None:
        if self.is_written() and not _compat.dcp_set_arguments():  # That reads, and then loads.
            raise UnsupportedError(
                "Other code has written into this bank's state dict, which may have blended its "
                "rows or replaced only some. After filling a state dict, pass it to "
                f"load_state_dict. {_AVERAGING}"
            )

    def check_reader(self) -> None:
        if _compat.is_recomputing():
            if not self._readers or _compat.running_node_number() < self._position:
                raise UnsupportedError(
                    "Activation checkpointing is reading a MemoryBank again, but the bank has "
                    "changed since the forward pass, so the gradients would be wrong. Pass "
                    "bank.rows to the checkpointed function as an argument, or append after the "
                    "backward pass."
                )
        elif (thread := threading.get_ident()) not in self._readers:
            self._readers.add(thread)
            if thread != self._thread:  # Each thread numbers its own nodes.
                self._position = max(self._position, _compat.next_node_number())


class Marker(Watched):
    """An empty tensor that stands for a bank in `model.buffers()`. Its results are markers too.

    A loop that copies or blends one model's buffers into another's cannot reach the rows. So an
    operation on the markers of two banks raises, unless their rows are the same already. A check
    for NaN or infinity sees those of the bank.
    """

    bank: Any  # A weak reference.
    cloned_at: Change | None = None

    @staticmethod
    def of(bank: nn.Module, device: torch.device) -> Tensor:
        with torch.inference_mode(False):
            marker = torch.empty(0, device=device).as_subclass(Marker)
        vars(marker)["bank"] = ref(bank)
        return marker

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The operations on lists, such as `_foreach_lerp_`, pair them up by position.
        firsts = _compat.tree_leaves(args[:1])
        own = [each for each in firsts if isinstance(each, Marker)]
        others = [each for each in _compat.tree_leaves(args[1:]) if isinstance(each, Marker)]
        if func.__name__ in ("isfinite", "isnan", "isinf") and own and own[0].bank():
            floats = [t for t in own[0].bank()._current().columns.values() if t.is_floating_point()]
            return func(torch.cat([t[~t.isfinite()] for t in floats] or [torch.empty(0)]))
        for a, b in zip(own, own[1:] if func is torch.stack else others, strict=False):
            is_backup = b.cloned_at and b.bank() and b.cloned_at is not b.bank()._change
            check_same_rows(a.bank(), None if is_backup and "copy_" in func.__name__ else b.bank())
        with _compat.ignoring_subclasses():
            result = func(*args, **(kwargs or {}))
        for a, b in zip(firsts, _compat.tree_leaves(result), strict=False):
            if isinstance(a, Marker) and type(b) is Tensor and not b.numel() and a.bank():
                b.__class__ = Marker
                vars(b).update(vars(a))
                if func.__name__ == "clone":
                    vars(b)["cloned_at"] = a.cloned_at or a.bank()._change
        return result


def check_same_rows(bank: Any, other: Any) -> None:
    """Raise unless both banks have the same rows. `other` is None if its rows are gone."""
    if bank is None or other is bank:
        return
    if other is None or not are_identical(bank._current().columns, other._current().columns):
        raise UnsupportedError(
            f"'{bank._name}' was given the buffers of another model or an earlier time, but they "
            f"do not include a bank's rows. Pass functional_call a state dict. {_AVERAGING}"
        )
