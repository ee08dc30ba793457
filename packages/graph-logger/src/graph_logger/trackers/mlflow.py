"""MLflow: artifacts of the run."""

from typing import Any

from graph_logger.trackers.bundle import Bundle


def log(logger: Any, bundle: Bundle) -> None:
    """Store the viewer, the picture and the JSON."""
    for suffix in ("html", "json", "svg"):
        logger.experiment.log_artifact(logger.run_id, bundle.file(suffix))
