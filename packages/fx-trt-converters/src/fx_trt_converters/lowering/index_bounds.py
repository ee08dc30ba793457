"""Proves that the indices of a lookup are in range at every size, by interval arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from ..compat.torch_internals import expression_of, named_arguments
from ..passes.indices import KEEP_EVERY_VALUE, Lookup
from ..program.intervals import Arithmetic, Interval
from ..program.source import aten_name
from .ranges import SizeRanges

_KEEP_SOME_VALUES = KEEP_EVERY_VALUE | {
    "flip",
    "gather",
    "index",
    "index_select",
    "select",
    "slice",
}
_PLACES = ("argmax", "argmin", "argsort")
_VALUES_AND_PLACES = ("max", "min", "sort", "topk")
_CLAMPS = ("clamp", "clamp_max", "clamp_min", "clip")
_ANY = Interval(-(2**63), 2**63 - 1)
_MOST_NODES = 100
"""How much of the graph to look at for one lookup."""


def is_always_valid(lookup: Lookup, values: Mapping[Node, Any], sizes: SizeRanges) -> bool:
    """`values` has what the earlier nodes were converted to."""
    prover = _Prover(values, Arithmetic(sizes.bounds_of))
    index = prover.interval(lookup.indices)
    return prover.rules.is_valid_index(index, _expression(lookup.size), lookup.from_the_end)


class _Prover:
    def __init__(self, values: Mapping[Node, Any], rules: Arithmetic) -> None:
        self.rules = rules
        self._values = values
        self._known: dict[Node, Interval] = {}

    def interval(self, operand: Any) -> Interval:
        if not isinstance(operand, Node):
            return Interval(int(operand), int(operand)) if isinstance(operand, int) else _ANY
        fake = operand.meta.get("val")
        if isinstance(fake, int | torch.SymInt):
            return Interval(_expression(fake), _expression(fake))
        # The rules would not hold for floats, which may be NaN.
        if not torch.is_tensor(fake) or fake.is_floating_point() or fake.is_complex():
            return _ANY
        if operand not in self._known:
            self._known[operand] = of_type = _of_type(fake.dtype)
            result = self._result(operand) if len(self._known) <= _MOST_NODES else None
            if result is not None and self.rules.lies_in(result, of_type):  # Or it may wrap.
                self._known[operand] = result
        return self._known[operand]

    def _result(self, node: Node) -> Interval | None:
        constant = getattr(self._values.get(node), "const", None)
        if constant is not None:
            return Interval(*map(int, constant.long().aminmax())) if constant.numel() else None
        if node.target is operator.getitem:
            ranking = node.all_input_nodes[0]
            is_places = node.args[1] == 1 and aten_name(ranking) in _VALUES_AND_PLACES
            return _places(ranking) if is_places else None
        name = aten_name(node)
        if not name or node.target is torch.ops.aten.view.dtype:
            return None
        if name in _KEEP_SOME_VALUES:
            return self.interval(node.args[0])
        if name in _PLACES:
            return _places(node)
        if name == "bucketize":
            return Interval(0, _expression(node.all_input_nodes[-1].meta["val"].shape[0]))
        return self._arithmetic(name, _arguments(node), _of_type(node.meta["val"].dtype))

    def _arithmetic(self, name: str, given: dict[str, Any], of_type: Interval) -> Interval | None:
        rules = self.rules

        def operand(key: str, default: Any = None) -> Interval:
            """PyTorch first casts an operand to the type of the result, where it may wrap."""
            interval = self.interval(given.get(key, default))
            return interval if rules.lies_in(interval, of_type) else of_type

        if name == "arange":
            return rules.steps(operand("start", 0), operand("end"), operand("step", 1))
        if name == "neg":
            return operand("self").negated()
        if name in ("add", "sub", "rsub") and given.get("alpha", 1) == 1:
            first, second = operand("self"), operand("other")
            if name == "add":
                return first.plus(second)
            return first.plus(second.negated()) if name == "sub" else second.plus(first.negated())
        if name == "mul":
            return rules.product(operand("self"), operand("other"))
        if name in ("floor_divide", "div"):
            return rules.quotient(operand("self"), operand("other"))
        if name == "remainder":
            return rules.remainder(operand("other"))
        if name in _CLAMPS:
            least, most = (None if given.get(k) is None else operand(k) for k in ("min", "max"))
            return rules.clamp(operand("self"), least, most)
        if name in ("minimum", "maximum", "min", "max", "where") and "other" in given:
            operands = [operand("self"), operand("other")]
            if name == "where":
                return rules.union(operands)
            return rules.minimum(operands) if name.startswith("min") else rules.maximum(operands)
        if name in ("cat", "stack"):
            return rules.union(map(self.interval, given["tensors"]))
        return None


def _places(node: Node) -> Interval:
    given = _arguments(node)
    return Interval(0, _expression(Lookup(node, given["self"], given["dim"]).size) - 1)


def _arguments(node: Node) -> dict[str, Any]:
    return named_arguments(node.target, node.args, dict(node.kwargs))


def _expression(size: Any) -> Any:
    return int(size) if isinstance(size, int) else expression_of(size)


def _of_type(dtype: torch.dtype) -> Interval:
    if dtype == torch.bool:
        return Interval(0, 1)
    return Interval(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
