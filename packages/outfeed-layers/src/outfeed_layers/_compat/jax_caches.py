"""A value that is part of the key of each cache in which JAX keeps the traces of functions."""

from typing import Any

import jax
from jax._src import config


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
