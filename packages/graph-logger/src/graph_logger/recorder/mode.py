"""The function mode through which the recorder sees each op."""

import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graph_logger.findings import Context
from graph_logger.recorder import compat, ops
from graph_logger.recorder.compat import next_sequence_number, unobserved
from graph_logger.recorder.failures import Failures
from graph_logger.recorder.gradients import GradientReceipts
from graph_logger.recorder.measuring import Meter
from graph_logger.recorder.scopes import BOOKKEEPING, IGNORED, LAYER, PLUMBING, USER, role_of
from graph_logger.recorder.steps import Step
from graph_logger.recorder.tracer import Tracer

_UNKNOWN = ops.Op("unknown", query=True)


class OpMode(TorchFunctionMode):
    """Reports ops to a tracer, and runs each as it would have run.

    Attributes:
        before_write: Is given the tensors that an op is about to change.
        in_op: An op is running. A backward pass counts as one.
        in_optimizer: An optimizer's `step` is running.
        may_compile: The compiler may trace this mode, which must then do nothing.
        needs_compiler: An op such as `torch.cond` has run, which cannot do without the compiler.
    """

    def __init__(
        self,
        tracer: Tracer,
        failures: Failures,
        receipts: GradientReceipts,
        meter: Meter | None,
        context: Context,
    ) -> None:
        super().__init__()
        self._tracer = tracer
        self._failures = failures
        self._receipts = receipts
        self._meter = meter
        self._context = context
        self.before_write: Callable[[list[Tensor]], None] | None = None
        self.in_op = False
        self.in_optimizer = False
        # Compilation can be paused only once its module is loaded, which the pass itself may do.
        self.compiler_paused = compat.compiler_is_loaded()
        self.may_compile = not self.compiler_paused
        self.needs_compiler = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        # This runs for every op, so the plain case takes as few Python calls as it can.
        if self.may_compile and torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        tracer = self._tracer
        try:
            op = ops.describe(func)
        except Exception as error:
            tracer.fault = tracer.fault or error
            op = _UNKNOWN
        if op.query:
            if op.sets_grad_mode and compat.in_custom_function():
                tracer.no_grad_blocks += compat.no_grad_change(sys._getframe(1))
            return func(*args, **kwargs) if kwargs else func(*args)
        caller = sys._getframe(1)
        if op.in_python and (dropped := compat.dropped_arguments(func, args, kwargs, caller)):
            kwargs = {**(kwargs or {}), **dropped}
        if op.higher_order:
            compat.let_through_dispatch_modes(func)
        if op.higher_order and self.compiler_paused and compat.has_closures(args):
            self.may_compile = self.needs_compiler = True
            return compat.call_with_closures_lifted(self, func, args, kwargs or {})

        step = None
        role = USER
        written = None
        timing = None
        try:
            with unobserved():
                step, role, written = self._begin(op, args, kwargs, caller)
                if self._meter is not None and role != PLUMBING and not op.backward:
                    timing = self._meter.start(op, step, (args, kwargs), self._is_update())
        except Exception as error:
            tracer.fault = tracer.fault or error

        was_in_op = self.in_op
        self.in_op = True
        first = next_sequence_number()
        try:
            if op.backward and self.needs_compiler:  # A checkpoint may run such an op again.
                with compat.compilation_resumed():
                    result = func(*args, **(kwargs or {}))
            else:
                result = func(*args, **kwargs) if kwargs else func(*args)
            if timing is not None:
                timing.wait()
        except Exception as error:
            tracer.safely(self._failures.note, error, step, op.name, (args, kwargs))
            raise
        finally:
            self.in_op = was_in_op
            if timing is not None:
                timing.stop()

        try:
            with unobserved():
                if timing is not None:
                    timing.note_result(result)
                if step is not None:
                    step.autograd_span = (first, next_sequence_number())
                    self._finish(step, op, (args, kwargs), result, written)
                elif op.backward:
                    self._receipts.backward_ran = True
                elif role == PLUMBING:
                    tracer.pass_through((args, kwargs), result)
        except Exception as error:
            tracer.fault = tracer.fault or error
        return result

    def _begin(
        self, op: ops.Op, args: tuple[Any, ...], kwargs: dict[str, Any] | None, frame: FrameType
    ) -> tuple[Step | None, int, list[Tensor] | None]:
        """The op's step if it gets one, the role of its caller, and the tensors it will write."""
        tracer = self._tracer
        site, role = tracer.stack.locate(frame)
        written = None
        if op.writes or (kwargs and not ops.WRITE_KEYWORDS.isdisjoint(kwargs)):
            written = ops.written_tensors(op, args, kwargs or {})
        if role == IGNORED and frame.f_code.co_filename.endswith("grad_scaler.py"):
            role = PLUMBING
            if self._meter is not None and op.name == "mul" and isinstance(args[1], Tensor):
                self._context.loss_scale = float(args[1])
        step = None
        try:
            if tracer.fault or self._is_update():
                pass
            elif op.backward:
                self._receipts.watch()
                for loss in ops.flat_tensors(args[0]):
                    tracer.add_end("output", "loss", loss, is_loss=True)
            elif role < PLUMBING:
                step = tracer.begin(op, args, kwargs, site or _layer_line(frame), frame)
                if role == BOOKKEEPING:
                    step.bookkeeping = True
                if op.higher_order:
                    step.hides = "ops and calls"
        finally:
            if self.before_write is not None and role != PLUMBING:
                if written:
                    self.before_write(written)
                elif op.name in ops.RUNNING_STATISTICS:
                    self.before_write(ops.running_statistics(args, kwargs or {}))
                elif op.export == "array" and op.name != "tolist":  # NumPy may write to it.
                    self.before_write(ops.flat_tensors(args))
        return step, role, written

    def _finish(
        self, step: Step, op: ops.Op, arguments: Any, result: Any, written: list[Tensor] | None
    ) -> None:
        tracer = self._tracer
        if written or op.special:
            outputs = tracer.finish_special(step, op, arguments, result, written or [])
        else:
            outputs = tracer.finish(step, op, arguments, result)
        inputs = ops.flat_tensors(arguments) if tracer.observers else []
        for observer in tracer.observers:
            observer.on_op(step, inputs, outputs)

    def _is_update(self) -> bool:
        """Whether this is an optimizer's own arithmetic, and not its closure."""
        return (
            self.in_optimizer and not torch.is_grad_enabled() and self._tracer.stack.current is None
        )


@contextmanager
def warnings_redirected() -> Iterator[None]:
    """Point an op's warnings at the user's line. Otherwise they would point at the mode."""
    show = warnings.showwarning

    def redirect(message: Any, category: Any, filename: str, *rest: Any) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        frame = next((f for f in frames if role_of(f.f_code.co_filename) == USER), None)
        if filename != __file__ or frame is None:
            return show(message, category, filename, *rest)
        module = frame.f_globals.get("__name__")
        shown = frame.f_globals.setdefault("__warningregistry__", {})
        return warnings.warn_explicit(message, category, *_line(frame), module, shown)

    with compat.warning_filter("always", module=re.escape(__name__)):
        warnings.showwarning = redirect  # type: ignore[assignment]
        try:
            yield
        finally:
            if warnings.showwarning is redirect:
                warnings.showwarning = show


def _layer_line(frame: FrameType) -> tuple[str, int]:
    """The line in PyTorch's layer, for an op that none of the user's code has led to."""
    frames = (outer for outer, _ in traceback.walk_stack(frame))
    return _line(next((f for f in frames if role_of(f.f_code.co_filename) == LAYER), frame))


def _line(frame: FrameType) -> tuple[str, int]:
    return frame.f_code.co_filename, frame.f_lineno
