"""`Recorder`: one recording, from installing its hooks to the finished graph."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from threading import get_ident
from types import FrameType
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from graph_logger.errors import RecordingError
from graph_logger.findings import Context
from graph_logger.graph import Graph
from graph_logger.recorder import compat
from graph_logger.recorder.build import build_graph
from graph_logger.recorder.conditions import Conditions
from graph_logger.recorder.device_errors import has_stopped_device
from graph_logger.recorder.failures import Failures
from graph_logger.recorder.gradients import GradientReceipts
from graph_logger.recorder.inventory import Inventory
from graph_logger.recorder.measuring import Meter
from graph_logger.recorder.mode import OpMode, warnings_redirected
from graph_logger.recorder.module_hooks import ModuleHooks
from graph_logger.recorder.snapshot import Snapshot
from graph_logger.recorder.steps import Step
from graph_logger.recorder.tracer import Observer, Tracer


class CompiledCall(NamedTuple):
    """The call of compiled code, or of the model around it, at which a recorder withdrew."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    conditions: Conditions


class Recorder:
    """Watches a pass without disturbing it. A fault of its own is kept for `graph` to raise.

    Compiled code shows its ops only if it runs eagerly, and then it rounds differently and draws
    other random numbers. So it runs eagerly only in a pass whose effects a `snapshot` will undo.
    In a real pass the recorder withdraws when compiled code is about to run.

    Attributes:
        context: What the findings must know of the pass. A callback may add to it.
        withdrew_at: Set if the recorder withdrew. It then has no graph.
        steps: The steps behind the nodes, once the graph is built.
    """

    def __init__(
        self,
        inventory: Inventory,
        *,
        measure: bool = False,
        snapshot: Snapshot | None = None,
        observer: Observer | None = None,
    ) -> None:
        self.context = Context()
        self.withdrew_at: CompiledCall | None = None
        self.steps: list[Step] = []
        self._inventory = inventory
        self._is_real = snapshot is None
        with compat.unobserved():
            tracer = self._tracer = Tracer(inventory)
            self._meter = Meter(inventory, tracer.table, tracer.safely) if measure else None
        tracer.observers += filter(None, [snapshot, self._meter, observer])
        self._failures = Failures(tracer)
        self._receipts = GradientReceipts(inventory)
        self._mode = OpMode(tracer, self._failures, self._receipts, self._meter, self.context)
        self._hooks = ModuleHooks(tracer, self._failures, self._mode, self._meter, self.context)
        if snapshot is not None:
            self._mode.before_write = snapshot.before_write
        self._watching = ExitStack()
        self._until_backward = ExitStack()
        self._has_failed = False
        self._thread = get_ident()

    @property
    def backward_ran(self) -> bool:
        """Whether a backward pass ran in what was watched."""
        return self._receipts.backward_ran

    def watch(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        signature_of: Callable[..., Any] | None,
        returns_loss: bool = False,
    ) -> Any:
        """Call the function, with its arguments as the inputs and its result as the outputs.

        Without `signature_of`, which names the arguments, the model's own calls give those.
        Call `close` afterwards, once any backward pass on the returned loss has run.
        """
        safely = self._tracer.safely
        if signature_of is not None:
            safely(self._hooks.add_inputs, signature_of, args, kwargs)
        self.start(sys._getframe(), open_ended=signature_of is None)
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            self.stop(error)
            raise
        if signature_of is not None or (returns_loss and not self.backward_ran):
            safely(self._hooks.add_result, result, returns_loss)
        self.stop(None)
        if returns_loss:
            safely(self._receipts.watch)
        return result

    def start(self, frame: FrameType, *, open_ended: bool) -> None:
        """Watch what `frame` runs. If `open_ended`, the model's calls give inputs and outputs."""
        self._tracer.stack.restart(frame)
        self._hooks.open_ended = self._tracer.unknown_is_input = open_ended
        try:
            self._install()
        except Exception as error:
            self._tracer.fault = error

    def _install(self) -> None:
        enter = self._watching.enter_context
        if self._mode.compiler_paused and self._is_real:
            enter(compat.compiled_calls_reported(self._withdraw))
        elif self._mode.compiler_paused:  # A checkpoint must recompute as it first ran.
            self._until_backward.enter_context(compat.compilation_paused())
        enter(warnings_redirected())
        enter(self._hooks.installed())
        enter(register_optimizer_step_pre_hook(self._before_optimizer))
        enter(register_optimizer_step_post_hook(self._after_optimizer))
        if any(issubclass(kind, compat.FAST_PATH_MODULES) for kind in self._inventory.types):
            enter(compat.fast_paths_kept(self._mode))
        compat.join_mode_stack(self._mode)
        self._watching.callback(compat.leave_mode_stack, self._mode)

    def _withdraw(self, wrapper: FrameType) -> None:
        self._watching.close()
        function, args, kwargs = compat.compiled_call(wrapper)
        if self._hooks.model_call is not None:
            function = self._inventory.root
            args, kwargs = self._hooks.model_call
        self.withdrew_at = CompiledCall(function, args, kwargs, Conditions.now())
        self._tracer.fault = RecordingError("the recorder withdrew from compiled code")

    def _before_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if get_ident() != self._thread:
            return
        self._mode.in_optimizer = True
        if self._meter is not None:
            self._tracer.safely(self._meter.before_update, optimizer)

    def _after_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if get_ident() != self._thread:
            return
        self._mode.in_optimizer = False
        if self._meter is not None:
            self._tracer.safely(self._meter.after_update, optimizer, self.context.bad_updates)

    def stop(self, error: BaseException | None) -> None:
        """Remove the mode and the module hooks. `error` is what ended the pass, if anything did."""
        self._watching.close()
        if self.withdrew_at is not None:  # If that was inside an op, the mode came back after it.
            compat.leave_mode_stack(self._mode)
        self._tracer.safely(self._tracer.add_updates)
        self._end_at(error)
        self._hooks.model_call = None
        self._tracer.stack.restart(None)
        self._tracer.table.values.clear()
        if self._mode.needs_compiler:
            self._until_backward.close()

    def close(self, error: BaseException | None = None, *, backward_ran: bool = False) -> None:
        """Remove what had to last through the backward pass. `error` is what that raised."""
        self._until_backward.close()
        self._end_at(error)
        self._receipts.backward_ran |= backward_ran
        self.context.got_gradient = self._receipts.close()
        if self._meter is not None:
            self._meter.close(raised=self._has_failed)

    def _end_at(self, error: BaseException | None) -> None:
        if error is not None and not self._has_failed:
            self._has_failed = True
            is_prompt = self._meter is not None or os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
            self.context.error_is_late = not is_prompt and has_stopped_device(error)
            self._tracer.safely(self._failures.add_step, error)

    def add_optimizers(self, optimizers: Iterable[Any]) -> None:
        """Name all of the run's optimizers, for their state and for what they leave out."""
        optimizers = list(optimizers)
        if self._meter is not None:
            self._meter.optimizers.update({id(optimizer): optimizer for optimizer in optimizers})
        held = [p for each in optimizers for group in each.param_groups for p in group["params"]]
        # These hand the optimizer other tensors than the model's.
        uses_copies = self._inventory.flattened or "deepspeed" in str(list(map(type, optimizers)))
        if held and not uses_copies:
            self.context.optimized = set(filter(None, map(self._inventory.parameter_name, held)))

    def graph(self) -> Graph:
        """The graph of what was watched."""
        unseen = self._hooks.ran_elsewhere - {name for name, _ in self._tracer.stack.calls}
        # Another thread's work matters only if the pass has used a tensor that it did not see made.
        if unseen and any(s.kind == "untracked" or s.hides for s in self._tracer.table.steps):
            raise RecordingError(
                f"could not record {type(self._inventory.root).__name__}: {min(unseen)} ran on "
                "another thread, where no op can be seen. Record a pass that stays on one thread, "
                "such as one of the module inside nn.DataParallel."
            )
        try:
            if self._tracer.fault is not None:
                raise self._tracer.fault
            with compat.unobserved():
                graph, self.steps = build_graph(self._tracer, self._meter, self.context)
            return graph
        except Exception as error:
            # The steps are used up, so a second try would find an empty pass.
            self._tracer.fault = error
            raise RecordingError(
                f"could not record {type(self._inventory.root).__name__}: "
                f"{type(error).__name__}: {error}. The pass itself was not affected."
            ) from error
