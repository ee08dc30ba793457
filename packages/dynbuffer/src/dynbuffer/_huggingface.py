"""Carry buffer shapes through `save_pretrained` and `from_pretrained`."""

from collections.abc import Callable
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
        self._make_room(_read(saved).get)

    @classmethod
    def _load_pretrained_model(
        cls, model: Any, state_dict: Any, checkpoint_files: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Let the weights have the last word on shapes: the config may be another's, or older.

        This step of `from_pretrained` is private to Transformers. Without it the config serves.
        """
        if state_dict is not None:
            model._make_room(state_dict.get)
        for path in checkpoint_files or ():
            if state_dict is None and str(path).endswith(".safetensors"):
                model._make_room_for_file(path)
        load = super()._load_pretrained_model  # type: ignore[misc]
        return load(model, state_dict, checkpoint_files, *args, **kwargs)

    def _make_room_for_file(self, path: str) -> None:
        from safetensors import safe_open  # Transformers depends on it.

        with safe_open(path, framework="pt") as file:
            keys = set(file.keys())
            self._make_room(lambda key: file.get_tensor(key) if key in keys else None)

    def _make_room(self, saved: Callable[[str], torch.Tensor | None]) -> None:
        """Give each dynamic buffer a meta tensor of the saved one's shape."""
        # A base model and a model with a head load each other's checkpoints.
        prefix = self.base_model_prefix + "."
        for key, (module, name) in dynamic_slots(self).items():
            spellings = key, prefix + key, key.removeprefix(prefix)
            like = next((found for found in map(saved, spellings) if found is not None), None)
            if like is None:
                continue
            dtype = like.dtype
            if isinstance(module, MemoryBank) and name == "rows":
                dtype = module._dtype_for(dtype)
            elif (old := _torch.buffers(module)[name]) is not None:
                dtype = loaded_dtype(old.dtype, dtype)
            setattr(module, name, torch.empty(like.shape, dtype=dtype, device="meta"))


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
