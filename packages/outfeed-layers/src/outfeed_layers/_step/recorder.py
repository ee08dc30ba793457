"""Collects the tensors of one step while that step is traced or run."""

import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from outfeed_layers._backends import tensors
from outfeed_layers._backends.interface import Guard, StepOutputs, TraceKey
from outfeed_layers._errors import OutfeedError, Unrecordable, listing
from outfeed_layers._queue.state import QueueState
from outfeed_layers._record import Phase
from outfeed_layers._statistics import Statistics
from outfeed_layers._step import trace_keys
from outfeed_layers._step.loss_scales import LossScales
from outfeed_layers._step.names import named_leaves, unused
from outfeed_layers._step.pending import Kind, OutputLayout

_MOST_STEPS_HELD = 8
_NOT_IN_PLACE = "Write `x = x + y` for `x += y`, or leave the layer out with `filters`."

# Each replica of a `tf.distribute` strategy has a thread, and so a recorder, of its own.
_CURRENT: ContextVar["Recorder | None"] = ContextVar("outfeed_recorder", default=None)


def current_recorder() -> "Recorder | None":
    return _CURRENT.get()


@dataclass
class StepInfo:
    """What all the traces of one step function have in common."""

    models: Sequence[Any]
    phase: Phase
    steps_per_execution: int = 1
    # True if the backward pass covers all that the loss depends on. The rest has gradient zero.
    whole_backward: bool = False
    anchor: Any = None  # What that pass goes back to, if not to the trainable weights.


@dataclass(frozen=True)
class Wanted:
    """What to record besides the layers' outputs."""

    gradients: bool = False
    batch: bool = False
    weights: bool = False
    pre_activations: bool = False
    weight_gradients: bool = True  # With `weights`, the full gradients besides their norms.
    # With `gradients`, lead the backward pass further back than training needs it to go.
    extra_gradients: bool = True
    sums: bool = False  # Keep only each tensor's sum, which is finite if all its values are.


class StepObserver:
    """Adds values to a queue's records. The recorder tells it when a step begins and ends."""

    wanted = Wanted()
    # If true, layers are hooked only while a kept step is traced, and other phases are not wrapped.
    on_demand = False
    sees_layers = True

    def hooked(self) -> AbstractContextManager[None]:
        return nullcontext()

    def during_steps(self) -> AbstractContextManager[None]:
        """A context for each execution of a wrapped step, whether it is kept or not."""
        return nullcontext()

    def retracing_key(self, recorder: "Recorder") -> TraceKey | None:
        """A key for `retracing`, if it has to see the calls in functions traced earlier."""
        return None

    def begin_step(self, recorder: "Recorder") -> None: ...

    def end_step(self, recorder: "Recorder") -> None: ...

    def interrupted(self) -> None:
        """Ctrl-C has ended one of Keras's steps."""


@dataclass
class _Entry:
    name: str
    kind: Kind
    value: Any  # A tensor, or its `Statistics` if they could be taken at once.
    offered_as: str = ""  # Its name without the number of the call.
    position: tuple[int, ...] = ()
    gradient_of: str | None = None


@dataclass
class _Probe:
    """A recorded value, waiting for its gradient."""

    queue: QueueState
    name: str
    value: Any  # None once a gradient has come.

    def refuse_gradient(self, reason: object) -> None:
        self.value = None
        self.queue.observer.refuse(
            f"The gradient of {self.name!r} {reason}",
            f"the gradient of {self.name!r}, which {reason}",
        )

    def refuse_shared_memory(self) -> None:
        self.refuse_gradient(
            "cannot be known: the output shares its memory with the layer's input or another "
            f"output, and later code changes that memory in place. {_NOT_IN_PLACE}"
        )

    def refuse_frozen(self) -> None:
        raise OutfeedError(
            f"The output of {self.name!r} shares its memory with another tensor, and later code "
            "changes that memory in place. No trainable weight comes before it, so its gradient "
            f"cannot be recorded without a change to the other gradients. {_NOT_IN_PLACE}"
        )


class Recorder:
    """Knows the model's queues, and collects for those that are `listening` to this step."""

    def __init__(
        self, step: StepInfo, known: Collection[QueueState], listening: Collection[QueueState]
    ) -> None:
        self.phase = step.phase
        self.models = step.models
        self.is_stock_step = step.whole_backward
        self.is_traced = tensors.tracing()
        self.known = known
        self.listening = listening
        self.batch: dict[str, Any] | None = None  # Known in Keras's steps only.
        self.state: Any = None  # A stateless step's trainable and non-trainable values.
        self.logs: Any = None  # What the step returned, once it has.
        self.loss_scales = LossScales()
        self.update_flags: dict[QueueState, Any] = {}
        self.sent: set[QueueState] = set()
        self.left_out: set[tuple[QueueState, str]] = set()  # Queues and names.
        self.loops: list[Any] = []  # The RNN and TimeDistributed layers that are running.
        # Two numbers for each running functional model: its start on `clock`, and the place of
        # its current call in the user's code.
        self.position: list[int] = []
        self.clock = itertools.count()
        self._step = step
        self._entries: dict[QueueState, dict[str, _Entry]] = {queue: {} for queue in listening}
        self._data: dict[QueueState, list[_Entry]] = {queue: [] for queue in listening}
        self._at_once: dict[QueueState, bool] = {}
        self._probes: list[_Probe] = []
        self._scope: Any = None
        self._after_forward: list[Callable[[], None]] = []
        self._until_step_ends = ExitStack()

    @property
    def differentiates(self) -> bool:
        return self.phase == "train" or self._step.anchor is not None

    @contextmanager
    def active(
        self, data: Any = None, state: Any = None, trace: int | None = None
    ) -> Iterator["Recorder"]:
        """Collect what runs in this block, which is a step on the batch `data`.

        `trace` counts how often the step's source has been traced before.
        """
        self._scope = tensors.current_scope()
        self.state = state
        token = _CURRENT.set(self)
        try:
            with ExitStack() as stack:
                if trace is not None:
                    stack.enter_context(tensors.reseeded(self._scope, trace))
                observers = (queue.observer for queue in self.listening if queue.observer)
                keys = filter(None, (observer.retracing_key(self) for observer in observers))
                others = trace_keys.of_other_taps(self.known)
                stack.enter_context(tensors.retracing(others.union(keys)))
                if data is not None and self.listening:
                    self._begin(data)
                yield self
        finally:
            _CURRENT.reset(token)
            self._after_forward.clear()
            self._until_step_ends.close()

    def end_forward(self) -> None:
        """Tell the probes that a tapped model has returned."""
        for callback in self._after_forward:
            callback()

    def add(
        self, queue: QueueState, name: str, tensor: Any, kind: Kind = Kind.VALUE, scale: Any = None
    ) -> str:
        """Keep a tensor, and return the name it got. Raises `Unrecordable`."""
        numbered = unused(name, self._entries[queue])
        value = self._kept(queue, tensor, scale)
        position = (*self.position, next(self.clock))
        self._entries[queue][numbered] = _Entry(numbered, kind, value, name, position)
        return numbered

    def add_computed(self, queue: QueueState, name: str, tensor: Any, kind: Kind) -> None:
        """Keep a tensor that nothing else holds, and that therefore needs no copy."""
        self._entries[queue][name] = _Entry(name, kind, self.detach(tensor))

    def discard(self, queue: QueueState, names: Collection[str]) -> None:
        """Forget every call that was added under one of the names, and its gradients."""
        entries = self._entries[queue]
        calls = {key for key, entry in entries.items() if entry.offered_as in names}
        for key in calls | {key for key, entry in entries.items() if entry.gradient_of in calls}:
            del entries[key]

    def holds(self, queue: QueueState, name: str | None = None) -> bool:
        entries = self._entries.get(queue, {})
        return bool(entries) if name is None else name in entries

    def detach(self, tensor: Any) -> Any:
        """The tensor in a form that the step can return. Raises `Unrecordable`."""
        return tensors.capture(tensor, self._scope)

    def capture(self, tensor: Any) -> Any:
        """The same, safe from later work in place."""
        return tensors.snapshot(self.detach(tensor))

    def probe(
        self,
        queue: QueueState,
        name: str,
        tensor: Any,
        derived: tuple[Any, Callable[[Any], Any]] | None = None,
        others: tuple[Any, Any] | None = None,
    ) -> Any:
        """A stand-in for the tensor, which records the gradient of the value just added as `name`.

        If that value is not the tensor itself, `derived` holds the value, and a function that turns
        the tensor's gradient into the value's. For a layer's output, `others` are the layer's
        inputs and its other outputs.
        """
        probe = _Probe(queue, name, derived[0] if derived else self.detach(tensor))
        self._probes.append(probe)

        def report(gradient: Any, backward_pass: Hashable) -> None:
            probe.value = None
            try:
                scale = self.loss_scales.of(backward_pass)
                gradient = derived[1](gradient) if derived else gradient
                self._add_gradient(queue, name, gradient, scale)
            except Unrecordable as reason:
                probe.refuse_gradient(reason)

        guard = None
        if others is not None:
            guard = Guard(
                *others,
                probe.refuse_shared_memory,
                probe.refuse_frozen,
                self._after_forward,
                self._until_step_ends,
            )
        return tensors.probe(tensor, self._anchor_for(queue, tensor), report, guard)

    def probe_again(self, queue: QueueState, tensor: Any) -> Any:
        """The same stand-in without the record: a recomputation must repeat the same graph."""
        return tensors.probe(tensor, self._anchor_for(queue, tensor), lambda *_: None)

    def finish(self, logs: Any = None) -> StepOutputs:
        """The step's extra outputs."""
        self.logs = logs
        extras = {}
        for queue, entries in self._entries.items():
            self._settle_unreached(queue)
            queue.check_filters(self.phase)
            if queue.observer:
                queue.observer.end_step(self)
            if not entries:
                continue
            if queue not in self.sent and not queue.has_optimizer:
                raise OutfeedError(
                    f"The step staged {listing(entries)} but never enqueued. Give the last "
                    "MaybeOutfeed layer `final_outfeed=True`, or call `maybe_enqueue()`."
                )
            layout, outputs = self._pack(queue, [*self._data[queue], *entries.values()])
            extras[layout] = outputs
        return extras

    def _begin(self, data: Any) -> None:
        fits = not isinstance(data, tuple | list) or 1 <= len(data) <= 3
        parts = keras.utils.unpack_x_y_sample_weight(data) if fits else (data, None, None)
        self.batch = dict(zip(("x", "y", "sample_weight"), parts, strict=True))
        for queue in self.listening:
            if queue.observer:
                queue.observer.begin_step(self)
            for name, leaf in named_leaves("", self.batch) if queue.checks_data else ():
                if _is_dense_float(leaf):
                    self._data[queue].append(_Entry(name, Kind.DATA, self._kept(queue, leaf)))

    def _add_gradient(self, queue: QueueState, of: str, gradient: Any, scale: Any = None) -> None:
        name = self.add(queue, f"{of}_grad", gradient, Kind.GRADIENT, scale)
        self._entries[queue][name].gradient_of = of

    def _kept(self, queue: QueueState, tensor: Any, scale: Any = None) -> Any:
        value = self.detach(tensor)
        if queue.observer and queue.observer.wanted.sums:
            return tensors.total(value)
        if scale is not None:
            value = tensors.unscale(value, scale)
        # The step's first tensor decides for all, since they share one layout.
        if queue.options.statistics and self._at_once.setdefault(queue, tensors.at_hand(value)):
            return Statistics.of(tensors.to_numpy(value))
        return tensors.snapshot(value) if scale is None else value

    def _settle_unreached(self, queue: QueueState) -> None:
        unreached = [p for p in self._probes if p.queue is queue and p.value is not None]
        if not unreached or not queue.observer.wanted.extra_gradients:
            return
        if self._step.whole_backward:
            for probe in unreached:
                zeros = tensors.zeros_like(probe.value)
                self._add_gradient(queue, probe.name, zeros)
        else:
            queue.diagnostics.leave_out(
                f"`tap` has no gradient for {listing(probe.name for probe in unreached)}, because "
                "no backward pass of the step computed one. The loss does not depend on these "
                "values, or the step asks only for the gradients of weights that come after them."
            )

    def _pack(self, queue: QueueState, entries: list[_Entry]) -> tuple[OutputLayout, list[Any]]:
        entries.sort(key=lambda entry: entry.kind)
        names = _numbered_as_written(entries)
        kinds = [entry.kind for entry in entries]
        outputs = [entry.value for entry in entries]
        summarised = queue.options.statistics and not self._numpy_reduces(outputs[0])
        if summarised:
            outputs = list(tensors.summarise(outputs))

        has_gradients = any(kind.is_gradient for kind in kinds)
        scale = self.loss_scales.largest_dynamic if has_gradients else None
        flag = self.update_flags.get(queue)
        outputs += [self.detach(extra) for extra in (scale, flag) if extra is not None]
        layout = OutputLayout(queue, names, kinds, summarised, scale is not None, flag is not None)
        return layout, outputs

    def _numpy_reduces(self, value: Any) -> bool:
        """Whether NumPy takes the statistics, which on a CPU is faster than the step itself.

        NumPy runs only after an execution, and the tensors are held until then. Long executions
        therefore reduce inside the step.
        """
        if isinstance(value, Statistics):
            return True
        return self._step.steps_per_execution <= _MOST_STEPS_HELD and tensors.on_cpu(value)

    def _anchor_for(self, queue: QueueState, tensor: Any) -> Any:
        if not queue.observer.wanted.extra_gradients:
            return None
        if self._step.anchor is not None:
            return self._step.anchor
        return tensors.anchor_for(tensor, self._trainable_weight)

    @functools.cached_property
    def _trainable_weight(self) -> Any:
        weights = [weight for model in self._step.models for weight in model.trainable_weights]
        if not weights and self._step.whole_backward:
            raise OutfeedError(
                f"Model {self._step.models[0].name!r} has no trainable weights, so its step "
                "computes no gradients. Unfreeze a layer, or use `probe`, which needs none."
            )
        return weights[0] if weights else None


def _numbered_as_written(entries: list[_Entry]) -> list[str]:
    """The entries' names, with a shared layer's calls numbered by their place in the code."""
    calls: dict[str, list[_Entry]] = {}
    for entry in entries:
        if entry.kind is Kind.VALUE:
            calls.setdefault(entry.offered_as, []).append(entry)
    renamed = {
        written.name: ran.name
        for group in calls.values()
        for ran, written in zip(group, sorted(group, key=lambda each: each.position), strict=True)
    }

    def name_of(entry: _Entry) -> str:
        if entry.gradient_of in renamed:
            return renamed[entry.gradient_of] + entry.name.removeprefix(entry.gradient_of)
        return renamed[entry.name] if entry.kind is Kind.VALUE else entry.name

    return [name_of(entry) for entry in entries]


def _is_dense_float(value: Any) -> bool:
    """Integers and text hold no NaN, and a sparse input may be far too large to make dense."""
    if isinstance(value, np.ndarray):
        return bool(value.dtype.kind == "f")
    return bool(keras.ops.is_tensor(value)) and tensors.differentiable(value)
