"""The callback that drains a queue while the model runs."""

import atexit
import re
import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import keras

from outfeed_layers import _non_finite
from outfeed_layers._backends import tensors
from outfeed_layers._compat.keras_2 import NeedsKeras3
from outfeed_layers._errors import OutfeedError
from outfeed_layers._non_finite import NonFinite
from outfeed_layers._queue.options import OutfeedMode, check_flag
from outfeed_layers._queues import OutfeedQueue, check_queue
from outfeed_layers._record import Phase, Record
from outfeed_layers._sinks import tables
from outfeed_layers._sinks.base import Sink, check_sinks
from outfeed_layers._statistics import Statistics
from outfeed_layers._step import wiring
from outfeed_layers._step.selection import check_model

if TYPE_CHECKING:
    import pandas

_CHECKPOINTS = (keras.callbacks.ModelCheckpoint, keras.callbacks.BackupAndRestore)
_NOT_IN_METRIC_NAMES = re.compile(r"[^\w./ -]")  # MLflow refuses these.

_unfinished: weakref.WeakSet["OutfeedCallback"] = weakref.WeakSet()  # Those in a run, with sinks.


class OutfeedCallback(NeedsKeras3, keras.callbacks.Callback, wiring.Leading):  # type: ignore[misc]
    """Drains a queue, prints a table of its values each epoch, and passes records to sinks.

    A row of a table pools all of the epoch's values, or with `OutfeedMode.LAST` shows the last
    step. `evaluate` and `predict` print one table at their end. Records from before the run go to
    the sinks but not into the tables. If the run is cut short, the sinks get its last records when
    the `tap` ends, or else when Python exits. What could not be recorded is named below the tables.

    Args:
        outfeed_queue: The queue to drain. Two callbacks of one run cannot share it.
        name: The title of the tables.
        sinks: Where every record goes, such as `TensorBoardSink` and `NpzSink`.
        stop_on_nan: Stop training at the first NaN or inf of a training step, and say where it is
            and whether it came with the data. `ModelCheckpoint` and `BackupAndRestore` then keep
            what they saved before. One in validation, `evaluate` or `predict` is only reported.
        verbose: Whether to print the tables.
        logs: Which of each epoch's statistics to add to Keras's `logs`, for `History`, `CSVLogger`
            and the trackers' callbacks: any of "mean", "std", "min", "max", "zero_share",
            "dead_share", "nans" and "infs", or True for all. They are named as in "hidden/std"
            and "val_hidden/std".

    Attributes:
        history: The numbers of every table so far, as a list of `Statistics` in
            `history[phase][name]`. Each entry has its `epoch`.
        non_finite: Where `stop_on_nan` stopped the latest `fit`, or None.

    Examples:
        >>> import keras
        >>> from outfeed_layers import OutfeedCallback, tap
        >>> model = keras.Sequential([keras.layers.Dense(1, name="score")])
        >>> model.compile("sgd", "mse")
        >>> x = keras.ops.ones((4, 1))
        >>> with tap(model, statistics=True) as queue:
        ...     callback = OutfeedCallback(queue, logs="std", verbose=False)
        ...     run = model.fit(x, x, epochs=2, verbose=0, callbacks=[callback])
        >>> sorted(run.history), [entry.epoch for entry in callback.history["train"]["score"]]
        (['loss', 'score/std'], [0, 1])
    """

    def __init__(
        self,
        outfeed_queue: OutfeedQueue,
        name: str = "outfeed",
        *,
        sinks: Sink | Iterable[Sink] = (),
        stop_on_nan: bool = False,
        verbose: bool = True,
        logs: bool | str | Iterable[str] = False,
    ) -> None:
        super().__init__()
        check_queue("outfeed_queue", outfeed_queue)
        if not isinstance(name, str):
            raise TypeError(
                f"`name` must be a string, not {name!r}. Sinks go by keyword, as `sinks=[...]`."
            )
        self.name = name
        self.history: dict[Phase, dict[str, list[Statistics]]] = {}
        self.non_finite: NonFinite | None = None
        self._queue = outfeed_queue._state
        self._sinks = check_sinks(sinks)
        self._stop_on_nan = check_flag("stop_on_nan", stop_on_nan)
        self._verbose = verbose
        self._logged = tables.check_columns("logs", logs)
        self._totals = tables.Totals()
        self._newest: dict[Phase, Record] = {}
        self._fitting = False
        self._gaps_passed_on = 0
        self._reported: set[str] = set()  # The kinds of harmless NaN that this run has reported.
        self._saw_gradients = False  # Since the last step began.
        self._siblings: list[Any] = []  # The run's own list of callbacks.
        self._withheld: list[Any] = []
        if stop_on_nan:
            self._queue.checks_data = True
            # Having this hook at all makes Keras wait for the device after every step.
            self.on_train_batch_end = self._check_step

    def to_frame(self) -> "pandas.DataFrame":
        """The `history` as a pandas table, with one row for each phase, epoch and name."""
        rows = [
            ((phase, summary.epoch, name), summary)
            for phase, names in self.history.items()
            for name, summaries in names.items()
            for summary in summaries
        ]
        return tables.to_frame(("phase", "epoch", "name"), rows, self._queue.diagnostics.left_out)

    def set_model(self, model: Any) -> None:
        check_model(model)
        super().set_model(model)
        if self._queue.closed:
            raise OutfeedError(
                f"The queue of OutfeedCallback {self.name!r} belongs to a `tap` that has ended. "
                "Run the model inside the `with tap(...)` block."
            )
        wiring.attach(model, self._queue)
        self._fitting = False

    def on_train_begin(self, logs: Any = None) -> None:
        if self._stop_on_nan:
            self._check_that_it_can_stop()
        self._siblings += self._withheld
        self._withheld = []
        self._begin()
        self._fitting = True
        self.non_finite = None

    def on_test_begin(self, logs: Any = None) -> None:
        if self._fitting:
            self._drain(wait=True)
        else:
            self._begin()

    def on_predict_begin(self, logs: Any = None) -> None:
        self._begin()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._drain(wait=False)
        self._saw_gradients = False

    on_test_batch_begin = on_predict_batch_begin = on_train_batch_begin

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        summaries = self._report(f"{self.name}, epoch {epoch + 1}", epoch)
        if self._stop_on_nan:
            self._check_weights()
        phases: dict[Phase, str] = {"train": "", "evaluate": "val_"}
        for phase, prefix in phases.items() if logs is not None else ():
            for name, summary in summaries.get(phase, {}).items():
                key = prefix + _NOT_IN_METRIC_NAMES.sub(".", name)
                logs.update(
                    {f"{key}/{column}": getattr(summary, column) for column in self._logged}
                )
        for sink in self._sinks:
            sink.flush()

    def on_train_end(self, logs: Any = None) -> None:
        self._fitting = False
        self._close_sinks()

    def on_test_end(self, logs: Any = None) -> None:
        if not self._fitting:
            self.on_predict_end()

    def on_predict_end(self, logs: Any = None) -> None:
        self._report(self.name, None)
        self._close_sinks()

    def _lead(self, callbacks: list[Any]) -> bool:
        self._siblings = callbacks
        return self._stop_on_nan or bool(self._logged)

    def _begin(self) -> None:
        other = self._queue.reader() if self._queue.reader else None
        self._queue.reader = weakref.ref(self)
        # Keras gives all the callbacks of one run the same `params`.
        if other is not None and other is not self and self.params and other.params is self.params:
            raise OutfeedError(
                f"The OutfeedCallbacks {other.name!r} and {self.name!r} have the same queue, so "
                "each would miss the records that the other takes. Use one callback with all the "
                "sinks, or give each a queue of its own."
            )
        self._write_unread()
        self._totals = tables.Totals()
        self._newest = {}
        self._reported = set()
        if self._sinks:
            _unfinished.add(self)

    def _store_rest(self) -> None:
        """Complete the sinks after a run that was cut short, of which Keras tells no callback."""
        if self in _unfinished:
            for record in self._newest.values():
                self._write(record)
            self._newest = {}
            self._write_unread()
            self._pass_on_gaps()
            self._close_sinks()

    def _pass_on_gaps(self) -> None:
        """Raising here would cost the user the run, so the sinks' readers are told instead."""
        gaps = self._queue.diagnostics.gaps
        for reason in gaps[self._gaps_passed_on :]:
            for sink in self._sinks:
                sink.note_gap(reason)
        self._gaps_passed_on = len(gaps)

    def _write_unread(self) -> None:
        while (record := self._queue.buffer.take()) is not None:
            self._write(record)

    def _drain(self, *, wait: bool) -> None:
        while (record := self._queue.buffer.take(wait=wait)) is not None:
            if self._stop_on_nan and not (self._fitting and self.non_finite):
                self._check_record(record)
            if self._queue.options.outfeed_mode is OutfeedMode.LAST:
                self._newest[record.phase] = record
            else:
                self._use(record)
        self._pass_on_gaps()

    def _use(self, record: Record) -> None:
        self._totals.add(record)
        self._write(record)

    def _write(self, record: Record) -> None:
        for sink in self._sinks:
            sink.write(record)

    def _report(self, title: str, epoch: int | None) -> dict[Phase, dict[str, Statistics]]:
        self._drain(wait=True)
        for record in self._newest.values():
            self._use(record)
        totals = self._totals
        self._totals = tables.Totals()
        self._newest = {}
        summaries = totals.pooled()
        texts = []
        for phase, names in summaries.items():
            for name, summary in names.items():
                entry = replace(summary, epoch=epoch)
                self.history.setdefault(phase, {}).setdefault(name, []).append(entry)
            count = totals.steps[phase]
            heading = f"{title}, {phase} ({count} step{'s' if count > 1 else ''})"
            texts.append(tables.format_table(heading, names))
        if self._verbose:
            texts += self._queue.diagnostics.left_out if texts else ()
            nothing = f"{title}: no records. {self._queue.why_empty() or ''}".rstrip()
            tables.print_beside_progress_bar(self.params, "\n".join(texts) or nothing)
        return summaries

    def _close_sinks(self) -> None:
        _unfinished.discard(self)
        for sink in self._sinks:
            sink.close()

    # Stopping at a NaN.

    def _check_that_it_can_stop(self) -> None:
        options = self._queue.options
        count = self.model.steps_per_execution
        if "train" not in options.phases:
            raise OutfeedError(
                "`stop_on_nan` watches training steps, and the queue keeps only the phases "
                f"{list(options.phases)}. Add 'train' to `phases`."
            )
        if options.outfeed_mode is OutfeedMode.LAST and count > 1:
            raise OutfeedError(
                f"With OutfeedMode.LAST the queue keeps one of the {count} steps of each "
                "execution, so `stop_on_nan` would name the wrong step. Use OutfeedMode.ALL, which "
                "the callback keeps drained."
            )
        if tensors.processes() > 1 and not options.statistics:
            raise OutfeedError(
                "Each process sees only its own part of the values, so with `stop_on_nan` one "
                "could stop while the others wait for it. Use `statistics=True`, which all share."
            )

    def _check_step(self, batch: int, logs: Any = None) -> None:
        self._drain(wait=True)
        checkpoints = (each for each in self._siblings if isinstance(each, _CHECKPOINTS))
        if not self._saw_gradients and any(isinstance(c.save_freq, int) for c in checkpoints):
            self._check_weights()

    def _check_record(self, record: Record) -> None:
        self._saw_gradients |= bool(record.gradients)
        found = _non_finite.first_non_finite(record)
        if record.phase != "train":
            if found:
                self._note_once("elsewhere", f"{record.phase} {found}.{self._sampling_note()}")
        elif found or _non_finite.faulty_data(record):
            if reason := _non_finite.reason_to_stop(record, found, self.model):
                finite = (
                    " The batch itself was finite." if record._data and not reason.in_data else ""
                )
                self._stop(reason, f"{reason}.{finite}{self._sampling_note()}")
            elif found:
                self._note_once("harmless", f"{found}. It reached no weight, so training goes on.")

    def _check_weights(self) -> None:
        """Stop for a NaN that no record showed, before a checkpoint saves the weights."""
        step = self._queue.schedule.steps("train") - 1
        if not self.non_finite and (found := _non_finite.first_non_finite_weight(self.model, step)):
            advice = "To see where it begins, tap every step of all layers with `gradients=True`."
            self._stop(found, f"step {step}: {found.name!r} is not finite. {advice}")

    def _stop(self, found: NonFinite, where: str) -> None:
        self.non_finite = found
        self.model.stop_training = True
        # Keras ends the epoch as usual, which would save these weights and delete the backup.
        self._withheld = [each for each in self._siblings if isinstance(each, _CHECKPOINTS)]
        self._siblings[:] = [each for each in self._siblings if each not in self._withheld]
        kept = " The checkpoints keep what they saved before." if self._withheld else ""
        tables.print_beside_progress_bar(
            self.params, f"{self.name}: training stopped at {where}{kept}"
        )

    def _note_once(self, topic: str, text: str) -> None:
        if topic not in self._reported:
            self._reported.add(topic)
            tables.print_beside_progress_bar(self.params, f"{self.name}: {text}")

    def _sampling_note(self) -> str:
        every = self._queue.options.every
        note = f" With every={every}, it may have begun in an earlier step and another layer."
        return " ".join([note if every > 1 else "", *self._queue.diagnostics.left_out])


@atexit.register
def _store_all() -> None:
    """A queue that layers feed has no `with` block whose end could complete the sinks."""
    for callback in list(_unfinished):
        callback._store_rest()
