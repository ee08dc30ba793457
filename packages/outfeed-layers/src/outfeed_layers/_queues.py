"""The queues that users hold."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NoReturn

from outfeed_layers._errors import OutfeedError, missing
from outfeed_layers._queue.options import (
    DEFAULT_MAX_BYTES,
    OutfeedMode,
    Overflow,
    check_filters,
    check_options,
)
from outfeed_layers._queue.state import QueueState
from outfeed_layers._record import Record
from outfeed_layers._sinks import tables
from outfeed_layers._step import feed, wiring

if TYPE_CHECKING:
    import pandas

NEEDS_WITH = "Write `with tap(model) as queue:`, and run the model inside that block."


class _Values(dict[str, list[Any]]):
    """What `dequeue` returns. Its `KeyError` says what was left out."""

    left_out: tuple[str, ...] = ()

    def __missing__(self, name: str) -> NoReturn:
        raise missing(name, self.left_out)


class OutfeedQueue(feed.Feeder):
    """Receives one record per step and holds it on the host until it is read.

    Iterating takes the records out one by one, and `len` counts the unread ones.

    Args:
        outfeed_mode: `OutfeedMode.ALL` keeps every record, `LAST` only the newest.
        statistics: Record each tensor's `Statistics` in place of its values.
        phases: Which of "train", "evaluate", "predict" and "call" to record. None is all.
        every: Keep steps 0, `every`, 2 × `every` and so on of each phase.
        max_bytes: The most host memory that unread records may take.
        overflow: Past `max_bytes`, "error" raises `QueueFullError` and loses nothing. "drop"
            discards the oldest records, counts them in `dropped`, and warns once.

    Examples:
        >>> from outfeed_layers import OutfeedQueue
        >>> queue = OutfeedQueue()
        >>> queue.enqueue({"loss": 0.5})
        >>> queue.enqueue({"loss": 0.25})
        >>> queue.dequeue()
        {'loss': [array(0.5), array(0.25)]}
    """

    def __init__(
        self,
        outfeed_mode: OutfeedMode | str | None = OutfeedMode.ALL,
        *,
        statistics: bool = False,
        phases: str | Iterable[str] | None = None,
        every: int = 1,
        max_bytes: int = DEFAULT_MAX_BYTES,
        overflow: Overflow = "error",
    ) -> None:
        options = check_options(outfeed_mode, statistics, phases, every, max_bytes, overflow)
        self._state = QueueState(options, filters=None)
        self._announce()

    @property
    def enqueued(self) -> bool:
        """Whether something has been enqueued, or a layer, optimizer or tap is going to."""
        return self._state.diagnostics.expecting or self._state.diagnostics.received

    @property
    def dropped(self) -> int:
        """How many records were dropped to stay within `max_bytes`."""
        return self._state.buffer.dropped

    @property
    def nbytes(self) -> int:
        """The memory that the unread records take, as counted against `max_bytes`."""
        return self._state.buffer.nbytes

    @property
    def left_out(self) -> tuple[str, ...]:
        """Sentences that name what could not be recorded so far, and why."""
        return self._state.diagnostics.left_out

    def enqueue(self, values: Any) -> None:
        """Record a mapping of names to tensors or numbers. A bare tensor gets the name "value".

        Inside a step, all that is enqueued forms that step's one record.

        Raises:
            OutfeedError: If a value is not made of real numbers, or is inside a compiled loop.
            QueueFullError: If the queue is full and has `overflow="error"`.
        """
        feed.stage(self._state, "" if isinstance(values, Mapping) else "value", values)
        feed.send(self._state)

    def dequeue(self) -> dict[str, list[Any]]:
        """Empty the queue, and return for each name its values, one per step, in order.

        The phases are mixed in the order they ran. To keep validation out, pass `phases="train"`.
        The result is empty if the records have all been read.

        Raises:
            OutfeedError: If nothing has ever come, and once if some steps went unrecorded.
        """
        values = _Values()
        values.left_out = self.left_out
        for record in self:
            for name, value in record.items():
                values.setdefault(name, []).append(value)
        return values

    def to_frame(self) -> "pandas.DataFrame":
        """Empty the queue, and return the statistics of its records as a tidy table.

        It has one row for each phase, epoch, step and name, with a column for each statistic.
        Its `attrs["left_out"]` names what could not be recorded.

        Raises:
            ImportError: If pandas is not installed. The records then stay in the queue.
            OutfeedError: If nothing has ever come, and once if some steps went unrecorded.
        """
        return tables.records_to_frame(self, self.left_out)

    def __iter__(self) -> Iterator[Record]:
        """Take the records out one by one, oldest first. Raises as `dequeue` does."""
        gap = self._state.diagnostics.take_gap()
        if not len(self) and (reason := gap or self._state.why_empty()):
            raise OutfeedError(f"The outfeed queue is empty. {reason}")
        if gap:
            raise OutfeedError(
                f"The outfeed queue is incomplete. {gap} To get the records that it does have, "
                "read it again."
            )
        return iter(self._state.buffer.take, None)

    def __len__(self) -> int:
        """The number of unread records."""
        return len(self._state.buffer)

    def __bool__(self) -> bool:
        """True even when empty, so that `if queue:` tells a queue from None."""
        return True

    def __repr__(self) -> str:
        return f"<OutfeedQueue with {len(self)} unread records, {self.nbytes:,} bytes>"

    def _announce(self) -> None:
        """Any model may come to feed this queue, at any time."""
        wiring.override_keras_permanently()
        wiring.feeders_changed()

    def _queue_states(self) -> list[QueueState]:
        return [self._state]


class MaybeOutfeedQueue(OutfeedQueue):
    """A queue that keeps only the names that contain one of its filters.

    Args:
        outfeed_mode: `OutfeedMode.ALL` keeps every record, `LAST` only the newest.
        filters: Parts of the names to keep. None keeps all names and `[]` none. In a model's
            step, a filter that matches no name is an error.
        statistics: Record each tensor's `Statistics` in place of its values.
        phases: Which of "train", "evaluate", "predict" and "call" to record. None is all.
        every: Keep steps 0, `every`, 2 × `every` and so on of each phase.
        max_bytes: The most host memory that unread records may take.
        overflow: Past `max_bytes`, "error" raises `QueueFullError` and loses nothing. "drop"
            discards the oldest records, counts them in `dropped`, and warns once.

    Examples:
        >>> from outfeed_layers import MaybeOutfeedQueue
        >>> queue = MaybeOutfeedQueue(filters=["conv"])
        >>> queue.maybe_outfeed("conv_1", 1.0)
        >>> queue.maybe_outfeed("dense", 2.0)
        >>> queue.maybe_enqueue()
        True
        >>> queue.maybe_dequeue()
        {'conv_1': [array(1.)]}
        >>> queue.maybe_dequeue() is None
        True
    """

    def __init__(
        self,
        outfeed_mode: OutfeedMode | str | None = OutfeedMode.ALL,
        filters: str | Iterable[str] | None = None,
        *,
        statistics: bool = False,
        phases: str | Iterable[str] | None = None,
        every: int = 1,
        max_bytes: int = DEFAULT_MAX_BYTES,
        overflow: Overflow = "error",
    ) -> None:
        super().__init__(
            outfeed_mode,
            statistics=statistics,
            phases=phases,
            every=every,
            max_bytes=max_bytes,
            overflow=overflow,
        )
        self._state = QueueState(self._state.options, check_filters(filters))

    def maybe_outfeed(self, key: str, value: Any) -> None:
        """Stage `value` for the next record if any filter is a substring of `key`.

        The value is a tensor or a number, or a list or dict of them.
        """
        if not isinstance(key, str) or not key:
            raise OutfeedError(f"`key` must be a name, not {key!r}.")
        feed.stage(self._state, key, value)

    def maybe_enqueue(self) -> bool:
        """Send what is staged as one record, and return whether there was anything to send."""
        return feed.send(self._state)

    def maybe_dequeue(self) -> dict[str, list[Any]] | None:
        """Empty the queue as `dequeue` does, but return None if it is empty.

        Raises:
            OutfeedError: If values were offered and lost. The message gives the reason.
        """
        diagnostics = self._state.diagnostics
        return self.dequeue() if len(self) or diagnostics.missed or diagnostics.gap else None


def check_queue(argument: str, queue: object, expected: type[OutfeedQueue] = OutfeedQueue) -> None:
    if not isinstance(queue, expected):
        problem = f"`{argument}` must be of type {expected.__name__}, not {queue!r}."
        unopened = isinstance(queue, AbstractContextManager)
        raise TypeError(f"{problem} {NEEDS_WITH}" if unopened else problem)
