"""Banks and dynamic buffers in Transformers, Diffusers and Accelerate."""

import json
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import is_zipfile

import torch
from torch import Tensor

from dynbuffer import _compat
from dynbuffer._bank import MemoryBank
from dynbuffer._bank.saved import is_entry
from dynbuffer._errors import InvalidTypeError, InvalidValueError
from dynbuffer._load.declare import DynamicBufferMixin, M, saved_slots
from dynbuffer._load.parameters import resize_parameter
from dynbuffer._load.placeholders import stands_for_none
from dynbuffer._load.tensors import buffer_dtype

__all__ = ["make_room"]

_DEFAULT_DTYPE = torch.float32  # Transformers changes PyTorch's while it builds a model.


class PreTrainedMixin(DynamicBufferMixin):
    """Lets a Hugging Face model with banks or dynamic tensors, at any depth, save and load.

    List it before the `PreTrainedModel` of Transformers or the `ModelMixin` of Diffusers.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in cls.__mro__[: cls.__mro__.index(PreTrainedMixin)]:
            if base.__name__ in ("PreTrainedModel", "ModelMixin"):
                raise InvalidTypeError(f"List PreTrainedMixin as the first base of {cls.__name__}.")

    def _dynamic_names(self, saved: Collection[str]) -> Collection[str]:
        return super()._dynamic_names(())  # Other keys may be meant for the base model.

    @classmethod
    def _load_pretrained_model(
        cls, model: Any, state_dict: Any, checkpoint_files: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Make room first. This step of `from_pretrained` is private to both libraries."""
        make_room(model, _read(checkpoint_files or ()) if state_dict is None else state_dict)
        load = super()._load_pretrained_model  # type: ignore[misc]
        result = load(model, state_dict, checkpoint_files, *args, **kwargs)
        for module in model.modules():
            if isinstance(module, MemoryBank):
                module._current()  # This frees the loader's copies.
        return result


def make_room(model: M, checkpoint: str | os.PathLike[str] | Mapping[str, Tensor]) -> M:
    """Give banks and dynamic tensors a checkpoint's shapes, for a loader that assigns by name.

    Accelerate's `load_checkpoint_and_dispatch` is such a loader: it runs no load hooks, and needs
    every tensor to exist with the right shape. What is resized has no values until it is loaded.

    `checkpoint` is a state dict, a weights file, the JSON index of several, or a folder with one
    index or one safetensors file. The model is changed in place and returned.
    """
    state = checkpoint if isinstance(checkpoint, Mapping) else _read([checkpoint])
    # A base model and a model with a head load each other's checkpoints.
    base = f"{getattr(model, 'base_model_prefix', '')}."
    spellings = {base + key: key for key in state} | {key.removeprefix(base): key for key in state}
    spellings |= {key: key for key in state}
    banks: dict[MemoryBank, dict[str, Tensor]] = {}
    for key, (module, name) in saved_slots(model, spellings).items():
        saved = state[spellings[key]]
        if isinstance(module, MemoryBank) and is_entry(name):
            banks.setdefault(module, {})[name] = saved
        elif name in _compat.parameters(module):
            resize_parameter(module, name, saved, _DEFAULT_DTYPE)
        elif not stands_for_none(saved):
            dtype = buffer_dtype(getattr(module, name, None), saved, _DEFAULT_DTYPE)
            _compat.buffers(module)[name] = torch.empty(saved.shape, dtype=dtype, device="meta")
    for bank, entries in banks.items():
        bank._make_room(entries)
    return model


def _read(checkpoints: Iterable[str | os.PathLike[str]]) -> dict[str, Tensor]:
    """The tensors of all these checkpoints. They are memory-mapped, so few of them are read."""
    from safetensors import SafetensorError  # All three libraries depend on it.
    from safetensors.torch import load_file

    state = {}
    for path in (path for each in checkpoints for path in _weight_files(Path(each))):
        try:
            if path.suffix == ".safetensors":
                state.update(load_file(path))
            else:
                state.update(torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path)))
        except (SafetensorError, UnpicklingError, EOFError, RuntimeError) as error:
            raise InvalidValueError(f"{path} is not a readable weights file: {error}") from error
    return state


def _weight_files(path: Path) -> list[Path]:
    if path.is_dir():
        found = [*path.glob("*.index.json")] or [*path.glob("*.safetensors")]
        if len(found) != 1:
            raise InvalidValueError(
                f"{path} has {len(found)} index or safetensors files. Pass the file to load."
            )
        (path,) = found
    if path.suffix != ".json":
        return [path]
    try:
        index = json.loads(path.read_bytes())
        return [path.parent / name for name in sorted({*index.get("weight_map", index).values()})]
    except (AttributeError, TypeError, ValueError) as error:
        raise InvalidValueError(f"{path} is not an index of weights files: {error}") from error
