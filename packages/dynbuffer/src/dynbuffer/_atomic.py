"""Load a state dict entirely or not at all."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from dynbuffer import _torch
from dynbuffer._module import dynamic_names, walk


def load_state_dict(
    module: nn.Module, state: Mapping[str, Any], strict: bool = True, assign: bool = False
) -> Any:
    """Do `module.load_state_dict(state)`, but leave the whole model as it was if that fails.

    Returns PyTorch's `missing_keys` and `unexpected_keys`, or raises its `RuntimeError` with
    every offending key. During the call, host memory holds a copy of the parameters and of the
    buffers that are not dynamic.
    """
    if not isinstance(state, Mapping):
        raise TypeError(
            f"Expected a state dict, but got {type(state).__name__}. Read a file with "
            "torch.load(path, weights_only=True) first."
        )
    # Hooks and overrides may rename, convert or refuse any key, so only a real load can tell
    # whether a checkpoint fits.
    undo = list(_undo_steps(module))
    try:
        return module.load_state_dict(_without_assign_flags(state), strict=strict, assign=assign)
    except BaseException as error:
        for step in undo:
            step()
        error.add_note("Nothing was loaded: the model is as it was.")
        raise


def _without_assign_flags(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A shallow copy, free of the flag that an earlier `assign=True` left in the checkpoint."""
    clean = OrderedDict(state)
    if (metadata := getattr(state, "_metadata", None)) is not None:
        vars(clean)["_metadata"] = {
            path: {k: v for k, v in entry.items() if k != _torch.ASSIGN_FLAG}
            for path, entry in metadata.items()
        }
    return clean


def _undo_steps(root: nn.Module) -> Iterator[Callable[[], object]]:
    modules = list(dict.fromkeys(module for _, module in walk(root)))
    tensors: dict[int, Tensor] = {}
    written: set[int] = set()
    for module in modules:
        if type(module).set_extra_state is not nn.Module.set_extra_state:
            yield partial(module.set_extra_state, copy.deepcopy(module.get_extra_state()))
        if not isinstance(module, torch.jit.ScriptModule):  # Its tables live in C++.
            for registry in _torch.registries(module):
                yield partial(_refill, registry, registry.copy())
        fixed = set(_torch.persistent_names(module)).difference(dynamic_names(module))
        for name, buffer in _torch.buffers(module).items():
            if buffer is not None:
                tensors[id(buffer)] = buffer
                if name in fixed:
                    written.add(id(buffer))
        for parameter in module.parameters(recurse=False):
            tensors[id(parameter)] = parameter
            written.add(id(parameter))
    for key, tensor in tensors.items():
        yield _SavedTensor(tensor, with_values=key in written).restore


def _refill(registry: Any, content: Any) -> None:
    registry.clear()
    registry.update(content)


class _SavedTensor:
    """What a load can change about a tensor without replacing it."""

    def __init__(self, tensor: Tensor, with_values: bool) -> None:
        self._tensor, self._class, self._data = tensor, type(tensor), tensor.data
        self._values = None
        if with_values and not (is_lazy(tensor) or tensor.is_meta):
            self._values = self._elements().to("cpu", copy=True)

    def _elements(self) -> Tensor:
        """The data without the repeats of an expanded tensor, into which nothing can be copied."""
        data = self._data
        if data.layout == torch.strided and 0 in data.stride():
            return data[tuple(slice(None if stride else 1) for stride in data.stride())]
        return data

    def restore(self) -> None:
        tensor, data = self._tensor, self._data
        if self._values is not None:
            with torch.inference_mode(data.is_inference()), torch.no_grad():
                self._elements().copy_(self._values)
        if tensor.device != data.device:  # With `set_swap_module_params_on_conversion(True)`.
            torch.utils.swap_tensors(tensor, data.requires_grad_(tensor.requires_grad))
        else:
            tensor.data = data
        tensor.__class__ = self._class  # A lazy tensor changes class when it gets a shape.
