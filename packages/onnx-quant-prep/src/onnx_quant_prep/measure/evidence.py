"""Where the held-out rows show less than their figures suggest."""

import math
from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.errors import TargetNotMetError, listing
from onnx_quant_prep.measure.comparison import Comparison
from onnx_quant_prep.measure.evaluator import Evaluator
from onnx_quant_prep.measure.fidelity import EXACT_DB
from onnx_quant_prep.measure.statistics import share_confirmed, trials_to_confirm
from onnx_quant_prep.measure.targets import Score
from onnx_quant_prep.model.walk import is_op, name_of, reads, reads_only_shape, with_nested
from onnx_quant_prep.runtime.randomness import fixable_nodes

# With no change in n values, the share that changes is under 3 / n, with 95% confidence.
_UNSEEN_CHANGES = 3
# A margin is estimated from the spread of the rows' errors, which fewer rows do not show.
_FEWEST_ROWS = 16
_SHAPED_BY_VALUES = ("Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Unique")


def require_enough_rows(evaluator: Evaluator) -> None:
    if (rows := evaluator.samples.held_out_count) < _FEWEST_ROWS:
        raise TargetNotMetError(
            f"the target of {evaluator.target} cannot be confirmed. That takes {_FEWEST_ROWS} "
            f"held-out samples, and the held-out half has {rows}. Give at least "
            f"{2 * _FEWEST_ROWS} distinct samples, or better a hundred."
        )


def require_enough_predictions(evaluator: Evaluator) -> None:
    """Refuse, before the search, an agreement that not even an exact model could confirm."""
    half = evaluator.samples.held_out
    for output in evaluator.scorer.judged_by("agreement"):
        allowed = evaluator.target.allowed_error("agreement", output)
        seen = 0.0
        needed = trials_to_confirm(min((allowed or 1) / evaluator.target.share_of_changes, 1))
        for position in np.flatnonzero(half.rows).tolist():
            expected = half.expected[position]
            feed = half.feeds[position]
            comparison = Comparison(expected, expected, half.rows[position], feed)
            if (seen := seen + comparison.agreement(output)[0].sum()) >= needed:
                break
        if seen < needed:
            raise TargetNotMetError(
                f"the target of {evaluator.target} cannot be confirmed. The held-out half of the "
                f"samples has {seen:,.0f} predictions in {output.name!r}, and even if all agree "
                f"it takes {needed:,}. Give more samples, or ask for less.",
                1 - share_confirmed(seen),
            )


def require_enough_labels(evaluator: Evaluator, quantized: Collection[str], score: Score) -> None:
    """Labels that did not change meet the target only if there were enough of them."""
    if (target := evaluator.target.min_sqnr) is None:
        return
    needed = math.ceil(_UNSEEN_CHANGES * 10 ** (min(target, EXACT_DB) / 10))
    for name, count in _unchanged_labels(evaluator, quantized, score).items():
        if count < needed:
            raise TargetNotMetError(
                f"the target of {target:g} dB cannot be confirmed. {_shown(name, count)}; the "
                f"target takes {needed:,}. Give more samples, ask for less, set a metric as the "
                "target, or export the scores that this output is computed from.",
                _assured(count),
            )


def require_enough_for_metric(evaluator: Evaluator, score: Score) -> None:
    """A share such as accuracy moves in steps of one row, so few rows can miss a small drop."""
    rows = evaluator.samples.held_out_count
    max_drop = evaluator.target.max_drop
    unseen_drop = _UNSEEN_CHANGES / rows
    if max_drop is not None and score.drop == score.drop_margin == 0 and max_drop < unseen_drop:
        raise TargetNotMetError(
            f"the target of {evaluator.target} cannot be confirmed. The metric did not move on "
            f"the {rows:,} held-out samples, but so few leave room for a drop of "
            f"{unseen_drop:.2g}. Give {2 * math.ceil(_UNSEEN_CHANGES / max_drop):,} samples or "
            "more, or allow a larger drop.",
            unseen_drop,
        )


def doubts(evaluator: Evaluator, quantized: Collection[str], score: Score) -> Iterator[str]:
    """Notes for the result."""
    yield from evaluator.samples.notes
    yield from _how_outputs_were_compared(evaluator, score)
    for name, count in _unchanged_labels(evaluator, quantized, score).items():
        yield f"{_shown(name, count)}."


def _how_outputs_were_compared(evaluator: Evaluator, score: Score) -> Iterator[str]:
    outputs = evaluator.scorer.outputs
    samples = evaluator.samples
    if (figure := score.worst_figure("sqnr")) and figure.label != figure.output.name:
        yield f"The tightest figure is {figure}."
    for output in (each for each in outputs if each.offset):
        yield (
            f"{output.name!r} was read as logits with an offset of about {output.offset:.3g}. "
            "Softmax ignores an offset, so the SQNR does not count it as signal."
        )
    if detections := [repr(each.name) for each in outputs if each.kind == "detections"]:
        yield (
            f"The detections in {listing(detections)} were paired by overlap and class. The "
            "agreement is the share that found a pair, and the SQNR is that of the pairs."
        )
    if random := [repr(node.name) for node in fixable_nodes(evaluator.model)]:
        yield f"Both models were given the same random draws in {listing(random)}."
    checked = {*samples.search.expected[0], *samples.state}
    if others := [repr(v.name) for v in evaluator.model.graph.outputs if v.name not in checked]:
        yield f"These outputs were not checked, and may be far off: {listing(others)}."


def _assured(count: int) -> float:
    return 10 * math.log10(max(count / _UNSEEN_CHANGES, 1))


def _shown(name: str, count: int) -> str:
    return (
        f"None of the {count:,} held-out values of {name!r} changed, "
        f"but so many show only {_assured(count):.1f} dB"
    )


def _unchanged_labels(
    evaluator: Evaluator, quantized: Collection[str], score: Score
) -> dict[str, int]:
    """Outputs of discrete values that could have changed and did not, with their counts."""
    exposed = _downstream(evaluator.model.graph, quantized)
    exposed -= {each.name for each in evaluator.scorer.outputs if each.kind == "detections"}
    exact = (name for name, db in score.by_output("sqnr").items() if db >= EXACT_DB)
    counts = {name: 0 for name in exact if name in exposed}
    for batch in evaluator.samples.held_out.expected if counts else ():
        for name in list(counts):
            values = batch[name]
            counts[name] += values.size
            if values.dtype.kind == "f" and (values != np.round(values)).any():
                del counts[name]
    return counts


def _downstream(graph: ir.Graph, quantized: Collection[str]) -> set[str]:
    """The values that the named nodes can change. A shape is one only if values decide it."""
    changed = set[ir.Value]()
    reshaped = set[ir.Value]()
    for node in graph:
        inputs = reads(node)
        causes = reshaped if reads_only_shape(node) else changed
        if not causes.isdisjoint(inputs) or any(n.name in quantized for n in with_nested(node)):
            changed.update(node.outputs)
            if not reshaped.isdisjoint(inputs) or is_op(node, *_SHAPED_BY_VALUES):
                reshaped.update(node.outputs)
    return set(map(name_of, changed))
