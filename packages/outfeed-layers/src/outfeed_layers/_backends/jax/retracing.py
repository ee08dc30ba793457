"""Shows a tap the layers' calls inside a function that JAX has traced or compiled earlier."""

import functools
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax

from outfeed_layers._backends.interface import Precompiled, TraceKey
from outfeed_layers._compat import jax_caches
from outfeed_layers._compat.overrides import ClassPatch

_CACHE_KEY = jax_caches.new_cache_key(frozenset())
_lock = threading.Lock()
_open: list[tuple[TraceKey, Precompiled]] = []


def retracing(keys: frozenset[TraceKey]) -> AbstractContextManager[None]:
    context: AbstractContextManager[None] = _CACHE_KEY(keys)
    return context


@contextmanager
def retracing_elsewhere(key: TraceKey, on_precompiled: Precompiled) -> Iterator[None]:
    entry = key, on_precompiled
    _change_open(_open.append, entry)
    try:
        with _patch():
            yield
    finally:
        _change_open(_open.remove, entry)


def may_run(precompiled: Any, layers: list[Any]) -> bool:
    """Keras puts a layer's name into the names of its operations, as in `jvp(net)/dense/add`."""
    names = "|".join(re.escape(layer.name) for layer in layers)
    text = precompiled.as_text()
    return text is None or bool(re.search(rf'op_name="[^"]*(/|(?<!jit)\()({names})[/)]', text))


def _change_open(change: Callable[[Any], None], entry: tuple[TraceKey, Precompiled]) -> None:
    with _lock:
        change(entry)
        jax_caches.set_for_all_threads(_CACHE_KEY, frozenset(key for key, _ in _open))


@functools.cache
def _patch() -> ClassPatch:
    return ClassPatch(jax.stages.Compiled, "__call__", _reported)


def _reported(call: Callable[..., Any]) -> Callable[..., Any]:
    def reported(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        for _, report in list(_open):
            report(function)
        return call(function, *args, **kwargs)

    return reported
