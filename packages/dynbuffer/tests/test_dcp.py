import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from dynbuffer import (
    DynamicBufferModule,
    MemoryBank,
    gather_state_dict,
    keep_per_rank,
    sized_state_dict,
)


class Model(DynamicBufferModule):
    def __init__(self, *ids):
        super().__init__()
        self.linear, self.bank, self.unused = nn.Linear(1, 1), MemoryBank(), MemoryBank()
        self.register_buffer("ids", torch.tensor(ids) if ids else None)
        if ids:
            self.bank.append(self.ids[:, None])


ROWS = ["bank", "unused", "ids"]


def load(model, folder):
    state = {"model": sized_state_dict(model, folder, prefix="model")}
    dcp.load(state, checkpoint_id=folder)
    model.load_state_dict(state["model"])
    return model


def test_buffers_are_sized_from_the_metadata(tmp_path):
    saved, model = Model(16777217, 2), Model()
    dcp.save(get_model_state_dict(saved), checkpoint_id=tmp_path)
    state = sized_state_dict(model, dcp.FileSystemReader(tmp_path))
    assert len(model.bank) == 0
    dcp.load(state, checkpoint_id=tmp_path)
    set_model_state_dict(model, state)
    assert_close(model.state_dict(), saved.state_dict())


def test_a_wrong_prefix_is_named(tmp_path):
    dcp.save({"app": {"model": Model(1).state_dict()}}, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match=r"Try prefix='app\.model'"):
        sized_state_dict(Model(), tmp_path)
    assert sized_state_dict(Model(), str(tmp_path), "app.model.")["ids"].shape == (1,)


def save_and_load(rank, folder):
    for name, ids in ("uneven", [(1,), (2, 3, 4)]), ("one empty", [(), (5, 6)]):
        model = DistributedDataParallel(keep_per_rank(Model(*ids[rank]), ROWS)).module
        dcp.save({"model": gather_state_dict(model)}, checkpoint_id=folder / name)
        resumed = load(keep_per_rank(Model()), folder / name)
        assert resumed.bank.rows.flatten().tolist() == resumed.ids.tolist() == list(ids[rank])
    shared = load(keep_per_rank(Model()), folder / "single")
    assert shared.bank.rows.flatten().tolist() == [[7], [8, 9]][rank]


def test_per_rank_banks_lose_no_row_at_any_world_size(on_two_ranks, tmp_path):
    state = gather_state_dict(keep_per_rank(Model(7, 8, 9), ROWS))
    dcp.save({"model": state}, checkpoint_id=tmp_path / "single")
    on_two_ranks(save_and_load)
    for name, ids in ("uneven", [1, 2, 3, 4]), ("one empty", [5, 6]):
        model = load(Model(), tmp_path / name)
        assert model.bank.rows.flatten().tolist() == model.ids.tolist() == ids


def test_a_wrapped_model_is_named(tmp_path):
    dcp.save(Model(1).state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="Pass the model itself"):
        sized_state_dict(torch.compile(Model(), backend="eager"), tmp_path)
