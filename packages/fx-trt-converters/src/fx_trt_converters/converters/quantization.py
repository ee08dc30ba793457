"""Rounding to an integer grid. Eager-quantized modules and QAT models both arrive as this."""

from __future__ import annotations

import torch

from ..builder.arithmetic import maximum, minimum
from ..builder.movement import along
from ..builder.value import Operand, Value
from ..errors import UnsupportedError
from ..library import trt, trt_type
from .table import Op, converts


@converts(
    "fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine.tensor_qparams", folds=False
)
def per_tensor(op: Op, x: Value, scale: Operand, zero: Operand, low: int, high: int) -> Value:
    return _quantize(x, _known(scale).reshape(()), _known(zero).reshape(()), None, low, high)


@converts("fake_quantize_per_channel_affine", folds=False)
def per_channel(
    op: Op, x: Value, scale: Value, zero: Value, axis: int, low: int, high: int
) -> Value:
    return _quantize(x, _known(scale), _known(zero), x.axis(axis), low, high)


def _known(operand: Operand) -> torch.Tensor:
    if not isinstance(operand, Value):
        return torch.tensor(float(operand))
    if operand.const is None:
        raise UnsupportedError("Quantization scales and zero points must be constants.")
    return operand.const.float()


def _quantize(
    x: Value, scale: torch.Tensor, zero: torch.Tensor, axis: int | None, low: int, high: int
) -> Value:
    net = x.net
    step, first, last = (net.value(part) for part in (scale, low - zero, high - zero))
    if axis is not None:
        step, first, last = (along(part, axis, x.rank) for part in (step, first, last))
    settings = {} if axis is None else {"axis": axis}
    scales = net.value(scale, x.dtype)
    if x.const is not None:
        assert step.const is not None
        levels = (x.const.float() / step.const).round().clamp(first.const, last.const)
        if levels.min() < -128 or levels.max() > 127:
            net.notes.append("Quantized weights stored as floats: their zero point is not 0")
            return net.value(levels * step.const)
        net.notes.append("Quantized weights stored as int8")
        integers = net.value(levels.to(torch.int8))
    elif (low - zero == -128).all() and (high - zero == 127).all():
        net.notes.append("Quantized with TensorRT's int8 layers: the zero point maps onto 0")
        integers = net.emit("quantize", x, scales, trt.int8, **settings)
    else:
        point = "zero points" if axis is not None else f"zero point {int(zero)}"
        net.notes.append(
            f"Quantized with explicit arithmetic in floating point: {point} in [{low}, {high}] "
            "does not map onto TensorRT's symmetric int8"
        )
        return minimum(maximum((x.wide() / step).unary("ROUND"), first), last) * step
    return net.emit("dequantize", integers, scales, trt_type(x.dtype), **settings)
