"""Sums of products, at the least precision that TensorRT allows a GPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .plan import RULES, Layer

_STEP = 16
"""A tensor core adds this many products at once, and then rounds to its accumulator's type."""
_FACTORS = {
    "MATRIX_MULTIPLY": 2,
    "EINSUM": 2,
    "CONVOLUTION": 2,
    "DECONVOLUTION": 2,
    "ATTENTION_INPUT": 3,
}
"""How many of a layer's first inputs are multiplied."""


def quantized(layers: Sequence[Layer]) -> set[str]:
    """The tensors that a dequantize layer gives, also after they are reshaped."""
    names: set[str] = set()
    for layer in layers:
        if layer.kind == "DEQUANTIZE" or (layer.kind == "SHUFFLE" and layer.inputs[0] in names):
            names.add(layer.outputs[0].name)
    return names


def compute(
    layer: Layer, operands: Sequence[Tensor | None], tf32: bool, quantized: set[str]
) -> Any:
    """The layer's result, for operands whose half-precision values are held in float32."""
    rule = RULES[layer.kind].compute
    if layer.kind not in _FACTORS:
        return rule(layer, *operands)
    if len(layer.inputs) > 1 and quantized.issuperset(layer.inputs[:2]):
        return rule(layer, *operands)  # Products of int8 and FP8 are summed in 32 bits.
    dtype = layer.outputs[0].dtype
    if dtype == torch.float32 and tf32:
        count = _FACTORS[layer.kind]
        if layer.settings.get("kernel") is not None:
            layer = _with(layer, kernel=_to_tf32(layer["kernel"]))
        factors = [x if x is None else _to_tf32(x) for x in operands[:count]]
        return rule(layer, *factors, *operands[count:])
    if dtype != torch.float16:  # Products of bfloat16 are always summed in float32.
        return rule(layer, *operands)
    total = None
    for part, *factors in _steps(layer, *operands):
        term = rule(part, *factors)
        total = (term if total is None else term.add_(total)).half()
    return total


def _to_tf32(x: Tensor) -> Tensor:
    """Rounded to TF32's ten bits of mantissa."""
    if x.dtype != torch.float32:
        return x
    rounded = (x.contiguous().view(torch.int32) + 0x1000).bitwise_and_(~0x1FFF).view(torch.float32)
    # A finite sum means finite elements, and is quicker to test.
    if (x.sum() + rounded.sum()).isfinite():
        return rounded
    return torch.where(rounded.isfinite() & x.isfinite(), rounded, x)


def _with(layer: Layer, **settings: Any) -> Layer:
    return dataclasses.replace(layer, settings=layer.settings | settings)


def _steps(layer: Layer, x: Any, *rest: Any) -> Iterator[tuple[Any, ...]]:
    """Layers with their operands, whose results add up to that of `layer`."""
    if layer.kind == "MATRIX_MULTIPLY":
        left = x.split(_STEP, -2 if layer["op0"] == "TRANSPOSE" else -1)
        right = rest[0].split(_STEP, -2 if layer["op1"] == "NONE" else -1)
        yield from ((layer, a, b) for a, b in zip(left, right, strict=True))
    elif layer.kind == "CONVOLUTION":
        kernel, bias = (*rest, None, None)[:2]
        kernel = layer["kernel"] if kernel is None else kernel
        grouped = x.unflatten(1, (layer["num_groups"], x.shape[1] // layer["num_groups"]))
        kernel = kernel.float().reshape(-1, grouped.shape[2], *layer["kernel_size_nd"])
        for channels, weights in zip(grouped.split(_STEP, 2), kernel.split(_STEP, 1), strict=True):
            yield layer, channels.flatten(1, 2), weights, bias
            layer = _with(layer, bias=None)
            bias = None
    else:
        yield layer, x, *rest
