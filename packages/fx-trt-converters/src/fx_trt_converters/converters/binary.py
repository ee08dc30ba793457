"""Element-wise arithmetic, comparison and selection."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..builder.arithmetic import is_nan, maximum, minimum, where
from ..builder.value import Operand, Value, binary, carrier_of
from ..errors import UnsupportedError
from .table import Op, converts
from .unary import isinf, signbit, trunc


def _tensor(op: Op, first: Operand, second: Operand) -> Operand:
    """`first`, which becomes a tensor if `second` is a plain number."""
    return first if isinstance(second, Value) else op.value(first)


@converts("add.Tensor add.Scalar", cast="result")
def add(op: Op, a: Operand, b: Operand, alpha: float = 1) -> Operand:
    return _tensor(op, a, b) + b * alpha


@converts("sub.Tensor sub.Scalar", cast="result")
def sub(op: Op, a: Operand, b: Operand, alpha: float = 1) -> Operand:
    return _tensor(op, a, b) - b * alpha


@converts("rsub.Tensor rsub.Scalar", cast="result")
def rsub(op: Op, a: Operand, b: Operand, alpha: float = 1) -> Operand:
    return sub(op, b, a, alpha)


@converts("mul.Tensor mul.Scalar", cast="result")
def mul(op: Op, a: Operand, b: Operand) -> Operand:
    return _tensor(op, a, b) * b


@converts("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide.Tensor", cast="result")
def div(op: Op, a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(op, a, b)
    if rounding_mode == "trunc":
        return _truncated_quotient(op, op.value(a), op.value(b))
    return binary("DIV", _tensor(op, a, b), b)


def _truncated_quotient(op: Op, a: Value, b: Value) -> Value:
    if a.is_float:
        return trunc(op, a / b)
    magnitude = abs(a) // abs(b)
    return where((a < 0) ^ (b < 0), -magnitude, magnitude)


@converts("fmod.Tensor fmod.Scalar", cast="wide")
def fmod(op: Op, a: Operand, b: Operand) -> Value:
    a, b = op.value(a).wide(), op.value(b).wide()
    quotient = _truncated_quotient(op, a, b)
    if not a.is_float:
        return a - quotient * b
    # In halves of 12 bits the products are exact, so the remainder of a large `a` stays precise.
    (q_high, q_low), (b_high, b_low) = _split(abs(quotient)), _split(abs(b))
    rest = abs(a) - q_high * b_high - q_high * b_low - q_low * b_high - q_low * b_low
    rest = where(rest < 0, rest + abs(b), rest)  # The division rounded up to a whole number.
    return where(abs(a) < abs(b), a, where(a < 0, -rest, rest))


def _split(x: Value) -> tuple[Value, Value]:
    scaled = x * 4097
    high = scaled - (scaled - x)
    return high, x - high


@converts("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", cast="wide")
def remainder(op: Op, a: Operand, b: Operand) -> Value:
    a, b = op.value(a).wide(), op.value(b).wide()
    if not a.is_float:
        return a % b
    rest = fmod(op, a, b)
    return where(~rest.eq(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


@converts("floor_divide floor_divide.Scalar", cast="wide")
def floor_divide(op: Op, a: Operand, b: Operand) -> Value:
    a, b = op.value(a).wide(), op.value(b).wide()
    if not a.is_float:
        return a // b
    # Not floor(a / b): 1 // 0.1 is 9, though the quotient rounds to 10.
    rest = fmod(op, a, b)
    below = (~rest.eq(0) & ((rest < 0) ^ (b < 0))).to(a.dtype)
    return where(b.eq(0), a / b, ((a - rest) / b).unary("ROUND") - below)


@converts("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar", cast="result")
def power(op: Op, base: Operand, exponent: Operand) -> Value:
    base = op.value(base)
    if exponent in (1, 2, 3):
        return base if exponent == 1 else base * base if exponent == 2 else base * base * base
    if base.is_float:
        return base**exponent
    if isinstance(exponent, Value) or not 0 <= exponent < 64:
        raise UnsupportedError("An integer power converts only with a number from 0 to 63.")
    result = base * 0 + 1
    for _ in range(int(exponent)):
        result = result * base
    return result


@converts("maximum max.other clamp_min clamp_min.Tensor", cast="result")
def greatest(op: Op, a: Value, b: Operand) -> Value:
    return maximum(a, b)


@converts("minimum min.other clamp_max clamp_max.Tensor", cast="result")
def least(op: Op, a: Value, b: Operand) -> Value:
    return minimum(a, b)


@converts("fmax fmin", cast="result")
def extreme_number(op: Op, a: Value, b: Value) -> Value:
    return where(is_nan(a), b, where(is_nan(b), a, binary(op.name[1:].upper(), a, b)))


@converts("clamp clamp.Tensor clip clip.Tensor", cast="result")
def clamp(op: Op, x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@converts("copysign.Tensor copysign.Scalar", cast="result")
def copysign(op: Op, a: Value, b: Operand) -> Value:
    return where(signbit(op, op.value(b)), -abs(a), abs(a))


@converts("atan2", cast="wide")
def atan2(op: Op, y: Value, x: Value) -> Value:
    slope = where(isinf(op, x) & isinf(op, y), 1, where(y.eq(0), abs(x * 0), abs(y / x)))
    angle = where(y.eq(0) & isinf(op, x), 0, slope).unary("ATAN")
    return copysign(op, where(signbit(op, x), math.pi - angle, angle), y)


@converts("hypot", cast="wide")
def hypot(op: Op, a: Value, b: Value) -> Value:
    large = maximum(abs(a), abs(b))
    small = minimum(abs(a), abs(b))
    ratio = where(large.eq(small), 1, small / large)  # The squares themselves might overflow.
    return large * (ratio * ratio + 1).unary("SQRT")


@converts(*(f"{name}.Tensor {name}.Scalar" for name in ("eq", "ne", "lt", "le", "gt", "ge")))
def compare(op: Op, a: Value, b: Operand) -> Value:
    dtype = torch.result_type(*map(_like, op.examples[:2]))
    dtype = carrier_of(dtype)
    a = a.to(dtype)
    b = op.net.value(b, dtype)
    if op.name in ("eq", "ne"):
        return a.eq(b) if op.name == "eq" else ~a.eq(b)
    result: Value = getattr(a, f"__{op.name}__")(b)
    return result


def _like(example: Any) -> Any:
    """A stand-in that takes the same part in type promotion."""
    if isinstance(example, torch.Tensor):
        return torch.empty([1] * min(example.dim(), 1), dtype=example.dtype)
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(example), example)


@converts(
    "logical_and logical_or logical_xor",
    *(
        f"bitwise_{name}.Tensor bitwise_{name}.Scalar __{name}__.Tensor __{name}__.Scalar"
        for name in ("and", "or", "xor")
    ),
    cast="result",
)
def logical(op: Op, a: Value, b: Operand) -> Value:
    if op.dtype != torch.bool:
        raise UnsupportedError("TensorRT has bitwise operations only for bool, not for integers.")
    return binary(op.name.strip("_").split("_")[-1].upper(), a, op.value(b))


@converts("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def select(op: Op, condition: Value, a: Operand, b: Operand) -> Value:
    return where(condition, op.net.value(a, op.dtype), op.net.value(b, op.dtype))


@converts("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(op: Op, x: Value, mask: Value, fill: Operand) -> Value:
    return select(op, mask, fill, x)
