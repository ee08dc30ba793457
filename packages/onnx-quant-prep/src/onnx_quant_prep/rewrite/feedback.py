"""Rounding in which each weight makes up for the errors of those before it, as in GPTQ.

The noise at a node's output is `eᵀ H e`, for the weights' errors `e` and the input's covariance
`H`. Here `H = D + U Uᵀ`, with a diagonal `D` and few columns in `U`. That keeps most of the gain,
needs few samples, and is small enough to store in a recipe. All that earlier channels mean to
later ones is then the short vector `Uᵀ e`.
"""

from dataclasses import dataclass

import numpy as np

from onnx_quant_prep.model import Array
from onnx_quant_prep.rewrite.scheme import Scheme

# Input channels are rounded in runs of this many. MatMulNBits' blocks are multiples of it.
RUN = 32
LOADING_UNIT = 1 / 127
# Added to each channel's own variance, since the correlations come from a sample: a share of that
# variance, and of the typical one, so that a channel that was quiet does not take all the error.
_OWN_DAMPING = 0.3
_COMMON_DAMPING = 0.02
_PAIR_LIMIT = 128


@dataclass
class _Run:
    channels: slice
    factors: Array  # These channels' rows of U.
    response: Array  # From `Uᵀ e` so far to the best errors for these channels.
    coupling: Array  # From a channel's miss of that best to the later ones in the run.


class ErrorFeedback:
    """Works in float64, so that a recipe gives the same weights with any BLAS."""

    def __init__(self, scheme: Scheme) -> None:
        assert scheme.spread is not None
        assert scheme.loadings is not None
        spread = scheme.spread.astype(np.float64)
        if scheme.divisor is not None:
            spread /= scheme.divisor
        spread[scheme.float_channels] = 0
        spread /= max(spread.max(), 1e-300)
        loadings = scheme.loadings * LOADING_UNIT
        own = np.maximum(1 - np.square(loadings).sum(axis=1), 0) + _OWN_DAMPING
        diagonal = own * spread**2 + _COMMON_DAMPING * np.mean(spread) ** 2 + 1e-12
        factors = loadings * spread[:, None]

        # What an error along each factor costs once the later channels have made up for it.
        cost = np.eye(factors.shape[1])
        self._runs = list[_Run]()
        for start in reversed(range(0, len(spread), RUN)):
            channels = slice(start, start + RUN)
            pull = factors[channels] @ cost
            hessian = np.diag(diagonal[channels]) + pull @ factors[channels].T
            response = -np.linalg.solve(hessian, pull)
            cost += pull.T @ response
            lower = np.linalg.cholesky(hessian[::-1, ::-1]).T[::-1, ::-1]
            coupling = lower / np.diag(lower)[:, None]
            self._runs.insert(0, _Run(channels, factors[channels], response, coupling))

    def round(
        self, weights: Array, low: int, high: int, *, pair_safe: bool, steps: Array | None = None
    ) -> Array:
        """Whole numbers for [inputs, outputs] weights, which are given in steps.

        `steps` has the size of the step for each run and output, where it varies between runs.
        """
        whole = np.empty(weights.shape, np.float32)
        state = np.zeros((self._runs[0].factors.shape[1], weights.shape[1]))
        for number, run in enumerate(self._runs):
            step = 1.0 if steps is None else steps[number]
            exact = weights[run.channels]
            rounded = whole[run.channels]
            best = exact + run.response @ state / step
            misses = np.empty_like(best)
            for row in range(len(best)):
                value = np.rint(best[row] - run.coupling[row, :row] @ misses[:row])
                if pair_safe and row % 2:
                    np.minimum(value, _PAIR_LIMIT - rounded[row - 1], out=value)
                    np.maximum(value, -_PAIR_LIMIT - rounded[row - 1], out=value)
                np.maximum(np.minimum(value, high, out=value), low, out=rounded[row])
                np.subtract(rounded[row], best[row], out=misses[row])
            state += run.factors.T @ ((rounded - exact.astype(np.float64)) * step)
        return whole
