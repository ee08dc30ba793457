"""A bank is the same on every rank, or all ranks raise."""

import copy
import logging
import pickle
import queue
from datetime import timedelta
from logging.handlers import QueueHandler
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from dynbuffer import DynamicBufferModule, DynbufferError, MemoryBank, make_dynamic
from dynbuffer._bank import channel

pytestmark = pytest.mark.quick


def append(bank, *values):
    bank.append(torch.tensor(values).float()[:, None], labels=torch.tensor(values).long())


def labels(bank):
    assert_close(bank.rows[:, 0].long(), bank["labels"])
    return bank["labels"].tolist()


def batch_of(rank, step):
    return [100 * step + 10 * rank + row for row in range((rank + step) % 3)]


def train_under_ddp(rank, folder):
    for settings in (), (5, "fifo"), (5, "reservoir"), (5, "balanced"):
        model = nn.Linear(1, 1)
        alone = MemoryBank(*settings, local=True)
        model.bank = MemoryBank(*settings)
        model.norm = nn.BatchNorm1d(1, affine=False)
        model.norm.running_mean.fill_(7 + rank)
        append(model.bank, *batch_of(rank, 0))
        ddp = DistributedDataParallel(model)
        for step in range(1, 6):
            loss = (ddp(torch.ones(1, 1)) * model.bank.rows).sum()
            append(model.bank, *batch_of(rank, step))
            loss.backward()
        for step in range(6):
            append(
                alone,
                *(row for each in range(dist.get_world_size()) for row in batch_of(each, step)),
            )
        assert labels(model.bank) == labels(alone)
        assert model.norm.running_mean.item() == 7
        if rank == 1:  # Saving, copying and reading never communicate.
            assert_close(copy.deepcopy(model).state_dict()["bank.rows"], alone.rows)
            assert model.bank.search(alone.rows)[0].max() == 0
            assert model.bank.coreset(3).tolist() == alone.coreset(3).tolist()
        model.bank.keep([2, 0] if rank == 0 else [1])
        alone.keep([2, 0])
        assert labels(model.bank) == labels(alone)


@pytest.mark.parametrize("world", [2, 3])
def test_every_rank_holds_what_one_process_would(on_ranks, world):
    on_ranks(world, train_under_ddp)


def append_odd_batches(rank, folder):
    for dtype in torch.bool, torch.int16, torch.bfloat16, torch.complex64:
        bank = MemoryBank()
        rows = torch.arange(6).view(2, 3).to(dtype).T
        with torch.inference_mode():
            bank.append(rows if rank else torch.empty(0))
        bank.append(rows[:0])
        assert_close(bank.rows, rows)
    bank = MemoryBank()
    names = [f"a_long_name_that_needs_a_longer_message_{number}" for number in range(20)]
    bank.append(torch.ones(1), **{name: torch.tensor([rank]) for name in names[:: 1 - 2 * rank]})
    assert [bank[name].tolist() for name in names] == [[0, 1]] * 20


def test_batches_may_be_empty_and_of_any_dtype(on_ranks):
    on_ranks(2, append_odd_batches)


def make_mistakes(rank, folder):
    model = nn.ModuleDict({"first": MemoryBank(), "second": MemoryBank(replicated=True)})
    bank, copies = model.values()
    with pytest.raises(ValueError, match=r"same batch.*replicated=True"):
        append(bank, 1, 2)
    with pytest.raises(
        ValueError, match=r"same columns.*1\]\} on ranks \[0\].*2\]\} on ranks \[1\]"
    ):
        bank.append(torch.ones(1, rank + 1))
    with pytest.raises(ValueError, match=r"out of step: first\.append on ranks \[0\]; second"):
        append([bank, copies][rank], rank)
    with pytest.raises(ValueError, match="passed different rows"):
        bank.rows = torch.tensor([rank])
    append(copies, 1, 2)
    with pytest.raises(ValueError, match="passed different rows"):
        append(copies, rank)
    append(bank, rank)
    assert (labels(bank), labels(copies)) == ([0, 1], [1, 2])

    model.linear = nn.Linear(1, 1)
    for spoil in lambda: bank.rows.add_(1), bank.clear:
        if rank:
            spoil()
        with pytest.raises(ValueError, match="hold different banks"):
            append(bank, rank)
        with pytest.raises(ValueError, match="hold different banks"):
            DistributedDataParallel(model)


def test_a_mistake_raises_on_all_ranks_and_changes_nothing(on_ranks):
    on_ranks(2, make_mistakes)


def append_in_a_group(rank, folder):
    bank = MemoryBank(group=dist.new_group([0, 2]))
    if rank == 1:
        with pytest.raises(ValueError, match="not in the bank's group"):
            append(bank, rank)
    else:
        twin = copy.deepcopy(bank)
        append(twin, rank)
        assert labels(twin) == [0, 2]
    bank = MemoryBank()
    append(bank, rank // 2)  # Two ranks of three may agree by chance.
    assert labels(bank) == [0, 0, 1]


def test_a_group_names_the_ranks_that_share_a_bank(on_ranks):
    on_ranks(3, append_in_a_group)


def append_alone(rank, folder):
    records = queue.Queue()
    for is_connected in False, True:
        group = dist.new_group(timeout=timedelta(minutes=10))
        bank = MemoryBank(group=group)
        if is_connected:
            append(bank, rank)
        if rank == 0:
            assert channel.channel_of(group)._timeout == timedelta(minutes=10)
            with (
                patch.object(channel.channel_of(group), "_timeout", timedelta(seconds=0.6)),
                patch.object(channel, "SECONDS_UNTIL_REPORT", 0),
                patch.object(logging.getLogger("dynbuffer"), "handlers", [QueueHandler(records)]),
                pytest.raises(
                    RuntimeError, match=r"rank 0 has waited .* for ranks \[1\].*local=True"
                ),
            ):
                append(bank, 5)
            with pytest.raises(RuntimeError, match="earlier failure"):
                append(bank, 5)
        total = torch.ones(1)
        dist.all_reduce(total, group=group)  # The lone append did not pair with this.
        assert (total.item(), len(bank)) == (2, 2 * is_connected)
    if rank:  # Ends the exchange that rank 0 gave up.
        with channel.channel_of(group).meeting("bank.append"):
            channel.channel_of(group).exchange(None)


def test_a_lone_append_fails_at_the_timeout_and_names_the_missing_rank(on_ranks):
    on_ranks(2, append_alone)


def come_late(rank, folder):
    bank = MemoryBank()
    store = dist.FileStore(str(folder / "signal"))

    class Signal(logging.Handler):
        def emit(self, record):
            store.set(str(len(bank)), record.getMessage())

    for size in 0, 2:
        if rank:
            message = store.get(str(size)).decode()
            assert "rank 0 has waited" in message
            assert "for ranks [1]" in message
        with (
            patch.object(channel, "SECONDS_UNTIL_REPORT", 1e9 * rank),
            patch.object(logging.getLogger("dynbuffer"), "handlers", [Signal()]),
        ):
            append(bank, size + rank)
    assert labels(bank) == [0, 1, 2, 3]


def test_a_waiting_rank_says_so_and_goes_on(on_ranks):
    on_ranks(2, come_late)


class Plain(DynamicBufferModule):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(1)
        self.register_buffer("seen", None)

    def forward(self, x):
        return self.norm(x).sum()


def differ_in_a_plain_buffer(rank, folder):
    model = make_dynamic(Plain())
    x = torch.arange(2.0)[:, None] + rank
    ddp = DistributedDataParallel(model)
    for model.seen in None, torch.ones(2), torch.ones(3):
        ddp(x).backward()  # Batch norm's statistics differ, as usual.
    for own in x, torch.ones(rank + 1), x if rank else None:
        model.seen = None if own is None else own.clone()
        for overwrite in lambda: ddp(x), lambda: DistributedDataParallel(model):
            with pytest.raises(ValueError, match="overwrite the dynamic buffer 'seen'"):
                overwrite()
        assert_close(model.seen, own)

    model = Plain()
    del model.seen
    ddp = DistributedDataParallel(model)
    model.register_buffer("seen", x)
    with pytest.raises(ValueError, match="overwrite the dynamic buffer 'seen'"):
        ddp(x)


def test_ddp_never_overwrites_a_plain_dynamic_buffer(on_ranks):
    on_ranks(2, differ_in_a_plain_buffer)


class Collector(Plain):
    def forward(self, x):
        self.seen = x.clone()
        return super().forward(x)


def collect_without_gradients(rank, folder):
    x = torch.arange(2.0)[:, None]
    with torch.no_grad():
        with pytest.raises(ValueError, match="overwrite the dynamic buffer 'seen'"):
            DistributedDataParallel(Collector())(x + rank)
        ddp = DistributedDataParallel(Collector())
        for _ in range(1 + 2 * rank):  # Only the first pass needs all ranks.
            ddp(x)
    assert_close(ddp.module.state_dict()["seen"], x)


def test_ranks_that_collect_under_ddp_without_gradients_are_compared(on_ranks):
    on_ranks(2, collect_without_gradients)


class Counter(Plain):
    def forward(self, x):
        if not self.training:
            self.seen += x.sum()
        return super().forward(x)


def count_in_validation(rank, folder):
    model = Counter()
    model.seen = torch.zeros(())
    ddp = DistributedDataParallel(model)
    x = torch.arange(2.0)[:, None] + rank
    for _ in range(2):
        ddp.train()(x).backward()
        model.seen.zero_()
        with torch.no_grad():
            for _ in range(1 + rank):
                ddp.eval()(x)
        dist.all_reduce(model.seen)
        assert model.seen == 1 + 2 * 3


def test_ranks_may_count_in_validation_and_reduce_afterwards(on_ranks):
    on_ranks(2, count_in_validation)


def resize_under_ddp(rank, folder):
    model = make_dynamic(nn.Embedding(2, 1), parameters=["weight"])
    model.load_state_dict({"weight": torch.zeros(3, 1)})
    ddp = DistributedDataParallel(model)
    with pytest.raises(RuntimeError, match="before DDP wraps"):
        model.load_state_dict({"weight": torch.zeros(4, 1)})
    model.load_state_dict({"weight": torch.ones(3, 1)})
    ddp(torch.tensor([rank])).sum().backward()
    assert model.weight.grad.flatten().tolist() == [0.5, 0.5, 0]


def test_a_parameter_that_ddp_holds_is_not_resized(on_ranks):
    on_ranks(2, resize_under_ddp)


def edit_in_place(rank, folder):
    model = nn.Linear(1, 1)
    model.bank = bank = MemoryBank()
    append(bank, rank)
    bank.rows.mul_(2)
    DistributedDataParallel(model)
    assert model.state_dict()["bank.rows"].tolist() == [[0], [2]]
    bank.rows.mul_(2)
    bank.rows = bank.rows
    assert model.state_dict()["bank.rows"].tolist() == [[0], [4]]
    bank["labels"][rank] = 7
    for save in model.state_dict, lambda: pickle.dumps(model), model.double().state_dict:
        with pytest.raises(RuntimeError, match=r"edited in place.*bank\.rows = bank\.rows"):
            save()
    with pytest.raises(ValueError, match="hold different banks"):
        bank.rows = bank.rows


UNCOUNTED_EDITS = [
    lambda bank, rank: bank.rows.data.mul_(rank + 2),
    lambda bank, rank: bank.rows[rank].data.neg_(),
    lambda bank, rank: bank["labels"].numpy().__setitem__(rank, -7),
    lambda bank, rank: bank["labels"].data.copy_(bank["labels"].roll(rank + 1)),
    lambda bank, rank: bank.state_dict()["rows"].numpy().__imul__(rank + 2),
    lambda bank, rank: setattr(bank.rows, "data", bank.rows + rank + 1),
]


def edit_uncounted(rank, folder):
    for edit in UNCOUNTED_EDITS:
        for then in (
            lambda bank: None,
            lambda bank: bank.double(),
            lambda bank: append(bank, 9 + rank),
            lambda bank: bank.keep([0, 1, 2]),
        ):
            bank = MemoryBank()
            append(bank, 1 + rank, 3 + rank)
            edit(bank, rank)
            with pytest.raises(DynbufferError, match=r"edited in place|hold different banks"):
                (then(bank) or bank).state_dict()
    for agree in lambda m: setattr(m.bank, "rows", m.bank.rows), DistributedDataParallel:
        model = nn.Linear(1, 1)
        model.bank = bank = MemoryBank()
        bank.load_state_dict({"rows": torch.ones(2, 1)}, strict=False)
        bank.rows.numpy()[0] = 5
        with pytest.raises(RuntimeError, match="edited in place"):
            bank.state_dict()
        agree(model)
        assert bank.state_dict()["rows"].tolist() == [[5], [1]]
    double = torch.compile(lambda rows: 2 * rows, backend="aot_eager")
    assert_close(double(bank.rows), 2 * bank.rows)
    append(bank := MemoryBank(), rank)
    gradient = torch.func.grad(lambda x: (x * bank.rows).sum())(torch.ones(2, 1))
    assert_close(gradient, bank.rows)


def test_an_edit_that_pytorch_does_not_count_is_never_saved_unnoticed(on_ranks):
    on_ranks(2, edit_uncounted)


def edit_on_a_rank_that_never_saves(rank, folder):
    for policy in "fifo", "reservoir", "balanced":
        for edit in UNCOUNTED_EDITS:
            bank = MemoryBank(4, policy)
            append(bank, 1 + rank, 3 + rank)
            if rank:
                edit(bank, 0)
            for _ in range(2):
                with pytest.raises(ValueError, match="hold different banks"):
                    append(bank, 9 + rank)
            if not rank:  # Once both have made the edit, the bank goes on with it.
                edit(bank, 0)
            append(bank, 9 + rank)
            assert_close(bank.state_dict()["rows"], bank.rows)


def test_the_next_append_notices_an_edit_on_any_rank(on_ranks):
    on_ranks(2, edit_on_a_rank_that_never_saves)


def overwrite_an_edit(rank, folder):
    saved = MemoryBank().state_dict()
    for overwrite in MemoryBank.clear, lambda bank: bank.load_state_dict(saved):
        for is_alike in True, False:
            bank = MemoryBank()
            append(bank, rank)
            if rank or is_alike:
                bank.rows.numpy().fill(7)
            overwrite(bank)
            if not is_alike:
                with pytest.raises(ValueError, match=r"after editing 'bank'.* on ranks \[1\]"):
                    append(bank, rank)
            append(bank, rank)
    bank.rows.numpy()[0] += rank
    with pytest.raises(ValueError, match="hold different banks"):
        bank.rows = torch.zeros(2, 1)
    bank.clear()  # The ranks have been told, and may start again.
    append(bank, rank)


def test_an_edit_is_noticed_even_after_its_rows_are_gone(on_ranks):
    on_ranks(2, overwrite_an_edit)


def save_without_edits(rank, folder):
    for policy in "fifo", "reservoir", "balanced":
        bank = MemoryBank(7, policy)
        for step in range(16):
            rows = torch.arange(6.0).view(3, 2)[: (step + rank) % 4] + 10 * step + 0.5 * rank
            with torch.inference_mode(step % 3 == 0):
                bank.append(rows.half() if step > 1 else rows, labels=rows[:, 0].long() % 3)
            if step % 2:
                assert_close(bank.state_dict()["rows"], bank.rows)
            if step == 7:
                bank.double().keep([3, 1])
            if step == 11:
                bank.load_state_dict(bank.state_dict())
        assert len(bank) == 7
    for rows in torch.ones(2, 70_000), torch.ones(2, 0), torch.ones(2, 3, dtype=torch.bool):
        bank.clear()
        bank.append(rows, labels=torch.tensor([rank, 2]))
        assert_close(bank.state_dict()["rows"], torch.cat([rows, rows]))


def test_a_bank_that_nobody_edited_always_saves(on_ranks):
    on_ranks(2, save_without_edits)


def test_an_edit_in_place_is_saved_only_once_the_ranks_have_compared_it(on_ranks):
    on_ranks(2, edit_in_place)


def run_alone_under_ddp(rank, folder):
    model = nn.Linear(1, 1)
    model.bank = MemoryBank(local=True)
    ddp = DistributedDataParallel(model)
    assert not ddp.will_sync_module_buffers()


def test_a_bank_gives_ddp_nothing_to_broadcast(on_ranks):
    on_ranks(2, run_alone_under_ddp)
