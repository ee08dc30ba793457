"""Spells an op's plain arguments for people to read."""

from typing import Any

from torch import Tensor

_MAX_ITEMS = 12
_MAX_LENGTH = 160
_LITERALS = frozenset({int, float, bool, str, type(None)})
_WHOLE = slice(None)


def spell_arguments(positional: list[Any], keywords: dict[str, Any] | None) -> str:
    """The arguments as they would be typed, leaving out tensors and unset options."""
    parts = []
    for value in positional:
        if type(value) is int:
            parts.append(str(value))
        elif not _is_blank(value):
            parts.append(_spell(value))
    if keywords:
        for key, value in keywords.items():
            if value is not None and key[0] != "_" and not _is_blank(value):
                parts.append(f"{key}={_spell(value)}")
    return ", ".join(parts)[:_MAX_LENGTH]


def _is_blank(value: Any) -> bool:
    return value is None or (type(value) is list and value.count(Tensor) == len(value))


def _spell(value: Any) -> str:
    if type(value) in _LITERALS:
        return repr(value)
    if isinstance(value, slice):
        if value == _WHOLE:
            return ":"
        ends = (value.start, value.stop, value.step)
        text = ":".join(["" if end is None else _spell(end) for end in ends])
        return text[:-1] if value.step is None else text
    if isinstance(value, (list, tuple)):
        shown = ", ".join(map(_spell, value[:_MAX_ITEMS]))
        return f"[{shown}, …]" if len(value) > _MAX_ITEMS else f"[{shown}]"
    if isinstance(value, type):
        return value.__name__
    return "..." if value is ... else repr(value)
