"""`interface.Steps` for TensorFlow.

Keras's own functions average every output over the replicas and keep only an execution's last
step. These are compiled in the same places, XLA innermost, but keep all of the extra outputs.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from outfeed_layers._backends.interface import Build, NewRecorder, RecordingFunction, StepOutputs
from outfeed_layers._backends.tensorflow.loop import looped
from outfeed_layers._compat import keras_tensorflow
from outfeed_layers._record import Phase

_OneStep = Callable[[Any], tuple[Any, StepOutputs]]


def builder(model: Any, phase: Phase, make_stock: Callable[[], Any]) -> Build:
    return functools.partial(_build, model, phase)


def _build(model: Any, phase: Phase, new_recorder: NewRecorder) -> RecordingFunction:
    if phase == "predict":
        return _predict_function(model, _recorded(model.predict_step, new_recorder))
    step = model.train_step if phase == "train" else model.test_step
    return _iterator_function(model, _recorded(step, new_recorder))


def rescue(model: Any, phase: Phase, arguments: tuple[Any, ...], result: Any) -> None:
    """The variables keep their values."""


def _recorded(step: Callable[[Any], Any], new_recorder: NewRecorder) -> _OneStep:
    def recorded(data: Any) -> tuple[Any, StepOutputs]:
        with new_recorder(data) as recorder:
            outputs = step(data)
            return outputs, recorder.finish(outputs)

    return recorded


def _iterator_function(model: Any, step: _OneStep) -> RecordingFunction:
    compiled = _compiled(model, _distributed(model, step, "auto"), xla=model.jit_compile)

    def one_step(data: Any) -> tuple[Any, StepOutputs]:
        logs, extras = compiled(_without_optionals(data))
        return logs, extras

    loop = looped(one_step, model.steps_per_execution)

    def function(iterator: Any) -> tuple[Any, list[StepOutputs]]:
        count = model.steps_per_execution
        if not isinstance(iterator, tf.data.Iterator | tf.distribute.DistributedIterator):
            results = [one_step(data) for data in itertools.islice(iterator, count)]
        elif count > 1 and not model.run_eagerly:
            return loop(iterator)
        else:
            results = []
            while len(results) < count and (data := iterator.get_next_as_optional()).has_value():
                results.append(one_step(data.get_value()))
        if not results:
            raise StopIteration
        return results[-1][0], [extras for _, extras in results]

    return function


def _predict_function(model: Any, step: _OneStep) -> RecordingFunction:
    inner = _compiled(model, step, xla=True) if model.jit_compile else step
    one_step = _distributed(model, lambda data: inner(_without_optionals(data)), "concat")

    def function(batches: list[Any]) -> tuple[Any, list[StepOutputs]]:
        outputs, all_extras = zip(*map(one_step, batches), strict=True)
        if len(outputs) == 1:
            return outputs[0], list(all_extras)
        joined = keras.tree.map_structure(
            lambda *parts: keras_tensorflow.concat([*parts]), *outputs
        )
        return joined, list(all_extras)

    return _compiled(model, function, xla=None)


def _distributed(model: Any, step: _OneStep, reduction: str) -> _OneStep:
    def distributed(data: Any) -> tuple[Any, StepOutputs]:
        strategy = model.distribute_strategy
        layouts: dict[Any, Any] = {}

        def on_replica(data: Any) -> tuple[Any, list[list[Any]]]:
            outputs, extras = step(data)
            # Each replica makes its own layouts. They are equal, so the first is kept.
            for layout in extras:
                layouts.setdefault(layout.queue, layout)
            parts = {layout.queue: tensors for layout, tensors in extras.items()}
            return outputs, [parts[queue] for queue in layouts]

        outputs, parts = strategy.run(on_replica, args=(data,))
        replicas = strategy.experimental_local_results(parts)
        extras = {
            layout: [tensor for replica in replicas for tensor in replica[index]]
            for index, layout in enumerate(layouts.values())
        }
        return keras_tensorflow.reduce_per_replica(outputs, strategy, reduction), extras

    return distributed


def _compiled(model: Any, function: Callable[..., Any], xla: bool | None) -> Callable[..., Any]:
    plain: Callable[..., Any] = tf.autograph.experimental.do_not_convert(function)
    if not model.run_eagerly:
        plain = tf.function(plain, reduce_retracing=True, jit_compile=xla)
    return plain


def _without_optionals(data: Any) -> Any:
    """`tf.data` carries a missing input as an empty Optional."""
    return keras.tree.map_structure(
        lambda item: None if isinstance(item, tf.experimental.Optional) else item, data
    )
