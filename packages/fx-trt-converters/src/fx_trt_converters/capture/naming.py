"""The names of an engine's outputs and of its dynamic axes."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ..compat.torch_internals import axis_names, children_of, expression_of
from ..errors import InputError
from ..program.examples import Axes
from ..program.source import label_of


@dataclass(frozen=True)
class Names:
    outputs: Any = None
    """What the user gave as `output_names`."""
    axes: Sequence[tuple[str, str, int]] = ()
    """A name, and the input and axis that get it."""


def name_axes(
    declared: Mapping[Node, Axes], given: Sequence[tuple[str, str, int]]
) -> dict[Any, str]:
    """The name of each symbol that the user has named, in `dynamic_shapes` or in `given`."""
    symbols = {}
    chosen: dict[Any, str] = {}
    for node, axes in declared.items():
        for axis, size in enumerate(node.meta["val"].shape):
            if not isinstance(size, int) and len(free := expression_of(size).free_symbols) == 1:
                symbol = symbols[label_of(node), axis] = next(iter(free))
                if isinstance(dim := axes.get(axis), torch.export.Dim):
                    chosen.setdefault(symbol, getattr(dim, "root", dim).__name__)
    for name, owner, axis in given:
        if (owner, axis) not in symbols:
            listed = ", ".join(f"{place[0]}:{place[1]}" for place in symbols) or "none"
            raise InputError(f"{owner}:{axis} is no dynamic axis. Those are: {listed}.")
        chosen[symbols[owner, axis]] = name
    return axis_names([node.meta["val"] for node in declared]) | chosen


def output_names(
    wanted: Any, tree: Any, is_tensor: Sequence[bool], inputs: Collection[str]
) -> list[str]:
    """A name for each leaf of the result that `is_tensor`. No name equals an input's."""
    numbered = [f"output_{index}" for index in range(sum(is_tensor))]
    if wanted is None:
        return distinct(numbered, inputs, "{}_")
    if wanted == "keys":
        paths = [path for path, keep in zip(paths_of(tree), is_tensor, strict=True) if keep]
        names = ["_".join(map(str, path)) for path in paths]
        names = [re.sub(r"\W", "_", name) for name in names]
        names = [f"output_{name or 0}" if not name or name[0].isdigit() else name for name in names]
        return distinct(names, inputs, "new_{}")
    if not isinstance(wanted, list | tuple) or not all(isinstance(n, str) and n for n in wanted):
        raise InputError(f'`output_names` must be a list of names or "keys", not {wanted!r}.')
    if len(wanted) != len(numbered):
        raise InputError(f"`output_names` has {len(wanted)} names for {len(numbered)} tensors.")
    if taken := sorted({name for name in wanted if name in inputs or wanted.count(name) > 1}):
        raise InputError(f"Each input and output needs a name of its own, but {taken} repeat.")
    return list(wanted)


def paths_of(tree: Any) -> list[tuple[Any, ...]]:
    """The keys that lead to each leaf."""
    if tree.is_leaf():
        return [()]
    keys = getattr(tree.context, "_fields", tree.context)
    if isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]  # A dataclass lists its fields, and then those that are None.
    if not isinstance(keys, list | tuple) or len(keys) != tree.num_children:
        keys = range(tree.num_children)
    pairs = zip(keys, children_of(tree), strict=True)
    return [(key, *path) for key, child in pairs for path in paths_of(child)]


def distinct(names: Iterable[str], inputs: Collection[str], pattern: str) -> list[str]:
    found: list[str] = []
    for name in names:
        while name in inputs or name in found:
            name = pattern.format(name)
        found.append(name)
    return found
