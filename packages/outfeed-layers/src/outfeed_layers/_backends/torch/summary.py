"""Statistics on the device."""

from typing import Any

import torch


def summarise(values: list[Any]) -> tuple[Any, Any]:
    dtype = (
        torch.float64 if any(value.dtype == torch.float64 for value in values) else torch.float32
    )
    moments, counts = [], []
    for value in values:
        m, c = _careful(value.to(dtype).reshape(-1))
        moments.append(m)
        counts += [c, torch.tensor([value.ndim, *value.shape], device=value.device)]
    return torch.cat(moments), torch.cat(counts)


def _careful(flat: Any) -> tuple[Any, Any]:
    finite = torch.isfinite(flat)
    nans, good = torch.isnan(flat).sum(), finite.sum()
    low = torch.where(finite, flat, torch.inf).min()
    high = torch.where(finite, flat, -torch.inf).max()
    unit = torch.maximum(-low, high).clamp(min=1e-30)
    scaled = torch.where(finite, flat / unit, 0.0)
    mean = scaled.sum() / good
    std = (torch.where(finite, (scaled - mean).square(), 0.0).sum() / good).sqrt()
    counts = [(flat == 0).sum(), nans, flat.numel() - good - nans]
    return torch.stack([mean * unit, std * unit, low, high]), torch.stack(counts)
