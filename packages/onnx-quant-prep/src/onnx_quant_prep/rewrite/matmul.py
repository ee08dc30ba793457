"""MatMul and Gemm on integers. Their outputs stay float."""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.model import Array
from onnx_quant_prep.rewrite.correction import add_correction
from onnx_quant_prep.rewrite.emitter import Emitter
from onnx_quant_prep.rewrite.qdq import on_grid, stored_weight
from onnx_quant_prep.rewrite.rounding import (
    BLOCK_SIZES,
    TINY,
    Rounded,
    round_in_blocks,
    unsigned_grid,
)
from onnx_quant_prep.rewrite.scheme import BLOCK_BITS, Scheme
from onnx_quant_prep.select.nodes import QuantizableNode

# A grid that holds -1, 0 and 1 exactly, for rows that were divided by their peak.
_UNIT_RANGE = (-128 / 127, 1.0)
# MatMulNBits rounds each block of its input to int8 at this level, and is fastest then.
_INT8_ACCURACY = 4


def emit_matmul(emit: Emitter, node: QuantizableNode, scheme: Scheme) -> None:
    """In a guarded model, a static node's weights serve rows that have grids of their own."""
    per_row = scheme.mode == "static" and emit.output_format.guarded
    in_blocks = scheme.mode in BLOCK_BITS
    weight = emit.rounded(
        node, scheme, (lambda: round_in_blocks(node, scheme)) if in_blocks else None
    )
    source = emit.channels_in_place(node)
    value = smoothed = emit.smoothed(node, source, scheme)

    if emit.output_format.format == "qdq":

        def product(rounded: ir.Value) -> ir.Value:
            matrix = stored_weight(emit, weight.values.T, weight.scale, axis=1)
            return emit.like(node.node, "MatMul", rounded, matrix)

        value = on_grid(emit, value, scheme, product, partial(emit.reduce_channels, node))
    elif in_blocks:
        value = _block_product(emit, node, BLOCK_BITS[scheme.mode], value, weight)
    elif scheme.mode == "per-row" and scheme.own_zero_point:
        value = _own_range_product(emit, node, value, weight)
    elif scheme.mode == "per-row" or per_row:
        value = _per_row_product(emit, node, scheme, value, weight)
    else:
        value = _integer_product(emit, node, scheme, value, weight)

    if (bias := emit.fixed_bias(node, weight)) is not None:
        adds = [each for each in node.absorbed if each.op_type == "Add"]
        inputs = value, emit.constant(bias)
        value = emit.like(adds[0], "Add", *inputs) if adds else emit.op("Add", *inputs)
    if emit.correction_follows_row(node, weight):
        value = add_correction(emit, node, scheme, weight, smoothed, value)
    if scheme.mode in ("dynamic", *BLOCK_BITS) and emit.flow.of([node.input]):
        # These kernels round NaN to a number. The difference is NaN for such a row, or else zero.
        mean = emit.reduce_channels(node, "ReduceMean", source)
        value = emit.op("Add", value, emit.op("Sub", mean, mean))
    if scheme.float_channels:
        value = emit.op("Add", value, _float_product(emit, node, scheme.float_channels, source))
    if node.output_permutation:
        value = emit.op("Transpose", value, perm=node.output_permutation)
    if node.addend:
        addend = emit.read(node, node.addend[0])
        beta = node.addend[1]
        if beta != 1:
            addend = emit.op("Mul", addend, emit.constant(beta, np.float32))
        value = emit.op("Add", value, addend)
    emit.finish(node, value)


def _per_row_product(
    emit: Emitter, node: QuantizableNode, scheme: Scheme, value: ir.Value, weight: Rounded
) -> ir.Value:
    """Each row is divided by its own peak, so that it fills a grid which ends at 1.

    Every operator counts here: when tokens come one at a time, each costs a percent of the speed.
    """
    output_format = emit.output_format
    if scheme.zero_point is None:
        grid_range = _UNIT_RANGE
        bounds = [emit.reduce_channels(node, "ReduceMax", emit.op("Abs", value))]
    else:
        grid_start = -scheme.zero_point / (255 - scheme.zero_point)
        grid_range = grid_start, 1.0
        lowest = emit.reduce_channels(node, "ReduceMin", value)
        peak_for_lowest = emit.op("Mul", lowest, emit.constant(1 / grid_start, np.float32))
        bounds = [emit.reduce_channels(node, "ReduceMax", value), peak_for_lowest]
    has_own_grid = output_format.batch_independent or scheme.zero_point is not None
    if has_own_grid:
        scheme = Scheme("static", input_range=grid_range)

    # A row of zeros needs no floor under its peak: whatever it rounds to is multiplied by zero.
    if not (has_own_grid and output_format.guarded):
        floor = emit.constant(TINY)
        bounds = [emit.op("Add" if len(bounds) == 1 else "Max", *bounds, floor)]
    bounds += _nan_bounds(emit, node, value)
    peak = emit.op("Max", *bounds) if len(bounds) > 1 else bounds[0]

    if emit.takes_single_tokens and output_format.guarded:
        value = emit.op("Div", value, peak)
    else:
        value = emit.op("Mul", value, emit.op("Reciprocal", peak))
    return emit.op("Mul", _integer_product(emit, node, scheme, value, weight), peak)


def _own_range_product(
    emit: Emitter, node: QuantizableNode, value: ir.Value, weight: Rounded
) -> ir.Value:
    """DynamicQuantizeLinear's grid, for each row.

    The kernel takes one zero point for all rows, so each row's own is subtracted afterwards.
    """
    zero = emit.constant(0, np.float32)
    lowest = emit.op("Min", emit.reduce_channels(node, "ReduceMin", value), zero)
    bounds = emit.reduce_channels(node, "ReduceMax", value), *_nan_bounds(emit, node, value)
    width = emit.op("Sub", emit.op("Max", *bounds, zero), lowest)
    step = emit.op(
        "Max", emit.op("Div", width, emit.constant(255, np.float32)), emit.constant(TINY)
    )
    start = emit.op("Round", emit.op("Div", lowest, step))
    codes = emit.op("Sub", emit.op("Div", value, step), start)
    product = _integer_product(emit, node, Scheme("static", input_range=(0, 255)), codes, weight)
    sums = weight.values.reshape(node.out_channels, -1).sum(axis=1) * weight.scale
    offset = emit.op("Mul", start, emit.constant(sums, np.float32))
    return emit.op("Mul", emit.op("Add", product, offset), step)


def _nan_bounds(emit: Emitter, node: QuantizableNode, value: ir.Value) -> list[ir.Value]:
    """ReduceMax passes over NaN. The mean does not, and is otherwise below the peak."""
    is_exposed = node.input in emit.flow.partly_nan
    if is_exposed or (node.input_permutation and emit.flow.of([node.input])):
        return [emit.reduce_channels(node, "ReduceMean", value)]
    return []


def _integer_product(
    emit: Emitter, node: QuantizableNode, scheme: Scheme, value: ir.Value, weight: Rounded
) -> ir.Value:
    if scheme.mode == "static":
        value = emit.op("QuantizeLinear", value, *map(emit.constant, unsigned_grid(scheme)))
        return static_product(emit, node, scheme, value, weight)
    value, step, zero = emit.ops("DynamicQuantizeLinear", 3, value)
    return _product(emit, node, value, step, zero, weight)


def static_product(
    emit: Emitter, node: QuantizableNode, scheme: Scheme, value: ir.Value, weight: Rounded
) -> ir.Value:
    """The float product with `value`, which lies on the scheme's grid with its channels last."""
    step, zero = unsigned_grid(scheme)
    grid = emit.constant(step), emit.constant(zero)
    # A plain constant would be folded into the weight's scales, and the pattern would be lost.
    if not emit.output_format.guarded:
        opaque = emit.unshared("DequantizeLinear", emit.constant(1, np.uint8), grid[0])
        return _product(emit, node, value, opaque, grid[1], weight)
    # ONNX Runtime copies a DequantizeLinear for each reader, but all products share the Sign.
    one = emit.op("DequantizeLinear", emit.constant(1, np.uint8), emit.constant(1, np.float32))
    weight = replace(weight, scale=weight.scale * step)
    return _product(emit, node, value, emit.op("Sign", one), grid[1], weight)


def _product(
    emit: Emitter,
    node: QuantizableNode,
    value: ir.Value,
    step: ir.Value,
    zero: ir.Value,
    weight: Rounded,
) -> ir.Value:
    """The pattern that ONNX Runtime fuses into one kernel, along with a bias after it."""
    scale = emit.unshared("Mul", step, emit.constant(weight.scale))
    matrix = emit.constant(weight.values.reshape(node.out_channels, -1).T)
    product = emit.like(node.node, "MatMulInteger", value, matrix, zero, emit.constant(0, np.int8))
    return emit.op("Mul", emit.to_float32(product), scale)


def _block_product(
    emit: Emitter, node: QuantizableNode, bits: int, value: ir.Value, weight: Rounded
) -> ir.Value:
    """MatMulNBits, whose weights are unsigned and, at 4 bits, packed in pairs."""
    packed: Array = weight.values.view(np.uint8) + np.uint8(2 ** (bits - 1))
    if bits == 4:
        packed = packed[..., 0::2] | packed[..., 1::2] << 4
    inputs = value, emit.constant(packed), emit.constant(weight.scale.ravel())
    shape = {"K": node.in_channels, "N": node.out_channels, "block_size": BLOCK_SIZES[bits]}
    return emit.ort_op(
        emit.original, "MatMulNBits", 1, *inputs, **shape, bits=bits, accuracy_level=_INT8_ACCURACY
    )[0]


def _float_product(
    emit: Emitter, node: QuantizableNode, channels: list[int], value: ir.Value
) -> ir.Value:
    """The share of a few outlier channels, which would stretch the grids of all the others."""
    matrix = node.weight[:, channels].T * (1 if node.gain is None else node.gain)
    outliers = emit.op("Gather", value, emit.constant(channels, np.int64), axis=-1)
    return emit.unshared("MatMul", outliers, emit.constant(matrix, np.float32))
