"""The arithmetic that builds an attention mask and applies it."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.model.constants import constant, is_constant
from onnx_quant_prep.model.walk import attribute
from onnx_quant_prep.select.passes.base import MatchingPass
from onnx_quant_prep.select.passes.patterns import Operand, origin, producer
from onnx_quant_prep.select.passes.softmax import softmaxes

_WEIGHTED = ("MatMul", "Gemm", "Conv", "Einsum", "FusedMatMul", "Attention", "MultiHeadAttention")
_BEFORE_SOFTMAX = ("Add", "Sub", "Where", "Max", "Mul", "Div", "Reshape")
# Older models mask with -10000, newer ones with the lowest float or minus infinity.
_FILL = 1e3
_LARGEST_MASK = 2**24


class ExcludeAttentionMaskNodes(MatchingPass):
    """Excludes the nodes that build a mask or carry its huge values on to a softmax.

    On an 8-bit grid that has to reach those values, every real score rounds to zero.
    """

    def _match(self, graph: ir.Graph) -> Iterator[ir.Node]:
        scored = _downstream_of_weights(graph)
        for scores, _ in softmaxes(graph):
            yield from _masking(scores, scored, depth=6)
        for node in graph.all_nodes():
            if node.op_type.endswith("Attention"):
                for value in node.inputs[3:]:
                    yield from _builders(value, scored)


def _masking(scores: Operand, scored: set[Operand], depth: int) -> list[ir.Node]:
    """The nodes from a mask up to `scores`, or nothing if no mask is on the way."""
    node = producer(scores, *_BEFORE_SOFTMAX)
    if node is None or not depth or node.outputs[0] not in scored:
        return []
    found = []
    masked = False
    operands = node.inputs[:1] if node.op_type == "Reshape" else node.inputs
    for value in operands:
        if value in scored:
            found += _masking(value, scored, depth - 1)
        builders = _builders(value, scored)
        is_input = node.op_type == "Add" and _comes_ready(value)
        if is_input or _fills(value) or any(_holds_fill(b) for b in builders):
            masked = True
    if masked:
        found += [builder for value in operands for builder in _builders(value, scored)]
    return [node, *found] if masked or found else []


def _comes_ready(value: Operand) -> bool:
    """Whether the value is an input of the model, at most reshaped: an additive mask."""
    views = ("Cast", "Expand", "Reshape", "Slice", "Squeeze", "Unsqueeze")
    while value is not None and (node := value.producer()) is not None and node.op_type in views:
        value = node.inputs[0]
    return value is not None and value.producer() is None and not is_constant(value)


def _downstream_of_weights(graph: ir.Graph) -> set[Operand]:
    """Values whose content, not just whose shape, comes from a matrix product."""
    scored: set[Operand] = set()
    for node in graph.all_nodes():
        inputs = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
        carries = node.op_type not in ("Shape", "Size") and not scored.isdisjoint(inputs)
        if carries or node.op_type in _WEIGHTED:
            scored.update(node.outputs)
    return scored


def _builders(value: Operand, scored: set[Operand]) -> list[ir.Node]:
    found: dict[Operand, ir.Node] = {}
    waiting = [value]
    while waiting:
        value = waiting.pop()
        node = None if value is None else value.producer()
        if node is None or value in scored or value in found or is_constant(value):
            continue
        if node.op_type not in ("Shape", "Size"):
            found[value] = node
            waiting += node.inputs
    return list(found.values())


def _holds_fill(node: ir.Node) -> bool:
    if node.op_type == "ConstantOfShape" and (fill := attribute(node, "value")) is not None:
        return bool(fill.numpy().astype(np.float64).min() <= -_FILL)
    return any(_fills(value) for value in node.inputs)


def _fills(value: Operand) -> bool:
    array = constant(origin(value), largest=_LARGEST_MASK)
    if array is None or array.dtype.kind not in "fV":
        return False
    return bool(np.abs(array.astype(np.float64)).max() >= _FILL)
