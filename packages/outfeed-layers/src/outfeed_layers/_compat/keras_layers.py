"""Private parts of `keras.Layer` and `keras.Model`."""

import inspect
from typing import Any, NamedTuple

import keras
from keras.src.backend.common import masking, stateless_scope, symbolic_scope

# The method in which Keras's attention layers have their projected query, key and value.
ATTENTION_METHOD = "_compute_attention"
_ATTENTION_CLASSES = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)


class AttentionInputs(NamedTuple):
    query: Any  # Batch, position, head, feature; like the key and the value.
    key: Any
    value: Any
    mask: Any
    causal: bool


def sublayers(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def all_layers(layer: Any) -> list[Any]:
    return list(layer._flatten_layers())


def never_rematerialise(layer: Any) -> None:
    layer._remat_mode = None


def in_symbolic_scope() -> bool:
    return bool(symbolic_scope.in_symbolic_scope())


def stateless_values() -> list[Any] | None:
    """The values that the innermost `StatelessScope` gives to variables. None outside one."""
    scope = stateless_scope.get_stateless_scope()
    return None if scope is None else list(scope.state_mapping.values())


def copy_mask(source: Any, target: Any) -> None:
    if (mask := masking.get_keras_mask(source)) is not None:
        masking.set_keras_mask(target, mask)


def attention_softmax(layer: Any) -> Any:
    """The softmax that a stock attention layer skips when it takes its fused path, or None."""
    stock = [getattr(each, ATTENTION_METHOD) for each in _ATTENTION_CLASSES]
    is_stock = getattr(type(layer), ATTENTION_METHOD, None) in stock
    return getattr(layer, "_softmax", None) if is_stock else None


def attention_inputs(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AttentionInputs:
    signature = inspect.signature(getattr(type(layer), ATTENTION_METHOD))
    given = signature.bind(layer, *args, **kwargs).arguments
    # Before Keras 3.15 there is no flag, and a causal mask is part of `attention_mask`.
    mask = given.get("attention_mask")
    causal = given.get("use_causal_mask", False)
    return AttentionInputs(given["query"], given["key"], given["value"], mask, causal)


def has_stock_step(model: Any) -> bool:
    return getattr(model.train_step, "__func__", None) is keras.Model.train_step


def has_own_loss(model: Any) -> bool:
    return getattr(type(model), "compute_loss", None) not in (None, keras.Model.compute_loss)


def has_loss(model: Any) -> bool:
    return has_own_loss(model) or getattr(model, "_compile_loss", None) is not None


def compiled_losses(model: Any) -> list[tuple[tuple[Any, ...], Any, float]]:
    """For each output that has a loss: its path among the outputs, the loss, and its weight."""
    flat = getattr(getattr(model, "_compile_loss", None), "_flat_losses", None) or ()
    return [(path, loss, 1.0 if weight is None else weight) for path, loss, weight, _ in flat]


def loss_option(loss: Any, name: str) -> Any:
    """An argument of one of Keras's losses. Not all of them keep it as an attribute."""
    return getattr(loss, "_fn_kwargs", {}).get(name)


def mask_of(tensor: Any) -> Any:
    return masking.get_keras_mask(tensor)


def inference_loss(model: Any, x: Any, y: Any, outputs: Any) -> Any:
    """`compute_loss`, also where an override of it has no `training` argument."""
    return model._compute_loss(x=x, y=y, y_pred=outputs, training=False)


def sync_state(model: Any) -> None:
    """While JAX runs steps, the variables are empty until this is called."""
    for name in ("state_sync", "jax_state_sync"):  # Older versions of Keras use the second.
        if hasattr(model, name):
            return getattr(model, name)()  # type: ignore[no-any-return]


def validation_steps(model: Any) -> int | None:
    """The number of batches in the running `fit`'s validation data, if that is known."""
    return getattr(getattr(model, "_eval_epoch_iterator", None), "num_batches", None)


def model_of(callbacks: Any) -> Any:
    """The model of a `CallbackList`, without the synchronisation that its `model` does."""
    return getattr(callbacks, "_model", None)
