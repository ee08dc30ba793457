"""Load one module's dynamic buffers, as a step inside PyTorch's own load."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from dynbuffer import _ranks, _torch
from dynbuffer._tensors import compact, loaded_dtype
from dynbuffer._ties import Ties


class Load:
    """One module's turn in a `load_state_dict` call.

    The arguments after `module` are those of `nn.Module._load_from_state_dict`.
    """

    def __init__(
        self,
        module: nn.Module,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        self.module, self.state, self.prefix = module, state_dict, prefix
        self._metadata, self._missing, self._errors = local_metadata, missing_keys, error_msgs
        self._arguments = (
            state_dict,
            prefix,
            local_metadata,
            strict,
            missing_keys,
            unexpected_keys,
            error_msgs,
        )
        self._assign = bool(local_metadata.get(_torch.ASSIGN_FLAG))
        self._ties = Ties.of_load(error_msgs)
        self._table = _torch.buffers(module)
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
        self._errors.append(f'Cannot load "{self.prefix}{name}": {reason}')

    def replace_all(self, names: Iterable[str]) -> None:
        """Give each named buffer the checkpoint's tensor."""
        state, prefix, taken = self.state, self.prefix, self._taken
        for name in names:
            key = prefix + name
            try:
                if type(state.get(key)) is Tensor and key + _ranks.TABLE_SUFFIX not in state:
                    value = taken[key] = state.pop(key)  # The usual case, in fewer calls.
                    self.replace(name, value)
                elif key not in state:
                    self._ties.follow(self.module, name)
                elif not is_lazy(state[key]):  # An unused lazy module saves its placeholders.
                    self.replace(name, self.take_share(name)[0])
            except (ValueError, RuntimeError) as error:
                self.fail(name, error)

    def take_share(self, name: str) -> tuple[Tensor, _ranks.Part | None]:
        """Take a buffer's entry; of one gathered from several ranks, this rank's share."""
        value, table = self.take(name), self.take(name + _ranks.TABLE_SUFFIX)
        if not isinstance(value, Tensor):
            raise ValueError(f"expected a tensor, but the checkpoint has {type(value).__name__}.")
        if table is None:
            return value.detach(), None
        per_rank = name in _ranks.per_rank(self.module)
        rank, world = _ranks.position() if per_rank else (0, 1)
        share, part = _ranks.deal(value.detach(), table, rank, world)
        # An assigned slice would keep the rows of all ranks alive, and save them again.
        return compact(share) if self._assign and world > 1 else share, part

    def replace(self, name: str, value: Tensor, dtype: torch.dtype | None = None) -> None:
        """Put a copy of `value` in a buffer's place, or `value` itself if the load assigns."""
        if value.requires_grad:
            value = value.detach()
        if not self._assign:
            value = self._copy(value, self._table[name], dtype)
        self._ties.replace(self.module, name, value)

    def _copy(self, value: Tensor, old: Tensor | None, dtype: torch.dtype | None) -> Tensor:
        if old is None:
            return value.to(_device_of(self.module, value.device), dtype, copy=True)
        if dtype is None and old.dtype is value.dtype and old.is_cpu and value.is_cpu:
            return value.clone()
        device = _device_of(self.module, value.device) if old.is_meta else old.device
        if value.is_meta and device.type != "meta":
            raise ValueError("the checkpoint's tensor is on the meta device and has no data.")
        return value.to(device, dtype or loaded_dtype(old.dtype, value.dtype), copy=True)


def _device_of(module: nn.Module, default: torch.device) -> torch.device:
    """Where to put data for a buffer that has no device of its own."""
    if default.type == "meta":
        return default
    tensors = chain(module.parameters(), module.buffers())
    return next((t.device for t in tensors if t.device.type != "meta"), default)
