"""Walks an ONNX graph and the bodies of its loops and branches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import onnx


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    found = (onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name)
    return next(found, default)


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [item.g for item in node.attribute if item.HasField("g")]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes and those inside them, at any depth."""
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from all_nodes(body.node)


def inputs_of(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Without the weights, which older files list as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def computed_from(
    graph: onnx.GraphProto, sources: Iterable[str], count_sizes: bool = False
) -> set[str]:
    """The tensors that depend on the values of `sources`, or with `count_sizes` on their sizes.

    Those in the bodies of loops and branches are among them.
    """
    dependent = set(sources)
    for node in all_nodes(graph.node):
        reads = {name for part in all_nodes([node]) for name in part.input}
        is_size = node.op_type in ("Shape", "Size")
        if dependent.isdisjoint(reads) or (is_size and not count_sizes):
            continue
        dependent.update(filter(None, node.output))
        for body in bodies(node):
            # The first input of a loop's body only counts the iterations.
            carried = body.input[1:] if node.op_type == "Loop" else body.input
            dependent.update(value.name for value in carried)
    return dependent
