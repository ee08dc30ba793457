"""Counts a queue's steps, and says which of them it keeps."""

import weakref
from collections import Counter
from typing import Any

from outfeed_layers._record import Phase


class Schedule:
    """Keeps every Nth step of some phases. A subclass may choose its steps in another way.

    A `source` is whatever runs steps: a model, or a step function of the user's own.
    """

    def __init__(self, phases: tuple[Phase, ...], every: int = 1) -> None:
        self._phases = phases
        self._every = every
        self._steps: Counter[Phase] = Counter()
        self._turns: weakref.WeakKeyDictionary[Any, Counter[Phase]] = weakref.WeakKeyDictionary()

    def steps(self, phase: Phase) -> int:
        """The number of the phase's next step."""
        return self._steps[phase]

    def keeps(self, phase: Phase, source: Any, steps: int = 1) -> bool:
        """Whether any of the source's next `steps` steps is to be recorded.

        Each source has its own count. With one count, `every=2` would keep only one of two models
        that take turns.
        """
        return phase in self._phases and -self._turns_of(source)[phase] % self._every < steps

    def listens(self, phase: Phase, source: Any, steps: int, *, is_first: bool) -> bool:
        """Whether the next `steps` steps run in a function that returns values for this queue.

        The first execution always does, even if it is not kept, so that an error shows at once.
        """
        return is_first or self.keeps(phase, source, steps)

    def count_step(self, phase: Phase, source: Any) -> None:
        self._steps[phase] += 1
        self._turns_of(source)[phase] += 1

    def resume(self, phase: Phase, source: Any, step: int) -> None:
        """Go on from the steps of an earlier process, unless this one has counted some."""
        if not self._steps[phase]:
            self._steps[phase] = self._turns_of(source)[phase] = step

    def _turns_of(self, source: Any) -> Counter[Phase]:
        if (turns := self._turns.get(source)) is None:
            turns = self._turns[source] = Counter()
        return turns
