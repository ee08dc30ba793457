"""Accelerate and the Transformers Trainer, with no extra call, at three world sizes."""

from contextlib import contextmanager
from unittest.mock import patch

import peft
import pytest
import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from torch import nn
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from transformers import PreTrainedConfig, PreTrainedModel, Trainer, TrainingArguments

from dynbuffer import MemoryBank, PreTrainedMixin


class Head(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.bank = MemoryBank(columns=columns)

    def forward(self, x):
        self.bank.append(x, ids=x[:, 0].long())


class Model(PreTrainedMixin, PreTrainedModel):
    config_class = PreTrainedConfig

    def __init__(self, config=None, columns=()):
        super().__init__(config or PreTrainedConfig())
        self.linear = nn.Linear(1, 1)
        self.head = Head(columns)
        self.post_init()

    def get_input_embeddings(self):
        return None

    def forward(self, x):
        self.head(x)
        return {"loss": self.linear(x).square().mean()}


def ids(model):
    assert_close(model.head.bank.rows[:, 0].long(), model.head.bank["ids"])
    return model.head.bank["ids"].tolist()


def new_accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)  # It remembers the world size.
    return Accelerator(cpu=True)


def save_with_accelerate(rank, folder):
    own = [[1], [2, 3, 4]][rank]
    accelerator = new_accelerator()
    model = Model()
    wrapped = accelerator.prepare(model)
    for rows in own[:1], own[1:]:
        wrapped(torch.tensor(rows).float()[:, None])["loss"].backward()
    accelerator.save_state(folder / "state")
    accelerator.save_model(model, folder / "model")


def resume_with_accelerate(rank, folder):
    accelerator = new_accelerator()
    model = Model()
    wrapped = accelerator.prepare(model)
    accelerator.load_state(folder / "state")
    wrapped(torch.tensor([[5.0 + rank]]))["loss"].backward()
    assert ids(model) == list(range(1, 5 + accelerator.num_processes))
    if rank == 0:
        served = Model.from_pretrained(folder / "model", config=PreTrainedConfig())
        assert ids(served) == [1, 2, 3, 4]


def test_accelerate_keeps_every_row(on_ranks):
    on_ranks(2, save_with_accelerate)
    for world in 1, 2, 3:
        on_ranks(world, resume_with_accelerate)


def build(with_peft):
    torch.manual_seed(0)
    if not with_peft:
        return Model()
    config = peft.LoraConfig(r=1, target_modules=["linear"], modules_to_save=["head"])
    return peft.get_peft_model(Model(columns=["ids"]), config)


def train(folder, model, epochs, checkpoint=None, **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=epochs,
        per_device_train_batch_size=2,
        lr_scheduler_type="constant",
        save_strategy="epoch",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
        ddp_find_unused_parameters=False,
        **options,
    )
    rows = [{"x": torch.tensor([float(value)])} for value in range(12)]
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train(checkpoint and str(checkpoint))
    trainer.save_model()
    torch.distributed.barrier()
    return model


def train_twice(rank, folder):
    for with_peft in False, True:
        home = folder / str(with_peft)
        whole = train(home, build(with_peft), 2)
        resumed = train(folder / "again", build(with_peft), 2, home / "checkpoint-3")
        assert ids(resumed) == ids(whole)
        assert sorted(ids(whole)) == sorted([*range(12)] * 2)
        assert_close(list(resumed.parameters()), list(whole.parameters()))


def resume_training(rank, folder):
    twice = sorted([*range(12)] * 2)
    saved = ids(Model.from_pretrained(folder / "False"))
    assert sorted(saved) == twice
    for with_peft in False, True:
        checkpoint = folder / str(with_peft) / "checkpoint-6"
        resumed = ids(train(folder / "other", build(with_peft), 4, checkpoint))
        assert resumed[:24] == saved
        assert sorted(resumed[24:36]) == list(range(12))
    served = peft.PeftModel.from_pretrained(Model(columns=["ids"]), folder / "True")
    assert ids(served) == saved


def test_the_trainer_keeps_every_row(on_ranks):
    on_ranks(2, train_twice)
    for world in 1, 3:
        on_ranks(world, resume_training)


@contextmanager
def fsdp_on_cpu():
    """Accelerate drops its FSDP plugin on a CPU. This keeps it, as Accelerate does on a GPU."""
    stock = AcceleratorState.__init__

    def initialize(state, *args, fsdp_plugin=None, **kwargs):
        stock(state, *args, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    with patch.object(AcceleratorState, "__init__", initialize), patch.dict("os.environ"):
        yield


def fsdp_options(kind):
    return {"auto_wrap_policy": "NO_WRAP", "state_dict_type": f"{kind}_STATE_DICT"}


def shard_with_accelerate(rank, folder):
    def prepared(kind):
        AcceleratorState._reset_state(reset_partial_state=True)
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, cpu_ram_efficient_loading=True, **fsdp_options(kind)
        )
        accelerator = Accelerator(cpu=True, fsdp_plugin=plugin)
        model = Model()
        if kind == "FULL":  # These rows must survive the sharding.
            model.head(torch.tensor([[rank + 1.0]]))
        accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        assert isinstance(model.linear.weight, DTensor)
        return accelerator, model

    with fsdp_on_cpu():
        for kind in "FULL", "SHARDED":
            accelerator, model = prepared(kind)
            model(torch.tensor([[rank + 3.0]]))["loss"].backward()
            accelerator.save_state(folder / kind)
        accelerator, model = prepared("FULL")
        assert ids(model) == [1, 2]
        accelerator.load_state(folder / "FULL")
        assert ids(model) == [1, 2, 3, 4]
        with pytest.raises(CheckpointException, match="FULL_STATE_DICT"):
            prepared("SHARDED")[0].load_state(folder / "SHARDED")


def shard_with_the_trainer(rank, folder):
    def run(home, checkpoint=None):
        config = {"version": 2, **fsdp_options("FULL")}
        return train(folder / home, build(False), 2, checkpoint, fsdp=True, fsdp_config=config)

    with fsdp_on_cpu():
        whole = run("whole")
        resumed = run("again", folder / "whole" / "checkpoint-3")
    assert isinstance(resumed.linear.weight, DTensor)
    assert sorted(ids(whole)) == sorted([*range(12)] * 2)
    assert ids(resumed) == ids(whole) == ids(Model.from_pretrained(folder / "whole"))


@pytest.mark.parametrize("task", [shard_with_accelerate, shard_with_the_trainer])
def test_fsdp2_keeps_every_row(on_ranks, task):
    on_ranks(2, task)
