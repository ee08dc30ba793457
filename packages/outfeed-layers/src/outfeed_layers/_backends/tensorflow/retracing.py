"""Shows a tap the layers' calls inside a `tf.function` that was traced earlier.

A copy of the function is traced and thrown away, so the program computes what it would untapped.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import keras
import tensorflow as tf

from outfeed_layers._backends.interface import Precompiled, TraceKey
from outfeed_layers._compat import tensorflow_functions
from outfeed_layers._compat.overrides import ClassPatch, listening

_KEYS: ContextVar[frozenset[TraceKey] | None] = ContextVar("outfeed_trace_keys", default=None)
_open: list[tuple[TraceKey, Precompiled]] = []  # Their keys hold wherever `_KEYS` is None.
# By function, the keys under which it has been traced, each with the options of the call.
_traced: WeakKeyDictionary[Any, WeakKeyDictionary[TraceKey, set[Any]]] = WeakKeyDictionary()


@contextmanager
def retracing(keys: frozenset[TraceKey]) -> Iterator[None]:
    token = _KEYS.set(keys)
    try:
        with _function_patch() if keys else nullcontext():
            yield
    finally:
        _KEYS.reset(token)


def retracing_elsewhere(key: TraceKey, on_precompiled: Precompiled) -> AbstractContextManager[None]:
    return listening((key, on_precompiled), _open, [_function_patch(), _concrete_function_patch()])


def may_run(precompiled: Any, layers: list[Any]) -> bool:
    """A concrete function lists the variables that it uses."""
    variables = [weight.value for layer in layers for weight in layer.weights]
    replicas = [replica for each in variables for replica in getattr(each, "values", ())]
    return not set(map(id, variables + replicas)).isdisjoint(map(id, precompiled.variables))


@functools.cache
def _function_patch() -> ClassPatch:
    return ClassPatch(tensorflow_functions.Function, "__call__", _then_tracing_a_copy)


@functools.cache
def _concrete_function_patch() -> ClassPatch:
    return ClassPatch(tensorflow_functions.ConcreteFunction, "__call__", _reported)


def _then_tracing_a_copy(call: Callable[..., Any]) -> Callable[..., Any]:
    def traced_again(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        keys = frozenset(key for key, _ in _open) if (own := _KEYS.get()) is None else own
        # A function from a SavedModel has a subclass, and no Python of its own.
        is_own = type(function) is tensorflow_functions.Function
        if not keys or not is_own or tf.config.functions_run_eagerly():
            return call(function, *args, **kwargs)

        traces = function.experimental_get_tracing_count()
        result = call(function, *args, **kwargs)
        options = _options_of(function, args, kwargs)
        traced = _traced.setdefault(function, WeakKeyDictionary())
        is_new = any(options not in traced.get(key, ()) for key in keys)
        if is_new and function.experimental_get_tracing_count() == traces:
            tensorflow_functions.untraced_copy(function).get_concrete_function(*args, **kwargs)
        for key in keys:
            traced.setdefault(key, set()).add(options)
        return result

    plain: Callable[..., Any] = tf.autograph.experimental.do_not_convert(traced_again)
    return plain


def _options_of(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments that may decide which layers a trace calls."""
    if function.input_signature is not None:
        return ()
    return tuple(
        id(leaf) if callable(leaf) else leaf
        for leaf in tf.nest.flatten((args, kwargs))
        if leaf is None or isinstance(leaf, keras.Layer | int | str)
    )


def _reported(call: Callable[..., Any]) -> Callable[..., Any]:
    def reported(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        for _, report in list(_open):
            report(function)
        return call(function, *args, **kwargs)

    plain: Callable[..., Any] = tf.autograph.experimental.do_not_convert(reported)
    return plain
