"""Makes Keras build a recording step for each model that feeds a queue.

A layer does not know its model, so `make_train_function`, `make_test_function` and
`make_predict_function` are overridden on `keras.Model`. A model that feeds no queue still gets
Keras's own functions. To know the epoch, and of steps that go unrecorded, three methods of
`keras.callbacks.CallbackList` are overridden too. All six are put back when the last tap ends,
unless an `OutfeedQueue` has been made for a layer or an optimizer, which may run at any time.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import keras

from outfeed_layers._compat import keras_layers, keras_optimizers
from outfeed_layers._compat.overrides import ClassPatch
from outfeed_layers._queue.state import QueueState
from outfeed_layers._record import Phase
from outfeed_layers._step.feed import Feeder
from outfeed_layers._step.function import KerasStep

FUNCTIONS: dict[Phase, str] = {
    "train": "train_function",
    "evaluate": "test_function",
    "predict": "predict_function",
}


class Leading:
    """A callback that may have to run before the others of a `fit`."""

    def _lead(self, callbacks: list[Any]) -> bool:
        """Take note of the run's own list of callbacks, and say whether to go first in it."""
        raise NotImplementedError


@dataclass
class _ModelState:
    attached: WeakSet[QueueState] = field(default_factory=WeakSet)
    checked: dict[Phase, int] = field(default_factory=dict)  # The generation, by phase.
    warned: int | None = None  # The generation in which unrecorded steps were looked for.


_models: WeakKeyDictionary[Any, _ModelState] = WeakKeyDictionary()
_epochs: WeakKeyDictionary[Any, range] = WeakKeyDictionary()  # Epochs begun, by `CallbackList`.
# Rises whenever a queue or a tap is added or removed. Only then are a model's layers searched.
_generation = 0


def generation() -> int:
    return _generation


def feeders_changed() -> None:
    """Have every model look for its queues again before its next step."""
    global _generation
    _generation += 1


@contextmanager
def keras_overridden() -> Iterator[None]:
    with ExitStack() as stack:
        for patch in _patches():
            stack.enter_context(patch)
        yield


@functools.cache
def override_keras_permanently() -> None:
    for patch in _patches():
        patch.__enter__()


def begin_epoch(model: Any, epoch: int, *, is_first: bool, steps: int | None) -> None:
    """Tell the model's step its epoch. A `fit` that starts late goes on from the earlier steps."""
    if isinstance(step := getattr(model, "train_function", None), KerasStep):
        step.epoch = epoch
        if is_first and epoch > 0:
            step.resume(epoch * steps if steps else keras_optimizers.steps_taken(model))


def attach(model: Any, queue: QueueState) -> None:
    """Wrap the model's step for a queue that cannot be found from its layers."""
    if queue not in queues_of(model):
        _state_of(model).attached.add(queue)
        feeders_changed()


def unwrap(model: Any, queue: QueueState) -> None:
    """Give the model back the functions that it had before it fed this queue."""
    _state_of(model).attached.discard(queue)
    for attribute in FUNCTIONS.values():
        while (
            isinstance(step := getattr(model, attribute, None), KerasStep) and queue in step.known
        ):
            setattr(model, attribute, step.previous)
    feeders_changed()


def queues_of(holder: Any) -> frozenset[QueueState]:
    """The queues that a model or an optimizer feeds. For a queue, that queue itself."""
    if not isinstance(holder, keras.Layer):
        return frozenset(_queues_in(holder))
    attributes = (
        value for layer in keras_layers.all_layers(holder) for value in vars(layer).values()
    )
    found = (queue for value in attributes for queue in _queues_in(value))
    return frozenset([*_state_of(holder).attached, *found])


def _queues_in(value: Any) -> list[QueueState]:
    if isinstance(value, keras.optimizers.LossScaleOptimizer):
        value = value.inner_optimizer
    return value._queue_states() if isinstance(value, Feeder) else []


def _state_of(model: Any) -> _ModelState:
    return _models.setdefault(model, _ModelState())


@functools.cache
def _patches() -> list[ClassPatch]:
    patches = []
    for phase, attribute in FUNCTIONS.items():
        name = f"make_{attribute}"
        trainer = next(base for base in keras.Model.__mro__ if name in vars(base))
        patches.append(ClassPatch(trainer, name, functools.partial(_recording_maker, phase=phase)))
    events: dict[str, Callable[..., None]] = {
        "on_epoch_begin": _begin_epoch,
        "on_train_batch_end": _warn_if_unrecorded,
        "on_test_begin": _begin_validation,
    }
    for name, first in events.items():
        wrap = functools.partial(_preceded, first=first)
        patches.append(ClassPatch(keras.callbacks.CallbackList, name, wrap))
    return patches


def _recording_maker(stock: Callable[..., Any], phase: Phase) -> Callable[..., Any]:
    attribute = FUNCTIONS[phase]

    @functools.wraps(stock)
    def make(self: Any, force: bool = False) -> Any:
        def make_stock() -> Any:
            current = getattr(self, attribute)
            stock(self, force=True)
            function = getattr(self, attribute)
            setattr(self, attribute, current)
            return function

        cached = None if force else getattr(self, attribute)
        checked = _state_of(self).checked
        if cached is None or checked.get(phase) != _generation:
            queues = frozenset(
                queue
                for queue in queues_of(self)
                if phase in queue.options.phases
                or not (queue.observer and queue.observer.on_demand)
            )
            if queues != (cached.known if isinstance(cached, KerasStep) else frozenset()):
                step = KerasStep(self, phase, queues, make_stock, cached) if queues else None
                setattr(self, attribute, step)
                force = False
            checked[phase] = _generation
        if isinstance(step := getattr(self, attribute), KerasStep):
            step.epoch = None
        return stock(self, force=force)

    return make


def _preceded(stock: Callable[..., Any], first: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return stock(*args, **kwargs)

    return method


def _begin_epoch(callbacks: Any, epoch: int, logs: Any = None) -> None:
    members = callbacks.callbacks
    leading = {id(each) for each in members if isinstance(each, Leading) and each._lead(members)}
    members.sort(key=lambda each: id(each) not in leading)

    first = min(_epochs[callbacks].start, epoch) if callbacks in _epochs else epoch
    _epochs[callbacks] = range(first, epoch + 1)
    steps = (callbacks.params or {}).get("steps")
    begin_epoch(keras_layers.model_of(callbacks), epoch, is_first=epoch == first, steps=steps)


def _warn_if_unrecorded(callbacks: Any, batch: int, logs: Any = None) -> None:
    model = keras_layers.model_of(callbacks)
    if not isinstance(model, keras.Model):
        return
    state = _state_of(model)
    if _generation in (state.checked.get("train"), state.warned):
        return
    state.warned = _generation
    step = model.train_function
    for queue in queues_of(model) - (step.known if isinstance(step, KerasStep) else frozenset()):
        is_tap = queue.observer and not queue.observer.on_demand
        if is_tap and "train" in queue.options.phases:
            queue.diagnostics.missed_fit = True
            queue.diagnostics.note_gap(
                "`fit` runs training steps that the tap does not see. Open the tap before "
                "`fit` begins. An override of `make_train_function` has to call `super()`."
            )


def _begin_validation(callbacks: Any, logs: Any = None) -> None:
    model = keras_layers.model_of(callbacks)
    step = getattr(model, "test_function", None)
    if isinstance(step, KerasStep) and (epochs := _epochs.get(callbacks)):
        step.epoch = epochs[-1]
        step.resume(epochs.start * (keras_layers.validation_steps(model) or 0))
