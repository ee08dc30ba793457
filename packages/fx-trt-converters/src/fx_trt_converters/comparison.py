"""When two results count as the same."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

_RTOL = {torch.float16: 1e-2, torch.bfloat16: 8e-2}
_DEFAULT_RTOL = 1e-4


@dataclass(frozen=True)
class Difference:
    max_abs_error: float
    within_tolerance: bool


def default_rtol(dtypes: set[torch.dtype]) -> float:
    """The least precise type that a model computes in sets the tolerance for all its results."""
    return max((_RTOL.get(dtype, _DEFAULT_RTOL) for dtype in dtypes), default=_DEFAULT_RTOL)


def compare(actual: Any, expected: Any, rtol: float, atol: float) -> Difference:
    """Each element may be off by `atol + rtol * (|expected| + median |expected|)`.

    The second term is for elements near zero, whose rounding errors come from larger values.
    Integers must be equal. NaN and the infinities must be in the same places.
    """
    actual, expected = _plain(actual), _plain(expected)
    if actual.shape != expected.shape:
        return Difference(math.inf, False)
    if expected.numel() == 0:
        return Difference(0.0, True)
    exact = not (expected.is_floating_point() or expected.is_complex())
    wide = torch.complex128 if expected.is_complex() else torch.float64
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    error = (actual.to(wide) - expected.to(wide)).abs().nan_to_num(math.inf, math.inf)
    error = error.masked_fill(same, 0)
    size = expected.to(wide).abs().nan_to_num(0, 0)
    typical = size[size > 0].median() if size.any() else 0
    within = same if exact else error <= atol + rtol * (size + typical)
    return Difference(float(error.max()), bool(within.all()))


def _plain(value: Any) -> torch.Tensor:
    tensor = torch.as_tensor(value).detach().cpu()
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
