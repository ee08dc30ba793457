"""Ratios of sums over rows, and how far new data may stray from them."""

import math

import numpy as np

from onnx_quant_prep.model import Array

# The margin, in standard errors of the figure over the rows. It is this wide for three reasons:
# new data has a sampling error of its own, a sample of skewed errors usually understates their
# mean, and a search keeps the model that happened to score best.
_STANDARD_ERRORS = 4.0
_SMALLEST_MARGIN_DB = 0.25
# Rows with many times the usual error are rare, such as texts of one word, so a small sample often
# has none. The rows' errors are therefore taken to vary by at least this share of their mean.
_LEAST_SPREAD = 0.5
# A share of changed predictions is bounded with 95% confidence, by Wilson's score interval.
_Z = 1.645


class Moments:
    """Running sums over rows of a total and its error, and of their products, for each column."""

    def __init__(self, columns: int) -> None:
        self.rows = 0
        self._sums = np.zeros((5, columns))

    def add(self, total: Array, error: Array) -> None:
        self.rows += len(total)
        self._sums += np.sum([total, error, total**2, error**2, total * error], axis=1)

    @property
    def totals(self) -> Array:
        return np.asarray(self._sums[0])

    def ratio(self) -> Array:
        total, error = self._sums[:2]
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            return np.where(error == 0, 0, error / total)

    def margin(self) -> Array:
        """In dB, by the delta method: it is wide when a few rows carry most of the error."""
        variance = np.maximum(self._relative_variance(), _LEAST_SPREAD**2 / max(self.rows, 1))
        widest = 1 + _STANDARD_ERRORS * np.sqrt(variance)
        return np.where(
            self._sums[1] > 0, np.maximum(10 * np.log10(widest), _SMALLEST_MARGIN_DB), 0
        )

    def share_bound(self, column: int, scale: float = 1.0) -> float:
        """The most that a share of errors may be, had `scale` times as many rows shown the same.

        Errors that cluster in a few rows, as a line's tokens do, count as fewer trials.
        """
        share = min(float(self.ratio()[column]), 1.0)
        trials = float(self._sums[0, column])
        variance = float(self._relative_variance()[column]) * share**2
        if not trials:
            return 1.0
        if 0 < share < 1 and variance > 0 and self.rows > 1:
            trials = min(trials, share * (1 - share) / variance)
        spread = _Z**2 / (trials * scale)
        width = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
        return (share + spread / 2 + width) / (1 + spread)

    def _relative_variance(self) -> Array:
        if self.rows < 2:
            return np.ones(self._sums.shape[1])
        total, error = np.maximum(self._sums[:2], 1e-150)
        totals, errors, both = self._sums[2:]
        spread = totals / total**2 + errors / error**2 - 2 * both / total / error
        return np.asarray(np.maximum(spread, 0) * self.rows / (self.rows - 1))


def trials_to_confirm(share: float) -> int:
    """How many predictions must all be unchanged to show that at most this share changes."""
    return math.ceil(_Z**2 * (1 - share) / share)


def share_confirmed(trials: float) -> float:
    """The reverse: the share that so many unchanged predictions show."""
    return _Z**2 / (trials + _Z**2)
