import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import (
    FullStateDictConfig,
    FullyShardedDataParallel,
    StateDictType,
    fully_shard,
)
from torch.testing import assert_close
from torch.utils.data import DataLoader

from dynbuffer import DynamicBufferMixin, MemoryBank, gathered

HAS_AVERAGING = hasattr(L.pytorch.callbacks, "EMAWeightAveraging")
if HAS_AVERAGING:
    from dynbuffer.lightning import EMAWeightAveraging, WeightAveraging
needs_averaging = pytest.mark.skipif(
    not HAS_AVERAGING, reason="weight averaging needs Lightning 2.6"
)


class Detector(DynamicBufferMixin, L.LightningModule):
    """Each step takes 1 from the weight, so that its averages are known."""

    def __init__(self, max_rows=None):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))
        self.bank = MemoryBank(max_rows, "reservoir")
        self.norm = nn.BatchNorm1d(1, affine=False)
        self.register_buffer("latest", None)
        self.register_buffer("threshold", torch.empty(0))
        self.validated = []

    def training_step(self, batch):
        self.bank.append(batch + 100 * self.current_epoch, ids=batch[:, 0].long())
        self.latest = self.bank["ids"][-1 - self.global_step % 2 :, None]
        self.norm(batch.repeat(2, 1))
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


@pytest.mark.quick
@pytest.mark.parametrize("max_rows", [None, 5])
@pytest.mark.parametrize("validate_first", [False, True])
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, max_rows, validate_first):
    path = tmp_path / "one.ckpt"
    stopped = fit(Detector(max_rows), trainer(tmp_path, 1), path)
    loaded = Detector.load_from_checkpoint(path, max_rows=max_rows)
    assert_close(loaded.state_dict(), stopped.state_dict())

    model = Detector(max_rows)
    if validate_first:  # This loads, and makes buffers, in inference mode.
        trainer(tmp_path, 1).validate(model, data(), ckpt_path=path, verbose=False)
        assert model.threshold.is_inference()
    fit(model, trainer(tmp_path, 3), ckpt_path=path)
    assert_close(model.state_dict(), fit(Detector(max_rows), trainer(tmp_path, 3)).state_dict())


@needs_averaging
@pytest.mark.parametrize(
    ("callback", "weight"),
    [
        (lambda: WeightAveraging(), -2.5),
        (lambda: WeightAveraging(use_buffers=False), -2.5),
        (lambda: EMAWeightAveraging(decay=0.5), -3.125),
    ],
)
def test_weights_are_averaged_and_banks_are_not(tmp_path, callback, weight):
    path = tmp_path / "one.ckpt"
    averaging = callback()
    model = fit(Detector(), trainer(tmp_path, 1, averaging), path)
    assert model.validated[0] == (weight, 8)
    for each in model, Detector.load_from_checkpoint(path):
        assert each.weight.item() == weight
        assert each.bank.rows.flatten().tolist() == list(range(8))
        assert (each.latest.tolist(), each.threshold.tolist()) == ([[6], [7]], [0, 1, 2])


@needs_averaging
def test_an_averaged_run_resumes(tmp_path):
    saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    run = trainer(tmp_path, 2, WeightAveraging(), saving, enable_checkpointing=True)
    whole = fit(Detector(5), run)
    run = trainer(tmp_path, 2, WeightAveraging())
    resumed = fit(Detector(5), run, ckpt_path=tmp_path / "epoch=0.ckpt")
    assert_close(resumed.state_dict(), whole.state_dict())


def ddp(folder, epochs, *callbacks, **options):
    world = torch.distributed.get_world_size()
    return trainer(folder, epochs, *callbacks, strategy="ddp", devices=world, **options)


def train_with_ddp(rank, folder):
    for max_rows, averaging in (None, []), (3, [WeightAveraging] if HAS_AVERAGING else []):
        saving = ModelCheckpoint(folder / f"{max_rows}", "{epoch}", save_top_k=-1)
        callbacks = [make() for make in averaging]
        whole = fit(
            Detector(max_rows), ddp(folder, 2, *callbacks, saving, enable_checkpointing=True)
        )
        callbacks = [make() for make in averaging]
        path = folder / f"{max_rows}" / "epoch=0.ckpt"
        resumed = fit(Detector(max_rows), ddp(folder, 2, *callbacks), ckpt_path=path)
        assert_close(resumed.bank.state_dict(), whole.bank.state_dict())
        assert len(resumed.bank.rows.unique()) == (max_rows or 16)


def average_with_a_local_bank(rank, folder):
    model = Detector()
    run = ddp(folder, 1, WeightAveraging())
    model.replay = MemoryBank(local=True)
    model.replay.append(torch.tensor([rank]))
    fit(model, run)
    with pytest.raises(RuntimeError, match="local=True"):
        run.save_checkpoint(folder / "local.ckpt")
    with gathered(model):
        run.save_checkpoint(folder / "local.ckpt")
    assert torch.load(folder / "local.ckpt")["state_dict"]["replay.rows"].tolist() == [0, 1]


@needs_averaging
def test_a_local_bank_is_saved_only_inside_gathered(on_ranks):
    on_ranks(2, average_with_a_local_bank)


def resume_with_ddp(rank, folder):
    model = fit(Detector(), ddp(folder, 3), ckpt_path=folder / "None/epoch=1.ckpt")
    assert model.bank.rows.unique().tolist() == [*range(8), *range(100, 108), *range(200, 208)]


def test_a_ddp_checkpoint_holds_the_rows_of_all_ranks(on_ranks, tmp_path):
    on_ranks(2, train_with_ddp)
    model = Detector.load_from_checkpoint(tmp_path / "None/epoch=1.ckpt")
    assert sorted(model.bank.rows.flatten().tolist()) == [*range(8), *range(100, 108)]
    for world in 1, 3:
        on_ranks(world, resume_with_ddp)


def differ_outside_fit(rank, folder):
    model = Detector()
    run = ddp(folder, 1, use_distributed_sampler=False)
    run.validate(model, data(), verbose=False)
    model.threshold = torch.tensor([float(rank)])
    for overwrite in lambda: run.save_checkpoint(folder / "a"), lambda: run.validate(model, data()):
        with pytest.raises(ValueError, match="overwrite the dynamic buffer 'threshold'"):
            overwrite()
    assert model.threshold.item() == rank


def test_validating_and_saving_refuse_ranks_that_differ(on_ranks):
    on_ranks(2, differ_outside_fit)


def test_the_callback_spares_a_lightning_that_lacks_a_strategy(tmp_path, monkeypatch):
    monkeypatch.delattr(L.pytorch.strategies, "ModelParallelStrategy")
    assert len(fit(Detector(), trainer(tmp_path, 1)).bank) == 8


class Sharded(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(1, 2)
        self.register_buffer("fixed", torch.ones(1))
        nn.init.ones_(self.linear.weight)
        nn.init.ones_(self.linear.bias)

    def configure_model(self):
        if not hasattr(self, "bank"):
            is_fsdp2 = isinstance(self.trainer.strategy, ModelParallelStrategy)
            self.bank = MemoryBank()
            if is_fsdp2:
                fully_shard(self.linear, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        rows = batch[: 1 + self.global_rank] + 100 * self.current_epoch
        self.bank.append(rows, ids=rows[:, 0].long())
        return self.linear(batch).square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.trainer.model.parameters(), lr=0.001, momentum=0.5)


class FSDPOnCPU(FSDPStrategy):
    """Lightning refuses its own class on a CPU, where FSDP needs to be told the device."""

    def _setup_model(self, model):
        model.linear = FullyShardedDataParallel(
            model.linear, device_id=self.root_device, **self.kwargs
        )
        return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)

    def lightning_module_state_dict(self):
        if self._state_dict_type == "sharded":
            return super().lightning_module_state_dict()
        # Offloading from the CPU to the CPU makes FSDP read memory that it has freed.
        whole = StateDictType.FULL_STATE_DICT, FullStateDictConfig(rank0_only=True)
        with FullyShardedDataParallel.state_dict_type(self.model, *whole):
            return self.model.state_dict()


SHARDED = {
    "fsdp-full": lambda world: FSDPOnCPU(state_dict_type="full"),
    "fsdp-sharded": lambda world: FSDPOnCPU(state_dict_type="sharded"),
    "parallel-full": lambda world: ModelParallelStrategy(world, 1, False),
    "parallel-sharded": lambda world: ModelParallelStrategy(world, 1, True),
}


def fit_sharded(folder, epochs, save=None, **options):
    world = torch.distributed.get_world_size()
    run = trainer(folder, epochs, strategy=SHARDED[folder.name](world), devices=world)
    model = Sharded()
    run.fit(model, data(), **options)
    if save:
        run.save_checkpoint(folder / save)
    assert_close(model.bank.rows[:, 0].long(), model.bank["ids"])
    return model


def train_sharded(rank, folder):
    (folder,) = folder.iterdir()
    first = fit_sharded(folder, 1, "one.ckpt")
    resumed = fit_sharded(folder, 2, ckpt_path=folder / "one.ckpt")
    whole = fit_sharded(folder, 2)
    assert len(whole.bank) == 12
    assert_close(dict(resumed.bank.named_buffers()), dict(whole.bank.named_buffers()))
    assert_close(list(resumed.parameters()), list(whole.parameters()))
    torch.save(first.bank.rows.clone(), folder / f"rows{rank}.pt")


def resume_sharded(rank, folder):
    (folder,) = folder.iterdir()
    model = fit_sharded(folder, 2, ckpt_path=folder / "one.ckpt")
    assert_close(model.bank.rows[:6], torch.load(folder / "rows0.pt"))
    assert model.bank.rows[6:].min() >= 100


@pytest.mark.parametrize("name", SHARDED)
def test_sharded_strategies_resume_what_they_save(name, on_ranks, tmp_path):
    if name.startswith("parallel") and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this PyTorch cannot run FSDP2 on a CPU")
    (tmp_path / name).mkdir()
    on_ranks(2, train_sharded)
    for world in 1, 3:
        on_ranks(world, resume_sharded)
