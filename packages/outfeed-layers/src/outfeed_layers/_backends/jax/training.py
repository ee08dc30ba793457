"""Notices a training loop of the user's own, which ends by assigning its results to the weights.

Such a loop assigns JAX arrays. `load_weights` and `set_weights` assign arrays from the host. Code
that prunes or averages the weights assigns JAX arrays too, so the sign is not certain.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import keras
import numpy as np
from numpy.typing import NDArray

from outfeed_layers._backends.interface import Training
from outfeed_layers._compat import keras_jax, keras_layers
from outfeed_layers._compat.overrides import class_patches

_VALUES_COMPARED = 64


@dataclass(eq=False)
class _Watch:
    variable: Any
    first_values: NDArray[Any] | None
    training: Training


_open_watches: list[_Watch] = []


@contextmanager
def watch_training(weights: list[Any], counter: Any) -> Iterator[Training]:
    training = Training()
    with ExitStack() as stack:
        if weights:
            watch = _Watch(weights[-1], _first_values(weights[-1]), training)
            _open_watches.append(watch)
            stack.callback(_open_watches.remove, watch)
            for patch in class_patches(keras.Variable, "assign", _watched):
                stack.enter_context(patch)
        yield training


def _watched(assign: Callable[..., Any]) -> Callable[..., Any]:
    def watched(variable: Any, value: Any) -> Any:
        result = assign(variable, value)
        if keras_layers.stateless_values() is None:
            for watch in _open_watches:
                if watch.variable is variable and not watch.training.may_have_run:
                    _note_assignment(watch, value)
        return result

    return watched


def _note_assignment(watch: _Watch, value: Any) -> None:
    """`evaluate` and `predict` assign JAX arrays too, but with the values that were there."""
    before = watch.first_values
    watch.first_values = after = _first_values(watch.variable)
    if isinstance(value, jax.Array) and after is not None:
        watch.training.may_have_run = before is None or before.tobytes() != after.tobytes()


def _first_values(variable: Any) -> NDArray[Any] | None:
    if (array := keras_jax.held_array(variable)) is None:
        return None
    return np.asarray(array.addressable_data(0)).flat[:_VALUES_COMPARED]
