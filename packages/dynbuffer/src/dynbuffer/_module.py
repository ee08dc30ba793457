"""Declare which buffers are dynamic: by base class, or on a module that exists."""

import difflib
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar
from weakref import ref

import torch
from torch import Tensor, nn

from dynbuffer import _torch
from dynbuffer._loading import Load

M = TypeVar("M", bound=nn.Module)


class DynamicBufferMixin(nn.Module):
    """Lets a module's own persistent buffers take the checkpoint's shape when it loads.

    Combine it with any other module class, such as `LightningModule`. Set `dynamic_buffers` to
    some names to keep PyTorch's shape check on all other buffers.
    """

    dynamic_buffers: Collection[str] | None = None

    def get_tensor_attribute(self, name: str) -> Tensor:
        """Return the attribute `name`, or raise `ValueError` if it is not a tensor."""
        value = getattr(self, name)
        if not isinstance(value, Tensor):
            raise ValueError(
                f"{type(self).__name__}.{name} is not a tensor but {type(value).__name__}. "
                "Assign a tensor to it, or load a checkpoint that has one."
            )
        return value

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        Load(self, *args, **kwargs).run(self._load_dynamic, super()._load_from_state_dict)

    def _load_dynamic(self, load: Load) -> None:
        if self.dynamic_buffers is None:
            load.replace_all(_torch.persistent_names(self))
        else:
            _load_declared(load)


class DynamicBufferModule(DynamicBufferMixin):
    """An `nn.Module` whose own persistent buffers take the checkpoint's shape when it loads.

    >>> module = DynamicBufferModule()
    >>> module.register_buffer("bank", torch.empty(0))
    >>> _ = module.load_state_dict({"bank": torch.ones(5, 3)})
    >>> module.bank.shape
    torch.Size([5, 3])
    """


def make_dynamic(module: M, names: Iterable[str] | None = None) -> M:
    """Make buffers anywhere in a module tree dynamic, in place, and return the module.

    `names` are state dict keys, such as "head.bank". The default is every persistent buffer.
    """
    slots = {
        prefix + name: (owner, name)
        for prefix, owner in walk(module)
        for name in _torch.persistent_names(owner)
    }
    chosen: dict[nn.Module, list[str]] = {}
    for key in choose(slots, names, f"persistent buffer in {type(module).__name__}"):
        owner, name = slots[key]
        if isinstance(owner, torch.jit.ScriptModule):
            raise TypeError(
                f"'{key}' belongs to a TorchScript module. Load the checkpoint before scripting."
            )
        chosen.setdefault(owner, []).append(name)
    for owner, added in chosen.items():
        declared = tuple(dict.fromkeys([*dynamic_names(owner), *added]))
        if not isinstance(owner, DynamicBufferMixin):
            vars(owner)["_load_from_state_dict"] = _Loader(owner, declared)
        elif owner.dynamic_buffers is not None:
            owner.dynamic_buffers = declared
    return module


class _Loader:
    """Stands in for `_load_from_state_dict` on one instance, whose class stays as it is."""

    def __init__(self, module: nn.Module, names: tuple[str, ...]) -> None:
        self._module = ref(module)  # A cycle would keep the model's memory until a collection.
        self.names = names

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        module = self._module()
        if module is None:
            raise RuntimeError("This is a shallow copy of a freed module. Use copy.deepcopy.")
        stock = partial(type(module)._load_from_state_dict, module)
        Load(module, *args, **kwargs).run(_load_declared, stock)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Loader, (self._module(), self.names)


def require_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, but got {type(module).__name__}.")


def walk(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Every module in the tree with its state dict prefix; a shared one under each of its names."""
    require_module(root)
    for path, module in root.named_modules(remove_duplicate=False):
        yield (f"{path}." if path else ""), module


def dynamic_names(module: nn.Module) -> Collection[str]:
    """The names of the module's own dynamic buffers."""
    if not isinstance(module, DynamicBufferMixin):
        loader = vars(module).get("_load_from_state_dict")
        return loader.names if isinstance(loader, _Loader) else ()
    declared = module.dynamic_buffers
    if declared is None:
        return _torch.persistent_names(module)
    return (declared,) if isinstance(declared, str) else declared


def dynamic_slots(root: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The module and name of every dynamic buffer in the tree, by state dict key."""
    return {
        prefix + name: (module, name)
        for prefix, module in walk(root)
        for name in dynamic_names(module)
        if name in _torch.buffers(module)
    }


def choose(known: Collection[str], names: Iterable[str] | None, kind: str) -> list[str]:
    """The user's `names`, checked against the `known` ones, which are also the default."""
    if names is None:
        return list(known)
    chosen = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in chosen if name not in known]:
        close = difflib.get_close_matches(str(unknown[0]), known, n=5, cutoff=0)
        hint = f"The closest names: {', '.join(map(repr, close))}." if close else "There is none."
        raise ValueError(f"No {kind} is named {' or '.join(map(repr, unknown))}. {hint}")
    return chosen


def _load_declared(load: Load) -> None:
    names = dynamic_names(load.module)
    unknown = set(names).difference(_torch.persistent_names(load.module))
    for name in sorted(unknown):
        load.fail(
            name,
            f"{type(load.module).__name__} lists it as dynamic, but has no persistent buffer of "
            "that name. Correct the name, or register the buffer, if need be as None.",
        )
    load.replace_all(name for name in names if name not in unknown)
