"""Rounding to int8 and FP8, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..builder.arithmetic import matmul, maximum, minimum
from ..builder.movement import along, narrow
from ..builder.narrow import FP8_CAPABILITY, NarrowWeights, dequantize
from ..builder.value import FP8, Operand, Value
from ..compat.library import ITensor, trt
from ..errors import UnsupportedError
from ..program import rounding  # noqa: F401  It defines the operators.
from .table import Op, converts

_EXACT_TERMS = 2**10
"""So many products of int8 numbers add up to at most 2**24."""


@converts("quantize", namespace="fx_trt", folds=False)
@converts("fake_quantize_per_tensor_affine.tensor_qparams", folds=False)
def per_tensor(op: Op, x: Value, scale: Operand, zero: Operand, low: int, high: int) -> Value:
    return per_channel(op, x, scale, zero, None, low, high)


@converts("quantize_channels", namespace="fx_trt", folds=False)
@converts("fake_quantize_per_channel_affine", folds=False)
def per_channel(
    op: Op, x: Value, scales: Operand, zeros: Operand, axis: int | None, low: int, high: int
) -> Value:
    net = op.net
    step, zero = (_spread(op, part, axis, x.rank) for part in (scales, zeros))
    if step.const is None or zero.const is None:
        net.notes.append("Quantized with explicit arithmetic: the scale is known only at run time")
        return (_levels(x, step, zero, low, high) - zero) * step
    if x.const is not None:
        levels = ((x.const.float() * step.const.reciprocal()).round() + zero.const).clamp(low, high)
        if high - low > 255:
            return net.value((levels - zero.const) * step.const)
        shift = 0 if low >= -128 and high <= 127 else low + 128
        return _weights(op, (levels - shift).to(torch.int8), step.const, zero.const - shift)
    first, last = low - zero.const, high - zero.const
    if first.min() < -128 or last.max() > 127:
        point = "zero points" if axis is not None else f"zero point {int(zero.const)}"
        net.notes.append(
            f"Quantized with explicit arithmetic in floating point: {point} in [{low}, {high}] "
            "does not map onto TensorRT's symmetric int8"
        )
        return (_levels(x, step, zero, low, high) - zero) * step
    net.notes.append("Quantized with TensorRT's int8 layers: the zero point maps onto 0")
    if first.max() > -128 or last.min() < 127:
        lowest, highest = (net.value(end * step.const, x.dtype) for end in (first, last))
        x = minimum(maximum(x, lowest), highest)
    scale = step.const.reshape(() if axis is None else -1)
    settings = {} if axis is None else {"axis": x.axis(axis)}
    integers = net.emit("quantize", x, net.value(scale, x.dtype), trt.int8, **settings)
    return dequantize(net, integers.trt, scale, x.dtype, settings.get("axis"))


def _spread(op: Op, numbers: Operand | None, axis: int | None, rank: int) -> Value:
    """A scale or zero point in float32, shaped to broadcast."""
    value = op.net.value(0 if numbers is None else numbers, torch.float32)
    return value.reshape([]) if axis is None else along(value, axis, rank)


def _levels(x: Value, step: Value, zero: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum((x.wide() * (1 / step)).unary("ROUND") + zero, low), high)


def _weights(op: Op, levels: Tensor, step: Tensor, zero: Tensor) -> Value:
    const = ((levels.float() - zero) * step).to(op.out.dtype)
    return NarrowWeights(op.net, const, levels, step, -zero * step)


def _real_values(op: Op, x: Value, step: Value, zero: Value) -> Value:
    """`(x - zero) * step`, in the form that TensorRT can fuse."""
    if step.const is not None and zero.const is not None:
        if x.const is not None and op.examples[0].itemsize == 1:
            return _weights(op, x.const.to(op.examples[0].dtype), step.const, zero.const)
        if isinstance(x, Fp8Levels) and step.const.numel() == 1 and not zero.const.any():
            return dequantize(op.net, x.quantized, step.const.reshape(()), op.dtype)
    return (x.to(torch.float32) - zero) * step


class Fp8Levels(Value):
    """Numbers rounded to FP8, held in float32. `quantized` holds them in FP8 itself."""

    is_dequantized = True

    def __init__(self, x: Value, step: Value | None = None) -> None:
        net = x.net
        x = x if x.is_float else x.to(torch.float32)
        if step is not None and (step.const is None or step.const.numel() > 1):
            x = x / step
            step = None
        scale = net.value(1.0, x.dtype) if step is None else step.reshape([]).to(x.dtype)
        net.least_capability = max(net.least_capability, FP8_CAPABILITY)
        net.notes.append("Quantized with TensorRT's FP8 layers")
        self.quantized: ITensor = net.add("quantize", x, scale, trt.fp8).get_output(0)
        super().__init__(net, dequantize(net, self.quantized, torch.tensor(1.0), torch.float32).trt)


@converts("quantize_fp8", namespace="fx_trt", folds=False)
def round_to_fp8(op: Op, x: Value, scales: Value) -> Value:
    if x.const is None or scales.const is None:
        return _real_values(op, Fp8Levels(x, scales), scales, op.net.value(0.0))
    levels = (x.const.float() / scales.const).clamp(-448, 448).to(FP8)
    return _weights(op, levels, scales.const, torch.zeros(()))


@converts(
    "quantize_per_tensor quantize_per_tensor.tensor quantize_per_tensor.tensor2",
    "quantize_per_channel",
    namespace="quantized_decomposed",
)
def to_levels(op: Op, x: Value, scale: Operand, zero_point: Operand, *rest: Any) -> Value:
    axis = rest[0] if op.name.endswith("channel") else None
    low, high = rest[-3:-1]
    step, zero = (_spread(op, part, axis, x.rank) for part in (scale, zero_point))
    if op.out.dtype != FP8:
        return _levels(x, step, zero, low, high)
    if zero.const is None or zero.const.any() or (low, high) != (-448, 448):
        raise UnsupportedError("FP8 converts only with a zero point of 0 and its whole range.")
    return Fp8Levels(x, step)


@converts(
    "dequantize_per_tensor dequantize_per_tensor.tensor dequantize_per_tensor.tensor2",
    "dequantize_per_channel",
    namespace="quantized_decomposed",
    folds=False,
)
def from_levels(
    op: Op, x: Value, scale: Operand, zero: Operand | None, *rest: Any, **_: object
) -> Value:
    axis = rest[0] if op.name.endswith("channel") else None
    return _real_values(op, x, *(_spread(op, part, axis, x.rank) for part in (scale, zero)))


def _per_element(op: Op, numbers: Tensor | None, shape: Sequence[int], block: list[int]) -> Value:
    """A scale or zero point for each block, as one that broadcasts to `shape`."""
    if numbers is None or numbers.numel() == 0:
        return op.net.value(0.0)
    numbers = numbers.float().reshape([size // n for size, n in zip(shape, block, strict=True)])
    for axis, length in enumerate(block):
        if numbers.shape[axis] > 1:
            numbers = numbers.repeat_interleave(length, axis)
    return op.net.value(numbers)


@converts("dequantize_affine", namespace="torchao", folds=False)
def from_blocks(
    op: Op, x: Value, block: list[int], scale: Value, zero: Value | None, *_: object
) -> Any:
    if x.const is None or scale.const is None or (zero is not None and zero.const is None):
        return NotImplemented
    parts = (scale.const, None if zero is None else zero.const)
    step, shift = (_per_element(op, part, x.dims, block) for part in parts)
    return _real_values(op, x, step, shift)


@converts("dequantize_per_channel_group", namespace="quantized_decomposed", folds=False)
def from_groups(op: Op, x: Value, scale: Value, zero: Value | None, *rest: Any) -> Any:
    result = from_blocks(op, x, [1, min(rest[3], x.static_size(1))], scale, zero)
    if result is NotImplemented:
        raise UnsupportedError("Scales for groups convert only for weights.")
    return result


@converts("quantize_affine_float8_non_decomposed", namespace="torchao")
def to_fp8(op: Op, x: Value, scale: Value, dtype: torch.dtype) -> Value:
    return Fp8Levels(x, _broadcasting(scale, x))


@converts("dequantize_affine_float8_non_decomposed", namespace="torchao", folds=False)
def from_fp8(op: Op, x: Value, scale: Value, dtype: torch.dtype) -> Value:
    return _real_values(op, x, _broadcasting(scale, x), op.net.value(0.0))


def _broadcasting(scale: Value, x: Value) -> Value:
    if any(a not in (1, b) for a, b in zip(scale.dims[::-1], x.dims[::-1], strict=False)):
        raise UnsupportedError("FP8 converts with scales for a tensor or its rows, not for blocks.")
    return scale.to(torch.float32)


@converts("_scaled_mm")
def scaled_product(
    op: Op, a: Value, b: Value, a_scale: Value, b_scale: Value, bias: Value | None, *_: object
) -> Value:
    if op.out.dtype == FP8:
        raise UnsupportedError("Its result converts in float32 or half precision. Set `out_dtype`.")
    result = matmul(a, b)
    result = result * _broadcasting(a_scale, result) * _broadcasting(b_scale, result)
    return result if bias is None else result + bias


@converts("_int_mm")
def integer_product(op: Op, a: Value, b: Value) -> Value:
    """TensorRT multiplies only floats, so the sum is made of pieces that float32 holds exactly."""
    a, b = a.to(torch.float32), b.to(torch.float32)
    if op.largest(op.examples[0].shape[1]) <= _EXACT_TERMS:
        return matmul(a, b)
    terms = b.static_size(0)
    total = op.net.value(0, torch.int32)
    for start in range(0, terms, _EXACT_TERMS):
        count = min(_EXACT_TERMS, terms - start)
        piece = matmul(narrow(a, 1, start, count), narrow(b, 0, start, count))
        total = total + piece.to(torch.int32)
    return total


@converts("_weight_int8pack_mm")
def packed_int8_product(op: Op, x: Value, weight: Value, scales: Value) -> Value:
    return matmul(x, weight.to(x.dtype), transpose_b=True) * scales
