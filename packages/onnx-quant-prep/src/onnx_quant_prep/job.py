"""One run from a model file to findings: the order of the steps, and what passes between them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx_quant_prep.discovery import Survey, survey
from onnx_quant_prep.errors import InputError, TargetNotMetError
from onnx_quant_prep.findings import NodeReport
from onnx_quant_prep.folding import fold_weights
from onnx_quant_prep.graph.loading import LoadedModel
from onnx_quant_prep.graph.model import Model, quantized_operator, raise_opset, split_weights
from onnx_quant_prep.preprocessor import QuantizationPreprocessor, select
from onnx_quant_prep.progress import Progress
from onnx_quant_prep.recipe import Recipe, fingerprint
from onnx_quant_prep.replay import check_fit, is_complete, recalibrate, recipe_reports
from onnx_quant_prep.results import Analysis, QuantizationResult
from onnx_quant_prep.rewrite import rewrite
from onnx_quant_prep.samples.batching import Data
from onnx_quant_prep.samples.signature import input_specs
from onnx_quant_prep.samples.split import Samples
from onnx_quant_prep.scheme import Backend, Plan
from onnx_quant_prep.search.bench import Bench
from onnx_quant_prep.search.evidence import doubts, require_enough_labels
from onnx_quant_prep.search.explain import curve, node_reports
from onnx_quant_prep.search.study import Study, study
from onnx_quant_prep.targets import Score, Target

_CURVE_POINTS = 4


@dataclass
class Settings:
    target: Target
    backend: Backend
    batch_size: int | None
    threads: int
    progress: Progress


class Job:
    def __init__(
        self,
        loaded: LoadedModel,
        settings: Settings,
        preprocessor: QuantizationPreprocessor | None,
        inputs: list[Path],
    ) -> None:
        if operator := quantized_operator(loaded.proto):
            raise InputError(
                f"{loaded.label} is already quantized: it has a {operator} node. "
                "Start from the float model."
            )
        self._settings, self._inputs, self._size = settings, inputs, loaded.size
        self._name = loaded.files[0].name if loaded.files else "model"
        selection = None if preprocessor is None else select(preprocessor, loaded)
        model = split_weights(loaded)
        self._weights = fingerprint(model)
        self._model: Model = fold_weights(raise_opset(model, settings.backend.opset))
        self._survey: Survey = survey(self._model, selection)

    def analyze(self, data: Data) -> Analysis:
        with self._bench(data) as bench:
            found = study(bench, self._survey, self._settings.backend)
            found.searcher.trace_curve(_CURVE_POINTS)
            try:
                result = self._conclude(bench, found)
            except TargetNotMetError as error:
                analysis = Analysis(**self._basics(node_reports(found, {}, bench.target.min_sqnr)))
                analysis.curve, analysis.float_seconds = curve(found, None), found.float_seconds
                analysis.notes.append(str(error)[0].upper() + str(error)[1:])
                return analysis
        return Analysis(**{k: v for k, v in vars(result).items() if k not in ("_model", "_recipe")})

    def search(self, data: Data, *, trace_curve: bool) -> QuantizationResult:
        with self._bench(data) as bench:
            if not self._survey.units:
                raise _nothing_to_quantize([each.reason for each in self._survey.skipped])
            found = study(bench, self._survey, self._settings.backend)
            if trace_curve:
                found.searcher.trace_curve(_CURVE_POINTS)
            return self._conclude(bench, found)

    def replay(self, recipe: Recipe, data: Data | None) -> QuantizationResult:
        check_fit(recipe, self._survey)
        sites = [site for site in self._survey.sites if site.name in recipe.plan]
        calibrated = recipe.weights == self._weights and all(
            is_complete(site, recipe.plan[site.name], recipe.backend) for site in sites
        )
        nodes = recipe_reports(recipe, self._survey)
        if data is None:
            if not calibrated:
                raise InputError(
                    "the recipe's calibration does not fit: it was edited, or made for other "
                    "weights. Give samples, and its decisions are calibrated afresh."
                )
            return self._result(recipe.plan, nodes, recipe.backend)
        with self._bench(data) as bench:
            plan = recipe.plan if calibrated else recalibrate(recipe, self._survey, bench)
            result = self._result(plan, nodes, recipe.backend)
            score = bench.on_held_out_rows(result._model)
            if not bench.target.met_by(score, with_margin=False):
                raise bench.target.miss(score, "by this recipe")
            self._measure(result, bench, score)
        if not calibrated:
            result.notes.append("The recipe was calibrated afresh for these weights.")
        return result

    @contextmanager
    def _bench(self, data: Data) -> Iterator[Bench]:
        settings = self._settings
        specs, labels = input_specs(self._model.proto.graph), settings.target.metric is not None
        with closing(Samples()) as samples:
            samples.fill(data, specs, settings.batch_size, labels=labels)
            yield Bench.set_up(
                self._model, samples, settings.target, settings.threads, settings.progress
            )

    def _conclude(self, bench: Bench, found: Study) -> QuantizationResult:
        if not any(trial.is_int8 for trial in found.trials):
            raise _nothing_to_quantize([each.reason for each in found.skipped])
        chosen, score = found.searcher.search()
        require_enough_labels(bench, chosen.plan, score)
        nodes = node_reports(found, chosen.choice, bench.target.min_sqnr)
        result = self._result(chosen.plan, nodes, found.backend)
        if found.norm_saving:
            result.notes.append(
                "Layer norms are kept apart from the additions before them. "
                f"That alone makes the float model {1 / (1 - found.norm_saving):.2f}× as fast."
            )
        result.curve = curve(found, chosen)
        self._measure(result, bench, score)
        return result

    def _basics(self, nodes: list[NodeReport]) -> dict[str, Any]:
        return {
            "model_name": self._name,
            "format": self._settings.backend.format,
            "min_sqnr": self._settings.target.min_sqnr,
            "original_bytes": self._size,
            "threads": self._settings.threads,
            "nodes": nodes,
            "_inputs": self._inputs,
        }

    def _result(self, plan: Plan, nodes: list[NodeReport], backend: Backend) -> QuantizationResult:
        plan = {site.name: plan[site.name] for site in self._survey.sites if site.name in plan}
        model = rewrite(self._model, self._survey.sites, plan, backend)
        if (size := model.file_bytes()) > self._size:
            raise TargetNotMetError(
                f"quantizing would grow the model from {self._size:,} to {size:,} bytes. "
                "Its weights are too small a part of it, so keep the float model."
            )
        reasons = {node.name: node.reason for node in nodes if node.reason}
        recipe = Recipe(backend, self._settings.target.min_sqnr, self._weights, plan, reasons)
        basics = self._basics(nodes)
        return QuantizationResult(**basics, quantized_bytes=size, _model=model, _recipe=recipe)

    def _measure(self, result: QuantizationResult, bench: Bench, score: Score) -> None:
        result.sqnr, result.metric_drop = score.by_output, score.drop
        result.held_out_rows = sum(bench.samples.held_out.rows)
        result.float_seconds, result.quantized_seconds = bench.compare_seconds(result._model)
        if score.worst_part.axis is not None:
            result.notes.append(f"The tightest figure is {score}.")
        result.notes += doubts(bench, result.quantized_nodes, score)
        if dropped := bench.samples.dropped_rows:
            result.notes.append(f"{dropped} rows were left out: they fill no whole batch.")


def _nothing_to_quantize(reasons: list[str]) -> TargetNotMetError:
    counts = "; ".join(f"{count} × {reason}" for reason, count in Counter(reasons).most_common(3))
    cause = counts or "it has no MatMul, Gemm, Conv or embedding table"
    return TargetNotMetError(f"no node of the model can be quantized to INT8 ({cause}).")
