"""The private parts of PyTorch that this package uses, besides the overrides of `nn.Module`."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

ASSIGN_FLAG = "assign_to_params_buffers"
EXTRA_STATE = "_extra_state"


def buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own table of buffers. Unlike `named_buffers`, it has those that are None."""
    return module._buffers


def parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def is_persistent(module: nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def persistent_names(module: nn.Module) -> list[str]:
    """The names of the module's own persistent buffers."""
    skipped = module._non_persistent_buffers_set
    return [name for name, _ in module._buffers.items() if name not in skipped]


class SavedRegistries:
    """The dicts and sets in which modules keep their attributes, tensors and children."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._registries: list[Any] = []
        self._scripted: list[tuple[Any, str, Any]] = []
        for m in modules:
            if isinstance(m, torch.jit.ScriptModule):  # Its tables are fixed, and live in C++.
                tables = m._buffers, m._parameters
                self._scripted += [(table, *item) for table in tables for item in table.items()]
            else:
                self._registries += (
                    m._buffers,
                    m._parameters,
                    m._modules,
                    m._non_persistent_buffers_set,
                    vars(m),
                )
        self._contents = [registry.copy() if registry else () for registry in self._registries]

    def restore(self) -> None:
        for registry, content in zip(self._registries, self._contents, strict=True):
            registry.clear()
            registry.update(content)
        for table, name, tensor in self._scripted:
            table[name] = tensor


@contextmanager
def buffers_hidden(hidden: Iterable[tuple[nn.Module, Iterable[str]]]) -> Iterator[None]:
    """Take the named buffers out of their modules for a while."""
    tables = [(vars(module), vars(module)["_buffers"], set(names)) for module, names in hidden]
    try:
        for attributes, table, names in tables:
            attributes["_buffers"] = {k: v for k, v in table.items() if k not in names}
        yield
    finally:
        for attributes, table, _ in tables:
            attributes["_buffers"] = table


def has_load_code(module: nn.Module, besides: type) -> bool:
    """Whether hooks, or classes other than `besides`, take part in loading this module."""
    if module._load_state_dict_pre_hooks:
        return True
    for cls in type(module).__mro__:
        if cls is not besides and "_load_from_state_dict" in cls.__dict__:
            return cls is not nn.Module
    return False


def load_with_last_hook(
    module: nn.Module, hook: Callable[..., None], load: Callable[..., None], *args: Any
) -> None:
    """Call `load(*args)`, with `hook` running after all the module's own load pre-hooks."""
    hooks = module._load_state_dict_pre_hooks
    hooks[-1] = hook  # PyTorch's handles count up from 0.
    try:
        load(*args)
    finally:
        del hooks[-1]


def storage_users(tensor: Tensor) -> int:
    """How many objects hold the tensor's storage, those saved for a backward pass included."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def exclude_from_ddp(root: nn.Module, keys: Iterable[str]) -> None:
    """Have a `DistributedDataParallel` around `root` leave these buffers alone."""
    attribute = "_ddp_params_and_buffers_to_ignore"
    # `torch.compile(root)` forwards the attribute, and puts a prefix on every buffer's name.
    names = {prefix + key for key in keys for prefix in ("", "_orig_mod.")}
    setattr(root, attribute, sorted(names.union(getattr(root, attribute, ()))))


def running_ddp() -> DistributedDataParallel | None:
    """The wrapper whose forward pass is running, if any."""
    return DistributedDataParallel._active_ddp_module


def ddp_copies(ddp: DistributedDataParallel, key: str) -> bool:
    """Whether the wrapper gives this buffer rank 0's values at each forward pass."""
    return ddp.forward_sync_buffers and key not in ddp.parameters_to_ignore


def is_jit_tracing() -> bool:
    return bool(torch._C._is_tracing())


def is_recomputing() -> bool:
    """Whether activation checkpointing is repeating a forward pass. A backward hook is not that."""
    if torch._C._current_graph_task_id() == -1:
        return False
    for frame, _ in traceback.walk_stack(None):
        caller = frame.f_globals.get("__name__")
        if caller in ("torch.utils.checkpoint", "torch.autograd"):
            return bool(caller == "torch.utils.checkpoint")
    return False
