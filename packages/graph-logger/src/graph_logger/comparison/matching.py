"""Finds, for each tensor of one pass, an equal tensor in the other, whatever it is called."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, permutations

from graph_logger.comparison.alignment import align
from graph_logger.comparison.passes import Pass, Value

FEW_ELEMENTS = 32
"""With fewer, one noisy pass says little about how far rounding can move a tensor."""

_MARGIN = 4
_MARGIN_FOR_FEW = 8
_SAMPLE = 512
_MAX_ORDERS = 6
_MAX_AXES = 5


def allowed(reference: Value, amplitude: float) -> float:
    """The distance from a value of the first model that rounding explains."""
    margin = _MARGIN_FOR_FEW if reference.numbers.numel() < FEW_ELEMENTS else _MARGIN
    return max(margin * reference.noise, 2 * amplitude * reference.size)


def relative(a: Value, b: Value, distance: float) -> float:
    """The distance as a share of the larger value, from 0 to 1."""
    return min(distance / (max(a.size, b.size) or 1), 1.0) if distance < math.inf else 1.0


@dataclass
class Matching:
    """How the nodes of the second pass relate to those of the first, by their ids.

    Attributes:
        counterparts: The node that stands in the same place, by the order of ops and shapes.
        equal: The nodes whose every output the first pass has too, perhaps with its axes swapped.
        found: The nodes of the first pass that gave those.
        differing: The nodes whose counterpart has the same shapes and other values, and for each
            the relative difference that rounding would explain.
        differences: The relative distance to the equal value, or else to the counterpart.
    """

    counterparts: dict[int, int]
    equal: set[int] = field(default_factory=set)
    found: set[int] = field(default_factory=set)
    differing: dict[int, float] = field(default_factory=dict)
    differences: dict[int, float] = field(default_factory=dict)


def match(first: Pass, second: Pass, amplitude: float) -> Matching:
    """Look for each value of the second pass at its counterpart, and then anywhere."""
    matching = Matching(_counterparts(first, second))
    by_count: dict[int, list[tuple[int, Value]]] = {}
    for node, values in enumerate(first.values):
        for each in filter(None, values):
            by_count.setdefault(each.numbers.numel(), []).append((node, each))
    for node, values in enumerate(second.values):
        counterpart = matching.counterparts.get(node)
        references = [] if counterpart is None else first.values[counterpart]
        is_equal = True
        for position, value in enumerate(values):
            if value is None:
                continue
            reference = references[position] if position < len(references) else None
            difference = None
            if reference is not None and reference.numbers.shape == value.numbers.shape:
                distance = value.distance(reference)
                difference = relative(value, reference, distance)
                limit = allowed(reference, amplitude)
                if distance <= limit:
                    assert counterpart is not None
                    matching.found.add(counterpart)
                    _raise_difference(matching, node, difference)
                    continue
                matching.differing[node] = relative(value, reference, limit)
            twin = _twin(value, by_count.get(value.numbers.numel(), []), amplitude)
            if twin is None:
                is_equal = False
            else:
                matching.found.add(twin[0])
                difference = twin[1]
            if difference is not None:
                _raise_difference(matching, node, difference)
        if is_equal and any(values):
            matching.equal.add(node)
    return matching


def _raise_difference(matching: Matching, node: int, difference: float) -> None:
    matching.differences[node] = max(matching.differences.get(node, 0.0), difference)


def _counterparts(first: Pass, second: Pass) -> dict[int, int]:
    """Align the ops of the same name and shapes, and pair off the gaps of equal length."""
    a, b = ([(n.op, n.shapes) for n in each.graph.nodes] for each in (first, second))
    pairs: dict[int, int] = {}
    i = j = 0
    for end_a, end_b in [*align(a, b), (len(a), len(b))]:
        if end_a - i == end_b - j:  # Gaps of unequal length compute in different ways.
            pairs |= {j + step: i + step for step in range(end_a - i)}
        pairs[end_b] = end_a
        i, j = end_a + 1, end_b + 1
    del pairs[len(b)]
    return pairs


def _twin(
    value: Value, candidates: list[tuple[int, Value]], amplitude: float
) -> tuple[int, float] | None:
    """The first node that has the value, and its relative distance."""
    count = value.numbers.numel()
    for node, other in candidates:
        limit = allowed(other, amplitude)
        # The slack covers the rounding of the sums themselves.
        if abs(value.size - other.size) > limit + 1e-4 * value.size:
            continue
        if abs(value.mass - other.mass) > limit * math.sqrt(count) + 1e-4 * value.mass:
            continue
        for order in _orders(value, other):
            if order is None and count > 4 * _SAMPLE:
                stride = count // _SAMPLE | 1
                mine, theirs = (each.numbers.view(-1)[::stride] for each in (value, other))
                if float((mine - theirs.to(mine.device)).norm()) > limit:
                    continue
            if (distance := value.distance(other, order)) <= limit:
                return node, relative(value, other, distance)
    return None


def _orders(value: Value, other: Value) -> Iterator[tuple[int, ...] | None]:
    """None for the elements as they lie, and then each order of the other's axes that fits."""
    yield None
    mine, theirs = (tuple(n for n in each.numbers.shape if n != 1) for each in (value, other))
    if 1 < len(mine) <= _MAX_AXES and sorted(mine) == sorted(theirs):
        orders = islice(permutations(range(len(mine))), 1, None)
        fitting = (order for order in orders if tuple(theirs[axis] for axis in order) == mine)
        yield from islice(fitting, _MAX_ORDERS)
