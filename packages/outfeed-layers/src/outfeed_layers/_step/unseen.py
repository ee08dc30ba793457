"""Notices what a tap loses because the model runs or is trained outside its recorded steps."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from outfeed_layers._backends import tensors
from outfeed_layers._backends.interface import Lookout, TraceKey
from outfeed_layers._compat import call_stack, keras_layers
from outfeed_layers._queue.state import QueueState
from outfeed_layers._step import feed, optimizers, trace_keys
from outfeed_layers._step.recorder import Wanted, current_recorder

_TRAINED = (
    "The model was trained during the tap, in steps that the tap did not record. Open the tap "
    "before `fit` begins. A step of your own needs `@recorded(model)`, with `jit=...` if it is "
    "compiled. If you want no records of training, leave 'train' out of `phases`."
)
_UPDATED = (
    "An optimizer updated the model outside a recorded step, so `weights=True` has no record of "
    "that. Call the optimizer inside a function with `@recorded(model)`."
)
_PRECOMPILED = (
    "Code that was compiled ahead of time seems to run the model, and values cannot leave it. That "
    "is a result of `.lower().compile()` or `get_concrete_function()`, TorchScript, an exported "
    "program or any CUDA graph. Call the model itself in a function with `@recorded(model)`, or "
    "leave 'call' out of `phases` if that code does not train."
)


class Unseen:
    """Watches for the length of a tap, and notes each loss as a gap in the queue."""

    def __init__(self, model: Any, queue: QueueState, wanted: Wanted) -> None:
        self._model = model
        self._queue = queue
        self._wanted = wanted
        self._steps_running = 0  # PyTorch's backward pass may be on another thread than its step.
        # By code that was compiled ahead of time, whether it runs the model and trains it.
        self._examined: WeakKeyDictionary[Any, tuple[bool, bool]] = WeakKeyDictionary()
        self._weights: list[Any] | None = None  # None unless training is being watched.
        self._weight_hooks = ExitStack()
        self._had_backward_pass = False
        self._norms: list[tuple[Any, float]] = []  # At a backward pass outside the steps.
        self._was_trained = False

    @contextmanager
    def watching(self, key: TraceKey) -> Iterator[None]:
        phases = self._queue.options.phases
        with ExitStack() as stack:
            if "train" in phases or "call" in phases:
                stack.enter_context(trace_keys.outside_the_steps(self._queue, key))
                lookout = Lookout(key, self._layers, self._note_precompiled)
                stack.enter_context(tensors.retracing_elsewhere(lookout))
            if "train" in phases:
                stack.enter_context(self._weight_hooks)
                self._weights = []
                self._follow_weights()
            if self._wanted.weights:
                stack.enter_context(optimizers.reporting_updates(self._note_update))
            yield
        self._compare_weights()
        if self._has_lost_training() and not self._queue.diagnostics.missed_fit:
            self._queue.diagnostics.note_gap(_TRAINED)

    @contextmanager
    def during_steps(self) -> Iterator[None]:
        self._compare_weights()
        self._steps_running += 1
        try:
            yield
        finally:
            self._steps_running -= 1

    def note_call(self) -> None:
        """A layer is called outside any step."""
        if self._weights is None or self._steps_running:
            return
        if not tensors.tracing() or not self._weights:
            self._follow_weights()
        self._compare_weights()
        if tensors.differentiating_weights():
            self._note_backward_pass()

    def _follow_weights(self) -> None:
        """The model may be built or unfrozen during the tap."""
        weights = self._model.trainable_weights
        if list(map(id, weights)) != list(map(id, self._weights or ())):
            self._weights = weights
            self._weight_hooks.close()
            self._weight_hooks.enter_context(
                tensors.reporting_gradients(weights, self._note_backward_pass)
            )

    def _note_backward_pass(self) -> None:
        if self._steps_running or self._was_trained or call_stack.exporting():
            return
        self._had_backward_pass = True
        if tensors.tracing():  # No Python tells when the trace runs, so do not wait for that.
            self._was_trained = True
            if "call" not in self._queue.options.phases or call_stack.in_callback():
                self._queue.diagnostics.note_gap(_TRAINED)
        elif not self._norms:
            self._norms = [(weight, _norm_of(weight)) for weight in self._weights or ()]

    def _compare_weights(self) -> None:
        """A backward pass was training if the weights have changed since. Others only look."""
        if self._norms and not tensors.tracing():
            before = [norm for _, norm in self._norms]
            now = [_norm_of(weight) for weight, _ in self._norms]
            self._was_trained |= not np.array_equal(before, now, equal_nan=True)
            self._norms = []

    def _has_lost_training(self) -> bool:
        queue = self._queue
        if not (self._was_trained if queue.schedule.steps("train") else self._had_backward_pass):
            return False
        if self._wanted.gradients or self._wanted.weights:
            return True
        # The outputs are all that is wanted, and the forward passes may have been recorded.
        if queue.schedule.steps("call"):
            return "call" not in queue.options.phases
        return not queue.diagnostics.saw_own_step

    def _note_update(self, variables: Sequence[Any]) -> None:
        if self._steps_running or call_stack.exporting():
            return
        if any(id(variable) in self._queue.observer.weight_names for variable in variables):
            self._queue.diagnostics.note_gap(_UPDATED)

    def _layers(self) -> list[Any]:
        return keras_layers.all_layers(self._model)

    def _note_precompiled(self, code: Any) -> None:
        if self._steps_running and current_recorder() is None:  # The step itself.
            return
        if code not in self._examined:
            runs = tensors.may_run(code, self._layers())
            self._examined[code] = runs, runs and tensors.may_train(code)
        runs, trains = self._examined[code]
        if not runs or call_stack.exporting():
            return
        if trains or current_recorder() is not None:
            self._queue.diagnostics.note_gap(_PRECOMPILED)
        elif "call" in self._queue.options.phases:
            feed.note_compiled_call(self._queue, _PRECOMPILED)


def _norm_of(weight: Any) -> float:
    return float(tensors.norm(tensors.capture(weight, tensors.current_scope())))
