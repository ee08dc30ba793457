"""Lets PyTorch compute the nodes whose results are known before any input is."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from ..builder.net import Net
from ..builder.value import Value
from ..converters.table import BUILTINS
from ..torch_internals import pytree, schema_of


def is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def fold(net: Net, node: Node, args: Any, kwargs: dict[str, Any]) -> Any:
    """The node's result as constants, or `NotImplemented`."""
    fake = node.meta.get("val")
    if isinstance(fake, torch.Tensor) and _is_empty(fake):
        return net.value(torch.empty(fake.shape, dtype=fake.dtype))
    builtin = BUILTINS.get(node.target)
    if is_random(node.target) or (builtin is not None and not builtin.folds):
        return NotImplemented
    # Another library's operator may have effects, or kernels only for a GPU.
    if builtin is None and getattr(node.target, "namespace", None) not in ("aten", "prims"):
        return NotImplemented
    values = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Value)]
    if any(value.const is None and not _is_empty(value) for value in values):
        return NotImplemented
    args, kwargs = pytree.tree_map(_on_cpu, (args, kwargs))
    function: Any = node.target
    with torch.no_grad():
        result = function(*args, **kwargs)
    if schema_of(node.target) is not None and "empty" in schema_of(node.target).name:
        result = torch.zeros_like(result)  # So that no stray memory ends up in an engine.
    if isinstance(fake, torch.Tensor):
        result = result.to(fake.dtype)  # An operation in place keeps its first operand's type.
    return pytree.tree_map_only(torch.Tensor, net.value, result)


def _is_empty(x: Value | torch.Tensor) -> bool:
    sizes = x.dims if isinstance(x, Value) else x.shape
    return all(isinstance(size, int) and size >= 0 for size in sizes) and 0 in sizes


def _on_cpu(leaf: Any) -> Any:
    if isinstance(leaf, Value):
        return torch.empty(leaf.dims, dtype=leaf.dtype) if leaf.const is None else leaf.const
    return torch.device("cpu") if isinstance(leaf, torch.device) else leaf
