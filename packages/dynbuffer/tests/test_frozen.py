"""Files as the first release wrote them. Never regenerate one: add a file for a new version."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from dynbuffer import MemoryBank

FROZEN = Path(__file__).parent / "frozen"
# Seed 7, max_rows=4, after the numbers 0 to 19, and then after 20 to 299 as well.
SAVED, CONTINUED = [11, 5, 13, 3], [28, 274, 84, 96]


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
