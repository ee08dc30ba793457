"""What the model predicts, in inference mode, for some of the rows that it was given."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from outfeed_layers._backends import tensors
from outfeed_layers._compat import keras_layers
from outfeed_layers._health.evidence.rows import Array, Rows
from outfeed_layers._step import wiring
from outfeed_layers._step.recorder import Recorder, StepInfo

_MOST_ROWS = 1024
_MOST_CALLS = 4
_VALUES_PER_CALL = 2**22  # In the widest layer, unless one batch of training has more.


@dataclass(frozen=True)
class Predictions:
    rows: Rows
    outputs: dict[tuple[Any, ...], Array]  # By their path among the model's outputs.
    masks: dict[tuple[Any, ...], Array]


def predict(model: Any, rows: Rows, batch_size: int, widest: int) -> Predictions | None:
    """`widest` is the most values that a layer gives for one row. The model is left as it was."""
    if rows.part("x") is None:
        return None
    size = min(max(_VALUES_PER_CALL // widest, batch_size), _MOST_ROWS, len(rows))
    if any(each.shape[0] for each in getattr(model, "inputs", None) or ()):
        size = batch_size  # The model takes no other.
    calls = min(len(rows) // size, _MOST_ROWS // size, _MOST_CALLS)
    rows = rows.shuffled(calls * size)
    outputs: dict[tuple[Any, ...], list[Array]] = {}
    masks: dict[tuple[Any, ...], list[Array]] = {}
    plain = functools.partial(_call, model)
    call = tensors.for_few_calls(plain) if model.jit_compile else plain
    values = [variable.value for variable in model.variables]
    for start in range(0, len(rows), size):
        x = keras.tree.map_structure(_as_tensor, rows.take(slice(start, start + size)).part("x"))
        for path, (output, mask) in call(values, x).items():
            outputs.setdefault(path, []).append(_on_host(output).astype(np.float64))
            if mask is not None:
                masks.setdefault(path, []).append(_on_host(mask))
    joined = [{path: np.concatenate(parts) for path, parts in d.items()} for d in (outputs, masks)]
    return Predictions(rows, *joined)


def _call(model: Any, values: list[Any], x: Any) -> dict[tuple[Any, ...], tuple[Any, Any]]:
    """Each dense output with its mask, by its path."""
    silent = Recorder(StepInfo([model], "call"), wiring.queues_of(model), ())
    with (
        warnings.catch_warnings(action="ignore"),
        tensors.aside(),
        tensors.no_gradients(),
        silent.active(),
        keras.StatelessScope(list(zip(model.variables, values, strict=True)), collect_losses=True),
    ):
        outputs = keras.tree.flatten_with_path(model(x, training=False))
    dense = ((path, output) for path, output in outputs if tensors.is_dense(output))
    return {path: (output, keras_layers.mask_of(output)) for path, output in dense}


def _as_tensor(array: Array | None) -> Any:
    return None if array is None else keras.ops.convert_to_tensor(array)


def _on_host(tensor: Any) -> Array:
    return tensors.to_numpy(tensors.capture(tensor, None))
