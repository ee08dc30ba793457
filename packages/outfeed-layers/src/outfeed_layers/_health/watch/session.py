"""Watches one `fit`, and hands over what it has seen."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from outfeed_layers._backends import tensors
from outfeed_layers._compat import keras_layers, keras_optimizers
from outfeed_layers._health.evidence.case import Case, Progress
from outfeed_layers._health.evidence.run import Run, describe_layers
from outfeed_layers._health.evidence.settings import learning_rate, weight_penalty
from outfeed_layers._health.watch.monitor import Monitor
from outfeed_layers._health.watch.overview import Overview, Sampling
from outfeed_layers._health.watch.replay import replay
from outfeed_layers._health.watch.trail import Trail
from outfeed_layers._queue.diagnostics import Diagnostics
from outfeed_layers._queue.options import check_options
from outfeed_layers._queue.state import QueueState
from outfeed_layers._step import wiring
from outfeed_layers._step.recorder import Wanted

# Rough costs on a CPU under JAX, in seconds. Only their proportions matter.
_COMPILING_A_VARIABLE = 0.25
_RETURNING_A_SAMPLE = 1e-3
_MEASURING_A_WEIGHT = 5e-9


class Session:
    """The layers are hooked only while a step that looks inside them is traced."""

    def __init__(
        self,
        model: Any,
        params: Mapping[str, Any],
        filters: Any,
        every: int | None,
        on_interrupt: Callable[[], None],
    ) -> None:
        trains = bool(model.trainable_weights) or not model.built
        self.run = Run(
            model.name,
            fixed_loss_scale=getattr(model.optimizer, "loss_scale_factor", None) or 1.0,
            accumulation_steps=keras_optimizers.accumulation_steps(model.optimizer),
            is_frozen=not trains,
            has_hidden_peers=tensors.has_peers(model) and tensors.processes() == 1,
        )
        self.monitor = Monitor(model, on_interrupt)
        self._epoch = 0
        self._executions = 0
        self._model = model
        self._params = params
        self._progress = Progress(is_new=keras_optimizers.steps_taken(model) == 0)
        self._replayed = False
        self._sampling = Sampling(
            every, model.steps_per_execution, self.monitor, _one_function_is_cheaper(model, params)
        )
        self._samples = QueueState(
            check_options(statistics=True, phases="train"),
            schedule=self._sampling,
            diagnostics=Diagnostics(aloud=False),
        )
        wanted = Wanted(trains, weights=trains, weight_gradients=False, extra_gradients=False)
        self._overview = Overview(model, self._samples, filters, wanted)
        self._samples.checks_data = True
        self._samples.open_tap(self._overview)
        self._trail = Trail(model, filters, trains, self.monitor, self._sampling)
        self._queues = self._samples, self.monitor.queue, self._trail.queue
        for queue in self._queues:
            wiring.attach(model, queue)
        with wiring.keras_overridden():
            model.make_train_function()
            model.make_test_function()

    def before_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        steps = self._params.get("steps")
        wiring.begin_epoch(self._model, epoch, is_first=not self._executions, steps=steps)

    @property
    def has_unexamined_break(self) -> bool:
        return self.monitor.broken is not None and not self._replayed

    def before_step(self, batch: int) -> None:
        if len(self._samples.buffer):
            self._collect(wait=False)
        self._executions += 1
        self.monitor.expected_steps = self._model.steps_per_execution
        if not batch:
            self._note_learning_rate()
        steps = self._params.get("steps") or math.inf
        ends_epoch = batch + self._model.steps_per_execution >= steps
        is_last_epoch = self._epoch + 1 == self._params.get("epochs")
        self._sampling.begin_execution(is_last=ends_epoch and is_last_epoch)

    def after_epoch(self, logs: Mapping[str, Any]) -> None:
        self.monitor.end_epoch()
        self._collect(wait=True)
        self._progress.add_epoch(self.monitor.steps or self._executions, logs)

    def case(self, *, ended: bool) -> Case:
        """All that is known so far."""
        keras_layers.sync_state(self._model)
        monitor = self.monitor
        progress = self._progress
        run = self.run
        monitor.catch_up()
        self._collect(wait=True)
        self._note_learning_rate()
        if ended and not monitor.broken and _has_non_finite_weights(self._model):
            monitor.blame_last_step()
        if monitor.broken and not self._replayed:
            self._look_into_broken_step()
        if progress.first_penalty is None:
            progress.first_penalty = weight_penalty(self._model)
        progress.first_step = monitor.first_step
        progress.steps = monitor.steps
        progress.step_losses = monitor.losses
        progress.ended = ended
        run.last_loss = progress.epoch_losses[-1] if progress.epoch_losses else None
        if ended:
            self._overview.report_gaps()
        run.notes = list(self._samples.diagnostics.warnings)
        # An interrupted step, or the end of data of unknown length, begins and does not run.
        if self._executions > monitor.steps + len(progress.epoch_ends) + 1 or (
            ended and self._executions and not monitor.steps
        ):
            run.notes.append(
                f"{self._executions - monitor.steps} of {self._executions} training steps, which "
                "ran in a function that HealthCheck could not wrap. The model overrides "
                "`make_train_function` without calling `super()`, or was compiled during `fit`."
            )
        rows = monitor.training_rows(), monitor.label_rows(), monitor.validation_rows()
        return Case(self._model, run, progress, *rows)

    def close(self) -> None:
        for queue in self._queues:
            queue.close_tap()
            wiring.unwrap(self._model, queue)

    def _note_learning_rate(self) -> None:
        if (rate := learning_rate(self._model)) is not None:
            self._progress.rates.append((self.monitor.steps, rate))

    def _collect(self, *, wait: bool) -> None:
        while (record := self._samples.buffer.take(wait=wait)) is not None:
            if not self.run.layers:
                self.run.layers = describe_layers(self._model, self._overview)
            if not self.monitor.broken or record.step <= self.monitor.broken.step:
                self.run.add(record)

    def _look_into_broken_step(self) -> None:
        """Make the broken step the last sample. Those after it show nothing but NaN."""
        broken = self.monitor.broken
        run = self.run
        assert broken is not None
        self._replayed = True
        run.broken_step = broken.step
        run.broken_batch = broken.batch
        run.has_finite_loss = broken.has_finite_loss
        run.samples = [sample for sample in run.samples if sample.step <= broken.step]
        if run.samples and run.samples[-1].step == broken.step:
            return
        if not self.monitor.can_replay:
            run.broken_sums = self._trail.sums_of(broken.step)
            return
        step = self._model.train_function
        epoch = step.epoch
        self._sampling.request_one()
        expected = self.monitor.expected_steps
        self.monitor.expected_steps = 0
        with step.only_for({self._samples, self.monitor.queue}):
            replay(self._model, broken)
        step.epoch = epoch
        self.monitor.expected_steps = expected
        if (record := self._samples.buffer.take()) is not None:
            record.step = broken.step
            record.epoch = broken.epoch
            run.add(record)


def _one_function_is_cheaper(model: Any, params: Mapping[str, Any]) -> bool:
    """Whether sampling every step of this run costs less than compiling a second step."""
    is_compiled = model.jit_compile and not model.run_eagerly and model.steps_per_execution == 1
    if keras.backend.backend() != "jax" or not is_compiled or not tensors.on_cpu(None):
        return False
    steps = (params.get("steps") or math.inf) * (params.get("epochs") or 1)
    sizes = [math.prod(each.shape) for each in model.trainable_variables]
    sampling = steps * (_RETURNING_A_SAMPLE + _MEASURING_A_WEIGHT * sum(sizes))
    return bool(sampling < _COMPILING_A_VARIABLE * len(sizes))


def _has_non_finite_weights(model: Any) -> bool:
    arrays = (tensors.to_numpy(tensors.capture(each, None)) for each in model.trainable_weights)
    return not all(np.isfinite(array).all() for array in arrays)
