"""Chooses the keys under which a tap has earlier traces made again.

JAX compiles every operation again under a new key. So later taps on the same layers reuse a key,
until a trace under it has a call of those layers, which the cache would then hide from them.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal
from weakref import WeakKeyDictionary

from outfeed_layers._backends.interface import TraceKey
from outfeed_layers._queue.state import QueueState
from outfeed_layers._record import Phase

Place = Phase | Literal["outside"]  # The eager steps of a phase, or all that is in no step.

_shared: WeakKeyDictionary[Any, dict[tuple[Place, frozenset[int]], TraceKey]] = WeakKeyDictionary()
_outside: dict[QueueState, TraceKey] = {}  # Of the open taps.


@contextmanager
def outside_the_steps(queue: QueueState, key: TraceKey) -> Iterator[None]:
    _outside[queue] = key
    try:
        yield
    finally:
        del _outside[queue]


def of_other_taps(known: Collection[QueueState]) -> frozenset[TraceKey]:
    """A step that does not know a tap's queue is outside the steps of that tap."""
    return frozenset(key for queue, key in _outside.copy().items() if queue not in known)


class TraceKeys:
    """The keys of one tap."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._own: dict[Place, TraceKey] = {}
        self._identity = object()  # JAX's caches hold the keys, and must not hold the model.

    def get(self, place: Place, layers: Iterable[int]) -> TraceKey:
        """A key whose traces have no call of the layers, or only calls that this tap has seen."""
        shared = _shared.setdefault(self._model, {})
        choice = place, frozenset(layers)
        key = self._own.get(place) or shared.get(choice)
        if key is None or (key.witnesses and self._identity not in key.witnesses):
            key = shared[choice] = TraceKey()
        self._own[place] = key
        return key

    def note_call(self, place: Place) -> None:
        """A trace that is being made there has called one of the layers."""
        if key := self._own.get(place):
            key.witnesses.add(self._identity)
