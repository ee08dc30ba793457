"""The summary of an array, and how summaries combine."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from outfeed_layers._errors import OutfeedError
from outfeed_layers._reduce import BINS, UNDEFINED, Moments, reduce, unit_for

_EDGES = np.linspace(0.0, 1.0, BINS + 1)


@dataclass(frozen=True)
class Statistics:
    """A summary of one array or of several.

    A unit is one position along the last axis: a neuron of a dense layer, or a channel of a
    convolution with the channels last.

    Attributes:
        shape: The array's shape. None stands for an axis whose length differs between arrays.
        size: The number of values.
        mean: The mean of the finite values. It is NaN if there are none, like the next three.
        std: Their standard deviation, of the population.
        min: The least of them.
        max: The greatest of them.
        zeros: How many values are exactly zero.
        nans: How many are NaN.
        infs: How many are infinite.
        histogram: The share of the finite values in each of 32 equal bins from `min` to `max`.
            For an array of more than 1,024 values it is estimated from a sample of that many.
            It is empty if there is no finite value.
        unit_nonzeros: For each unit, how many of its values are not zero. It is empty for fewer
            than two axes, for more than 16,384 units, and for arrays that differ in their units.
        epoch: In `OutfeedCallback.history`, the epoch that the entry is from, counted from 0.
            None outside `fit`.

    Examples:
        >>> from outfeed_layers import Statistics
        >>> summary = Statistics.of([[0.0, 4.0], [0.0, 0.0]])
        >>> summary.zero_share, summary.dead_share, summary.activity.tolist()
        (0.75, 0.5, [0.0, 0.5])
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
    histogram: tuple[float, ...] = field(default=(), repr=False)
    unit_nonzeros: tuple[int, ...] = field(default=(), repr=False)
    epoch: int | None = field(default=None, repr=False)

    @property
    def zero_share(self) -> float:
        """The share of the values that are exactly zero, from 0 to 1."""
        return self.zeros / self.size if self.size else 0.0

    @property
    def activity(self) -> NDArray[np.float64]:
        """For each unit, the share of its values that are not zero."""
        counts = np.array(self.unit_nonzeros, np.float64)
        return counts * counts.size / (self.size or 1)

    @property
    def dead_share(self) -> float:
        """The share of the units that are zero throughout. NaN if units were not counted."""
        counts = self.unit_nonzeros
        return counts.count(0) / len(counts) if counts else math.nan

    @property
    def bin_edges(self) -> NDArray[np.float64]:
        """The 33 edges of the histogram's bins."""
        return self.min * (1 - _EDGES) + self.max * _EDGES

    @classmethod
    def of(cls, values: "ArrayLike | Statistics") -> "Statistics":
        """Summarise an array of real numbers on the host. A summary is returned as it is.

        Examples:
            >>> from outfeed_layers import Statistics
            >>> summary = Statistics.of([0.0, 4.0, float("inf")])
            >>> summary.mean, summary.std, summary.zeros, summary.infs
            (2.0, 2.0, 1, 1)
        """
        if isinstance(values, Statistics):
            return values
        array = np.asarray(values)
        numbers = reduce(array)
        mean, std, low, high = numbers.moments
        return cls(array.shape, array.size, mean, std, low, high, *numbers[1:])

    @classmethod
    def merge(cls, parts: "Iterable[ArrayLike | Statistics]") -> "Statistics":
        """Summarise the values of several arrays or summaries together.

        For the histogram, each part's values are taken to be spread evenly within their bins.

        Examples:
            >>> from outfeed_layers import Statistics
            >>> merged = Statistics.merge([[1.0, 3.0], Statistics.of([5.0])])
            >>> merged.shape, merged.size, merged.mean
            ((None,), 3, 3.0)
        """
        summaries = [cls.of(part) for part in parts]
        if not summaries:
            raise OutfeedError("`Statistics.merge` needs at least one array or summary.")
        finite = [part for part in summaries if _finite_count(part)]
        moments = _pooled_moments(finite)
        return cls(
            _common_shape([part.shape for part in summaries]),
            sum(part.size for part in summaries),
            *moments,
            sum(part.zeros for part in summaries),
            sum(part.nans for part in summaries),
            sum(part.infs for part in summaries),
            _pooled_histogram(finite, *moments[2:]),
            _pooled_units([part.unit_nonzeros for part in summaries if part.size]),
        )


def share_below(summary: Statistics, limits: ArrayLike) -> NDArray[np.float64]:
    """What share of the finite values lies below each limit, going by the histogram."""
    if summary.min == summary.max:
        return np.greater(limits, summary.min).astype(np.float64)
    shares = np.cumsum((0.0, *summary.histogram))
    span = summary.max / 2 - summary.min / 2 or summary.max - summary.min
    with np.errstate(over="ignore"):
        places = (np.divide(limits, 2) - summary.min / 2) / span
    return np.asarray(np.interp(places, _EDGES, shares))


def _finite_count(part: Statistics) -> int:
    return part.size - part.nans - part.infs


def _pooled_moments(parts: list[Statistics]) -> Moments:
    if not parts:
        return UNDEFINED
    low = min(part.min for part in parts)
    high = max(part.max for part in parts)
    unit = unit_for(low, high)
    total = sum(map(_finite_count, parts))
    scaled = [(_finite_count(part) / total, part.mean / unit, part.std / unit) for part in parts]
    mean = sum(share * centre for share, centre, _ in scaled)
    variance = sum(share * (std**2 + (centre - mean) ** 2) for share, centre, std in scaled)
    return mean * unit, math.sqrt(variance) * unit, low, high


def _pooled_histogram(parts: list[Statistics], low: float, high: float) -> tuple[float, ...]:
    if not parts or not all(part.histogram for part in parts):
        return ()
    if low == high:
        return parts[0].histogram
    inner = (low * (1 - _EDGES) + high * _EDGES)[1:-1]
    below = np.average(
        [share_below(part, inner) for part in parts], 0, [_finite_count(part) for part in parts]
    )
    return tuple(np.maximum(np.diff(below, prepend=0.0, append=1.0), 0.0).tolist())


def _pooled_units(counts: list[tuple[int, ...]]) -> tuple[int, ...]:
    if len(set(map(len, counts))) != 1:
        return ()
    return tuple(map(sum, zip(*counts, strict=True)))


def _common_shape(shapes: list[tuple[int | None, ...]]) -> tuple[int | None, ...]:
    if len({len(shape) for shape in shapes}) > 1:
        return (None,)
    return tuple(axis[0] if len(set(axis)) == 1 else None for axis in zip(*shapes, strict=True))
