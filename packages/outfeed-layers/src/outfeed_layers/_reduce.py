"""Reduces an array to the numbers of a `Statistics`, with NumPy."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BINS = 32
MOST_UNITS = 2**14
SAMPLE_SIZE = 1024
# Where a larger array is sampled, as shares of its length: one random place in each equal part.
# Evenly spaced places could all fall on the same few channels.
SAMPLE_PLACES = (
    np.arange(SAMPLE_SIZE) + np.random.default_rng(0).random(SAMPLE_SIZE)
) / SAMPLE_SIZE

UNDEFINED = (math.nan, math.nan, math.nan, math.nan)
_CHUNK = 2**18  # Stays in the cache for all of the passes, and bounds their temporary arrays.
_ROW = 2**12  # Short enough for accurate float32 sums, and for BLAS to stay on one thread.
_ONES = np.ones(_ROW, np.float32)

Moments = tuple[float, float, float, float]  # Mean, std, min and max of the finite values.


class Numbers(NamedTuple):
    moments: Moments
    zeros: int
    nans: int
    infs: int
    histogram: tuple[float, ...]
    unit_nonzeros: tuple[int, ...]


def reduce(array: NDArray[Any]) -> Numbers:
    flat, unit_stride = _in_memory_order(array)
    nonzero = np.empty(flat.size, bool)
    # Widening to float32 loses nothing for the narrower floats.
    quick = flat.size and flat.dtype.kind not in "iu" and flat.dtype.itemsize <= 4
    nans = infs = 0
    if (moments := _quickly(flat, nonzero) if quick else None) is None:
        moments, nans, infs = _carefully(flat, nonzero)
    zeros = flat.size - int(np.count_nonzero(nonzero))

    units = unit_count(array.shape)
    if units and zeros:
        unit_nonzeros = tuple(_count_by_unit(nonzero, units, unit_stride).tolist())
    else:
        unit_nonzeros = (flat.size // units,) * units if units else ()
    if flat.size > SAMPLE_SIZE:
        flat = flat.take((SAMPLE_PLACES * flat.size).astype(np.intp))
    return Numbers(moments, zeros, nans, infs, histogram_of(flat, *moments[2:]), unit_nonzeros)


def unit_count(shape: tuple[int, ...]) -> int:
    """For how many units an array of this shape has its activity counted."""
    return shape[-1] if len(shape) > 1 and all(shape) and shape[-1] <= MOST_UNITS else 0


def histogram_of(
    sample: NDArray[Any], low: float, high: float, bins: int = BINS
) -> tuple[float, ...]:
    """The shares of the sample's finite values in equal bins from `low` to `high`."""
    sample = sample[np.isfinite(sample)].astype(np.float64)
    if not sample.size:
        return ()
    span = high / 2 - low / 2  # Halves, so that the span of any two float64 values is finite.
    places = ((sample / 2 - low / 2) / (span or 1) * bins).astype(np.intp)
    counts = np.bincount(np.minimum(np.maximum(places, 0), bins - 1), minlength=bins)
    return tuple((counts / sample.size).tolist())


def unit_for(low: float, high: float) -> float:
    """What to divide by so that float64 squares neither overflow nor vanish."""
    peak = max(-low, high)
    return 1.0 if peak == 0 or 1e-100 < peak < 1e100 else peak


def _in_memory_order(array: NDArray[Any]) -> tuple[NDArray[Any], int]:
    """The values in a row, and how far apart neighbours along the last axis lie in that row."""
    if array.flags.c_contiguous:
        return array.reshape(-1), 1
    axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    ordered = array.transpose(axes)
    return ordered.ravel(), math.prod(ordered.shape[axes.index(array.ndim - 1) + 1 :])


def _quickly(flat: NDArray[Any], nonzero: NDArray[np.bool_]) -> Moments | None:
    """Many times as fast as `_carefully`, but None for values that float32 sums would get wrong."""
    total = squares = 0.0
    low = math.inf
    high = -math.inf
    for start in range(0, flat.size, _CHUNK):
        chunk = flat[start : start + _CHUNK].astype(np.float32, copy=False)
        least, most = _range(chunk, np.not_equal(chunk, 0, out=nonzero[start : start + _CHUNK]))
        if not -1e15 < least <= most < 1e15:
            return None
        low = min(low, least)
        high = max(high, most)
        first, second = _sums(chunk)
        total = total + first
        squares = squares + second
    if low == high:
        return low, 0.0, low, high
    if max(-low, high) < 1e-12:  # The squares have underflowed.
        return None
    mean = total / flat.size
    variance = squares / flat.size - mean * mean
    if variance < 0.1 * mean * mean:  # That difference has lost its digits, so centre the values.
        centre = np.float32(mean)
        chunks = (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))
        sums = [_sums(chunk.astype(np.float32, copy=False) - centre) for chunk in chunks]
        offset, squares = (sum(column) / flat.size for column in zip(*sums, strict=True))
        mean = float(centre) + offset
        variance = max(squares - offset * offset, 0.0)
    return mean, math.sqrt(variance), low, high


def _sums(values: NDArray[np.float32]) -> tuple[float, float]:
    """The sum of the values, and of their squares."""
    whole = values.size - values.size % _ROW
    rest = values[whole:]
    total = float(rest.dot(_ONES[: rest.size]))
    squares = float(rest.dot(rest))
    if whole:
        rows = values[:whole].reshape(-1, 1, _ROW)
        total += sum((rows @ _ONES).ravel().tolist())
        squares += sum((rows @ rows.transpose(0, 2, 1)).ravel().tolist())
    return total, squares


def _range(values: NDArray[np.float32], nonzero: NDArray[np.bool_]) -> tuple[float, float]:
    """One end of the range is NaN if any value is.

    As unsigned integers, floats rise from 0 to inf and NaN, then from -0 to -inf and NaN. So the
    greatest is one end of the range, and tells whether any sign is set. After a ReLU none is,
    which saves a pass.
    """
    end = float(np.maximum.reduce(values.view(np.uint32)).view(np.float32))
    if math.copysign(1, end) < 0:
        return end + 0.0, float(np.maximum.reduce(values))
    return float(np.minimum.reduce(values)) if nonzero.all() else 0.0, end


def _carefully(flat: NDArray[Any], nonzero: NDArray[np.bool_]) -> tuple[Moments, int, int]:
    """The moments, and the counts of NaN and inf."""
    flat = flat.astype(np.float64)
    np.not_equal(flat, 0, out=nonzero)
    finite = np.isfinite(flat)
    nans = int(np.count_nonzero(np.isnan(flat)))
    infs = flat.size - int(np.count_nonzero(finite)) - nans
    if nans or infs:
        flat = flat[finite]
    if not flat.size:
        return UNDEFINED, nans, infs
    low = float(flat.min())
    high = float(flat.max())
    unit = unit_for(low, high)
    flat /= unit
    return (float(flat.mean()) * unit, float(flat.std()) * unit, low, high), nans, infs


def _count_by_unit(flags: NDArray[np.bool_], units: int, stride: int) -> NDArray[Any]:
    """Long rows of bytes add up fastest, and 255 of them cannot overflow."""
    period = units * stride
    whole = flags.size - flags.size % (255 * period)
    counts = np.add.reduce(flags[whole:].view(np.uint8).reshape(-1, period), 0, np.uint8)
    if whole:
        more = np.add.reduce(flags[:whole].view(np.uint8).reshape(255, -1), 0, np.uint8)
        counts = np.concatenate([counts, more])
    by_unit: NDArray[Any] = counts.reshape(-1, units, stride).sum((0, 2))
    return by_unit
