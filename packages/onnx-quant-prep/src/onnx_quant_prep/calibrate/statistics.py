"""Per-channel statistics of what flows into each node, gathered a batch at a time."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.calibrate.correlations import factor_loadings
from onnx_quant_prep.calibrate.stages import Ranks, Stage, StagedModel
from onnx_quant_prep.calibrate.taps import Tap, Tapper, input_tap, output_tap, rectifier_tap
from onnx_quant_prep.model import Array
from onnx_quant_prep.runtime.memory import return_freed_memory
from onnx_quant_prep.runtime.session import Session, Values
from onnx_quant_prep.select.nodes import QuantizableNode

# Correlations are estimated from a sample of at most this many rows and this many values.
_SAMPLED_ROWS = 2048
_SAMPLED_VALUES = 2**21
# Smoothing is chosen on this many of those rows, and on the extremes of this many batches.
_KEPT_ROWS = 64
_KEPT_BATCHES = 24
# A bell-shaped channel rarely gets further than this many standard deviations from its mean.
_DEVIATIONS = 4.5
# Static grids cover the peak expected in this many rows, within these multiples of the one seen.
_COVERED_ROWS = 3e5
_LEAST_HEADROOM = 1.5
_MOST_HEADROOM = 6.0
# A channel that is mostly negative, and so is switched off by its rectifier, detects some rare
# feature. On new kinds of input it gets up to this many standard deviations above its mean.
_RARE_DEVIATIONS = 14.0


class Statistics:
    """Of a [rows, channels] stream. `kept` is a uniform sample of its rows.

    `extremes` has each channel's lowest and highest value in each of the first batches. If a
    rectifier makes the stream, `rare_high` is the `rare_peak` of that rectifier's input.
    """

    def __init__(self, channels: int, sampled_values: int = _SAMPLED_VALUES) -> None:
        self.count = 0
        self.finite = True
        self.low = np.zeros(channels, np.float32)
        self.high = np.zeros(channels, np.float32)
        room = min(
            _SAMPLED_ROWS, max(sampled_values // channels, _KEPT_ROWS if sampled_values else 0)
        )
        self.kept = np.empty((room, channels), ir.DataType.BFLOAT16.numpy())
        self.rare_high = np.zeros(channels, np.float32)
        self.extremes: list[Array] = []
        self.loadings: Array | None = None
        self._sum = np.zeros(channels)
        self._squares = np.zeros(channels)
        self._random = np.random.default_rng(0)

    def update(self, rows: Array) -> None:
        if not len(rows):
            return
        low = rows.min(axis=0)
        high = rows.max(axis=0)
        # Larger values would overflow the squares, and no 8-bit grid is of use for them.
        if not (low > -1e15).all() or not (high < 1e15).all():
            self.finite = False
            return
        if len(self.kept) and len(self.extremes) < _KEPT_BATCHES:
            self.extremes.append(np.stack([np.minimum(low, 0), np.maximum(high, 0)]))
        self.low = np.minimum(self.low, low)
        self.high = np.maximum(self.high, high)
        self._sum += rows.sum(axis=0)
        self._squares += np.einsum("rc,rc->c", rows, rows)
        # Reservoir sampling: the n-th row takes a random one of n places, if that place exists.
        numbers = self.count + np.arange(len(rows))
        places = np.where(numbers < len(self.kept), numbers, self._random.integers(numbers + 1))
        drawn = places < len(self.kept)
        self.kept[places[drawn]] = rows[drawn]
        self.count += len(rows)

    def finish(self) -> None:
        """Condense the sample into `loadings`, and free most of it."""
        sample = self._random.permutation(self.kept[: self.count]).astype(np.float32)
        self.kept = sample[:_KEPT_ROWS].copy()
        if self.finite and len(sample):
            sample -= sample.mean(axis=0)
            sample /= np.maximum(sample.std(axis=0), np.maximum(self.peak * 1e-6, 1e-30))
            self.loadings = factor_loadings(sample)

    @property
    def peak(self) -> Array:
        peak: Array = np.maximum(self.high, -self.low)
        return peak

    @property
    def mean(self) -> Array:
        return (self._sum / self.count).astype(np.float32)

    @property
    def variance(self) -> Array:
        variance = self._squares / self.count - (self._sum / self.count) ** 2
        return np.maximum(variance, 0).astype(np.float32)

    @property
    def usual_peak(self) -> Array:
        """What a bell-shaped channel would reach. Few rows understate `peak`, but not this."""
        usual: Array = np.abs(self.mean) + _DEVIATIONS * np.sqrt(self.variance)
        return usual

    @property
    def rare_peak(self) -> Array:
        """What each channel may reach on inputs unlike the samples. It grows with its rarity."""
        deviation = np.sqrt(self.variance)
        rarity = np.clip(-self.mean / np.maximum(deviation, 1e-30), 0, 1)
        deviations = _DEVIATIONS + rarity * (_RARE_DEVIATIONS - _DEVIATIONS)
        peak: Array = np.maximum(self.mean + deviations * deviation, 0)
        return peak

    @property
    def static_high(self) -> Array:
        """What a static grid should cover of each channel."""
        high: Array = np.maximum(self.high * self.headroom, self.rare_high)
        return high

    @property
    def static_peak(self) -> Array:
        """The size of each channel that smoothing should assume for a static grid."""
        peak: Array = np.max([self.peak, self.usual_peak, self.rare_high / _LEAST_HEADROOM], axis=0)
        return peak

    @property
    def headroom(self) -> Array:
        """How far new data may exceed each channel's extremes.

        A channel that already overshoots `usual_peak` has a heavy tail, like a feature detector
        that fires on few images. Its growth is extended as a power law of the row count. Even
        without such a tail, the largest of n values grows as the root of log n.
        """
        seen, covered = (math.log(rows * len(self.low) + 1) for rows in (self.count, _COVERED_ROWS))
        least = max(math.sqrt(covered / seen), _LEAST_HEADROOM)
        overshoot = np.maximum(self.peak / np.maximum(self.usual_peak, 1e-30), 1)
        exponent = max(math.log(_COVERED_ROWS) / math.log(self.count + 1) - 1, 0)
        headroom: Array = np.minimum(least * overshoot**exponent, _MOST_HEADROOM)
        return headroom


@dataclass
class Calibration:
    """By node name. The nodes of a pool share their `inputs`, and only Convs have `outputs`.

    `rows` counts the vectors that each node's weight was applied to.
    """

    inputs: dict[str, Statistics] = field(default_factory=dict)
    outputs: dict[str, Statistics] = field(default_factory=dict)
    rows: Counter[str] = field(default_factory=Counter)

    def drop_samples(self) -> None:
        """Keep only the summary of each channel, which is small."""
        for each in self.inputs.values():
            each.kept = each.kept[:0].copy()
            each.extremes = []

    def problem(self, name: str) -> str | None:
        """Why the node cannot be quantized on this evidence."""
        seen = [found[name] for found in (self.inputs, self.outputs) if name in found]
        if not all(each.finite for each in seen):
            return "its input holds NaN, infinity or values past 1e15"
        return "no sample reaches it" if seen and not self.rows[name] else None


def pools(nodes: Sequence[QuantizableNode]) -> list[list[QuantizableNode]]:
    """Nodes that are smoothed alike, so that they can share a rounded input or a rounded weight."""
    pool_of: dict[object, list[QuantizableNode]] = {}
    for node in (node for node in nodes if node.is_calibrated):
        pool = [node]
        for key in _pool_keys(node):
            if key in pool_of and pool_of[key][0] not in pool:
                pool = pool_of[key] + pool
        pool_of |= {key: pool for member in pool for key in _pool_keys(member)}
    return list({id(pool): pool for pool in pool_of.values()}.values())


def _pool_keys(node: QuantizableNode) -> tuple[object, object]:
    return (node.input, node.kind, str(node.input_permutation)), node.layout


def calibrate(
    staged: StagedModel, nodes: list[QuantizableNode], feeds: Iterable[Values]
) -> Calibration:
    calibration = Calibration()
    for pool in pools(nodes):
        # Convolutional models have many more inputs for their size, so each gets a smaller sample.
        room = _SAMPLED_VALUES // 4 if pool[0].kind == "conv" else _SAMPLED_VALUES
        shared = Statistics(pool[0].in_channels, room)
        calibration.inputs |= {node.name: shared for node in pool}
    for node in (node for node in nodes if node.kind == "conv"):
        calibration.outputs[node.name] = Statistics(node.out_channels, sampled_values=0)

    rectified = [node for node in nodes if node.input_rectifier is not None]
    unrectified = {node.input: Statistics(node.in_channels, sampled_values=0) for node in rectified}
    rectifier_taps = {
        node.input: (rectifier_tap(node), unrectified[node.input]) for node in rectified
    }

    sampled_bytes = sum(each.kept.nbytes for each in calibration.inputs.values())
    tapped: dict[tuple[Stage, Ranks], tuple[Session, list[tuple[str, Tap, Statistics]]]] = {}
    for values in feeds:
        counted = set[tuple[Statistics, str]]()
        for stage in staged.stages(values):
            key = stage, stage.ranks(values)
            if key not in tapped:
                tapped[key] = _tap(stage, values, calibration, rectifier_taps.values())
            session, taps = tapped[key]
            values = values | session.run(values)
            for name, tap, statistics in taps:
                if statistics is calibration.outputs.get(tap.at, calibration.inputs.get(tap.at)):
                    calibration.rows[tap.at] += values[name].size // tap.channels
                if (statistics, name) not in counted:
                    counted.add((statistics, name))
                    statistics.update(tap.rows(values[name], raw=name == tap.value))
            values = stage.keep(values)
        return_freed_memory(sampled_bytes)
    tapped.clear()
    staged.release()
    for statistics in dict.fromkeys(calibration.inputs.values()):
        statistics.finish()
    for node in rectified:
        before = unrectified[node.input]
        after = calibration.inputs[node.name]
        if before.count:
            after.rare_high = np.maximum(
                after.rare_high, before.rare_peak.clip(0, node.input_ceiling)
            )
    return calibration


def _tap(
    stage: Stage,
    values: Values,
    calibration: Calibration,
    rectifier_taps: Iterable[tuple[Tap, Statistics]],
) -> tuple[Session, list[tuple[str, Tap, Statistics]]]:
    model = stage.with_ranks(values)
    tapper = Tapper(model)
    taps = []
    for node in stage.nodes:
        for make_tap, found in (input_tap, calibration.inputs), (output_tap, calibration.outputs):
            if node.name in found:
                tap = make_tap(node)
                taps.append((tapper.expose(tap), tap, found[node.name]))
    names = model.node_names()
    taps += [(tapper.expose(tap), tap, found) for tap, found in rectifier_taps if tap.at in names]
    if len(model.graph.outputs) == len(stage.model.graph.outputs):
        return stage.session(values), taps
    stage.release()
    return Session(model), taps
