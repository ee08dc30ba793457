"""Reduces an array to the numbers of a `Statistics`, with NumPy."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Mean, std, min and max of the finite values; then the counts of zeros, NaN and inf.
Numbers = tuple[float, float, float, float, int, int, int]

UNDEFINED = (math.nan, math.nan, math.nan, math.nan)
_CHUNK = 2**16  # Stays in the cache for all five reductions, and keeps float32 sums accurate.


def reduce(array: NDArray[Any]) -> Numbers:
    flat = array.reshape(-1)
    # Widening to float32 loses nothing for the narrower floats.
    quick = flat.size and flat.dtype.kind not in "iu" and flat.dtype.itemsize <= 4
    return (_in_one_pass(flat) if quick else None) or _carefully(flat)


def unit_for(low: float, high: float) -> float:
    """What to divide by so that float64 squares neither overflow nor vanish."""
    peak = max(-low, high)
    return 1.0 if peak == 0 or 1e-100 < peak < 1e100 else peak


def _in_one_pass(flat: NDArray[Any]) -> Numbers | None:
    """About ten times as fast, but None for values that float32 sums would get wrong."""
    total = squares = 0.0
    low, high, zeros = math.inf, -math.inf, 0
    for start in range(0, flat.size, _CHUNK):
        chunk = flat[start : start + _CHUNK].astype(np.float32, copy=False)
        least, most = float(chunk.min()), float(chunk.max())
        if not -1e15 < least <= most < 1e15:
            return None
        low, high = min(low, least), max(high, most)
        total += float(np.einsum("i->", chunk))
        squares += float(np.dot(chunk, chunk))
        zeros += int(np.count_nonzero(chunk == 0))
    if low == high:
        return low, 0.0, low, high, zeros, 0, 0
    mean = total / flat.size
    variance = squares / flat.size - mean * mean
    if max(-low, high) < 1e-12 or variance < 0.1 * mean * mean:  # Underflow, or cancellation.
        return None
    return mean, math.sqrt(variance), low, high, zeros, 0, 0


def _carefully(flat: NDArray[Any]) -> Numbers:
    flat = flat.astype(np.float64)
    finite = np.isfinite(flat)
    zeros, nans = int(np.count_nonzero(flat == 0)), int(np.count_nonzero(np.isnan(flat)))
    infs = flat.size - int(np.count_nonzero(finite)) - nans
    if nans or infs:
        flat = flat[finite]
    if not flat.size:
        return (*UNDEFINED, zeros, nans, infs)
    low, high = float(flat.min()), float(flat.max())
    unit = unit_for(low, high)
    flat /= unit
    return float(flat.mean()) * unit, float(flat.std()) * unit, low, high, zeros, nans, infs
