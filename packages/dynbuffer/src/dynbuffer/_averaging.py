"""Weight averaging that copies dynamic buffers, since a mean of two banks has no meaning."""

from contextlib import AbstractContextManager

import torch
from torch import nn
from torch.optim import swa_utils

from dynbuffer import _torch
from dynbuffer._bank import MemoryBank
from dynbuffer._module import dynamic_names, dynamic_slots


class AveragedModel(swa_utils.AveragedModel):
    """PyTorch's `AveragedModel`, in which each update copies the model's dynamic buffers."""

    def update_parameters(self, model: nn.Module) -> None:
        """Update the averages, and take over the dynamic buffers as they are now."""
        sources, targets = dynamic_slots(model), dynamic_slots(self.module)
        if len(sources) != len(targets):
            raise ValueError(
                f"The model has the dynamic buffers {list(sources)}, but the averaged model has "
                f"{list(targets)}. Register them all, if need be as None, before averaging."
            )
        with dynamic_buffers_hidden(self.module, model):
            super().update_parameters(model)
        copies: dict[int, torch.Tensor] = {}  # So that tied buffers stay tied.
        # By position, as PyTorch does: the model may be wrapped in DDP, and its copy not.
        for (source, name), (target, _) in zip(sources.values(), targets.values(), strict=True):
            value, old = _torch.buffers(source)[name], _torch.buffers(target)[name]
            if value is None:
                _torch.buffers(target)[name] = None
                continue
            if id(value) not in copies:
                device = (next(self.parameters(), value) if old is None else old).device
                copies[id(value)] = value.detach().to(device, copy=True)
            setattr(target, name, copies[id(value)])
            if isinstance(source, MemoryBank):
                target.set_extra_state(source.get_extra_state())


def dynamic_buffers_hidden(*models: nn.Module) -> AbstractContextManager[None]:
    """Let code that pairs up `buffers()` by position see only those of fixed shape."""
    modules = dict.fromkeys(module for model in models for module in model.modules())
    return _torch.buffers_hidden((m, names) for m in modules if (names := dynamic_names(m)))
