"""Symmetric int8 QuantizeLinear and DequantizeLinear pairs, as TensorRT reads them."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.model import Array
from onnx_quant_prep.rewrite.emitter import Emitter
from onnx_quant_prep.rewrite.rounding import TINY
from onnx_quant_prep.rewrite.scheme import Scheme


def on_grid(
    emit: Emitter,
    value: ir.Value,
    scheme: Scheme,
    product: Callable[[ir.Value], ir.Value],
    reduce: Callable[[str, ir.Value], ir.Value],
) -> ir.Value:
    """The `product` of `value`, rounded to the scheme's grid. `reduce` reduces each of its rows.

    Each row is scaled to fill the grid, and its product is scaled back. That is exact for a product
    without a bias. A large row is thus not clipped, and a faint one is not rounded to zero.
    """
    assert scheme.input_range is not None
    low, high = scheme.input_range
    step = max(-low / 127, high / 127, float(TINY))
    if not emit.output_format.guarded:
        return product(_rounded(emit, value, step))
    # ReduceMax passes over NaN. The mean does not, and is otherwise below the peak.
    sizes = emit.op("Abs", value)
    end = emit.constant(step * 127, np.float32)
    peak = emit.op("Max", reduce("ReduceMax", sizes), reduce("ReduceMean", sizes))
    scale = emit.op("Div", peak, end)
    is_zero = emit.op("Equal", scale, emit.constant(0, np.float32))
    scale = emit.op("Where", is_zero, emit.constant(1, np.float32), scale)
    return emit.op("Mul", product(_rounded(emit, emit.op("Div", value, scale), step)), scale)


def _rounded(emit: Emitter, value: ir.Value, step: float) -> ir.Value:
    """For one consumer. Others still read the value in float."""
    grid = emit.constant(step, np.float32), emit.constant(0, np.int8)
    return emit.unshared("DequantizeLinear", emit.op("QuantizeLinear", value, *grid), *grid)


def stored_weight(emit: Emitter, values: Array, scale: Array, *, axis: int) -> ir.Value:
    inputs = values, scale, np.zeros(len(scale), np.int8)
    return emit.unshared("DequantizeLinear", *map(emit.constant, inputs), axis=axis)
