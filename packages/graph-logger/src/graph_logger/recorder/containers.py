"""Finds the tensors in whatever a model takes and returns, and names them as Python would."""

import dataclasses
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

MAX_DEPTH = 32
MAX_OBJECT_DEPTH = 4
"""How many arbitrary objects deep the search goes, since one may refer to the whole program."""

_LEAVES = (str, bytes, int, float, complex, type(None), type, ModuleType, FunctionType, nn.Module)


def tensors_in(value: object, name: str, *, objects: bool = True) -> list[tuple[str, Tensor]]:
    """The tensors in containers, dataclasses and, if `objects`, any object's attributes."""
    found: list[tuple[str, Tensor]] = []
    seen: dict[int, object] = {}
    pending = [(value, name, 0, MAX_OBJECT_DEPTH if objects else 0)]
    while pending:
        value, name, depth, objects_left = pending.pop()
        if isinstance(value, Tensor):
            found.append((name, value))
        elif not isinstance(value, _LEAVES) and id(value) not in seen and depth < MAX_DEPTH:
            seen[id(value)] = value
            parts = _items(value)
            if parts is None and objects_left:
                parts, objects_left = _attributes(value), objects_left - 1
            pending += [
                (part, _extended(name, key), depth + 1, objects_left)
                for key, part in reversed(list(parts or ()))
                if not isinstance(part, _LEAVES)
            ]
    return found


def _extended(name: str, key: object) -> str:
    return f"{name}.{key}" if isinstance(key, str) and key.isidentifier() else f"{name}[{key!r}]"


def _items(value: object) -> Iterator[tuple[object, object]] | None:
    if isinstance(value, Mapping):
        return iter(value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=True)
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    if dataclasses.is_dataclass(value):
        return _attributes(value)
    return None


def _attributes(value: object) -> Iterator[tuple[object, object]]:
    yield from list(getattr(value, "__dict__", {}).items())
    for base in type(value).__mro__:
        slots = vars(base).get("__slots__", ())
        for slot in [slots] if isinstance(slots, str) else slots:
            if not slot.startswith("__"):
                yield slot, getattr(value, slot, None)


def named_arguments(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> list[tuple[str, Tensor]]:
    """The tensors among a call's arguments, under the names that the function gives them."""
    names = _positional_names(function)
    labelled = [(names[i] if i < len(names) else f"args[{i}]", arg) for i, arg in enumerate(args)]
    return [
        found for name, value in [*labelled, *kwargs.items()] for found in tensors_in(value, name)
    ]


def _positional_names(function: Callable[..., Any]) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    names: tuple[str, ...] = code.co_varnames[: code.co_argcount] if code else ()
    return names[1:] if inspect.ismethod(function) else names
