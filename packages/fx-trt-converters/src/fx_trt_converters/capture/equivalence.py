"""Whether two traces of a model are the same computation at given sizes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ..compat.torch_internals import expression_of, named_arguments, pytree, schema_of
from ..program.profile import Point
from ..program.program import Program
from ..program.source import aten_name
from .user_calls import UserCall

_MAY_ONLY_RESHAPE = frozenset(
    """
    alias amax amin broadcast_to clone contiguous detach expand expand_as flatten mean narrow repeat
    reshape reshape_as select slice squeeze sum to _to_copy type_as unflatten unsqueeze view view_as
    _unsafe_view
    """.split()  # noqa: SIM905
)
"""These keep every element in its order, if the type and the number of elements stay the same."""
_MOST_ELEMENTS = 2**22
"""A mask is computed to see whether it hides anything, unless that takes a larger tensor."""


class Sized:
    """A program with a size for each of its dynamic axes."""

    def __init__(self, program: Program, point: Point) -> None:
        self.program = program
        self._point = point

    def shape_of(self, node: Node) -> list[Any] | None:
        fake = node.meta.get("val")
        if not isinstance(fake, torch.Tensor):
            return None
        return [self._number(size) for size in fake.shape]

    def resolved(self, argument: Any) -> Any:
        """The value of a node that computes a size, and any other argument as it is."""
        fake = argument.meta.get("val") if isinstance(argument, Node) else None
        is_size = isinstance(fake, int | float | torch.SymInt | torch.SymFloat | torch.SymBool)
        return self._number(fake) if is_size and self.program.profile.covers(fake) else argument

    def before_reshaping(self, node: Node) -> Node:
        """The first node that has the same elements in the same order."""
        while aten_name(node) in _MAY_ONLY_RESHAPE or self._applies_idle_mask(node):
            source = node.all_input_nodes[0]
            is_cast = node.meta["val"].dtype != source.meta["val"].dtype
            if is_cast or self._elements(node) != self._elements(source):
                break
            node = source
        return node

    def without_idle_masks(self, attention: dict[str, Any]) -> dict[str, Any]:
        """The arguments of an attention, less the masks that hide nothing at these sizes."""
        mask = self._known(attention["attn_mask"])
        if mask is not None and (mask.all() if mask.dtype == torch.bool else not mask.any()):
            attention = attention | {"attn_mask": None}
        has_one_key = self._number(attention["key"].meta["val"].shape[-2]) == 1
        return attention | {"is_causal": False} if has_one_key else attention

    def _applies_idle_mask(self, node: Node) -> bool:
        """Decoders skip their causal mask for a single token, where it hides nothing."""
        if aten_name(node) not in ("add", "masked_fill") or node.kwargs:
            return False
        mask = self._known(node.args[1])
        return mask is not None and not mask.any()

    @functools.cached_property
    def _without_data(self) -> set[Node]:
        """The nodes that constants and sizes decide."""
        found: set[Node] = set()
        for node in self.program.graph.nodes:
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            sources = node.all_input_nodes[: 1 if aten_name(node) == "type_as" else None]
            follows = aten_name(node) and not is_random and found.issuperset(sources)
            is_given = node.op == "get_attr" or self.resolved(node) is not node
            if is_given or (follows and self._elements(node) <= _MOST_ELEMENTS):
                found.add(node)
        return found

    def _known(self, argument: Any) -> torch.Tensor | None:
        if argument not in self._without_data:
            return None
        values: dict[Node, Any] = {}

        def value_of(node: Node) -> Any:
            if node.op == "get_attr":
                return self.program.constants[node]
            if aten_name(node) == "type_as":
                return value_of(node.all_input_nodes[0]).to(node.meta["val"].dtype)
            if node not in values:
                values[node] = self.resolved(node)
            if values[node] is node:
                args, kwargs = map_arg((node.args, node.kwargs), value_of)
                values[node] = node.target(*args, **kwargs)
            return values[node]

        try:
            return torch.as_tensor(value_of(argument))
        except (IndexError, RuntimeError):  # The model itself fails at these sizes.
            return None

    def _elements(self, node: Node) -> Any:
        return math.prod(self.shape_of(node) or ())

    def _number(self, size: Any) -> Any:
        if not hasattr(size, "node"):
            return size
        if not self.program.profile.covers(size):
            return math.nan  # It depends on data.
        return self.program.profile.solve(expression_of(size), self._point)


def are_equivalent(first: Sized, second: Sized) -> bool:
    """Whether the outputs come from the same inputs and constants by the same operations."""
    pending: list[tuple[Node, Node]] = []
    seen: set[tuple[Node, Node]] = set()

    def pair_up(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
        """Compare the arguments that are not nodes, and queue the nodes for comparison."""
        if len(ours) != len(theirs):
            return False
        for a, b in zip(map(first.resolved, ours), map(second.resolved, theirs), strict=True):
            if isinstance(a, Node) and isinstance(b, Node):
                pending.append((a, b))
            elif a != b:
                return False
        return True

    if not pair_up(first.program.outputs, second.program.outputs):
        return False
    while pending:
        a, b = pending.pop()
        if first.shape_of(a) != second.shape_of(b):
            return False
        a, b = first.before_reshaping(a), second.before_reshaping(b)
        if (a, b) in seen:
            continue
        seen.add((a, b))
        if a.op != b.op:
            is_same = False
        elif a.op == "placeholder":
            is_same = first.program.inputs.index(a) == second.program.inputs.index(b)
        elif a.op == "get_attr":
            is_same = _same_constants(first.program.constants[a], second.program.constants[b])
        else:
            is_same = pair_up(_call_of(first, a), _call_of(second, b))
        if not is_same:
            return False
    return True


def _call_of(sized: Sized, node: Node) -> list[Any]:
    """What a node calls and all its arguments, as one flat list."""
    target: Any = node.target
    arguments: Any = (node.args, node.kwargs)
    if isinstance(target, UserCall):
        target = (target.converter, id(target.target), target.leaves)
    elif schema_of(target) is not None:
        arguments = named_arguments(target, node.args, dict(node.kwargs))
        if aten_name(node) == "scaled_dot_product_attention":
            arguments = sized.without_idle_masks(arguments)
    return list(pytree.tree_leaves((target, arguments)))


def _same_constants(a: Any, b: Any) -> bool:
    if isinstance(a, GraphModule) and isinstance(b, GraphModule):
        return a.code == b.code
    if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
        return a is b
    return a is b or (a.dtype == b.dtype and torch.equal(a, b))
