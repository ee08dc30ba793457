"""The part of a graph that lies between its first and its last node with a fixed grid."""

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from onnx_quant_prep.model.model import Model
from onnx_quant_prep.model.walk import ancestors, attribute, is_op, name_of, reads, reads_only_shape
from onnx_quant_prep.rewrite.flow import Flow
from onnx_quant_prep.select.nodes import QuantizableNode
from onnx_quant_prep.simplify.axes import ELEMENTWISE

_KEEP_ROWS = (*ELEMENTWISE, "AveragePool", "BatchNormalization", "Concat", "MaxPool", "Resize")


@dataclass
class Span:
    """`entrances` are the static nodes whose inputs no earlier one has seen.

    `exits` has the name of each value that the rest of `graph` reads, and whether its first axis
    is known to hold the rows. `copy` has the span's float nodes, and the exits as its outputs.
    """

    graph: ir.Graph
    entrances: list[QuantizableNode]
    exits: dict[str, bool]
    copy: ir.Graph

    @property
    def regroups_in_order(self) -> bool:
        """Whether only a Reshape changes the rows, so that those of one sample stay neighbours."""
        others = [node for node in self.copy if not _keeps_rows(node)]
        return bool(others) and all(is_op(node, "Reshape") for node in others)


def find_span(
    model: Model, graph: ir.Graph, static: Iterable[QuantizableNode], flow: Flow
) -> Span | None:
    """`graph` is the float model's own, or one of its bodies."""
    names = set(map(name_of, graph))
    own = {node.name: node for node in static if node.name in names}
    if not own:
        return None

    # For each value that comes after a static node, the float inputs that were seen before it.
    seen: dict[ir.Value, frozenset[str]] = {}
    entrances = []
    with_rows = set[ir.Value]()
    for node in (each for each in graph if not reads_only_shape(each)):
        before = [seen[value] for value in reads(node) if value in seen]
        known = frozenset[str]().union(*before)
        if (quantized := own.get(name_of(node))) is not None:
            sources = flow.of([quantized.input])
            if not before or sources - known:
                entrances.append(quantized)
            known |= sources
        if before or quantized is not None:
            seen |= dict.fromkeys(node.outputs, known)
        has_rows = is_op(node, "Conv") if quantized is None else not quantized.output_permutation
        if has_rows or (is_op(node, *_KEEP_ROWS) and not with_rows.isdisjoint(node.inputs)):
            with_rows.update(node.outputs)

    last = {name for node in own.values() for name in node.computed_values}
    needed = ancestors(node for node in graph if not last.isdisjoint(map(name_of, node.outputs)))
    nodes = [node for node in graph if node in needed and node.outputs[0] in seen]
    others = set(graph) - set(nodes)
    read = {value for node in others if not reads_only_shape(node) for value in reads(node)}
    exits = [v for node in nodes for v in node.outputs if v in read or v.is_graph_output()]
    copy = model.extract(nodes, exits).graph
    rows_come_first = {name_of(value): value in with_rows for value in exits}
    return Span(graph, entrances, rows_come_first, copy)


def _keeps_rows(node: ir.Node) -> bool:
    if is_op(node, "Concat"):
        return bool(attribute(node, "axis", 0) > 0)
    return is_op(node, *_KEEP_ROWS, "Conv", "GlobalAveragePool")
