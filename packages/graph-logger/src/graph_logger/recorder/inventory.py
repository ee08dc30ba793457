"""Names the tensors of a model, and those in what it takes and returns."""

import dataclasses
import inspect
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any
from weakref import ref

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from graph_logger.recorder import compat
from graph_logger.recorder.keys import WrittenKeys
from graph_logger.recorder.variables import slots_of

MAX_DEPTH = 32
MAX_OBJECT_DEPTH = 4
"""How many arbitrary objects deep the search goes, since one may refer to the whole program."""

LEAVES = (str, bytes, int, float, complex, type(None), type, ModuleType, FunctionType, nn.Module)


def tensors_in(
    value: object,
    name: str,
    keys: Container[object] = (),
    *,
    objects: int = MAX_OBJECT_DEPTH,
    stored: bool = False,
) -> list[tuple[str, Tensor]]:
    """The tensors in containers, dataclasses, and the attributes of objects up to `objects` deep.

    A mapping's item is named by its key if that is among `keys`, and otherwise by its position.
    If `stored`, a mapping that is not a dict counts as any other object. That is for the mapping
    of offloaded weights, which would load them if it were asked for its items.
    """
    found: list[tuple[str, Tensor]] = []
    seen: dict[int, object] = {}
    pending = [(value, name, 0, objects)]
    while pending:
        value, name, depth, objects_left = pending.pop()
        if isinstance(value, Tensor):
            found.append((name, value))
        elif not isinstance(value, LEAVES) and id(value) not in seen and depth < MAX_DEPTH:
            seen[id(value)] = value
            parts = _items(value, keys, stored)
            if parts is None and objects_left:
                parts = _attributes(value)
                objects_left -= 1
            pending += [
                (part, _extended(name, key), depth + 1, objects_left)
                for key, part in reversed(list(parts or ()))
                if not isinstance(part, LEAVES)
            ]
    return found


class _Position(int):
    """Names an item of a mapping whose key may be data."""


def _extended(name: str, key: object) -> str:
    if isinstance(key, _Position):
        return f"{name}[#{key}]"
    return f"{name}.{key}" if isinstance(key, str) and key.isidentifier() else f"{name}[{key!r}]"


def _named_items(
    mapping: Mapping[Any, Any], keys: Container[object]
) -> Iterator[tuple[object, object]]:
    # An output of transformers is a dict and a dataclass at once.
    fields = getattr(type(mapping), "__dataclass_fields__", ())
    for position, (key, item) in enumerate(mapping.items()):
        if not isinstance(item, LEAVES):
            yield key if key in fields or key in keys else _Position(position), item


def _items(
    value: object, keys: Container[object], stored: bool
) -> Iterator[tuple[object, object]] | None:
    if isinstance(value, Mapping) and (isinstance(value, dict) or not stored):
        return _named_items(value, keys)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=True)
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    if dataclasses.is_dataclass(value):
        return _attributes(value)
    return None


def _attributes(value: object) -> Iterator[tuple[object, object]]:
    yield from list(getattr(value, "__dict__", {}).items())
    yield from ((slot, getattr(value, slot, None)) for slot in slots_of(type(value)))


def by_name(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    keys: Container[object],
) -> dict[str, Any]:
    """A call's arguments, under the names of the function's parameters or else of `keys`."""
    inner = inspect.unwrap(function)
    code = getattr(inner, "__code__", None)
    names: tuple[str, ...] = code.co_varnames[: code.co_argcount] if code else ()
    if inspect.ismethod(function) or inspect.ismethod(inner):
        names = names[1:]
    named = {names[i] if i < len(names) else f"args[{i}]": arg for i, arg in enumerate(args)}
    for position, (key, value) in enumerate(kwargs.items()):
        is_shown = key in names or key in keys
        named[key if is_shown else f"kwargs[#{position}]"] = value
    return named


MODULE_MACHINERY = frozenset(vars(nn.Module()))
_PLAIN_HOLDERS = (Tensor, list, tuple, dict)


def join(prefix: str, name: str) -> str:
    """Extend a dotted path."""
    return f"{prefix}.{name}" if prefix else name


class Inventory:
    """Looks up a model's parts by identity. A part with several names goes by its first.

    Sharding and offloading put other tensors in a parameter's place while its module runs, so a
    parameter is also known by its slot: the module and the attribute that hold it.
    """

    def __init__(self, model: nn.Module) -> None:
        self.root = compat.without_wrappers(model)
        self.modules: dict[str, nn.Module] = {}
        self.module_names: dict[int, str] = {}
        self.parameters: dict[str, Tensor] = {}
        self.parameter_names: dict[int, str] = {}
        self.slots: dict[str, dict[str, str]] = {}
        self.buffers: dict[int, tuple[str, Tensor]] = {}
        self.flattened: dict[int, dict[str, Tensor]] = {}
        # The parameters that the pass read through another tensor in their slot.
        self.stood_in_for: set[str] = set()
        self.written_keys = WrittenKeys(self.modules)
        self._model = model
        self._attributes: dict[int, tuple[str, ref[Tensor]]] | None = None
        self._storages: dict[int | None, Tensor] | None = None
        self._scan(compat.members)
        self.types: set[type] = set(map(type, self.modules.values()))

    def rescan(self) -> None:
        """Add the parts that the model has gained during the pass, and run none of its code."""
        self._scan(compat.stored_members)

    def _scan(self, members: Callable[[nn.Module], tuple[Any, Any, Any]]) -> None:
        seen = set()
        pending = [("", self._model)]
        while pending:
            path, module = pending.pop()
            if module is None or (key := id(module)) in seen:
                continue
            children, parameters, buffers = members(module)
            if wrapped := compat.WRAPPED_CHILDREN.intersection(children.keys()):
                for owner, name, stand_in in compat.flattened_parameters(module):
                    self.flattened.setdefault(id(owner), {}).setdefault(name, stand_in)
                pending.append((path, children[min(wrapped)]))
                continue
            seen.add(key)
            self.modules[path] = module
            self.module_names[key] = path
            prefix = path + "." if path else ""
            if key in self.flattened:
                parameters = {**parameters, **self.flattened[key]}
            slots = self.slots.setdefault(path, {})
            for name, parameter in parameters.items():
                if parameter is not None and name not in slots and name != compat.FLAT_PARAMETER:
                    slots[name] = self.parameter_names.setdefault(id(parameter), prefix + name)
                    self.parameters.setdefault(slots[name], parameter)
            for name, buffer in buffers.items():
                if buffer is not None and id(buffer) not in self.buffers:
                    self.buffers[id(buffer)] = (prefix + name, buffer)
            if len(children):
                pending += [(prefix + name, child) for name, child in children.items()][::-1]

    def slot_name(self, tensor: Tensor, paths: Iterable[str]) -> str | None:
        """The parameter in whose place the tensor stands, in one of these modules."""
        for path in paths:
            if slots := self.slots[path]:
                module = self.modules[path]
                parameters = compat.stored_members(module)[1]
                attributes = vars(module)
                for slot, name in slots.items():
                    if attributes.get(slot) is tensor or (
                        slot in parameters and parameters[slot] is tensor
                    ):
                        return name
        return None

    @property
    def is_sharded(self) -> bool:
        """Whether the model's passes need other processes for its weights."""
        return (
            bool(self.flattened)
            or any(map(compat.is_fsdp2_unit, self.modules.values()))
            or any(map(compat.is_shard, self.parameters.values()))
        )

    def parameter_name(self, tensor: Tensor) -> str | None:
        """The tensor's name if it is a parameter of the model."""
        return self.parameter_names.get(id(tensor))

    def is_state(self, tensor: Tensor) -> bool:
        """Whether the tensor's memory is that of a parameter or buffer."""
        if self._storages is None:
            held = [*self.parameters.values(), *(buffer for _, buffer in self.buffers.values())]
            self._storages = {compat.storage_id(t): t for t in held if not is_lazy(t)}
        storage = compat.storage_id(tensor)
        owner = None if storage is None else self._storages.get(storage)
        return owner is not None and compat.storage_id(owner) == storage

    def buffer_name(self, tensor: Tensor, path: str) -> str | None:
        """The tensor's name if it is a buffer, or stands in the place of one at `path`."""
        if id(tensor) in self.buffers:
            return self.buffers[id(tensor)][0]
        held = compat.stored_members(self.modules[path])[2].items()
        return next((join(path, name) for name, buffer in held if buffer is tensor), None)

    def current_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """The buffers that the modules hold now, which the pass may have replaced."""
        for path, module in self.modules.items():
            for name, buffer in compat.members(module)[2].items():
                if buffer is not None:
                    yield join(path, name), buffer

    def attribute_name(self, tensor: Tensor, path: str) -> str | None:
        """The plain attribute that holds the tensor, best in the module at `path` or above it."""
        while True:
            for name, held in self._plain_tensors(path):
                if held is tensor:
                    return name
            if not path:
                break
            path = path.rpartition(".")[0]
        if self._attributes is None:  # Searched once, so that many misses stay cheap.
            found = [entry for module in self.modules for entry in self._plain_tensors(module)]
            self._attributes = {id(held): (name, ref(held)) for name, held in reversed(found)}
        entry = self._attributes.get(id(tensor))
        return entry[0] if entry is not None and entry[1]() is tensor else None

    def name_within_objects(self, tensor: Tensor, path: str) -> str | None:
        """The same for a tensor in a helper object of the module at `path`, such as a cache."""
        found = self._plain_tensors(path, objects=MAX_OBJECT_DEPTH)
        return next((name for name, held in found if held is tensor), None)

    def _plain_tensors(self, path: str, *, objects: int = 0) -> Iterator[tuple[str, Tensor]]:
        for key, value in vars(self.modules[path]).items():
            if key not in MODULE_MACHINERY and (objects or isinstance(value, _PLAIN_HOLDERS)):
                yield from tensors_in(
                    value, join(path, key), self.written_keys, objects=objects, stored=True
                )
