"""Every way to quantize each group of nodes, fitted to the samples."""

from dataclasses import dataclass

from onnx_quant_prep.calibrate.options import Fitter
from onnx_quant_prep.calibrate.stages import StagedModel
from onnx_quant_prep.calibrate.statistics import Calibration, calibrate
from onnx_quant_prep.measure.evaluator import Evaluator
from onnx_quant_prep.rewrite.scheme import OutputFormat
from onnx_quant_prep.search.trials import Trial, by_group
from onnx_quant_prep.select.candidates import Candidates
from onnx_quant_prep.select.nodes import QuantizableNode, WeightGroup


@dataclass(frozen=True)
class Options:
    """Every weighted node is in the group of one of `trials`, or in `candidates.skipped`.

    The trials are neither timed nor ranked yet.
    """

    candidates: Candidates
    calibration: Calibration
    trials: list[Trial]

    @property
    def multiply_adds(self) -> dict[QuantizableNode, float]:
        """Of each node, over all the rows that it was calibrated on."""
        rows = self.calibration.rows
        found = {}
        for node in self.candidates.nodes:
            if node.recurrence is None:
                found[node] = float(node.weight.size * rows[node.name])
            else:
                steps = max(rows.values(), default=1)
                found[node] = float((node.weight.size + node.recurrence.weight.size) * steps)
        return found


def fit_options(
    evaluator: Evaluator, staged: StagedModel, candidates: Candidates, output_format: OutputFormat
) -> Options:
    feeds = evaluator.samples.calibration_feeds(evaluator.progress)
    calibration = calibrate(staged, candidates.nodes, feeds)
    problems: dict[WeightGroup, str] = {}
    for group in candidates.groups:
        for node in group:
            if problem := calibration.problem(node.name) or output_format.problem(node):
                problems[group] = problem
            elif node.reads_raw_signal:
                problems[group] = "it reads raw pixels or sound, which vary more than samples show"
    candidates = candidates.without(problems)

    fitter = Fitter(candidates.nodes, calibration, output_format)
    trials = [Trial(group, plan) for group in candidates.groups for plan in fitter.options(group)]
    calibration.drop_samples()
    shrinking = [trial for trial in trials if trial.bytes_saved > 0]
    kept = by_group(shrinking)
    useless = [group for group in candidates.groups if group not in kept]
    reasons = dict.fromkeys(useless, "quantizing it would not shrink the file")
    return Options(candidates.without(reasons), calibration, shrinking)
