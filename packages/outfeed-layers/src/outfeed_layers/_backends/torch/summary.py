"""Statistics on the device, without a branch that would make it wait."""

import functools
from typing import Any

import torch

from outfeed_layers._reduce import SAMPLE_PLACES, SAMPLE_SIZE


def summarise(values: list[Any]) -> tuple[Any, Any]:
    wide = any(value.dtype == torch.float64 for value in values)
    reals = []
    integers = []
    for value in values:
        flat = value.to(torch.float64 if wide else torch.float32).reshape(-1)
        finite = flat.isfinite()
        size = flat.numel()
        nans = flat.isnan().sum()
        good = finite.sum()
        reals.append(torch.stack(_moments(flat, finite, good) if size else [flat.sum()] * 4))
        reals.append(flat[_places(size, flat.device)] if size > SAMPLE_SIZE else flat)
        counts = [(flat == 0).sum(), nans, size - good - nans]
        counts += [good.new_full((), number) for number in (value.ndim, *value.shape)]
        integers.append(torch.stack(counts))
        if value.ndim > 1:
            integers.append((value != 0).sum(tuple(range(value.ndim - 1))))
    return torch.cat(reals), torch.cat(integers)


@functools.lru_cache(maxsize=256)  # A copy to the device would wait for it.
def _places(size: int, device: torch.device) -> torch.Tensor:
    return torch.from_numpy((SAMPLE_PLACES * size).astype("int64")).to(device)


def _moments(flat: Any, finite: Any, count: Any) -> list[Any]:
    low = flat.where(finite, torch.inf).amin()
    high = flat.where(finite, -torch.inf).amax()
    # Scaled so that squares neither overflow nor vanish, by a number whose inverse is normal.
    tiny = torch.finfo(flat.dtype).max ** -0.9
    unit = torch.maximum(-low, high).clamp(tiny, 1 / tiny)
    scaled = (flat / unit).where(finite, 0.0)
    mean = scaled.sum() / count
    squares = (scaled - mean).square().where(finite, 0.0)
    return [mean * unit, (squares.sum() / count).sqrt() * unit, low, high]
