"""Make room for a checkpoint whose loader only fills tensors that have the right shape."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from dynbuffer import _compat
from dynbuffer._errors import InvalidValueError
from dynbuffer._load.declare import dynamic_slots, is_free, saved_slots, walk
from dynbuffer._load.placeholders import substituted
from dynbuffer._load.replace import NOTE_SUFFIX


def sized_state_dict(model: nn.Module, checkpoint: Any, prefix: str = "") -> dict[str, Any]:
    """Build a state dict for `torch.distributed.checkpoint.load` to fill.

    `model` has no DDP or `torch.compile` wrapper. `checkpoint` is a folder or a storage reader.
    `prefix` is the key that the model was saved under, such as "model" for `{"model": state}`.

    Pass the filled state dict to `model.load_state_dict`. PyTorch's reader unpickles the
    checkpoint's metadata, so open only checkpoints that you trust.
    """
    saved = read_metadata(checkpoint)
    prefix = prefix.removesuffix(".") + "." if prefix else ""
    with sized(model, saved, prefix):
        state = model.state_dict()
    keys = [*state, *dynamic_slots(model)]
    if keys and not any(prefix + key in saved for key in keys):
        raise InvalidValueError(
            f"The checkpoint has keys such as {list(saved)[:3]}, but none such as "
            f"'{prefix}{keys[0]}'. Check `prefix`, and pass the model itself, not its wrapper."
        )
    return state


def read_metadata(checkpoint: Any) -> Any:
    # Importing this takes longer than importing all the rest.
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    if isinstance(checkpoint, str | os.PathLike):
        checkpoint = FileSystemReader(checkpoint)
    return checkpoint.read_metadata().state_dict_metadata


def sized(model: nn.Module, saved: Mapping[str, Any], prefix: str) -> AbstractContextManager[None]:
    """Inside this block, the dynamic entries of the model's state dict have the saved shapes."""
    forms = {
        key.removeprefix(prefix): entry
        for key, entry in saved.items()
        if key.startswith(prefix) and hasattr(entry, "properties")
    }
    entries: dict[nn.Module, dict[str, Tensor | None]] = {}
    for key, (module, name) in dynamic_slots(model).items():
        # Earlier releases saved no key for a buffer that was None.
        if key not in forms and getattr(module, name, None) is None:
            entries.setdefault(module, {})[name] = None
    modules = dict(walk(model))
    slots = saved_slots(model, forms)
    for key, form in forms.items():
        name = key.rpartition(".")[2]
        owner: Any = modules.get(key.removesuffix(name))
        # The loader would skip a buffer that is not registered yet. Ask for it too.
        is_new = getattr(owner, "dynamic_buffers", ()) is None and is_free(owner, name)
        is_dynamic = is_new or key.removesuffix(NOTE_SUFFIX) in slots
        if is_dynamic and not (name in _compat.parameters(owner) and _compat.is_sharded(owner)):
            room = torch.empty(form.size, dtype=form.properties.dtype, device="cpu")
            entries.setdefault(owner, {})[name] = room
    return substituted(entries)
