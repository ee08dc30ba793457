"""Files as each version first wrote them. Never regenerate one: add a file for a new version."""

import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from dynbuffer import DynamicBufferModule, MemoryBank
from dynbuffer._bank.saved import Header

pytestmark = pytest.mark.quick

FROZEN = Path(__file__).parent / "frozen"
# Seed 7, max_rows=4, after the numbers 0 to 19, and then after 20 to 299 as well.
SAVED = [11, 5, 13, 3]
CONTINUED = [28, 274, 84, 96]


def check_reservoir(bank):
    assert bank.rows.tolist() == SAVED
    bank.append(torch.arange(20, 300))
    assert bank.rows.tolist() == CONTINUED


def test_a_state_dict_resumes_with_the_same_draws():
    for state in torch.load(FROZEN / "bank-v1.pt"), load_file(FROZEN / "bank-v1.safetensors"):
        bank = MemoryBank(4, "reservoir")
        bank.load_state_dict(state)
        check_reservoir(bank)


def test_a_gathered_state_loads():
    bank = MemoryBank()
    bank.load_state_dict(load_file(FROZEN / "gathered-v1.safetensors"))
    assert bank.rows.tolist() == [0, 1, 10, 11, 12]


def test_pickled_modules_load():
    bank, norm = torch.load(FROZEN / "modules-v1.pt", weights_only=False)
    check_reservoir(bank)
    norm.load_state_dict(norm.state_dict() | {"running_mean": torch.ones(5)})
    assert len(norm.running_mean) == 5


def test_version_2_loads_with_its_columns_and_its_ranks():
    state = load_file(FROZEN / "bank-v2.safetensors")
    bank = MemoryBank()
    bank.load_state_dict(state)
    assert (bank.rows.tolist(), bank["ids"].tolist()) == ([0, 1, 10, 11, 12], [5, 6, 7, 8, 9])
    assert Header.read(state["_extra_state"]).parts == [(2, 2, 7), (3, 20, 8)]


def test_version_2_pickles_load():
    model = torch.load(FROZEN / "modules-v2.pt", weights_only=False)
    check_reservoir(model.bank)
    assert model.labelled["ids"].tolist() == [5, 6]
    model.load_state_dict({"words.weight": torch.ones(3, 1)}, strict=False)
    assert model.words.num_embeddings == 3
    assert model.state_dict()["labelled.column_ids"].tolist() == [5, 6]


def test_the_metadata_says_which_buffers_were_none_or_came_later():
    module = DynamicBufferModule()
    module.register_buffer("unset", torch.ones(1))
    module.load_state_dict(torch.load(FROZEN / "metadata-v1.pt"))
    assert (module.unset, module.late.tolist()) == (None, [3])


def test_version_3_pickles_and_a_balanced_bank_load():
    average = torch.load(FROZEN / "modules-v3.pt", weights_only=False)
    check_reservoir(average.module.bank)
    model = copy.deepcopy(average.module)
    model.bank.clear()
    average.update_parameters(model)
    assert len(average.module.bank) == 0

    model.mean = torch.ones(2)
    model.balanced.clear()
    model.load_state_dict(load_file(FROZEN / "balanced-and-none-v1.safetensors"))
    assert model.mean is None
    uninterrupted = MemoryBank(4, "balanced", seed=7)
    for bank, rows in (uninterrupted, torch.arange(300)), (model.balanced, torch.arange(20, 300)):
        bank.append(rows, labels=rows % 2)
    assert sorted(model.balanced.rows.tolist()) == sorted(uninterrupted.rows.tolist())
