"""Turning a finished search into the table of nodes and the curve."""

import numpy as np

from onnx_quant_prep.measure.fidelity import decibels
from onnx_quant_prep.model.naming import module_path
from onnx_quant_prep.model.walk import name_of
from onnx_quant_prep.search.records import CurvePoint, NodeReport
from onnx_quant_prep.search.searcher import Attempt, Searcher
from onnx_quant_prep.search.trials import Choice, Trial, by_group, plan_of, predicted_noise
from onnx_quant_prep.select.candidates import Candidates, Skipped


def skipped_reports(skipped: list[Skipped]) -> list[NodeReport]:
    return [
        NodeReport(name_of(s.node), s.node.op_type, module_path(s.node), reason=s.reason)
        for s in skipped
    ]


def node_reports(
    searcher: Searcher, candidates: Candidates, chosen: Attempt | None, float_seconds: float
) -> list[NodeReport]:
    """Ranked by noise per gain, worst first. Nodes that were not tried come last."""

    def worth(trial: Trial) -> float:
        return searcher.gain(trial) / max(float(trial.noise.max()), 1e-18)

    choice = {} if chosen is None else chosen.choice
    tried = by_group(searcher.trials)
    shown = [
        choice.get(group) or min(trials, key=lambda trial: trial.noise.max())
        for group, trials in tried.items()
    ]
    reports = []
    min_sqnr = searcher.evaluator.target.min_sqnr
    for trial in sorted(shown, key=worth):
        reason = None if trial.group in choice else _reason(trial, searcher, chosen, min_sqnr)
        sqnr = _sqnr(trial) if trial.measured else None
        seconds = trial.time_saved * float_seconds / len(trial.group)
        size = round(trial.bytes_saved / len(trial.group))
        for node in trial.group:
            scheme = None if reason else str(trial.plan[node.name])
            names = node.name, node.node.op_type, module_path(node.node)
            reports.append(NodeReport(*names, scheme, reason, sqnr, seconds, size))
    slower = {group: "slower in INT8" for group in candidates.groups if group not in tried}
    return reports + skipped_reports(candidates.without(slower).skipped)


def _sqnr(trial: Trial) -> float:
    return float(decibels(1.0, trial.noise.max()))


def _reason(
    quietest: Trial, searcher: Searcher, chosen: Attempt | None, min_sqnr: float | None
) -> str:
    """Each reason claims no more than the measurements show."""
    if not quietest.measured:
        return "the time budget ended before its error was measured"
    alone = f"alone it gives {_sqnr(quietest):.1f} dB on the hardest rows"
    if chosen is None:
        return f"no model met the target: {alone}"
    # The chosen model shows what share of the allowed error a predicted noise stands for.
    share = chosen.error_share * quietest.noise.max() / max(predicted_noise(chosen.choice), 1e-30)
    if share > 1 and (min_sqnr is None or _sqnr(quietest) < min_sqnr):
        return f"too sensitive for the target: {alone}"
    if chosen.error_share + share > 1:
        used = f"the quantized nodes use {chosen.error_share:.0%} of the allowed error"
        return f"the target leaves no room: {used}, and it would add about {max(share, 0.01):.0%}"
    with_it = [each for each in searcher.attempts if quietest.group in each.choice]
    if any(each.confirmed for each in with_it):
        return "a model with it also met the target, but was no better"
    if searcher.out_of_time:
        return "the time budget ended before a model with it was confirmed"
    if not with_it:
        return "it gains too little to be worth its error"
    return f"no model that was tried with it met the target: {alone}"


def curve(
    searcher: Searcher,
    speedups: dict[Attempt, float],
    chosen: Attempt | None,
    saved_by_norms: float,
    rewrite_speedup: float,
) -> list[CurvePoint]:
    """Predictions along the order, scaled to the measurements, and then those that were timed."""
    ratios = [
        10 ** (-each.searched.worst / 10) / max(predicted_noise(each.choice), 1e-15)
        for each in searcher.attempts
    ]
    scale = float(np.median(ratios or [1.0]))
    float_bytes = searcher.gain.float_bytes + searcher.evaluator.model.proto.ByteSize()

    def point(choice: Choice, sqnr: float, speedup: float, *, measured: bool) -> CurvePoint:
        size = round(float_bytes - sum(trial.bytes_saved for trial in choice.values()))
        is_chosen = chosen is not None and choice is chosen.choice
        return CurvePoint(len(plan_of(choice)), sqnr, speedup, measured, is_chosen, size)

    points = []
    choice = Choice()
    for step in searcher.knapsack().steps:
        choice[step.group] = step
        left = 1 - saved_by_norms - sum(trial.time_saved for trial in choice.values())
        sqnr = float(decibels(1.0, scale * predicted_noise(choice)))
        points.append(point(choice, sqnr, rewrite_speedup / max(left, 0.1), measured=False))
    for each in sorted(speedups, key=lambda attempt: -attempt.searched.worst):
        points.append(point(each.choice, each.searched.worst, speedups[each], measured=True))
    return points
