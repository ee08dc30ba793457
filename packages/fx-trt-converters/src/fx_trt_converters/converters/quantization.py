"""Rounding to an integer grid. Tracing writes eager-quantized modules in these terms."""

from __future__ import annotations

import torch
from torch import Tensor

from ..builder.arithmetic import maximum, minimum
from ..builder.movement import along
from ..builder.value import Value
from ..library import trt, trt_type
from .table import Op, converts


# PyTorch's own `fake_quantize` operators, in a form that can be exported.
@torch.library.custom_op("fx_trt::quantize", mutates_args=())
def quantize(x: Tensor, scale: float, zero: int, low: int, high: int) -> Tensor:
    return torch.fake_quantize_per_tensor_affine(x, scale, zero, low, high)


@torch.library.custom_op("fx_trt::quantize_channels", mutates_args=())
def quantize_channels(
    x: Tensor, scales: Tensor, zeros: Tensor, axis: int, low: int, high: int
) -> Tensor:
    return torch.fake_quantize_per_channel_affine(x, scales, zeros, axis, low, high)


for _operator in (quantize, quantize_channels):
    _operator.register_fake(lambda x, *_: torch.empty_like(x))


@converts(torch.ops.fx_trt.quantize.default, folds=False)
def per_tensor(op: Op, x: Value, scale: float, zero: int, low: int, high: int) -> Value:
    return _quantize(x, torch.tensor(scale), torch.tensor(float(zero)), None, low, high)


@converts(torch.ops.fx_trt.quantize_channels.default, folds=False)
def per_channel(
    op: Op, x: Value, scales: Value, zeros: Value, axis: int, low: int, high: int
) -> Value:
    assert scales.const is not None
    assert zeros.const is not None
    return _quantize(x, scales.const, zeros.const.float(), axis, low, high)


def _quantize(
    x: Value, scale: Tensor, zero: Tensor, axis: int | None, low: int, high: int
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
