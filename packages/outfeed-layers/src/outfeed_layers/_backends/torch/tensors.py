"""`interface.Tensors` for PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import keras
import numpy as np
import torch
from numpy.typing import NDArray

from outfeed_layers._backends.interface import NESTED, P, R, TraceKey, wrong_type
from outfeed_layers._backends.torch.precompiled import may_run as may_run
from outfeed_layers._backends.torch.precompiled import may_train as may_train
from outfeed_layers._backends.torch.precompiled import retracing_elsewhere as retracing_elsewhere
from outfeed_layers._backends.torch.probe import probe as probe
from outfeed_layers._backends.torch.summary import summarise as summarise
from outfeed_layers._compat import torch_autograd
from outfeed_layers._errors import Unrecordable

_LARGE = 2**18  # Bytes. Below that, a copy is as quick as the checks.


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    plain: Callable[P, R] = torch.compiler.disable(function)
    return plain


def for_few_calls(function: Callable[P, R]) -> Callable[P, R]:
    return function


def tracing() -> bool:
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def recomputing() -> bool:
    return torch_autograd.in_backward_pass()


def current_scope() -> None:
    return None


def capture(tensor: Any, scope: None) -> Any:
    if not isinstance(tensor, torch.Tensor):
        tensor = keras.ops.convert_to_tensor(tensor)
    if torch_autograd.is_transformed(tensor):
        raise Unrecordable(NESTED)
    if tensor.is_complex():
        raise Unrecordable(wrong_type(f"of type {tensor.dtype}"))
    return tensor.detach().to_dense() if tensor.is_sparse else tensor.detach()


def snapshot(tensor: Any) -> Any:
    # Nothing but the backward pass holds a gradient, so a deferred copy is nearly never made.
    if tensor.nbytes >= _LARGE and torch_autograd.in_backward_pass():
        return torch_autograd.copy_on_write(tensor)
    return tensor.clone()


def differentiable(tensor: Any) -> bool:
    return bool(tensor.is_floating_point()) and not tensor.is_sparse


def is_dense(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def is_tracked(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.requires_grad


def anchor_for(tensor: Any, weight: Any) -> Any:
    return None if tensor.requires_grad or weight is None else weight.value


@contextmanager
def reporting_gradients(weights: list[Any], report: Callable[[], None]) -> Iterator[None]:
    def hook(gradient: Any) -> None:
        report()

    torch.utils.hooks.unserializable_hook(hook)
    with ExitStack() as stack:
        for weight in weights:
            if weight.value.requires_grad:
                stack.enter_context(weight.value.register_hook(hook))
        yield


def differentiating_weights() -> bool:
    return False


def backward_pass_patches() -> list[AbstractContextManager[None]]:
    return []


def differentiate(function: Callable[[Any], Any]) -> None:
    with torch.inference_mode(False), torch.enable_grad():
        anchor = torch.zeros((), requires_grad=True)
        if (total := function(anchor)).requires_grad:
            torch.autograd.grad(total, anchor, allow_unused=True)


def reseeded(scope: Any, trace: int) -> AbstractContextManager[None]:
    """All steps draw from one generator."""
    return nullcontext()


def retracing(keys: frozenset[TraceKey]) -> AbstractContextManager[None]:
    """A compiled function notices by itself that a layer has been hooked."""
    return nullcontext()


def aside() -> AbstractContextManager[None]:
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    forked: AbstractContextManager[None] = torch.random.fork_rng(devices)
    return forked


def no_gradients() -> AbstractContextManager[Any]:
    return torch.no_grad()


def processes() -> int:
    return 1


def has_peers(model: Any) -> bool:
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return has_group and torch.distributed.get_world_size() > 1


def zeros_like(tensor: Any) -> Any:
    return torch.zeros_like(tensor)


def flattened(values: list[Any]) -> Any:
    with torch.no_grad():
        return torch.cat([value.reshape(-1) for value in values])


def total(tensor: Any) -> Any:
    return tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32))


# These two use no `keras.ops`, which copies each Python number to the device and waits for that.


def norm(tensor: Any) -> Any:
    tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    if not tensor.numel():
        return tensor.sum()
    unit = tensor.abs().amax().clamp(1e-34, 1e34)
    return (tensor / unit).square_().sum().sqrt() * unit


def ratio(change: Any, norm: Any) -> Any:
    return torch.where(norm == 0, change.sign(), change / norm)


def unscale(gradient: Any, scale: Any) -> Any:
    return gradient.to(torch.promote_types(gradient.dtype, torch.float32)) / scale


def sum_over_replicas(gradients: list[Any]) -> list[Any]:
    """`DistributedDataParallel` has combined them already."""
    return gradients


def on_cpu(tensor: Any) -> bool:
    return bool(tensor.is_cpu)


def at_hand(tensor: Any) -> bool:
    return on_cpu(tensor)


def nbytes(tensor: Any) -> int:
    return int(tensor.nbytes)


def to_numpy(tensor: Any) -> NDArray[Any]:
    if type(tensor) is torch.Tensor and tensor.dtype != torch.bfloat16:
        return tensor.numpy(force=True)
    return np.asarray(keras.ops.convert_to_numpy(tensor))
