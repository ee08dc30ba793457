"""The error that each trial causes at the model's outputs, with one group quantized at a time.

Running the rest of the model for every trial takes time quadratic in the depth. In a deep model
most trials therefore stop at a checkpoint a few stages on. A fixed number of them run to the end,
and show how much of the distortion at each checkpoint reaches the outputs.
"""

import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from onnx_quant_prep.calibrate.stages import Stage, StagedModel
from onnx_quant_prep.data.batching import Piece
from onnx_quant_prep.errors import ModelRunError
from onnx_quant_prep.measure.evaluator import Evaluator
from onnx_quant_prep.measure.fidelity import powers
from onnx_quant_prep.measure.outputs import as_array
from onnx_quant_prep.model import Array
from onnx_quant_prep.model.branches import Route
from onnx_quant_prep.rewrite import rewrite
from onnx_quant_prep.rewrite.scheme import OutputFormat, without_feedback
from onnx_quant_prep.runtime.session import Session, Values
from onnx_quant_prep.search.trials import Trial, by_group

# In a model of up to this many stages, every trial runs to the end.
_SHALLOW_STAGES = 56
# In a deeper one, about this many trials do.
_FULL_RUNS = 12
# There is one checkpoint in each window of this many stages.
_WINDOW = 8
# A trial runs through at least this many stages before it stops at a checkpoint.
_LEAST_RUN = 4
# A checkpoint's amplification is the median over this many of the latest full runs.
_RECENT_RUNS = 3
_MOST_NOISE = 1e15


def stages_per_trial(stages: int) -> float:
    return stages / 2 if stages <= _SHALLOW_STAGES else _WINDOW + _FULL_RUNS / 2


def rank(
    trials: Sequence[Trial],
    probes: Sequence[Piece],
    evaluator: Evaluator,
    staged: StagedModel,
    output_format: OutputFormat,
    until: float,
) -> tuple[Array, dict[Trial, Array]]:
    """The power of the signal on the probes, and of each trial's noise, for each output slice.

    Trials that are not reached by the time `until` are left out.
    """
    by_route: dict[Route, list[Piece]] = defaultdict(list)
    for probe in probes:
        by_route[staged.route(probe.feed)].append(probe)
    signal = np.zeros(len(evaluator.parts))
    noises = dict.fromkeys(trials, signal)
    for own in by_route.values():
        walk = _Walk(staged.stages(own[0].feed), own, evaluator, output_format)
        found = walk.noises(trials, until)
        signal = signal + walk.signal
        noises = {trial: noise + found[trial] for trial, noise in noises.items() if trial in found}
        staged.release()
    return signal, noises


class _Walk:
    """Goes through the stages once, holding the float values at the current one."""

    def __init__(
        self,
        stages: list[Stage],
        probes: list[Piece],
        evaluator: Evaluator,
        output_format: OutputFormat,
    ) -> None:
        self._stages = stages
        self._probes = probes
        self._evaluator = evaluator
        self._format = output_format
        self._judged = {part.output.name for part in evaluator.parts}
        self._position = 0
        self._states = [probe.feed for probe in probes]
        self._amplifications: dict[int, list[Array]] = defaultdict(list)

        # Not the whole model's outputs: cutting it changes fusions, and with them the last bits.
        checkpoints = _checkpoints(stages)
        states = self._states
        self._at_checkpoint: dict[int, list[Values]] = {}
        for number, stage in enumerate(stages):
            states = [stage.advance(state) for state in states]
            if number in checkpoints:
                self._at_checkpoint[number] = states
        self._expected = [
            {name: as_array(state[name]) for name in self._judged} for state in states
        ]
        self.signal: Array = self._powers(states)[0]

    def noises(self, trials: Sequence[Trial], until: float) -> dict[Trial, Array]:
        stage_of = {node: n for n, stage in enumerate(self._stages) for node in stage.nodes}
        groups = by_group(trials)
        touched = {g: sorted({stage_of[node] for node in g if node in stage_of}) for g in groups}
        found = {t: np.zeros_like(self.signal) for t in trials if not touched[t.group]}
        ordered = sorted((g for g in groups if touched[g]), key=touched.__getitem__)
        stride = max(1, len(ordered) // _FULL_RUNS)
        for count, group in enumerate(
            self._evaluator.progress.over(ordered, "Ranking", len(ordered))
        ):
            if time.monotonic() > until:
                break
            self._advance_to(touched[group][0])
            for trial in groups[group]:
                in_full = count % stride == 0 and trial is groups[group][0]
                found[trial] = self._noise(trial, touched[group], in_full)
        return found

    def _advance_to(self, position: int) -> None:
        for stage in self._stages[self._position : position]:
            self._states = [stage.advance(state) for state in self._states]
            stage.release()
        self._position = position

    def _noise(self, trial: Trial, touched: list[int], in_full: bool) -> Array:
        plan = without_feedback(trial.plan)
        states = self._states
        passed: dict[int, tuple[Array | float, float]] = {}
        for number in range(self._position, len(self._stages)):
            stage = self._stages[number]
            session = None
            if number in touched:
                model = stage.with_ranks(states[0])
                session = Session(rewrite(model, trial.group, plan, self._format, is_stage=True))
            try:
                states = [stage.advance(state, session) for state in states]
            except ModelRunError:  # Rounding changed a shape or an index that a later node rejects.
                return self.signal
            if number in self._at_checkpoint and number >= touched[-1] + _LEAST_RUN:
                direct = self._powers(states)[1] if self._judged & states[0].keys() else 0.0
                distortion = sum(
                    _distortion(expected[name], actual[name])
                    for expected, actual in zip(self._at_checkpoint[number], states, strict=True)
                    for name in stage.carried
                )
                if not in_full and (recent := self._amplifications[number][-_RECENT_RUNS:]):
                    estimate: Array = direct + distortion * np.median(recent, axis=0)
                    return estimate
                passed[number] = direct, distortion
        noise: Array = self._powers(states)[1]
        for number, (direct, distortion) in passed.items():
            if 0 < distortion < _MOST_NOISE:
                self._amplifications[number].append(np.maximum(noise - direct, 0) / distortion)
        return noise

    def _powers(self, states: list[Values]) -> Array:
        """Outputs that the states do not hold yet count as exact."""
        total = np.zeros((2, len(self._evaluator.parts)))
        for probe, exact, state in zip(self._probes, self._expected, states, strict=True):
            found = powers(self._evaluator.parts, exact, exact | state, len(probe), probe.feed)
            total += found.sum(axis=1)
        return total


def _checkpoints(stages: list[Stage]) -> set[int]:
    """In each window, the stage that passes on the fewest values: the end of a block."""
    if len(stages) <= _SHALLOW_STAGES:
        return set()
    starts = range(0, len(stages) - _WINDOW, _WINDOW)
    return {min(range(s, s + _WINDOW), key=lambda n: len(stages[n].carried)) for s in starts}


def _distortion(expected: Array, actual: Array) -> float:
    """Summed over vectors, each relative to its own size, since a norm follows in most models."""
    if expected is actual or not isinstance(expected, np.ndarray) or not expected.size:
        return 0.0
    if expected.shape != actual.shape:
        return _MOST_NOISE
    if expected.dtype.kind != "f":
        return float(np.mean(expected != actual))
    with np.errstate(all="ignore"):
        exact = np.atleast_1d(expected).astype(np.float64)
        error = np.square(np.where(expected == actual, 0, exact - actual)).sum(axis=-1)
        size = np.square(exact).sum(axis=-1)
        relative = np.where(error == 0, 0, error / np.maximum(size, max(np.median(size), 1e-30)))
    return float(np.nan_to_num(relative, nan=_MOST_NOISE, posinf=_MOST_NOISE).sum())
