"""Weights that are small in the file and float in the arithmetic."""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.model import Array
from onnx_quant_prep.rewrite.correction import weight_correction
from onnx_quant_prep.rewrite.emitter import Emitter
from onnx_quant_prep.rewrite.rounding import Rounded, round_weight
from onnx_quant_prep.rewrite.scheme import Scheme
from onnx_quant_prep.select.nodes import QuantizableNode

_FLOAT16_MAX = float(np.finfo(np.float16).max)


def emit_table(emit: Emitter, node: QuantizableNode, scheme: Scheme) -> None:
    """In int8 with a scale for each row, or in float16. Only rows looked up are converted back."""
    indices = emit.value(node.input)
    if scheme.mode == "float16":
        weight = emit.rounded(node, scheme, lambda: _halved(node))
    else:
        weight = emit.rounded(node, scheme, lambda: round_weight(node, scheme, pair_safe=False))
    found = emit.to_float32(emit.like(node.node, "Gather", emit.constant(weight.values), indices))
    if scheme.mode == "int8":
        scale = emit.constant(weight.scale.reshape(-1, *(1,) * (node.weight.ndim - 1)))
        found = emit.op("Mul", found, emit.op("Gather", scale, indices))
    emit.finish(node, found)


def _halved(node: QuantizableNode) -> Rounded:
    table = np.empty(node.weight.shape, np.float16)
    for rows in node.blocks():
        table[rows] = node.weight[rows].clip(-_FLOAT16_MAX, _FLOAT16_MAX)
    return Rounded(table, np.ones(1), None)


def emit_weight_only(emit: Emitter, node: QuantizableNode, scheme: Scheme) -> None:
    """The node stays as it is, and its weight is expanded from int8 when the model loads.

    ONNX Runtime computes a Cast and a Mul of constants once. A DequantizeLinear it would keep.
    """
    for part in [node] if node.recurrence is None else [node, node.recurrence]:
        bare = replace(part, gain=None, bias=None)
        weight = emit.rounded(part, scheme, partial(round_weight, bare, scheme, pair_safe=False))
        trailing = (1,) * (part.weight.ndim - 2)
        value = emit.to_float32(emit.constant(weight.values))
        value = emit.op("Mul", value, emit.constant(weight.scale.reshape(-1, 1, *trailing)))
        if weight.correction is not None:
            value = emit.op("Add", value, weight_correction(emit, part, scheme, weight))
        if scheme.divisor is not None:
            value = emit.op("Div", value, _per_input(emit, part, scheme.divisor))
        if part.transposed:
            value = emit.op("Transpose", value, perm=[1, 0])
        if part.kind == "lstm":
            assert node.recurrence is not None
            shape = -1, 4 * node.recurrence.in_channels, part.in_channels
            value = emit.op("Reshape", value, emit.constant(shape, np.int64))
        emit.original.replace_input_with(part.weight_position, emit.to_node_type(part, value))


def _per_input(emit: Emitter, node: QuantizableNode, vector: Array) -> ir.Value:
    """A value for each input channel, shaped to broadcast along the node's weight."""
    if node.groups == 1:
        return emit.channels(node, vector)
    by_group = emit.constant(vector.reshape(node.groups, -1, *(1,) * (node.weight.ndim - 2)))
    return emit.op("Gather", by_group, emit.constant(node.group_of(slice(None)), np.int32))
