"""What the package needs from a backend."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, ParamSpec, Protocol, TypeVar

from numpy.typing import NDArray

from outfeed_layers._record import Phase

P = ParamSpec("P")
R = TypeVar("R")

# One step's extra outputs, replica after replica, by their layout. Dict keys pass through
# compilation unchanged, so each trace's tensors come back beside the layout of that same trace.
StepOutputs = dict[Any, list[Any]]


class Collector(Protocol):
    """What a backend needs of a step's recorder."""

    def finish(self, logs: Any = None) -> StepOutputs:
        """The extra outputs of the step that has returned `logs`."""


class NewRecorder(Protocol):
    def __call__(self, data: Any, state: Any = None) -> AbstractContextManager[Collector]:
        """A stateless step also passes its trainable and its non-trainable values."""


Report = Callable[[Any, Hashable], None]  # Takes a gradient, and the backward pass that it is from.
RecordingFunction = Callable[..., tuple[Any, list[StepOutputs]]]
Build = Callable[[NewRecorder], RecordingFunction]

NESTED = (
    "is computed inside a loop, branch, rematerialised block or nested compiled function (an RNN "
    "cell, for one), and values cannot leave those. Record the output of the layer around it."
)


def wrong_type(description: object) -> str:
    return f"is {description}. Only rectangular tensors of real numbers can be recorded."


@dataclass(frozen=True)
class Guard:
    """What a probe on a layer's output needs if later code changes that output in place."""

    inputs: Any  # The layer's inputs, whose memory the output may share.
    siblings: Any  # Its other outputs, likewise.
    on_unknown_gradient: Callable[[], None]  # Called if the output's gradient cannot be known.
    on_harm: Callable[[], None]  # Called if the probe would change the weights' gradients.
    after_forward: list[Callable[[], None]]  # Each is called whenever the model has returned.
    until_step_ends: "ExitStack[bool | None]"


@dataclass(eq=False)
class TraceKey:
    """Stands for the traces that were made while it was in force."""

    witnesses: set[object] = field(default_factory=set)  # The taps that saw a layer called in one.


@dataclass(frozen=True, eq=False)
class Lookout:
    """How an open tap learns of the compiled code that runs outside its steps."""

    key: TraceKey
    layers: Callable[[], list[Any]]  # The model, and then its layers at any depth.
    report: Callable[[Any], None]  # Takes compiled code whose Python cannot be run again.


class Tensors(Protocol):
    """Operations on single tensors."""

    def uncompiled(self, function: Callable[P, R]) -> Callable[P, R]:
        """Keep a compiler that rewrites Python out of the function."""

    def for_few_calls(self, function: Callable[P, R]) -> Callable[P, R]:
        """The quickest way to run a pure function a few times, compiled or not."""

    def tracing(self) -> bool:
        """Whether tensors are placeholders right now."""

    def recomputing(self) -> bool:
        """Whether a rematerialised block is running again, for the backward pass."""

    def current_scope(self) -> Any:
        """What `capture` needs to know of the step that is starting."""

    def capture(self, tensor: Any, scope: Any) -> Any:
        """The tensor in a form that the step can return. Raises `Unrecordable`."""

    def snapshot(self, tensor: Any) -> Any:
        """A captured tensor's present value, safe from later work in place."""

    def differentiable(self, tensor: Any) -> bool:
        """Whether the tensor is dense and floating-point."""

    def is_dense(self, value: Any) -> bool:
        """Whether the value is a tensor that is neither sparse nor ragged."""

    def is_tracked(self, tensor: Any) -> bool:
        """Whether a backward pass could start from the value."""

    def anchor_for(self, tensor: Any, weight: Any) -> Any:
        """What a probe on the tensor has to depend on for the backward pass to reach it, or None.

        That pass goes back only as far as there are trainable weights, of which `weight` is one.
        """

    def probe(self, tensor: Any, anchor: Any, report: Report, guard: Guard | None = None) -> Any:
        """An identity that hands its gradient to `report`, and seems to depend on `anchor`."""

    def reporting_gradients(
        self, weights: list[Any], report: Callable[[], None]
    ) -> AbstractContextManager[None]:
        """A context in which a backward pass that reaches one of the weights calls `report`."""

    def differentiating_weights(self) -> bool:
        """Whether this call is part of such a pass, on a backend that cannot report those."""

    def backward_pass_patches(self) -> list[AbstractContextManager[None]]:
        """Contexts that a step has to run in for `probe` to tell its backward passes apart."""

    def differentiate(self, function: Callable[[Any], Any]) -> None:
        """Run a backward pass from the scalar `function(anchor)` to a new anchor."""

    def reseeded(self, scope: Any, trace: int) -> AbstractContextManager[None]:
        """Gives the step that is traced in it random numbers that its other traces do not draw."""

    def retracing(self, keys: frozenset[TraceKey]) -> AbstractContextManager[None]:
        """A context in which a function that was traced earlier runs its Python again.

        The program goes on with the earlier trace. The context holds in this thread. Traces that
        were made under the same `keys` may be reused, and with no keys all traces are.
        """

    def retracing_elsewhere(self, lookout: Lookout) -> AbstractContextManager[None]:
        """The same for all threads, outside `retracing`, for functions that may run the layers."""

    def may_run(self, precompiled: Any, layers: list[Any]) -> bool:
        """Whether code that was reported to a `Lookout` seems to run the layers."""

    def may_train(self, precompiled: Any) -> bool:
        """Whether such code seems to have a backward pass that `reporting_gradients` misses."""

    def aside(self) -> AbstractContextManager[None]:
        """A context that leaves the backend's own random state as it was."""

    def no_gradients(self) -> AbstractContextManager[Any]:
        """A context in which nothing is kept for a backward pass."""

    def processes(self) -> int:
        """How many processes have to run each step together, with arrays that span them."""

    def has_peers(self, model: Any) -> bool:
        """Whether other processes take part in each of the model's training steps."""

    def zeros_like(self, tensor: Any) -> Any: ...

    def flattened(self, values: list[Any]) -> Any:
        """A copy of all the values in one vector."""

    def total(self, tensor: Any) -> Any:
        """The sum of all values, in at least float32."""

    def norm(self, tensor: Any) -> Any:
        """The Euclidean norm, scaled so that the squares neither overflow nor vanish."""

    def ratio(self, change: Any, norm: Any) -> Any:
        """`change / norm`. Where the norm is zero, 1 for any change and 0 for none."""

    def unscale(self, gradient: Any, scale: Any) -> Any:
        """Divide in at least float32."""

    def sum_over_replicas(self, gradients: list[Any]) -> list[Any]:
        """Dense gradients as the optimizer sums them."""

    def on_cpu(self, tensor: Any) -> bool:
        """Whether the tensor is sure to be computed in the host's memory."""

    def at_hand(self, tensor: Any) -> bool:
        """Whether NumPy can read the tensor in the middle of the step, with no copy or wait."""

    def summarise(self, values: list[Any]) -> tuple[Any, Any]:
        """The two tensors that `OutputLayout` describes."""

    def nbytes(self, tensor: Any) -> int:
        """The size, without waiting for the value."""

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        """The value on the host, without a copy if it is there already."""


class Steps(Protocol):
    """Keras's step functions, with extra outputs."""

    def builder(self, model: Any, phase: Phase, make_stock: Callable[[], Any]) -> Build:
        """What builds functions with the arguments of the one from `make_stock`.

        Each returns that one's result, and the extra outputs of each step that ran.
        """

    def rescue(self, model: Any, phase: Phase, arguments: tuple[Any, ...], result: Any) -> None:
        """Keep the model usable after an error. `result` is None if the step did not finish."""
