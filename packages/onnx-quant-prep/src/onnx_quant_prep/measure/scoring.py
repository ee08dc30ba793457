"""Which figures are taken of which output, and adding them up over the samples."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_quant_prep.data.split import Batches, Feed, Samples
from onnx_quant_prep.errors import InputError
from onnx_quant_prep.measure.comparison import Comparison, Sums
from onnx_quant_prep.measure.fidelity import EXACT_DB, OutputSlice, decibels, find_slices
from onnx_quant_prep.measure.metric import MetricBatch, metric_drop
from onnx_quant_prep.measure.outputs import MANY_CLASSES, Output, as_array
from onnx_quant_prep.measure.statistics import Moments
from onnx_quant_prep.measure.targets import Figure, Measure, Score, Target
from onnx_quant_prep.runtime.session import Session

# Steps of one sequence err alike, so the margin treats each stretch of them as a single row.
_FEWEST_STRETCHES = 8


@dataclass(frozen=True, eq=False)
class Gauge:
    """A figure to take. An SQNR is that of `part`, and any other is of the whole output."""

    measure: Measure
    part: OutputSlice

    def sums(self, comparison: Comparison) -> Sums:
        if self.measure == "sqnr":
            return self.part.power(comparison)
        sums: Sums = getattr(comparison, self.measure)(self.part.output)
        return sums


class Scorer:
    """`parts` are the slices that nodes are ranked on. `state` are outputs that do not count."""

    def __init__(
        self, samples: Samples, outputs: list[Output], state: list[Output], target: Target
    ) -> None:
        self._samples = samples
        self._target = target
        self.outputs = outputs
        slices = find_slices(outputs, samples.search.expected)
        self._gauges = [Gauge("sqnr", each) for each in slices]
        for output in outputs:
            self._gauges += [Gauge(each, OutputSlice(output)) for each in self._measures(output)]
        self._judged = [gauge for gauge in self._gauges if self._judges(gauge)]
        self._check_coverage()

        weighted = [output for output in outputs if self._ranks_by_probability(output)]
        self.parts = [OutputSlice(output, "weighted") for output in weighted]
        self.parts += [each for each in slices if each.output not in weighted]
        self.parts += map(OutputSlice, state)
        self.parts += [OutputSlice(each, "unpaired") for each in outputs if each.detections][:1]
        self.parts = [each for each in self.parts if each.output.name not in samples.later_outputs]

    def judged_by(self, measure: Measure) -> list[Output]:
        return [gauge.part.output for gauge in self._judged if gauge.measure == measure]

    def _measures(self, output: Output) -> list[Measure]:
        """Those beside SQNR that the target asks for and the output allows, or that suit it."""
        possible: list[Measure] = ["agreement"] if output.kind in ("labels", "detections") else []
        if output.axis is not None:
            if output.classes is not None:
                has_distribution = output.kind == "probabilities" or not output.bounded
                possible += ["agreement", "kl"] if has_distribution else ["agreement"]
            possible.append("cosine")
        shown: tuple[Measure, ...] = ("agreement",)
        if output.kind == "embeddings":
            shown = ("cosine",)
        elif output.kind == "values":
            shown = ("agreement", "cosine") if output.rank == 2 else ()
        measures = []
        for measure in possible:
            doubt = output.axis_doubt if measure == "cosine" else output.class_doubt
            if doubt and measure in self._target.limits:
                raise _unreadable(output, measure, doubt)
            if not doubt and (measure in shown or measure in self._target.limits):
                measures.append(measure)
        return measures

    def _judges(self, gauge: Gauge) -> bool:
        return self._target.allowed_error(gauge.measure, gauge.part.output) is not None

    def _check_coverage(self) -> None:
        """Each limit must apply to some output, and some limit to each output."""
        needs = {"kl": "logits or probabilities", "cosine": "vectors", "agreement": "classes"}
        for measure in self._target.limits.keys() - {gauge.measure for gauge in self._judged}:
            raise InputError(
                f"the {measure} target needs an output of {needs[measure]}, and "
                f"{self.outputs[0].name!r} is none. Use --min-sqnr or a metric of your own, "
                "or say where it has them with --class-axis."
            )
        covered = {gauge.part.output for gauge in self._judged}
        for output in self.outputs if covered and self._target.metric is None else ():
            if output not in covered:
                raise InputError(
                    f"a target of {self._target} says nothing about the output {output.name!r}. "
                    "Add --min-sqnr, or choose the outputs that count with --outputs."
                )
            if output.has_more_than_classes and self._target.min_sqnr is None:
                raise InputError(
                    f"a target of {self._target} says nothing about what {output.name!r} holds "
                    "beside its classes. Add --min-sqnr for those values."
                )

    def _ranks_by_probability(self, output: Output) -> bool:
        measures = {gauge.measure for gauge in self._judged if gauge.part.output is output}
        if not measures <= {"agreement", "kl"} or output.kind not in ("logits", "probabilities"):
            return False
        return "kl" in measures or (bool(measures) and output.width >= MANY_CLASSES)

    def ruined(self) -> Score:
        """The score of a model that does not run."""
        errors = [1.0 if gauge.measure == "agreement" else 1e15 for gauge in self._gauges]
        figures = [
            Figure(gauge.measure, gauge.part.output, str(gauge.part), error, error)
            for gauge, error in zip(self._gauges, errors, strict=True)
        ]
        sqnr = np.full(len(self.parts), -EXACT_DB)
        drop = self._target.metric and math.inf
        summary = "a model that does not run"
        return Score(self.parts, sqnr, np.zeros_like(sqnr), figures, drop, summary=summary)

    def score(
        self, session: Session, half: Batches, positions: Iterable[int], state: Feed | None = None
    ) -> Score:
        """`positions` are whole sequences, or the first of them continues from `state`.

        Figures that only inform are taken on held-out rows.
        """
        confirming = half is self._samples.held_out
        gauges = self._gauges if confirming or not self._judged else self._judged
        columns = [*(Gauge("sqnr", part) for part in self.parts), *gauges]
        tally = _Tally(len(columns), half if self._samples.state else None)
        noise = {}
        batches = []
        for position, feed, actual in self._runs(session, half, positions, state or {}):
            expected = half.expected[position]
            comparison = Comparison(expected, actual, half.rows[position], feed)
            sums = np.stack([gauge.sums(comparison) for gauge in columns], axis=-1)
            tally.add(position, sums)
            noise[position] = sums[1, :, : len(self.parts)].copy()
            if self._target.metric is not None:
                batches.append(self._metric_batch(session, feed, expected, actual))
        moments = tally.close()
        rows = sum(half.rows[position] for position in noise)

        errors = moments.ratio()
        margins = moments.margin()
        # The search's rows foretell the confirmation, which may have more of them.
        scale = max(sum(self._samples.held_out.rows) / rows, 1)
        figures = []
        for column, gauge in enumerate(gauges, len(self.parts)):
            error = float(errors[column])
            bound = error * 10 ** (float(margins[column]) / 10)
            if gauge.measure == "agreement":
                bound = moments.share_bound(column, scale / self._target.share_of_changes)
            figures.append(Figure(gauge.measure, gauge.part.output, str(gauge.part), error, bound))

        ranked = slice(len(self.parts))
        score = Score(self.parts, decibels(1.0, errors[ranked]), margins[ranked], figures)
        signal = np.maximum(moments.totals[ranked], 1e-150)
        score.batch_noise = {position: each / signal for position, each in noise.items()}
        if self._target.metric is not None:
            score.drop, score.drop_margin = metric_drop(self._target.metric, batches, rows)
        score.summary = self._target.summarize(score)
        return score

    def _runs(
        self, session: Session, half: Batches, positions: Iterable[int], state: Feed
    ) -> Iterator[tuple[int, Feed, dict[str, Any]]]:
        """Run the batches that count, each on the state that this very model left for it."""
        for position in positions:
            feed = half.feeds[position] | (state if half.continues[position] else {})
            actual = session.run(feed)
            state = self._samples.carried(feed, actual)
            if half.rows[position]:
                yield position, feed, actual | self._samples.run_later_models(feed, actual)

    def _metric_batch(
        self, session: Session, feed: Feed, expected: Feed, actual: Mapping[str, Any]
    ) -> MetricBatch:
        inputs = set(session.inputs) - set(self._samples.state.values())
        return MetricBatch(
            {name: values for name, values in feed.items() if name in inputs},
            {name: values for name, values in feed.items() if name not in session.inputs},
            {name: as_array(actual[name]) for name in expected},
            expected,
        )


def _unreadable(output: Output, measure: Measure, doubt: str) -> InputError:
    name = output.name
    if output.axis_doubt:
        remedy = f"Name the axis, as in --class-axis {name}={output.axis}"
    else:
        remedy = (
            f"Name the positions of the classes, as in --class-range {name}=0:{output.width} "
            "if all are classes"
        )
    return InputError(
        f"the {measure} of {name!r} cannot be measured, because {doubt}. {remedy}. If it has no "
        f"classes, give --class-axis {name}=none and --min-sqnr."
    )


class _Tally:
    """Hands rows to `Moments`: as they are, or summed by stretch if `steps` carry state."""

    def __init__(self, columns: int, steps: Batches | None) -> None:
        self._moments = Moments(columns)
        self._steps = steps
        self._stretch: list[Any] = []
        self._longest = 0 if steps is None else np.count_nonzero(steps.rows) / _FEWEST_STRETCHES

    def add(self, position: int, sums: Any) -> None:
        if self._steps is None:
            self._moments.add(*sums)
            return
        if not self._steps.continues[position] or len(self._stretch) >= self._longest:
            self.close()
        self._stretch.append(sums.sum(axis=1, keepdims=True))

    def close(self) -> Moments:
        if self._stretch:
            self._moments.add(*np.sum(self._stretch, axis=0))
            self._stretch.clear()
        return self._moments
