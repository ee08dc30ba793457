"""Comparing one batch of the float model's outputs with a quantized model's.

Every measure is a pair of sums for each row: how much was compared, and how much of it is wrong.
The figure for many rows is then a ratio of two totals.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from onnx_quant_prep.data.split import COUNTED_TOKENS
from onnx_quant_prep.measure.detections import Detections, Matches
from onnx_quant_prep.measure.outputs import FILLER, Output, as_array
from onnx_quant_prep.model import Array

Sums = tuple[Array, Array]
# Stands in for an error that is infinite or not a number.
_RUINED = 1e100


class Comparison:
    """`feed` tells which tokens are padding. Measures of whole vectors leave those out."""

    def __init__(
        self,
        expected: Mapping[str, Array],
        actual: Mapping[str, Any],
        rows: int,
        feed: Mapping[str, Array] | None = None,
    ) -> None:
        self._expected = expected
        self._actual = actual
        self._rows = rows
        self._mask = _token_mask(feed or {})
        self._matches: dict[Detections, Matches] = {}
        self._vectors: dict[str, _Vectors] = {}
        self._elements: dict[str, Sums] = {}

    def power(
        self, output: Output, axis: int | None = None, positions: Array | None = None
    ) -> Sums:
        """Signal and noise power, of the whole output or of some positions along an axis."""
        if output.name not in self._elements:
            self._elements[output.name] = _elementwise(*self._pair(output))
        signal, noise = self._elements[output.name]
        if axis is not None and positions is not None:
            if signal.ndim <= axis or signal.shape[axis] <= positions[-1]:
                return np.zeros(self._rows), np.zeros(self._rows)
            signal = signal.take(positions, axis)
            noise = noise.take(positions, axis)
        return self._by_row(signal), self._by_row(noise)

    def centered_power(self, output: Output) -> Sums:
        """The same for logits, each less the mean over its classes."""
        return self._over_vectors(output, "centered_power")

    def weighted_power(self, output: Output) -> Sums:
        """The same with each class weighted by its probability. The noise is about twice the KL."""
        return self._over_vectors(output, "weighted_power")

    def agreement(self, output: Output) -> Sums:
        if output.detections is not None:
            found = self._match(output.detections)
            counts = np.array(found.paired + found.unpaired), np.array(found.unpaired)
            return self._by_row(counts[0]), self._by_row(counts[1])
        if output.kind == "labels":
            return self.power(output)
        return self._over_vectors(output, "agreement")

    def kl(self, output: Output) -> Sums:
        return self._over_vectors(output, "kl")

    def cosine(self, output: Output) -> Sums:
        return self._over_vectors(output, "cosine")

    def _match(self, detections: Detections) -> Matches:
        if detections not in self._matches:
            self._matches[detections] = detections.match(self._expected, self._actual)
        return self._matches[detections]

    def _pair(self, output: Output) -> tuple[Array, Array]:
        if output.detections is None:
            return self._expected[output.name], as_array(self._actual[output.name])
        found = self._match(output.detections)
        return found.expected[output.name], found.actual[output.name]

    def _over_vectors(self, output: Output, measure: str) -> Sums:
        expected, actual = self._pair(output)
        if not expected.size and not actual.size:
            return np.zeros(self._rows), np.zeros(self._rows)
        if expected.shape != actual.shape:
            whole = self._by_row(np.array(1.0))
            if expected.size:
                whole = self._by_row(getattr(_Vectors(output, expected, expected), measure)()[0])
            return whole, whole
        if output.name not in self._vectors:
            self._vectors[output.name] = _Vectors(output, expected, actual)
        with np.errstate(all="ignore"):
            total, wrong = getattr(self._vectors[output.name], measure)()
        total = np.nan_to_num(total.astype(np.float64), posinf=0)
        wrong = np.nan_to_num(wrong.astype(np.float64), nan=_RUINED, posinf=_RUINED)
        if self._mask is not None and total.ndim == 2 and self._mask.shape == total.shape:
            total, wrong = (np.where(self._mask != 0, each, 0) for each in (total, wrong))
        return self._by_row(total), self._by_row(wrong)

    def _by_row(self, values: Array) -> Array:
        if values.shape[:1] == (self._rows,) and values.size:
            return np.asarray(values.reshape(self._rows, -1).sum(axis=1), np.float64)
        return np.full(self._rows, values.sum() / self._rows, np.float64)


def _token_mask(feed: Mapping[str, Array]) -> Array | None:
    if COUNTED_TOKENS in feed:
        return feed[COUNTED_TOKENS]
    # An encoder-decoder's mask is about other tokens than its outputs are.
    return None if "decoder_input_ids" in feed else feed.get("attention_mask")


class _Vectors:
    """An output's vectors of classes or features. Each measure gives two figures for each."""

    def __init__(self, output: Output, expected: Array, actual: Array) -> None:
        assert output.axis is not None
        classes = output.classes or slice(None)
        wide = np.promote_types(expected.dtype, np.float32)
        self._expected, self._actual = (
            np.moveaxis(each, output.axis, -1)[..., classes].astype(wide, copy=False)
            for each in (expected, actual)
        )
        self._are_probabilities = output.kind == "probabilities"
        self._ones = np.ones(self._expected.shape[:-1])

    def centered_power(self) -> Sums:
        logits, error, real = self._logits_and_error
        count = logits.shape[-1] if real is None else np.maximum(real.sum(-1, keepdims=True), 1)
        signal, noise = (each - each.sum(-1, keepdims=True) / count for each in (logits, error))
        if real is not None:
            signal = signal * real
            noise = noise * real
        return _dot(signal, signal), _dot(noise, noise)

    def weighted_power(self) -> Sums:
        logits, error, _ = self._logits_and_error
        weights = self._probabilities
        signal, noise = (each - _dot(weights, each)[..., None] for each in (logits, error))
        return _dot(weights * signal, signal), _dot(weights * noise, noise)

    def agreement(self) -> Sums:
        changed = self._expected.argmax(-1) != self._actual.argmax(-1)
        broken = np.isnan(self._actual.max(-1)) & ~np.isnan(self._expected.max(-1))
        return self._ones, changed | broken

    def kl(self) -> Sums:
        """KL(p ‖ q) = log E[exp(d)] - E[d], where d is the logits' error and E is over p."""
        _, error, _ = self._logits_and_error
        error = error - _dot(self._probabilities, error)[..., None]
        growth = _dot(self._probabilities, np.expm1(np.minimum(error, 80)))
        return self._ones, np.maximum(np.log1p(growth), 0)

    def cosine(self) -> Sums:
        expected, actual = (each.astype(np.float64) for each in (self._expected, self._actual))
        lengths = np.sqrt(_dot(expected, expected) * _dot(actual, actual))
        cosine = np.where(lengths == 0, 0, _dot(expected, actual) / lengths)
        return self._ones, np.where((expected == actual).all(-1), 0, np.maximum(1 - cosine, 0))

    @cached_property
    def _logits(self) -> tuple[Array, Array]:
        if not self._are_probabilities:
            return self._expected, self._actual
        tiny = np.finfo(np.float32).tiny
        return np.log(np.maximum(self._expected, tiny)), np.log(np.maximum(self._actual, tiny))

    @cached_property
    def _logits_and_error(self) -> tuple[Array, Array, Array | None]:
        """Both are zero at a mask's fillers. The third says where there are none, if any are."""
        expected, actual = self._logits
        if expected.min() > -FILLER and expected.max() < np.inf:
            return expected, actual - expected, None
        real = ~((expected <= -FILLER) & (actual <= -FILLER)) & ~_same_non_finite(expected, actual)
        return np.where(real, expected, 0), np.where(real, actual - expected, 0), real

    @cached_property
    def _probabilities(self) -> Array:
        logits = self._logits[0]
        # Subnormal numbers would slow every product down.
        powers: Array = np.exp(np.maximum(logits - logits.max(-1, keepdims=True), -50))
        powers /= powers.sum(-1, keepdims=True)
        return powers


def _dot(first: Array, second: Array) -> Array:
    return np.asarray(np.einsum("...c,...c->...", first, second))


def _same_non_finite(expected: Array, actual: Array) -> Array:
    same: Array = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
    return same & ~np.isfinite(expected)


def _elementwise(expected: Array, actual: Array) -> Sums:
    """Labels and indices have no magnitude: their noise is the share that changed."""
    if expected.shape != actual.shape:
        signal = _elementwise(expected, expected)[0] if expected.size else np.zeros(1)
        return signal, signal if signal.any() else np.ones_like(signal)
    if expected.dtype.kind != "f":
        return np.ones(expected.shape), np.asarray(expected != actual, np.float64)
    wide = expected.astype(np.float64)
    same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
    with np.errstate(invalid="ignore", over="ignore"):
        noise = np.nan_to_num(np.square(wide - actual), nan=_RUINED, posinf=_RUINED)
        counts = np.isfinite(wide) & ~(same & (np.abs(wide) >= FILLER))
        return np.where(counts, np.square(wide), 0), np.where(same, 0, noise)
