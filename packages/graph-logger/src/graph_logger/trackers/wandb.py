"""Weights & Biases: the viewer in the run's summary, the JSON as an artifact, and histograms."""

import re
from collections.abc import Callable
from typing import Any

from graph_logger.trackers.bundle import Bundle


def log(logger: Any, bundle: Bundle) -> None:
    """Store the graph without `run.log`, which would advance the run's step."""
    import wandb

    run = logger.experiment
    run.summary[bundle.name] = wandb.Html(bundle.text("html"), inject=False, data_is_not_path=True)
    name = re.sub(r"[^\w.-]", "-", f"{bundle.name}-{run.id}", flags=re.ASCII)
    artifact = wandb.Artifact(name, type="model-graph")
    artifact.add_file(bundle.file("json"))
    run.log_artifact(artifact)


def watch(logger: Any, model: Any, what: str, every: int) -> Callable[[], None]:
    """Turn on W&B's histograms, and return the function that turns them off."""
    run = logger.experiment
    run.watch(model, log=what, log_freq=max(every, 1), log_graph=False)

    def unwatch() -> None:
        run.unwatch(model)

    return unwatch
