"""The inside of a queue: its buffer, its schedule, its diagnostics and what feeds it."""

import itertools
import weakref
from typing import Any

from outfeed_layers._errors import OutfeedError
from outfeed_layers._queue.buffer import Buffer, Item
from outfeed_layers._queue.diagnostics import Diagnostics
from outfeed_layers._queue.options import Options
from outfeed_layers._queue.schedule import Schedule
from outfeed_layers._record import PHASES, Phase

_serials = itertools.count()


class QueueState:
    """The buffer, schedule and diagnostics are made from the options, unless they are given."""

    def __init__(
        self,
        options: Options,
        filters: tuple[str, ...] | None = None,
        *,
        buffer: Buffer | None = None,
        schedule: Schedule | None = None,
        diagnostics: Diagnostics | None = None,
    ) -> None:
        self.serial = next(_serials)
        self.options = options
        self.filters = filters
        self.buffer = Buffer(options) if buffer is None else buffer
        self.schedule = schedule or Schedule(options.phases, options.every)
        self.diagnostics = diagnostics or Diagnostics()
        self.staged: dict[str, Any] = {}  # Outside a step. Inside one, its recorder stages.
        self.observer: Any = None  # The open tap, which is a `StepObserver`.
        self.closed = False  # Whether the `with tap(...)` block has ended.
        self.has_optimizer = False
        self.checks_data = False  # Whether records come with a summary of their batch.
        self.reader: weakref.ref[Any] | None = None  # The callback that began the latest run.

    def add_optimizer(self) -> None:
        self.has_optimizer = True
        self.diagnostics.expecting |= self.filters != ()

    def open_tap(self, observer: Any, *, empty: bool = False) -> None:
        self.observer = observer
        self.diagnostics.expecting = not empty
        if empty:
            self.filters = ()

    def close_tap(self) -> None:
        self.observer = None  # The queue outlives the tap, and must not hold the model.
        self.diagnostics.expecting = False
        self.closed = True

    def accepts(self, name: str) -> bool:
        if self.filters is None:
            return True
        self.diagnostics.offered[name] = None
        return any(text in name for text in self.filters)

    def check_filters(self, phase: Phase) -> None:
        """Raise if a whole step has offered no name for one of the filters."""
        # An optimizer offers its names in training only.
        all_offered = phase == "train" or not self.has_optimizer
        if all_offered and self.diagnostics.unmatched(self.filters):
            raise OutfeedError(self.diagnostics.no_match_message(self.filters))

    def put(self, item: Item) -> None:
        self.buffer.put(item)
        self.diagnostics.received = True
        self.diagnostics.missed = None

    def why_empty(self) -> str | None:
        """Why nothing came. None if records came and have all been read."""
        diagnostics = self.diagnostics
        if diagnostics.missed:
            return diagnostics.missed
        if diagnostics.received:
            return None
        if self.filters == ():
            return "Its filters are [], which keeps nothing."
        if self.staged:
            return "Values are staged, but neither `maybe_enqueue()` nor a final layer sent them."
        if self.filters and diagnostics.unmatched(self.filters) == list(self.filters):
            return diagnostics.no_match_message(self.filters)
        ran = [phase for phase in PHASES if self.schedule.steps(phase)]
        if not ran:
            return (
                "No step has run with a layer, optimizer or tap that feeds it. Run `fit`, "
                "`evaluate` or `predict` first, or a function with `@recorded(model)`."
            )
        if not set(ran) & set(self.options.phases):
            return f"It keeps the phases {list(self.options.phases)}, and only {ran} ran."
        return f"Nothing that feeds it was computed in the steps that ran ({', '.join(ran)})."
