"""Shows a tap the layers' calls inside a `tf.function` that was traced earlier.

A copy of the function is traced and thrown away, so the step computes what it would without a tap.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras
import tensorflow as tf

from outfeed_layers._compat import tensorflow_functions
from outfeed_layers._compat.overrides import ClassPatch

# Each function that this thread's step has called, with the layers that it was given.
_CALLED: ContextVar[set[Any] | None] = ContextVar("outfeed_called_functions", default=None)


@contextmanager
def retracing(key: object) -> Iterator[None]:
    token = _CALLED.set(set())
    try:
        with _patch():
            yield
    finally:
        _CALLED.reset(token)


@functools.cache
def _patch() -> ClassPatch:
    return ClassPatch(tensorflow_functions.Function, "__call__", _after_tracing_a_copy)


def _after_tracing_a_copy(call: Callable[..., Any]) -> Callable[..., Any]:
    def traced_again(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        called = _CALLED.get()
        # A function from a SavedModel has a subclass, and no Python of its own.
        is_own = type(function) is tensorflow_functions.Function
        layers = [each for each in (*args, *kwargs.values()) if isinstance(each, keras.Layer)]
        key = function, *map(id, layers)
        if called is not None and is_own and key not in called:
            called.add(key)
            if function.experimental_get_tracing_count() and not tf.config.functions_run_eagerly():
                tensorflow_functions.untraced_copy(function).get_concrete_function(*args, **kwargs)
        return call(function, *args, **kwargs)

    plain: Callable[..., Any] = tf.autograph.experimental.do_not_convert(traced_again)
    return plain
