"""Watches Keras's optimizers while a step runs, wherever the step keeps them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import keras

from outfeed_layers._backends import tensors
from outfeed_layers._compat import keras_optimizers, overrides
from outfeed_layers._compat.overrides import class_patches
from outfeed_layers._errors import OutfeedError, Unrecordable
from outfeed_layers._queue.state import QueueState
from outfeed_layers._step import feed
from outfeed_layers._step.recorder import current_recorder
from outfeed_layers._step.weight_updates import begin_update

# Optimizers call their base classes and the optimizers that they wrap. The outermost call counts.
_INSIDE: ContextVar[bool] = ContextVar("outfeed_inside_optimizer", default=False)
_listeners: list[Callable[[Sequence[Any]], None]] = []


def patches_for(
    known: Collection[QueueState], listening: Collection[QueueState]
) -> list[AbstractContextManager[None]]:
    """The contexts that a step has to run in, to record for these queues."""
    wanted = [queue.observer.wanted for queue in listening if queue.observer]
    applies = any(each.weights for each in wanted) or any(each.has_optimizer for each in known)
    optimizer = keras.optimizers.Optimizer
    patches: list[AbstractContextManager[None]] = []
    if applies or any(each.gradients for each in wanted):
        patches += class_patches(optimizer, "scale_loss", _watch_scale_loss)
        patches += tensors.backward_pass_patches()
    if applies:
        patches += _apply_patches()
    return patches


def reporting_updates(report: Callable[[Sequence[Any]], None]) -> AbstractContextManager[None]:
    """A context in which `report` gets the variables of each update, in a step or not."""
    return overrides.listening(report, _listeners, _apply_patches())


def holding(variables: Sequence[Any], values: Sequence[Any]) -> Any:
    """A scope in which the variables have these values."""
    return keras.StatelessScope(state_mapping=list(zip(variables, values, strict=False)))


def _apply_patches() -> list[AbstractContextManager[None]]:
    optimizer = keras.optimizers.Optimizer
    return [
        *class_patches(optimizer, "apply", _watch_apply),
        *class_patches(optimizer, "stateless_apply", _watch_stateless_apply),
    ]


@contextmanager
def _inside() -> Iterator[None]:
    token = _INSIDE.set(True)
    try:
        yield
    finally:
        _INSIDE.reset(token)


def _watch_scale_loss(scale_loss: Callable[..., Any]) -> Callable[..., Any]:
    @tensors.uncompiled
    def watched(optimizer: Any, loss: Any) -> Any:
        recorder = current_recorder()
        if _INSIDE.get() or recorder is None or not recorder.listening:
            return scale_loss(optimizer, loss)
        with _inside():
            if (scaled := scale_loss(optimizer, loss)) is loss:
                return loss
            try:
                scale = recorder.capture(scale_loss(optimizer, keras.ops.ones((), "float32")))
            except Unrecordable as reason:
                raise OutfeedError(f"The scaled loss {reason}") from None
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            recorder.loss_scales.note_dynamic(scale)
        return recorder.loss_scales.mark(optimizer, loss, scaled, scale)

    return watched


def _watch_apply(apply: Callable[..., Any]) -> Callable[..., Any]:
    def watched(optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        variables = None if trainable_variables is None else list(trainable_variables)
        stack, end_update = _begin_apply(optimizer, grads, variables, None, None)
        with stack:
            result = apply(optimizer, grads, variables)
        end_update(None)
        return result

    return watched


def _watch_stateless_apply(stateless_apply: Callable[..., Any]) -> Callable[..., Any]:
    def watched(
        optimizer: Any, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        stack, end_update = _begin_apply(
            optimizer, grads, None, optimizer_variables, trainable_variables
        )
        with stack:
            result = stateless_apply(optimizer, optimizer_variables, grads, trainable_variables)
        end_update(result[0])
        return result

    return watched


@tensors.uncompiled
def _begin_apply(
    optimizer: Any, grads: Any, variables: Any, state: Any, values: Any
) -> tuple[ExitStack[bool | None], Callable[[Any], None]]:
    """`state` and `values` are the optimizer's and the weights' values in a stateless step."""
    for report in list(_listeners):
        report(variables or keras_optimizers.trained_variables(optimizer))
    recorder = current_recorder()
    if _INSIDE.get() or recorder is None or not len(grads):
        return ExitStack(), lambda values: None
    with ExitStack() as stack:
        stack.enter_context(_inside())
        dynamic = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        with ExitStack() if state is None else holding(optimizer.variables, state):
            scale = optimizer.scale_loss(1.0) if dynamic else optimizer.loss_scale_factor
            # A LossScaleOptimizer calls its inner one inside a conditional, which no tensor can
            # leave, and not at all when a gradient overflows. So that one records here.
            if dynamic and isinstance(optimizer.inner_optimizer, feed.Feeder):
                inner: Any = optimizer.inner_optimizer
                stack.enter_context(inner._recorded_ahead(grads, variables, scale))
        if variables is None:
            variables = keras_optimizers.trained_variables(optimizer)
        end_update = begin_update(recorder, grads, variables, values, scale)
        return stack.pop_all(), end_update
