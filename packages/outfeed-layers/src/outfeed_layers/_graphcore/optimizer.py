"""An optimizer that records the weight gradients on their way to another one."""

import enum
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import keras

from outfeed_layers._errors import OutfeedError
from outfeed_layers._graphcore.queue_config import new_member, queue_from_config, queue_to_config
from outfeed_layers._queue.state import QueueState
from outfeed_layers._queues import OutfeedQueue, check_queue
from outfeed_layers._step.feed import Feeder
from outfeed_layers._step.optimizers import holding
from outfeed_layers._step.weight_gradients import record_weight_gradients


class OutfeedOptimizerMode(enum.Enum):
    """Which gradients an `OutfeedOptimizer` records, in the words of Graphcore's example.

    The two differ only for an optimizer with `gradient_accumulation_steps`.

    Attributes:
        AFTER_COMPUTE: Every step's own gradient.
        BEFORE_APPLY: The mean gradient of each weight update.
    """

    AFTER_COMPUTE = "after_compute"
    BEFORE_APPLY = "before_apply"


@dataclass
class _Wrapped:
    """Hides the optimizer from Keras's saving, so a checkpoint is that of the bare optimizer."""

    optimizer: Any
    queue: OutfeedQueue
    after_accumulation: bool
    member: int
    recorded_ahead: int = 0  # How many replicas are inside a LossScaleOptimizer's update.


class OutfeedOptimizer(keras.optimizers.Optimizer, Feeder):  # type: ignore[misc]
    """Trains as `wrapped_optimizer` does, and records each gradient as `<variable path>_grad`.

    The gradients are unscaled, summed over the replicas, and not yet clipped. The wrapper has
    no state: its attributes and variables are those of the wrapped optimizer, which is its
    `wrapped_optimizer`. To scale the loss, write `LossScaleOptimizer(OutfeedOptimizer(...))`, which
    is also what `compile` does under `mixed_float16`.

    Args:
        wrapped_optimizer: A Keras optimizer, or the name of one.
        outfeed_queue: Where the gradients go. A `MaybeOutfeedQueue` filters them by name.
        outfeed_optimizer_mode: With `gradient_accumulation_steps`, `BEFORE_APPLY` records the mean
            gradient of each weight update, in the step that applies it. The default is every
            step's own gradient.
        name: Accepted for programs written for Graphcore's example, and not used.
        model: Accepted for the same programs, and not used.

    Raises:
        OutfeedError: If the optimizer scales the loss dynamically, or no update would be recorded.

    Examples:
        >>> import keras
        >>> from outfeed_layers import MaybeOutfeedQueue, OutfeedOptimizer
        >>> queue = MaybeOutfeedQueue(filters="kernel")
        >>> layers = [keras.Input((2,)), keras.layers.Dense(1, name="score")]
        >>> model = keras.Sequential(layers, name="net")
        >>> model.compile(OutfeedOptimizer("adam", queue), "mse")
        >>> _ = model.train_on_batch(keras.ops.ones((4, 2)), keras.ops.ones((4, 1)))
        >>> list(queue.dequeue())
        ['net/score/kernel_grad']
    """

    def __init__(
        self,
        wrapped_optimizer: Any,
        outfeed_queue: OutfeedQueue,
        outfeed_optimizer_mode: OutfeedOptimizerMode | None = None,
        name: str | None = None,
        model: keras.Model | None = None,
    ) -> None:
        # The base class is not initialised: it would add an iteration count and a learning rate.
        check_queue("outfeed_queue", outfeed_queue)
        optimizer = keras.optimizers.get(wrapped_optimizer)
        after_accumulation = (
            _check_mode(outfeed_optimizer_mode) is OutfeedOptimizerMode.BEFORE_APPLY
        )
        _check_pairing(optimizer, outfeed_queue._state, after_accumulation)
        wrapped = _Wrapped(optimizer, outfeed_queue, after_accumulation, new_member())
        object.__setattr__(self, "_wrapped", wrapped)
        outfeed_queue._state.add_optimizer()

    def __getattr__(self, name: str) -> Any:
        if name == "_wrapped" or name.startswith("__"):
            raise AttributeError(name)
        optimizer = self._wrapped.optimizer
        return optimizer if name == "wrapped_optimizer" else getattr(optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._wrapped.optimizer, name, value)

    @property
    def outfeed_queue(self) -> OutfeedQueue:
        """The queue, in a loaded model too."""
        queue: OutfeedQueue = self._wrapped.queue
        return queue

    def apply(self, grads: Sequence[Any], trainable_variables: Iterable[Any] | None = None) -> Any:
        variables = None if trainable_variables is None else list(trainable_variables)
        if not self._wrapped.recorded_ahead:
            self._record(grads, variables, self.loss_scale_factor)
        return self._wrapped.optimizer.apply(grads, variables)

    def stateless_apply(
        self, optimizer_variables: Any, grads: Sequence[Any], trainable_variables: Any
    ) -> Any:
        if not self._wrapped.recorded_ahead:
            with holding(self.variables, optimizer_variables):
                self._record(grads, None, self.loss_scale_factor)
        inner = self._wrapped.optimizer
        return inner.stateless_apply(optimizer_variables, grads, trainable_variables)

    def get_config(self) -> dict[str, Any]:
        wrapped = self._wrapped
        return {
            "wrapped_optimizer": keras.optimizers.serialize(wrapped.optimizer),
            "outfeed_queue": queue_to_config(wrapped.queue, wrapped.member),
            "after_accumulation": wrapped.after_accumulation,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return cls(
            keras.optimizers.deserialize(config["wrapped_optimizer"], custom_objects),
            queue_from_config(config["outfeed_queue"]),
            OutfeedOptimizerMode.BEFORE_APPLY if config["after_accumulation"] else None,
        )

    @contextmanager
    def _recorded_ahead(self, grads: Any, variables: Any, scale: Any) -> Iterator[None]:
        """Record gradients on their way into a `LossScaleOptimizer`, and not again inside it."""
        self._record(grads, variables, scale)
        self._wrapped.recorded_ahead += 1
        try:
            yield
        finally:
            self._wrapped.recorded_ahead -= 1

    def _record(self, grads: Sequence[Any], variables: Sequence[Any] | None, scale: Any) -> None:
        wrapped = self._wrapped
        record_weight_gradients(
            wrapped.queue._state,
            wrapped.optimizer,
            grads,
            variables,
            scale=scale,
            accumulated=wrapped.after_accumulation,
        )

    def _queue_states(self) -> list[QueueState]:
        return [self.outfeed_queue._state]


def _check_mode(mode: object) -> OutfeedOptimizerMode | None:
    if mode is not None and not isinstance(mode, OutfeedOptimizerMode):
        raise OutfeedError(
            "`outfeed_optimizer_mode` must be OutfeedOptimizerMode.AFTER_COMPUTE or "
            f"OutfeedOptimizerMode.BEFORE_APPLY, not {mode!r}."
        )
    return mode


def _check_pairing(optimizer: Any, state: QueueState, after_accumulation: bool) -> None:
    if optimizer is None or isinstance(optimizer, OutfeedOptimizer):
        raise OutfeedError(f"`wrapped_optimizer` must be a plain optimizer, not {optimizer!r}.")
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        raise OutfeedError(
            "OutfeedOptimizer cannot wrap a LossScaleOptimizer, because `compile` would then scale "
            "the loss twice. Wrap them the other way round: "
            "LossScaleOptimizer(OutfeedOptimizer(optimizer, queue))."
        )
    steps = optimizer.gradient_accumulation_steps or 1
    every = state.options.every
    if after_accumulation and math.gcd(steps, every) > 1:
        raise OutfeedError(
            f"The queue keeps steps 0, {every}, {2 * every}, ... and the weights are updated in "
            f"steps {steps - 1}, {2 * steps - 1}, ..., so nothing would be recorded. Choose an "
            f"`every` that shares no factor with {steps}, such as {every * steps + 1}."
        )


class _Forwarded:
    """Reads an attribute of the wrapped optimizer. An instance attribute can override it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: OutfeedOptimizer | None, owner: type) -> Any:
        return self if instance is None else getattr(instance._wrapped.optimizer, self._name)


# `__getattr__` does not see what the base class defines, and the wrapped class may override it.
for _name in dir(keras.optimizers.Optimizer):
    if not _name.startswith("_") and _name not in {*vars(OutfeedOptimizer), "apply_gradients"}:
        setattr(OutfeedOptimizer, _name, _Forwarded(_name))

keras.saving.register_keras_serializable("outfeed_layers")(OutfeedOptimizer)
