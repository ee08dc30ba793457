"""Interval arithmetic on integer tensors, with bounds that are expressions of the dynamic sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy


class Interval(NamedTuple):
    """Every element lies between the two. If `high` is below `low`, the tensor is empty."""

    low: Any
    high: Any

    def plus(self, other: Interval) -> Interval:
        return Interval(self.low + other.low, self.high + other.high)

    def negated(self) -> Interval:
        return Interval(-self.high, -self.low)


@dataclass(frozen=True)
class Arithmetic:
    """The operations that must compare bounds. They give None where they know nothing."""

    bounds: Callable[[Any], tuple[float, float]]
    """Gives two numbers between which an expression stays at every size."""

    def at_most(self, small: Any, large: Any) -> bool:
        """Whether `small <= large` is sure to hold at every size."""
        if isinstance(small, sympy.Min):
            return any(self.at_most(part, large) for part in small.args)
        if isinstance(small, sympy.Max):
            return all(self.at_most(part, large) for part in small.args)
        gap = sympy.expand(large - small)
        return bool((gap if gap.is_number else self.bounds(gap)[0]) >= 0)

    def lies_in(self, inner: Interval, outer: Interval) -> bool:
        return self.at_most(outer.low, inner.low) and self.at_most(inner.high, outer.high)

    def is_valid_index(self, index: Interval, size: Any, from_the_end: bool) -> bool:
        return self.lies_in(index, Interval(-size if from_the_end else 0, size - 1))

    def minimum(self, operands: Iterable[Interval]) -> Interval:
        return Interval(*map(self._least, zip(*operands, strict=True)))

    def maximum(self, operands: Iterable[Interval]) -> Interval:
        return Interval(*map(self._greatest, zip(*operands, strict=True)))

    def union(self, operands: Iterable[Interval]) -> Interval:
        lows, highs = zip(*operands, strict=True)
        return Interval(self._least(lows), self._greatest(highs))

    def clamp(self, x: Interval, least: Interval | None, most: Interval | None) -> Interval:
        x = x if least is None else self.maximum([x, least])
        return x if most is None else self.minimum([x, most])

    def product(self, x: Interval, y: Interval) -> Interval | None:
        for varying, (factor, other) in ((x, y), (y, x)):
            if factor == other and self.at_most(0, factor):
                return Interval(varying.low * factor, varying.high * factor)
            if factor == other and self.at_most(factor, 0):
                return Interval(varying.high * factor, varying.low * factor)
        return None

    def quotient(self, x: Interval, divisor: Interval) -> Interval | None:
        """Rounded down or towards zero, which is the same for the operands that this takes."""
        if not (self.at_most(0, x.low) and self.at_most(1, divisor.low)):
            return None
        if not sympy.sympify(divisor.low).is_number:
            return Interval(0, x.high)
        high = sympy.floor(sympy.expand(sympy.sympify(x.high) / divisor.low))
        if not high.has(sympy.floor):
            return Interval(0, high)
        largest = self.bounds(x.high)[1]
        if largest > 2**53:  # A float holds it only roughly.
            return Interval(0, x.high)
        return Interval(0, self._least([x.high, int(largest) // divisor.low]))

    def remainder(self, divisor: Interval) -> Interval | None:
        """With the sign of the divisor, as in Python."""
        return Interval(0, divisor.high - 1) if self.at_most(1, divisor.low) else None

    def steps(self, start: Interval, end: Interval, step: Interval) -> Interval | None:
        """The elements of a range, which leaves out its end."""
        if self.at_most(1, step.low):
            return Interval(start.low, end.high - 1)
        return Interval(end.low + 1, start.high) if self.at_most(step.high, -1) else None

    def _least(self, bounds: Any) -> Any:
        found = (x for x in bounds if all(self.at_most(x, other) for other in bounds))
        return sympy.Min(*bounds) if (least := next(found, None)) is None else least

    def _greatest(self, bounds: Any) -> Any:
        found = (x for x in bounds if all(self.at_most(other, x) for other in bounds))
        return sympy.Max(*bounds) if (greatest := next(found, None)) is None else greatest
