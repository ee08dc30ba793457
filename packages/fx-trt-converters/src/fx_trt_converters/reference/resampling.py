"""Resizing and grid sampling."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .plan import Layer, along, computes


@computes(
    "RESIZE",
    "IResizeLayer",
    "resize_mode coordinate_transformation selector_for_single_pixel nearest_rounding "
    "cubic_coeff exclude_outside scales shape",
)
def resize(layer: Layer, x: Tensor, given: Tensor | None = None) -> Tensor:
    if given is not None:
        sizes = given.tolist()
    elif layer["scales"]:
        sizes = (torch.tensor(x.shape) * torch.tensor(layer["scales"])).long().tolist()
    else:
        sizes = layer["shape"]
    for axis, size in enumerate(sizes):
        if size != x.shape[axis]:
            x = _resample(layer, x, axis, _origins(layer, x.shape[axis], size))
    return x


def _origins(layer: Layer, before: int, after: int) -> Tensor:
    """Where each element of the output lies in the input."""
    steps = torch.arange(after, dtype=torch.float64)
    if after == 1 and layer.pick("selector_for_single_pixel", {"UPPER": True, "FORMULA": False}):
        return steps
    origins: Tensor = layer.pick(
        "coordinate_transformation",
        {
            "ALIGN_CORNERS": steps * (before - 1) / max(after - 1, 1),
            "ASYMMETRIC": steps * before / after,
            "HALF_PIXEL": (steps + 0.5) * before / after - 0.5,
        },
    )
    return origins


def _resample(layer: Layer, x: Tensor, axis: int, origins: Tensor) -> Any:
    last = x.shape[axis] - 1
    offsets = layer.pick("resize_mode", {"NEAREST": None, "LINEAR": (0, 1), "CUBIC": (-1, 0, 1, 2)})
    if offsets is None:
        roundings = {
            "FLOOR": origins.floor(),
            "CEIL": origins.ceil(),
            "HALF_UP": (origins + 0.5).floor(),
            "HALF_DOWN": (origins - 0.5).ceil(),
        }
        return x.index_select(axis, layer.pick("nearest_rounding", roundings).clamp(0, last).long())
    taps = origins.floor() + torch.tensor(offsets).unsqueeze(1)
    d = (taps - origins).abs()
    a = layer["cubic_coeff"]
    weights = 1 - d
    if len(offsets) == 4:
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        weights = torch.where(d <= 1, near, far)
    if layer["exclude_outside"]:
        weights = weights * ((taps >= 0) & (taps <= last))
        weights = weights / weights.sum(0)
    return sum(
        x.index_select(axis, tap.clamp(0, last).long()) * along(weight.float(), axis, x.dim())
        for tap, weight in zip(taps, weights, strict=True)
    )


@computes("GRID_SAMPLE", "IGridSampleLayer", "interpolation_mode sample_mode align_corners")
def grid_sample(layer: Layer, x: Tensor, grid: Tensor) -> Tensor:
    modes = {"NEAREST": "nearest", "LINEAR": "bilinear", "CUBIC": "bicubic"}
    edges = {"FILL": "zeros", "CLAMP": "border", "REFLECT": "reflection"}
    mode, edge = layer.pick("interpolation_mode", modes), layer.pick("sample_mode", edges)
    return torch.nn.functional.grid_sample(x, grid, mode, edge, layer["align_corners"])
