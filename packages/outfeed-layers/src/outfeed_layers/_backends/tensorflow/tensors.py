"""`interface.Tensors` for TensorFlow."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from outfeed_layers._backends.interface import NESTED, P, R, wrong_type
from outfeed_layers._backends.tensorflow.probe import backward_pass_patches as backward_pass_patches
from outfeed_layers._backends.tensorflow.probe import probe as probe
from outfeed_layers._backends.tensorflow.probe import reporting_gradients as reporting_gradients
from outfeed_layers._backends.tensorflow.retracing import may_run as may_run
from outfeed_layers._backends.tensorflow.retracing import may_train as may_train
from outfeed_layers._backends.tensorflow.retracing import retracing as retracing
from outfeed_layers._backends.tensorflow.retracing import retracing_elsewhere as retracing_elsewhere
from outfeed_layers._backends.tensorflow.seeds import reseeded as reseeded
from outfeed_layers._backends.tensorflow.summary import summarise as summarise
from outfeed_layers._compat import call_stack
from outfeed_layers._errors import Unrecordable


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    plain: Callable[P, R] = tf.autograph.experimental.do_not_convert(function)
    return plain


def for_few_calls(function: Callable[P, R]) -> Callable[P, R]:
    return function


def tracing() -> bool:
    return not tf.executing_eagerly()


def recomputing() -> bool:
    return False  # `capture` refuses rematerialised blocks in both passes.


def current_scope() -> Any:
    return tf.compat.v1.get_default_graph() if tracing() else None


def capture(tensor: Any, scope: Any) -> Any:
    if current_scope() is not scope or call_stack.in_tensorflow_transform():
        raise Unrecordable(NESTED)
    if isinstance(tensor, tf.RaggedTensor):
        raise Unrecordable(wrong_type("ragged"))
    tensor = _dense(tensor)
    if not (tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool):
        raise Unrecordable(wrong_type(f"of type {tensor.dtype.name}"))
    return tensor


def snapshot(tensor: Any) -> Any:
    return tensor


def differentiable(tensor: Any) -> bool:
    return isinstance(tensor, tf.Tensor) and bool(tensor.dtype.is_floating)


def is_dense(value: Any) -> bool:
    return isinstance(value, tf.Tensor | np.ndarray)


def is_tracked(tensor: Any) -> bool:
    return isinstance(tensor, tf.Tensor)


def anchor_for(tensor: Any, weight: Any) -> Any:
    return None if weight is None else tf.convert_to_tensor(weight.value)


def differentiating_weights() -> bool:
    return False


def differentiate(function: Callable[[Any], Any]) -> None:
    anchor = tf.zeros(())
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(anchor)
        total = function(anchor)
    tape.gradient(total, anchor)


def aside() -> AbstractContextManager[None]:
    return nullcontext()


def no_gradients() -> AbstractContextManager[Any]:
    return nullcontext()


def processes() -> int:
    return 1


def has_peers(model: Any) -> bool:
    return model.distribute_strategy.cluster_resolver is not None


def zeros_like(tensor: Any) -> Any:
    return tf.zeros_like(tensor)


def flattened(values: list[Any]) -> Any:
    dtype = tf.float64 if any(value.dtype == tf.float64 for value in values) else tf.float32
    return tf.concat([tf.reshape(tf.cast(value, dtype), [-1]) for value in values], 0)


def total(tensor: Any) -> Any:
    return tf.reduce_sum(tf.cast(tensor, tf.float64 if tensor.dtype == tf.float64 else tf.float32))


def norm(tensor: Any) -> Any:
    tensor = tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)
    unit = tf.clip_by_value(tf.reduce_max(tf.abs(tensor)), 1e-34, 1e34)
    return tf.sqrt(tf.reduce_sum(tf.square(tensor / unit))) * unit


def ratio(change: Any, norm: Any) -> Any:
    return tf.where(tf.equal(norm, 0), tf.sign(change), change / norm)


def unscale(gradient: Any, scale: Any) -> Any:
    dtype = tf.float64 if gradient.dtype == tf.float64 else tf.float32
    return tf.cast(gradient, dtype) / tf.cast(scale, dtype)


def sum_over_replicas(gradients: list[Any]) -> list[Any]:
    gradients = [_dense(gradient) for gradient in gradients]
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return gradients
    return list(context.all_reduce(tf.distribute.ReduceOp.SUM, gradients))


def on_cpu(tensor: Any) -> bool:
    return all(device.device_type == "CPU" for device in tf.config.list_logical_devices())


def at_hand(tensor: Any) -> bool:
    return False


def nbytes(tensor: Any) -> int:
    if isinstance(tensor, np.ndarray):
        return tensor.nbytes
    return int(math.prod(tensor.shape) * tensor.dtype.size)


def to_numpy(tensor: Any) -> NDArray[Any]:
    return np.asarray(tensor)


def _dense(tensor: Any) -> Any:
    if isinstance(tensor, tf.SparseTensor):
        return tf.sparse.to_dense(tf.sparse.reorder(tensor))
    return tf.convert_to_tensor(tensor.value if isinstance(tensor, keras.Variable) else tensor)
