"""What is said about single nodes, in the terms of the user's model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    """A node of the traced graph, and where it came from."""

    node: str
    op: str
    module: str
    """The path of the submodule, as in `named_modules()`. The model itself is ''."""
    source: str
    """`file:line`, or '' where the graph does not say."""
    code: str

    def __str__(self) -> str:
        module = f" in module '{self.module}'" if self.module else ""
        source = f" at {self.source}" if self.source else ""
        return f"{self.op} (node '{self.node}'){module}{source}"


@dataclass(frozen=True)
class Unsupported(Place):
    """An operation that does not convert, and why."""

    reason: str


@dataclass(frozen=True)
class Divergence(Place):
    """The first node at which the network and PyTorch disagree."""

    max_abs_error: float


def describe(unsupported: Iterable[Unsupported]) -> str:
    """One indented paragraph for each operation."""
    lines = []
    for item in unsupported:
        lines.append(f"  {item}")
        if item.code:
            lines.append(f"      {item.code}")
        lines.append(f"    {item.reason}")
    return "\n".join(lines)


def summarize(notes: Iterable[str]) -> tuple[str, ...]:
    """Each note once, with the number of times that it was made."""
    return tuple(note if n == 1 else f"{note} ({n} times)" for note, n in Counter(notes).items())


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
