"""Statistics on the device, without a branch that would make it wait."""

from typing import Any

import torch


def summarise(values: list[Any]) -> tuple[Any, Any]:
    wide = any(value.dtype == torch.float64 for value in values)
    moments, counts = [], []
    for value in values:
        flat = value.to(torch.float64 if wide else torch.float32).reshape(-1)
        finite = flat.isfinite()
        nans, good = flat.isnan().sum(), finite.sum()
        moments += _moments(flat, finite, good) if flat.numel() else [flat.sum()] * 4
        counts += [(flat == 0).sum(), nans, flat.numel() - good - nans]
        counts += [good.new_full((), number) for number in (value.ndim, *value.shape)]
    return torch.stack(moments), torch.stack(counts)


def _moments(flat: Any, finite: Any, count: Any) -> list[Any]:
    low, high = flat.where(finite, torch.inf).amin(), flat.where(finite, -torch.inf).amax()
    # Scaled so that squares neither overflow nor vanish, by a number whose inverse is normal.
    tiny = torch.finfo(flat.dtype).max ** -0.9
    unit = torch.maximum(-low, high).clamp(tiny, 1 / tiny)
    scaled = (flat / unit).where(finite, 0.0)
    mean = scaled.sum() / count
    squares = (scaled - mean).square().where(finite, 0.0)
    return [mean * unit, (squares.sum() / count).sqrt() * unit, low, high]
