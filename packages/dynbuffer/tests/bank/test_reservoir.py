from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dynbuffer import MemoryBank


def sample(batches, max_rows, seed=0):
    bank = MemoryBank(max_rows, "reservoir", seed=seed)
    for batch in batches:
        bank.append(batch)
    return bank.rows.tolist()


def test_every_row_is_equally_likely_to_stay():
    stream = torch.arange(12).split(6)
    kept = Counter(row for seed in range(1500) for row in sample(stream, 4, seed))
    assert len(kept) == 12
    # Each count is binomial, with mean 500 and deviation 18.3.
    assert all(abs(count - 500) < 65 for count in kept.values())


@given(st.integers(1, 300), st.integers(0, 2**63 - 1))
def test_the_sample_does_not_depend_on_the_batch_size(size, seed):
    stream = torch.arange(300)
    assert sample(stream.split(size), 7, seed) == sample([stream], 7, seed)


def test_the_global_generator_plays_no_part():
    before = torch.get_rng_state()
    assert sample([torch.arange(99)], 7, seed=1) != sample([torch.arange(99)], 7, seed=2)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("keys", [("rows", "_extra_state"), ("_extra_state", "rows")])
def test_a_reservoir_resumes_from_a_checkpoint_in_two_files(keys):
    first, second = torch.arange(200).split(100)
    saved = MemoryBank(4, "reservoir", seed=7)
    resumed = MemoryBank(4, "reservoir")
    saved.append(first)
    for key in keys:
        resumed.load_state_dict({key: saved.state_dict()[key]}, strict=False)
    resumed.append(second)
    assert resumed.rows.tolist() == sample([first, second], 4, seed=7)


def test_a_header_whose_rows_were_left_out_changes_nothing():
    saved = MemoryBank(4, "reservoir", seed=7)
    fresh = MemoryBank(4, "reservoir")
    saved.append(torch.arange(100))
    fresh.load_state_dict({"_extra_state": saved.state_dict()["_extra_state"]}, strict=False)
    fresh.append(torch.arange(50))
    assert fresh.rows.tolist() == sample([torch.arange(50)], 4)


def balanced(labels, batch_size, max_rows, seed=0):
    """A bank that is saved and loaded after each batch."""
    state = MemoryBank(seed=seed).state_dict()
    for rows in torch.arange(len(labels)).split(batch_size):
        bank = MemoryBank(max_rows, "balanced")
        bank.load_state_dict(state)
        bank.append(rows, labels=labels[rows])
        state = bank.state_dict()
    assert list(bank.columns) == ["labels"]
    assert torch.equal(bank["labels"], labels[bank.rows])
    return bank


@given(st.lists(st.integers(-2, 3), min_size=1, max_size=40), st.integers(1, 9), st.integers(1, 12))
def test_a_balanced_bank_is_as_even_as_the_stream_allows(labels, batch_size, max_rows):
    bank = balanced(torch.tensor(labels), batch_size, max_rows)
    held = Counter(bank["labels"].tolist())
    seen = Counter(labels)
    assert len(bank.rows.unique()) == min(max_rows, len(labels))
    assert all(
        held[label] in (seen[label], max(held.values()), max(held.values()) - 1) for label in seen
    )
    at_once = balanced(torch.tensor(labels), len(labels), max_rows)
    assert sorted(bank.rows.tolist()) == sorted(at_once.rows.tolist())


def test_a_balanced_bank_is_uniform_within_each_label():
    labels = torch.tensor([0] * 8 + [1] * 4)
    kept = Counter(row for seed in range(600) for row in balanced(labels, 6, 4, seed).rows.tolist())
    # The counts are binomial, with deviations of 10.6 and 12.2.
    assert all(abs(kept[row] - (150 if row < 8 else 300)) < 45 for row in range(12))


@pytest.mark.parametrize(
    "columns", [{}, {"labels": torch.ones(2)}, {"labels": torch.eye(2).long()}]
)
def test_a_balanced_bank_needs_integer_labels(columns):
    with pytest.raises(ValueError, match="one integer for each row"):
        MemoryBank(4, "balanced").append(torch.ones(2), **columns)


@pytest.mark.parametrize("policies", [("fifo", "balanced"), ("balanced", "fifo")])
def test_a_bank_goes_on_under_another_policy(policies):
    saved, bank = (MemoryBank(4, policy, columns=["labels"]) for policy in policies)
    saved.append(torch.zeros(4), labels=torch.zeros(4).long())
    bank.load_state_dict(saved.state_dict())
    bank.append(torch.ones(2), labels=torch.ones(2).long())
    assert sorted(bank.rows.tolist()) == sorted(bank["labels"].tolist()) == [0, 0, 1, 1]
