"""A run cannot end well if a save may lack one rank's edit. Each case needs new processes."""

import copy
import gc
import multiprocessing
import os
import runpy
import shutil
import subprocess
import sys
import threading
import time
from datetime import timedelta
from itertools import cycle
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from dynbuffer import MemoryBank
from dynbuffer._bank import ending

pytestmark = pytest.mark.quick

EDITS = {
    "operator": lambda bank: bank.rows.mul_(2),
    "data": lambda bank: bank.rows.data.mul_(2),
    "numpy": lambda bank: bank["labels"].numpy().fill(7),
    "state dict": lambda bank: bank.state_dict()["rows"].numpy().fill(7),
}
ENDINGS = {
    "alive": lambda bank: KEPT.append(bank),
    "freed": lambda bank: None,
    "cleared": lambda bank: bank.clear(),
    "loaded": lambda bank: bank.load_state_dict(MemoryBank().state_dict()),
    "cast": lambda bank: bank.double(),
}
KEPT = []


def join(rank, folder):
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    KEPT.append(dist.group.WORLD)  # Freeing a gloo group can deadlock in older versions of PyTorch.
    bank = MemoryBank()
    bank.append(torch.tensor([rank + 1.0]), labels=torch.tensor([rank]))
    return bank


def edit_on_one_rank(rank, folder, edit, end):
    bank = join(rank, folder)
    if rank:
        EDITS[edit](bank)
    dist.barrier()
    if not rank:
        assert bank.state_dict()["rows"].tolist() == [1, 2]
    ENDINGS[end](bank)
    dist.destroy_process_group()


def edit_on_both_ranks(rank, folder, end, difference):
    bank = join(rank, folder)
    bank.rows.add_(1 + rank * difference)
    ENDINGS[end](bank)
    dist.destroy_process_group()


def edit_a_tensor_that_the_bank_holds(rank, folder):
    bank = join(rank, folder)
    bank.rows = rows = torch.ones(2)
    rows += rank


def edit_rows_from_before_an_append(rank, folder):
    bank = join(rank, folder)
    rows = bank.rows
    bank.append(rows + 5 * rank, labels=bank["labels"])
    rows += rank


def load(rank, folder):
    """A bank that has never communicated."""
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    KEPT.append(dist.group.WORLD)
    bank = MemoryBank()
    bank.load_state_dict({"rows": torch.ones(2)}, strict=False)
    return bank


def edit_a_loaded_bank(rank, folder, editors):
    bank = load(rank, folder)
    if rank in editors:
        bank.rows.div_(2)


def crash_while_the_other_waits(rank, folder, start):
    globals()[start](rank, folder).rows.mul_(2)
    assert rank, "a crash"
    dist.barrier()


def read_in_a_worker(rank, folder):
    bank = MemoryBank()
    bank.append(torch.ones(2))
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    KEPT.append(dist.group.WORLD)
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    assert list(DataLoader([0], collate_fn=lambda _: bank.rows.tolist(), **options)) == [[1, 1]]
    store = dist.distributed_c10d._get_default_store()
    assert not store.check(["dynbuffer/ended"])  # The worker did not speak for its rank.
    dist.barrier()


def remove_the_store(rank, folder):
    (folder / "inner").mkdir(exist_ok=True)
    load(rank, folder / "inner")
    dist.barrier()
    if rank:
        shutil.rmtree(folder / "inner")
    dist.barrier()


def skip_the_exit_handlers(rank, folder):
    bank = join(rank, folder)
    if not rank:
        os._exit(0)
    bank.rows.mul_(2)
    wait_for_the_other(rank, folder)


def wait_for_the_other(rank, folder):
    while not (folder / f"ended-{1 - rank}").exists():
        time.sleep(0.01)


def outlive(rank, folder, later, editors):
    bank = join(rank, folder)
    if rank in editors:
        bank.rows.mul_(2)
    dist.destroy_process_group()
    if rank == later:
        wait_for_the_other(rank, folder)


def edit_in_a_thread(rank, folder):
    bank = join(rank, folder)

    def go_on():
        threading.main_thread().join()
        bank.rows.add_(rank)
        (folder / f"saved-{rank}").touch()

    threading.Thread(target=go_on).start()


def free_a_bank_during_a_trace(rank, folder):
    class Tracer(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    seen = []
    bank = copy.deepcopy(join(rank, folder))
    for step in range(5):
        bank.append(torch.tensor([rank + 2.0 * step]), labels=torch.tensor([rank]))
    bank.cycle = [bank, object.__new__(MemoryBank)]
    gc.disable()
    del bank
    with Tracer():
        gc.collect()
    assert not seen


def edit_after_the_group(rank, folder):
    bank = join(rank, folder)
    dist.destroy_process_group()
    if not rank:
        bank.rows.mul_(2)
        assert bank.state_dict()["rows"].tolist() == [2, 4]


def fill_a_state_dict_alone(rank, folder):
    bank = join(rank, folder)
    if rank:
        state = bank.state_dict()
        state["rows"].fill_(7)
        bank.load_state_dict(state)


def free_at_different_times(rank, folder):
    bank = join(rank, folder)
    other = MemoryBank()
    bank.rows.mul_(2)
    if rank:
        del bank
        gc.collect()
    other.append(torch.tensor([rank]))


def save_an_edit_while_the_other_waits(rank, folder):
    bank = join(rank, folder)
    if rank:
        bank.rows.mul_(2)
        bank.state_dict()
    dist.barrier()


def exit_codes(task, folder, *arguments):
    """The ranks are forks of a server that has imported PyTorch, which saves seconds."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        pytest.skip("this system cannot fork")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["dynbuffer", "pytest"])
    ranks = []
    for rank in range(2):
        names = {"CALL": (task.__name__, rank, folder, *arguments)}
        ranks.append(context.Process(target=runpy.run_path, args=(__file__, names)))
        ranks[-1].start()
    running = {rank.sentinel: number for number, rank in enumerate(ranks)}
    while running:
        for sentinel in wait(running):
            (folder / f"ended-{running.pop(sentinel)}").touch()
    for rank in ranks:
        rank.join()
    return [rank.exitcode for rank in ranks]


def status(task, folder, *arguments):
    """The run's status. Which of the ranks fail depends on when they end."""
    codes = exit_codes(task, folder, *arguments)
    assert {*codes} <= {0, 1}
    return max(codes)


@pytest.mark.parametrize(("edit", "end"), list(zip(cycle(EDITS), ENDINGS)))
def test_a_rank_that_edited_alone_fails_the_run(tmp_path, edit, end):
    assert status(edit_on_one_rank, tmp_path, edit, end) == 1


@pytest.mark.parametrize("end", ["alive", "freed", "cleared"])
@pytest.mark.parametrize("difference", [0, 1])
def test_ranks_that_all_edited_fail_only_if_they_differ(tmp_path, end, difference):
    assert status(edit_on_both_ranks, tmp_path, end, difference) == difference


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (edit_a_tensor_that_the_bank_holds, 1),
        (edit_rows_from_before_an_append, 1),
        (edit_after_the_group, 0),
        (fill_a_state_dict_alone, 0),
        (free_at_different_times, 0),
        (free_a_bank_during_a_trace, 0),
        (read_in_a_worker, 0),
        (remove_the_store, 0),
        (skip_the_exit_handlers, 1),
        (save_an_edit_while_the_other_waits, 1),
    ],
)
def test_only_an_edit_that_may_be_lost_fails_the_run(tmp_path, task, expected):
    assert status(task, tmp_path) == expected


@pytest.mark.parametrize("editors", [[], [0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize("later", [0, 1])
def test_a_rank_ends_while_the_other_works_and_the_later_compares(tmp_path, later, editors):
    codes = exit_codes(outlive, tmp_path, later, editors)
    assert (codes[later], codes[1 - later]) == (len(editors) == 1, 0)


@pytest.mark.parametrize("editors", [[0], [1], [0, 1]], ids=str)
def test_a_bank_that_never_communicated_is_compared_too(tmp_path, editors):
    assert status(edit_a_loaded_bank, tmp_path, editors) == (len(editors) == 1)


@pytest.mark.parametrize("start", ["join", "load"])
def test_a_rank_that_crashes_does_not_wait(tmp_path, start):
    assert exit_codes(crash_while_the_other_waits, tmp_path, start) == [1, 1]


def test_threads_finish_before_the_comparison(tmp_path):
    assert status(edit_in_a_thread, tmp_path) == 1
    assert len([*tmp_path.glob("saved-*")]) == 2


def test_a_script_fails_last_and_names_the_cause_and_the_remedy(tmp_path):
    script = """
import atexit, pathlib, runpy, sys
rank, folder = int(sys.argv[2]), pathlib.Path(sys.argv[3])
log = open(folder / f"log-{rank}", "w")
atexit.register(log.write, "done")
runpy.run_path(sys.argv[1], {"CALL": ("outlive", rank, folder, 1, [1])})
"""
    command = [sys.executable, "-c", script, __file__]
    with subprocess.Popen([*command, "1", tmp_path], stderr=subprocess.PIPE, text=True) as editor:
        saver = subprocess.run([*command, "0", tmp_path])
        (tmp_path / "ended-0").touch()
        message = editor.stderr.read()
    assert (saver.returncode, editor.returncode) == (0, 1)
    assert (tmp_path / "log-1").read_text() == "done"
    assert "ends after editing 'bank'" in message
    assert "`bank.rows = bank.rows`" in message


def test_a_script_may_use_its_bank_in_a_late_exit_handler(tmp_path):
    script = """
import atexit, pathlib, runpy, sys
atexit.register(lambda: bank.state_dict())
bank = runpy.run_path(sys.argv[1])["join"](int(sys.argv[2]), pathlib.Path(sys.argv[3]))
"""
    command = [sys.executable, "-c", script, __file__]
    ranks = [subprocess.Popen([*command, rank, tmp_path]) for rank in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]


if call := globals().get("CALL"):
    ending.GRACE = timedelta(seconds=0.2)
    globals()[call[0]](*call[1:])
