"""One look at a model's activations and gradients, without training."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from outfeed_layers._backends import tensors
from outfeed_layers._compat import keras_layers
from outfeed_layers._errors import OutfeedError
from outfeed_layers._queue.options import check_options
from outfeed_layers._queue.state import QueueState
from outfeed_layers._record import Record
from outfeed_layers._step import wiring
from outfeed_layers._step.call_order import CallOrder
from outfeed_layers._step.names import named_leaves, with_leaves
from outfeed_layers._step.observer import Observer
from outfeed_layers._step.pending import PendingRecord, read_only
from outfeed_layers._step.recorder import Recorder, StepInfo, Wanted
from outfeed_layers._step.selection import Filters, check_layer_filters, check_model

# Small gradients vanish in float16, so they are scaled by the first of these that fits.
_FLOAT16_SCALES = (2.0**12, 2.0**6, 1.0)


def probe(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    filters: Filters = None,
    score: Callable[[Any], Any] | None = None,
    pre_activations: bool = False,
) -> Record:
    """Run one batch in inference mode, and return its activations and gradients.

    Nothing is trained, and the model's weights, metrics and random state stay as they were. The
    model may be frozen, and needs to be compiled only for the gradients of its loss.

    Args:
        model: Any Keras model.
        x: One batch of input: an array or a list of numbers, or a list or dict of those.
        y: The batch's labels. With these, the gradients are those of the model's loss.
        filters: Which layers to record, as in `tap`. None records all.
        score: A function of the model's output, written with `keras.ops` or indexing. With this,
            the gradients are those of the sum of what it returns.
        pre_activations: For a layer with an `activation`, also record that function's input as
            `<name>/pre_activation`.

    Returns:
        A record with the input as `x`, each layer's output under its name, and the model's output
        as `y_pred`. With `y` or `score`, it has `<name>_grad` for `x` and the layers too, unless
        they hold integers. An integer `x` counts as floats if the model's inputs are floats.
        Values in half precision come as float32.

    Raises:
        OutfeedError: If a filter matches no layer that the model calls, if both `y` and `score`
            are given, or if `y` is given and the model has no loss.

    Examples:
        >>> import keras
        >>> from outfeed_layers import probe
        >>> dense = keras.layers.Dense(2, kernel_initializer="ones", name="dense")
        >>> model = keras.Sequential([keras.Input((3,)), dense])
        >>> record = probe(model, keras.ops.ones((1, 3)), score=lambda outputs: outputs[:, 0])
        >>> record["dense"].tolist(), record["x_grad"].tolist()
        ([[3.0, 3.0]], [[1.0, 1.0, 1.0]])
    """
    _check(model, y, score)
    keras_layers.sync_state(model)
    x = _as_tensors(x, getattr(model, "inputs", None), _takes_floats(model))
    y = _as_tensors(y, getattr(model, "outputs", None))
    if not model.built:
        silent = Recorder(StepInfo([model], "call"), wiring.queues_of(model), ())
        with silent.active(), keras.StatelessScope():
            model(x, training=False)

    differentiates = y is not None or score is not None
    wanted = Wanted(differentiates, batch=True, pre_activations=pre_activations)
    has_float16 = any(each.compute_dtype == "float16" for each in keras_layers.all_layers(model))
    for scale in _FLOAT16_SCALES if differentiates and has_float16 else (1.0,):
        record = _run(model, x, y, score, check_layer_filters(filters), wanted, scale)
        if scale == 1 or all(np.isfinite(record[name]).all() for name in record.gradients):
            break
    values = {
        name: _widened(value, scale if name in record.gradients else 1.0)
        for name, value in record.items()
    }
    return Record(
        values, step=0, phase="call", gradients=record.gradients, left_out=record.left_out
    )


def _run(
    model: Any, x: Any, y: Any, score: Any, filters: Any, wanted: Wanted, scale: float
) -> Record:
    queue = QueueState(check_options())
    step = StepInfo([model], "call", whole_backward=True)
    observer = Observer(model, queue, filters, wanted)
    observer.caller = "`probe`"
    queue.open_tap(observer)
    # The model's own queues are known, so that they record nothing of this call.
    recorder = Recorder(step, {queue, *wiring.queues_of(model)}, [queue])
    recorder.batch = {"x": x, "y": y}

    def objective(anchor: Any) -> Any:
        step.anchor = anchor
        inputs = observer.record("x", x, recorder)
        with keras.StatelessScope(collect_losses=True):
            outputs = model(inputs, training=False)
            if y is not None:
                return keras.ops.sum(keras_layers.inference_loss(model, inputs, y, outputs)) * scale
            return _sum_of(score(outputs)) * scale if score else None

    with observer.hooked(), CallOrder([model]).followed(), recorder.active():
        if wanted.gradients:
            tensors.differentiate(objective)
        else:
            objective(None)
        ((layout, parts),) = recorder.finish().items()
    if message := observer.idle_filter("model"):
        raise OutfeedError(message)
    return PendingRecord(layout, parts, 0, "call", None).open()


def _widened(value: Any, scale: float) -> Any:
    if value.dtype.name in ("float16", "bfloat16"):
        value = value.astype(np.float32)
    return read_only(value if scale == 1 else np.asarray(value / scale))


def _check(model: Any, y: Any, score: Any) -> None:
    check_model(model)
    if score is not None and not callable(score):
        raise TypeError(
            f"`score` must be a function, as in `lambda outputs: outputs[:, 3]`, not {score!r}."
        )
    if y is not None and score is not None:
        raise OutfeedError(
            "Pass `y` for the gradients of the loss or `score` for those of a score, not both."
        )
    if y is not None and not keras_layers.has_loss(model):
        raise OutfeedError(
            f"{model.name!r} has no loss to compare its output with `y`. Compile it with one, or "
            "pass `score=lambda outputs: my_loss(y, outputs)` in place of `y`."
        )


def _takes_floats(model: Any) -> bool:
    """Whether the model casts integer inputs, such as pixels, so that they have a gradient."""
    inputs = getattr(model, "inputs", None) or ()
    return bool(inputs) and all(each.dtype == keras.config.floatx() for each in inputs)


def _as_tensors(nest: Any, expected: Any, as_floats: bool = False) -> Any:
    """`expected` lists the model's symbolic tensors, which say what a plain list stands for."""

    def convert(leaf: Any) -> Any:
        leaf = np.array(leaf) if isinstance(leaf, list | tuple) else leaf
        wide = str(getattr(leaf, "dtype", "")) == "float64"  # As `fit` does with NumPy's default.
        tensor = keras.ops.convert_to_tensor(leaf, floatx if wide else None)
        return keras.ops.cast(tensor, floatx) if as_floats else tensor

    floatx = keras.config.floatx()
    if expected and isinstance(nest, list | tuple) and nest:
        if len(expected) == len(nest) > 1:  # One batch for each input.
            return type(nest)(_as_tensors(part, None, as_floats) for part in nest)
        is_row = isinstance(nest[0], np.ndarray) and nest[0].ndim < len(expected[0].shape)
        if (
            len(expected) == 1
            and is_row
            and (len(nest) > 1 or nest[0].shape == expected[0].shape[1:])
        ):
            nest = np.stack(nest)
    return with_leaves(nest, (convert(leaf) for _, leaf in named_leaves("", nest)))


def _sum_of(scores: Any) -> Any:
    parts = keras.tree.flatten(scores)
    if not parts or not all(keras.ops.is_tensor(p) and tensors.differentiable(p) for p in parts):
        raise OutfeedError(
            "`score` must return floating-point tensors, computed from the outputs with "
            f"`keras.ops` or indexing, not {scores!r:.80}."
        )
    return sum(keras.ops.sum(keras.ops.cast(part, "float32")) for part in parts)
