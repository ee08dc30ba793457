"""One module for each tracker. Each has `log(logger, bundle)`, and imports its client on use."""

from collections.abc import Callable
from typing import Any

from graph_logger.trackers import comet, mlflow, tensorboard, wandb
from graph_logger.trackers.bundle import Bundle

_LIGHTNING_PACKAGES = ("lightning", "lightning_fabric", "pytorch_lightning")

ADAPTERS: dict[str, Callable[[Any, Bundle], None]] = {
    "CometLogger": comet.log,
    "MLFlowLogger": mlflow.log,
    "TensorBoardLogger": tensorboard.log,
    "WandbLogger": wandb.log,
}


def tracker_of(logger: object) -> str | None:
    """The key in `ADAPTERS` of the Lightning logger that this one is, or derives from."""
    for base in type(logger).__mro__:
        if base.__name__ in ADAPTERS and base.__module__.partition(".")[0] in _LIGHTNING_PACKAGES:
            return base.__name__
    return None
