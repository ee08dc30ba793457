"""Make room for a checkpoint whose loader only fills tensors that have the right shape."""

import os
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from dynbuffer import _ranks
from dynbuffer._module import dynamic_slots

if TYPE_CHECKING:
    from torch.distributed.checkpoint.storage import StorageReader


def sized_state_dict(
    model: nn.Module, checkpoint: "str | os.PathLike[str] | StorageReader", prefix: str = ""
) -> dict[str, Any]:
    """A state dict for `torch.distributed.checkpoint.load` to fill, sized from the metadata.

    Afterwards pass it to `model.load_state_dict`. `checkpoint` is a folder or a storage reader.
    `prefix` is the key that the model was saved under, such as "model" for `{"model": state}`.
    """
    # Importing this takes longer than importing all the rest.
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.metadata import TensorStorageMetadata

    reader = (
        FileSystemReader(checkpoint) if isinstance(checkpoint, str | os.PathLike) else checkpoint
    )
    saved = reader.read_metadata().state_dict_metadata
    prefix = prefix.removesuffix(".") + "." if prefix else ""
    state = model.state_dict()
    slots = dynamic_slots(model)
    for key in slots:
        for name in (key, key + _ranks.TABLE_SUFFIX):
            if isinstance(entry := saved.get(prefix + name), TensorStorageMetadata):
                state[name] = torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
    keys = [*state, *slots]
    if keys and not any(prefix + key in saved for key in keys):
        hint = _hint(keys, saved)
        raise ValueError(f"The checkpoint has no key such as '{prefix}{keys[0]}'. {hint}")
    return state


def _hint(keys: list[str], saved: Collection[str]) -> str:
    if found := {name.removesuffix(key) for key in keys for name in saved if name.endswith(key)}:
        return f"Try prefix={min(found).removesuffix('.')!r}."
    if all(key.startswith(("module.", "_orig_mod.")) for key in keys):
        return "Pass the model itself, not its DDP or torch.compile wrapper."
    return "Is it another model's?"
