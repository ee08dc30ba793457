"""LSTM and fused Attention, whose integer forms are ONNX Runtime's own operators."""

from functools import partial

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.model import Array
from onnx_quant_prep.model.walk import name_of, optional_operand
from onnx_quant_prep.rewrite.checks import float_level
from onnx_quant_prep.rewrite.correction import weight_correction
from onnx_quant_prep.rewrite.emitter import Emitter
from onnx_quant_prep.rewrite.rounding import unsigned_grid
from onnx_quant_prep.rewrite.scheme import Scheme
from onnx_quant_prep.select.nodes import QuantizableNode

_QATTENTION_ATTRIBUTES = ("mask_filter_value", "num_heads", "scale", "unidirectional")


def emit_attention(emit: Emitter, node: QuantizableNode, scheme: Scheme) -> None:
    """QAttention projects in integers, and attends in float.

    An empty input makes its kernel end the process, so the float operator takes that one.
    """
    original = emit.original
    weight = emit.rounded(node, scheme)
    value = emit.smoothed(node, emit.read(node, node.input), scheme)
    if scheme.mode == "static":
        emit.checks[node.name].append(partial(float_level, emit, node, scheme, value))
        emit.zeros_are_faint |= emit.correction_follows_row(node, weight)
        step, zero = map(emit.constant, unsigned_grid(scheme))
        value = emit.op("QuantizeLinear", value, step, zero)
    else:
        value, step, zero = emit.ops("DynamicQuantizeLinear", 3, value)
    inputs = [value, emit.constant(weight.values.T), _bias(emit, node, weight.bias), step]
    inputs += [emit.constant(weight.scale)]
    mask, *past = _mask_and_past(emit, node, original)
    extras = [mask, zero, emit.constant(np.zeros(node.out_channels, np.int8)), *past]
    attributes = {k: v for k, v in original.attributes.items() if k in _QATTENTION_ATTRIBUTES}
    count = len(original.outputs)
    usual = emit.branch(
        partial(emit.ort_op, original, "QAttention", count, *inputs, *extras, **attributes)
    )
    empty = emit.branch(partial(_float_attention, emit, node, scheme, original))
    empty[-1].name = emit.name()
    has_values = emit.op("Cast", emit.op("Size", value), to=ir.DataType.BOOL.value)
    _finish_all(emit, node, emit.choice(has_values, usual, empty))


def emit_float_attention(emit: Emitter, node: QuantizableNode, scheme: Scheme) -> None:
    _finish_all(emit, node, _float_attention(emit, node, scheme, emit.original))


def _float_attention(
    emit: Emitter, node: QuantizableNode, scheme: Scheme, original: ir.Node
) -> list[ir.Value]:
    """A float Attention that reads the integer weights of the quantized one."""
    weight = emit.rounded(node, scheme)
    value = emit.smoothed(node, emit.read(node, node.input), scheme)
    matrix = emit.op("Mul", emit.expanded(weight.values.T), emit.constant(weight.scale))
    if emit.correction_follows_row(node, weight):
        correction = weight_correction(emit, node, scheme, weight)
        matrix = emit.op("Add", matrix, emit.op("Transpose", correction))
    bias = _bias(emit, node, emit.fixed_bias(node, weight))
    inputs = [value, matrix, bias, *_mask_and_past(emit, node, original)]
    count = len(original.outputs)
    return emit.ort_op(original, "Attention", count, *inputs, **original.attributes)


def _bias(emit: Emitter, node: QuantizableNode, bias: Array | None) -> ir.Value:
    return emit.constant(np.zeros(node.out_channels) if bias is None else bias, np.float32)


def _mask_and_past(
    emit: Emitter, node: QuantizableNode, original: ir.Node
) -> list[ir.Value | None]:
    mask = optional_operand(original, 3)
    past = optional_operand(original, 4)
    return [mask] if past is None else [mask, emit.read(node, name_of(past))]


def emit_lstm(emit: Emitter, node: QuantizableNode, scheme: Scheme) -> None:
    """DynamicQuantizeLSTM rounds its input and, at each step, its hidden state."""
    assert node.recurrence is not None
    original = emit.original
    hidden = node.recurrence.in_channels
    matrices = []
    grids = []
    for part in node, node.recurrence:
        weight = emit.rounded(part, scheme)
        by_direction = weight.values.reshape(-1, 4 * hidden, part.in_channels)
        scale = weight.scale.reshape(-1, 4 * hidden)
        matrices.append(emit.constant(by_direction.transpose(0, 2, 1)))
        grids += [emit.constant(scale), emit.constant(np.zeros(scale.shape, np.int8))]
    optional = [optional_operand(original, position) for position in range(3, 8)]
    inputs = [emit.value(node.input), *matrices, *optional, *grids]
    attributes = {k: v for k, v in original.attributes.items() if k != "layout"}
    attributes["hidden_size"] = ir.AttrInt64("hidden_size", hidden)
    _finish_all(emit, node, emit.ort_op(original, "DynamicQuantizeLSTM", 3, *inputs, **attributes))


def _finish_all(emit: Emitter, node: QuantizableNode, outputs: list[ir.Value]) -> None:
    for old, new in zip(emit.original.outputs, outputs, strict=False):
        if old.name:
            emit.finish(node, new, old.name)
