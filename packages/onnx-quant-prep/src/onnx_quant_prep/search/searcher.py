"""Finding the largest noise budget at which the whole model still meets the target."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnx_quant_prep.errors import ModelRunError, TargetNotMetError
from onnx_quant_prep.measure.evaluator import Evaluator
from onnx_quant_prep.measure.long_context import LongContext
from onnx_quant_prep.measure.long_stream import StreamScore
from onnx_quant_prep.measure.targets import Score
from onnx_quant_prep.model.model import Model
from onnx_quant_prep.rewrite.scheme import Scheme
from onnx_quant_prep.rewrite.streams import streams_of
from onnx_quant_prep.search.building import Builder
from onnx_quant_prep.search.ordering import Gain, Knapsack
from onnx_quant_prep.search.sensitivity import Ranker, Sensitivity
from onnx_quant_prep.search.trials import Choice, Trial, plan_of, predicted_noise

_MOST_ATTEMPTS = 12
# The search ends when no more than this share of the float model's time or size is in question.
_SETTLED_GAIN = 0.005
# A new budget aims this far inside the target, and further once time is short.
_AIM = 0.97
_HURRIED_AIM = 0.6
# A figure that few predictions decide hardly follows the noise, so each miss suggests only a small
# step. After this many misses with nothing confirmed, the budget is therefore at least halved.
_MISSES_BEFORE_HALVING = 3
# Held-out rows with this many times the error of the search's rows hold something new.
_SURPRISE = 1.5
# The nodes are then ranked again with their worst batch, at most this many times.
_MOST_BATCHES_USED_FOR_RANKING = 2
# At least this share of the held-out batches must stay out of the ranking.
_LEAST_UNSEEN = 0.7
# The worst batch must have this many times the error of the average one.
_OUTSTANDING = 2.5
# Only this many of its rows are ranked on.
_WORST_ROWS = 3


@dataclass(frozen=True, eq=False)
class Attempt:
    """A choice that was built and measured. `held_out` is set once it was put to that test.

    `error_share` is the share of the allowed error that it uses, on whichever rows it does worse.
    `batches_used_for_ranking` counts the held-out ones that the ranking had seen by then. A model
    with state that passes on the held-out rows is also put through a `long_stream`, or long texts.
    """

    choice: Choice
    searched: Score
    error_share: float
    held_out: Score | None = None
    batches_used_for_ranking: int = 0
    long_stream: StreamScore | None = None

    @property
    def confirmed(self) -> bool:
        return self.held_out is not None and self.error_share <= 1


class Searcher:
    """Predictions propose the choices, but only measurements of the whole model accept one.

    Held-out batches that the ranking has seen stay in the confirmation, which the others must
    then also pass on their own.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        builder: Builder,
        ranker: Ranker,
        gain: Gain,
        sensitivity: Sensitivity,
    ) -> None:
        self.evaluator = evaluator
        self.builder = builder
        self.gain = gain
        self.goal = ranker.goal
        self._seen_batches: list[int] = []
        self._ranked_on_long_context = False
        self.out_of_time = False
        self._ranker = ranker
        self._sensitivity = sensitivity
        self._attempts: dict[frozenset[frozenset[Scheme]], Attempt] = {}

    @property
    def attempts(self) -> list[Attempt]:
        return list(self._attempts.values())

    @property
    def trials(self) -> list[Trial]:
        """Those of the latest search, with their error."""
        return self._sensitivity.trials

    def knapsack(self) -> Knapsack:
        return Knapsack(self.trials, self.gain)

    def search(self, trials: Sequence[Trial]) -> list[Attempt]:
        """The confirmed attempts among these trials, from the most gain down."""
        self._sensitivity = self._ranker.with_trials(self._sensitivity, trials)
        knapsack = self.knapsack()
        goal = self.goal
        passing = 0.0
        failing = math.inf
        budget = math.inf
        misses = 0
        for _ in range(_MOST_ATTEMPTS):
            best = max((knapsack.gain(each.choice) for each in self._confirmed()), default=None)
            if best is not None:
                if knapsack.gain(knapsack.choose(failing * (1 - 1e-9))) - best < _SETTLED_GAIN:
                    break
                if goal.seconds_left <= 0:
                    self.out_of_time = True
                    break
            choice = knapsack.choose(budget)
            if not _is_quantized(choice) or (best is not None and knapsack.gain(choice) <= best):
                if math.isinf(failing) and math.isinf(budget):
                    break
                passing = budget
                budget = _between(budget, failing, math.inf)
                continue
            attempt = self._attempt(choice)
            if self._learn_from(attempt) or self._learn_from_long_context(attempt):
                knapsack = self.knapsack()
                passing = 0.0
                failing = math.inf
            noise = predicted_noise(choice)
            if attempt.confirmed:
                passing = budget
            else:
                failing = noise
                misses += 1
            if math.isinf(passing) or not failing:
                break
            aim = _AIM if goal.seconds_left > 0 else _HURRIED_AIM
            guess = aim * noise / max(attempt.error_share, 1e-9)
            if not passing and misses >= _MISSES_BEFORE_HALVING:
                guess = min(guess, noise / 2)
            budget = _between(passing, failing, guess)
        if not self._confirmed() and (last_resort := self._quietest_alone()):
            self._attempt(last_resort)
        return sorted(self._confirmed(), key=lambda each: -knapsack.gain(each.choice))

    def with_integer_streams(self, attempt: Attempt) -> Attempt | None:
        """A confirmed form of the attempt in which residual streams stay in integers, if any.

        The last streams are given up first, since their maps are the smallest.
        """
        streams = streams_of(self.builder.residual_blocks(attempt.choice))
        while streams and self.goal.seconds_left > 0:
            blocks = [block for stream in streams for block in stream]
            choice = self.builder.with_integer_sums(attempt.choice, blocks)
            if (found := self._attempt(choice)).confirmed:
                return found
            streams = streams[: len(streams) * 3 // 4]
        return None

    def miss(self) -> TargetNotMetError:
        """The error for a search that confirmed nothing."""
        closest = min(self.attempts, key=lambda each: (each.error_share, -each.searched.worst))
        target = self.evaluator.target
        names = list(plan_of(closest.choice))
        failed_later = closest.held_out is not None and target.met_by(closest.searched)
        how = f"with only {names[0]}" if len(closest.choice) == 1 else f"with {len(names)} nodes"
        if closest.long_stream is not None:
            return closest.long_stream.miss(target, f"{how} quantized")
        score = closest.held_out if failed_later and closest.held_out else closest.searched
        return target.miss(score, f"{how} quantized")

    def trace_curve(self, points: int) -> None:
        """Measure evenly spaced stops along the whole order, for the report."""
        steps = self.knapsack().steps
        for stop in range(1, points + 1 if steps else 0):
            if self.goal.seconds_left > 0:
                taken = steps[: -(-stop * len(steps) // points)]
                self._attempt({trial.group: trial for trial in taken}, confirm=False)

    def _confirmed(self) -> list[Attempt]:
        allowed = {trial.form for trial in self.trials}
        return [each for key, each in self._attempts.items() if each.confirmed and key <= allowed]

    def _attempt(self, choice: Choice, *, confirm: bool = True) -> Attempt:
        key = frozenset(trial.form for trial in choice.values())
        if key not in self._attempts:
            model = self.builder.build(choice)
            try:
                score = self.evaluator.on_search_rows(model)
            except ModelRunError:  # Rounding changed a shape or an index that a node rejects.
                score = self.evaluator.scorer.ruined()
            self.evaluator.progress.say(f"Searching: {len(plan_of(choice))} nodes give {score}")
            attempt = Attempt(choice, score, self._error_share(score))
            if confirm and attempt.error_share <= 1:
                attempt = self._on_held_out_rows(attempt, model)
            self._attempts[key] = attempt
        return self._attempts[key]

    def _on_held_out_rows(self, attempt: Attempt, model: Model) -> Attempt:
        evaluator = self.evaluator
        try:
            score = evaluator.on_held_out_rows(model)
        except ModelRunError:
            score = evaluator.scorer.ruined()
        evaluator.progress.say(f"Held-out rows give {score}")
        share = max(attempt.error_share, self._error_share(score))
        if self._seen_batches and share <= 1:
            positions = self._unseen(self._seen_batches)
            unseen = evaluator.score(model, evaluator.samples.held_out, positions)
            share = max(share, self._error_share(unseen))
        long_stream = evaluator.on_long_stream(model) if share <= 1 else None
        if long_stream is not None:
            share = max(share, _as_share(long_stream.headroom(evaluator.target)))
        return replace(
            attempt,
            long_stream=long_stream,
            error_share=share,
            held_out=score,
            batches_used_for_ranking=len(self._seen_batches),
        )

    def _error_share(self, score: Score) -> float:
        return _as_share(self.evaluator.target.headroom(score))

    def _unseen(self, seen: list[int]) -> list[int]:
        sequences = self.evaluator.samples.held_out.sequences()
        return [n for each in sequences if not any(d in each for d in seen) for n in each]

    def _learn_from(self, attempt: Attempt) -> bool:
        """Find the nodes that hurt the held-out rows, where the search's rows did not show it."""
        surprising = attempt.error_share > max(1, _SURPRISE * self._error_share(attempt.searched))
        allowed = (
            len(self._seen_batches) < _MOST_BATCHES_USED_FOR_RANKING and self.goal.seconds_left > 0
        )
        if attempt.held_out is None or attempt.long_stream or not surprising or not allowed:
            return False
        half = self.evaluator.samples.held_out
        noises = {n: rows.sum(axis=0).max() for n, rows in attempt.held_out.batch_noise.items()}
        worst = max(noises, key=noises.__getitem__, default=0)
        # An error that is spread evenly calls for a smaller budget, and for no new ranking.
        if not noises or noises[worst] < _OUTSTANDING * statistics.mean(noises.values()):
            return False
        unseen = self._unseen([*self._seen_batches, worst])
        if worst in self._seen_batches or len(unseen) < _LEAST_UNSEEN * len(half):
            return False
        self._seen_batches.append(worst)
        batch = half.piece(worst)
        if self.evaluator.samples.shuffled:
            errors = attempt.held_out.batch_noise[worst].max(axis=1)
            batch = batch.take(np.argsort(-errors)[:_WORST_ROWS])
        self._sensitivity = self._ranker.with_probe(self._sensitivity, batch)
        return True

    def _learn_from_long_context(self, attempt: Attempt) -> bool:
        """Find the nodes that hurt a long text, once a model has failed only there."""
        context = self.evaluator.long_stream
        failed_there = attempt.long_stream is not None and not attempt.confirmed
        allowed = not self._ranked_on_long_context and self.goal.seconds_left > 0
        if not (isinstance(context, LongContext) and failed_there and allowed):
            return False
        self._ranked_on_long_context = True
        self._sensitivity = self._ranker.with_probe(self._sensitivity, context.last_step())
        return True

    def _quietest_alone(self) -> Choice:
        """The last resort, or the proof that there is none."""
        trials = [trial for trial in self.trials if trial.mode != "float16"]
        quietest = sorted(trials, key=lambda trial: trial.noise.max())[:1]
        return {trial.group: trial for trial in quietest}


def _as_share(headroom: float) -> float:
    return float(10 ** min(-headroom / 10, 30))


def _is_quantized(choice: Choice) -> bool:
    """Tables in float16 are not, on their own, what was asked for."""
    return any(trial.mode != "float16" for trial in choice.values())


def _between(passing: float, failing: float, guess: float) -> float:
    """The guess, moved far enough inside the bounds that the next result narrows them."""
    if not passing:
        return min(max(guess, failing * 1e-4), failing * 0.9)
    ratio = failing / passing
    return float(min(max(guess, passing * ratio**0.2), passing * ratio**0.7))
