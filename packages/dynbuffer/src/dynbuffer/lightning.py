"""Lightning callbacks for models with banks or dynamic buffers."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

try:
    import lightning.pytorch as pl
    from lightning.pytorch import callbacks
    from lightning.pytorch.strategies import Strategy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "dynbuffer.lightning needs Lightning. Install it with `pip install lightning`.",
        name=error.name,
    ) from error

from dynbuffer import _ranks, _torch
from dynbuffer._averaging import dynamic_buffers_hidden
from dynbuffer._bank import is_bank_rows
from dynbuffer._distributed import gather_into, keep_per_rank, per_rank_slots
from dynbuffer._module import dynamic_slots

__all__ = ["EMAWeightAveraging", "PerRankBanks", "WeightAveraging"]

# Where Lightning's weight averaging moves the model's state, to put the average in its place.
_UNAVERAGED = "current_model_state"


class PerRankBanks(pl.Callback):
    """Keeps each rank's banks apart under DDP, and puts the rows of all ranks in each checkpoint.

    Resuming gives each rank its rows back, or an even share at another world size.
    `load_from_checkpoint` gives one model all of them. `names` is as in `keep_per_rank`.
    """

    def __init__(self, names: Iterable[str] | None = None) -> None:
        self._names = names if names is None or isinstance(names, str) else tuple(names)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        keep_per_rank(pl_module, self._names)
        # Not `on_save_checkpoint`: Lightning skips that hook with `save_weights_only=True`.
        strategy = trainer.strategy
        vars(strategy)["lightning_module_state_dict"] = partial(_gathered_state, strategy)


def _gathered_state(strategy: Strategy) -> dict[str, Any]:
    state = type(strategy).lightning_module_state_dict(strategy)
    assert strategy.lightning_module is not None
    gather_into(state, strategy.lightning_module)
    return state


class WeightAveraging(callbacks.WeightAveraging):
    """Lightning's `WeightAveraging`, in which the averaged model uses the live dynamic buffers."""

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        with self._hidden(pl_module):
            super().on_train_batch_end(trainer, pl_module, *args, **kwargs)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        with self._hidden(pl_module):
            super().on_train_epoch_end(trainer, pl_module)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        with self._hidden(pl_module):
            super().on_train_end(trainer, pl_module)

    def on_validation_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        with self._hidden(pl_module):
            super().on_validation_epoch_start(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        with self._hidden(pl_module):
            super().on_validation_epoch_end(trainer, pl_module)

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        super().on_save_checkpoint(trainer, pl_module, checkpoint)
        _share_dynamic_entries(checkpoint, pl_module)

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # The copy may predate `PerRankBanks.setup`, and have no room for the rows of all ranks.
        if self._average_model is not None and (per_rank := per_rank_slots(pl_module)):
            keep_per_rank(self._average_model.module, per_rank)
        super().on_load_checkpoint(trainer, pl_module, checkpoint)

    def _hidden(self, pl_module: pl.LightningModule) -> AbstractContextManager[None]:
        average = self._average_model
        return dynamic_buffers_hidden(*([] if average is None else [pl_module, average]))


class EMAWeightAveraging(WeightAveraging, callbacks.EMAWeightAveraging):
    """Lightning's `EMAWeightAveraging`, with the changes of `WeightAveraging`."""


def _share_dynamic_entries(checkpoint: dict[str, Any], model: pl.LightningModule) -> None:
    """Give the averaged state in a checkpoint, if there is one, the model's dynamic buffers."""
    if _UNAVERAGED not in checkpoint:
        return
    live, averaged = checkpoint[_UNAVERAGED], checkpoint["state_dict"]
    for key, (module, name) in dynamic_slots(model).items():
        keys = [key, key + _ranks.TABLE_SUFFIX]
        if is_bank_rows(module, name):
            keys.append(key.removesuffix(name) + _torch.EXTRA_STATE)
        for entry in keys:
            averaged.pop(entry, None)
            if entry in live:
                averaged[entry] = live[entry]
