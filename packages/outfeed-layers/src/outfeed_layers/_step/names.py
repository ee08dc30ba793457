"""How values are named in a record."""

import copy
from collections.abc import Container, Iterator, Mapping, MutableMapping
from typing import Any


def named_leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Name the tensors in a nest: `name` alone, or `name/0` and `name/key` inside one."""
    if (parts := _parts(value)) is None:
        if value is not None:
            yield name, value
        return
    for part, inner in parts.items():
        yield from named_leaves(f"{name}/{part}" if name else str(part), inner)


def with_leaves(value: Any, leaves: Iterator[Any]) -> Any:
    """A nest of the same types with other leaves, given in the order of `named_leaves`."""
    if (parts := _parts(value)) is None:
        return None if value is None else next(leaves)
    new = {part: with_leaves(inner, leaves) for part, inner in parts.items()}
    if all(new[part] is inner for part, inner in parts.items()):
        return value
    if isinstance(value, MutableMapping | list):
        value = copy.copy(value)
        for part, inner in new.items():
            value[part] = inner
        return value
    rebuild = getattr(value, "_make", type(value))  # A named tuple has `_make`.
    return rebuild(new if isinstance(value, Mapping) else tuple(new.values()))


def unused(name: str, taken: Container[str]) -> str:
    """`name`, or `name#2`, `name#3` and so on for a name that comes again in one step."""
    candidate = name
    count = 1
    while candidate in taken:
        count += 1
        candidate = f"{name}#{count}"
    return candidate


def _parts(value: Any) -> dict[Any, Any] | None:
    """What a nest holds, by key or position. None for a leaf."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple) and not _only_numbers(value):
        return dict(enumerate(value))
    return None


def _only_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_only_numbers, value))
    return isinstance(value, int | float)
