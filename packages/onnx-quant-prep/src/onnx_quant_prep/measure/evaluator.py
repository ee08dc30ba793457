"""Measuring whole quantized models against the float one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from onnx_quant_prep.data.batching import Piece
from onnx_quant_prep.data.split import Batches, Feed, Run, Samples
from onnx_quant_prep.data.state import CACHE_OUTPUTS, DecoderSamples
from onnx_quant_prep.errors import InputError, ModelRunError, listing
from onnx_quant_prep.measure.fidelity import OutputSlice
from onnx_quant_prep.measure.long_context import LongContext
from onnx_quant_prep.measure.long_stream import LongStream, StreamScore
from onnx_quant_prep.measure.outputs import Output, as_array, counted_outputs, describe_outputs
from onnx_quant_prep.measure.scoring import Scorer
from onnx_quant_prep.measure.targets import Score, Target
from onnx_quant_prep.model import Array
from onnx_quant_prep.model.model import Model
from onnx_quant_prep.progress import Progress
from onnx_quant_prep.runtime.randomness import unfixable_nodes
from onnx_quant_prep.runtime.session import Session

SEARCH_ROWS = Samples.search_rows
_REPEATED_RUNS = 8


@dataclass
class Evaluator:
    """`timed` is the batch that models are timed on: a typical one, or a decode step."""

    model: Model
    samples: Samples
    scorer: Scorer
    target: Target
    timed: Piece
    threads: int
    progress: Progress
    long_stream: LongStream | LongContext | None = None

    @classmethod
    def set_up(
        cls,
        model: Model,
        samples: Samples,
        target: Target,
        threads: int,
        progress: Progress,
        longest_stream: int | None = None,
    ) -> "Evaluator":
        """Run the float model once over all samples, and keep its outputs on disk."""
        if longest_stream is not None and samples.step != "step":
            raise InputError(
                "--longest-stream is for a model that takes its samples step by step, with the "
                "state that --state names. Leave it out."
            )
        session = Session(model)
        names = list(session.output_types)
        uncounted = set(samples.state)
        if target.min_sqnr is None and target.metric is None:  # A cache predicts nothing.
            uncounted |= {name for name in names if name.startswith(CACHE_OUTPUTS)}
        counted = counted_outputs(target.outputs, names, uncounted)
        # A node may reach the outputs only through the next step. A cache has no such node.
        state = [name for name in samples.state if name not in counted and samples.step == "step"]

        def run(feed: Mapping[str, Array]) -> Feed:
            return {name: as_array(value) for name, value in session.run(feed).items()}

        samples.record(run, counted + state, progress)
        samples.require_distinct(session.inputs)
        _require_repeatable(model, run, samples.search, counted)
        if samples.later_outputs:  # The model's own outputs then serve only to rank its nodes.
            counted, state = list(samples.later_outputs), counted
        outputs = describe_outputs(model.graph, counted, samples.search, target.classes)
        scorer = Scorer(samples, outputs, list(map(Output, state)), target)
        timed = samples.search.piece(samples.search.typical())
        long_stream: LongStream | LongContext | None = None
        if samples.step == "step":
            progress.say("Running the float model on a long stream")
            long_stream = LongStream.record(samples, run, longest_stream)
        elif isinstance(samples, DecoderSamples):
            progress.say("Running the float model on long texts")
            long_stream = LongContext.record(samples, run, counted)
        return cls(model, samples, scorer, target, timed, threads, progress, long_stream)

    @property
    def parts(self) -> list[OutputSlice]:
        return self.scorer.parts

    def on_search_rows(self, model: Model) -> Score:
        return self.score(
            model, self.samples.search, self.samples.search.spread(self.samples.search_rows)
        )

    def on_held_out_rows(self, model: Model) -> Score:
        half = self.samples.held_out
        positions = self.progress.over(range(len(half)), "Confirming on held-out rows", len(half))
        return self.score(model, half, positions)

    def on_long_stream(self, model: Model) -> StreamScore | None:
        if self.long_stream is None:
            return None
        self.progress.say(f"Confirming on {self.long_stream}")
        try:
            return self.long_stream.score(self.scorer, Session(model))
        except ModelRunError:
            return StreamScore(self.long_stream.steps, self.scorer.ruined())

    def score(self, model: Model, half: Batches, positions: Iterable[int]) -> Score:
        return self.scorer.score(Session(model, arena=True), half, positions)


def _require_repeatable(model: Model, run: Run, half: Batches, outputs: list[str]) -> None:
    suspects = unfixable_nodes(model)
    for turn in range(_REPEATED_RUNS if suspects else 0):
        first = half.expected[turn % len(half)]
        again = run(half.feeds[turn % len(half)])
        for name in outputs:
            if not np.array_equal(first[name], again[name], first[name].dtype.kind == "f"):
                nodes = listing(f"{node.op_type} {node.name!r}" for node in suspects)
                raise InputError(
                    f"the output {name!r} is random, because of {nodes}, so no two runs can be "
                    "compared. Export the model in evaluation mode and without its sampling, or "
                    "choose other outputs with --outputs."
                )
