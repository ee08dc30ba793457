"""Which trials to take for a given noise: a multiple-choice knapsack, solved greedily."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from onnx_quant_prep.search.trials import Choice, Trial, by_group

Objective = Literal["speed", "size"]

# The weight of the other aim: of size where speed is the objective, and the reverse.
_LESSER_WEIGHT = 0.1
# The share of the run time that a Conv is credited with in a chain where none is faster alone.
_TOKEN_SAVING = 0.002
# In a chain, a static Conv saves at least this many times as much as its other modes.
_CHAIN_LEAD = 2.5


@dataclass(frozen=True)
class Gain:
    """What a trial is worth, as a share of the float model's time or size."""

    objective: Objective
    float_bytes: int

    def __call__(self, trial: Trial) -> float:
        size = trial.bytes_saved / max(self.float_bytes, 1)
        if self.objective == "size":
            return float(size * (1 + _LESSER_WEIGHT * np.tanh(trial.time_saved / size)))
        return trial.time_saved + _LESSER_WEIGHT * size

    def greatest(self, trials: Sequence[Trial]) -> Choice:
        """Each group's trial with the most gain, whatever its error."""
        return {group: max(options, key=self) for group, options in by_group(trials).items()}


def contenders(options: Sequence[Trial], objective: Objective) -> list[Trial]:
    """Of one group's trials, those whose timing earns them a measured error."""
    options = [trial for trial in options if not trial.expands_a_table]  # That takes memory.
    stored = [trial for trial in options if trial.computes_in_float]
    integer = [trial for trial in options if not trial.computes_in_float]
    faster = [trial for trial in integer if trial.time_saved > 0]
    best = max((trial.time_saved for trial in faster), default=0.0)
    # Rows beyond a static grid are slow, so such a grid is for nodes that have no other.
    can_adapt = any(trial.mode != "static" for trial in integer)
    kept = []
    for trial in faster:
        if trial.lead.kind == "conv":
            worthwhile = trial.mode == "static" or trial.time_saved >= best / 2
        else:
            worthwhile = trial.mode != "static" or not can_adapt
        kept += [trial] * worthwhile
    if objective == "speed":
        return kept or stored
    # All 8-bit forms are about one size, so only the most exact of the fast ones is tried.
    wide = [t for t in kept if t.mode == "8-bit"] or [t for t in kept if t.mode != "4-bit"][:1]
    return stored + wide + [trial for trial in integer if trial.mode == "4-bit"]


def savings_in_a_chain(trials: Sequence[Trial]) -> dict[Trial, float]:
    """What the static Convs that gain little alone save if they hand integers to each other.

    Timed alone, a Conv pays for converting its input and output, which can outweigh a depthwise
    Conv's whole work. Inside a chain it does not, and it is a gap in the chain that costs, as
    a dynamic Conv makes one too.
    """
    static = [trial for trial in trials if trial.is_static_conv]
    savings = [trial.time_saved for trial in static if trial.time_saved > 0]
    typical = statistics.median(savings or [_TOKEN_SAVING])
    groups = by_group(trials)
    credited = {}
    for trial in static:
        rivals = [each.time_saved for each in groups[trial.group] if not each.is_static_conv]
        if trial.time_saved < (saving := max(typical, _CHAIN_LEAD * max(rivals, default=0))):
            credited[trial] = saving
    return credited


class Knapsack:
    """`steps` each put one group in a form with more gain and more noise than it had before.

    Each group's trials are reduced to their convex hull, and all steps along the hulls are sorted
    by gain per noise.
    """

    def __init__(self, trials: Sequence[Trial], gain: Callable[[Trial], float]) -> None:
        self._gain = gain
        self._gains = gains = {trial: gain(trial) for trial in trials}
        steps = []
        for options in by_group(trials).values():
            reached = 0.0
            noise = 0.0
            steepest = np.inf
            while options := [each for each in options if gains[each] > reached]:
                slopes = [(gains[t] - reached) / max(t.noise.max() - noise, 1e-18) for t in options]
                best = options[int(np.argmax(slopes))]
                steepest = min(steepest, max(slopes))
                steps.append((steepest, best))
                reached = gains[best]
                noise = best.noise.max()
        self.steps = [trial for _, trial in sorted(steps, key=lambda step: -step[0])]

    def gain(self, choice: Choice) -> float:
        return sum(map(self._gain, choice.values()))

    def choose(self, budget: float) -> Choice:
        """Every step that still fits, then any other trial that fits and gains more."""
        choice: Choice = {}
        total = np.zeros(1)
        for trial in [*self.steps, *sorted(self._gains, key=lambda each: -self._gains[each])]:
            old = choice.get(trial.group)
            noise = total + trial.noise - (0 if old is None else old.noise)
            if (
                self._gains[trial] > (0 if old is None else self._gains[old])
                and noise.max() <= budget
            ):
                choice[trial.group] = trial
                total = noise
        return choice
