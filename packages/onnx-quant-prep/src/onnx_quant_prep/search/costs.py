"""How much time a quantized form saves: measured on this CPU, or estimated from its arithmetic."""

import os
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from onnx_quant_prep.calibrate.stages import Stage, StagedModel
from onnx_quant_prep.errors import InputError
from onnx_quant_prep.measure.evaluator import Evaluator
from onnx_quant_prep.model.model import Model
from onnx_quant_prep.model.walk import name_of
from onnx_quant_prep.rewrite import rewrite
from onnx_quant_prep.rewrite.fallback import misfit_probe
from onnx_quant_prep.rewrite.scheme import Mode, OutputFormat, without_feedback
from onnx_quant_prep.runtime.memory import return_freed_memory
from onnx_quant_prep.runtime.session import Session, Values, time_runs
from onnx_quant_prep.search.trials import Choice, Trial
from onnx_quant_prep.select.nodes import QuantizableNode

VARIABLE = "ONNX_QUANT_PREP_COST_MODEL"
_STAGE_SECONDS = 0.12
_MODEL_SECONDS = 1.0
_PROBED_ROWS = 256
# Models with more input than this are timed one at a time, since each session keeps its buffers.
_LARGE_INPUT_BYTES = 2**22


class CostModel(Protocol):
    def savings(self, trials: Sequence[Trial]) -> list[float]:
        """The share of the float model's time that each trial saves. It may be negative."""

    def times(self, models: Sequence[tuple[Choice, Model]]) -> list[float]:
        """The run times of whole models, in any one unit."""


def time_models(evaluator: Evaluator, models: Sequence[Model], budget: float) -> list[float]:
    """Seconds for a typical batch or decode step, with the models taking turns."""
    sessions = [Session(model, threads=evaluator.threads, arena=True) for model in models]
    return time_runs(sessions, evaluator.timed.feed, budget)


def has_large_batches(evaluator: Evaluator) -> bool:
    return sum(array.nbytes for array in evaluator.timed.feed.values()) > _LARGE_INPUT_BYTES


def fallback_share(evaluator: Evaluator, model: Model) -> float:
    """The share of the held-out rows that the model computes again in float.

    Models are timed on rows that they were calibrated on, so their timing leaves this work out.
    """
    probe = misfit_probe(model)
    if probe is None:
        return 0.0
    session = Session(probe, arena=True)
    half = evaluator.samples.held_out
    positions = half.spread(_PROBED_ROWS)
    shares = [max(map(np.mean, session.run(half.feeds[n]).values())) for n in positions]
    return float(np.average(shares, weights=[max(half.rows[n], 1) for n in positions]))


def is_estimated(output_format: OutputFormat) -> bool:
    """The QDQ form is meant for a device that is not here to time."""
    setting = os.environ.get(VARIABLE, "").strip().lower() or "measured"
    if setting not in ("measured", "estimated"):
        raise InputError(f"{VARIABLE} is 'measured' or 'estimated', not {setting!r}.")
    return setting == "estimated" or output_format.format == "qdq"


class EstimatedCosts:
    """Takes a node's time to follow its multiply-adds, so the same input gives the same choice."""

    # The share of a node's time that each mode saves, typically, on batches.
    SAVINGS: Mapping[Mode, float] = {
        "dynamic": 0.5,
        "static": 0.5,
        "per-row": 0.4,
        "8-bit": 0.2,
        "4-bit": 0.25,
    }
    _FLOAT_CHANNELS = 0.9
    _DYNAMIC_CONV = 0.2
    _INTEGER_SUM = 1.5

    def __init__(self, multiply_adds: Mapping[QuantizableNode, float]) -> None:
        total = max(sum(multiply_adds.values()), 1)
        self._shares = {node: work / total for node, work in multiply_adds.items()}

    def savings(self, trials: Sequence[Trial]) -> list[float]:
        return [sum(self._saving(node, trial) for node in trial.group) for trial in trials]

    def times(self, models: Sequence[tuple[Choice, Model]]) -> list[float]:
        return [1 - sum(self.savings(list(choice.values()))) for choice, _ in models]

    def _saving(self, node: QuantizableNode, trial: Trial) -> float:
        scheme = trial.plan[node.name]
        saving = self._shares[node] * self.SAVINGS.get(scheme.mode, 0.0)
        if node.kind == "conv" and scheme.mode == "dynamic":
            return saving * self._DYNAMIC_CONV
        if scheme.integer_sum:
            return saving * self._INTEGER_SUM
        return saving * self._FLOAT_CHANNELS if scheme.float_channels else saving


class MeasuredCosts:
    """Times a stage before and after the rewrite, once for each kind of work that occurs."""

    def __init__(
        self, evaluator: Evaluator, staged: StagedModel, output_format: OutputFormat, seconds: float
    ) -> None:
        self._evaluator = evaluator
        self._staged = staged
        self._format = output_format
        self._float_seconds = seconds
        self._known: dict[object, float] = {}

    def savings(self, trials: Sequence[Trial]) -> list[float]:
        evaluator = self._evaluator
        integer = [trial for trial in trials if not trial.computes_in_float]
        seconds = self._seconds_by_trial(integer, evaluator.timed.feed)
        # A merged decoder projects the encoder's output only at the first step of each text.
        if evaluator.samples.state:
            steps = evaluator.samples.search
            rest = [trial for trial in integer if trial not in seconds]
            for trial, saved in self._seconds_by_trial(rest, steps.feeds[0]).items():
                seconds[trial] = saved * len(steps.sequences()) / len(steps)
        return [seconds.get(trial, 0.0) / self._float_seconds for trial in trials]

    def _seconds_by_trial(self, trials: list[Trial], values: Values) -> dict[Trial, float]:
        """What each trial saves on this feed. Those whose nodes do not run are left out."""
        timed: dict[QuantizableNode, list[Trial]] = {}
        for trial in trials:
            for node in (each for each in trial.group if each.kind != "table"):
                timed.setdefault(node, []).append(trial)
        seconds: dict[Trial, float] = {}
        stages = self._staged.stages(values) if timed else []
        for stage in self._evaluator.progress.over(stages, "Timing the nodes", len(stages)):
            for node in (each for each in stage.nodes if each in timed):
                kinds = [_kind_of_work(stage, node, trial, values) for trial in timed[node]]
                new = {
                    k: t for k, t in zip(kinds, timed[node], strict=True) if k not in self._known
                }
                if new:
                    saved = self._seconds_saved(stage, node, list(new.values()), values)
                    self._known.update(zip(new, saved, strict=True))
                for trial, kind in zip(timed[node], kinds, strict=True):
                    seconds[trial] = seconds.get(trial, 0.0) + self._known[kind]
            values = stage.advance(values)
        return seconds

    def times(self, models: Sequence[tuple[Choice, Model]]) -> list[float]:
        return time_models(self._evaluator, [model for _, model in models], _MODEL_SECONDS)

    def _seconds_saved(
        self, stage: Stage, node: QuantizableNode, trials: list[Trial], values: Values
    ) -> list[float]:
        original = stage.with_ranks(values)
        plans = [without_feedback(trial.plan) for trial in trials]
        models = [original]
        models += [rewrite(original, [node], plan, self._format, is_stage=True) for plan in plans]
        size = sum(
            getattr(values[name], "nbytes", 0) for name in map(name_of, original.graph.inputs)
        )
        rounds = [[model] for model in models] if size > _LARGE_INPUT_BYTES else [models]
        times = []
        for together in rounds:
            sessions = [Session(m, threads=self._evaluator.threads, arena=True) for m in together]
            times += time_runs(sessions, values, _STAGE_SECONDS / len(rounds))
            del sessions
            return_freed_memory(size * len(rounds))
        return [times[0] - each for each in times[1:]]


def _kind_of_work(stage: Stage, node: QuantizableNode, trial: Trial, values: Values) -> object:
    """Equal for stages that do the same arithmetic. What follows a Conv may be fused into it."""
    scheme = trial.plan[node.name]
    form = scheme.mode, scheme.divisor is None, len(scheme.float_channels)
    if node.input not in values:  # It lies in a body, so it is unknown how often it runs.
        return node.name, form
    context = None
    if node.kind == "conv":
        context = str(node.node.attributes), *(each.op_type for each in stage.model.graph)
    return node.kind, node.weight.shape, np.shape(values[node.input]), context, form
