"""How much a bank allocates and copies, counted and not timed, and what an interrupt leaves."""

import itertools
import linecache
import sys

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import dynbuffer
from dynbuffer import MemoryBank

pytestmark = pytest.mark.quick


class Operations(TorchDispatchMode):
    count = rows_copied = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += 1
        if operator in (torch.ops.aten.copy_.default, torch.ops.aten.clone.default):
            self.rows_copied += len(args[0])
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("max_rows", [None, 100])
def test_reading_after_every_append_copies_each_row_a_few_times(max_rows):
    bank = MemoryBank(max_rows)
    row = torch.ones(1, 4)
    with Operations() as operations:
        for _ in range(500):
            bank.append(row)
            assert bank.rows.nbytes * 1.5 >= bank._state.store.block["rows"].nbytes
    assert 500 <= operations.rows_copied < 5 * 500


def test_a_bank_that_is_read_once_copies_each_row_twice_and_has_no_spare_room():
    bank = MemoryBank()
    with Operations() as operations:
        for batch in torch.ones(100, 7, 4):
            bank.append(batch)
        assert bank.rows.nbytes == bank._state.store.block["rows"].nbytes
    assert operations.rows_copied == 2 * 700


def test_an_unread_reservoir_writes_a_batch_in_place_in_a_few_operations():
    bank = MemoryBank(1000, "reservoir")
    bank.append(torch.ones(1500, 4))
    with Operations() as operations:
        bank.append(torch.zeros(1500, 4))
    assert operations.count < 30
    assert operations.rows_copied == 0
    assert 400 < (bank.rows[:, 0] == 0).sum() < 600


def test_sampling_between_appends_never_copies_a_full_reservoir():
    bank = MemoryBank(1000, "reservoir")
    bank.append(torch.ones(1000, 4))
    with Operations() as operations:
        for _ in range(20):
            bank.sample(8)
            bank.append(torch.zeros(8, 4))
    assert operations.rows_copied == 0
    assert (bank.rows == 0).any()


def is_with_line(frame):
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")


def interrupted(action, step):
    """Raise KeyboardInterrupt at one line of the package. Say whether the action got that far."""
    steps = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(dynbuffer.__path__[0]):
            return None
        # Python does not take a signal between a `with` block's last line and its exit.
        if not is_with_line(frame) and next(steps) == step:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.parametrize("settings", [(), (8, "fifo"), (8, "reservoir")])
@pytest.mark.parametrize(("batches", "read"), [(2, False), (2, True), (3, False), (4, True)])
def test_an_interrupt_at_any_line_leaves_all_of_an_append_or_none(settings, batches, read):
    def build(batches):
        bank = MemoryBank(*settings)
        for ids in torch.arange(3 * batches).view(-1, 3):
            bank.append(ids.float(), ids=ids)
            if read:
                bank.columns.clear()
        return bank

    def append_and_read():
        bank.append(ids.float(), ids=ids)
        return bank.rows

    ids = torch.arange(3 * batches, 3 * batches + 3)
    states = {3 * n: build(n).state_dict() for n in (batches, batches + 1)}
    outcomes = set()
    for step in itertools.count():
        bank = build(batches)
        if not interrupted(append_and_read, step):
            break
        state = bank.state_dict()
        outcomes.add(seen := int(state["_extra_state"][1]))
        assert_close(state, states[seen])
    assert outcomes == set(states)
