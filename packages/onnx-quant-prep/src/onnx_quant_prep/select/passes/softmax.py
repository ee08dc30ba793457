"""Softmax."""

from collections.abc import Iterator

import onnx_ir as ir

from onnx_quant_prep.select.passes.base import MatchingPass
from onnx_quant_prep.select.passes.patterns import Operand, followers, origin, producer

FUSED = ("Softmax", "LogSoftmax", "BiasSoftmax")


class ExcludeSoftmaxNodes(MatchingPass):
    """Excludes Softmax and LogSoftmax, and every node of `exp(x - max) / sum(exp(x - max))`."""

    def _match(self, graph: ir.Graph) -> Iterator[ir.Node]:
        for _, nodes in softmaxes(graph):
            yield from nodes


def softmaxes(graph: ir.Graph) -> Iterator[tuple[Operand, list[ir.Node]]]:
    """The input and the nodes of each softmax."""
    for node in graph.all_nodes():
        if node.op_type in FUSED:
            yield node.inputs[0], [node]
        elif node.op_type == "Exp" and (nodes := _normalization(node)):
            scores = node.inputs[0]
            shift = producer(scores, "Sub")
            peak = shift and producer(shift.inputs[1], "ReduceMax")
            if shift is not None and peak is not None:
                scores = shift.inputs[0]
                nodes = [peak, shift, *nodes]
            yield scores, [node, *nodes]


def _normalization(exp: ir.Node) -> list[ir.Node]:
    nodes = []
    for total in followers(exp, "ReduceSum"):
        paths = [[division] for division in followers(total, "Div")]
        for inverse in followers(total, "Reciprocal"):
            paths += [[inverse, product] for product in followers(inverse, "Mul")]
        for path in paths:
            if any(origin(value) is exp.outputs[0] for value in path[-1].inputs):
                nodes += [total, *path]
    return nodes
