"""Sizes that are known only at run time, and Python's arithmetic on them."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch

from ..builder.arithmetic import larger, product, smaller, where
from ..builder.value import Operand, Size, Value
from ..errors import UnsupportedError
from ..torch_internals import sym_sqrt
from .table import Op, converts


@converts("sym_size.int")
def size(op: Op, x: Value, dim: int) -> Size:
    return x.size(dim)


@converts("sym_numel")
def numel(op: Op, x: Value) -> Size:
    return product(x.shape)


@converts(
    *(getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod")),
    *(getattr(operator, name) for name in ("neg", "abs", "lt", "le", "gt", "ge")),
)
def arithmetic(op: Op, *operands: Operand) -> Any:
    return op.target(*operands)


@converts(operator.and_, operator.or_)
def logical(op: Op, a: Operand, b: Operand) -> Any:
    if not isinstance(op.out, torch.SymBool | bool):
        raise UnsupportedError("TensorRT has bitwise operations only for bool, not for integers.")
    return op.target(op.net.value(a), b)


@converts(operator.eq, operator.ne)
def equal(op: Op, a: Operand, b: Operand) -> Value:
    same = op.net.value(a).eq(b)
    return same if op.target is operator.eq else ~same


@converts(operator.pow)
def power(op: Op, base: Size, exponent: Operand) -> Operand:
    if isinstance(exponent, int) and exponent >= 0:
        return product([base] * exponent)
    return op.net.value(base, torch.float32) ** exponent


@converts(torch.sym_max, torch.sym_min)
def extreme(op: Op, a: Size, b: Size) -> Size:
    return larger(a, b) if op.target is torch.sym_max else smaller(a, b)


@converts(torch.sym_not)
def negate(op: Op, x: Value) -> Value:
    return ~x


@converts(torch.sym_ite)
def choose(op: Op, condition: Value, a: Operand, b: Operand) -> Value:
    return where(condition, a, b)


@converts(torch.sym_sum)
def total(op: Op, sizes: list[Size]) -> Size:
    return sum(sizes, 0)


@converts(torch.sym_float)
def to_float(op: Op, x: Value) -> Value:
    return x.to(torch.float32)


@converts(sym_sqrt)
def square_root(op: Op, x: Value) -> Value:
    return x.to(torch.float32).unary("SQRT")


@converts(math.floor, math.ceil, math.trunc, torch.sym_int)
def to_int(op: Op, x: Value) -> Value:
    if x.is_float and op.target in (math.floor, math.ceil):
        x = x.unary(op.name.upper())
    return x.to(torch.int64)


@converts("_assert_scalar")
def assertion(op: Op, condition: Value | bool, message: str) -> None:
    if isinstance(condition, Value):
        op.net.add("assertion", condition, message)
