"""Private parts of Keras's JAX trainer."""

from collections.abc import Callable
from typing import Any

import jax
import keras
from keras.src.trainers.data_adapters import data_adapter_utils

from outfeed_layers._compat import keras_layers
from outfeed_layers._record import Phase

_STATE = (
    "trainable_variables",
    "non_trainable_variables",
    "optimizer_variables",
    "metrics_variables",
)
_STATE_PARTS = {"train": (0, 1, 2, 3), "evaluate": (0, 1, 3), "predict": (0, 1)}

# From Keras 3.16 on, the iterator gives all the batches of one execution together.
STACKS_BATCHES = hasattr(data_adapter_utils, "PartialBatchList")


def stock_step(model: Any, phase: Phase) -> Callable[[Any, Any], tuple[Any, Any]]:
    """The step that Keras would compile, `(state, batch) -> (outputs, state)`."""

    def predict_step(state: Any, data: Any) -> tuple[Any, Any]:
        outputs, non_trainable = model.predict_step(state, data)
        return outputs, (state[0], non_trainable)

    return {"train": model.train_step, "evaluate": model.test_step}.get(phase, predict_step)  # type: ignore[no-any-return]


def out_shardings(model: Any, phase: Phase) -> Any:
    """What Keras compiles the step with. In Keras 3.10, the step itself constrains its state."""
    if keras.distribution.distribution() is None or not hasattr(model, "_get_state_sharding_spec"):
        return None
    shardings = model._get_state_sharding_spec()
    return None, tuple(shardings[part] for part in _STATE_PARTS[phase])


def is_batch_list(data: Any) -> bool:
    """Whether `data` lists batches of unequal shapes, instead of stacking equal ones."""
    return isinstance(data, data_adapter_utils.PartialBatchList)


def held_array(variable: Any) -> Any:
    """The variable's array. None while a step has taken it, or if it was donated or is traced."""
    array = variable._value
    is_concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    return array if is_concrete and not array.is_deleted() else None


def restore_state(model: Any, phase: Phase, state: Any) -> None:
    """Put the values back into the variables, which Keras empties while it runs steps."""
    model._jax_state = dict(zip((_STATE[part] for part in _STATE_PARTS[phase]), state, strict=True))
    model._jax_state_synced = False
    keras_layers.sync_state(model)
