"""A whole search: from the candidates to the best confirmed model, and what to say about it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from onnx_quant_prep.calibrate.stages import StagedModel
from onnx_quant_prep.errors import ModelRunError, TargetNotMetError
from onnx_quant_prep.measure.evaluator import Evaluator
from onnx_quant_prep.measure.targets import Score
from onnx_quant_prep.rewrite.emitter import RoundingCache
from onnx_quant_prep.rewrite.scheme import OutputFormat, Plan
from onnx_quant_prep.search.building import Builder
from onnx_quant_prep.search.costs import (
    CostModel,
    EstimatedCosts,
    MeasuredCosts,
    fallback_share,
    has_large_batches,
    is_estimated,
    time_models,
)
from onnx_quant_prep.search.explain import curve, node_reports
from onnx_quant_prep.search.goal import Goal
from onnx_quant_prep.search.options import fit_options
from onnx_quant_prep.search.ordering import Gain
from onnx_quant_prep.search.records import CurvePoint, NodeReport
from onnx_quant_prep.search.searcher import Attempt, Searcher
from onnx_quant_prep.search.sensitivity import Ranker, Sensitivity
from onnx_quant_prep.search.shortlist import norm_saving, shortlist
from onnx_quant_prep.search.strategies import STRATEGIES
from onnx_quant_prep.search.trials import Trial, plan_of
from onnx_quant_prep.search.worst_rows import worst_rows
from onnx_quant_prep.select.candidates import Candidates
from onnx_quant_prep.simplify.simplifier import Simplified

FINAL_TIMING_SECONDS = 2.5
_ROUGH_TIMING_SECONDS = 0.3
_CURVE_POINTS = 4
_FINALISTS = 2
# Whole models count as equally fast within this share of their time.
_TIMING_NOISE = 0.03
# A result must save this share of the float model's time, or this share of its weights' bytes.
_LEAST_TIME_SAVED = 0.05
_LEAST_BYTES_SAVED = 0.1


@dataclass(frozen=True)
class Winner:
    """A confirmed attempt, timed beside the user's float model.

    `time_share` is its time over that model's, as the cost model sees it. Both times of the
    quantized model count a run of the float model for the `fallback_share` of the rows.
    """

    attempt: Attempt
    float_seconds: float
    quantized_seconds: float
    time_share: float
    is_slower: bool
    fallback_share: float
    note: str = ""


@dataclass(frozen=True)
class Outcome:
    """With a `miss`, the plan is empty and there is no score. `roundings` spares their repeat."""

    output_format: OutputFormat
    float_seconds: float
    roundings: RoundingCache
    nodes: list[NodeReport]
    curve: list[CurvePoint]
    plan: Plan = field(default_factory=dict)
    score: Score | None = None
    quantized_seconds: float | None = None
    miss: TargetNotMetError | None = None
    notes: list[str] = field(default_factory=list)


def search(
    evaluator: Evaluator,
    simplified: Simplified,
    candidates: Candidates,
    output_format: OutputFormat,
    goal: Goal,
) -> Outcome:
    """Calibrate, time, rank, choose and explain. `evaluator` is that of the simplified model."""
    model = simplified.model
    staged = StagedModel(model, candidates.nodes)
    options = fit_options(evaluator, staged, candidates, output_format)
    candidates = options.candidates

    (seconds,) = time_models(evaluator, [model], _ROUGH_TIMING_SECONDS)
    costs: CostModel = EstimatedCosts(options.multiply_adds)
    if not is_estimated(output_format) and goal.seconds_left > 0:
        costs = MeasuredCosts(evaluator, staged, output_format, seconds)
    savings = zip(options.trials, costs.savings(options.trials), strict=True)
    timed = [replace(trial, time_saved=saving) for trial, saving in savings]
    staged.release()

    gain = Gain(goal.optimize, model.weight_bytes)
    builder = Builder(model, candidates.nodes, options.calibration, output_format)
    shortlisted = shortlist(timed, gain, builder, costs)
    may_split_norms = shortlisted and output_format.format != "qdq"
    saved_by_norms = norm_saving(model, costs) if may_split_norms else 0.0
    builder = replace(builder, output_format=replace(output_format, split_norms=saved_by_norms > 0))

    ranker = Ranker(evaluator, staged, output_format, goal)
    probes = []
    if timed:
        work = sum(options.multiply_adds.values())
        rows = ranker.affordable_rows(len(shortlisted), len(candidates.groups), work)
        probes = worst_rows(evaluator, builder.build_roughly(gain.greatest(shortlisted)), rows)
    unranked = Sensitivity([], probes, np.zeros(len(evaluator.parts)))
    searcher = Searcher(evaluator, builder, ranker, gain, unranked)
    contest = _Contest(searcher, simplified, costs)
    winner = contest.winner(shortlisted, timed)

    miss = _miss(searcher, candidates, winner)
    winner = None if miss else winner
    chosen = None if winner is None else winner.attempt
    float_seconds = seconds * simplified.speedup if winner is None else winner.float_seconds
    speedups = contest.trace_curve(chosen, float_seconds) if goal.trace_curve else {}
    if winner is not None:
        speedups[winner.attempt] = winner.float_seconds / winner.quantized_seconds
    outcome = Outcome(
        builder.output_format,
        float_seconds,
        builder.roundings,
        node_reports(searcher, candidates, chosen, float_seconds / simplified.speedup),
        curve(searcher, speedups, chosen, saved_by_norms, simplified.speedup),
        miss=miss,
    )
    if winner is None:
        return outcome
    return replace(
        outcome,
        plan=plan_of(winner.attempt.choice),
        score=winner.attempt.held_out,
        quantized_seconds=winner.quantized_seconds,
        notes=list(_notes(searcher, winner, saved_by_norms)),
    )


@dataclass(frozen=True)
class _Contest:
    """Times the models that the searcher confirms."""

    searcher: Searcher
    simplified: Simplified
    costs: CostModel

    def winner(self, shortlisted: list[Trial], timed: list[Trial]) -> Winner | None:
        """Of the first strategy whose model is not slower than float, or else a slower one."""
        slower = None
        tried = []
        for strategy in STRATEGIES:
            trials = strategy.pick(shortlisted, timed)
            if not trials or trials in tried:
                continue
            tried.append(trials)
            if (attempt := self._best(trials)) is None:
                continue
            found = self._beside_float(attempt)
            if not found.is_slower:
                return replace(found, note=strategy.note if slower else "")
            slower = found
        return slower

    def trace_curve(self, chosen: Attempt | None, float_seconds: float) -> dict[Attempt, float]:
        """Speed-ups for the report. Each model is timed alone, which is rough but saves memory."""
        searcher = self.searcher
        speedups = {}
        searcher.trace_curve(_CURVE_POINTS)
        for attempt in searcher.attempts:
            if attempt is not chosen and searcher.goal.seconds_left > 0:
                with suppress(ModelRunError):
                    model = searcher.builder.build(attempt.choice)
                    (seconds,) = time_models(searcher.evaluator, [model], _ROUGH_TIMING_SECONDS)
                    speedups[attempt] = float_seconds / seconds
        return speedups

    def _best(self, trials: list[Trial]) -> Attempt | None:
        found = self._fastest(self.searcher.search(trials))
        if found is None or self.searcher.goal.optimize != "speed":
            return found
        summed = self.searcher.with_integer_streams(found)
        return found if summed is None else self._fastest([found, summed])

    def _fastest(self, confirmed: list[Attempt]) -> Attempt | None:
        """The one with the most gain, unless another is measurably faster."""
        finalists = confirmed[:_FINALISTS]
        goal = self.searcher.goal
        if len(finalists) < 2 or goal.optimize == "size" or goal.seconds_left <= 0:
            return next(iter(finalists), None)
        build = self.searcher.builder.build
        choices = [each.choice for each in finalists]
        if has_large_batches(self.searcher.evaluator):
            times = [self.costs.times([(choice, build(choice))])[0] for choice in choices]
        else:
            times = self.costs.times([(choice, build(choice)) for choice in choices])
        limit = min(times) * (1 + _TIMING_NOISE)
        return next(each for each, time in zip(finalists, times, strict=True) if time <= limit)

    def _beside_float(self, attempt: Attempt) -> Winner:
        evaluator = self.searcher.evaluator
        model = self.searcher.builder.build(attempt.choice)
        evaluator.progress.say("Timing")
        budget = min(FINAL_TIMING_SECONDS, max(self.searcher.goal.seconds_left, 0))
        before, after = time_models(evaluator, [self.simplified.original, model], budget)
        share = after / before
        if is_estimated(self.searcher.builder.output_format):
            times = self.costs.times([({}, self.simplified.model), (attempt.choice, model)])
            share = times[1] / times[0] / self.simplified.speedup
        redone = fallback_share(evaluator, model)
        share += redone
        runs_as_float = all(each.is_expanded_at_load for each in attempt.choice.values())
        is_slower = not runs_as_float and share * self.simplified.speedup > 1 + _TIMING_NOISE
        return Winner(attempt, before, after + redone * before, share, is_slower, redone)


def fallback_note(share: float) -> str:
    return (
        f"{share:.1%} of the held-out rows do not fit a static grid, and are computed again in "
        "float. The speed allows for that. More samples of such rows make it rarer."
    )


def nothing_to_quantize(reasons: list[str]) -> TargetNotMetError:
    counts = "; ".join(f"{count} × {reason}" for reason, count in Counter(reasons).most_common(3))
    cause = counts or "it has no MatMul, Gemm, Conv or embedding table"
    return TargetNotMetError(f"no node of the model can be quantized to INT8 ({cause}).")


def _miss(
    searcher: Searcher, candidates: Candidates, winner: Winner | None
) -> TargetNotMetError | None:
    if winner is None and searcher.attempts:
        return searcher.miss()
    if winner is None:
        reasons = [each.reason for each in candidates.skipped]
        return nothing_to_quantize(reasons + ["slower in INT8"] * len(candidates.nodes))

    choice = winner.attempt.choice
    bytes_saved = sum(trial.bytes_saved for trial in choice.values())
    share_of_bytes = bytes_saved / max(searcher.gain.float_bytes, 1)
    saves_enough = (
        share_of_bytes >= _LEAST_BYTES_SAVED or winner.time_share <= 1 - _LEAST_TIME_SAVED
    )
    if saves_enough and not winner.is_slower:
        return None
    target = searcher.evaluator.target
    problem = "makes the model slower" if winner.is_slower else "saves next to nothing"
    assert winner.attempt.held_out is not None
    return TargetNotMetError(
        f"at the target of {target}, quantizing {problem}. The best model quantizes "
        f"{len(plan_of(choice))} of {len(candidates.nodes) + len(candidates.skipped)} nodes, is "
        f"{share_of_bytes:.0%} smaller, and takes {winner.time_share:.0%} of the float model's "
        "time. Ask for less, or keep the float model. `onnx-quant-prep analyze` ranks the nodes.",
        target.best_figure(winner.attempt.held_out),
    )


def _notes(searcher: Searcher, winner: Winner, saved_by_norms: float) -> Iterator[str]:
    if winner.note:
        yield winner.note
    if winner.fallback_share:
        yield fallback_note(winner.fallback_share)
    if winner.attempt.long_stream is not None:
        yield f"Fed its own state, the model gives {winner.attempt.long_stream}."
    has_lstm = any(node.kind == "lstm" for node in searcher.builder.nodes)
    if has_lstm and searcher.builder.output_format.batch_independent:
        yield (
            "An integer LSTM rounds all rows of a batch on one grid, so the LSTMs compute in "
            "float. If you run one row at a time, --no-batch-independent allows integers."
        )
    if saved_by_norms:
        yield (
            "Layer norms are kept apart from the additions before them. That alone makes the "
            f"float model {1 / (1 - saved_by_norms):.2f}× as fast."
        )
    if count := winner.attempt.batches_used_for_ranking:
        yield (
            f"{count} of the held-out batches failed at first and helped to "
            "rank the nodes. The target holds with and without them. More samples make it surer."
        )
    if searcher.out_of_time or not all(trial.measured for trial in searcher.trials):
        yield "The time budget cut the search short. This is the best model confirmed by then."
