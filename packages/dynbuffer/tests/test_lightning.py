import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from dynbuffer import DynamicBufferMixin, MemoryBank, gather
from dynbuffer.lightning import EMAWeightAveraging, PerRankBanks, WeightAveraging


class Detector(DynamicBufferMixin, L.LightningModule):
    """Each step takes 1 from the weight, so that its averages are known."""

    def __init__(self, max_rows=None):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))
        self.bank, self.norm = MemoryBank(max_rows, "reservoir"), nn.BatchNorm1d(1, affine=False)
        self.register_buffer("latest", None)
        self.register_buffer("threshold", torch.empty(0))
        self.validated = []

    def training_step(self, batch):
        self.bank.append(batch + 100 * self.current_epoch)
        self.latest = batch[: 1 + self.global_step % 2].long()
        self.norm(batch)
        return self.weight.sum() + 0 * (self.weight * self.bank.rows).sum()

    def validation_step(self, batch):
        self.threshold = self.bank.rows.flatten()[:3].clone()
        self.validated.append((self.weight.item(), len(self.bank)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def data():
    return DataLoader(torch.arange(8.0)[:, None], batch_size=2)


def trainer(folder, epochs, *callbacks, **options):
    options = {"devices": 1, "enable_checkpointing": False} | options
    return L.Trainer(
        accelerator="cpu",
        default_root_dir=folder,
        max_epochs=epochs,
        callbacks=list(callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **options,
    )


def fit(model, run, save=None, **options):
    run.fit(model, data(), data(), **options)
    if save:
        run.save_checkpoint(save)
    return model


@pytest.mark.parametrize("max_rows", [None, 5])
@pytest.mark.parametrize("validate_first", [False, True])
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, max_rows, validate_first):
    path = tmp_path / "one.ckpt"
    stopped = fit(Detector(max_rows), trainer(tmp_path, 1), path)
    loaded = Detector.load_from_checkpoint(path, max_rows=max_rows, weights_only=True)
    assert_close(loaded.state_dict(), stopped.state_dict())

    model = Detector(max_rows)
    if validate_first:  # This loads, and makes buffers, in inference mode.
        trainer(tmp_path, 1).validate(model, data(), ckpt_path=path, verbose=False)
        assert model.threshold.is_inference()
    fit(model, trainer(tmp_path, 3), ckpt_path=path)
    assert_close(model.state_dict(), fit(Detector(max_rows), trainer(tmp_path, 3)).state_dict())


@pytest.mark.parametrize(
    ("callback", "weight"),
    [
        (WeightAveraging, -2.5),
        (lambda: WeightAveraging(use_buffers=False), -2.5),
        (lambda: EMAWeightAveraging(decay=0.5), -3.125),
    ],
)
def test_weights_are_averaged_and_banks_are_not(tmp_path, callback, weight):
    path, averaging = tmp_path / "one.ckpt", callback()
    model = fit(Detector(), trainer(tmp_path, 1, averaging), path)
    assert model.validated[0] == (weight, 8)
    for each in model, Detector.load_from_checkpoint(path):
        assert each.weight.item() == weight
        assert each.bank.rows.flatten().tolist() == list(range(8))
        assert (each.latest.tolist(), each.threshold.tolist()) == ([[6], [7]], [0, 1, 2])


def test_an_averaged_run_resumes(tmp_path):
    saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    run = trainer(tmp_path, 2, WeightAveraging(), saving, enable_checkpointing=True)
    whole = fit(Detector(5), run)
    run = trainer(tmp_path, 2, WeightAveraging())
    resumed = fit(Detector(5), run, ckpt_path=tmp_path / "epoch=0.ckpt")
    assert_close(resumed.state_dict(), whole.state_dict())


def train_on_two_ranks(rank, folder):
    def run(epochs, *callbacks, **options):
        callbacks = *callbacks, PerRankBanks(["bank", "latest", "threshold"])
        return trainer(folder, epochs, *callbacks, strategy="ddp", devices=2, **options)

    for max_rows, averaging in (None, []), (3, [WeightAveraging]):
        saving = ModelCheckpoint(folder / f"{max_rows}", "{epoch}", save_top_k=-1)
        callbacks = [make() for make in averaging]
        whole = fit(Detector(max_rows), run(2, *callbacks, saving, enable_checkpointing=True))
        callbacks = [make() for make in averaging]
        path = folder / f"{max_rows}" / "epoch=0.ckpt"
        resumed = fit(Detector(max_rows), run(2, *callbacks), ckpt_path=path)
        assert_close(resumed.state_dict(), whole.state_dict())
        assert len(gather(resumed.bank).unique()) == (6 if max_rows else 16)

    saving = ModelCheckpoint(folder / "only", "weights", save_weights_only=True)
    fit(Detector(), run(2, saving, enable_checkpointing=True))


def test_a_ddp_checkpoint_holds_the_rows_of_all_ranks(on_two_ranks, tmp_path):
    on_two_ranks(train_on_two_ranks)
    for name in "None/epoch=1.ckpt", "only/weights.ckpt":
        model = Detector.load_from_checkpoint(tmp_path / name)
        assert sorted(model.bank.rows.flatten().tolist()) == [*range(8), *range(100, 108)]
    assert len(Detector.load_from_checkpoint(tmp_path / "3/epoch=1.ckpt").bank) == 6
    alone = fit(
        Detector(), trainer(tmp_path, 3, PerRankBanks()), ckpt_path=tmp_path / "None/epoch=1.ckpt"
    )
    assert len(alone.bank.rows.unique()) == 24
