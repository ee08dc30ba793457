"""Rounding weights to 8 bits with a scale per output channel, or to 4 or 8 bits in blocks.

Without VNNI, x86 multiplies u8 by s8 with `vpmaddubsw`, which adds the products of two
neighbouring input channels in 16 bits and saturates. Since 255 × 128 fits, the result is exact
whenever each such pair of weights sums to at most 128 in magnitude. Scaling for that costs
about 3 dB of weight precision, where the usual remedy of 7-bit weights costs 6.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnx_quant_prep.model import Array
from onnx_quant_prep.rewrite.feedback import RUN, ErrorFeedback
from onnx_quant_prep.rewrite.scheme import BLOCK_BITS, Scheme
from onnx_quant_prep.select.nodes import QuantizableNode

TINY = np.float32(1e-30)
# Input channels that share a scale in MatMulNBits, by its bits.
BLOCK_SIZES = {4: RUN, 8: 2 * RUN}
# Error feedback takes a step for each input channel, so it wants many outputs at once.
_FEEDBACK_WEIGHTS = 2**22


@dataclass
class Rounded:
    """`values * scale` is the smoothed weight. `bias` includes the rounding's `correction`."""

    values: Array
    scale: Array
    bias: Array | None
    correction: Array | None = None


def channel_scales(node: QuantizableNode, block: Array, *, pair_safe: bool) -> Array:
    """The step for each output channel of an [outputs, inputs, taps] block."""
    reach = np.abs(block).max(axis=(1, 2))
    if pair_safe and node.kind == "conv" and block.shape[1] % 2:
        # With an odd channel count, a Conv's pairs straddle kernel positions.
        reach = reach * 2
    elif pair_safe and block.shape[1] > 1:
        pairs = block[:, 0:-1:2] + block[:, 1::2]
        reach = np.maximum(reach, np.abs(pairs, out=pairs).max(axis=(1, 2)))
    scales: Array = np.maximum(reach / np.float32(127), TINY)
    return scales


def round_weight(
    node: QuantizableNode, scheme: Scheme, *, pair_safe: bool, smallest_scale: Array | None = None
) -> Rounded:
    """A matrix comes out in column order, which is how the integer product reads it."""
    is_matrix = node.kind in ("matmul", "attention") and scheme.mode != "weight-only"
    values = np.empty(node.weight.shape, np.int8, order="F" if is_matrix else "C")
    scale = np.empty(node.out_channels, np.float32)
    bias = _Bias(node, scheme)
    feedback = None if scheme.loadings is None else ErrorFeedback(scheme)
    for outputs, block in _smoothed_blocks(node, scheme):
        step = channel_scales(node, block, pair_safe=pair_safe)
        if smallest_scale is not None:
            step = np.maximum(step, smallest_scale[outputs])
        block /= step[:, None, None]
        if feedback is None:
            whole = np.rint(block)
        else:
            # Each position of a Conv's kernel is rounded like an output of its own.
            columns = np.ascontiguousarray(block.transpose(1, 0, 2)).reshape(block.shape[1], -1)
            limit = 64 if pair_safe and node.kind == "conv" and len(columns) % 2 else 127
            whole = feedback.round(columns, -limit, limit, pair_safe=pair_safe)
            whole = whole.reshape(len(whole), len(block), -1).transpose(1, 0, 2)
        values[outputs] = whole.reshape(-1, *values.shape[1:])
        scale[outputs] = step
        bias.correct(outputs, block, whole, step)
    return Rounded(values, scale, bias.vector, bias.correction)


def round_in_blocks(node: QuantizableNode, scheme: Scheme) -> Rounded:
    """For MatMulNBits: values are [outputs, blocks, block size], and scales [outputs, blocks]."""
    bits = BLOCK_BITS[scheme.mode]
    size = BLOCK_SIZES[bits]
    half = 2 ** (bits - 1)
    count = -(-node.in_channels // size)
    inputs = node.in_channels
    values = np.empty((node.out_channels, count, size), np.int8)
    scale = np.empty(values.shape[:2], np.float32)
    bias = _Bias(node, scheme)
    feedback = None if scheme.loadings is None else ErrorFeedback(scheme)
    for outputs, block in _smoothed_blocks(node, scheme):
        # Channels run along the first axis here, which makes the reductions below fast.
        padded = np.zeros((count, size, len(block)), np.float32)
        columns = padded.reshape(count * size, -1)[:inputs]
        columns[:] = block[:, :, 0].T
        # The largest weight takes the one level that has no opposite, so a step may be negative.
        low = padded.min(axis=1)
        high = padded.max(axis=1)
        step = np.where(-low > high, -low, -high) / np.float32(half)
        step[np.abs(step) < TINY] = TINY
        padded /= step[:, None]
        if feedback is None:
            np.rint(padded, out=padded).clip(-half, half - 1, out=padded)
        else:
            steps = np.repeat(step, size // RUN, axis=0)
            columns[:] = feedback.round(columns, -half, half - 1, pair_safe=False, steps=steps)
        values[outputs] = padded.transpose(2, 0, 1)
        scale[outputs] = step.T
        padded *= step[:, None]
        bias.correct(outputs, block, columns.T[:, :, None], np.float32(1))
    return Rounded(values, scale, bias.vector, bias.correction)


def _smoothed_blocks(node: QuantizableNode, scheme: Scheme) -> Iterator[tuple[slice, Array]]:
    for outputs in node.blocks() if scheme.loadings is None else node.blocks(_FEEDBACK_WEIGHTS):
        block = node.block(outputs)
        if scheme.divisor is not None:
            block *= node.per_input(scheme.divisor, outputs)
        block[:, scheme.float_channels] = 0
        yield outputs, block


class _Bias:
    """A node's bias, plus the mean of what the rounding of its weight takes from the output."""

    def __init__(self, node: QuantizableNode, scheme: Scheme) -> None:
        self._node = node
        self._mean = scheme.mean
        if scheme.mean is not None and scheme.divisor is not None:
            self._mean = scheme.mean / scheme.divisor
        self.correction = None if self._mean is None else np.zeros(node.out_channels, np.float32)

    @property
    def vector(self) -> Array | None:
        if self._node.bias is None:
            return self.correction
        own = self._node.bias.astype(np.float32)
        return own if self.correction is None else own + self.correction

    def correct(
        self, outputs: slice, exact: Array, rounded: Array, step: Array | np.float32
    ) -> None:
        if self._mean is not None and self.correction is not None:
            lost = np.subtract(exact, rounded, order="C")
            lost *= self._node.per_input(self._mean, outputs)
            self.correction[outputs] = step * lost.sum(axis=(1, 2))


def unsigned_grid(scheme: Scheme) -> tuple[Array, Array]:
    """Scale and zero point of the uint8 grid over a static scheme's input range."""
    assert scheme.input_range is not None
    low, high = scheme.input_range
    scale = max((high - low) / 255, float(TINY))
    return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)
