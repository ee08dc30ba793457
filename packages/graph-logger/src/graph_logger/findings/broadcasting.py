"""A prediction of shape (N, 1) that meets a target of shape (N,) on the way to the loss.

Broadcasting then compares every prediction with every target, and the model learns their mean.
"""

import math
from collections.abc import Iterator
from typing import Any

from graph_logger.findings.reach import Reach, place
from graph_logger.graph import Finding, Node

_ARITHMETIC = frozenset({"sub", "rsub", "subtract", "add", "mul", "multiply", "div", "true_divide"})


def find(reach: Reach) -> Iterator[Finding]:
    """One warning for each line where that happens."""
    places: dict[tuple[str, str], list[int]] = {}
    for node in reach.graph.nodes:
        if node.op not in _ARITHMETIC and not node.op.endswith("_loss"):
            continue
        shapes = reach.steps[node.id].input_shapes
        if len(shapes) < 2 or not (_has_spare_axis(*shapes[:2]) or _has_spare_axis(*shapes[1::-1])):
            continue
        if _joins_prediction_and_target(reach, node) and _is_part_of_a_loss(reach, node):
            message = (
                f"{node.op} broadcasts {tuple(shapes[0])} against {tuple(shapes[1])}, "
                "so each prediction meets every target. Give both the same shape"
            )
            places.setdefault((place(node), message), []).append(node.id)
    for (name, message), nodes in places.items():
        yield Finding("broadcast_loss", name, message, tuple(nodes))


def _has_spare_axis(column: tuple[Any, ...], row: tuple[Any, ...]) -> bool:
    is_known = all(type(size) is int for size in (*column, *row))
    return is_known and tuple(column) == (*row, 1) and math.prod(row) > 1


def _joins_prediction_and_target(reach: Reach, node: Node) -> bool:
    """Whether exactly one operand is learned. In a pairwise loss both are."""
    tensors = [operand for operand in reach.steps[node.id].operands if isinstance(operand, tuple)]
    if len(tensors) < 2:
        return False
    sources = [[reach.context.node_of[link[0]] for link in links] for links in tensors[:2]]
    learns = [
        any(source in reach.learned and reach.gradient[source] for source in side)
        for side in sources
    ]
    return learns[0] != learns[1]


def _is_part_of_a_loss(reach: Reach, node: Node) -> bool:
    """Whether it leads to a single number with no further layer on the way."""
    after = {node.id}
    for edge in reach.graph.edges:
        if edge.source in after and not reach.graph.nodes[edge.target].parameters:
            after.add(edge.target)
    scalars = reach.losses or [end for end in reach.ends if end.shapes == ((),)]
    layers = (edge for edge in reach.graph.edges if reach.graph.nodes[edge.target].parameters)
    return any(end.id in after for end in scalars) and all(e.source not in after for e in layers)
