"""Interpolation and grid sampling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..builder import exact
from ..builder.arithmetic import matmul, maximum, minimum, reduce, where
from ..builder.movement import arange, move_axis, take, unsqueeze
from ..builder.value import Size, Value
from ..compat.library import trt
from ..errors import UnsupportedError
from .table import Op, converts

Scales = Sequence[float | None]


def _target(
    op: Op, x: Value, sizes: list[Size] | None, scales: tuple[Any, ...]
) -> tuple[list[Size], Scales]:
    """The output sizes and scale factors, from either overload's arguments."""
    factors = scales[0] if len(scales) == 1 and isinstance(scales[0], list) else scales
    if sizes is not None:
        return sizes, factors if len(factors) == len(sizes) else [None] * len(sizes)
    rows = zip(x.shape[2:], op.examples[0].shape[2:], factors, strict=True)
    return [_scaled(op, *row) for row in rows], factors


def _scaled(op: Op, size: Size, example: Any, factor: float) -> Size:
    if isinstance(size, int):
        return int(size * factor)
    return exact.floor(exact.Formula("mul", op.term(size, example), factor))


def _resize(x: Value, sizes: list[Size], mode: str, coordinates: str, **settings: Any) -> Value:
    layer = x.net.add(
        "resize",
        x,
        resize_mode=getattr(trt.InterpolationMode, mode),
        coordinate_transformation=getattr(trt.ResizeCoordinateTransformation, coordinates),
        **settings,
    )
    shape = [*x.shape[:2], *sizes]
    if all(isinstance(size, int) for size in shape):
        layer.shape = shape
    else:
        layer.set_input(1, x.net.vector(shape).trt)
    return x.net.output(layer)


def _is_ratio(before: Size, after: Size, factor: float | None) -> bool:
    """Whether the factor is the ratio of the sizes, which is all that TensorRT knows."""
    if factor is None or float(factor).is_integer():
        return True
    return isinstance(before, int) and before * factor == after


@converts(
    *(
        f"{name}{n}d {name}{n}d.vec"
        for name in ("upsample_nearest", "_upsample_nearest_exact")
        for n in (1, 2, 3)
    )
)
def nearest(op: Op, x: Value, sizes: list[Size] | None, *scales: Any) -> Value:
    sizes, factors = _target(op, x, sizes, scales)
    rows = list(zip(x.shape[2:], sizes, factors, strict=True))
    if x.is_float and all(_is_multiple(*row) for row in rows):
        return _resize(
            x, sizes, "NEAREST", "ASYMMETRIC", nearest_rounding=trt.ResizeRoundMode.FLOOR
        )
    # Elsewhere the choice of a neighbour hangs on how PyTorch rounds, so the indices are explicit.
    for axis, (before, after, factor) in enumerate(rows, start=2):
        if isinstance(before, int) and isinstance(after, int):
            ramp = torch.arange(before, dtype=torch.float32)
            index = op.net.value(_probe(op, ramp[None], axis - 2, after, factor)[0].long())
        else:
            step = op.net.value(before, torch.float32) / after if factor is None else 1 / factor
            centres = arange(op.net, after).to(torch.float32) + (0.5 if "exact" in op.name else 0)
            index = minimum((centres * step).to(torch.int64), before - 1)
        x = take(x, axis, index)
    return x


def _is_multiple(before: Size, after: Size, factor: float | None) -> bool:
    if factor is not None:
        return float(factor).is_integer()
    return isinstance(before, int) and isinstance(after, int) and after in (before, 2 * before)


@converts(
    *(
        f"{name} {name}.vec"
        for name in (
            "upsample_linear1d",
            "upsample_bilinear2d",
            "upsample_trilinear3d",
            "upsample_bicubic2d",
            "_upsample_bilinear2d_aa",
            "_upsample_bicubic2d_aa",
        )
    )
)
def smooth(op: Op, x: Value, sizes: list[Size] | None, corners: bool, *scales: Any) -> Value:
    sizes, factors = _target(op, x, sizes, scales)
    rows = list(zip(x.shape[2:], sizes, factors, strict=True))
    if op.out.dtype == torch.uint8:
        for axis, row in reversed(list(enumerate(rows, start=2))):
            x = _resized_bytes(op, x, axis, *row, corners)
        return x
    if not op.name.endswith("_aa") and (corners or all(_is_ratio(*row) for row in rows)):
        mode = "CUBIC" if "cubic" in op.name else "LINEAR"
        if corners:
            upper = trt.ResizeSelector.UPPER
            return _resize(x, sizes, mode, "ALIGN_CORNERS", selector_for_single_pixel=upper)
        return _resize(x, sizes, mode, "HALF_PIXEL")
    # The filter is separable. At fixed sizes, PyTorch itself can give its matrix for an axis.
    for axis, (before, after, factor) in enumerate(rows, start=2):
        if isinstance(before, int) and isinstance(after, int):
            matrix = op.net.value(_probe(op, torch.eye(before), axis - 2, after, factor, corners))
        else:
            op.limit_pairs(op.examples[0].size(axis), op.out.size(axis))
            matrix = _filter(op, before, after, factor, corners)
        x = move_axis(matmul(move_axis(x.wide(), axis, -1), matrix), -1, axis)
    return x


def _resized_bytes(
    op: Op, x: Value, axis: int, before: Size, after: Size, factor: float | None, corners: bool
) -> Value:
    """PyTorch resizes uint8 as Pillow does: axis by axis, with weights of 16 bits, and rounding."""
    if not (isinstance(before, int) and isinstance(after, int)):
        raise UnsupportedError(
            "uint8 is resized with weights that depend on the sizes, so it converts only for a "
            "fixed height and width. Resize `image.float()` instead."
        )
    if before == after:
        return x
    signals = torch.eye(before, dtype=torch.float64)
    matrix = _probe(op, signals, axis - 2, after, factor, corners).T
    bits = next((n for n in range(22) if 0.5 + matrix.max() * 2 ** (n + 1) >= 2**15), 22)
    levels = (matrix * 2**bits + 0.5 * matrix.sign()).to(torch.int32)
    taps = levels.abs().topk(int(levels.count_nonzero(1).max()), 1).indices
    weights = levels.gather(1, taps).reshape(*taps.shape, *[1] * (x.rank - axis - 1))
    total = reduce("SUM", take(x, axis, op.net.value(taps)) * op.net.value(weights), axis + 1)
    return minimum(maximum(total + 2 ** (bits - 1), 0) // 2**bits, 255)


def _filter(op: Op, before: Size, after: Size, factor: float | None, corners: bool) -> Value:
    """The weight of each input element (rows) in each output element (columns)."""
    net = op.net
    is_cubic = "cubic" in op.name
    old, new = (net.value(size, torch.float32) for size in (before, after))
    if corners:
        step = where(new > 1, (old - 1) / maximum(new - 1, 1), 0.0)
    else:
        step = old / new if factor is None else net.value(1 / factor)
    inputs = unsqueeze(arange(net, before).to(torch.float32), 1)
    centres = (arange(net, after).to(torch.float32) + 0.5) * step - 0.5
    if op.name.endswith("_aa"):
        weights = _kernel((inputs - centres) / maximum(step, 1), -0.5 if is_cubic else None)
        weights = weights / reduce("SUM", weights, 0, keep=True)
    else:  # Taps beyond an edge read the element at the edge.
        taps = centres.unary("FLOOR") + net.value(torch.arange(-1.0, 3.0).reshape(4, 1, 1))
        read = minimum(maximum(taps, 0), old - 1).eq(inputs)
        weights = where(read, _kernel(taps - centres, -0.75 if is_cubic else None), 0.0)
        weights = reduce("SUM", weights, 0)
    if is_cubic and not op.name.endswith("_aa"):
        return weights
    # Whatever the factor, PyTorch copies an axis whose size stays the same.
    return where(old.eq(new), inputs.eq(arange(net, after)).to(torch.float32), weights)


def _kernel(distance: Value, a: float | None) -> Value:
    """The triangle, or Keys' cubic with the coefficient `a`."""
    d = abs(distance)
    if a is None:
        return maximum(1 - d, 0)
    near, far = (d * (a + 2) - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return where(d < 1, near, where(d < 2, far, 0.0))


def _probe(
    op: Op, signals: torch.Tensor, axis: int, size: int, factor: float | None, *corners: bool
) -> torch.Tensor:
    """What the operator makes of each row of `signals`, laid along one spatial axis."""
    axes = range(op.out.dim() - 2)
    shape = [signals.shape[1] if a == axis else 1 for a in axes]
    sizes = [size if a == axis else 2 for a in axes]
    factors = [factor if a == axis else None for a in axes]
    spread = signals.reshape(-1, 1, *shape).expand(-1, 1, *(-1 if a == axis else 2 for a in axes))
    result = op.target.overloadpacket.default(spread.contiguous(), sizes, *corners, *factors)
    picked: torch.Tensor = result[
        (slice(None), 0, *(slice(None) if a == axis else 0 for a in axes))
    ]
    return picked


@converts("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(op: Op, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    return op.net.emit(
        "grid_sample",
        x,
        grid,
        interpolation_mode=getattr(trt.InterpolationMode, ("LINEAR", "NEAREST", "CUBIC")[mode]),
        sample_mode=getattr(trt.SampleMode, ("FILL", "CLAMP", "REFLECT")[padding]),
        align_corners=corners,
    )
