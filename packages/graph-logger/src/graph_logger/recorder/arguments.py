"""Spells an op's plain arguments for people to read."""

from typing import Any

from torch import Tensor

_MAX_ITEMS = 12
_MAX_LENGTH = 160


def spell_arguments(positional: list[Any], keywords: dict[str, Any] | None) -> str:
    """The arguments as they would be typed, leaving out tensors and unset options."""
    parts = [
        repr(value) if type(value) is int else _spell(value)
        for value in positional
        if not _is_blank(value)
    ]
    if keywords:
        parts += [
            f"{key}={_spell(value)}"
            for key, value in keywords.items()
            if not _is_blank(value) and key[0] != "_"
        ]
    return ", ".join(parts)[:_MAX_LENGTH]


def _is_blank(value: Any) -> bool:
    return value is None or (type(value) is list and all(part is Tensor for part in value))


def _spell(value: Any) -> str:
    if isinstance(value, list | tuple):
        shown = ", ".join([_spell(part) for part in value[:_MAX_ITEMS]])
        return f"[{shown}, …]" if len(value) > _MAX_ITEMS else f"[{shown}]"
    if isinstance(value, slice):
        ends = (value.start, value.stop, value.step)
        return ":".join(["" if end is None else _spell(end) for end in ends]).removesuffix(":")
    if isinstance(value, type):
        return value.__name__
    return "..." if value is ... else repr(value)
