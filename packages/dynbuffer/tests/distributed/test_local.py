import copy
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from dynbuffer import MemoryBank, gathered
from dynbuffer._bank.checkpoints import own_share
from dynbuffer._bank.saved import Header, Part

pytestmark = pytest.mark.quick
FROZEN = Path(__file__).parents[1] / "frozen"


def build(*settings, local=True):
    model = nn.Linear(1, 1)
    model.bank = MemoryBank(*settings, local=local)
    return model


def save_and_resume(rank, folder):
    model = build(4, "reservoir")
    resumed = build(4, "reservoir")
    ddp = DistributedDataParallel(model)
    for ids in torch.arange(10 * rank, 10 * rank + 3 + 4 * rank).tensor_split(2):
        model.bank.append(ids.float(), ids=ids)
        ddp(torch.ones(1, 1)).sum().backward()
    for save in model.state_dict, lambda: pickle.dumps(model):
        with pytest.raises(RuntimeError, match=r"'bank' has local=True.*gathered"):
            save()
    with gathered(ddp):
        torch.save(model.state_dict(), folder / f"{rank}.pt")
        for save in copy.deepcopy(model).state_dict, lambda: pickle.dumps(model):
            with pytest.raises(RuntimeError, match="has local=True"):
                save()
    resumed.load_state_dict(torch.load(folder / f"{rank}.pt"))
    for each in model, resumed:
        each.bank.append(torch.arange(50.0, 70), ids=torch.arange(50, 70))
    assert_close(resumed.bank.rows, model.bank.rows)

    alone = build()
    if rank:
        alone.bank.append(torch.ones(2), ids=torch.arange(2))
    with gathered(alone):
        assert alone.state_dict()["bank.column_ids"].tolist() == [0, 1]

    for name in "gathered-v1", "bank-v2":
        bank = MemoryBank(local=True)
        bank.load_state_dict(load_file(FROZEN / f"{name}.safetensors"))
        assert bank.rows.tolist() == [[0, 1], [10, 11, 12]][rank]


def share_out(rank, folder):
    state = torch.load(folder / "0.pt")
    model = build()
    model.load_state_dict(state)
    assert len(model.bank) in (7 // dist.get_world_size(), 7 // dist.get_world_size() + 1)
    with gathered(model):
        assert_close(model.state_dict()["bank.column_ids"], state["bank.column_ids"])


def test_local_banks_are_saved_together_and_shared_out_again(on_ranks, tmp_path):
    on_ranks(2, save_and_resume)
    for world in 1, 3:
        on_ranks(world, share_out)
    state = torch.load(tmp_path / "1.pt")
    whole = build(7, local=False)
    assert_close(state, torch.load(tmp_path / "0.pt"))
    whole.load_state_dict(state)
    assert whole.bank.rows[:3].tolist() == [0, 1, 2]
    with pytest.raises(RuntimeError, match="max_rows of 7 or more"):
        build(4, local=False).load_state_dict(state)


def test_one_ranks_part_from_the_last_release_loads_and_says_what_it_is():
    bank = MemoryBank()
    with pytest.warns(UserWarning, match="only one of 2 ranks"):
        bank.load_state_dict({"rows": torch.ones(3), "_extra_state": torch.tensor([1, 3, 0, 1, 2])})
    assert len(bank) == 3


def test_parts_that_do_not_add_up_are_refused():
    state = load_file(FROZEN / "gathered-v1.safetensors") | {"rows": torch.ones(3)}
    with pytest.raises(RuntimeError, match="saved 5 rows, but there are 3"):
        MemoryBank(local=True).load_state_dict(state)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.integers(1, 8))
def test_sharing_out_loses_and_repeats_no_row(sizes, world):
    parts = [Part(size, 3 * size, 7) for size in sizes]
    rows = torch.arange(sum(sizes))
    header = Header(3 * len(rows), 7, parts=parts)
    shares = [own_share({"rows": rows}, header, rank, world) for rank in range(world)]
    assert torch.equal(torch.cat([columns["rows"] for columns, _ in shares]), rows)
    own = [Part(len(columns["rows"]), each.seen, each.seed) for columns, each in shares]
    assert all(part.size <= part.seen for part in own)
    assert sum(part.seen for part in own) == 3 * len(rows)
    if world == len(sizes):
        assert own == parts
    else:
        assert max(part.size for part in own) == -(-len(rows) // world)
