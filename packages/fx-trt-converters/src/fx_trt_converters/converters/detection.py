"""Detectors' operations: reading an image between its pixels, and non-maximum suppression."""

from __future__ import annotations

import itertools
import math

import torch

from .. import suppression  # noqa: F401  It defines the operator.
from ..builder.arithmetic import matmul, maximum, minimum, reduce, where
from ..builder.control import Loop, for_each_step
from ..builder.movement import along, arange, full, pad, take, take_along, unsqueeze
from ..builder.value import Size, Value
from .table import Op, converts


def _bilinear(pixels: Value, image: Value, y: Value, x: Value, height: Size, width: Size) -> Value:
    """Points of images, as vectors of channels. Outside an image there are zeros.

    `pixels` has a row for each pixel of all images. `image`, `y` and `x` broadcast.
    """

    def neighbours(at: Value, size: Size) -> list[tuple[Value, Value]]:
        at = minimum(maximum(at, -2.0), at.net.value(size + 1, at.dtype))
        low = at.unary("FLOOR")
        found = []
        for index, weight in ((low, low + 1 - at), (low + 1, at - low)):
            index = index.to(torch.int64)
            inside = (index > -1) & (index < size)
            found.append((where(inside, index, 0), where(inside, weight, 0.0)))
        return found

    corners = [
        take(pixels, 0, (image * height + row) * width + column) * unsqueeze(a * b, -1)
        for (row, a), (column, b) in itertools.product(neighbours(y, height), neighbours(x, width))
    ]
    return sum(corners[1:], corners[0])


@converts("roi_align", namespace="torchvision", cast="wide")
def roi_align(
    op: Op, x: Value, boxes: Value, scale: float, rows: int, columns: int, ratio: int, aligned: bool
) -> Value:
    """A loop that takes one sample from every cell of every box."""
    net, (_, channels, height, width) = op.net, x.shape
    pixels = x.permute([0, 2, 3, 1]).reshape([-1, channels])
    image, *corners = (take(boxes, 1, net.value(i)).reshape([-1, 1, 1]) for i in range(5))
    left, top, right, bottom = (corner * scale - 0.5 * aligned for corner in corners)
    spans = [span if aligned else maximum(span, 1.0) for span in (bottom - top, right - left)]
    tall, wide = spans[0] / rows, spans[1] / columns
    down, across = (
        net.value(ratio) if ratio > 0 else maximum(cell.unary("CEIL"), 0.0).to(torch.int64)
        for cell in (tall, wide)
    )

    def position(start: Value, cell: Value, cells: Value, share: Value, size: Size) -> list[Value]:
        at = start + (cells + share) * cell
        last = net.value(size - 1, torch.float32)
        return [minimum(maximum(at, 0.0), last), (at >= -1) & (at <= last + 1)]

    def add_sample(step: Value, total: Value) -> list[Value]:
        i, j = step // maximum(across, 1), step % maximum(across, 1)
        a, b = ((k + 0.5) / maximum(count, 1) for k, count in ((i, down), (j, across)))
        y, y_fits = position(top, tall, along(arange(net, rows), 1, 3), a, height)
        x, x_fits = position(left, wide, along(arange(net, columns), 2, 3), b, width)
        sample = _bilinear(pixels, image.to(torch.int64), y, x, height, width)
        return [total + where(unsqueeze(y_fits & x_fits & (step < down * across), -1), sample, 0.0)]

    start = full(net, [boxes.size(0), rows, columns, channels], 0, torch.float32)
    steps = ratio * ratio if ratio > 0 else reduce("MAX", down * across, None)
    (total,) = for_each_step(steps, [start], add_sample)
    return (total / unsqueeze(maximum(down * across, 1), -1)).permute([0, 3, 1, 2])


@converts("deform_conv2d", namespace="torchvision", cast="wide")
def deform_conv(
    op: Op, x: Value, weight: Value, offset: Value, mask: Value, bias: Value, *settings: int
) -> Value:
    *geometry, groups, offset_groups, has_mask = settings
    net, (batch, channels, height, width) = op.net, x.shape
    maps, _, *kernel = weight.static_shape()
    sizes = offset.shape[2:]
    grid = [batch, offset_groups, *kernel, *sizes]
    shifts = offset.reshape([*grid[:4], 2, *sizes])
    points: list[Value] = []
    for axis in (0, 1):
        stride, padding, dilation = geometry[axis::2]
        starts = along(arange(net, sizes[axis]) * stride - padding, 4 + axis, 6)
        taps = along(arange(net, kernel[axis]) * dilation, 2 + axis, 6)
        points.append(take(shifts, 4, net.value(axis)) + (starts + taps))
    share = channels // offset_groups
    pixels = x.reshape([-1, share, height * width]).permute([0, 2, 1]).reshape([-1, share])
    image = arange(net, batch * offset_groups).reshape([batch, offset_groups, 1, 1, 1, 1])
    samples = _bilinear(pixels, image, points[0], points[1], height, width)
    if has_mask:
        samples = samples * mask.reshape([*grid, 1])
    patches = samples.permute([0, 1, 6, 2, 3, 4, 5]).reshape(
        [batch, groups, -1, sizes[0] * sizes[1]]
    )
    result = matmul(weight.reshape([groups, maps // groups, -1]), patches)
    return result.reshape([batch, maps, *sizes]) + along(bias, 1, 4)


@converts("nms", namespace="fx_trt")
def nms(
    op: Op, boxes: Value, scores: Value, classes: Value | None, overlap: float, most: int
) -> Value:
    """A loop that keeps the best box of each image and drops those that it overlaps."""
    net = op.net
    # Append a box that is never kept, so that the loop can index an image without boxes.
    boxes, scores = pad(boxes, {1: (0, 1)}), pad(scores, {1: (0, 1)}, fill=-math.inf)
    classes = None if classes is None else pad(classes, {1: (0, 1)})
    left, top, right, bottom = (take(boxes, 2, net.value(side)) for side in range(4))
    areas = (right - left) * (bottom - top)
    count = scores.size(1)
    places = unsqueeze(arange(net, count), 0)

    loop = Loop([net.value(0), scores, full(net, [scores.size(0), most], -1, torch.int64)])
    step, remaining, indices = loop.state
    highest = reduce("MAX", remaining, 1, keep=True)
    loop.run_while((step < most) & (reduce("MAX", highest, None) > -math.inf))
    # Not TopK, which promises no order among equal scores.
    best = reduce("MIN", where(remaining.eq(highest), places, count - 1), 1, keep=True)

    def shared(start: Value, end: Value) -> Value:
        inner_start = maximum(start, take_along(start, 1, best))
        return maximum(minimum(end, take_along(end, 1, best)) - inner_start, 0.0)

    common = shared(left, right) * shared(top, bottom)
    drops = common / (take_along(areas, 1, best) + areas - common) > overlap
    if classes is not None:
        drops = drops & classes.eq(take_along(classes, 1, best))
    remaining = where(drops | places.eq(best), -math.inf, remaining)
    indices = where(arange(net, most).eq(step) & (highest > -math.inf), best, indices)
    return loop.close([step + 1, remaining, indices])[2]
