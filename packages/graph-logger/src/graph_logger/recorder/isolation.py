"""Keeps a replayed step away from the other ranks, the optimizer, its schedule and the scaler."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from graph_logger.recorder import compat
from graph_logger.recorder.ops import flat_tensors
from graph_logger.recorder.process_settings import process_settings_kept
from graph_logger.recorder.side_effects import (
    IS_REPLAYING,
    Unrepeatable,
    output_withheld,
    refuse_unknown_operator,
    substitute,
)

_BACKEND_CALLS = (
    *("allgather", "allreduce", "alltoall", "alltoall_base", "barrier", "broadcast", "gather"),
    *("recv", "reduce", "reduce_scatter", "scatter", "send", "monitored_barrier"),
)
_STORE_CALLS = ("add", "compare_set", "get", "set", "wait")


class EndOfReplay(BaseException):
    """The replay has reached the update before which the real step failed."""


def is_distributed() -> bool:
    """Whether this process is one of several in a process group."""
    is_in_group = distributed.is_available() and distributed.is_initialized()
    return is_in_group and distributed.get_world_size() > 1


@contextmanager
def isolated(last_update: int | None, is_shared: Callable[[object], bool]) -> Iterator[None]:
    """Let a step function run with no update, no communication and no output.

    It is ended when it calls an optimizer for the `last_update`-th time, so that what follows,
    such as logging, does not happen twice.
    """
    with ExitStack() as stack:
        updates = 0

        def before_update(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
            nonlocal updates
            if not IS_REPLAYING.get():  # Another thread trains too.
                return
            updates += 1
            if updates == last_update:
                closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
                if closure is not None:
                    with torch.enable_grad():
                        closure()
                raise EndOfReplay
            idle = [nn.Parameter(torch.zeros(1))]
            groups = [group | {"params": idle} for group in optimizer.param_groups]
            stack.enter_context(patch.object(optimizer, "param_groups", groups))
            stack.enter_context(patch.object(optimizer, "state", defaultdict(dict)))

        # Keep an accelerator's backward pass on this thread, where the replacements apply.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(process_settings_kept(is_shared))
        stack.enter_context(output_withheld())
        stack.enter_context(compat.optimizer_hooks_set_aside())
        stack.enter_context(register_optimizer_step_pre_hook(before_update))
        replacements: list[tuple[type, str, Any]] = [
            (DistributedDataParallel, "forward", _forward_alone),
            (Optimizer, "zero_grad", _nothing),
            (nn.Module, "zero_grad", _nothing),
            *((kind, "step", _nothing) for kind in _defining(LRScheduler, "step")),
            # The loss goes unscaled, so that a gradient which is still not finite is no overflow.
            (torch.amp.GradScaler, "scale", _unscaled),
            (torch.amp.GradScaler, "step", _step_unscaled),
            (torch.amp.GradScaler, "unscale_", _nothing),
            (torch.amp.GradScaler, "update", _nothing),
        ]
        for kind, name, replacement in replacements:
            substitute(stack, kind, name, replacement)
        for kind in compat.OPERATOR_CLASSES:
            substitute(stack, kind, "__call__", partial(_call_known_operator, kind.__call__))
        if is_distributed():
            stack.enter_context(compat.dispatch_mode_on(_LocalCollectives()))
            _cut_direct_connections(stack)
        yield


def _call_known_operator(call: Any, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    refuse_unknown_operator(compat.operator_name(operator))
    return call(operator, *args, **kwargs)


def _cut_direct_connections(stack: ExitStack) -> None:
    """A library may call a backend or a store itself, which no dispatch mode sees."""
    backend, store = compat.backend_and_store_classes()
    for kind, names in ((backend, _BACKEND_CALLS), (store, _STORE_CALLS)):
        for name in filter(partial(hasattr, kind), names):
            substitute(stack, kind, name, _refuse_message)


def _refuse_message(*_: Any, **__: Any) -> None:
    raise Unrepeatable("the step talks to the other ranks on a connection of its own")


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _unscaled(_: object, loss: Any) -> Any:
    return loss


def _step_unscaled(_: object, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    return optimizer.step(*args, **kwargs)


def _defining(base: Any, method: str) -> set[type]:
    """The class and those of its subclasses that have a method of their own."""
    own = {base} if method in vars(base) else set()
    return own.union(*(_defining(kind, method) for kind in base.__subclasses__()))


def _forward_alone(wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    if wrapper.device_ids:
        args, kwargs = compat.map_tensors(lambda t: t.to(wrapper.device), (args, kwargs))
    return wrapper.module(*args, **kwargs)


class _LocalCollectives(compat.DispatchMode):
    """Answers each collective without sending anything, as if all ranks held this one's data."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "c10d":
            return _answer_in_place(func, args)
        if "c10d_functional" not in func.namespace or not flat_tensors(args):
            return func(*args, **kwargs)
        if "wait" in func.__name__ or "wrap" in func.__name__:
            return args[0]
        shapes = func(*compat.map_tensors(lambda t: t.to("meta"), args), **kwargs)
        own = flat_tensors(args)
        result = compat.map_tensors(lambda t: torch.empty_like(t, device=own[0].device), shapes)
        _fill(flat_tensors(result), own)
        return result


def _answer_in_place(func: Any, args: tuple[Any, ...]) -> Any:
    outputs = flat_tensors(args[:1])
    returned = compat.returned_types(func)
    if "recv" in func.__name__:
        for tensor in outputs:
            tensor.zero_()
    elif own := flat_tensors(args[1:2]):  # A reduction or a broadcast has one list for both.
        _fill(outputs, own)
    results = [compat.finished_work() if "Work" in kind else args[0] for kind in returned]
    return tuple(results) if len(results) > 1 else next(iter(results), None)


def _fill(outputs: list[Tensor], own: list[Tensor]) -> None:
    for position, output in enumerate(outputs):
        values = own[position % len(own)].flatten()
        if values.numel():
            repeated = values.repeat(-(-output.numel() // values.numel()))
            output.copy_(repeated[: output.numel()].view(output.shape))
