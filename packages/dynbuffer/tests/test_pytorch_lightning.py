"""The separate `pytorch_lightning` package, whose callback has the same hooks as `lightning`'s."""

import pickle

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from dynbuffer import DynamicBufferMixin, MemoryBank


class Detector(DynamicBufferMixin, pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))
        self.bank = MemoryBank()
        self.register_buffer("threshold", torch.empty(0))

    def training_step(self, batch):
        self.bank.append(batch)
        return self.weight.sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def data():
    return DataLoader(torch.arange(8.0), batch_size=2)


def trainer(**options):
    return pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, **options)


@pytest.mark.quick
@pytest.mark.skipif(
    not hasattr(pl.callbacks, "EMAWeightAveraging"), reason="weight averaging needs Lightning 2.6"
)
def test_an_average_that_lags_is_saved_with_the_live_bank(tmp_path):
    averaging = pl.callbacks.EMAWeightAveraging(update_every_n_steps=10)
    run = trainer(default_root_dir=tmp_path, callbacks=[averaging])
    model = Detector()
    run.fit(model, data(), data())
    for each in model, Detector.load_from_checkpoint(run.checkpoint_callback.best_model_path):
        assert each.weight.item() == -1
        assert each.bank.rows.tolist() == list(range(8))


def differ(rank, folder):
    model = Detector()
    run = trainer(default_root_dir=folder, strategy="ddp", devices=2, use_distributed_sampler=False)
    run.validate(model, data(), verbose=False)
    model.threshold = torch.tensor([float(rank)])
    with pytest.raises(ValueError, match="overwrite the dynamic buffer 'threshold'"):
        run.save_checkpoint(folder / "a")
    with pytest.raises(ValueError, match="'threshold' with one rank's"):
        run.validate(model, data())


def test_the_callback_compares_the_ranks(on_ranks):
    on_ranks(2, differ)


@pytest.mark.quick
def test_the_callback_can_be_sent_to_a_spawned_rank(tmp_path):
    callbacks = trainer(default_root_dir=tmp_path).callbacks
    (own,) = [each for each in callbacks if type(each).__name__ == "DynamicShapes"]
    assert isinstance(pickle.loads(pickle.dumps(own)), pl.Callback)
