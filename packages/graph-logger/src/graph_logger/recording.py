"""`capture` and `record`: the two ways to a graph without a trainer."""

import sys
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

from torch import nn

from graph_logger.errors import ArgumentTypeError, RecordingError
from graph_logger.graph import Finding, Graph
from graph_logger.ignoring import checked_patterns
from graph_logger.recorder.inventory import Inventory
from graph_logger.recorder.own_pass import StepCall, capture_call, replay
from graph_logger.recorder.session import CompiledCall, Recorder


def capture(model: nn.Module, /, *args: Any, **kwargs: Any) -> Graph:
    """Run `model(*args, **kwargs)` once and return its graph.

    The pass runs in the model's present mode, and eagerly even if the model is compiled. Afterwards
    the model, the arguments and the random number generators are as they were. If the model
    raises, the exception's `graph` attribute is the graph up to the failing op.

    Every keyword goes to the model, so use `record` to measure a pass, and `Graph.ignore` to
    silence findings.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from graph_logger import capture
        >>> graph = capture(nn.Sequential(nn.Linear(4, 2), nn.ReLU()), torch.ones(3, 4))
        >>> [(node.op, node.module) for node in graph.nodes]
        [('input', ''), ('linear', '0'), ('relu', '1'), ('output', '')]
    """
    return capture_call(checked_model(model, "capture"), args, kwargs)[0]


def record(
    model: nn.Module, /, *, measure: bool = False, ignore: str | Iterable[str] = ()
) -> "Recording":
    """Watch a pass of your own, and change nothing about it.

    Args:
        model: The model whose modules and parameters give the graph its names.
        measure: Also note the peak of memory and each op's times and range of values, and find
            where a NaN or an infinity began. Call `backward()` inside the block to include it.
        ignore: The findings to leave out, by kind or by name, as for `Graph.ignore`.

    Examples:
        >>> import torch
        >>> from graph_logger import record
        >>> model = torch.nn.Linear(4, 2)
        >>> with record(model, measure=True) as recording:
        ...     model(torch.ones(3, 4)).sum().backward()
        >>> linear = recording.graph.nodes[1]
        >>> linear.op, linear.output_bytes, linear.saved_bytes
        ('linear', 24, 48)
    """
    return Recording(model, measure=measure, ignore=ignore)


class Recording:
    """The context manager that `record` returns. Its `graph` is ready after the block."""

    def __init__(
        self, model: nn.Module, /, *, measure: bool = False, ignore: str | Iterable[str] = ()
    ) -> None:
        self._model = checked_model(model, "record")
        self._measure = measure
        self._ignore = checked_patterns(ignore)
        self._graph: Graph | None = None
        self._refusal: RecordingError | None = None
        self._recorder: Recorder | None = None

    def __enter__(self) -> Self:
        if self._recorder is not None:
            raise RecordingError("this recording is already open. Call record(model) again.")
        self._graph = self._refusal = None
        self._recorder = Recorder(Inventory(self._model), measure=self._measure)
        self._recorder.start(sys._getframe(1), open_ended=True)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        recorder = self._recorder
        self._recorder = None
        if recorder is None:
            return
        with closing(recorder):
            recorder.stop(error)
        # Now, since the graph also describes the model, which may be frozen or cast next.
        try:
            compiled = recorder.withdrew_at
            graph = recorder.graph() if compiled is None else self._graph_of_compiled(compiled)
            self._graph = graph.ignore(*self._ignore) if self._ignore else graph
        except RecordingError as refusal:
            self._refusal = refusal

    @property
    def graph(self) -> Graph:
        """The graph of what ran in the block. After an exception it ends at the failing op.

        Raises:
            RecordingError: The block has not ended, the recorder failed, or compiled code was
                to be measured.
        """
        if self._graph is None:
            raise self._refusal or RecordingError(
                "the graph is not ready. Read it after the `with record(model)` block."
            )
        return self._graph

    def _graph_of_compiled(self, compiled: CompiledCall) -> Graph:
        """The block ran compiled and unwatched, so make its call again in a pass of our own."""
        if self._measure:
            raise RecordingError(
                "the block ran compiled code, which cannot be watched without changing its "
                "results. It ran as usual. To record it eagerly, put `record` inside "
                '`with torch.compiler.set_stance("force_eager"):`.'
            )
        call = StepCall(*compiled[:3], conditions=compiled.conditions)
        # What the call returns is the model's output, and no loss.
        graph = replay(self._model, call, measure=False, returns_loss=False).graph
        message = (
            "the block ran compiled code, so this is an eager pass of that one call. "
            "The rest of the block is not in it"
        )
        note = Finding("own_pass", graph.name, message, severity="note")
        return replace(graph, findings=(*graph.findings, note))


def checked_model(model: object, function: str) -> nn.Module:
    """The model, if it is one."""
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(
            f"{function}() takes a torch.nn.Module first, but got {type(model).__name__}. "
            "To record a method or a function, call it inside `with record(model):`."
        )
    return model
