"""Give a parameter another shape, while it stays the object that optimizers and ties know."""

from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from dynbuffer import _compat
from dynbuffer._errors import InvalidValueError, UnsupportedError
from dynbuffer._load.tensors import parameter_dtype

# For each module, the name and the earlier shape of each parameter that was resized.
_resized: WeakKeyDictionary[nn.Module, set[tuple[str, torch.Size]]] = WeakKeyDictionary()
_layers: WeakSet[nn.Module] = WeakSet()  # The modules that have loaded a dynamic weight.
_register_step_hook_once = cache(register_optimizer_step_pre_hook)


def resize_parameter(module: nn.Module, name: str, saved: Any, default: torch.dtype) -> None:
    """Give a parameter new memory for the `saved` entry, which is None if there is none."""
    old: Any = _compat.parameters(module)[name]
    if torch.overrides.is_tensor_like(saved) and not is_lazy(saved) and not is_lazy(old):
        if old is None:
            raise InvalidValueError(
                "the parameter is None, so no earlier optimizer would train it. Start it as "
                "nn.Parameter(torch.empty(0))."
            )
        if old.shape != saved.shape:
            _resized.setdefault(module, set()).add((name, old.shape))
            _register_step_hook_once(_check_optimizer)  # A parameter does not know its optimizers.
            _reallocate(module, old, saved.shape, parameter_dtype(old, saved.dtype, default))
    # Update the sizes of every layer that shares this weight, since a file may name only one.
    if name == "weight" and old is not None and not is_lazy(old) and old.ndim == 2:
        _layers.add(module)
        for layer in _layers:
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.weight is old:
                layer.num_embeddings, layer.embedding_dim = old.shape
            elif isinstance(layer, nn.Linear) and layer.weight is old:
                layer.out_features, layer.in_features = old.shape


def _reallocate(module: nn.Module, old: Tensor, shape: torch.Size, dtype: torch.dtype) -> None:
    in_a_graph = type(old) is nn.Parameter and _compat.is_in_a_graph(old)
    is_in_ddp = in_a_graph and _compat.position()[1] > 1  # DDP would stop averaging it.
    if is_in_ddp or _compat.is_sharded(module) or type(old) is not nn.Parameter:
        raise InvalidValueError(
            f"its shape would change from {tuple(old.shape)} to {tuple(shape)}, but it is fixed. "
            "Load the checkpoint before you shard or convert the model, and before DDP wraps it. "
            "On several ranks, also delete earlier losses."
        )
    new = old.new_empty(shape, dtype=dtype if dtype.is_floating_point or dtype.is_complex else None)
    old.grad = None
    if in_a_graph:  # The parameter needs a new gradient node, which only a change of dtype gives.
        other = torch.float32 if old.dtype == torch.float64 else torch.float64
        old.data = old.new_empty(0, dtype=other)
    old.data = new


def _check_optimizer(optimizer: Optimizer, *_: object) -> None:
    """A fused optimizer would write beyond the end of a state that is too small."""
    if torch.compiler.is_compiling():
        return
    for module, changes in _resized.items():
        for name, earlier in changes:
            parameter = getattr(module, name, None)
            state = optimizer.state.get(parameter, {}).values()  # type: ignore[arg-type]
            shapes = {t.shape for t in state if isinstance(t, Tensor) and t.ndim}
            if parameter is not None and shapes == {earlier} and earlier != parameter.shape:
                raise UnsupportedError(
                    f"A load resized '{name}' to {tuple(parameter.shape)}, but "
                    f"{type(optimizer).__name__} still has state of shape {tuple(earlier)} for it. "
                    "Load the optimizer's state dict too, or create the optimizer after the load."
                )
