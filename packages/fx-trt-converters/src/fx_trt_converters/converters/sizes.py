"""Sizes that are known only at run time, and Python's arithmetic on them."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from ..builder import exact
from ..builder.arithmetic import larger, product, smaller, where
from ..builder.exact import Formula, SizeFloat
from ..builder.value import Operand, Size, Value
from ..compat.torch_internals import sym_sqrt
from ..errors import UnsupportedError
from .table import Op, converts


@converts("sym_size.int")
def size(op: Op, x: Value, dim: int) -> Size:
    return x.size(dim)


@converts("sym_numel")
def numel(op: Op, x: Value) -> Size:
    return product(x.shape)


def _terms(op: Op, operands: Sequence[Operand]) -> list[exact.Term] | None:
    """The operands for exact arithmetic, or None if the node is all integers."""
    if any(isinstance(x, float | torch.SymFloat) for x in (op.out, *op.examples)):
        return list(map(op.term, operands, op.examples))
    return None


def _float(operation: str, left: exact.Term, right: exact.Term) -> Value:
    return SizeFloat(Formula(operation, left, right))


@converts(operator.add, operator.sub, operator.mul, operator.truediv)
def arithmetic(op: Op, a: Operand, b: Operand) -> Any:
    terms = _terms(op, (a, b))
    return op.target(a, b) if terms is None else _float(op.name, *terms)


@converts(operator.floordiv, operator.mod)
def whole_division(op: Op, a: Operand, b: Operand) -> Any:
    if _terms(op, (a, b)) is not None:
        raise UnsupportedError("`//` and `%` on sizes convert only for integers.")
    return op.target(a, b)


@converts(operator.neg, operator.pos, operator.abs)
def signed(op: Op, x: Value) -> Any:
    if op.target is operator.pos or not isinstance(x, SizeFloat):
        return x if op.target is operator.pos else op.target(x)
    negative = Formula("mul", x.term, -1)
    return SizeFloat(negative) if op.target is operator.neg else _float("max", x.term, negative)


@converts(*(getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")))
def compare(op: Op, a: Operand, b: Operand) -> Any:
    if terms := _terms(op, (a, b)):  # The sum of these has the sign of the difference.
        difference = Formula("sub", *terms)
        a = exact.floor(difference) + exact.ceil(difference)
        b = 0
    if op.target not in (operator.eq, operator.ne):
        return op.target(a, b)
    same = op.net.value(a).eq(b)
    return same if op.target is operator.eq else ~same


@converts(operator.and_, operator.or_)
def logical(op: Op, a: Operand, b: Operand) -> Any:
    if not isinstance(op.out, torch.SymBool | bool):
        raise UnsupportedError("TensorRT has bitwise operations only for bool, not for integers.")
    return op.target(op.net.value(a), b)


@converts(operator.pow)
def power(op: Op, base: Size, exponent: Operand) -> Operand:
    if terms := _terms(op, (base, exponent)):
        return _float("pow", *terms)
    if isinstance(exponent, Value):
        raise UnsupportedError("A dynamic size cannot be the exponent of an integer.")
    return product([base] * int(exponent))


@converts(torch.sym_max, torch.sym_min)
def extreme(op: Op, a: Size, b: Size) -> Size:
    if terms := _terms(op, (a, b)):
        return _float(op.name.removeprefix("sym_"), *terms)
    return larger(a, b) if op.target is torch.sym_max else smaller(a, b)


@converts(torch.sym_not)
def negate(op: Op, x: Value) -> Value:
    return ~x


@converts(torch.sym_ite)
def choose(op: Op, condition: Value, a: Operand, b: Operand) -> Value:
    if isinstance(op.out, torch.SymFloat):
        raise UnsupportedError("A choice between floats that come from sizes does not convert.")
    return where(condition, a, b)


@converts(torch.sym_sum)
def total(op: Op, sizes: list[Size]) -> Size:
    return sum(sizes, 0)


@converts(torch.sym_float, sym_sqrt)
def to_float(op: Op, x: Value) -> Value:
    term = op.term(x, op.examples[0])
    return _float("pow", term, 0.5) if op.target is sym_sqrt else _float("mul", term, 1)


@converts(math.floor, math.ceil, math.trunc, torch.sym_int, round)
def to_int(op: Op, x: Value, digits: int | None = None) -> Value:
    if not isinstance(x, SizeFloat) or digits is not None:
        if x.is_float or digits is not None:
            raise UnsupportedError("Only sizes round exactly, and only to whole numbers.")
        return x.to(torch.int64)
    if op.target is round:  # Halves go to the even neighbour.
        up = exact.floor(Formula("add", x.term, 0.5))
        return up - up.eq(exact.ceil(Formula("add", x.term, 0.5))).to(torch.int64) * (up % 2)
    if op.target is math.ceil:
        return exact.ceil(x.term)
    down = exact.floor(x.term)
    if op.target is math.floor or op.bounds(op.examples[0])[0] >= 0:
        return down
    return where(down < 0, exact.ceil(x.term), down)


@converts("_assert_scalar")
def assertion(op: Op, condition: Value | bool, message: str) -> None:
    if isinstance(condition, Value):
        op.net.add("assertion", condition, message)
