"""The caches in which JAX keeps the traces of functions, and a value in the key of each."""

from collections.abc import Iterator
from typing import Any

import jax
from jax._src import config, core, pjit
from jax._src.interpreters import ad

# Modules, each with the name of one of its functions.
FIND_TRACE = pjit, "_infer_params"  # Gives a jitted function's trace, and makes it if need be.
RUN_TRACE = pjit, "_pjit_call_impl_python"  # Runs a trace, and compiles it if need be.
DIFFERENTIATE = ad, "linearize"  # Runs the forward pass of `jax.grad` and `jax.vjp`.


class _WithKey:
    """Stands in for one of the settings that JAX before 0.7.2 lists in its caches' keys."""

    def __init__(self, setting: Any, key: Any) -> None:
        self._setting = setting
        self._key = key

    @property
    def value(self) -> tuple[Any, Any]:
        return self._setting.value, self._key.value

    def __getattr__(self, name: str) -> Any:
        return getattr(self._setting, name)


def new_cache_key(default: object) -> Any:
    """Call the result with a value, for a context in which this thread has that value."""
    if hasattr(jax, "make_user_context"):
        return jax.make_user_context(default)
    key = config.State("outfeed_cache_key", default, "", include_in_jit_key=True)
    # Nothing but those keys reads this setting.
    vars(config)["mesh_context_manager"] = _WithKey(config.mesh_context_manager, key)
    return key


def set_for_all_threads(key: Any, value: object) -> None:
    """A user context has no `set_global` of its own up to JAX 0.10.0."""
    (key if hasattr(key, "set_global") else key._obj).set_global(value)


def jaxpr_in(found: Any) -> Any:
    """Takes the result of `FIND_TRACE`."""
    return found[0].params["jaxpr"]


def equations(jaxpr: Any) -> Iterator[Any]:
    """At any depth."""
    waiting = [getattr(jaxpr, "jaxpr", jaxpr)]
    seen = set()
    while waiting:
        if id(each := waiting.pop()) not in seen:
            seen.add(id(each))
            yield from each.eqns
            waiting += core.subjaxprs(each)
