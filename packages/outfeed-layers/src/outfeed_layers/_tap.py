"""Records a model's layers without changing the model."""

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NoReturn

import keras

from outfeed_layers._backends import tensors
from outfeed_layers._errors import OutfeedError
from outfeed_layers._queue.options import DEFAULT_MAX_BYTES, OutfeedMode, Overflow, check_flag
from outfeed_layers._queues import NEEDS_WITH, OutfeedQueue
from outfeed_layers._step import wiring
from outfeed_layers._step.observer import Observer
from outfeed_layers._step.recorder import Wanted
from outfeed_layers._step.selection import Filters, check_layer_filters, check_model


def tap(
    model: keras.Model,
    filters: Filters = None,
    *,
    gradients: bool = False,
    statistics: bool = False,
    batch: bool = False,
    weights: bool = False,
    pre_activations: bool = False,
    outfeed_mode: OutfeedMode | str = OutfeedMode.ALL,
    phases: str | Iterable[str] | None = None,
    every: int = 1,
    max_bytes: int = DEFAULT_MAX_BYTES,
    overflow: Overflow = "error",
) -> AbstractContextManager[OutfeedQueue]:
    """Record the outputs of a model's layers for the length of a `with` block.

    On exit the model is as it was, and the queue can still be read. Taps may overlap. A tap on a
    part of a model, such as its backbone, records while the whole model runs.

    Args:
        model: Any Keras model, compiled or not, with layers at any depth.
        filters: Which layers to tap: one filter, a list of them, or None for all. A string takes
            the layers whose names contain it, so "dense_1" takes "dense_10" too. A compiled
            pattern is searched for in the name, as in `re.compile("dense_1$")`. With a "/", either
            is looked for in the layer's path. A layer takes itself, a class its instances, and a
            function the layers for which it returns True.
        gradients: In training, also record `<name>_grad`, the loss's gradient at the output.
        statistics: Record each tensor's `Statistics` in place of its values.
        batch: Also record the step's `x`, `y` and `sample_weight`, as far as it has them, and the
            model's output as `y_pred`.
        weights: In training, also record `<name>/<weight>_grad`, `_grad_norm`, `_norm` and
            `_update_ratio` for each trainable weight of the tapped layers.
        pre_activations: For a layer with an `activation`, also record that function's input as
            `<name>/pre_activation`.
        outfeed_mode: `OutfeedMode.ALL` keeps every record, `LAST` only the newest.
        phases: Which of "train", "evaluate", "predict" and "call" to record. None is all.
        every: Keep steps 0, `every`, 2 × `every` and so on of each phase.
        max_bytes: The most host memory that unread records may take.
        overflow: Past `max_bytes`, raise an "error" or "drop" the oldest records.

    Raises:
        OutfeedError: If a filter matches no layer that can be recorded.

    Examples:
        >>> import keras
        >>> from outfeed_layers import tap
        >>> model = keras.Sequential([keras.layers.Dense(3, name="hidden"), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> with tap(model, "hidden", gradients=True) as queue:
        ...     _ = model.train_on_batch(keras.ops.ones((4, 2)), keras.ops.ones((4, 1)))
        >>> list(queue)
        [Record(step=0, phase='train', names=['hidden', 'hidden_grad'])]
    """
    check_model(model)
    queue = _TapQueue(
        outfeed_mode,
        statistics=statistics,
        phases=phases,
        every=every,
        max_bytes=max_bytes,
        overflow=overflow,
    )
    wanted = Wanted(
        check_flag("gradients", gradients),
        check_flag("batch", batch),
        check_flag("weights", weights),
        check_flag("pre_activations", pre_activations),
    )
    if (gradients or weights) and "train" not in queue._state.options.phases:
        raise OutfeedError("Only training computes gradients. Add 'train' to `phases`.")
    return _Block(model, Observer(model, queue._state, check_layer_filters(filters), wanted), queue)


class _TapQueue(OutfeedQueue):
    def _announce(self) -> None:
        """Keras is overridden only for the length of the `with` block."""


class _Block(AbstractContextManager[OutfeedQueue]):
    """What `tap` returns. If it is used as the queue, its errors say how to get the queue."""

    def __init__(self, model: Any, observer: Observer, queue: OutfeedQueue) -> None:
        self._model = model
        self._observer = observer
        self._queue = queue
        self._entered = False
        self._overrides = ExitStack()

    def __enter__(self) -> OutfeedQueue:
        if self._entered:
            raise OutfeedError("A `tap` serves one `with` block. Call `tap` again for another.")
        self._entered = True
        try:
            self._overrides.enter_context(wiring.keras_overridden())
            self._observer.hook()
            self._queue._state.open_tap(self._observer, empty=not self._observer.layers)
            wiring.feeders_changed()
            if not tensors.tracing():
                self._overrides.enter_context(self._observer.watching_outside())
        except BaseException:
            self._detach(*sys.exc_info())
            raise
        return self._queue

    def __exit__(self, *error: Any) -> None:
        self._detach(*error)
        reader = self._queue._state.reader
        if callback := reader and reader():
            callback._store_rest()
        if error[0] is None:
            self._observer.report_gaps()
        if callback:
            callback._pass_on_gaps()

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"The result of `tap` has no {name!r}. {NEEDS_WITH}")

    def __iter__(self) -> NoReturn:
        raise TypeError(f"The result of `tap` holds no records. {NEEDS_WITH}")

    def __repr__(self) -> str:
        return "<the result of `tap`>"

    def _detach(self, *error: Any) -> None:
        self._observer.unhook()
        self._queue._state.close_tap()
        wiring.unwrap(self._model, self._queue._state)
        self._overrides.__exit__(*error)
