"""The few factors that explain most of the correlation between an input's channels."""

import numpy as np

from onnx_quant_prep.model import Array
from onnx_quant_prep.rewrite.feedback import LOADING_UNIT

_MOST_FACTORS = 128
_FEWEST_FACTORS = 4
_ROWS_PER_FACTOR = 8
# The strongest factor must exceed this multiple of what chance gives for independent channels.
_BEYOND_CHANCE = 1.5


def factor_loadings(standardized: Array) -> Array | None:
    """An int8 [channels, factors] matrix, from rows of zero mean and unit variance."""
    rows, channels = standardized.shape
    count = min(_MOST_FACTORS, channels // 2, rows // _ROWS_PER_FACTOR)
    if count < _FEWEST_FACTORS:
        return None
    # Subspace iteration from the rows themselves, which lean towards the strong factors already.
    basis = standardized[:count].T
    for _ in range(2):
        basis = np.linalg.qr(standardized.T @ (standardized @ basis))[0]
    projected = standardized @ basis
    variances, rotation = np.linalg.eigh(projected.T @ projected / rows)
    if variances[-1] < _BEYOND_CHANCE * (1 + np.sqrt(channels / rows)) ** 2:
        return None
    loadings = basis @ rotation * np.sqrt(np.maximum(variances, 0))
    whole: Array = np.rint(loadings / LOADING_UNIT).clip(-127, 127).astype(np.int8)
    return whole
