"""Segments: static nodes, joined by operators that keep every row in its place.

The first axis of a Conv or an Attention holds independent rows, by the operator's definition. Any
operator that might move or mix rows ends a segment. Inside one, a row can therefore be computed
again without touching another, whatever the layout of the rest of the model.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import onnx_ir as ir

from onnx_quant_prep.model.constants import constant, is_constant
from onnx_quant_prep.model.model import Model
from onnx_quant_prep.model.walk import (
    ancestors,
    attribute,
    is_op,
    name_of,
    optional_operand,
    reads,
)
from onnx_quant_prep.select.nodes import QuantizableNode
from onnx_quant_prep.simplify.axes import ELEMENTWISE

_ARITHMETIC = tuple(op for op in ELEMENTWISE if op not in ("Cast", "IsNaN", "Where"))
_ON_EACH_MAP = (
    *("AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "GlobalAveragePool"),
    *("InstanceNormalization", "MaxPool"),
)


@dataclass
class Segment:
    """`copy` has the segment's float nodes. Its outputs are the values that `graph` reads of them.

    If any choice of its rows can be computed alone, `batch_inputs` names the inputs that hold them.
    """

    graph: ir.Graph
    copy: ir.Graph
    batch_inputs: list[str]


def find_segments(
    model: Model, graph: ir.Graph, static: Iterable[QuantizableNode]
) -> list[Segment]:
    """`graph` is the float model's own, or one of its bodies."""
    names = set(map(name_of, graph))
    own = {node.name: node for node in static if node.name in names}
    last_values = {name for node in own.values() for name in node.computed_values}
    segments = []
    for layer in _layers(graph, own) if own else ():
        ends = [node for node in layer if not last_values.isdisjoint(map(name_of, node.outputs))]
        needed = ancestors(ends, within=set(layer))
        for nodes in _connected([node for node in layer if node in needed]):
            members = set(nodes)
            exits = [
                value
                for node in nodes
                for value in node.outputs
                if value.is_graph_output() or not members.issuperset(value.consumers())
            ]
            batch_inputs = _batch_inputs(nodes, own[name_of(nodes[0])].weight.ndim)
            segments.append(Segment(graph, model.extract(nodes, exits).graph, batch_inputs))
    return segments


def _layers(graph: ir.Graph, static: Collection[str]) -> list[list[ir.Node]]:
    """The nodes that can be in a segment, grouped so that no path leaves a group and returns.

    A node's depth counts how often the paths to it have left such nodes.
    """
    depths: dict[ir.Value, int] = {}
    with_rows: set[ir.Value] = set()
    layers: dict[int, list[ir.Node]] = {}
    for node in graph:
        inputs = reads(node)
        depth = max((depths.get(value, 0) for value in inputs), default=0)
        follows = any(value in with_rows and depths[value] == depth for value in inputs)
        if node.name in static or (follows and _keeps_rows(node)):
            layers.setdefault(depth, []).append(node)
            # An Attention's second output is its cache, whose rows do not come first.
            outputs = node.outputs[:1] if node.name in static else node.outputs
            with_rows.update(outputs)
            depths |= dict.fromkeys(node.outputs, depth + 1) | dict.fromkeys(outputs, depth)
        else:
            depths |= dict.fromkeys(node.outputs, depth + 1 if follows else depth)
    return list(layers.values())


def _keeps_rows(node: ir.Node) -> bool:
    """Whether each output has the rank of the input, and its rows, each computed by itself."""
    if is_op(node, *_ARITHMETIC):
        return True
    if is_op(node, "Concat"):
        return bool(attribute(node, "axis") > 0)
    if not all(value is None or is_constant(value) for value in node.inputs[1:]):
        return False
    if is_op(node, "Split"):
        return bool(attribute(node, "axis", 0) > 0)
    if is_op(node, "ReduceMean"):
        axes = constant(optional_operand(node, 1))
        listed = attribute(node, "axes", [0]) if axes is None else axes.tolist() or [0]
        return bool(attribute(node, "keepdims", 1)) and all(a != 0 and a >= -2 for a in listed)
    if is_op(node, "Pad") and optional_operand(node, 3) is None:
        pads = constant(optional_operand(node, 1))
        return pads is not None and not pads.reshape(2, -1)[:, 0].any()
    return is_op(node, *_ON_EACH_MAP) and len(node.outputs) == 1


def _connected(nodes: list[ir.Node]) -> list[list[ir.Node]]:
    """The groups in which the nodes read each other, each in running order."""
    group_of: dict[ir.Node, set[ir.Node]] = {}
    for node in nodes:
        before = [group_of[each] for each in node.predecessors() if each in group_of]
        group = {node}.union(*before)
        group_of |= dict.fromkeys(group, group)
    groups: dict[int, list[ir.Node]] = {}
    for node in nodes:
        groups.setdefault(id(group_of[node]), []).append(node)
    return list(groups.values())


def _batch_inputs(nodes: list[ir.Node], rank: int) -> list[str]:
    """The inputs of these nodes, if they surely have the same rows. One might be broadcast."""
    if not all(map(_keeps_rows, nodes)):
        return []
    inputs = _sources(nodes, rank)
    keepers = set(filter(_keeps_rows, nodes[0].graph or ()))
    has_one_source = len(inputs) == 1 or len(_sources(ancestors(nodes, keepers), rank)) == 1
    return list(map(name_of, inputs)) if has_one_source else []


def _sources(nodes: Collection[ir.Node], rank: int) -> list[ir.Value]:
    """What the nodes read from outside, except for constants that are the same for all rows."""
    found = []
    for node in nodes:
        for value in (each for each in reads(node) if each.producer() not in nodes):
            array = constant(value) if is_op(node, *_ARITHMETIC, "Concat") else None
            has_rows = array is not None and array.ndim >= rank and len(array) > 1
            if has_rows or not is_constant(value):
                found.append(value)
    return list(dict.fromkeys(found))
