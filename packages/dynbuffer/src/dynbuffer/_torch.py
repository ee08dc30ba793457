"""The private parts of PyTorch that this package uses, besides the overrides of `nn.Module`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

ASSIGN_FLAG = "assign_to_params_buffers"
EXTRA_STATE = "_extra_state"


def buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own table of buffers. Unlike `named_buffers`, it has those that are None."""
    return module._buffers


def persistent_names(module: nn.Module) -> list[str]:
    """The names of the module's own persistent buffers."""
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def registries(module: nn.Module) -> list[Any]:
    """The dicts and sets in which the module keeps its attributes, tensors and children."""
    return [
        module._buffers,
        module._parameters,
        module._modules,
        module._non_persistent_buffers_set,
        vars(module),
    ]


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
