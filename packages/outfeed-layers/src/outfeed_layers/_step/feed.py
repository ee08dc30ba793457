"""Routes an offered value: into the running step, straight to the host, or nowhere."""

from typing import Any

import keras
import numpy as np

from outfeed_layers._backends import tensors
from outfeed_layers._backends.interface import NESTED
from outfeed_layers._compat import call_stack, keras_layers
from outfeed_layers._errors import OutfeedError, Unrecordable
from outfeed_layers._queue.state import QueueState
from outfeed_layers._record import PHASES, Record
from outfeed_layers._statistics import Statistics
from outfeed_layers._step.names import named_leaves, unused
from outfeed_layers._step.pending import HostRecord, Kind, read_only
from outfeed_layers._step.recorder import Recorder, current_recorder

_UNWRAPPED = (
    "Values were offered in a step or a compiled function that outfeed-layers has not wrapped, so "
    "they were not recorded. Open the tap before `fit`, `evaluate` or `predict` begins, or for "
    "another queue add `OutfeedCallback(queue)` to their callbacks. For a `tf.function` or "
    "`jax.jit` of your own, write `@recorded(model, jit=tf.function)` or "
    "`@recorded(model, jit=jax.jit)` in its place. For a `tf.data` pipeline, leave its layers out "
    "of `filters`, or 'call' out of `phases`."
)
_IN_CALLBACK = (
    "A callback ran the model in a compiled function. That is no step of the run, and has no "
    "record. To get one, give the function `@recorded(model, jit=..., phase='call')`."
)


class Feeder:
    """An object that feeds queues. A model's queues are found through such attributes of it."""

    def _queue_states(self) -> list[QueueState]:
        raise NotImplementedError


@tensors.uncompiled
def stage(queue: QueueState, name: str, value: Any, kind: Kind = Kind.VALUE) -> None:
    """Add the tensors in `value` that pass the queue's filters to its next record."""
    leaves = [leaf for leaf in named_leaves(name, value) if queue.accepts(leaf[0])]
    if not leaves:
        return
    if is_shape_pass() or any(isinstance(leaf, keras.KerasTensor) for _, leaf in leaves):
        queue.diagnostics.expecting = True
        return
    recorder = recorder_for(queue)
    if not (queue in recorder.listening if recorder else reaches_host(queue)):
        return
    if call_stack.in_rnn_loop():
        raise OutfeedError(f"{leaves[0][0]!r} {NESTED}")
    staged = dict(queue.staged)  # A copy, so that an error leaves the queue as it was.
    for name, leaf in leaves:
        try:
            if recorder:
                recorder.add(queue, name, leaf, kind)
            else:
                staged[unused(name, staged)] = (kind, _on_host(queue, leaf))
        except Unrecordable as reason:
            raise OutfeedError(f"{name!r} {reason}") from None
    queue.staged = staged


@tensors.uncompiled
def send(queue: QueueState) -> bool:
    """Enqueue what is staged, and say whether there was anything. A step sends one record."""
    if is_shape_pass():
        return False
    if recorder := recorder_for(queue):
        recorder.sent.add(queue)
        return recorder.holds(queue)
    if not (staged := queue.staged):
        return False
    queue.staged = {}
    step = queue.schedule.steps("call")
    keep = queue.schedule.keeps("call", queue)
    queue.schedule.count_step("call", queue)
    if keep:
        values = {name: value for name, (_, value) in staged.items()}
        gradients = [name for name, (kind, _) in staged.items() if kind.is_gradient]
        queue.put(HostRecord(Record(values, step=step, phase="call", gradients=gradients)))
        queue.buffer.report_overflow()
    return keep


def is_shape_pass() -> bool:
    """Whether this call only infers shapes, or repeats a forward pass for the backward one."""
    return keras_layers.in_symbolic_scope() or tensors.recomputing()


def recorder_for(queue: QueueState) -> Recorder | None:
    recorder = current_recorder()
    return recorder if recorder is not None and queue in recorder.known else None


def reaches_host(queue: QueueState) -> bool:
    """Whether a call outside a wrapped step has values to record. If not, note the reason."""
    if call_stack.exporting() or _is_build_pass():
        return False
    phases = queue.options.phases
    is_traced = tensors.tracing()
    if "call" not in phases and call_stack.phase() in phases:
        queue.diagnostics.note_gap(_UNWRAPPED)
    elif is_traced and "call" in phases:
        note_compiled_call(queue, _UNWRAPPED)
    elif is_traced and not (queue.observer and "train" in phases):  # Nothing tells if it trains.
        queue.diagnostics.warn_once(_UNWRAPPED)
    if is_traced and not call_stack.in_callback():
        queue.diagnostics.missed = _UNWRAPPED
    return not is_traced


def note_compiled_call(queue: QueueState, reason: str) -> None:
    """A callback's samples leave the run's records whole, unless calls were asked for by name."""
    if queue.options.phases == PHASES and call_stack.in_callback():
        queue.diagnostics.leave_out(_IN_CALLBACK)
    else:
        queue.diagnostics.note_gap(reason)


def _is_build_pass() -> bool:
    """On JAX, `predict` first calls an unbuilt model in a stateless scope that holds nothing."""
    return keras.backend.backend() == "jax" and keras_layers.stateless_values() == []


def _on_host(queue: QueueState, value: Any) -> Any:
    if keras.ops.is_tensor(value) or isinstance(value, keras.Variable):
        array = tensors.to_numpy(tensors.snapshot(tensors.capture(value, tensors.current_scope())))
    else:
        array = np.array(value)
        if not np.can_cast(array.dtype, np.longdouble):
            raise Unrecordable(f"is {value!r:.60}. Only real numbers can be recorded.")
    return Statistics.of(array) if queue.options.statistics else read_only(array)
