"""`unfold` and `fold`: cutting an image into patches, and adding them up again."""

from __future__ import annotations

import math

import torch

from ..builder.movement import arange, pad, take, unsqueeze, window
from ..builder.value import Size, Value
from .convolution import conv_transpose
from .table import Op, converts


def _counts(
    sizes: list[Size], kernel: list[int], dilation: list[int], padding: list[int], stride: list[int]
) -> list[Size]:
    """The number of patches along each axis."""
    rows = zip(sizes, kernel, dilation, padding, stride, strict=True)
    return [(size + (2 * p - d * (k - 1) - 1)) // s + 1 for size, k, d, p, s in rows]


@converts("im2col")
def unfold(
    op: Op, x: Value, kernel: list[int], dilation: list[int], padding: list[int], stride: list[int]
) -> Value:
    *batch, channels, height, width = x.shape
    counts = _counts([height, width], kernel, dilation, padding, stride)
    x = pad(x.lift(4), {2: (padding[0], padding[0]), 3: (padding[1], padding[1])})
    for axis in (1, 0):
        taps = unsqueeze(arange(op.net, kernel[axis]) * dilation[axis], 1)
        x = take(x, 2 + axis, taps + arange(op.net, counts[axis]) * stride[axis])
    sizes = [*batch, channels * math.prod(kernel), counts[0] * counts[1]]
    return x.permute([0, 1, 2, 4, 3, 5]).reshape(sizes)


def overlap_add(
    op: Op,
    patches: Value,
    stride: list[int],
    kernel: list[int] | None = None,
    dilation: list[int] | None = None,
) -> Value:
    """The sum of patches of shape (batch, elements, *positions), as one channel."""
    elements = patches.static_size(1)
    zeros = [0] * len(stride)
    placing = torch.eye(elements, dtype=patches.dtype).reshape(-1, 1, *(kernel or [elements]))
    weight = op.net.value(placing)
    return conv_transpose(op, patches, weight, None, stride, zeros, zeros, 1, dilation or [1])


@converts("col2im")
def fold(
    op: Op,
    x: Value,
    sizes: list[Size],
    kernel: list[int],
    dilation: list[int],
    padding: list[int],
    stride: list[int],
) -> Value:
    elements = math.prod(kernel)
    op.limit_pairs(elements, elements)
    patches = x.reshape([-1, elements, *_counts(sizes, kernel, dilation, padding, stride)])
    image = overlap_add(op, patches, stride, kernel, dilation)
    image = window(image, {2 + axis: (padding[axis], sizes[axis], 1) for axis in (0, 1)}, "FILL")
    return image.reshape([*x.shape[:-2], x.size(-2) // elements, *sizes])
