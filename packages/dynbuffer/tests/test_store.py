"""How much a bank allocates and copies, counted and not timed."""

import sys

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from dynbuffer import MemoryBank, _block


class Copies(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.copy_.default:
            self.rows += args[0].numel() // args[0].shape[-1]
        return operator(*args, **(kwargs or {}))


@pytest.fixture(params=["mapped", "allocated"])
def memory(request, monkeypatch):
    """Also run as on a GPU or outside Linux, where a block cannot grow in place."""
    if request.param == "allocated":
        monkeypatch.setattr(_block, "_map", lambda size: None)


def allocated_bytes(action):
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as recorded:
        action()
    return sum(max(event.self_cpu_memory_usage, 0) for event in recorded.events())


@pytest.mark.parametrize("policy", ["fifo", "reservoir"])
@pytest.mark.parametrize("reading", ["never", "briefly", "across appends"])
def test_a_full_bank_allocates_nothing(policy, reading):
    bank, batch = MemoryBank(12, policy), torch.rand(4, 8)

    def steps(count):
        for _ in range(count):
            held = None if reading == "never" else bank.rows
            if reading == "briefly":
                del held
            bank.append(batch)

    # A reader who outlasts an append costs one spare block, once.
    assert allocated_bytes(lambda: steps(8 if reading == "across appends" else 3)) > 0
    assert allocated_bytes(lambda: steps(30)) == 0


@pytest.mark.parametrize("max_rows", [None, 100])
@pytest.mark.parametrize("holding", [False, True])
def test_reading_after_every_append_copies_each_row_a_few_times(memory, max_rows, holding):
    bank, row = MemoryBank(max_rows), torch.ones(1, 4096)
    with Copies() as copies:
        for _ in range(500):
            bank.append(row)
            held = bank.rows
            if not holding:
                del held
    assert 500 <= copies.rows < 5 * 500


@pytest.mark.parametrize("max_rows", [None, 700])
@pytest.mark.parametrize("hold_at", [None, 20])
def test_a_large_bank_keeps_every_row_in_order(memory, max_rows, hold_at):
    bank, data = MemoryBank(max_rows), torch.rand(1500, 2048)
    for index, batch in enumerate(data.split(13)):
        with torch.inference_mode(index % 2 == 0):
            bank.append(batch)
        if index == hold_at:
            held = bank.rows.numpy()
    assert torch.equal(bank.rows, data[-(max_rows or 1500) :])
    if hold_at:
        assert torch.equal(torch.from_numpy(held), data[: 13 * 21])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can enlarge a mapping")
def test_a_large_bank_grows_without_copying():
    bank, batch = MemoryBank(), torch.ones(64, 1024)
    with Copies() as copies:
        for _ in range(100):
            bank.append(batch)
        assert len(bank.rows) == 6400
    assert copies.rows < 6400 * 1.1
