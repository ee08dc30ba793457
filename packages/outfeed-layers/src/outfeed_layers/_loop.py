"""Records from a training step of the user's own."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from outfeed_layers._backends import tensors
from outfeed_layers._backends.interface import Collector, NewRecorder, P, R, RecordingFunction
from outfeed_layers._errors import OutfeedError
from outfeed_layers._queues import OutfeedQueue
from outfeed_layers._record import PHASES, Phase
from outfeed_layers._step import wiring
from outfeed_layers._step.function import Step
from outfeed_layers._step.recorder import StepInfo

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


def recorded(
    *models: keras.Model | keras.optimizers.Optimizer | OutfeedQueue,
    jit: Compiler | None = None,
    phase: Phase = "train",
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make each call of a function of your own one recorded step.

    Inside `with tap(model, gradients=True)`, the decorated function gives the records that a step
    of `fit` would, from its own `GradientTape`, `jax.grad` or `backward`. With no tap open, it
    runs as if it were decorated with `jit` alone. Its arguments and its result are unchanged.

    Args:
        *models: The models that the function calls. Add an `OutfeedOptimizer` or a queue that
            it feeds, unless one of the models holds it.
        jit: What to compile the function with, in place of its own decorator: `tf.function`,
            `jax.jit`, `torch.compile`, or a `functools.partial` of one with options.
        phase: The phase of the records. Gradients are recorded in "train" only.

    Examples:
        >>> import keras
        >>> from outfeed_layers import recorded, tap
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, name="hidden")])
        >>> @recorded(model, phase="predict")
        ... def twice(x):
        ...     return model(x) + model(-x)
        >>> with tap(model) as queue:
        ...     _ = twice(keras.ops.ones((4, 2)))
        >>> list(queue)
        [Record(step=0, phase='predict', names=['hidden', 'hidden#2'])]
    """
    allowed = (keras.Layer, keras.optimizers.Optimizer, OutfeedQueue)
    if not models or not all(isinstance(model, allowed) for model in models):
        raise TypeError(
            "`recorded` takes the Keras models that the step calls, as in "
            f"`@recorded(model, jit=tf.function)`, not {models!r:.200}."
        )
    if phase not in PHASES:
        raise OutfeedError(f"`phase` must be one of {list(PHASES)}, not {phase!r}.")

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        if hasattr(function, "get_concrete_function") or hasattr(function, "lower"):
            raise OutfeedError(
                f"{function.__name__!r} is compiled already, and values cannot leave it. Take its "
                "`tf.function` or `jax.jit` away, and pass that as `recorded(model, jit=...)`."
            )
        own_step = _OwnStep(function, models, jit, phase)

        @functools.wraps(function)
        def step(*args: P.args, **kwargs: P.kwargs) -> R:
            result: R = own_step.current()(*args, **kwargs)
            return result

        return step

    return decorate


class _OwnStep:
    def __init__(
        self,
        function: Callable[..., Any],
        holders: tuple[Any, ...],
        jit: Compiler | None,
        phase: Phase,
    ) -> None:
        self._holders = holders
        self._phase = phase
        self._plain = jit(function) if jit else function
        # PyTorch's hooks run outside its compiled graphs, so its step needs no extra outputs.
        inside = keras.backend.backend() == "torch"
        self._function, self._jit = (self._plain, None) if inside else (function, jit)
        self._generation = -1
        self._step: Step | None = None

    def current(self) -> Callable[..., Any]:
        """The function for the queues that the models feed now."""
        if self._generation != wiring.generation():
            self._generation = wiring.generation()
            queues = frozenset().union(*map(wiring.queues_of, self._holders))
            if self._step is None or self._step.known != queues:
                models = [each for each in self._holders if isinstance(each, keras.Layer)]
                info = StepInfo(models, self._phase)
                self._step = Step(info, self, queues, self._build) if queues else None
        return self._step or self._plain

    def _build(self, new_recorder: NewRecorder) -> RecordingFunction:
        function = self._function
        begin = tensors.uncompiled(new_recorder)
        finish = tensors.uncompiled(_finish)

        @functools.wraps(function)
        def with_extras(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
            with begin(None) as recorder:
                return function(*args, **kwargs), finish(recorder)

        return self._jit(with_extras) if self._jit else with_extras


def _finish(recorder: Collector) -> list[Any]:
    return [recorder.finish()]
