"""Looks at every step: its loss, its batch, and whether its weights are still finite."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from outfeed_layers._backends import tensors
from outfeed_layers._errors import Unrecordable
from outfeed_layers._health.evidence.rows import Array, Batches, Rows, is_input
from outfeed_layers._queue.buffer import Buffer
from outfeed_layers._queue.diagnostics import Diagnostics
from outfeed_layers._queue.options import Options, check_options
from outfeed_layers._queue.state import QueueState
from outfeed_layers._record import Phase
from outfeed_layers._step.names import named_leaves, with_leaves
from outfeed_layers._step.pending import Kind, PendingRecord
from outfeed_layers._step.recorder import Recorder, StepObserver

# The device holds three copies of the trainable weights, so a larger model is not copied.
MOST_WEIGHTS = 2**25
_MOST_WEIGHTS_IN_A_LOOP = 2**22  # Of all the steps of one execution.
_FEWEST_BATCHES = 8  # Batches are kept from the first epoch, and from later ones up to this count.
_BATCH_PARTS = ("x", "y", "sample_weight")


@dataclass(frozen=True)
class BrokenStep:
    """The first step whose loss was not finite, or that left the weights so."""

    step: int
    epoch: int | None
    has_finite_loss: bool
    batch: Rows
    weights: Array | None  # The trainable ones before the step, in one vector.
    seeds: dict[int, Array]  # The random states before it, by their place among the variables.


class Monitor(StepObserver):
    """Each step is read once the next has been started, so that the device never waits."""

    on_demand = True
    sees_layers = False

    def __init__(self, model: Any, on_interrupt: Callable[[], None]) -> None:
        options = check_options("last", phases=("train", "evaluate"))
        self.queue = QueueState(
            options, buffer=Handover(options, self._arrive), diagnostics=Diagnostics(aloud=False)
        )
        self.queue.open_tap(self)
        self.first_step = 0
        self.steps = 0
        self.losses: list[float] = []  # Of each step, if the step reports a running mean.
        self.broken: BrokenStep | None = None
        self.can_replay = True  # Known once the first step has been traced.
        self.validating = False
        # Any other step is a replay, or part of a later `fit` after this one was cut short.
        self.expected_steps = 0
        self._model = model
        self._on_interrupt = on_interrupt
        self._structures: dict[Phase, Any] = {}
        self._training = Batches()
        self._labels = Batches()  # Labels alone, so that far more rows fit.
        self._validation = Batches()
        self._validation_steps = 0
        self._epochs = 0
        self._steps_in_epoch = 0
        self._running_mean = 0.0
        self._last_good: PendingRecord | None = None
        self._unread: PendingRecord | None = None

    def training_rows(self) -> Rows:
        return self._training.rows(self._structures.get("train"))

    def label_rows(self) -> Rows:
        return self._labels.rows(self._structures.get("train"))

    def validation_rows(self) -> Rows:
        return self._validation.rows(self._structures.get("evaluate"))

    def catch_up(self) -> None:
        if self._unread is not None:
            self._read(self._unread)
            self._unread = None

    def end_epoch(self) -> None:
        self.catch_up()
        self.expected_steps = 0
        self._epochs += 1
        self._steps_in_epoch = 0

    def blame_last_step(self) -> None:
        """Mark the last step as broken. Only a later step could have shown its weights' NaN."""
        if self._last_good is not None and self.broken is None:
            self._blame(self._last_good)

    def interrupted(self) -> None:
        if self.expected_steps or self.validating:
            self._on_interrupt()

    # While the step is traced.

    def begin_step(self, recorder: Recorder) -> None:
        recorder.sent.add(self.queue)
        self._structures[recorder.phase] = with_leaves(recorder.batch, itertools.repeat(""))
        leaves = list(named_leaves("", recorder.batch))
        for name, leaf in leaves:
            if tensors.is_dense(leaf):
                self._keep(recorder, name, leaf, Kind.VALUE)
        if recorder.phase == "train":
            has_batch = all(recorder.holds(self.queue, name) for name, _ in leaves)
            self.can_replay &= bool(leaves) and has_batch and self._may_copy_weights()
            self._keep_weights(recorder)

    def end_step(self, recorder: Recorder) -> None:
        if recorder.phase == "train":
            logs = recorder.logs
            if logs is None:  # `get_metrics_result` would wait for processes that are not watched.
                metrics = self._model.metrics
                logs = {each.name: each.result() for each in metrics if each.name == "loss"}
            if isinstance(logs, Mapping) and "loss" in logs:
                self._keep(recorder, "loss", logs["loss"], Kind.WEIGHT_MEASURE)

    def _keep(self, recorder: Recorder, name: str, value: Any, kind: Kind) -> None:
        try:
            recorder.add(self.queue, name, value, kind)
        except Unrecordable:
            return  # Text, for one. The report says that the data was not checked.

    def _may_copy_weights(self) -> bool:
        model = self._model
        count = model.steps_per_execution
        most = MOST_WEIGHTS if count == 1 else _MOST_WEIGHTS_IN_A_LOOP // count
        size = sum(math.prod(each.shape) for each in model.trainable_variables)
        return size <= most and not tensors.has_peers(model)  # A replay would need all of them.

    def _keep_weights(self, recorder: Recorder) -> None:
        """Record the weights' sum and, for a replay, a copy of the weights and random states."""
        trainable = self._model.trainable_variables
        others = self._model.non_trainable_variables
        values, other_values = recorder.state or ([each.value for each in trainable], others)
        if values:
            if self.can_replay:
                values = [tensors.flattened(values)]
                recorder.add_computed(self.queue, "weights", values[0], Kind.WEIGHT_MEASURE)
            totals = (tensors.total(recorder.detach(value)) for value in values)
            total = functools.reduce(operator.add, totals)
            recorder.add_computed(self.queue, "total", total, Kind.WEIGHT_MEASURE)
        for at, variable in enumerate(others):
            if variable.name == "seed_generator_state":
                self._keep(recorder, f"seed/{at}", other_values[at], Kind.WEIGHT_MEASURE)

    # On the host.

    def _arrive(self, record: PendingRecord) -> None:
        if record.phase == "train":
            if self.expected_steps:
                self.expected_steps -= 1
                self.catch_up()
                self._unread = record
        elif self.validating and (not self._epochs or not self._validation_steps):
            if self._validation.wants(self._validation_steps):
                self._validation.add(self._validation_steps, _batch_of(record))
            self._validation_steps += 1

    def _read(self, record: PendingRecord) -> None:
        if not self.steps:
            self.first_step = record.step
        if not self._epochs or self.steps < _FEWEST_BATCHES:
            if self._training.wants(self.steps):
                self._training.add(self.steps, _batch_of(record))
            if self._labels.wants(self.steps):
                self._labels.add(self.steps, _batch_of(record, inputs=False))
        self.steps += 1
        self._steps_in_epoch += 1
        if self.broken:
            return
        if "total" in record.names and not np.isfinite(record.peek("total")):
            self._blame(self._last_good or record)
            return
        self._last_good = record
        if "loss" in record.names:
            mean = float(record.peek("loss").mean())
            earlier = self._steps_in_epoch - 1
            if math.isfinite(mean):
                self.losses.append(mean + earlier * (mean - self._running_mean))
                self._running_mean = mean
            else:
                self._blame(record)

    def _blame(self, record: PendingRecord) -> None:
        seeds = [name for name in record.names if name.startswith("seed/")]
        self.broken = BrokenStep(
            record.step,
            record.epoch,
            "loss" in record.names and bool(np.isfinite(record.peek("loss")).all()),
            Rows(_batch_of(record), self._structures["train"]),
            record.peek("weights") if "weights" in record.names else None,
            {int(name.removeprefix("seed/")): record.peek(name) for name in seeds},
        )
        self._last_good = None


class Handover(Buffer):
    """Holds nothing, and passes each record on while its tensors are still on the device."""

    def __init__(self, options: Options, receive: Callable[[Any], None]) -> None:
        super().__init__(options)
        self._receive = receive

    def put(self, item: Any) -> None:
        self._receive(item)


def _batch_of(record: PendingRecord, *, inputs: bool = True) -> dict[str, Array]:
    names = (name for name in record.names if name.partition("/")[0] in _BATCH_PARTS)
    return {name: record.peek(name) for name in names if inputs or not is_input(name)}
