"""Convolutions and transposed convolutions in one to three dimensions."""

from __future__ import annotations

from typing import Any

import torch

from ..builder.movement import along, pad, squeeze, take, unsqueeze
from ..builder.value import Value
from ..compat.library import trt
from .table import Op, converts, per_axis


@converts("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
def conv(
    op: Op,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int] | str,
    dilation: list[int],
    groups: int,
) -> Value:
    kernel = weight.static_shape()[2:]
    dilation = per_axis(dilation, len(kernel))
    if padding == "same":
        totals = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
        before, after = [total // 2 for total in totals], [-(-total // 2) for total in totals]
    else:
        before = after = per_axis(0 if padding == "valid" else padding, len(kernel))
    geometry = _geometry(per_axis(stride, len(kernel)), dilation, before, after)
    return _layer("convolution_nd", x, weight, bias, weight.dims[0], groups, geometry)


@converts("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def conv_transpose(
    op: Op,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    output_padding: list[int],
    groups: int,
    dilation: list[int],
) -> Value:
    axes = weight.rank - 2
    before, extra = per_axis(padding, axes), per_axis(output_padding, axes)
    # Output padding first gives back what the padding cropped; beyond that, it is zeros.
    after = [max(crop - more, 0) for crop, more in zip(before, extra, strict=True)]
    zeros = {i - axes: (0, extra[i] - before[i]) for i in range(axes) if extra[i] > before[i]}
    stride, dilation = per_axis(stride, axes), per_axis(dilation, axes)
    if max(stride) > 1 and max(dilation) > 1:  # TensorRT builds either, but not both at once.
        weight = _dilated(weight, dilation)
        dilation = [1] * axes
    geometry = _geometry(stride, dilation, before, after)
    maps = weight.static_shape()[1] * groups
    result = _layer("deconvolution_nd", x, weight, None if zeros else bias, maps, groups, geometry)
    if zeros:
        result = pad(result, zeros)
        return result if bias is None else result + along(bias, -axes - 1, result.rank)
    return result


def _dilated(weight: Value, dilation: list[int]) -> Value:
    """The kernel with zeros between its taps."""
    for axis, step in enumerate(dilation, start=2):
        positions = torch.arange((weight.static_size(axis) - 1) * step + 1)
        taps = take(weight, axis, weight.net.value(positions // step))
        weight = taps * along(weight.net.value(positions % step == 0), axis, weight.rank)
    return weight


@converts("convolution _convolution")
def convolution(
    op: Op,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *_: object,
) -> Value:
    if transposed:
        arguments = (stride, padding, output_padding, groups, dilation)
        return conv_transpose(op, x, weight, bias, *arguments)
    return conv(op, x, weight, bias, stride, padding, dilation, groups)


def _geometry(
    stride: list[int], dilation: list[int], before: list[int], after: list[int]
) -> dict[str, Any]:
    """The layer's settings. TensorRT has no 1-D convolution, so that gets a height of 1."""
    flat = len(stride) == 1
    return {
        "stride_nd": [1] * flat + stride,
        "dilation_nd": [1] * flat + dilation,
        "pre_padding": [0] * flat + before,
        "post_padding": [0] * flat + after,
    }


def _layer(
    kind: str,
    x: Value,
    weight: Value,
    bias: Value | None,
    maps: int,
    groups: int,
    geometry: dict[str, Any],
) -> Value:
    net = x.net
    added = [0] * (x.rank < weight.rank) + [-2] * (weight.rank == 3)
    x = x.lift(weight.rank)
    x.static_size(1)
    if weight.rank == 3:
        x, weight = unsqueeze(x, -2), unsqueeze(weight, -2)
    stored = [
        trt.Weights()
        if part is None or part.const is None or part.is_dequantized
        else net.weights(part.const)
        for part in (weight, bias)
    ]
    layer = net.add(kind, x, maps, weight.dims[2:], *stored, num_groups=groups, **geometry)
    if weight.const is None or weight.is_dequantized:
        layer.set_input(1, weight.trt)
    result = net.output(layer)
    if bias is not None and (bias.const is None or bias.is_dequantized):
        result = result + along(bias, 1, result.rank)
    return squeeze(result, added) if added else result
