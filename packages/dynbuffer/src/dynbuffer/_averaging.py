"""Weight averaging that copies dynamic buffers, since a mean of two banks has no meaning."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel as AveragedModel  # Pickles look for it here.

from dynbuffer import _compat
from dynbuffer._bank import MemoryBank
from dynbuffer._bank.saved import MARKER
from dynbuffer._errors import InvalidValueError
from dynbuffer._load.declare import dynamic_modules, dynamic_names, dynamic_parameter_names
from dynbuffer._load.placeholders import NONE_SHAPE


def update_average(average: AveragedModel, model: nn.Module) -> None:
    """Stands in for `update_parameters`. Pickles of an averaged model name this function."""
    with fixed_shapes(model, average.module) as pairs:
        type(average).update_parameters(average, model)
    for source, target in pairs:
        entries = {name: getattr(source, name, None) for name in dynamic_names(source)}
        for name, entry in entries.items():
            if entry is None:
                entries[name] = torch.empty(NONE_SHAPE)
            if not hasattr(target, name) and not isinstance(target, MemoryBank):
                target.register_buffer(name, None)
        target.load_state_dict(entries, strict=False)


@contextmanager
def fixed_shapes(
    model: nn.Module, average: nn.Module
) -> Iterator[list[tuple[nn.Module, nn.Module]]]:
    """Hide both models' dynamic buffers, for code that pairs up their tensors by position.

    It yields their dynamic modules in pairs, by position, since a DDP wrapper changes the names.
    """
    # Batch norm's statistics are dynamic only by the default of `make_dynamic`, and are averaged.
    sources = [module for module in dynamic_modules(model) if not _compat.is_norm(module)]
    targets = [module for module in dynamic_modules(average) if not _compat.is_norm(module)]
    if len(sources) != len(targets):
        raise InvalidValueError(
            f"The model has {len(sources)} banks and dynamic modules, but the averaged model has "
            f"{len(targets)}. Create them all before averaging."
        )
    pairs = list(zip(sources, targets, strict=True))
    for source, target in pairs:
        for name in dynamic_parameter_names(source):
            value = getattr(source, name)
            old = getattr(target, name)
            if value is not None and (old is None or old.shape != value.shape):
                target.load_state_dict({name: value}, strict=False)
    hidden = [(m, [*dynamic_names(m), MARKER]) for m in {*sources, *targets}]
    with _compat.buffers_hidden(hidden):
        yield pairs
