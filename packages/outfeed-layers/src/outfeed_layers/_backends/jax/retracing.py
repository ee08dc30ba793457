"""Shows a tap the layers' calls inside a function that JAX has traced or compiled earlier.

A new cache key sends each jitted function's next call through Python. The call gets the trace and
the compiled code that it would get untapped. A second trace, under the new key, is thrown away.
"""

import functools
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax

from outfeed_layers._backends.interface import Lookout, TraceKey
from outfeed_layers._backends.lookouts import reported, retrace_or_report
from outfeed_layers._compat import jax_caches
from outfeed_layers._compat.overrides import ClassPatch


class _Contents(NamedTuple):
    scopes: str  # The names of a trace's operations, one to a line.
    shapes: frozenset[tuple[int, ...]]  # Of the arrays that they read.


_CACHE_KEY = jax_caches.new_cache_key(frozenset())
_IN_GRADIENT = TraceKey()
_lock = threading.Lock()
_open: list[Lookout] = []
_contents: WeakKeyDictionary[Any, _Contents] = WeakKeyDictionary()  # By jaxpr.


@contextmanager
def retracing(keys: frozenset[TraceKey]) -> Iterator[None]:
    with _CACHE_KEY(keys), _as_untapped() if keys else nullcontext():
        yield


@contextmanager
def retracing_elsewhere(lookout: Lookout) -> Iterator[None]:
    with _as_untapped(), _gradient_patch(), _compiled_patch():
        _change_open(_open.append, lookout)
        try:
            yield
        finally:
            _change_open(_open.remove, lookout)


def may_run(precompiled: Any, layers: list[Any]) -> bool:
    """Keras puts a layer's name into the names of its operations, as in `jvp(net)/dense/add`."""
    names = "|".join(re.escape(layer.name) for layer in layers)
    scopes = _scopes_of(precompiled)
    return scopes is None or bool(re.search(rf"(/|(?<!jit)\()({names})[/)]", scopes))


def may_train(precompiled: Any) -> bool:
    scopes = _scopes_of(precompiled)
    return scopes is None or "transpose(" in scopes


def _scopes_of(precompiled: Any) -> str | None:
    if not isinstance(precompiled, jax.stages.Compiled):
        return _contents_of(precompiled).scopes
    text = precompiled.as_text()
    return None if text is None else "\n".join(re.findall(r'op_name="([^"]*)', text))


def _contents_of(jaxpr: Any) -> _Contents:
    if jaxpr not in _contents:
        equations = list(jax_caches.equations(jaxpr))
        scopes = {f"/{each.source_info.name_stack}/" for each in equations}
        types = (variable.aval for each in equations for variable in each.invars)
        shapes = frozenset(getattr(each, "shape", ()) for each in types)
        _contents[jaxpr] = _Contents("\n".join(scopes), shapes - {()})
    return _contents[jaxpr]


def _may_use(jaxpr: Any, layers: list[Any]) -> bool:
    """`stateless_call` and the optimizers leave no layer's name, but read weights."""
    shapes = {tuple(weight.shape) for weight in layers[0].weights}
    return not shapes.isdisjoint(_contents_of(jaxpr).shapes) or may_run(jaxpr, layers)


def _change_open(change: Callable[[Lookout], None], lookout: Lookout) -> None:
    with _lock:
        change(lookout)
        jax_caches.set_for_all_threads(_CACHE_KEY, frozenset(each.key for each in _open))


@contextmanager
def _as_untapped() -> Iterator[None]:
    with _trace_patch(), _run_patch():
        yield


@functools.cache
def _run_patch() -> ClassPatch:
    return ClassPatch(*jax_caches.RUN_TRACE, _under_no_key)


@functools.cache
def _trace_patch() -> ClassPatch:
    return ClassPatch(*jax_caches.FIND_TRACE, _then_tracing_again)


@functools.cache
def _gradient_patch() -> ClassPatch:
    return ClassPatch(*jax_caches.DIFFERENTIATE, _under_another_key)


@functools.cache
def _compiled_patch() -> ClassPatch:
    return ClassPatch(jax.stages.Compiled, "__call__", functools.partial(reported, _open))


def _then_tracing_again(find: Callable[..., Any]) -> Callable[..., Any]:
    def traced_again(*args: Any, **kwargs: Any) -> Any:
        if not (keys := _CACHE_KEY.value):
            return find(*args, **kwargs)
        with _CACHE_KEY(frozenset()):
            found = find(*args, **kwargs)
        jaxpr = jax_caches.jaxpr_in(found)
        lookouts = list(_open)
        is_in_step = bool(keys - {_IN_GRADIENT, *(each.key for each in lookouts)})
        if is_in_step or any(_may_use(jaxpr, each.layers()) for each in lookouts):
            retrace_or_report(jaxpr, lambda: find(*args, **kwargs), lookouts)
        return found

    return traced_again


def _under_no_key(run: Callable[..., Any]) -> Callable[..., Any]:
    """A second compilation would fail if `fit` has since donated a constant of the trace."""

    def unkeyed(*args: Any, **kwargs: Any) -> Any:
        with _CACHE_KEY(frozenset()):
            return run(*args, **kwargs)

    return unkeyed


def _under_another_key(differentiate: Callable[..., Any]) -> Callable[..., Any]:
    """Otherwise a function that was first only called could go on to train unseen."""

    def keyed(*args: Any, **kwargs: Any) -> Any:
        keys = _CACHE_KEY.value
        is_outside = any(each.key in keys for each in list(_open))
        with _CACHE_KEY(keys | {_IN_GRADIENT}) if is_outside else nullcontext():
            return differentiate(*args, **kwargs)

    return keyed
