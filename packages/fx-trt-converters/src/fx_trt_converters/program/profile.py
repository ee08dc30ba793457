"""The range of each dynamic size, from which optimization profiles follow."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..compat.torch_internals import expression_of, hint_of
from ..errors import InputError
from .examples import Axes, must_vary
from .signature import Extent, Range

_SAMPLES = 4096

Point = dict[str, int]
"""A size for each dynamic axis, by name."""


class Profile:
    """For each dynamic axis of the graph's inputs: its least, usual and greatest size."""

    def __init__(self, chosen: Mapping[Any, str], conditions: Sequence[Any]) -> None:
        """`chosen` has the user's names for symbols. The graph holds under the `conditions`."""
        self._chosen = chosen
        self._derived = _derived(conditions, chosen)
        self.axes: dict[str, Range] = {}
        self.names: dict[Any, str] = {}
        """Of each symbol. Export leaves axes of one name apart unless the model equates them."""
        self.parts: list[Profile] = []
        """The optimization profiles that the user asked for. Without any, this is the only one."""
        self.below_export: set[str] = set()
        """The axes that reach below the bound that `torch.export` gave them."""
        self.asked: dict[str, tuple[int | None, int | None]] = {}
        """The bounds that the user gave to each `Dim.DYNAMIC`, which export narrows silently."""

    @property
    def ranges(self) -> dict[Any, Range]:
        """The range of each symbol."""
        ranges = {symbol: self.axes[name] for symbol, name in self.names.items()}
        for symbol in self._derived:
            low, usual, high = (int(self.solve(symbol, self.at(which))) for which in range(3))
            ranges[symbol] = (low, usual, high)
        return ranges

    def add(self, name: str, fake: Any, example: torch.Tensor, axes: Axes, bounds: Any) -> None:
        """Learn the symbols of one input. `bounds` are the program's range constraints."""
        for axis, (size, usual) in enumerate(zip(fake.shape, example.shape, strict=False)):
            linear = self._linear(size)
            if linear is None or linear[0] in self.names:
                continue
            symbol, factor, offset = linear
            low = int(bounds[symbol].lower)
            high = bounds[symbol].upper
            if not high.is_Integer:
                raise InputError(
                    f"Axis {axis} of input '{name}' is dynamic without an upper bound, which "
                    "TensorRT needs. Give one, as in `torch.export.Dim('batch', min=1, max=64)`."
                )
            usual = (usual - offset) // factor
            dim = getattr(axes.get(axis), "root", axes.get(axis))
            own = self.names[symbol] = self._chosen.get(symbol, f"{name}_dim{axis}")
            asked = getattr(dim, "min", None)
            if must_vary(dim) and not isinstance(dim, torch.export.Dim):
                self.asked[own] = (asked, getattr(dim, "max", None))
            if low == 2 and dim is not None:  # Export silently raises lower bounds to 2.
                low = min(low, usual if asked is None else asked)
                self.below_export.add(own)
            low = max(low, -(offset // factor))
            high = int(high)
            other = self.axes.get(own, (low, usual, high))
            self.axes[own] = (max(low, other[0]), other[1], min(high, other[2]))

    def surprises(self, name: str, fake: Any, axes: Axes) -> Iterator[str]:
        """Notes on the axes of an input that vary less freely than `dynamic_shapes` says."""
        for axis, dim in axes.items():
            size = fake.shape[axis]
            own = getattr(getattr(dim, "root", dim), "__name__", f"{name}_dim{axis}")
            symbols = () if isinstance(size, int) else self._expression(size).free_symbols
            if not symbols and getattr(dim, "type", None) is torch.export.Dim.AUTO.type:
                yield f"The model fixes axis {axis} of input '{name}' at {size}."
            elif (symbols or must_vary(dim)) and {self.names[s] for s in symbols} != {own}:
                yield (
                    f"The model ties axis {axis} of input '{name}' to other sizes: "
                    f"it must equal {self.spell(size)}."
                )
            elif symbols and not isinstance(dim, torch.export.Dim):
                # Export may narrow the range of an unnamed `Dim`.
                least, most = getattr(dim, "min", None), getattr(dim, "max", None)
                extent = self._extent(size)
                if extent.low > max(least or 0, 2) or extent.high < (most or 0):
                    yield (
                        f"Axis '{own}' goes only from {extent.low} to {extent.high}: at other "
                        "sizes the model fails or takes another path than the traced one."
                    )

    def split(self, wanted: Any) -> None:
        """Take the user's `profiles`: for each, the sizes of some axes by name."""
        if not isinstance(wanted, list | tuple) or not all(isinstance(w, Mapping) for w in wanted):
            raise InputError(
                "`profiles` must be a list of dicts, such as `[{'past': 0}, {'past': (1, 255)}]`."
            )
        parts = []
        for sizes in wanted:
            if unknown := [name for name in sizes if name not in self.axes]:
                raise InputError(
                    f"A profile names {unknown}, but the dynamic axes are {list(self.axes)}."
                )
            part = copy.copy(self)
            part.axes = self.axes | {n: _narrowed(n, self.axes[n], sizes[n]) for n in sizes}
            parts.append(part)
        self.parts = parts

    def at(self, which: int) -> Point:
        """The least (0), usual (1) or greatest (2) size of every axis."""
        return {name: sizes[which] for name, sizes in self.axes.items()}

    def solve(self, expression: Any, point: Point) -> Any:
        """The value of an expression in the symbols."""
        values = {symbol: point[name] for symbol, name in self.names.items()}
        values |= {symbol: parts.xreplace(values) for symbol, parts in self._derived.items()}
        return expression.xreplace(values)

    def size_at(self, size: Any, point: Point) -> int:
        return size if isinstance(size, int) else int(self.solve(expression_of(size), point))

    def spell(self, size: Any) -> int | str:
        """A size in the user's names, such as 'past + new'."""
        if isinstance(size, int):
            return size
        expression = self._expression(size)
        if expression.is_number:
            return int(expression)
        return str(expression.xreplace({s: type(s)(name) for s, name in self.names.items()}))

    def extents(self, fake: torch.Tensor) -> tuple[Extent, ...]:
        return tuple(self._extent(size) for size in fake.shape)

    def _extent(self, size: Any) -> Extent:
        if isinstance(size, int):
            return Extent(size, size, size)
        linear = self._linear(size)
        usual = self.size_at(size, self.at(1))
        if linear is not None and linear[1] > 0:
            low, high = self.size_at(size, self.at(0)), self.size_at(size, self.at(2))
            return Extent(low, usual, high, self.names[linear[0]], *linear[1:])
        expression = self._expression(size)
        sizes = [int(expression.xreplace(values)) for values in self._points(expression)]
        return Extent(max(min(sizes), 0), usual, max(sizes))

    def _expression(self, size: Any) -> Any:
        return expression_of(size).xreplace(self._derived)

    def _linear(self, size: Any) -> tuple[Any, int, int] | None:
        """(symbol, factor, offset) if the size is `symbol * factor + offset`."""
        if isinstance(size, int):
            return None
        offset, term = self._expression(size).as_coeff_Add()
        factor, symbol = term.as_coeff_Mul()
        is_linear = symbol.is_Symbol and factor.is_Integer
        return (symbol, int(factor), int(offset)) if is_linear else None

    def covers(self, value: Any) -> bool:
        """Whether the inputs' sizes alone decide a number, or the shape of a tensor."""
        sizes = value.shape if isinstance(value, torch.Tensor) else [value]
        symbolic = [size for size in sizes if hasattr(size, "node")]
        return all(hint_of(size) is not None for size in symbolic)

    def holds(self, conditions: Sequence[Any]) -> bool:
        """Whether conditions on the symbols are true across their ranges.

        Sizes of 1 are left out, as they are when `torch.export` judges its own conditions.
        """
        for condition in conditions:
            if not condition.free_symbols <= self.ranges.keys():
                return False
            if not all(condition.subs(point) for point in self._points(condition, least=2)):
                return False
        return True

    def _points(self, expression: Any, least: int = 0) -> Iterator[dict[Any, int]]:
        """Values of the symbols: both ends of each range, and the example's neighbours."""
        symbols = list(expression.free_symbols)
        ranges = self.ranges
        near = max(int((_SAMPLES ** (1 / max(len(symbols), 1))) // 4), 1)
        near = min(near, 16)
        choices = []
        for symbol in symbols:
            low, usual, high = ranges[symbol]
            low = min(max(low, least), high)
            around = (c + d for c in (low, usual, high) for d in range(1 - near, near))
            choices.append(sorted({value for value in around if low <= value <= high}))
        for values in itertools.product(*choices):
            yield dict(zip(symbols, values, strict=True))


def spell_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def _narrowed(name: str, whole: Range, given: Any) -> Range:
    sizes = list(given) if isinstance(given, list | tuple) else [given]
    if not 1 <= len(sizes) <= 3 or any(type(n) is not int for n in sizes) or sizes != sorted(sizes):
        raise InputError(
            f"A profile gives {given!r} for '{name}'. Give one size, or (min, max), or "
            "(min, optimum, max) in rising order."
        )
    low, high = sizes[0], sizes[-1]
    if low < whole[0] or high > whole[2]:
        raise InputError(
            f"A profile gives {given!r} for '{name}', which was traced only for {whole[0]} to "
            f"{whole[2]}. Widen its `Dim`, if the model runs at those sizes."
        )
    return low, sizes[1] if len(sizes) == 3 else min(max(whole[1], low), high), high


def _derived(conditions: Sequence[Any], named: Collection[Any]) -> dict[Any, Any]:
    """The unnamed symbols that the conditions set to a sum of others, as a mask's length is."""
    at_most_zero = set()
    for condition in conditions:
        if getattr(condition, "rel_op", None) in ("==", "<=", ">="):
            difference = (condition.lhs - condition.rhs).expand()
            signs = {"==": (1, -1), "<=": (1,), ">=": (-1,)}[condition.rel_op]
            at_most_zero |= {sign * difference for sign in signs}
    found: dict[Any, Any] = {}
    for zero in sorted((d for d in at_most_zero if -d in at_most_zero), key=str):
        terms = zero.as_coefficients_dict()
        totals = [term for term, factor in terms.items() if factor < 0 and not term.is_number]
        is_sum = len(zero.free_symbols) > 2 and all(t.is_Symbol or t.is_number for t in terms)
        if is_sum and len(totals) == 1 and terms[totals[0]] == -1 and totals[0] not in named:
            found.setdefault(totals[0], zero + totals[0])
    return {total: parts for total, parts in found.items() if not parts.free_symbols & found.keys()}
