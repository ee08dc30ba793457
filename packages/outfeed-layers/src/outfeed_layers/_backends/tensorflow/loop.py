"""Several steps in one graph execution, with the extra outputs of each."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from outfeed_layers._backends.interface import RecordingFunction


def looped(one_step: Callable[[Any], tuple[Any, Any]], limit: int) -> RecordingFunction:
    """Run up to `limit` steps on an iterator.

    Shapes may change from step to step, so each extra output is gathered as one flat run
    of values and a table of shapes, and cut apart on the host.
    """

    def next_step(iterator: Any) -> tuple[Any, Any]:
        return one_step(iterator.get_next_as_optional().get_value())

    def graph(iterator: Any) -> tuple[Any, Any, Any]:
        # Traced and never run: a loop's variables must be known before its body is traced.
        logs, extras = _function(next_step).get_concrete_function(iterator).structured_outputs

        def body(count: Any, _: Any, runs: Any, shapes: Any, data: Any) -> tuple[Any, ...]:
            logs, extras = one_step(data.get_value())
            parts = tf.nest.flatten(extras)
            return (
                count + 1,
                tf.experimental.Optional.from_value(logs),
                [a.write(count, tf.reshape(p, [-1])) for a, p in zip(runs, parts, strict=True)],
                [a.write(count, tf.shape(p)) for a, p in zip(shapes, parts, strict=True)],
                tf.cond(count + 1 < limit, iterator.get_next_as_optional, lambda: data),
            )

        parts = tf.nest.flatten(extras)
        count, logs, runs, shapes, _ = tf.while_loop(
            lambda count, *rest: tf.logical_and(count < limit, rest[-1].has_value()),
            body,
            (
                tf.constant(0),
                tf.experimental.Optional.empty(
                    tf.nest.map_structure(tf.type_spec_from_value, logs)
                ),
                [_growing_array(part.dtype) for part in parts],
                [_growing_array(tf.int32) for _ in parts],
                iterator.get_next_as_optional(),
            ),
        )
        gathered = iter([(a.concat(), b.concat()) for a, b in zip(runs, shapes, strict=True)])
        return count, logs, {key: [next(gathered) for _ in extras[key]] for key in sorted(extras)}

    compiled = _function(graph)

    def function(iterator: Any) -> tuple[Any, list[Any]]:
        count, logs, gathered = compiled(iterator)
        if not (steps := int(count)):
            raise StopIteration
        cut = {
            key: [_cut(run, shapes, steps) for run, shapes in pairs]
            for key, pairs in gathered.items()
        }
        return logs.get_value(), [
            {key: [values[step] for values in parts] for key, parts in cut.items()}
            for step in range(steps)
        ]

    return function


def _function(function: Callable[..., Any]) -> Any:
    return tf.function(tf.autograph.experimental.do_not_convert(function), reduce_retracing=True)


def _growing_array(dtype: Any) -> Any:
    return tf.TensorArray(dtype, 0, dynamic_size=True, infer_shape=False, element_shape=[None])


def _cut(run: Any, shapes: Any, steps: int) -> list[NDArray[Any]]:
    flat = np.asarray(run)
    table = np.asarray(shapes)
    values = []
    start = 0
    for shape in table.reshape(steps, table.size // steps).tolist():
        end = start + math.prod(shape)
        values.append(flat[start:end].reshape(shape))
        start = end
    return values
