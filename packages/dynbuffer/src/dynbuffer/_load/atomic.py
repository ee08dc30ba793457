"""Load a state dict entirely or not at all."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from dynbuffer import _compat
from dynbuffer._load.declare import dynamic_names, walk


def load_state_dict(
    module: nn.Module, state: Mapping[str, Any], strict: bool = True, assign: bool = False
) -> Any:
    """Do `module.load_state_dict(state)`, but leave the whole model as it was if that fails.

    The arguments, the result and the `RuntimeError` for a state that does not fit are PyTorch's.
    During the call, host memory holds a copy of the parameters and the fixed buffers.
    """
    modules = dict.fromkeys(each for _, each in walk(module))
    # Hooks and overrides may rename, convert or refuse any key, so only a real load can tell
    # whether a checkpoint fits.
    undo = _undo_steps(modules)
    try:
        return module.load_state_dict(state, strict=strict, assign=assign)
    except BaseException as error:
        undo.close()
        error.add_note("Nothing was loaded: the model is as it was.")
        raise


def _undo_steps(modules: Iterable[nn.Module]) -> ExitStack:
    """Closing this restores the extra state, attributes and tensors of these modules."""
    undo = ExitStack()
    tensors: dict[Tensor, bool] = {}  # Whether PyTorch copies into it.
    for module in modules:
        replaced = set(dynamic_names(module))
        tables: list[Any] = [_compat.parameters(module), _compat.buffers(module)]
        for table in tables:
            for name, tensor in table.items():
                if tensor is not None:
                    tensors[tensor] = name not in replaced or tensors.get(tensor, False)
                    undo.callback(table.__setitem__, name, tensor)  # TorchScript has no registries.
        for registry in _compat.registries(module):
            undo.callback(registry.update, registry.copy())
            undo.callback(registry.clear)
        methods = "get_extra_state", "set_extra_state"
        if all(getattr(type(module), each) is not getattr(nn.Module, each) for each in methods):
            undo.callback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))
    for tensor, is_written in tensors.items():
        data = tensor.data
        grad = tensor.grad if tensor.is_leaf else None
        undo.callback(_restore_data, tensor, data, type(tensor), grad)
        if is_written and not (is_lazy(tensor) or tensor.is_meta):
            if data.layout == torch.strided and 0 in data.stride():  # Leave out expanded repeats.
                data = data[tuple(slice(None if stride else 1) for stride in data.stride())]
            copy_back = torch.inference_mode(data.is_inference())(data.copy_)
            undo.callback(copy_back, data.to("cpu", copy=True))
    return undo


def _restore_data(tensor: Tensor, data: Tensor, cls: type[Tensor], grad: Tensor | None) -> None:
    if tensor.device != data.device:  # With `set_swap_module_params_on_conversion(True)`.
        torch.utils.swap_tensors(tensor, data.requires_grad_(tensor.requires_grad))
    else:
        tensor.data = data
    tensor.__class__ = cls  # A lazy tensor changes class when it gets a shape.
    if grad is not None:
        tensor.grad = grad
