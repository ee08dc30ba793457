"""Confirming a model with state in a stream that is longer than its samples.

An error that is small at each step can build up in the state. The sequences are therefore joined,
in random order and with no reset, and both models are compared on held-out steps at the end.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from onnx_quant_prep.data.split import Batches, Feed, Run, Samples
from onnx_quant_prep.errors import InputError, ModelRunError, TargetNotMetError
from onnx_quant_prep.measure.scoring import Scorer
from onnx_quant_prep.measure.targets import Score, Target
from onnx_quant_prep.runtime.session import Session

# This many steps stand for a stream without an end. An error that still grows by this many dB over
# their second half is taken to go on doing so each time the stream doubles, up to a million steps.
_ENDLESS_STEPS = 4096
_SETTLED_DB = 1.5
_DOUBLINGS = 8
_MOST_COMPARED_STEPS = 256
_Step = tuple[Batches, int]


@dataclass(frozen=True)
class StreamScore:
    """`growth` is the rise of an unsettled error over the second half of the stream, in dB."""

    steps: int
    score: Score
    growth: float = 0.0

    def headroom(self, target: Target, *, with_margin: bool = True) -> float:
        return target.headroom(self.score, with_margin=with_margin) - _DOUBLINGS * self.growth

    def __str__(self) -> str:
        trend = ", and the error is still growing" if self.growth else ""
        return f"{self.score} at the end of a stream of {self.steps:,} steps{trend}"

    def miss(self, target: Target, how: str) -> TargetNotMetError:
        return TargetNotMetError(
            f"the target of {target} is out of reach, because the error builds up in the state. "
            f"The best is {self}, {how}. If you reset the state, give the most steps between two "
            "resets as --longest-stream. Otherwise ask for less, or keep the float model.",
            target.best_figure(self.score),
        )


@dataclass(frozen=True)
class LongStream:
    """Each leg has steps that only build up state, and then those that are compared."""

    samples: Samples
    steps: int
    legs: list[tuple[list[_Step], Batches]]

    @classmethod
    def record(cls, samples: Samples, run: Run, longest: int | None) -> "LongStream | None":
        """There is none if a held-out sequence is as long as the user's `longest` stream."""
        half = samples.held_out
        sequences = _joinable(samples, half)
        if longest is not None and longest <= len(sequences[0]):
            return None
        steps = longest or max(_ENDLESS_STEPS, 2 * len(sequences[0]))
        counted = [position for position in chain(*sequences) if half.rows[position]]
        compared = counted[: min(_MOST_COMPARED_STEPS, steps // 2)]
        lengths = [steps - len(compared)] if longest else [steps // 2 - len(compared), steps // 2]
        stream = _endless(samples)
        state = Feed()
        legs = []
        try:
            for length in lengths:
                leg = list(islice(stream, length))
                state = _state_after(samples, run, leg, state)
                legs.append((leg, _recorded(samples, run, compared, state)))
        except ModelRunError as error:
            raise _too_long(steps, "fails") from error
        if any(each.dtype.kind == "f" and np.isnan(each).any() for each in state.values()):
            raise _too_long(steps, "gets NaN in its state")
        return cls(samples, steps, legs)

    def __str__(self) -> str:
        return f"a stream of {self.steps:,} steps"

    def score(self, scorer: Scorer, session: Session) -> StreamScore:
        state = Feed()
        scores = []
        for leg, compared in self.legs:
            state = _state_after(self.samples, session.run, leg, state)
            scores.append(scorer.score(session, compared, range(len(compared)), state))
        counts = [part.output in scorer.outputs for part in scorer.parts]
        growth = float((scores[0].sqnr - scores[-1].sqnr)[counts].max())
        return StreamScore(self.steps, scores[-1], growth if growth > _SETTLED_DB else 0.0)


def _joinable(samples: Samples, half: Batches) -> list[range]:
    """Those whose state starts in the shape of the longest held-out sequence's, longest first."""

    def shapes(batches: Batches, sequence: range) -> list[tuple[int, ...]]:
        return [batches.feeds.shapes(sequence[0])[name] for name in samples.state.values()]

    wanted = shapes(samples.held_out, max(samples.held_out.sequences(), key=len))
    joinable = (each for each in half.sequences() if shapes(half, each) == wanted)
    return sorted(joinable, key=len, reverse=True)


def _endless(samples: Samples) -> Iterator[_Step]:
    """From both halves, since a few steps that keep coming back can hold a state still."""
    halves = samples.held_out, samples.search
    sequences = [(half, each) for half in halves for each in _joinable(samples, half)]
    random = np.random.default_rng(0)
    while True:
        half, sequence = sequences[random.integers(len(sequences))]
        yield from ((half, position) for position in sequence)


def _state_after(samples: Samples, run: Run, steps: Iterable[_Step], state: Feed) -> Feed:
    for half, position in steps:
        feed = half.feeds[position] | state
        state = samples.carried(feed, run(feed))
    return state


def _recorded(samples: Samples, run: Run, positions: list[int], state: Feed) -> Batches:
    """The held-out steps as one sequence from `state` on, with the float model's outputs."""
    half = samples.held_out
    steps = Batches()
    samples.extra_batches.append(steps)
    for position in positions:
        piece = half.piece(position)
        feed = piece.feed | state
        values = run(feed)
        steps.add(piece, continues=True)
        steps.expected.append({name: values[name] for name in half.expected.shapes(position)})
        state = samples.carried(feed, values)
    return steps


def _too_long(steps: int, problem: str) -> InputError:
    return InputError(
        f"the float model {problem} when the samples are joined into a stream of {steps:,} steps. "
        "Give the most steps between two resets of its state as --longest-stream, and samples "
        "with a sequence of that length."
    )
