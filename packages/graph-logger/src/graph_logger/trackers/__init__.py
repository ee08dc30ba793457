"""`log_graph`, over one module for each tracker. Each imports its client only on use."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from graph_logger.errors import ArgumentError, ArgumentTypeError
from graph_logger.graph import Graph
from graph_logger.recorder.generators import host_generators_kept
from graph_logger.trackers import comet, folder, lightning, mlflow, tensorboard, wandb
from graph_logger.trackers.bundle import Bundle

ADAPTERS: dict[tuple[str, str], Callable[[Any, Bundle], None]] = {
    ("torch", "SummaryWriter"): tensorboard.log,
    ("tensorboardX", "SummaryWriter"): tensorboard.log,
    ("wandb", "Run"): wandb.log,
    ("comet_ml", "CometExperiment"): comet.log,
    ("comet_ml", "BaseExperiment"): comet.log,
    ("mlflow", "Run"): mlflow.log,
}
"""What logs to an instance of each class, which is given by its package and its name."""


def log_graph(graph: Graph, tracker: Any, *, name: str = "model_graph") -> dict[str, Path | str]:
    """Store a graph in an experiment tracker or a folder, from any training loop.

    Args:
        graph: What `record` or `capture` gave.
        tracker: The `SummaryWriter` of PyTorch or tensorboardX, a W&B run, a Comet experiment, an
            MLflow run, a Lightning or Fabric logger, or the path or fsspec URL of a folder. A
            logger logs on rank zero only. With the others, call this on one rank.
        name: The stem of the files' names, and the key in the tracker.

    Returns:
        The "html" and "json" files in the folder, or in the log folder of a `SummaryWriter` or a
        logger. It is empty for a tracker that has no such folder.

    Raises:
        TypeError: `graph` is not a `Graph`, or `tracker` is none of the above.
        ValueError: `name` is empty or holds a folder.
        OSError: The folder cannot be written.

    Examples:
        >>> import torch
        >>> from graph_logger import capture, log_graph
        >>> graph = capture(torch.nn.Linear(4, 2), torch.ones(4))
        >>> log_graph(graph, "runs")["html"].name
        'model_graph.html'
    """
    if not isinstance(graph, Graph):
        raise ArgumentTypeError(
            f"log_graph() takes a Graph first, but got {type(graph).__name__}. "
            "Get one from capture(model, ...) or recording.graph."
        )
    check_name(name)
    if lightning.is_logger(tracker) and not lightning.is_rank_zero():
        return {}
    place = folder_of(tracker)
    with bundled(graph, name) as bundle:
        files = {} if place is None else folder.write(place, bundle)
        if not isinstance(tracker, str | os.PathLike):
            send(tracker, bundle)
    return files


def folder_of(tracker: Any) -> str | None:
    """The folder that gets the files, if the tracker has one. This refuses an unknown tracker."""
    if lightning.is_logger(tracker):
        place = tracker.log_dir or (None if lightning.kind_of(tracker) else tracker.save_dir or ".")
    elif isinstance(tracker, str | os.PathLike):
        place = tracker
    elif _adapter(tracker) is tensorboard.log:
        place = getattr(tracker, "logdir", None) or tracker.get_logdir()
    else:
        place = None
    return None if place is None else os.fspath(place)


def send(tracker: Any, bundle: Bundle) -> None:
    """Store the graph in a tracker, or in the one behind a Lightning logger if there is one."""
    if not lightning.is_logger(tracker):
        _adapter(tracker)(tracker, bundle)
    elif lightning.kind_of(tracker) == "MLFlowLogger":  # It has a client of its own.
        mlflow.log_with(tracker.experiment, tracker.run_id, bundle)
    elif lightning.kind_of(tracker):
        send(tracker.experiment, bundle)


@contextmanager
def bundled(graph: Graph, name: str) -> Iterator[Bundle]:
    """The graph, ready to send. Training must not notice if a client draws random numbers."""
    with host_generators_kept(), tempfile.TemporaryDirectory() as scratch:
        yield Bundle(graph, name, Path(scratch))


def check_name(name: object) -> None:
    """Refuse a name that would not be the stem of a file in the log folder."""
    if not isinstance(name, str) or not name or not set(name).isdisjoint("/\\"):
        raise ArgumentError(f"name must be a file name with no folder in it, but is {name!r}.")


def _adapter(tracker: object) -> Callable[[Any, Bundle], None]:
    for base in type(tracker).__mro__:
        if adapter := ADAPTERS.get((base.__module__.partition(".")[0], base.__name__)):
            return adapter
    raise ArgumentTypeError(
        f"cannot log a graph to {type(tracker).__name__}. Pass a SummaryWriter, a W&B run, "
        "a Comet experiment, an MLflow run, a Lightning or Fabric logger, or a folder."
    )
