from collections import Counter

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from dynbuffer import MemoryBank

pytestmark = pytest.mark.quick


def labelled(count=4, **options):
    bank = MemoryBank(**options)
    bank.append(torch.arange(count)[:, None] * 10.0, labels=torch.arange(count))
    return bank


def labels(bank):
    assert_close(bank.rows[:, 0], bank["labels"] * 10.0)
    return bank["labels"].tolist()


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint16, torch.bfloat16, torch.complex128, torch.float8_e4m3fn]
)
@pytest.mark.parametrize("policy", ["fifo", "reservoir"])
def test_a_column_of_any_dtype_and_name_stays_aligned(policy, dtype):
    bank = MemoryBank(5, policy)
    for rows in torch.randint(9, (9, 3, 2)):
        bank.append(rows, type=rows.to(dtype))
    bank.keep([4, 0, 2])
    assert bank["type"].tolist() == bank.rows.to(dtype).tolist()


@pytest.mark.parametrize(
    ("columns", "error", "message"),
    [
        ({}, ValueError, r"columns \['labels'\], but this batch has \[\]"),
        ({"label": torch.tensor([1])}, ValueError, r"this batch has \['label'\]"),
        ({"labels": torch.tensor([1, 2])}, ValueError, "'labels' has 2 entries for 1 rows"),
        ({"labels": torch.ones(1)}, ValueError, r"'labels' holds.*int64.*float32"),
        ({"labels": [1]}, TypeError, "'labels' must be a tensor"),
        ({"a.b": torch.ones(1)}, ValueError, "cannot be named"),
    ],
)
def test_bad_columns_change_nothing(columns, error, message):
    bank = labelled()
    with pytest.raises(error, match=message):
        bank.append(torch.ones(1, 1), **columns)
    assert_close(bank.state_dict(), labelled().state_dict())


def test_only_declared_columns_exist_in_an_empty_bank():
    declared = labelled(columns=["labels"])
    found = labelled()
    assert repr(found) == "MemoryBank(4 rows, columns=['labels'])"
    for bank in declared, found:
        bank.clear()
    assert declared["labels"].shape == (0,)
    with pytest.raises(KeyError, match="no column 'labels'"):
        found["labels"]
    with pytest.raises(ValueError, match="same columns"):
        declared.append(torch.ones(1))


def test_assigned_rows_must_be_as_long_as_the_columns():
    bank = labelled()
    with pytest.raises(ValueError, match=r"4 entries for 2 rows.*keep\(\)"):
        bank.rows = bank.rows[:2]
    bank.rows = bank.rows.repeat(1, 3)
    assert labels(bank) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("indices", "expected"),
    [
        ([3, 0, -1], [3, 0, 3]),
        (np.array([1], np.uint8), [1]),
        (torch.tensor([True, False, True, False]), [0, 2]),
        (range(2), [0, 1]),
        ([], []),
    ],
)
def test_keep(indices, expected):
    bank = labelled()
    before = bank.rows
    bank.keep(indices)
    assert labels(bank) == expected
    assert_close(before, labelled().rows)


@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        ([4], ValueError, "4 rows: index 4"),
        ([True], ValueError, "4 rows.*mask"),
        ([0] * 5, ValueError, "max_rows=4"),
        ([0.5], TypeError, "row numbers.*float32"),
        (torch.tensor([1, 0, 1, 0], dtype=torch.uint8), TypeError, "mask or row numbers"),
        (2, TypeError, "one dimension"),
        (None, TypeError, "row numbers"),
    ],
)
def test_bad_indices_change_nothing(indices, error, message):
    bank = labelled(max_rows=4)
    with pytest.raises(error, match=message):
        bank.keep(indices)
    assert labels(bank) == [0, 1, 2, 3]


def test_a_sample_is_uniform_aligned_and_without_repeats():
    bank = labelled()
    generator = torch.Generator().manual_seed(1)
    before = torch.get_rng_state()
    pairs = Counter(tuple(labels(bank.sample(2, generator))) for _ in range(1200))
    assert set(pairs) == {(a, b) for a in range(4) for b in range(4) if a != b}
    assert all(abs(count - 100) < 35 for count in pairs.values())  # The deviation is 9.6.
    assert torch.equal(torch.get_rng_state(), before)
    assert labels(bank) == [0, 1, 2, 3]


def test_a_sample_follows_the_seed_and_names_a_size_that_is_too_large():
    bank = labelled(100)
    first, second = (labels(bank.sample(9, torch.manual_seed(5))) for _ in range(2))
    assert first == second != labels(bank.sample(9))
    assert len(MemoryBank().sample(0)) == 0
    with pytest.raises(ValueError, match="n=101 rows from a bank of 100"):
        bank.sample(101)


def test_a_load_replaces_the_columns():
    bank = MemoryBank()
    bank.append(torch.ones(4, 1), ids=torch.ones(4))
    assert bank.load_state_dict(labelled().state_dict()) == ([], [])
    assert (list(bank.columns), labels(bank)) == (["labels"], [0, 1, 2, 3])
    assert bank.load_state_dict(MemoryBank().state_dict()) == ([], [])
    assert bank.columns == {}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["rows"], r"not the columns \['labels'\]"),
        (["rows", "_extra_state"], r"columns that were saved.*columns=\["),
        (["column_labels"], "but no rows"),
    ],
)
def test_a_part_of_a_bank_is_refused_even_if_not_strict(keys, message):
    bank = labelled()
    state = labelled().state_dict()
    with pytest.raises(RuntimeError, match=message):
        bank.load_state_dict({key: state[key].clone() for key in keys}, strict=False)
    assert labels(bank) == [0, 1, 2, 3]


def test_columns_of_another_length_do_not_load():
    with pytest.raises(RuntimeError, match="3 entries for 4 rows"):
        MemoryBank().load_state_dict(labelled().state_dict() | {"column_labels": torch.ones(3)})
