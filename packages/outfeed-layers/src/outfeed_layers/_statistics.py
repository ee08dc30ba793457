"""The summary of an array, and how summaries combine."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from outfeed_layers._errors import OutfeedError


@dataclass(frozen=True)
class Statistics:
    """A summary of one array or of several.

    `mean`, `std`, `min` and `max` describe the finite values, and are NaN if there are none.
    `size` counts all values; `zeros`, `nans` and `infs` count those. In `shape`, None stands
    for an axis whose length differs between the arrays.
    """

    shape: tuple[int | None, ...]
    size: int
    mean: float
    std: float
    min: float
    max: float
    zeros: int
    nans: int
    infs: int

    @property
    def zero_share(self) -> float:
        """The share of the values that are exactly zero, from 0 to 1."""
        return self.zeros / self.size if self.size else 0.0

    @classmethod
    def of(cls, values: "ArrayLike | Statistics") -> "Statistics":
        """Summarise an array on the host. A summary is returned as it is.

        >>> summary = Statistics.of([0.0, 4.0, float("inf")])
        >>> summary.mean, summary.std, summary.zeros, summary.infs
        (2.0, 2.0, 1, 1)
        """
        if isinstance(values, Statistics):
            return values
        array = np.asarray(values)
        flat = array.astype(np.float64).reshape(-1)
        zeros = int(np.count_nonzero(flat == 0))
        nans = infs = 0
        low, high = flat.min(initial=math.inf), flat.max(initial=-math.inf)
        if not (math.isfinite(low) and math.isfinite(high)):
            nans, infs = int(np.isnan(flat).sum()), int(np.isinf(flat).sum())
            flat = flat[np.isfinite(flat)]
            if not flat.size:
                return cls(array.shape, array.size, *_UNDEFINED, zeros, nans, infs)
            low, high = flat.min(), flat.max()

        unit = _unit(low, high)
        if unit != 1:
            flat /= unit
        mean = float(flat.mean())
        flat -= mean
        std = math.sqrt(np.einsum("i,i->", flat, flat) / flat.size)
        moments = mean * unit, std * unit, float(low), float(high)
        return cls(array.shape, array.size, *moments, zeros, nans, infs)

    @classmethod
    def merge(cls, parts: "Iterable[ArrayLike | Statistics]") -> "Statistics":
        """Summarise the values of several arrays or summaries together.

        >>> merged = Statistics.merge([[1.0, 3.0], Statistics.of([5.0])])
        >>> merged.shape, merged.size, merged.mean
        ((None,), 3, 3.0)
        """
        summaries = [cls.of(part) for part in parts]
        if not summaries:
            raise OutfeedError("`Statistics.merge` needs at least one array or summary.")
        return cls(
            _common_shape([part.shape for part in summaries]),
            sum(part.size for part in summaries),
            *_pooled_moments([part for part in summaries if _finite_count(part)]),
            sum(part.zeros for part in summaries),
            sum(part.nans for part in summaries),
            sum(part.infs for part in summaries),
        )


_UNDEFINED = (math.nan, math.nan, math.nan, math.nan)


def _unit(low: float, high: float) -> float:
    """What to divide by so that squares neither overflow nor vanish."""
    peak = float(max(-low, high))
    return 1.0 if peak == 0 or 1e-100 < peak < 1e100 else peak


def _finite_count(part: Statistics) -> int:
    return part.size - part.nans - part.infs


def _pooled_moments(parts: list[Statistics]) -> tuple[float, float, float, float]:
    if not parts:
        return _UNDEFINED
    low, high = min(part.min for part in parts), max(part.max for part in parts)
    unit = _unit(low, high)
    total = sum(map(_finite_count, parts))
    scaled = [(_finite_count(part) / total, part.mean / unit, part.std / unit) for part in parts]
    mean = sum(share * centre for share, centre, _ in scaled)
    variance = sum(share * (std**2 + (centre - mean) ** 2) for share, centre, std in scaled)
    return mean * unit, math.sqrt(variance) * unit, low, high


def _common_shape(shapes: list[tuple[int | None, ...]]) -> tuple[int | None, ...]:
    if len({len(shape) for shape in shapes}) > 1:
        return (None,)
    return tuple(axis[0] if len(set(axis)) == 1 else None for axis in zip(*shapes, strict=True))
