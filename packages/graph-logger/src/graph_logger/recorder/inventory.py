"""The names of a model's modules, parameters and buffers."""

from collections.abc import Callable, Iterator
from typing import Any
from weakref import ref

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from graph_logger.recorder import internals
from graph_logger.recorder.containers import tensors_in

_MODULE_MACHINERY = frozenset(vars(nn.Module()))
_PLAIN_HOLDERS = (Tensor, list, tuple, dict)


def join(prefix: str, name: str) -> str:
    """Extend a dotted path."""
    return f"{prefix}.{name}" if prefix else name


class Inventory:
    """Looks up a model's parts by identity. A part with several names goes by its first."""

    def __init__(self, model: nn.Module) -> None:
        self.root = internals.without_compile_wrapper(model)
        self.modules: dict[str, nn.Module] = {}
        self.module_names: dict[int, str] = {}
        self.parameters: dict[str, Tensor] = {}
        self.parameter_names: dict[int, str] = {}
        self.own_parameters: dict[str, tuple[str, ...]] = {}
        self.buffers: dict[int, tuple[str, Tensor]] = {}
        self._attributes: dict[int, tuple[str, ref[Tensor]]] | None = None
        self._storages: dict[int | None, Tensor] | None = None
        self._scan(internals.members)
        self.types: set[type] = set(map(type, self.modules.values()))

    def rescan(self) -> None:
        """Add the parts that the model has gained during the pass, and run none of its code."""
        self._scan(internals.stored_members)

    def _scan(self, members: Callable[[nn.Module], tuple[Any, Any, Any]]) -> None:
        seen = set()
        names, by_name = self.parameter_names, self.parameters
        pending = [("", self.root)]
        while pending:
            path, module = pending.pop()
            if module is None or (key := id(module)) in seen:
                continue
            children, parameters, buffers = members(module)
            if internals.COMPILED_CHILD in children:
                pending.append((path, children[internals.COMPILED_CHILD]))
                continue
            seen.add(key)
            self.modules[path] = module
            self.module_names[key] = path
            prefix = path + "." if path else ""
            own: tuple[str, ...] = ()
            for name, parameter in parameters.items():
                if parameter is not None:
                    known = names.get(id(parameter))
                    if known is None or by_name[known] is not parameter:
                        known = names[id(parameter)] = prefix + name
                        by_name[known] = parameter
                    own += (known,)
            self.own_parameters[path] = own
            for name, buffer in buffers.items():
                if buffer is not None and id(buffer) not in self.buffers:
                    self.buffers[id(buffer)] = (prefix + name, buffer)
            if len(children):
                pending += [(prefix + name, child) for name, child in children.items()][::-1]

    def parameter_name(self, tensor: Tensor) -> str | None:
        """The tensor's name if it is a parameter of the model."""
        name = self.parameter_names.get(id(tensor))
        return name if name is not None and self.parameters[name] is tensor else None

    def is_state(self, tensor: Tensor) -> bool:
        """Whether the tensor's memory is that of a parameter or buffer."""
        if self._storages is None:
            held = [*self.parameters.values(), *(buffer for _, buffer in self.buffers.values())]
            self._storages = {internals.storage_id(t): t for t in held if not is_lazy(t)}
        storage = internals.storage_id(tensor)
        owner = None if storage is None else self._storages.get(storage)
        return owner is not None and internals.storage_id(owner) == storage

    def current_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """The buffers that the modules hold now, which the pass may have replaced."""
        for path, module in self.modules.items():
            for name, buffer in internals.members(module)[2].items():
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
        found = self._plain_tensors(path, objects=True)
        return next((name for name, held in found if held is tensor), None)

    def _plain_tensors(self, path: str, *, objects: bool = False) -> Iterator[tuple[str, Tensor]]:
        for key, value in vars(self.modules[path]).items():
            if key not in _MODULE_MACHINERY and (objects or isinstance(value, _PLAIN_HOLDERS)):
                yield from tensors_in(value, join(path, key), objects=objects)
