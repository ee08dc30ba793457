"""Private parts of the caches in which JAX keeps the traces of functions."""

from collections.abc import Hashable
from contextlib import AbstractContextManager

from jax._src import core


def kept_apart(key: Hashable) -> AbstractContextManager[None]:
    """Reuse only the traces that were made under an equal `key`.

    The named axes are part of every cache's key, so this adds an axis that nothing uses.
    """
    context: AbstractContextManager[None] = core.extend_axis_env_nd([(key, 1)])
    return context
