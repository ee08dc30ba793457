"""Checking, in the model itself, whether each row fits a static grid.

A check gives a *level* for each row, in a float tensor whose other axes have length 1. A row whose
level reaches `FULL` may have been clipped, or is too faint for the grid.
"""

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.model import Array
from onnx_quant_prep.rewrite.emitter import UINT8_REDUCTION_OPSET, Emitter
from onnx_quant_prep.rewrite.rounding import unsigned_grid
from onnx_quant_prep.rewrite.scheme import Scheme
from onnx_quant_prep.select.nodes import QuantizableNode

# One below the last code, because a clipped term of a residual sum takes the sum only that far.
FULL = 254
_POOL_SIZE = 8
# A row that stays within this many steps of zero would be mostly rounding error.
_FEWEST_STEPS = 8


def float_level(emit: Emitter, node: QuantizableNode, scheme: Scheme, value: ir.Value) -> ir.Value:
    """For the node's smoothed input, before it is rounded.

    NaN does not fit, and neither does a faint row. A row of zeros fits where it is exact.
    """
    step, zero = unsigned_grid(scheme)
    low, high = step * (np.array([-0.5, 255.5]) - zero)
    rank = 3 if node.kind == "attention" else node.weight.ndim
    # ReduceMax and ReduceMin pass over NaN. The mean does not, and NaN fails every comparison.
    peaks = [emit.reduce_rows(op, value, rank) for op in ("ReduceMax", "ReduceMean")]
    peak = emit.op("Max", *peaks)
    fits = emit.op("Less", peak, emit.constant(high, np.float32))
    if node.input_rectifier is None:
        lowest = emit.reduce_rows("ReduceMin", value, rank)
        fits = emit.op("And", fits, emit.op("Greater", lowest, emit.constant(low, np.float32)))
        peak = emit.op("Max", peak, emit.op("Neg", lowest))
    nothing = emit.constant(0, np.float32)
    is_faint = emit.op("Less", peak, emit.constant(step * _FEWEST_STEPS, np.float32))
    if not emit.zeros_are_faint:
        is_faint = emit.op("And", is_faint, emit.op("Greater", peak, nothing))
    fits = emit.op("And", fits, emit.op("Not", is_faint))
    return emit.op("Where", fits, nothing, emit.constant(FULL, np.float32))


def top_level(
    emit: Emitter, node: QuantizableNode, codes: ir.Value, checked: Array | None = None
) -> ir.Value:
    """For a Conv's uint8 output. `checked` marks the channels that count, if not all do."""
    rank = node.weight.ndim
    if checked is None or checked.all():
        return _extreme(emit, "ReduceMax", codes, rank)
    if emit.opset >= UINT8_REDUCTION_OPSET:
        # ONNX Runtime pools each channel fifty times as fast as it reduces it.
        window = [_POOL_SIZE] * (rank - 2)
        codes = emit.op(
            "MaxPool", codes, kernel_shape=window, strides=window, auto_pad="SAME_UPPER"
        )
    counted = emit.op("Mul", emit.to_float32(codes), emit.channels(node, checked))
    return emit.reduce_rows("ReduceMax", counted, rank)


def bottom_level(emit: Emitter, node: QuantizableNode, codes: ir.Value) -> ir.Value:
    """For a Conv's uint8 output whose lowest code does not stand in for a rectifier."""
    lowest = _extreme(emit, "ReduceMin", codes, node.weight.ndim)
    return emit.op("Sub", emit.constant(FULL, np.float32), lowest)


def _extreme(emit: Emitter, op_type: str, codes: ir.Value, rank: int) -> ir.Value:
    if emit.opset < UINT8_REDUCTION_OPSET:
        return emit.reduce_rows(op_type, emit.to_float32(codes), rank)
    return emit.to_float32(emit.reduce_rows(op_type, codes, rank))
