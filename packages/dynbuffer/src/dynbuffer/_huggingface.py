"""Carry buffer shapes through `save_pretrained` and `from_pretrained`, in the model's config."""

from typing import Any

import torch
from torch.nn.parameter import is_lazy

from dynbuffer import _torch
from dynbuffer._bank import MemoryBank
from dynbuffer._module import DynamicBufferMixin, dynamic_slots
from dynbuffer._tensors import loaded_dtype

_FIELD = "dynbuffer"
_VERSION = 1


class PreTrainedMixin(DynamicBufferMixin):
    """Lets a Hugging Face model with banks or dynamic buffers, at any depth, save and load.

    List it before the `PreTrainedModel` base, and end `__init__` with `self.post_init()` as usual.
    """

    config: Any
    base_model_prefix: str

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in cls.__mro__[: cls.__mro__.index(PreTrainedMixin)]:
            if base.__name__ == "PreTrainedModel":
                raise TypeError(f"{cls.__name__} must list PreTrainedMixin as its first base.")

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        """Note the shape and dtype of each dynamic buffer in the config, then save."""
        state = kwargs.get("state_dict", args[2] if len(args) > 2 else None)
        forms = {}
        for key, (module, name) in dynamic_slots(self).items():
            tensor = _torch.buffers(module)[name] if state is None else state.get(key)
            if tensor is not None and not is_lazy(tensor):
                dtype = str(tensor.dtype).removeprefix("torch.")
                forms[key] = {"shape": list(tensor.shape), "type": dtype}
        setattr(self.config, _FIELD, {"version": _VERSION, "buffers": forms})
        return super().save_pretrained(*args, **kwargs)  # type: ignore[misc]

    def post_init(self) -> None:
        """Size the buffers if `from_pretrained` is building the model, as it does on meta."""
        super().post_init()  # type: ignore[misc]
        saved = getattr(self.config, _FIELD, None)
        if saved is None or torch.get_default_device().type != "meta":
            return
        # A base model and a model with a head load each other's checkpoints.
        prefix = self.base_model_prefix + "."
        forms = _read(saved)
        for key, (module, name) in dynamic_slots(self).items():
            spellings = key, prefix + key, key.removeprefix(prefix)
            room = next((forms[spelling] for spelling in spellings if spelling in forms), None)
            if room is None:
                continue
            if isinstance(module, MemoryBank) and name == "rows":
                room = room.to(module._dtype_for(room.dtype))
            elif (old := _torch.buffers(module)[name]) is not None:
                room = room.to(loaded_dtype(old.dtype, room.dtype))
            setattr(module, name, room)


def _read(saved: Any) -> dict[str, torch.Tensor]:
    dtypes = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
    try:
        if saved["version"] > _VERSION:
            raise ValueError(
                f"The config's '{_FIELD}' field has format {saved['version']}, and this dynbuffer "
                f"reads up to {_VERSION}. Upgrade dynbuffer."
            )
        return {
            key: torch.empty(form["shape"], dtype=dtypes[form["type"]], device="meta")
            for key, form in saved["buffers"].items()
        }
    except (AttributeError, KeyError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"The config's '{_FIELD}' field is damaged ({error!r}). It needs a version, and a "
            "shape and type for each of its buffers. Restore config.json as it was saved."
        ) from error
