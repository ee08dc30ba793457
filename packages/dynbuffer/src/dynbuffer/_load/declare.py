"""Declare which buffers and parameters are dynamic: by base class, or on a module that exists."""

from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from dynbuffer import _compat
from dynbuffer._errors import InvalidTypeError, InvalidValueError, UnsupportedError
from dynbuffer._load.placeholders import NONE_SHAPE, Placeholder, Unset, substitutes
from dynbuffer._load.replace import METADATA_KEY, Load
from dynbuffer._load.tensors import Watched

M = TypeVar("M", bound=nn.Module)

# For each model, its last load, and the keys of its fixed buffers by the id of their tensor.
_fixed_keys: WeakKeyDictionary[nn.Module, tuple[object, dict[int, list[str]]]] = WeakKeyDictionary()


class DynamicBufferMixin(nn.Module):
    """Lets a module's own persistent buffers take the checkpoint's shape when it loads.

    Combine it with any other module class, such as `LightningModule`.

    Attributes:
        dynamic_buffers: The names of the dynamic buffers, which need not be registered yet. The
            others keep PyTorch's shape check. The default, None, means all persistent buffers.
        dynamic_parameters: The names of the module's own parameters that take the checkpoint's
            shape. They stay the same objects, so ties hold and an optimizer still knows them.
    """

    dynamic_buffers: Collection[str] | None = None
    dynamic_parameters: Collection[str] = ()

    def get_tensor_attribute(self, name: str) -> Tensor:
        """Read an attribute that must be a tensor by now, and raise `ValueError` if it is not."""
        value = getattr(self, name)
        if not isinstance(value, Tensor):
            raise InvalidValueError(
                f"{type(self).__name__}.{name} is not a tensor but {type(value).__name__}. "
                "Assign a tensor to it, or load a checkpoint that has one."
            )
        return value

    def _dynamic_names(self, saved: Collection[str]) -> Collection[str]:
        """The dynamic buffers, with those that a checkpoint of the `saved` names would add."""
        if self.dynamic_buffers is not None:
            return as_names(self.dynamic_buffers)
        # A module that has no buffer yet takes the checkpoint's unknown names for buffers.
        return _compat.persistent_names(self) or [name for name in saved if is_free(self, name)]

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        """PyTorch's list. `set_model_state_dict` also gets the dynamic buffers that are None."""
        return _named_buffers(self, super().named_buffers(*args, **kwargs), kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        metadata = getattr(destination, "_metadata", {}).get(prefix[:-1], {})
        _note_dynamic_buffers(self, destination, prefix, metadata)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        Load(self, *args, **kwargs).run(self._load_dynamic, super()._load_from_state_dict)

    def _load_dynamic(self, load: Load) -> None:
        names = [*self._dynamic_names(load.names())]
        if self.dynamic_buffers is None:  # The saved module may have registered more during use.
            names += [name for name in load.held_tensor if is_free(self, name)]
        load_buffers_and_parameters(load, dict.fromkeys(names))


class DynamicBufferModule(DynamicBufferMixin):
    """An `nn.Module` whose own persistent buffers take the checkpoint's shape when it loads."""


def make_dynamic(
    module: M, names: Iterable[str] | None = None, *, parameters: Iterable[str] = ()
) -> M:
    """Let buffers and parameters anywhere in a module tree take the checkpoint's shape.

    `names` and `parameters` are state dict keys, such as "head.mean". The default for `names` is
    every persistent buffer; pass `[]` for none. The module is changed in place and returned.
    """
    buffers = _choose(module, names, "persistent buffer")
    weights = _choose(module, parameters, "parameter")
    for owner in buffers | weights:
        _declare(owner, buffers.get(owner, []), weights.get(owner, []))
    return module


def _choose(root: nn.Module, keys: Iterable[str] | None, kind: str) -> dict[nn.Module, list[str]]:
    """The names that the user's keys have in each module. The default is all of their kind."""
    own = _compat.parameters if kind == "parameter" else _compat.persistent_names
    slots = {prefix + name: (module, name) for prefix, module in walk(root) for name in own(module)}
    chosen: dict[nn.Module, list[str]] = {}
    for key in slots if keys is None else as_names(keys):
        if key not in slots:
            raise InvalidValueError(f"No {kind} is named {key!r}. Pass a key of the state dict.")
        module, name = slots[key]
        if _compat.is_scripted(module):
            raise InvalidTypeError(f"'{key}' is in a TorchScript module. Load it before scripting.")
        chosen.setdefault(module, []).append(name)
    return chosen


def _declare(module: nn.Module, buffers: list[str], parameters: list[str]) -> None:
    known = dynamic_names(module)
    all_buffers = tuple(dict.fromkeys([*known, *buffers]))
    all_parameters = tuple(dict.fromkeys([*dynamic_parameter_names(module), *parameters]))
    if isinstance(module, DynamicBufferMixin):
        module.dynamic_parameters = all_parameters
        if len(all_buffers) > len(known):
            module.dynamic_buffers = all_buffers
        return
    if _loader(module) is None:
        module.register_state_dict_post_hook(_note_dynamic_buffers)
    loader = Loader(module, all_buffers, all_parameters)
    vars(module).update(_load_from_state_dict=loader, named_buffers=loader.named_buffers)


class Loader:
    """Stands in for `_load_from_state_dict` and `named_buffers` on one instance of any class."""

    def __init__(
        self, module: nn.Module, buffers: tuple[str, ...], parameters: tuple[str, ...] = ()
    ) -> None:
        self._module = ref(module)  # A cycle would keep the model's memory until a collection.
        self.buffers = buffers
        self.parameters = parameters

    def _owner(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise UnsupportedError("This is a shallow copy of a freed module. Use copy.deepcopy.")
        return module

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        module = self._owner()
        return _named_buffers(module, type(module).named_buffers(module, *args, **kwargs), kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        module = self._owner()
        step = partial(load_buffers_and_parameters, names=self.buffers)
        stock = partial(type(module)._load_from_state_dict, module)
        Load(module, *args, **kwargs).run(step, stock)

    def __reduce__(self) -> tuple[Any, ...]:
        return Loader, (self._module(), self.buffers, self.parameters)


def _named_buffers(
    module: nn.Module, listed: Iterator[tuple[str, Any]], options: dict[str, Any]
) -> Iterator[tuple[str, Any]]:
    """List the buffers, and react to FSDP and checkpoint functions, which call no other hook."""
    yield from listed
    if options.get("recurse", True) or torch.compiler.is_compiling():
        return
    from dynbuffer._wrappers import compare_under_fsdp, guard_fsdp  # That module imports this one.

    if _compat.dcp_set_arguments():  # That function passes on only the keys that are listed.
        yield from ((n, Unset) for n in dynamic_names(module) if getattr(module, n, 0) is None)
    elif _compat.dcp_get_arguments():
        compare_under_fsdp(module)
    elif arguments := _compat.fully_shard_arguments():
        guard_fsdp(arguments["module"], arguments["mesh"].get_all_groups())


def load_buffers_and_parameters(load: Load, names: Collection[str]) -> None:
    module = load.module
    registered = set(_compat.persistent_names(module))
    for name in names:
        if name in registered or is_free(module, name):
            load.replace_buffer(name, _fixed_twins(load, name))
        else:
            load.fail(
                name,
                f"{type(module).__name__} lists it as dynamic, but has no persistent buffer of "
                "that name. Correct the name, or register the buffer, if need be as None.",
            )
    for name in dynamic_parameter_names(module):
        load.resize_parameter(name)


def _fixed_twins(load: Load, name: str) -> dict[str, Any]:
    """The saved values of the fixed buffers tied to this one. A missing one gets this one's."""
    call = _compat.load_arguments()  # PyTorch does not tell a module what else it is loading.
    old = _compat.buffers(load.module).get(name)
    if not call or load.assign or type(old) is not Tensor or old.numel() == 0:
        return {}
    last_load, keys = _fixed_keys.get(call["self"], (None, {}))
    if last_load is not load.error_msgs:
        keys = {}
        for prefix, module in walk(call["self"]):
            dynamic = dynamic_names(module)
            for other, buffer in _compat.buffers(module).items():
                if other not in dynamic:
                    keys.setdefault(id(buffer), []).append(prefix + other)
        _fixed_keys[call["self"]] = load.error_msgs, keys
    saved = load.state_dict.get(load.prefix + name)
    twins = {key: call["state_dict"].get(key, saved) for key in keys.get(id(old), ())}
    return twins if all(isinstance(t, Tensor) for t in (saved, *twins.values())) else {}


def _note_dynamic_buffers(module: nn.Module, state: Any, prefix: str, metadata: Any) -> None:
    """Record the dynamic buffers, also those without a shape. Pickles name this function."""
    held = metadata[METADATA_KEY] = {}
    for name in dynamic_names(module):
        entry = state.get(prefix + name)
        if name in _compat.buffers(module):
            held[name] = entry is not None
        elif not is_free(module, name):
            continue
        elif _compat.dcp_get_arguments():
            raise UnsupportedError(
                f"A distributed checkpoint would leave out '{prefix}{name}', which is not "
                "registered yet. Register that buffer as None."
            )
        is_empty = type(entry) in (Tensor, Watched) and entry.shape[:1] == (0,)
        if entry is None or (is_empty and not entry.is_sparse):
            # Tracers and loaders that go by name would take a placeholder for the buffer itself.
            is_tracing = torch.compiler.is_compiling() or _compat.is_tracing()
            if not (is_tracing or _compat.hf_load_arguments() or _compat.hf_save_arguments()):
                entry = entry if is_empty else torch.empty(NONE_SHAPE, device="cpu")
                state[prefix + name] = entry.as_subclass(Placeholder)
    for name, entry in substitutes(module).items():
        state[prefix + name] = entry
        if entry is None:
            del state[prefix + name]


def is_free(module: nn.Module, name: str) -> bool:
    return name != _compat.EXTRA_STATE and not hasattr(module, name)


def as_names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _loader(module: nn.Module) -> Loader | None:
    loader = vars(module).get("_load_from_state_dict")
    return loader if isinstance(loader, Loader) else None


def dynamic_names(module: nn.Module, saved: Collection[str] = ()) -> Collection[str]:
    """The names of the module's own dynamic buffers, once it has loaded the `saved` names."""
    if isinstance(module, DynamicBufferMixin):
        return module._dynamic_names(saved)
    return loader.buffers if (loader := _loader(module)) else ()


def dynamic_parameter_names(module: nn.Module) -> Collection[str]:
    if isinstance(module, DynamicBufferMixin):
        return as_names(module.dynamic_parameters)
    return loader.parameters if (loader := _loader(module)) else ()


def dynamic_modules(root: nn.Module) -> list[nn.Module]:
    return [m for m in root.modules() if isinstance(m, DynamicBufferMixin) or _loader(m)]


def walk(root: nn.Module) -> list[tuple[str, nn.Module]]:
    """Every module in the tree with its state dict prefix; a shared one under each of its names."""
    if not isinstance(root, nn.Module):
        raise InvalidTypeError(f"Expected a torch.nn.Module, but got {type(root).__name__}.")
    modules = root.named_modules(remove_duplicate=False)
    return [(_compat.state_prefix(path), module) for path, module in modules]


def dynamic_slots(root: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The module and name of every dynamic buffer in the tree, by state dict key."""
    return {prefix + name: (m, name) for prefix, m in walk(root) for name in dynamic_names(m)}


def saved_slots(root: nn.Module, keys: Iterable[str]) -> dict[str, tuple[nn.Module, str]]:
    """The module and name of each of a checkpoint's `keys` that may have any shape."""
    saved: dict[str, set[str]] = {}
    for key in keys:
        name = key.rpartition(".")[2]
        saved.setdefault(key.removesuffix(name), set()).add(name)
    return {
        prefix + name: (module, name)
        for prefix, module in walk(root)
        if (names := saved.get(prefix))
        for name in (*dynamic_names(module, names), *dynamic_parameter_names(module))
        if name in names
    }
