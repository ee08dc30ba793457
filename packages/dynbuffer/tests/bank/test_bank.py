import copy
import io
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from dynbuffer import DynbufferError, MemoryBank

pytestmark = pytest.mark.quick
SETTINGS = [(None, "fifo"), (5, "fifo"), (5, "reservoir")]
every_bank = pytest.mark.parametrize(("max_rows", "policy"), SETTINGS)


def filled(max_rows=None, policy="fifo", batches=4):
    bank = MemoryBank(max_rows, policy)
    for batch in torch.arange(batches * 6.0).view(batches, 3, 2):
        bank.append(batch)
    return bank


def test_a_new_bank_is_empty_but_true():
    bank = MemoryBank()
    assert (len(bank), bank.rows.shape, bool(bank)) == (0, (0,), True)
    assert repr(filled(5)) == "MemoryBank(5 rows, max_rows=5, policy='fifo')"


def test_rows_are_copied_and_detached():
    bank = MemoryBank()
    batch = torch.ones(2, 3, requires_grad=True)
    bank.append(batch)
    batch.data.zero_()
    assert bank.rows.tolist() == [[1] * 3] * 2
    assert not bank.rows.requires_grad


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int64, torch.bfloat16, torch.complex64, torch.float8_e4m3fn]
)
@pytest.mark.parametrize("shape", [(3,), (3, 2, 2), (3, 0), (0, 4)])
def test_the_first_append_sets_shape_and_dtype(dtype, shape):
    bank = MemoryBank()
    fresh = MemoryBank()
    batch = torch.ones(shape).to(dtype)
    bank.append(batch)
    bank.append(batch)
    fresh.load_state_dict(bank.state_dict())
    assert (fresh.rows.shape, fresh.rows.dtype) == ((2 * shape[0], *shape[1:]), dtype)
    assert fresh.rows.tolist() == batch.tolist() * 2
    with pytest.raises(ValueError, match="holds rows of shape"):
        bank.append(torch.ones(1, 9, dtype=dtype))


@every_bank
@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        (torch.ones(1, 3), ValueError, r"shape \(2,\).*rows of shape \(3,\)"),
        (torch.ones(2), ValueError, r"row\[None\]"),
        (torch.ones(1, 2).double(), ValueError, r"torch\.float32.*torch\.float64"),
        (torch.ones(1, 2, device="meta"), ValueError, "meta"),
        (torch.tensor(1.0), ValueError, "first dimension"),
        (torch.eye(2).to_sparse(), TypeError, "dense"),
        ([[1.0, 2.0]], TypeError, "not list.*as_tensor"),
        ([torch.ones(2)], TypeError, r"not list.*torch\.stack"),
        (None, TypeError, "clear"),
    ],
)
def test_a_bad_batch_changes_nothing(max_rows, policy, batch, error, message):
    bank = filled(max_rows, policy)
    with pytest.raises(error, match=message):
        bank.append(batch)
    assert_close(bank.state_dict(), filled(max_rows, policy).state_dict())


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"max_rows": 0}, ValueError),
        ({"max_rows": 1e3}, TypeError),
        ({"max_rows": True}, TypeError),
        ({"policy": "lifo"}, ValueError),
        ({"seed": -1}, ValueError),
        ({"seed": 2**63}, ValueError),
    ],
)
def test_a_bad_argument_is_named(arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        MemoryBank(**arguments)


def test_a_huge_bound_costs_nothing():
    assert len(filled(2**62)) == 12


@every_bank
def test_clear_starts_afresh(max_rows, policy):
    bank = filled(max_rows, policy)
    bank.clear()
    assert_close(bank.state_dict(), MemoryBank().state_dict())
    bank.append(torch.tensor([7]))
    assert bank.rows.tolist() == [7]


@every_bank
def test_assigned_rows_are_kept_and_never_written(max_rows, policy):
    bank = filled(max_rows, policy)
    chosen = torch.zeros(5, 1)
    bank.rows = chosen
    assert len(bank) == 5
    bank.append(torch.ones(40, 1))
    assert bank.rows.sum() > 0
    assert chosen.sum() == 0


def test_assigned_rows_are_contiguous():
    bank = filled()
    bank.rows = bank.rows[::6]
    assert bank.rows.view(-1).tolist() == [0, 1, 12, 13]


@pytest.mark.parametrize("policy", ["reservoir", "balanced"])
def test_a_sample_with_a_gap_is_refused_until_it_starts_again(policy):
    small = MemoryBank(5, policy)
    enlarged = MemoryBank(8, policy)
    fresh = MemoryBank(8, policy)
    first, second = torch.arange(100).split(50)
    small.append(first, labels=first % 2)
    enlarged.load_state_dict(small.state_dict())
    with pytest.raises(ValueError, match=r"5 out of 50 rows.*max_rows=5"):
        enlarged.append(second, labels=second % 2)
    enlarged.keep(range(5))
    fresh.append(small.rows, **small.columns)
    for bank in enlarged, fresh:
        bank.append(second, labels=second % 2)
    assert_close(enlarged.state_dict(), fresh.state_dict())


def test_rows_that_do_not_fit_are_refused():
    bank = filled(5)
    with pytest.raises(ValueError, match="12 rows do not fit a bank with max_rows=5"):
        bank.rows = filled().rows
    with pytest.raises(RuntimeError, match='"rows": 12 rows do not fit'):
        bank.load_state_dict(filled().state_dict())
    assert_close(bank.state_dict(), filled(5).state_dict())


@every_bank
@pytest.mark.parametrize("appends", [1, 2, 20])
def test_appending_does_not_break_a_pending_backward_pass(max_rows, policy, appends):
    bank = filled(max_rows, policy)
    for _ in range(8):
        query = torch.ones(2, requires_grad=True)
        expected = bank.rows.sum(0)
        loss = (query @ bank.rows.T).sum()
        for _ in range(appends):
            bank.append(torch.rand(3, 2))
        loss.backward()
        assert_close(query.grad, expected)


@every_bank
def test_rows_added_in_inference_mode_serve_in_training(max_rows, policy):
    with torch.inference_mode():
        bank = filled(max_rows, policy)
        expected = bank.rows.sum(0)
    query = torch.ones(2, requires_grad=True)
    loss = (bank.rows * query).sum()
    bank.append(torch.ones(9, 2))
    loss.backward()
    assert_close(query.grad, expected)


def test_rows_assigned_in_inference_mode_serve_in_training():
    bank = MemoryBank()
    query = torch.ones(2, requires_grad=True)
    with torch.inference_mode():
        bank.rows = torch.ones(3, 2)
    (bank.rows * query).sum().backward()
    assert query.grad.tolist() == [3, 3]


@every_bank
def test_whatever_is_saved_holds_only_the_live_rows(max_rows, policy):
    bank = filled(max_rows, policy, batches=5)
    for rows in bank.rows, bank.state_dict()["rows"], copy.deepcopy(bank).rows:
        assert rows.untyped_storage().nbytes() == len(bank) * 8
    bank.rows = torch.zeros(100_000, 2)[:2]
    assert bank.rows.untyped_storage().nbytes() == 16  # Exporters save the whole storage.
    assert bank.state_dict()["rows"].untyped_storage().nbytes() == 16
    assert len(pickle.dumps(bank)) < 3000


def test_the_state_dict_is_plain_tensors():
    file = io.BytesIO()
    torch.save(filled().state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert {k: type(v) for k, v in state.items()} == dict.fromkeys(
        ["rows", "_extra_state"], torch.Tensor
    )


def test_rows_load_without_the_counters():
    bank = MemoryBank(5, "reservoir", seed=3)
    with pytest.raises(RuntimeError, match=r"Missing key.*_extra_state"):
        bank.load_state_dict({"rows": torch.ones(4, 2)})
    bank.load_state_dict({"rows": torch.ones(4, 2)}, strict=False)
    assert bank.state_dict()["_extra_state"].tolist() == [1, 4, 3, 0, 1]


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (torch.tensor([3, 0, 0, 0, 1, 9]), "format 3.*Upgrade"),
        (torch.tensor([1, -1, 0, 0, 1]), "not the int64 numbers"),
        (torch.ones(5), "not the int64 numbers"),
        (torch.tensor([], dtype=torch.int64), "not the int64 numbers"),
        ("text", "not the int64 numbers"),
    ],
)
def test_a_header_that_cannot_be_read_changes_nothing(header, message):
    bank = filled()
    with pytest.raises(RuntimeError, match=message):
        bank.load_state_dict({"rows": torch.ones(1, 1), "_extra_state": header})
    assert_close(bank.state_dict(), filled().state_dict())


@pytest.mark.parametrize("cast", ["float", "half", "bfloat16"])
def test_neither_a_cast_nor_a_load_rounds_what_was_stored(cast):
    rows = torch.tensor([1001.0, 1e30])
    times = torch.tensor([1.7e9, 1.7e9 + 1], dtype=torch.float64)
    bank = MemoryBank()
    bank.append(rows, times=times)
    for each in bank, MemoryBank(), filled():
        getattr(nn.Sequential(each), cast)()
        each.load_state_dict(bank.state_dict())
        assert_close([each.rows, each["times"]], [rows, times], rtol=0, atol=0)


@every_bank
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_float32_bank_takes_features_from_autocast(max_rows, policy, dtype):
    bank = filled(max_rows, policy)
    expected = filled(max_rows, policy)
    batch = torch.rand(30, 2)
    bank.append(batch.to(dtype))
    expected.append(batch.to(dtype).float())
    assert_close(bank.rows, expected.rows, rtol=0, atol=0)


@every_bank
def test_it_follows_to(max_rows, policy):
    bank = filled(max_rows, policy)
    expected = filled(max_rows, policy)
    nn.Sequential(bank).to(torch.float64)
    bank.append(torch.ones(2, 2, dtype=torch.float64))
    expected.append(torch.ones(2, 2))
    assert_close(bank.rows, expected.rows.double())
    bank.to("meta").append(torch.ones(2, 2, dtype=torch.float64))
    assert bank.rows.is_meta
    bank.clear()
    assert bank.rows.is_meta


def test_writes_to_the_rows_survive_an_append_also_in_shared_memory():
    for bank in filled(), filled().share_memory():
        bank.rows.zero_()
        bank.append(torch.ones(1, 2))
        assert bank.rows.sum() == 2


def test_data_swapped_under_the_rows_is_kept():
    bank = filled()
    bank.rows.data = bank.rows[:2].double()
    bank.append(torch.ones(1, 2).double())
    assert bank.rows.tolist() == [[0, 1], [2, 3], [1, 1]]


def test_a_bank_built_on_meta_takes_real_rows():
    with torch.device("meta"):
        loaded = MemoryBank()
        appended = MemoryBank()
    loaded.load_state_dict(filled().state_dict())
    appended.append(filled().rows)
    assert_close([loaded.rows, appended.rows], [filled().rows] * 2)


def test_a_subclass_can_add_state():
    class Labelled(MemoryBank):
        dynamic_buffers = ("rows", "labels")

        def __init__(self):
            super().__init__()
            self.register_buffer("labels", None)

    bank = Labelled()
    bank.load_state_dict(filled().state_dict() | {"labels": torch.arange(12)})
    assert len(bank) == len(bank.labels) == 12


@every_bank
def test_a_recorder_that_keeps_every_tensor_changes_nothing(max_rows, policy):
    kept = []

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            kept.extend(value for value in (*args, result) if torch.is_tensor(value))
            return result

    with Recorder():
        rows = filled(max_rows, policy, batches=9).rows
    assert kept
    assert_close(rows, filled(max_rows, policy, batches=9).rows)


@every_bank
def test_an_edit_in_place_never_gives_a_wrong_gradient(max_rows, policy):
    outcomes = set()
    for batches in range(1, 12):
        for count in 0, 1, 9:
            bank = filled(max_rows, policy, batches)
            query = torch.ones(2, requires_grad=True)
            expected = bank.rows.sum(0)
            loss = (query @ bank.rows.T).sum()
            bank.append(torch.ones(count, 2))
            bank.rows.mul_(0.5)
            try:
                loss.backward()
            except RuntimeError as error:
                outcomes.add(str(error)[:23])
            else:
                assert_close(query.grad, expected)
                outcomes.add("right")
    assert outcomes == {"right", "one of the variables ne"}


def test_every_key_is_a_buffer_with_the_saved_value():
    bank = MemoryBank(5, "reservoir", seed=3)
    bank.append(torch.rand(9, 2), ids=torch.arange(9))
    assert_close(bank.get_buffer("column_ids"), bank["ids"])
    assert_close({k: t for k, t in bank.named_buffers() if t.numel()}, dict(bank.state_dict()))
    assert [buffer.numel() for buffer in nn.Sequential(bank).buffers()] == [0]


def test_a_bank_built_on_meta_keeps_its_seed_through_to_empty():
    with torch.device("meta"):
        bank = MemoryBank(seed=7)
    assert bank.to_empty(device="cpu").state_dict()["_extra_state"].tolist() == [1, 0, 7, 0, 1]


def test_the_errors_have_one_base():
    for mistake in lambda: MemoryBank(0), lambda: MemoryBank("1"), lambda: MemoryBank()["ids"]:
        with pytest.raises(DynbufferError):
            mistake()


@pytest.mark.parametrize("policy", ["fifo", "reservoir"])
def test_threads_that_read_and_append_lose_no_row(policy):
    limit = None if policy == "fifo" else 50
    bank = MemoryBank(limit, policy)
    done = threading.Event()
    bank.append(torch.tensor([-1.0]), ids=torch.tensor([-1]))

    def write(first):
        for ids in torch.arange(first, first + 900).split(3):
            bank.append(ids.float(), ids=ids)

    def read():
        while not done.is_set():
            for state in bank.state_dict(), bank.sample(1).state_dict():
                assert torch.equal(state["rows"].long(), state["column_ids"])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(3) as pool:
        reader = pool.submit(read)
        try:
            list(pool.map(write, [0, 900]))
        finally:
            done.set()
            sys.setswitchinterval(interval)
        reader.result()
    assert bank.state_dict()["_extra_state"][1] == 1801
    assert len(bank["ids"].unique()) == (limit or 1801)
