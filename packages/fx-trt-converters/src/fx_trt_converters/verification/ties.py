"""Runs a graph with the network's own choices, wherever those were a tie.

A rounding error can swap two equal scores or cross a threshold. Both results are then right, and
all that follows from the choice differs.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ..compat.torch_internals import named_arguments, pytree, schema_of
from ..lowering.evaluating import Evaluated
from ..program.eager import call_node, repeatable, run_graph

_INDICES = ("argmax", "argmin", "argsort")
_VALUES_AND_INDICES = ("max", "min", "topk", "sort", "kthvalue", "median")
_STEPS = ("round", "floor", "ceil", "trunc", "sign", "frac", "remainder", "fmod", "floor_divide")


def with_ties_settled(
    network: Evaluated,
    tensors: Sequence[torch.Tensor],
    is_close: Callable[[Any, Any], bool],
    tf32: bool,
    widen: torch.dtype | None,
) -> list[Any] | None:
    """The outputs of the network's graph in PyTorch, or None if the graph chooses nothing."""
    choices = set(filter(_chooses, network.program.calls))
    if not choices:
        return None
    wanted = choices.union(*((*node.all_input_nodes, *node.users) for node in choices))
    seen: dict[Node, torch.Tensor] = {}

    def keep(node: Node, value: torch.Tensor) -> None:
        if node in wanted:
            seen[node] = value

    def settle(node: Node, args: Any, kwargs: Any, result: Any) -> Any:
        if node not in choices:
            return None
        if _name(node) in (*_INDICES, *_VALUES_AND_INDICES):
            return _with_network_indices(node, args, kwargs, result, seen, is_close)
        return _on_network_operands(node, args, kwargs, seen, is_close)

    with repeatable():
        network.run(tensors, tf32, keep)
        return run_graph(network.program, tensors, settle, widen)


def _name(node: Node) -> str:
    schema = schema_of(node.target)
    return "" if schema is None else str(schema.name).partition("::")[2]


def _chooses(node: Node) -> bool:
    """Whether a small change of its floating-point operands can make the node's result jump."""

    def floating(values: Any) -> list[bool]:
        tensors = filter(torch.is_tensor, pytree.tree_leaves(values))
        return [tensor.is_floating_point() for tensor in tensors]

    name = _name(node)
    if not name or not any(floating([source.meta.get("val") for source in node.all_input_nodes])):
        return False
    return name in _STEPS or "quantize" in name or not all(floating(node.meta.get("val")))


def _with_network_indices(
    node: Node,
    args: Any,
    kwargs: Any,
    result: Any,
    seen: dict[Node, torch.Tensor],
    is_close: Callable[[Any, Any], bool],
) -> Any:
    """The network's indices, if they point at scores that are as good as PyTorch's."""
    is_pair = not isinstance(result, torch.Tensor)
    holders = [u for u in node.users if u.target is operator.getitem and u.args[1] == 1]
    ours = next((seen[n] for n in (holders if is_pair else [node]) if n in seen), None)
    theirs = result[1] if is_pair else result
    scores = args[0]
    if ours is None or ours.shape != theirs.shape or scores.dim() == 0:
        return None
    axis = named_arguments(node.target, args, kwargs).get("dim")
    if axis is None:
        scores = scores.flatten()
        axis = 0

    def along_axis(indices: torch.Tensor) -> torch.Tensor:
        shape = list(scores.shape)
        shape[axis] = -1
        return indices.reshape(shape)

    picked = along_axis(ours)
    is_valid = ((picked >= 0) & (picked < scores.shape[axis])).all()
    if not is_valid or (picked.sort(axis).values.diff(dim=axis) == 0).any():
        return None
    if not is_close(scores.gather(axis, picked), scores.gather(axis, along_axis(theirs))):
        return None
    return (result[0], ours) if is_pair else ours


def _on_network_operands(
    node: Node,
    args: Any,
    kwargs: Any,
    seen: dict[Node, torch.Tensor],
    is_close: Callable[[Any, Any], bool],
) -> Any:
    """PyTorch's result for the operands that the network had, where those are close to its own."""
    theirs, tree = pytree.tree_flatten((list(args), dict(kwargs)))
    ours = pytree.tree_leaves(map_arg((node.args, node.kwargs), seen.get))
    operands = [
        our.to(their.dtype) if torch.is_tensor(our) and _fits(our, their, is_close) else their
        for our, their in zip(ours, theirs, strict=True)
    ]
    return call_node(node, *pytree.tree_unflatten(operands, tree))


def _fits(ours: torch.Tensor, theirs: Any, is_close: Callable[[Any, Any], bool]) -> bool:
    return torch.is_tensor(theirs) and theirs.is_floating_point() and is_close(ours, theirs)
