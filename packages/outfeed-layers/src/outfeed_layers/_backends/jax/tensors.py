"""`interface.Tensors` for JAX."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.custom_derivatives import SymbolicZero
from numpy.typing import NDArray

from outfeed_layers._backends.interface import NESTED, Guard, P, R, Report, wrong_type
from outfeed_layers._backends.jax.retracing import may_run as may_run
from outfeed_layers._backends.jax.retracing import may_train as may_train
from outfeed_layers._backends.jax.retracing import retracing as retracing
from outfeed_layers._backends.jax.retracing import retracing_elsewhere as retracing_elsewhere
from outfeed_layers._backends.jax.summary import summarise as summarise
from outfeed_layers._compat import call_stack, jax_tracers, keras_layers
from outfeed_layers._errors import Unrecordable


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    return function


def for_few_calls(function: Callable[P, R]) -> Callable[P, R]:
    """Without `jit`, JAX compiles each operation on its own, which takes longer."""
    compiled: Callable[P, R] = jax.jit(function)
    return compiled


def tracing() -> bool:
    return not jax_tracers.at_top_level()


def recomputing() -> bool:
    return False  # `jax.checkpoint` traces its function once.


def current_scope() -> Any:
    return jax_tracers.current_trace()


def capture(tensor: Any, scope: Any) -> Any:
    tensor = jax_tracers.primal(keras.ops.convert_to_tensor(tensor, sparse=False))
    if not jax_tracers.belongs_to(tensor, scope):
        raise Unrecordable(NESTED)
    if not any(jnp.issubdtype(tensor.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise Unrecordable(wrong_type(f"of type {tensor.dtype}"))
    return tensor


def snapshot(tensor: Any) -> Any:
    return tensor


def differentiable(tensor: Any) -> bool:
    return isinstance(tensor, jax.Array) and bool(jnp.issubdtype(tensor.dtype, jnp.floating))


def is_dense(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def is_tracked(tensor: Any) -> bool:
    return jax_tracers.is_differentiated(tensor)


def anchor_for(tensor: Any, weight: Any) -> Any:
    """Variables are empty here. Their values are those that `stateless_call` was given."""
    if is_tracked(tensor):
        return None
    return next(filter(is_tracked, keras_layers.stateless_values() or ()), None)


def probe(tensor: Any, anchor: Any, report: Report, guard: Guard | None = None) -> Any:
    tracked = next(filter(is_tracked, (tensor, anchor)), None)
    if tracked is None:
        return tensor
    backward_pass = jax_tracers.differentiation_of(tracked)

    def backward(_: None, gradient: Any) -> tuple[Any, None]:
        if isinstance(gradient, SymbolicZero):
            return None, None
        report(gradient, backward_pass)
        return gradient, None

    identity = jax.custom_vjp(lambda value, anchor: value)
    identity.defvjp(lambda primal, anchor: (primal.value, None), backward, symbolic_zeros=True)
    stand_in = identity(tensor, anchor)
    keras_layers.copy_mask(tensor, stand_in)
    return stand_in


def reporting_gradients(
    weights: list[Any], report: Callable[[], None]
) -> AbstractContextManager[None]:
    """`jax.grad` is given values, and knows nothing of weights."""
    return nullcontext()


def differentiating_weights() -> bool:
    return bool(keras_layers.stateless_values()) and call_stack.in_jax_gradient()


def backward_pass_patches() -> list[AbstractContextManager[None]]:
    return []


def differentiate(function: Callable[[Any], Any]) -> None:
    jax.grad(function)(0.0)


def reseeded(scope: Any, trace: int) -> AbstractContextManager[None]:
    """Random keys are arguments of the step."""
    return nullcontext()


def aside() -> AbstractContextManager[None]:
    return nullcontext()


def no_gradients() -> AbstractContextManager[Any]:
    return nullcontext()


def processes() -> int:
    return int(jax.process_count())


def has_peers(model: Any) -> bool:
    return processes() > 1


def zeros_like(tensor: Any) -> Any:
    return jnp.zeros_like(tensor)


def flattened(values: list[Any]) -> Any:
    return jnp.concatenate([value.reshape(-1) for value in values])


def total(tensor: Any) -> Any:
    return jnp.sum(tensor, dtype=jnp.promote_types(tensor.dtype, jnp.float32))


def norm(tensor: Any) -> Any:
    tensor = tensor.astype(jnp.promote_types(tensor.dtype, jnp.float32))
    unit = jnp.clip(jnp.abs(tensor).max(initial=0.0), 1e-34, 1e34)
    return jnp.sqrt(jnp.square(tensor / unit).sum()) * unit


def ratio(change: Any, norm: Any) -> Any:
    return jnp.where(norm == 0, jnp.sign(change), change / norm)


def unscale(gradient: Any, scale: Any) -> Any:
    return gradient.astype(jnp.promote_types(gradient.dtype, jnp.float32)) / scale


def sum_over_replicas(gradients: list[Any]) -> list[Any]:
    """A sharded array is the whole already."""
    return [keras.ops.convert_to_tensor(gradient, sparse=False) for gradient in gradients]


def on_cpu(tensor: Any) -> bool:
    return bool(jax.default_backend() == "cpu") and processes() == 1  # Else each holds a part.


def at_hand(tensor: Any) -> bool:
    return False


def nbytes(tensor: Any) -> int:
    return int(tensor.nbytes)


def to_numpy(tensor: Any) -> NDArray[Any]:
    """Of an array that spans several processes, this gives the part that this one holds."""
    if getattr(tensor, "is_fully_addressable", True):
        return np.asarray(tensor)
    blocks = {
        tuple(part.start or 0 for part in shard.index): shard.data
        for shard in tensor.addressable_shards
    }

    def joined(corner: tuple[int, ...]) -> NDArray[Any]:
        axis = len(corner)
        if axis == tensor.ndim:
            return np.asarray(blocks[corner])
        starts = sorted({each[axis] for each in blocks if each[:axis] == corner})
        return np.concatenate([joined((*corner, start)) for start in starts], axis)

    return joined(())
