"""Private parts of the caches in which JAX keeps the traces of functions."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from jax._src import ad_checkpoint, core

from outfeed_layers._compat.overrides import ClassPatch


def all_bypassed() -> AbstractContextManager[None]:
    """The named axes are part of every cache's key, so this adds one that nothing uses."""
    context: AbstractContextManager[None] = core.extend_axis_env_nd([(object(), 1)])
    return context


@functools.cache
def remat_bypassed() -> AbstractContextManager[None]:
    return ClassPatch(ad_checkpoint, "_trace_to_jaxpr", _as_new_function)


def _as_new_function(trace: Callable[..., Any]) -> Callable[..., Any]:
    def uncached(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return trace(functools.partial(function), *args, **kwargs)

    return uncached
