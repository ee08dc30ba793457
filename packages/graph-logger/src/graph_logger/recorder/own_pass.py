"""A pass of our own: the model's call for `capture`, or a training step that is run again."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from graph_logger.errors import RecordingError
from graph_logger.graph import Graph
from graph_logger.recorder.conditions import Conditions
from graph_logger.recorder.inventory import Inventory
from graph_logger.recorder.isolation import EndOfReplay, isolated
from graph_logger.recorder.messages import gist
from graph_logger.recorder.module_hooks import loss_in
from graph_logger.recorder.process_settings import collection_paused, signals_deferred
from graph_logger.recorder.session import Recorder
from graph_logger.recorder.side_effects import ClosedStream, Unrepeatable, hides_state
from graph_logger.recorder.snapshot import Snapshot
from graph_logger.recorder.step_state import ModelState, at_home, with_tensors
from graph_logger.recorder.steps import Step
from graph_logger.recorder.tracer import Observer


class PassRefusedError(RecordingError):
    """The pass does something that could not be taken back."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"a pass of graph-logger's own could not be undone, because {reason}. "
            "Use `record` on a pass of yours, and if that is compiled, make it eager with "
            'torch.compiler.set_stance("force_eager").'
        )
        self.reason = reason


def capture_call(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    measure: bool = False,
    observer: Observer | None = None,
) -> tuple[Graph, list[Step]]:
    """The graph of `model(*args, **kwargs)` with its nodes' steps. Everything is put back."""
    args = tuple(map(_closed_if_opaque, args))
    kwargs = {name: _closed_if_opaque(value) for name, value in kwargs.items()}
    with _refusing(), Snapshot(model, [*args, *kwargs.values()]) as snapshot:
        inventory = snapshot.inventory()
        recorder = Recorder(inventory, measure=measure, snapshot=snapshot, observer=observer)
        try:
            try:
                forward = inventory.root.forward
                snapshot.run_once(
                    partial(recorder.watch, model, args, kwargs, signature_of=forward)
                )
            finally:
                recorder.close()
        except Exception as error:
            snapshot.refuse_if_locked_out(error)
            with suppress(RecordingError, AttributeError):  # The model's error matters more.
                error.graph = recorder.graph()  # type: ignore[attr-defined]
                error.add_note("graph-logger: this exception's `graph` ends at the failing op.")
            raise
        return recorder.graph(), recorder.steps


def _closed_if_opaque(value: Any) -> Any:
    kind: Any = type(value)
    return ClosedStream(value) if hides_state(kind) else value


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Unrepeatable as reason:
        raise PassRefusedError(str(reason)) from None


@dataclass(eq=False)
class StepCall:
    """One call of a step function, with all that is needed to run it again.

    Attributes:
        occasion: Which one it is, such as "step 512, micro-batch 2".
        names_inputs: The function's arguments and result are the graph's inputs and outputs.
            Otherwise the model's own calls give those.
        trains: It returns a loss, or runs a backward pass itself.
        updates: How often it has called an optimizer so far.
        owners: The objects besides the model whose attributes the function may change.
        surroundings: Gives a context for the replay, such as one that stops a trainer's logging.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    occasion: str = ""
    names_inputs: bool = False
    trains: bool = True
    updates: int = 0
    owners: tuple[object, ...] = ()
    surroundings: Callable[[], AbstractContextManager[Any]] = nullcontext
    conditions: Conditions = field(default_factory=Conditions.now)
    state: ModelState | None = None


class Replay(NamedTuple):
    """The graph of a replay, and the `gist` of what it raised, if anything."""

    graph: Graph
    raised: str


def replay(
    model: nn.Module,
    call: StepCall,
    *,
    measure: bool,
    optimizers: Iterable[Any] = (),
    until_update: bool = False,
    returns_loss: bool = True,
) -> Replay:
    """Run a step again, eagerly and on this rank alone, and put everything back, or refuse."""
    if Inventory(model).is_sharded:
        raise PassRefusedError("the model is sharded, so one rank cannot run it alone")
    args, kwargs = with_tensors((call.args, call.kwargs), at_home)
    raised = ""
    returns_loss &= call.trains
    optimizers = list(optimizers)

    def run(*args: Any, **kwargs: Any) -> Any:
        with suppress(EndOfReplay):
            return snapshot.run(partial(call.function, *args, **kwargs))
        return None

    saved = [args, kwargs, optimizers, *map(vars, call.owners)]
    saved += call.state.values if call.state is not None else []
    with (
        signals_deferred(),
        _refusing(),
        torch.inference_mode(False),
        Snapshot(model, saved, step=call.function) as snapshot,
        call.surroundings(),
        # A collection runs other code's finalizers, whose work the replay would drop or refuse.
        collection_paused(),
        isolated(call.updates if until_update else None, snapshot.is_shared),
        snapshot.globals_restored(),
    ):
        if call.state is not None:
            call.state.apply(snapshot.is_shared)
        with call.conditions.restored():
            recorder = Recorder(snapshot.inventory(), measure=measure, snapshot=snapshot)
        recorder.context.is_evaluation = not call.trains
        recorder.add_optimizers(optimizers)
        signature = call.function if call.names_inputs else None
        try:
            with call.conditions.restored():
                loss = loss_in(
                    recorder.watch(
                        run,
                        args,
                        kwargs,
                        signature_of=signature,
                        returns_loss=returns_loss,
                    )
                )
            is_due = returns_loss and not recorder.backward_ran
            if is_due and loss is not None and loss.requires_grad and loss.numel() == 1:
                with _without_autocast(call.conditions):
                    snapshot.run(loss.backward)
                recorder.close(backward_ran=True)
            else:
                recorder.close()
        except BaseException as error:
            recorder.close(error)
            if not isinstance(error, Exception):
                raise
            snapshot.refuse_if_locked_out(error)
            raised = gist(error)
        return Replay(recorder.graph(), raised)


def graph_without_pass(model: nn.Module, error: Exception | None) -> Graph:
    """For a step that is not replayed: the model's parts, and the line that raised."""
    recorder = Recorder(Inventory(model))
    recorder.close(error)
    graph = recorder.graph()
    return graph if error else dataclasses.replace(graph, findings=())


def _without_autocast(conditions: Conditions) -> AbstractContextManager[None]:
    return dataclasses.replace(conditions, autocast=dict.fromkeys(conditions.autocast)).restored()
