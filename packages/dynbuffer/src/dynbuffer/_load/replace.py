"""Load one module's dynamic buffers and parameters, as a step inside PyTorch's own load."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from dynbuffer import _compat
from dynbuffer._errors import InvalidValueError
from dynbuffer._load.parameters import resize_parameter
from dynbuffer._load.placeholders import stands_for_none
from dynbuffer._load.tensors import Watched, buffer_dtype, identical

# Earlier releases saved a table beside a gathered buffer, under the buffer's key and this.
NOTE_SUFFIX = "@ranks"
# In a module's entry in a state dict's metadata: whether each dynamic buffer held a tensor.
METADATA_KEY = "dynamic_buffers_v1"

_ties: Any = WeakIdKeyDictionary()  # A `_Tie` for each tensor from before a load.


class _Tie(NamedTuple):
    """The buffers that held one tensor. This outlives the load, so it refers to them weakly."""

    load: object  # The load's list of errors, which identifies one `load_state_dict` call.
    replaced: list[tuple[ref[nn.Module], str]]
    waiting: list[tuple[ref[nn.Module], str]]


@dataclass
class Load:
    """One module's turn in a `load_state_dict` call.

    The arguments after `module` are those of `nn.Module._load_from_state_dict`.
    """

    module: nn.Module
    state_dict: dict[str, Any]
    prefix: str
    local_metadata: dict[str, Any]
    strict: bool
    missing_keys: list[str]
    unexpected_keys: list[str]
    error_msgs: list[str]
    _taken: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.assign = bool(self.local_metadata.get(_compat.ASSIGN_FLAG))
        self.held_tensor: dict[str, bool] = self.local_metadata.get(METADATA_KEY, {})

    def run(self, step: Callable[["Load"], None], stock: Callable[..., None]) -> None:
        """Call `stock`, leaving to it only the keys that `step` does not take.

        `step` runs after the user's pre-hooks and overrides, which may rename keys.
        """

        @torch.inference_mode(False)  # Buffers made in inference mode could not be trained with.
        def hook(*_: object) -> None:
            step(self)

        missing = self.missing_keys
        known = len(missing)
        lists = missing, self.unexpected_keys, self.error_msgs
        try:
            with self.module.register_load_state_dict_pre_hook(hook):
                stock(self.state_dict, self.prefix, self.local_metadata, self.strict, *lists)
        finally:
            self.state_dict.update(self._taken)
            # PyTorch leaves this flag in the checkpoint, where it turns later loads into assigns.
            self.local_metadata.pop(_compat.ASSIGN_FLAG, None)
        missing[known:] = [k for k in dict.fromkeys(missing[known:]) if k not in self._taken]

    def names(self) -> list[str]:
        """The names of the checkpoint's entries for the module itself, notes left out."""
        own = (key[len(self.prefix) :] for key in self.state_dict if key.startswith(self.prefix))
        return [name for name in own if "." not in name and not name.endswith(NOTE_SUFFIX)]

    def take(self, name: str) -> Any:
        """The checkpoint's entry for `name`, or None. PyTorch's load will not see it."""
        key = self.prefix + name
        if key not in self.state_dict:
            return None
        value = self.state_dict.pop(key)
        self._taken.setdefault(key, value)
        if not isinstance(value, Tensor) and torch.overrides.is_tensor_like(value):
            return torch.detach(value)  # Lightning reads such a stand-in from disk when it is used.
        return value

    def take_tensor(self, name: str) -> Tensor:
        value = self.take(name)
        self.take(name + NOTE_SUFFIX)
        if not isinstance(value, Tensor):
            raise InvalidValueError(f"expected a tensor, but found {type(value).__name__}.")
        return value.detach() if value.requires_grad or isinstance(value, Watched) else value

    def fail(self, name: str, reason: object) -> None:
        self.error_msgs.append(f'Cannot load "{self.prefix}{name}": {reason}')

    def replace_buffer(self, name: str, fixed_twins: dict[str, Any]) -> None:
        saved: Any = self.state_dict.get(self.prefix + name)
        try:
            if stands_for_none(saved) or (saved is None and self.held_tensor.get(name) is False):
                self.take(name)
                if name in _compat.buffers(self.module):
                    _compat.buffers(self.module)[name] = None
            elif self.prefix + name not in self.state_dict:
                self._put(name, None)
            elif fixed_twins and all(identical(t, saved) for t in fixed_twins.values()):
                # PyTorch now loads this buffer in place, so that the tie holds.
                if saved.shape != getattr(self.module, name).shape:
                    self.fail(name, f"it is tied to {[*fixed_twins]}. Make those dynamic too.")
            elif not is_lazy(saved):  # A lazy module that never ran has no values to load.
                self._put(name, self._converted(name, self.take_tensor(name)))
        except (ValueError, RuntimeError) as error:
            self.fail(name, error)

    def _put(self, name: str, new: Tensor | None) -> None:
        """Put `new` in the buffer's place, or the tensor that a tied buffer got if that is equal.

        `new` is None if the checkpoint lacks the buffer, as safetensors saves one name of a tied
        group. It then gets what a twin gets, earlier or later, unless they shared an empty tensor.
        """
        buffers = _compat.buffers(self.module)
        old = buffers.get(name)
        if new is not None:
            buffers[name] = new
        if old is None or (new is None and (is_lazy(old) or old.numel() == 0)):
            return
        tie = _ties.get(old)
        if tie is None or tie.load is not self.error_msgs:
            tie = _ties[old] = _Tie(self.error_msgs, [], [])
        (tie.waiting if new is None else tie.replaced).append((ref(self.module), name))
        if not tie.replaced or len(tie.replaced) + len(tie.waiting) == 1:
            return
        first_owner, first_name = tie.replaced[0]
        first = getattr(first_owner(), first_name)
        if new is not None and first.device == new.device and identical(first, new):
            buffers[name] = first
        while tie.waiting:
            owner, follower = tie.waiting.pop()
            _compat.buffers(owner())[follower] = first

    def _converted(self, name: str, value: Tensor) -> Tensor:
        """A copy of `value` for this buffer, or `value` itself if the load assigns."""
        if self.assign:
            return value
        old = _compat.buffers(self.module).get(name)
        if old is not None and not old.is_meta:
            device = old.device
        else:  # The buffer has no device of its own.
            others = () if value.is_meta else chain(self.module.parameters(), self.module.buffers())
            device = next((t.device for t in others if not t.is_meta), value.device)
        dtype = buffer_dtype(old, value, torch.get_default_dtype())
        return value.to(device, dtype, copy=True)

    def resize_parameter(self, name: str) -> None:
        saved = self.state_dict.get(self.prefix + name)
        try:
            if name not in _compat.parameters(self.module):
                raise InvalidValueError("it is listed as dynamic, but is no parameter. Correct it.")
            resize_parameter(self.module, name, saved, torch.get_default_dtype())
        except ValueError as error:
            self.take(name)
            self.fail(name, error)
