"""A run cannot end well if a save may lack one rank's edit. Each case needs new processes."""

import gc
import multiprocessing
import runpy
import subprocess
import sys
from itertools import cycle

import pytest
import torch
import torch.distributed as dist

from dynbuffer import MemoryBank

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


def edit_on_one_rank(rank, folder, edit, ending):
    bank = join(rank, folder)
    if rank:
        EDITS[edit](bank)
    dist.barrier()
    if not rank:
        assert bank.state_dict()["rows"].tolist() == [1, 2]
    ENDINGS[ending](bank)
    dist.destroy_process_group()


def edit_on_both_ranks(rank, folder, ending, difference):
    bank = join(rank, folder)
    bank.rows.add_(1 + rank * difference)
    ENDINGS[ending](bank)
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


def edit_a_loaded_bank_alike(rank, folder):
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    bank = MemoryBank()
    bank.load_state_dict({"rows": torch.ones(2)}, strict=False)
    bank.rows.div_(2)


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
    for rank in ranks:
        rank.join()
    return [rank.exitcode for rank in ranks]


@pytest.mark.parametrize(("edit", "ending"), list(zip(cycle(EDITS), ENDINGS)))
def test_a_rank_that_edited_alone_fails_at_exit(tmp_path, edit, ending):
    assert exit_codes(edit_on_one_rank, tmp_path, edit, ending) == [0, 1]


@pytest.mark.parametrize("ending", ["alive", "freed", "cleared"])
@pytest.mark.parametrize("difference", [0, 1])
def test_ranks_that_all_edited_fail_only_if_they_differ(tmp_path, ending, difference):
    assert exit_codes(edit_on_both_ranks, tmp_path, ending, difference) == [difference] * 2


@pytest.mark.parametrize(
    ("task", "codes"),
    [
        (edit_a_tensor_that_the_bank_holds, [0, 1]),
        (edit_rows_from_before_an_append, [0, 1]),
        (edit_a_loaded_bank_alike, [0, 0]),
        (edit_after_the_group, [0, 0]),
        (fill_a_state_dict_alone, [0, 0]),
        (free_at_different_times, [0, 0]),
        (save_an_edit_while_the_other_waits, [1, 1]),
    ],
)
def test_only_an_edit_that_may_be_lost_fails_the_run(tmp_path, task, codes):
    assert exit_codes(task, tmp_path) == codes


def test_a_script_fails_with_the_cause_and_the_remedy(tmp_path):
    script = """
import pathlib, runpy, sys
call = "edit_on_one_rank", int(sys.argv[2]), pathlib.Path(sys.argv[3]), "operator", "alive"
runpy.run_path(sys.argv[1], {"CALL": call})
print("done")
"""
    command = [sys.executable, "-c", script, __file__]
    with subprocess.Popen([*command, "0", tmp_path]) as saver:
        editor = subprocess.run([*command, "1", tmp_path], capture_output=True, text=True)
    assert (saver.returncode, editor.returncode) == (0, 1)
    assert editor.stdout.endswith("done\n")
    assert "Rank 1 ends after editing 'bank'" in editor.stderr
    assert "`bank.rows = bank.rows`" in editor.stderr


if call := globals().get("CALL"):
    globals()[call[0]](*call[1:])
