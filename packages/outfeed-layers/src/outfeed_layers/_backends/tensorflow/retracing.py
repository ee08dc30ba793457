"""Shows a tap the layers' calls inside a `tf.function` or a dataset that was traced earlier.

A copy of the function is traced and thrown away, so the program computes what it would untapped.
"""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import keras
import tensorflow as tf

from outfeed_layers._backends.interface import Lookout, TraceKey
from outfeed_layers._backends.lookouts import reported, retrace_or_report
from outfeed_layers._compat import tensorflow_functions
from outfeed_layers._compat.overrides import ClassPatch, listening

_KEYS: ContextVar[frozenset[TraceKey] | None] = ContextVar("outfeed_trace_keys", default=None)
_open: list[Lookout] = []  # Their keys hold wherever `_KEYS` is None.
# By function, the keys under which it has been traced, each with the options of the call.
_traced: WeakKeyDictionary[Any, WeakKeyDictionary[TraceKey, set[Any]]] = WeakKeyDictionary()
_traced_datasets: WeakKeyDictionary[Any, WeakSet[TraceKey]] = WeakKeyDictionary()


@contextmanager
def retracing(keys: frozenset[TraceKey]) -> Iterator[None]:
    token = _KEYS.set(keys)
    try:
        with _function_patch() if keys else nullcontext():
            yield
    finally:
        _KEYS.reset(token)


def retracing_elsewhere(lookout: Lookout) -> AbstractContextManager[None]:
    return listening(lookout, _open, [_function_patch(), *_other_patches()])


def may_run(precompiled: Any, layers: list[Any]) -> bool:
    """A concrete function lists the variables that it uses."""
    variables = [weight.value for layer in layers for weight in layer.weights]
    replicas = [replica for each in variables for replica in getattr(each, "values", ())]
    return not set(map(id, variables + replicas)).isdisjoint(map(id, precompiled.variables))


def may_train(precompiled: Any) -> bool:
    """A tape and `tf.gradients` put this word into the names of their operations."""
    return any("gradient" in name for name in tensorflow_functions.operation_names(precompiled))


def _may_use(trace: Any, layers: list[Any]) -> bool:
    """Keras puts a layer's name into the names of its operations, as in `net_1/dense_1/add`."""
    names = "|".join(re.escape(layer.name) for layer in layers)
    scopes = "\n/".join(["", *tensorflow_functions.operation_names(trace)])
    return may_run(trace, layers) or bool(re.search(rf"/({names})(_\d+)*/", scopes))


@functools.cache
def _function_patch() -> ClassPatch:
    return ClassPatch(tensorflow_functions.Function, "__call__", _then_tracing_a_copy)


@functools.cache
def _other_patches() -> list[ClassPatch]:
    return [
        ClassPatch(tensorflow_functions.ConcreteFunction, "__call__", _reported),
        ClassPatch(*tensorflow_functions.BEGIN_ITERATING, _first_tracing_the_pipeline),
        ClassPatch(*tensorflow_functions.NEXT_ELEMENT, _first_tracing_the_pipeline),
    ]


def _then_tracing_a_copy(call: Callable[..., Any]) -> Callable[..., Any]:
    def traced_again(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        keys = frozenset(each.key for each in _open) if (own := _KEYS.get()) is None else own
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
            trace = function.get_concrete_function(*args, **kwargs)  # The one that has just run.
            copy = tensorflow_functions.untraced_copy(function)
            _look_into(trace, lambda: copy.get_concrete_function(*args, **kwargs), keys)
        for key in keys:
            traced.setdefault(key, set()).add(options)
        return result

    plain: Callable[..., Any] = tf.autograph.experimental.do_not_convert(traced_again)
    return plain


def _first_tracing_the_pipeline(iterate: Callable[..., Any]) -> Callable[..., Any]:
    def traced_again(holder: Any) -> Any:
        dataset = tensorflow_functions.dataset_of(holder)
        if dataset is not None and _KEYS.get() is None:
            keys = frozenset(each.key for each in _open)
            traced = _traced_datasets.setdefault(dataset, WeakSet())
            if any(key not in traced for key in keys):
                traced.update(keys)
                for each in tensorflow_functions.pipeline_functions(dataset):
                    again = functools.partial(tensorflow_functions.trace_again, each)
                    _look_into(each.function, again, keys)
        return iterate(holder)

    plain: Callable[..., Any] = tf.autograph.experimental.do_not_convert(traced_again)
    return plain


def _look_into(trace: Any, trace_again: Callable[[], Any], keys: frozenset[TraceKey]) -> None:
    lookouts = list(_open)
    is_in_step = bool(keys - {each.key for each in lookouts})
    if is_in_step or any(_may_use(trace, each.layers()) for each in lookouts):
        retrace_or_report(trace, trace_again, lookouts)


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
    plain: Callable[..., Any] = tf.autograph.experimental.do_not_convert(reported(_open, call))
    return plain
