"""What `HealthCheck` records of the layers, and in which steps."""

import math
from typing import Any

import keras

from outfeed_layers._health.watch.monitor import Monitor
from outfeed_layers._queue.schedule import Schedule
from outfeed_layers._record import Phase
from outfeed_layers._step.observer import Observer
from outfeed_layers._step.selection import NamedLayer

_WIDEST_GAP = 100  # In executions of the step function.


class Sampling(Schedule):
    """Keeps the first training steps, then steps at growing gaps, and any that is requested.

    With `in_one_function`, the steps in between return their values too, which are dropped.
    """

    def __init__(
        self, every: int | None, steps_per_execution: int, monitor: Monitor, in_one_function: bool
    ) -> None:
        super().__init__(("train",))
        self.is_sampled = False  # The running execution.
        self._gap = None if every is None else math.ceil(every / steps_per_execution)
        self._length = steps_per_execution if every and every < steps_per_execution else 1
        self._monitor = monitor
        self._in_one_function = in_one_function
        self._executions = 0
        self._next = 0
        self._requested = 0

    def begin_execution(self, *, is_last: bool) -> None:
        # Processes learn of a NaN in different steps, and must still run the same function.
        is_over = self._monitor.broken is not None and self._monitor.can_replay
        self.is_sampled = not is_over and (self._executions >= self._next or is_last)
        if self.is_sampled:
            self._requested = self._length
            gap = self._gap or min(self._executions // 3 + 1, _WIDEST_GAP)
            self._next = self._executions + gap
        self._executions += 1

    def request_one(self) -> None:
        self._requested = 1

    def listens(self, phase: Phase, source: Any, steps: int, *, is_first: bool) -> bool:
        return (self._in_one_function and self._monitor.can_replay) or self.keeps(phase, source)

    def keeps(self, phase: Phase, source: Any, steps: int = 1) -> bool:
        """Where a step cannot be replayed, a sampled execution is kept whole."""
        is_whole = self.is_sampled and not self._monitor.can_replay
        return phase == "train" and (self._requested > 0 or is_whole)

    def count_step(self, phase: Phase, source: Any) -> None:
        super().count_step(phase, source)
        if self._requested and phase == "train":
            self._requested -= 1


class Overview(Observer):
    """Records Keras's own layers as a whole, with their channels last.

    What it cannot record goes into the report as not checked, and never stops the training.
    """

    caller = "HealthCheck"
    on_demand = True

    def refuse(self, error: str, what: str) -> None:
        self.leave_out(what)

    def takes(self, named: NamedLayer) -> bool:
        """Skip the parts of Keras's layers, and nested models, which repeat a layer's output."""
        stock_parent = type(named.parent).__module__.startswith("keras.")
        is_part = stock_parent and not isinstance(named.parent, keras.Model)
        return not is_part and not isinstance(named.layer, keras.Model)

    def moves_channels(self, layer: Any) -> bool:
        data_format = getattr(layer, "data_format", keras.config.image_data_format())
        return bool(data_format == "channels_first")
