"""Load one module's dynamic buffers, as a step inside PyTorch's own load."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from dynbuffer import _ranks, _torch
from dynbuffer._tensors import loaded_dtype
from dynbuffer._ties import Ties


class Load:
    """One module's turn in a `load_state_dict` call.

    The arguments after `module` are those of `nn.Module._load_from_state_dict`.
    """

    def __init__(
        self,
        module: nn.Module,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        self.module, self.state, self.prefix, self.errors = module, state, prefix, errors
        self._metadata, self._missing = metadata, missing
        self._arguments = (state, prefix, metadata, strict, missing, unexpected, errors)
        self._assign = bool(metadata.get(_torch.ASSIGN_FLAG))
        self._ties = Ties.of_load(errors)
        self._taken: dict[str, Any] = {}

    def run(self, step: Callable[["Load"], None], stock: Callable[..., None]) -> None:
        """Call `stock`, leaving to it only the keys that `step` does not take.

        `step` runs after the user's pre-hooks and overrides, which may rename keys.
        """

        def hook(*_: object) -> None:
            if torch.is_inference_mode_enabled():
                with torch.inference_mode(False):  # Or the buffers could not be trained with.
                    step(self)
            else:
                step(self)

        missing, taken = self._missing, self._taken
        known = len(missing)
        try:
            _torch.load_with_last_hook(self.module, hook, stock, *self._arguments)
        finally:
            self.state.update(taken)
            # PyTorch leaves this flag in the checkpoint, where it turns later loads into assigns.
            self._metadata.pop(_torch.ASSIGN_FLAG, None)
        missing[known:] = [key for key in missing[known:] if key not in taken]

    def take(self, name: str) -> Any:
        """The checkpoint's entry for `name`, or None. PyTorch's load will not see it."""
        key = self.prefix + name
        if key not in self.state:
            return None
        value = self._taken[key] = self.state.pop(key)
        return value

    def fail(self, name: str, reason: object) -> None:
        """Add to the errors that `load_state_dict` raises at its end."""
        self.errors.append(f'Cannot load "{self.prefix}{name}": {reason}')

    def replace_all(self, names: Iterable[str]) -> None:
        """Give each named buffer the checkpoint's tensor."""
        table = _torch.buffers(self.module)
        for name in names:
            key = self.prefix + name
            if key not in self.state:
                if (old := table[name]) is not None:
                    self._ties.follow(self.module, name, old)
            elif not is_lazy(self.state[key]):  # An unused lazy module saves its placeholders.
                try:
                    self.replace(name, self.take_share(name)[0])
                except (ValueError, RuntimeError) as error:
                    self.fail(name, error)

    def take_share(self, name: str) -> tuple[Tensor, _ranks.Part | None]:
        """Take a buffer's entry; of one gathered from several ranks, this rank's share."""
        value, table = self.take(name), self.take(name + _ranks.TABLE_SUFFIX)
        if not isinstance(value, Tensor):
            raise ValueError(f"expected a tensor, but the checkpoint has {type(value).__name__}.")
        if table is None:
            return value, None
        per_rank = name in _ranks.per_rank_names(self.module)
        return _ranks.deal(value, table, *(_ranks.position() if per_rank else (0, 1)))

    def replace(self, name: str, value: Tensor, dtype: torch.dtype | None = None) -> None:
        """Put `value` in a buffer's place, or a copy unless the load assigns."""
        table = _torch.buffers(self.module)
        old = table[name]
        if value.requires_grad or type(value) is not Tensor:
            value = value.detach()
        new = value if self._assign else self._copy(value, old, dtype)
        table[name] = new if old is None else self._ties.replace(self.module, name, old, new)

    def _copy(self, value: Tensor, old: Tensor | None, dtype: torch.dtype | None) -> Tensor:
        if dtype is None:
            dtype = value.dtype if old is None else loaded_dtype(old.dtype, value.dtype)
        if old is not None and (device := old.device).type != "meta":
            if value.is_meta:
                raise ValueError("the checkpoint's tensor is on the meta device and has no data.")
        else:
            device = value.device if value.is_meta else _device_of(self.module, value.device)
        if dtype is value.dtype and device == value.device:
            return value.clone()
        return value.to(device, dtype, copy=True)


def _device_of(module: nn.Module, default: torch.device) -> torch.device:
    tensors = chain(module.parameters(), module.buffers())
    return next((t.device for t in tensors if t.device.type != "meta"), default)
