"""Fitting a scheme to a node's statistics, with SmoothQuant's strength α chosen per input.

Rounding to a grid of step Δ adds noise of power Δ²/12. That gives each α's noise at the node's
output from the statistics alone, so trying one costs a pass over the weights and no inference.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnx_quant_prep.calibrate.statistics import Calibration, Statistics
from onnx_quant_prep.model import Array
from onnx_quant_prep.rewrite.rounding import BLOCK_SIZES, TINY, channel_scales
from onnx_quant_prep.rewrite.scheme import Mode, OutputFormat, Scheme, has_float_channels
from onnx_quant_prep.select.nodes import QuantizableNode

ALPHAS = (None, 0.3, 0.5, 0.65, 0.8, 0.9, 1.0)
# Smoothing costs a pass over the input, so it has to remove at least this much noise.
_WORTHWHILE = 0.8
# So do channels in float. For each count, the share of the noise that may remain.
_FLOATS = {0: 1.0, 4: 0.65, 16: 0.55}
_MOST_FLOAT_SHARE = 1 / 16
# The bias makes up for rounding where the input's mean has this much power beside its variance.
_NOTABLE_MEAN = 0.02
# Error feedback leaves about this share of the weight's noise.
_AFTER_FEEDBACK = 0.65
# The weight's noise is estimated on about this many of its values.
_SAMPLED_WEIGHTS = 2**16
# The QDQ form scales each row to its grid, so its grids need little room.
_QDQ_HEADROOM = 1.15
# A row's grid is lopsided where the input is, as after a GELU. Some levels stay on either side.
_ZERO_POINTS = np.array([16, 24, 32, 48, 64, 80, 96, 160, 176, 192, 208, 224, 240])


class Setting(NamedTuple):
    """SmoothQuant's strength, and how many input channels stay in float."""

    alpha: float | None = None
    floats: int = 0


class Smoother:
    """Serves one pool: nodes that read the same input or the same weight."""

    def __init__(
        self,
        nodes: Sequence[QuantizableNode],
        calibration: Calibration,
        output_format: OutputFormat,
    ) -> None:
        self._calibration = calibration
        self._format = output_format
        self._input = calibration.inputs[nodes[0].name]
        self._nodes = list({node.layout: node for node in nodes}.values())
        summaries = [summarize(node) for node in self._nodes]
        self._weight_peak = np.max([peak for peak, _ in summaries], axis=0)
        self._weight_power = np.sum([power for _, power in summaries], axis=0)
        seen = self._input
        if output_format.format == "qdq" and output_format.guarded:
            self._static_ends = seen.low * _QDQ_HEADROOM, seen.high * _QDQ_HEADROOM
        else:
            self._static_ends = seen.low * seen.headroom, seen.static_high
        self._input_peak = seen.static_peak.astype(np.float64)
        self._loudest = np.argsort(-self._input_peak * self._weight_peak, kind="stable")
        self._divisors: dict[tuple[float | None, int | None], Array] = {}
        self._weight_noises: dict[tuple[Setting, bool], float] = {}

    def best(self, mode: Mode, *, with_floats: bool) -> Setting:
        def noise(setting: Setting) -> float:
            total = self._input_noise(mode, setting) + self._weight_noise(mode, setting)
            return total * _WORTHWHILE if setting.alpha is None else total / _FLOATS[setting.floats]

        settings = [Setting(alpha) for alpha in ALPHAS]
        if with_floats:
            counts = [n for n in _FLOATS if 0 < n <= len(self._loudest) * _MOST_FLOAT_SHARE]
            settings += [Setting(alpha, count) for count in counts for alpha in ALPHAS[2:]]
        return min(settings, key=noise)

    def scheme(self, node: QuantizableNode, mode: Mode, setting: Setting) -> Scheme:
        if not has_float_channels(node, mode):
            setting = setting._replace(floats=0)
        if mode == "weight-only" and node.groups > 1:
            setting = Setting()  # Its divisors would take more room than they are worth.
        alpha = setting.alpha
        scheme = Scheme(mode, alpha, None if alpha is None else self._divisor(alpha))
        scheme.float_channels = sorted(self._loudest[: setting.floats].tolist())
        scheme.full_range = self._is_full_range(node)
        mean = self._input.mean
        seen = self._input
        notable = np.square(mean).sum() > seen.variance.sum() * max(_NOTABLE_MEAN, 4 / seen.count)
        if notable and mode != "weight-only":
            scheme.mean = mean
        if seen.loadings is not None and node.groups == 1:
            scheme.spread = np.sqrt(seen.variance)
            scheme.loadings = seen.loadings
        if mode == "per-row":
            scheme.zero_point = self._row_grid(setting)[0]
        if mode == "static":
            low, high = self._range(mode, self._factors(setting)[0])
            # A grid that stops at a Clip's ceiling can do the Clip's work.
            if scheme.divisor is None:
                high = min(high, node.input_ceiling)
            elif high > 0:
                scheme.divisor = np.minimum(scheme.divisor, np.float32(node.input_ceiling / high))
            scheme.input_range = low, high
            if node.kind == "conv" and self._format.format != "qdq":
                scheme.output_reach = _output_reach(node, self._calibration.outputs[node.name])
                scheme.integer_pool = node.pool is not None
        return scheme

    def _is_full_range(self, node: QuantizableNode) -> bool:
        """A depthwise Conv adds no products in pairs.

        ONNX Runtime fuses the QDQ form into the same kernels that saturate, but not across a Relu.
        """
        return node.is_depthwise or (self._format.format == "qdq" and node.rectifier is not None)

    def _divisor(self, alpha: float | None, fold: int | None = None) -> Array:
        """With `fold`, from the even or the odd batches alone."""
        if (alpha, fold) not in self._divisors:
            peak = self._input_peak
            if fold is not None:
                seen = np.abs(self._input.extremes[fold::2]).max(axis=(0, 1))
                peak = np.maximum(seen, self._input.usual_peak).astype(np.float64)
            self._divisors[alpha, fold] = smoothing_factors(alpha, peak, self._weight_peak)
        return self._divisors[alpha, fold]

    def _batch_width_squared(self, setting: Setting) -> float:
        """Of a batch's own grid, with factors that were fitted to other batches.

        At α = 1 all channels that were fitted reach the same peak, which new batches never do.
        """
        extremes = self._input.extremes
        widths = []
        for fold in (0, 1) if len(extremes) > 1 else (None,):
            others = extremes if fold is None else extremes[1 - fold :: 2]
            scaled = np.multiply(others, self._factors(setting, fold)[0], dtype=np.float64)
            widths += list(np.ptp(scaled, axis=(1, 2)))
        return float(np.mean(np.square(widths)))

    def _row_grid(self, setting: Setting) -> tuple[int | None, float]:
        """A zero point off centre, if one pays, and the mean squared width of the rows' grids."""
        rows = np.multiply(self._input.kept, self._factors(setting)[0], dtype=np.float64)
        above = np.outer(1 / (255 - _ZERO_POINTS), rows.max(axis=1))
        below = np.outer(-1 / _ZERO_POINTS, rows.min(axis=1))
        widths_squared = np.square(255 * np.maximum(above, below)).mean(axis=1)
        best = np.argmin(widths_squared)
        symmetric = float(np.square(2 * np.abs(rows).max(axis=1)).mean())
        if widths_squared[best] >= _WORTHWHILE * symmetric:
            return None, symmetric
        return int(_ZERO_POINTS[best]), float(widths_squared[best])

    def _factors(self, setting: Setting, fold: int | None = None) -> tuple[Array, Array]:
        """What each channel's input and its weights are multiplied by before they are rounded."""
        divisor = self._divisor(setting.alpha, fold)
        rounded = np.ones_like(divisor)
        rounded[self._loudest[: setting.floats]] = 0
        return rounded / divisor, rounded * divisor

    def _range(self, mode: Mode, on_input: Array) -> tuple[float, float]:
        low, high = self._static_ends if mode == "static" else (self._input.low, self._input.high)
        return float((low * on_input).min()), float((high * on_input).max())

    def _input_noise(self, mode: Mode, setting: Setting) -> float:
        if mode in ("weight-only", "4-bit"):
            return 0.0
        on_input, on_weight = (each.astype(np.float64) for each in self._factors(setting))
        low, high = self._range(mode, on_input)
        if mode == "per-row":
            width_squared = self._row_grid(setting)[1]
        elif mode == "8-bit":
            width_squared = 4 * np.mean(np.abs(self._input.kept * on_input).max(axis=1) ** 2)
        elif mode == "dynamic":
            width_squared = self._batch_width_squared(setting)
        elif self._format.format == "qdq":
            width_squared = (2 * max(-low, high)) ** 2
        else:
            width_squared = (high - low) ** 2
        return float(width_squared / 255**2 / 12 * (self._weight_power * on_weight**2).sum())

    def _weight_noise(self, mode: Mode, setting: Setting) -> float:
        in_blocks = mode == "4-bit"
        if (setting, in_blocks) not in self._weight_noises:
            on_input, on_weight = self._factors(setting)
            # The mean's share of the error goes into the bias.
            variance = self._input.variance * on_input**2
            noise = 0.0
            for node in self._nodes:
                stride = max(1, node.weight.size // _SAMPLED_WEIGHTS)
                outputs = slice(None, None, stride)
                block = node.block(outputs) * node.per_input(on_weight, outputs)
                if in_blocks:
                    noise += _block_noise(block[:, :, 0], variance) * node.out_channels
                    continue
                pair_safe = not (self._format.assume_vnni or self._is_full_range(node))
                steps = channel_scales(node, block, pair_safe=pair_safe)
                exposure = node.per_input(variance, outputs).sum(axis=(1, 2)) * block.shape[2]
                noise += (steps.astype(np.float64) ** 2 * exposure).mean() * node.out_channels / 12
            if self._input.loadings is not None and self._nodes[0].groups == 1:
                noise *= _AFTER_FEEDBACK
            self._weight_noises[setting, in_blocks] = noise
        return self._weight_noises[setting, in_blocks]


def smoothing_factors(alpha: float | None, peak: Array, weight: Array) -> Array:
    if alpha is None or not (peak * weight).any():
        return np.ones(len(peak), np.float32)
    # A channel that was quiet in calibration may wake up, and must not be blown up then.
    weight = np.maximum(weight, weight.max() * 1e-8)
    effect = peak * weight
    peak = np.maximum(effect, np.median(effect[peak > 0]) / 4) / weight
    divisor = peak**alpha / weight ** (1 - alpha)
    normalized: Array = (divisor / np.median(divisor)).astype(np.float32)
    return normalized


def _block_noise(weights: Array, variance: Array) -> float:
    """The noise of one output, on average, with 4-bit weights that have a step for each block."""
    starts = np.arange(0, len(variance), BLOCK_SIZES[4])
    steps = np.maximum.reduceat(np.abs(weights), starts, axis=1).astype(np.float64) / 8
    return float((steps**2 @ np.add.reduceat(variance, starts)).mean() / 12)


def summarize(node: QuantizableNode) -> tuple[Array, Array]:
    """Per input channel: the largest weight relative to its output channel, and summed squares."""
    shape = (node.groups, node.weight.shape[1])
    peak = np.zeros(shape)
    power = np.zeros(shape)
    for outputs in node.blocks():
        block = np.abs(node.block(outputs))
        largest = block.max(axis=2)
        largest /= np.maximum(largest.max(axis=1, keepdims=True), TINY)
        squares = np.einsum("oit,oit->oi", block, block)
        if node.groups == 1:
            peak[0] = np.maximum(peak[0], largest.max(axis=0))
            power[0] += squares.sum(axis=0)
        else:
            np.maximum.at(peak, node.group_of(outputs), largest)
            np.add.at(power, node.group_of(outputs), squares)
    return peak.ravel(), power.ravel()


def _output_reach(node: QuantizableNode, seen: Statistics) -> Array:
    """A channel that was quiet in calibration may wake up, so it gets half the median or more."""
    if node.rectifier is None:
        reach = np.maximum(seen.peak * seen.headroom, seen.usual_peak)
    else:
        reach = np.maximum(seen.high, seen.peak / 4) * seen.headroom
        reach = np.maximum(reach, seen.usual_peak - 2 * np.maximum(-seen.mean, 0))
    reach = np.maximum(reach, seen.rare_peak)
    reach = np.maximum(reach, np.median(reach) / 2)
    capped: Array = np.minimum(reach, node.ceiling).astype(np.float32)
    return capped
