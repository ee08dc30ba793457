"""Which nodes are in half precision: all that gain from it, but those with a reason against it."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch.fx import Node

from ..program.program import Program
from .measuring import Measurements
from .operations import ATTENTION, PRODUCTS, is_eligible, is_follower, kind_of, operands_of
from .request import Request

HEADROOM = 4
"""Other inputs may give values this many times larger than the measured ones."""
_MOST_SCALING = 2**8
"""Weights that were divided by more would lose their small values."""


@dataclass(frozen=True)
class Halves:
    nodes: frozenset[Node]
    scaled: dict[Node, float]
    """The products that divide their weights by a power of two, and multiply it back in float32."""
    kept: dict[Node, str]
    """Why each node that would be in half precision is not."""


def choose_halves(
    program: Program,
    request: Request,
    measured: Measurements,
    pins: Mapping[Node, bool],
    harmful: Collection[Node],
    narrow: Collection[Node],
) -> Halves:
    """`harmful` nodes round too coarsely. `narrow` products multiply in int8 or FP8 anyway."""
    reasons, factors = _overflows(request, measured)
    for node in factors.keys() & narrow:
        reasons[node] = f"its result can exceed {request.half_name}"
    reasons |= dict.fromkeys(harmful, "rounding it would change the outputs too much")
    reasons |= {node: "it is pinned" for node, half in pins.items() if not half}
    reasons = {node: reason for node, reason in reasons.items() if not pins.get(node)}
    for node in list(reasons):
        if kind_of(node) == ATTENTION:
            for source in _projections(node.all_input_nodes[:3], measured):
                if not pins.get(source):
                    reasons.setdefault(source, "it feeds an attention in float32")

    nodes: set[Node] = set()
    scaled: dict[Node, float] = {}
    kept: dict[Node, str] = {}

    def would_be_half(node: Node) -> bool:
        if pins.get(node) or kind_of(node) == "embedding":
            return True
        if kind_of(node) in PRODUCTS:  # A product of positions alone grows with the dynamic sizes.
            return node in measured.from_data
        sources = [source for source in operands_of(node) if source in measured.varying]
        half = [source for source in sources if source in nodes and source not in scaled]
        # What comes from constants and sizes alone is cast as a constant is, if it has a bound.
        return (
            is_follower(node)
            and bool(half)
            and all(
                source in half
                or (source not in measured.from_data and source in measured.bounds.results)
                for source in sources
            )
        )

    for node in program.calls:
        if node.target is operator.getitem and node.args[0] in nodes:
            nodes.add(node)
        elif node in measured.varying and is_eligible(node) and would_be_half(node):
            if node in reasons:
                kept[node] = reasons[node]
                continue
            nodes.add(node)
            if node in factors and not pins.get(node):
                scaled[node] = factors[node]
    return Halves(frozenset(nodes), scaled, kept)


def _overflows(
    request: Request, measured: Measurements
) -> tuple[dict[Node, str], dict[Node, float]]:
    """The reason for each node that may overflow, and the products that a factor keeps in range."""
    name, bounds = request.half_name, measured.bounds
    largest = torch.finfo(request.dtype).max
    safe = largest / HEADROOM
    reasons: dict[Node, str] = {}
    factors: dict[Node, float] = {}
    for node, peak in measured.peaks.items():
        operands = [bounds.results[s].peak for s in operands_of(node) if s in bounds.results]
        inside = max([bounds.scores.get(node, 0), *operands])
        result = bounds.results[node].peak if node in bounds.results else 0
        can_scale = node in measured.weights and result <= largest * _MOST_SCALING
        if peak > safe:
            reasons[node] = f"its values reach {peak:.3g}, and {name} is safe to {safe:.5g}"
        elif inside > largest or (result > largest and not can_scale):
            reasons[node] = f"the weights allow {max(inside, result):.3g}, which is beyond {name}"
        elif result > largest:
            factors[node] = 2.0 ** math.ceil(math.log2(result / largest))
    return reasons, factors


def _projections(sources: Iterable[Node], measured: Measurements) -> list[Node]:
    """The products that make an attention's operands. They stay in float32 if it does.

    TensorRT-RTX 1.7 fails to build, or crashes on, a float32 attention of float16 operands.
    """
    found: list[Node] = []
    seen: set[Node] = set()
    pending = list(sources)
    while pending:
        source = pending.pop()
        if source in seen or source not in measured.varying:
            continue
        seen.add(source)
        if kind_of(source) in PRODUCTS or kind_of(source) == "embedding":
            found.append(source)
        elif is_follower(source) or source.target is operator.getitem:
            pending += source.all_input_nodes
    return found
