import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from dynbuffer import DynamicBufferModule, MemoryBank, gathered, make_dynamic, sized_state_dict


class Model(DynamicBufferModule):
    def __init__(self, local=False):
        super().__init__()
        self.linear = nn.Linear(1, 2)
        self.bank = MemoryBank(local=local)
        self.unused = MemoryBank()
        self.register_buffer("mean", None)

    def forward(self, x):
        return self.linear(x).sum()


def fit(model, *ids):
    ids = torch.tensor(ids, dtype=torch.int64)
    model.bank.append(ids[:, None], labels=-ids)
    return model


def ids(model):
    assert_close(model.bank.rows[:, 0], -model.bank["labels"])
    return model.bank.rows[:, 0].tolist()


def load(model, folder):
    state = {"model": sized_state_dict(model, folder, prefix="model")}
    dcp.load(state, checkpoint_id=folder)
    model.load_state_dict(state["model"])
    return model


@pytest.mark.parametrize("mean", [None, torch.ones(3)])
def test_buffers_are_sized_from_the_metadata(tmp_path, mean):
    saved = fit(Model(), 16777217, 2)
    model = Model()
    saved.mean = mean
    dcp.save(get_model_state_dict(saved), checkpoint_id=tmp_path)
    state = sized_state_dict(model, dcp.FileSystemReader(tmp_path))
    assert len(model.bank) == 0
    dcp.load(state, checkpoint_id=tmp_path)
    set_model_state_dict(model, state)
    assert_close([model.state_dict(), model.mean], [saved.state_dict(), mean])


def test_a_checkpoint_with_no_key_for_none_loads(tmp_path):
    state = fit(Model(), 1).state_dict()
    del state["mean"]
    dcp.save({"model": state}, checkpoint_id=tmp_path)
    assert ids(load(Model(), tmp_path)) == [1]


@pytest.mark.parametrize("fitted", ["bank", "mean"])
def test_a_load_without_room_names_the_remedy(tmp_path, fitted):
    saved = Model()
    if fitted == "bank":
        saved.bank.append(torch.ones(2))
    else:
        saved.mean = torch.ones(2)
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match=rf"dynbuffer\.sized_state_dict.*{fitted}"):
        dcp.load(Model().state_dict(), checkpoint_id=tmp_path)
    assert b"dynbuffer" not in (tmp_path / ".metadata").read_bytes().replace(bytes(tmp_path), b"")


def test_a_listed_buffer_that_is_not_registered_is_never_left_out(tmp_path):
    saved, model = nn.ModuleList([DynamicBufferModule(), DynamicBufferModule()])
    saved.dynamic_buffers = model.dynamic_buffers = ("mean",)
    model.load_state_dict(saved.state_dict())
    assert not hasattr(model, "mean")
    saved.register_buffer("mean", torch.ones(2))
    dcp.save({"model": saved.state_dict()}, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match=r"dynbuffer\.sized_state_dict"):
        dcp.load({"model": model.state_dict()}, checkpoint_id=tmp_path)
    with pytest.raises(RuntimeError, match="Register that buffer as None"):
        get_model_state_dict(model)
    assert_close(load(model, tmp_path).mean, saved.mean)


def test_sizing_never_skips_a_buffer_that_was_registered_during_use(tmp_path):
    saved = nn.ModuleDict({"head": Model()})
    model = nn.ModuleDict({"head": Model()})
    saved.head.register_buffer("late", torch.ones(2))
    dcp.save({"model": saved.state_dict()}, checkpoint_id=tmp_path)
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"head\.late"'):
        load(model, tmp_path)
    model.head.register_buffer("late", None)
    assert_close(load(model, tmp_path).head.late, saved.head.late)


def test_a_wrong_prefix_is_named(tmp_path):
    dcp.save({"app": {"model": fit(Model(), 1).state_dict()}}, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match=r"'app\.model\..*Check `prefix`"):
        sized_state_dict(Model(), tmp_path)
    assert sized_state_dict(Model(), str(tmp_path), "app.model.")["bank.rows"].shape == (1, 1)


def test_a_wrapped_model_is_named(tmp_path):
    dcp.save(Model().state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="pass the model itself"):
        sized_state_dict(torch.compile(Model(), backend="eager"), tmp_path)


def test_parameters_are_sized_too(tmp_path):
    saved = nn.Embedding(5, 2)
    model = make_dynamic(nn.Embedding(1, 2), parameters=["weight"])
    dcp.save({"model": saved.state_dict()}, checkpoint_id=tmp_path)
    assert_close(load(model, tmp_path).weight, saved.weight)


def fsdp2(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),))) or model


def fsdp1(model):
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    FullyShardedDataParallel.set_state_dict_type(model, StateDictType.FULL_STATE_DICT)
    return model


def save_sharded(rank, folder):
    own = [(1,), (2, 3, 4)][rank]
    for wrap in DistributedDataParallel, fsdp1, fsdp2:
        model = Model()
        wrapped = wrap(model)
        wrapped(torch.ones(1, 1)).backward()
        fit(model, *own)
        dcp.save({"model": get_model_state_dict(wrapped)}, checkpoint_id=folder / wrap.__name__)
        state = {"model": get_model_state_dict(wrapped)}
        dcp.load(state, checkpoint_id=folder / wrap.__name__)
        set_model_state_dict(wrapped, state["model"])
        assert ids(model) == [1, 2, 3, 4]

    # Rank 0 alone has the file, as under Accelerate.
    for offload in False, True:
        whole = StateDictOptions(True, cpu_offload=offload, broadcast_from_rank0=True)
        state = fit(Model(), *own).state_dict()
        resumed = fsdp2(Model())
        set_model_state_dict(resumed, {} if rank else state, options=whole)
        assert ids(resumed) == [1, 2, 3, 4]

    model = fit(fsdp2(Model(local=True)), *own)
    with gathered(model):
        dcp.save({"model": get_model_state_dict(model)}, checkpoint_id=folder / "local")
    assert ids(load(fsdp2(Model(local=True)), folder / "local")) == list(own)

    words = fsdp2(make_dynamic(nn.Embedding(4, 1), parameters=["weight"]))
    with pytest.raises(RuntimeError, match="before you shard"):
        words.load_state_dict({"weight": torch.ones(6, 1)})


def resume_sharded(rank, folder):
    for name in "DistributedDataParallel", "fsdp1", "fsdp2", "local":
        model = fit(load(fsdp2(Model()), folder / name), 5 + rank)
        assert ids(model) == list(range(1, 5 + dist.get_world_size()))


needs_fsdp2 = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this PyTorch cannot run FSDP2 on a CPU"
)


@needs_fsdp2
def test_a_distributed_checkpoint_keeps_every_row_with_its_label(on_ranks):
    on_ranks(2, save_sharded)
    for world in 1, 2, 3:
        on_ranks(world, resume_sharded)


def declared(mean=None):
    linear = nn.Linear(1, 2)
    linear.register_buffer("mean", mean)
    return make_dynamic(linear)


def differ_under_fsdp(rank, folder):
    for wrap in fsdp1, fsdp2:
        for model in Model(), declared():
            wrapped = wrap(model)
            model.mean = torch.ones(2)
            wrapped(torch.ones(1, 1)).sum().backward()
            model.mean = torch.ones(2) + rank
            with pytest.raises(ValueError, match="overwrite the dynamic buffer 'mean'"):
                wrapped(torch.ones(1, 1))
            with pytest.raises(ValueError, match="overwrite the dynamic buffer 'mean'"):
                get_model_state_dict(wrapped)

    model = Model()
    if rank == 0:  # As before `sync_module_states=True`.
        model.bank.load_state_dict({"rows": torch.ones(2)}, strict=False)
    with pytest.raises(ValueError, match="hold different banks"):
        fsdp1(model)


@needs_fsdp2
def test_fsdp_refuses_ranks_that_differ(on_ranks):
    on_ranks(2, differ_under_fsdp)


def set_buffers_that_are_none(rank, folder):
    whole = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    for mean in None, torch.ones(3):
        for options in None, whole:
            state = declared(mean).state_dict()
            model = copy.deepcopy(declared())
            ddp = DistributedDataParallel(model)
            set_model_state_dict(ddp, {} if rank and options else state, options=options)
            assert_close(model.mean, mean)


def test_set_model_state_dict_reaches_a_declared_buffer_that_is_none(on_ranks):
    on_ranks(2, set_buffers_that_are_none)
