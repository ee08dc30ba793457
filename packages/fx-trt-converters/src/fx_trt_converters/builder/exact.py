"""Python's float64 arithmetic on sizes, in a network that has no float64.

`int(0.7 * 720)` is 503 in Python, and 504 both in float32 and on paper. So where a float becomes
a size again, the network computes with fractions of integers. That is compared with float64 at
every size that can occur, and the sizes at which they differ get a correction.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import torch

from ..errors import UnsupportedError
from .arithmetic import maximum, minimum, reduce
from .value import Value

MAX_COMBINATIONS = 2**24
_MAX_RUNS = 64  # TensorRT's limit on the length of a tensor from which a shape is computed.
_REMEDY = "Use integers, such as `size * 7 // 10` for `int(size * 0.7)`."


@dataclass(frozen=True)
class Integer:
    """A whole number that is known only at run time. Equal ones have the same `expression`."""

    expression: Any
    low: float
    high: float
    value: Value = field(compare=False)


@dataclass(frozen=True)
class Formula:
    operation: str
    """add, sub, mul, truediv, pow, min or max."""
    left: Term
    right: Term


Term = Formula | Integer | float


class SizeFloat(Value):
    """A float computed from sizes. Tensors meet it as float32, and rounding uses its `term`."""

    def __init__(self, term: Formula) -> None:
        net = _integers(term)[0].value.net
        extremes = {"min": minimum, "max": maximum}

        def apply(name: str, left: Any, right: Any) -> Any:
            return (extremes.get(name) or getattr(operator, name))(left, right)

        value = _evaluate(term, lambda leaf: leaf.value.to(torch.float32), float, apply)
        super().__init__(net, value.trt)
        self.term = term


def floor(term: Term) -> Value:
    """`math.floor` of the float that Python would compute."""
    estimate: Value = _estimate(term, lambda leaf: leaf.value.to(torch.int64))
    if _is_exact(term) or _is_one_division(term):
        return estimate
    leaves = _integers(term)
    if math.prod(leaf.high - leaf.low + 1 for leaf in leaves) > MAX_COMBINATIONS:
        raise UnsupportedError(
            "Floating-point arithmetic on dynamic sizes converts only while they have at most "
            f"{MAX_COMBINATIONS} combinations. Narrow their bounds. Or: {_REMEDY}"
        )
    axes = [torch.arange(int(leaf.low), int(leaf.high) + 1) for leaf in leaves]
    grid = dict(zip(leaves, torch.meshgrid(axes, indexing="ij"), strict=True))
    truth = _evaluate(term, lambda leaf: grid[leaf].double(), _double, _in_float64).floor()
    errors = torch.where(truth.isfinite(), truth - _estimate(term, grid.__getitem__), 0).flatten()
    position: Any = 0
    for leaf, axis in zip(leaves, axes, strict=True):
        position = position * len(axis) + (leaf.value.to(torch.int64) - int(leaf.low))
    return estimate + _correction(position, errors.long()) if errors.any() else estimate


def ceil(term: Term) -> Value:
    if isinstance(term, Formula) and term.operation == "truediv":  # It stays one division.
        return -floor(Formula("truediv", Formula("mul", term.left, -1), term.right))
    return -floor(Formula("mul", term, -1))


def _correction(position: Value, errors: torch.Tensor) -> Value:
    """`errors[position]`. The few that are not 0 lie in runs with even spacing."""
    runs: list[list[int]] = []
    for at in errors.nonzero().flatten().numpy():
        first, last, step, error = runs[-1] if runs else (0, 0, 0, 0)
        if errors[at] == error and (first == last or at - last == step):
            runs[-1][1:3] = int(at), int(at) - last
        elif len(runs) < _MAX_RUNS:
            runs.append([int(at), int(at), 1, int(errors[at])])
        else:
            raise UnsupportedError(
                "A size here depends on how float64 rounds, in a way that TensorRT, which has no "
                f"float64, cannot repeat. {_REMEDY}"
            )
    firsts, lasts, steps, amounts = (position.net.vector(part) for part in zip(*runs, strict=True))
    hit = (position >= firsts) & (position <= lasts) & ((position - firsts) % steps).eq(0)
    return reduce("SUM", hit.to(torch.int64) * amounts, 0)


def _evaluate(
    term: Term,
    integer: Callable[[Integer], Any],
    number: Callable[[float], Any],
    apply: Callable[[str, Any, Any], Any],
) -> Any:
    if isinstance(term, Formula):
        operands = (_evaluate(part, integer, number, apply) for part in (term.left, term.right))
        return apply(term.operation, *operands)
    return integer(term) if isinstance(term, Integer) else number(term)


def _integers(term: Term) -> list[Integer]:
    found = _evaluate(term, lambda leaf: [leaf], lambda _: [], lambda _, a, b: a + b)
    return list(dict.fromkeys(found))


def _double(number: float) -> torch.Tensor:
    return torch.tensor(number, dtype=torch.float64)


def _in_float64(name: str, left: torch.Tensor, right: torch.Tensor) -> Any:
    return getattr(torch if name in ("min", "max") else operator, name)(left, right)


def _is_exact(term: Term) -> bool:
    """Whether float64 computes it without rounding, as it does sums and products of quarters."""
    if not isinstance(term, Formula):
        return isinstance(term, Integer) or float(term * 1024).is_integer()
    return (
        term.operation not in ("truediv", "pow") and _is_exact(term.left) and _is_exact(term.right)
    )


def _is_one_division(term: Term) -> bool:
    """A quotient of exact numbers is never rounded onto or across a whole number."""
    return (
        isinstance(term, Formula)
        and term.operation == "truediv"
        and _is_exact(term.left)
        and _is_exact(term.right)
    )


def _estimate(term: Term, integer: Callable[[Integer], Any]) -> Any:
    """The floor by fractions. The same code makes layers of values and numbers of tensors."""

    def fraction(number: float) -> tuple[int, int]:
        return Fraction(number).limit_denominator(2**20).as_integer_ratio()

    numerator, denominator = _evaluate(term, lambda x: (integer(x), 1), fraction, _in_fractions)
    if isinstance(denominator, torch.Tensor):  # Python raises there, so any result will do.
        denominator = denominator.masked_fill(denominator == 0, 1)
    return (
        numerator if isinstance(denominator, int) and denominator == 1 else numerator // denominator
    )


def _in_fractions(name: str, left: tuple[Any, Any], right: tuple[Any, Any]) -> tuple[Any, Any]:
    (a, b), (c, d) = left, right
    if name in ("add", "sub"):
        return getattr(operator, name)(a * d, c * b), b * d
    if name in ("mul", "truediv"):
        return (a * c, b * d) if name == "mul" else (a * d, b * c)
    if name in ("min", "max"):
        first = (a * d < c * b if name == "min" else a * d > c * b).to(torch.int64)
        return c + first * (a - c), d + first * (b - d)
    if isinstance(c, int) and isinstance(d, int) and d in (1, 2) and abs(c) <= 4:
        if d == 2:  # Square roots are rounded alike on every machine, and other powers are not.
            x = a / b
            root = x.unary("SQRT") if isinstance(x, Value) else x.sqrt().nan_to_num()
            a = (root * 1024).to(torch.int64)
            b = 1024
        a, b = (a, b) if c >= 0 else (b, a)
        return math.prod([a] * abs(c)), math.prod([b] * abs(c))
    raise UnsupportedError(
        f"A size cannot be computed from this power of a dynamic size. {_REMEDY}"
    )
