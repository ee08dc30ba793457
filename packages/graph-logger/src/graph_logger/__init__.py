"""The real graph of a PyTorch training step, with what it costs and where it broke."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from graph_logger.comparison import Change, diff
from graph_logger.errors import GraphFileError, GraphLoggerError, GraphLoggerWarning, RecordingError
from graph_logger.graph import (
    Call,
    Edge,
    Finding,
    Graph,
    Holder,
    Memory,
    Module,
    Moment,
    Node,
    Output,
    Parameter,
)

if TYPE_CHECKING:
    from graph_logger.comparison.divergence import compare
    from graph_logger.integrations.guard import guard
    from graph_logger.integrations.lightning import GraphLogger
    from graph_logger.recorder.extensions import mark_stateless
    from graph_logger.recording import Recording, capture, record
    from graph_logger.trackers import log_graph

__version__ = "0.2.0"

__all__ = [
    "Call",
    "Change",
    "Edge",
    "Finding",
    "Graph",
    "GraphFileError",
    "GraphLogger",
    "GraphLoggerError",
    "GraphLoggerWarning",
    "Holder",
    "Memory",
    "Module",
    "Moment",
    "Node",
    "Output",
    "Parameter",
    "Recording",
    "RecordingError",
    "capture",
    "compare",
    "diff",
    "guard",
    "log_graph",
    "mark_stateless",
    "record",
]

# Reading and drawing a saved graph needs neither PyTorch nor Lightning, so these load on use.
_LAZY = {
    "GraphLogger": "integrations.lightning",
    "Recording": "recording",
    "capture": "recording",
    "compare": "comparison.divergence",
    "guard": "integrations.guard",
    "log_graph": "trackers",
    "mark_stateless": "recorder.extensions",
    "record": "recording",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
