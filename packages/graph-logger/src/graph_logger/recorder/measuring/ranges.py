"""Keeps the values of the batch out of a graph's ranges.

The two ends of a range are values of the tensor. So the range of a label is the label, and the
range of `prediction - label` gives it back too.
"""

import math
import re

from graph_logger.graph import Graph, Node
from graph_logger.ignoring import learned_nodes
from graph_logger.recorder.ops import RUNNING_STATISTICS

# How `Node.arguments` spells a number or an array that may come from the batch.
_HIDDEN_NUMBER = re.compile(r"<\w|(?<![\w.])(int|float|complex|ndarray)\w*")


def drop_ranges_of_data(graph: Graph) -> None:
    """Keep the ranges of the results of layers, and of what is computed from those alone."""
    sources: list[list[Node]] = [[] for _ in graph.nodes]
    for edge in graph.edges:
        if edge.kind != "shape":
            sources[edge.target].append(graph.nodes[edge.source])
    learned = learned_nodes(graph)
    kept: set[int] = set()
    for node in graph.nodes:
        given = sources[node.id]
        if node.op in RUNNING_STATISTICS:
            given = [source for source in given if source.kind != "buffer"]
        is_layer = bool(node.flops) or node.op.startswith("embedding")
        is_derived = (
            node.kind in ("op", "output", "update")
            and all(source.id in kept for source in given)
            and not _HIDDEN_NUMBER.search(node.arguments)
        )
        if node.id in learned and (is_layer or is_derived):
            kept.add(node.id)
        else:
            node.output_range = None


def coarsen_ranges(graph: Graph) -> None:
    """Keep only the ranges of products with a layer's weights, widened to powers of ten.

    This is for a graph whose measuring nobody asked for. It still shows where activations grow.
    """
    for node in graph.nodes:
        if node.output_range is not None and node.parameters and node.flops:
            low, high = node.output_range
            node.output_range = (0.0 - _power_of_ten_above(-low), _power_of_ten_above(high))
        else:
            node.output_range = None


def _power_of_ten_above(value: float) -> float:
    """Zero for a value that is not positive. A float can hold no power beyond the 308th."""
    return 10.0 ** min(math.ceil(math.log10(value)), 308) if value > 0 else 0.0
