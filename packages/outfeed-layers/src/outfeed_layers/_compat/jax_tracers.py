"""Private parts of JAX's tracers."""

from typing import Any

import jax
from jax._src import core
from jax._src.interpreters import ad


def current_trace() -> Any:
    return core.trace_ctx.trace


def at_top_level() -> bool:
    return bool(core.trace_ctx.is_top_level())


def is_differentiated(value: Any) -> bool:
    return isinstance(value, ad.JVPTracer | ad.LinearizeTracer)


def differentiation_of(value: Any) -> Any:
    """An object that identifies the `jax.grad` call in which the value is differentiated."""
    return value._trace


def primal(value: Any) -> Any:
    """The value as the function around `jax.grad` sees it."""
    while is_differentiated(value):
        value = value.primal
    return value


def belongs_to(value: Any, trace: Any) -> bool:
    """Whether the function that `trace` traces may return the value."""
    return not isinstance(value, jax.core.Tracer) or value._trace is trace
