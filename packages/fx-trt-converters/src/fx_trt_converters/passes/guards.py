"""Turns the conditions on input sizes that tracing relied on into assertions in the graph."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from ..compat.torch_internals import expression_of
from ..errors import TraceError

TRACED_FOR = "the model was traced for inputs with"
_OPERATORS: dict[object, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Not: torch.sym_not,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "abs": operator.abs,
    "float": torch.sym_float,
    "torch.sym_min": torch.sym_min,
    "torch.sym_max": torch.sym_max,
    "torch.sym_float": torch.sym_float,
    "math.floor": math.floor,
    "math.ceil": math.ceil,
    "math.trunc": math.trunc,
}


def add_assertions(graph: Graph, guards: list[str], inputs: Mapping[str, Node]) -> list[Node]:
    """`guards` are Python, as `L['x'].size()[0] % 2 == 0`, and are parsed but never run.

    `inputs` maps a spelling such as `L['x']` to its placeholder.
    """
    assertions = []
    with graph.inserting_before(graph.output_node()):
        for guard in guards:
            try:
                condition = _Reader(graph, inputs).read(ast.parse(guard, mode="eval").body)
            except (KeyError, SyntaxError, ValueError, RecursionError):
                raise TraceError(
                    f"The traced graph holds only if `{guard}`, which an engine cannot check. "
                    "Narrow `dynamic_shapes` until the condition is always true."
                ) from None
            if isinstance(condition, Node):
                message = f"{TRACED_FOR} {guard}"
                check = torch.ops.aten._assert_scalar.default
                assertions.append(graph.call_function(check, (condition, message)))
    return assertions


def conditions_of(checks: Iterable[Node]) -> list[Any]:
    """The SymPy conditions that assertions make on sizes."""
    values = (source.meta["val"] for check in checks for source in check.all_input_nodes)
    return [expression_of(value) for value in values if isinstance(value, torch.SymBool)]


class _Reader:
    def __init__(self, graph: Graph, inputs: Mapping[str, Node]) -> None:
        self._graph = graph
        self._inputs = inputs

    def read(self, tree: ast.AST) -> Any:
        match tree:
            case ast.Constant(value=int() | float() as number):
                return number
            case ast.Subscript(
                value=ast.Call(func=ast.Attribute(value=tensor, attr="size")),
                slice=ast.Constant(value=int() as axis),
            ):
                return self._call(
                    torch.ops.aten.sym_size.int, self._inputs[ast.unparse(tensor)], axis
                )
            case ast.BinOp(left=left, op=op, right=right):
                return self._fold(type(op), [left, right])
            case ast.UnaryOp(op=op, operand=operand):
                return self._fold(type(op), [operand])
            case ast.BoolOp(op=op, values=values):
                return self._fold(type(op), values)
            case ast.Call(func=function, args=arguments):
                return self._fold(ast.unparse(function), arguments)
            case ast.Compare(left=left, ops=ops, comparators=rest):
                pairs = zip(ops, [left, *rest], rest, strict=False)
                first, *others = (self._fold(type(op), [a, b]) for op, a, b in pairs)
                for other in others:
                    first = self._call(operator.and_, first, other)
                return first
        raise ValueError

    def _fold(self, key: object, trees: list[ast.expr]) -> Any:
        result, *others = map(self.read, trees)
        for other in others:
            result = self._call(_OPERATORS[key], result, other)
        return result if others else self._call(_OPERATORS[key], result)

    def _call(self, function: Any, *arguments: Any) -> Any:
        fakes = [a.meta["val"] if isinstance(a, Node) else a for a in arguments]
        is_size = function is torch.ops.aten.sym_size.int
        value = fakes[0].shape[fakes[1]] if is_size else function(*fakes)
        if not any(isinstance(argument, Node) for argument in arguments):
            return value
        node = self._graph.call_function(function, arguments)
        node.meta["val"] = value
        return node
