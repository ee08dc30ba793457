"""Watches backward passes, through `GradientTape` and an identity that reports its gradient."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from outfeed_layers._backends.interface import Guard, Report
from outfeed_layers._compat import keras_layers, keras_tensorflow
from outfeed_layers._compat.overrides import class_patches, listening

# Keeps the gradient at a probability that has underflowed finite, even when it is scaled.
_SMALLEST_SLOPE = 1e-30
_BACKWARD_PASS: ContextVar[object] = ContextVar("outfeed_backward_pass", default=None)
_listeners: list[tuple[set[int], Callable[[], None]]] = []  # Each with the ids of its weights.


def backward_pass_patches() -> list[AbstractContextManager[None]]:
    return [*class_patches(tf.GradientTape, "gradient", _as_one_pass)]


def reporting_gradients(
    weights: list[Any], report: Callable[[], None]
) -> AbstractContextManager[None]:
    ids = {id(each) for weight in weights for each in (weight, weight.value)}
    return listening((ids, report), _listeners, backward_pass_patches())


def _as_one_pass(gradient: Callable[..., Any]) -> Callable[..., Any]:
    def marked(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        for weights, report in list(_listeners):
            if not weights.isdisjoint(map(id, tf.nest.flatten(sources))):
                report()
        token = _BACKWARD_PASS.set(object())
        try:
            return gradient(tape, target, sources, *args, **kwargs)
        finally:
            _BACKWARD_PASS.reset(token)

    plain: Callable[..., Any] = tf.autograph.experimental.do_not_convert(marked)
    return plain


def probe(tensor: Any, anchor: Any, report: Report, guard: Guard | None = None) -> Any:
    """Keras's cross-entropies bypass a softmax or sigmoid and read its logits.

    To train as without the probe, the stand-in has to offer logits too. The gradient that
    arrives at those is carried forward to the probabilities, where the other backends have it.
    """
    logits = keras_tensorflow.logits_of(tensor)
    inputs = [tensor] if logits is None else [tensor, logits]
    sigmoid = logits is not None and _is_sigmoid(tensor, logits)

    def identity(anchor: Any, *values: Any) -> tuple[list[Any], Callable[..., list[Any]]]:
        def backward(*gradients: Any) -> list[Any]:
            gradient = tf.convert_to_tensor(gradients[0])
            if logits is not None:
                gradient = _plus_bypass(gradient, gradients[1], tensor, logits, sigmoid)
            report(gradient, _BACKWARD_PASS.get())
            return [None, *gradients]

        return [tf.identity(value) for value in values], backward

    outputs = tf.custom_gradient(identity)(tf.zeros(()) if anchor is None else anchor, *inputs)
    stand_in = outputs[0]
    keras_layers.copy_mask(tensor, stand_in)
    if logits is not None:
        keras_tensorflow.set_logits(stand_in, outputs[1])
        stand_in._outfeed_sigmoid = sigmoid
    return stand_in


def _is_sigmoid(tensor: Any, logits: Any) -> bool:
    if hasattr(tensor, "_outfeed_sigmoid"):  # Probed before, as the output of an inner layer.
        return bool(tensor._outfeed_sigmoid)
    if tf.is_symbolic_tensor(tensor):
        return bool(tensor.op.type == "Sigmoid")
    return bool(tf.reduce_all(tensor == tf.sigmoid(logits)))


def _plus_bypass(direct: Any, at_logits: Any, tensor: Any, logits: Any, sigmoid: bool) -> Any:
    dtype = tf.float64 if tensor.dtype == tf.float64 else tf.float32
    if sigmoid:
        logits = tf.cast(logits, dtype)
        slope = tf.sigmoid(logits) * tf.sigmoid(-logits)
    else:
        slope = tf.cast(tensor, dtype)  # The logits are the softmax's log, plus a constant.
    bypass = tf.cast(tf.convert_to_tensor(at_logits), dtype) / tf.maximum(slope, _SMALLEST_SLOPE)
    return tf.cast(direct, dtype) + bypass
