"""One run from a model file to findings: the order of the steps, and what passes between them."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from onnx_quant_prep.data.batching import Piece
from onnx_quant_prep.data.signature import input_specs
from onnx_quant_prep.data.sources import Data, Preprocessing
from onnx_quant_prep.data.split import Feed, Samples
from onnx_quant_prep.data.state import pair_state, read_samples
from onnx_quant_prep.errors import InputError, TargetNotMetError
from onnx_quant_prep.io.output_folder import Destinations
from onnx_quant_prep.measure.evaluator import Evaluator
from onnx_quant_prep.measure.evidence import (
    doubts,
    require_enough_for_metric,
    require_enough_labels,
    require_enough_predictions,
    require_enough_rows,
)
from onnx_quant_prep.measure.targets import Score, Target
from onnx_quant_prep.model.loading import LoadedModel
from onnx_quant_prep.model.model import Model
from onnx_quant_prep.model.preparing import lift_weights, raise_opset
from onnx_quant_prep.progress import Progress
from onnx_quant_prep.recipe import Recipe, fingerprint
from onnx_quant_prep.report.text import speed_notes
from onnx_quant_prep.results import Analysis, QuantizationResult
from onnx_quant_prep.rewrite import rewrite
from onnx_quant_prep.rewrite.emitter import RoundingCache
from onnx_quant_prep.rewrite.scheme import OutputFormat, Plan
from onnx_quant_prep.runtime.memory import free_dropped_models
from onnx_quant_prep.search import Goal, Outcome, search
from onnx_quant_prep.search.costs import fallback_share, is_estimated, time_models
from onnx_quant_prep.search.migration import migrate, migration_notes, settle_grids
from onnx_quant_prep.search.ordering import Objective
from onnx_quant_prep.search.outcome import FINAL_TIMING_SECONDS, fallback_note, nothing_to_quantize
from onnx_quant_prep.search.records import NodeReport
from onnx_quant_prep.search.replay import (
    check_fit,
    confirm,
    is_complete,
    recalibrate,
    recipe_reports,
)
from onnx_quant_prep.select.candidates import Candidates, find_candidates
from onnx_quant_prep.select.preprocessor import QuantizationPreprocessor, select
from onnx_quant_prep.simplify.folding import fold_weights
from onnx_quant_prep.simplify.simplifier import Simplified, Simplifier, typical_padding
from onnx_quant_prep.simplify.stored import proof_digest, reapply

_MODELS = ("_model", "_encoder", "_recipe")
# A rewrite is proven on about this many of the search's rows. Confirmation then covers it too.
_PROOF_ROWS = 24
# The typical batch is chosen among those with about this many rows.
_SURVEYED_ROWS = 256


@dataclass(kw_only=True)
class Settings:
    target: Target
    output_format: OutputFormat
    optimize: Objective
    deadline: float | None
    batch_size: int | None
    state: Mapping[str, str] | None
    preprocessing: Preprocessing
    threads: int
    progress: Progress
    skip_padding: bool = False
    longest_stream: int | None = None


@dataclass(frozen=True)
class _Subject:
    """The float model after its exact rewrites, with the nodes to quantize in it."""

    simplified: Simplified
    candidates: Candidates


class Job:
    def __init__(
        self,
        loaded: LoadedModel,
        settings: Settings,
        preprocessor: QuantizationPreprocessor | None,
        destinations: Destinations,
    ) -> None:
        if operator := loaded.model.quantized_operator():
            raise InputError(
                f"{loaded.label} is already quantized: it has a {operator} node. "
                "Start from the float model."
            )
        self._settings = settings
        self._destinations = destinations
        self._size = loaded.size
        self._name = destinations.source.name if destinations.source else "model"
        self._selection = None if preprocessor is None else select(preprocessor, loaded.model)
        model = lift_weights(loaded.model)
        self._weights = fingerprint(model)
        self._model: Model = fold_weights(raise_opset(model, settings.output_format.opset))

    def analyze(self, data: Data | Samples) -> Analysis:
        with closing(self._samples(data)) as samples:
            subject, evaluator = self._simplify(samples)
            outcome = self._search(subject, evaluator, trace_curve=True)
            try:
                require_enough_rows(evaluator)
                result = self._conclude(subject, evaluator, outcome)
            except TargetNotMetError as error:
                nodes = [
                    replace(node, scheme=None, reason=node.reason or "no model met the target")
                    for node in outcome.nodes
                ]
                analysis = Analysis(**self.basics(nodes), float_seconds=outcome.float_seconds)
                analysis.curve = [replace(point, chosen=False) for point in outcome.curve]
                analysis.notes.append(str(error)[0].upper() + str(error)[1:])
                return analysis
        return Analysis(**{k: v for k, v in vars(result).items() if k not in _MODELS})

    def search(self, data: Data | Samples, *, trace_curve: bool) -> QuantizationResult:
        with closing(self._samples(data)) as samples:
            subject, evaluator = self._simplify(samples)
            if not subject.candidates.groups:
                raise nothing_to_quantize([each.reason for each in subject.candidates.skipped])
            require_enough_rows(evaluator)
            require_enough_predictions(evaluator)
            outcome = self._search(subject, evaluator, trace_curve=trace_curve)
            return self._conclude(subject, evaluator, outcome)

    def replay(self, recipe: Recipe, data: Data | None) -> QuantizationResult:
        subject = self._subject(reapply(self._model, recipe.rewrites))
        plan = recipe.plan
        output_format = recipe.output_format
        candidates = subject.candidates
        if recipe.earlier_format is not None:
            plan = migrate(plan, recipe.earlier_format, output_format, candidates)
        check_fit(plan, output_format, candidates)
        calibrated = recipe.belongs_to(self._weights) and all(
            is_complete(node, plan[node.name], output_format)
            for node in candidates.nodes
            if node.name in plan
        )
        proven = not recipe.rewrites or recipe.proof == proof_digest(self._model, recipe.rewrites)
        if data is None:
            if not calibrated:
                raise InputError(
                    "the recipe's calibration does not fit: it was edited, or made for other "
                    "weights. Give samples, and its decisions are calibrated afresh."
                )
            if not proven:
                raise InputError(
                    "the recipe's rewrites were edited, or proven on another graph. "
                    "Give samples, and they are proven afresh."
                )
            result = self._replayed(subject, recipe, plan, None)
            if not recipe.checked:
                result.notes.append(
                    "The recipe is of version 1, which has no checksum, so damage to it would not "
                    "show. Give samples once to check it, and save it again."
                )
            return result

        with closing(self._samples(data)) as samples:
            evaluator = self._evaluator(subject.simplified, samples)
            require_enough_rows(evaluator)
            if recipe.rewrites:
                subject.simplified.require_exact(_proof_feeds(samples, evaluator.timed))
            if not calibrated:
                plan = recalibrate(plan, output_format, candidates, evaluator)
                recipe = replace(recipe, earlier_format=None)  # Its grids are today's now.
            result = self._replayed(subject, recipe, plan, evaluator)
            score = confirm(result._model, evaluator)
            require_enough_for_metric(evaluator, score)
            result.float_seconds, result.quantized_seconds = time_models(
                evaluator, [self._model, result._model], FINAL_TIMING_SECONDS
            )
            if redone := fallback_share(evaluator, result._model):
                result.quantized_seconds += redone * result.float_seconds
                result.notes.append(fallback_note(redone))
            self._measure(result, evaluator, score)
        if not calibrated:
            result.notes.append("The recipe was calibrated afresh for these weights.")
        return result

    def _replayed(
        self, subject: _Subject, recipe: Recipe, plan: Plan, evaluator: Evaluator | None
    ) -> QuantizationResult:
        candidates = subject.candidates
        output_format = recipe.output_format
        notes = []
        if recipe.earlier_format is not None:
            model = subject.simplified.model
            build = partial(rewrite, model, candidates.nodes, output_format=output_format)
            plan = settle_grids(plan, output_format, candidates, evaluator, build)
            notes = list(migration_notes(recipe.plan, plan, has_samples=evaluator is not None))
        nodes = recipe_reports(plan, recipe.reasons, candidates)
        result = self._result(subject, plan, nodes, output_format)
        result.notes += notes
        return result

    def _samples(self, data: Data | Samples) -> Samples:
        settings = self._settings
        graph = self._model.proto.graph
        specs = input_specs(graph)
        return read_samples(
            data,
            specs,
            pair_state(settings.state, specs, [value.name for value in graph.output]),
            settings.batch_size,
            labels=settings.target.metric is not None,
            preprocessing=settings.preprocessing,
        )

    def _simplify(self, samples: Samples) -> tuple[_Subject, Evaluator]:
        """State has no padding to skip, and the QDQ form runs where nothing can be timed."""
        settings = self._settings
        simplified = Simplified(self._model, self._model)
        if not samples.state and len(samples.search) and settings.output_format.format != "qdq":
            settings.progress.say("Looking for work that no output needs")
            simplifier = Simplifier(
                _proof_feeds(samples, _typical_batch(samples)),
                settings.threads,
                allow_zeros=settings.skip_padding,
                is_timed=not is_estimated(settings.output_format),
            )
            simplified = simplifier.simplify(self._model)
        return self._subject(simplified), self._evaluator(simplified, samples)

    def _subject(self, simplified: Simplified) -> _Subject:
        return _Subject(simplified, find_candidates(simplified.model, self._selection))

    def _evaluator(self, simplified: Simplified, samples: Samples) -> Evaluator:
        """Models are judged against the user's own, not against its rewritten form."""
        settings = self._settings
        evaluator = Evaluator.set_up(
            simplified.reference,
            samples,
            settings.target,
            settings.threads,
            settings.progress,
            settings.longest_stream,
        )
        timed = _typical_batch(samples) if simplified.masks else evaluator.timed
        return replace(evaluator, model=simplified.model, timed=timed)

    def _search(self, subject: _Subject, evaluator: Evaluator, *, trace_curve: bool) -> Outcome:
        settings = self._settings
        goal = Goal(settings.optimize, settings.deadline, trace_curve)
        return search(
            evaluator, subject.simplified, subject.candidates, settings.output_format, goal
        )

    def _conclude(
        self, subject: _Subject, evaluator: Evaluator, outcome: Outcome
    ) -> QuantizationResult:
        if outcome.miss is not None:
            raise outcome.miss
        assert outcome.score is not None
        require_enough_labels(evaluator, outcome.plan, outcome.score)
        require_enough_for_metric(evaluator, outcome.score)
        result = self._result(
            subject, outcome.plan, outcome.nodes, outcome.output_format, outcome.roundings
        )
        result.curve = outcome.curve
        result.notes += outcome.notes
        result.float_seconds = outcome.float_seconds
        result.quantized_seconds = outcome.quantized_seconds
        self._measure(result, evaluator, outcome.score)
        return result

    def basics(self, nodes: list[NodeReport]) -> dict[str, Any]:
        return {
            "model_name": self._name,
            "format": self._settings.output_format.format,
            "target": self._settings.target,
            "original_bytes": self._size,
            "threads": self._settings.threads,
            "nodes": nodes,
            "_destinations": self._destinations,
        }

    def _result(
        self,
        subject: _Subject,
        plan: Plan,
        nodes: list[NodeReport],
        output_format: OutputFormat,
        roundings: RoundingCache | None = None,
    ) -> QuantizationResult:
        simplified = subject.simplified
        weighted = subject.candidates.nodes
        plan = {node.name: plan[node.name] for node in weighted if node.name in plan}
        free_dropped_models(self._size)
        model = rewrite(simplified.model, weighted, plan, output_format, roundings)
        if (size := model.file_bytes()) > self._size:
            raise TargetNotMetError(
                f"quantizing would grow the model from {self._size:,} to {size:,} bytes. "
                "Its weights are too small a part of it, so keep the float model."
            )
        reasons = {node.name: node.reason for node in nodes if node.reason}
        recipe = Recipe(output_format, self._settings.target, self._weights, plan, reasons)
        if simplified.rewrites:
            recipe.rewrites = simplified.rewrites
            recipe.proof = proof_digest(self._model, simplified.rewrites)
        return QuantizationResult(
            **self.basics(nodes),
            quantized_bytes=size,
            rewrites=list(map(str, simplified.rewrites)),
            rewrite_speedup=simplified.measured_speedup,
            notes=[*simplified.describe(), *_format_notes(plan, output_format)],
            _model=model,
            _recipe=recipe,
        )

    def _measure(self, result: QuantizationResult, evaluator: Evaluator, score: Score) -> None:
        result.sqnr = score.by_output("sqnr")
        result.agreement = score.by_output("agreement")
        result.kl = score.by_output("kl")
        result.cosine = score.by_output("cosine")
        result.metric_drop = score.drop
        result.timed_per = evaluator.samples.step
        result.held_out_rows = evaluator.samples.held_out_count
        result.notes += doubts(evaluator, result.quantized_nodes, score)
        result.notes += speed_notes(result)


def _format_notes(plan: Plan, output_format: OutputFormat) -> Iterator[str]:
    """What an option has given up."""
    if any(output_format.depends_on_batch(scheme) for scheme in plan.values()):
        yield (
            "The rows of a batch share a grid in this model, so one extreme row spoils the others. "
            "A search with the default options keeps them independent."
        )
    if not output_format.guarded:
        yield (
            'The recipe sets "guarded" to false, so this model does not check for NaN or for '
            "values beyond its grids."
        )


def _typical_batch(samples: Samples) -> Piece:
    """Where batches are padded, the time of one depends on its share of padding."""
    half = samples.search
    position = half.typical()
    if any(array.ndim == 2 for array in half.feeds[position].values()):
        full = [n for n in half.spread(_SURVEYED_ROWS) if half.rows[n] == half.rows[position]]
        median = typical_padding(half.feeds[n] for n in full)
        position = position if median is None else full[median]
    return half.piece(position)


def _proof_feeds(samples: Samples, first: Piece) -> list[Feed]:
    half = samples.search
    return [first.feed, *(half.feeds[n] for n in half.spread(_PROOF_ROWS))]
