"""How values are named in a record."""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

_MOST_LISTED = 200


def named_leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Name the tensors in a nest: `name` alone, or `name/0` and `name/key` inside one."""
    items: Iterable[tuple[Any, Any]]
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, list | tuple) and not _only_numbers(value):
        items = enumerate(value)
    else:
        if value is not None:
            yield name, value
        return
    for part, inner in items:
        yield from named_leaves(f"{name}/{part}" if name else str(part), inner)


def unused(name: str, taken: Container[str]) -> str:
    """`name`, or `name#2`, `name#3` and so on for a name that comes again in one step."""
    candidate, count = name, 1
    while candidate in taken:
        count += 1
        candidate = f"{name}#{count}"
    return candidate


def listing(names: Iterable[str]) -> str:
    """Names for an error message."""
    quoted = [repr(name) for name in names]
    rest = len(quoted) - _MOST_LISTED
    return (", ".join(quoted[:_MOST_LISTED]) or "none") + (f" and {rest} more" if rest > 0 else "")


def _only_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_only_numbers, value))
    return isinstance(value, int | float)
