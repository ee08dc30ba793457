"""Finds the step at which an exception ended the pass."""

import sys
import traceback
from typing import Any

from graph_logger.recorder.messages import shareable_text
from graph_logger.recorder.ops import Op, flat_tensors
from graph_logger.recorder.scopes import USER, role_of
from graph_logger.recorder.steps import Failure, Step
from graph_logger.recorder.tensors import shape_of
from graph_logger.recorder.tracer import Tracer


class Failures:
    """Keeps the innermost place that the last exception passed. The model may yet catch it."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._noted: tuple[int, type, str] | None = None
        self._step: Step | None = None

    def note(self, error: BaseException, step: Step | None, op: str, arguments: Any) -> None:
        """An exception is passing an op's step, or with no step a module's call."""
        tensors = flat_tensors(arguments)
        if step is None:
            if self._noted_among(error) is not None:
                return
            lines = [(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.__traceback__)]
            site = next((line for line in reversed(lines) if role_of(line[0]) == USER), None)
            site = site or self._tracer.stack.locate(sys._getframe())[0]
            step = self._tracer.begin(Op(op), tuple(tensors), None, site)
        step.failure = Failure("", tuple((shape_of(t), t.dtype) for t in tensors))
        step.bookkeeping = step.detached = False
        self._noted = _identity(error)
        self._step = step

    def add_step(self, error: BaseException) -> None:
        """End the graph at the step that raised."""
        self.note(error, None, "raise", ())
        tracer = self._tracer
        step = self._step
        assert step is not None
        assert step.failure is not None
        made = [output for each in tracer.table.steps for output in each.outputs]
        shapes = [shape for shape, _ in [*made, *step.failure.inputs]]
        text = shareable_text(self._noted_among(error) or error, shapes)
        step.failure = step.failure._replace(error=text)
        tracer.add(step, [])

    def _noted_among(self, error: BaseException | None) -> BaseException | None:
        """This exception or one that it was raised from, if the kept step raised that."""
        seen = set()
        while error is not None and id(error) not in seen:
            if _identity(error) == self._noted:
                return error
            seen.add(id(error))
            error = error.__cause__
        return None


def _identity(error: BaseException) -> tuple[int, type, str]:
    """Identifies an exception without keeping it, which would keep the tensors in its frames."""
    return id(error), type(error), str(error)
