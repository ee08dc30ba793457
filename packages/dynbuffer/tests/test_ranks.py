import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dynbuffer import MemoryBank
from dynbuffer._ranks import Part, deal, write_table


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.integers(1, 8))
def test_dealing_loses_and_repeats_no_row(sizes, world):
    rows, parts = torch.arange(sum(sizes)), [Part(size, 3 * size, 7) for size in sizes]
    shares = [deal(rows, write_table(parts), rank, world) for rank in range(world)]
    assert torch.equal(torch.cat([share for share, _ in shares]), rows)
    assert all(len(share) == part.size <= part.seen for share, part in shares)
    assert sum(part.seen for _, part in shares) == 3 * sum(sizes)
    if world == len(sizes):
        assert [part for _, part in shares] == parts
    else:
        assert max(part.size for _, part in shares) == -(-sum(sizes) // world)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (torch.tensor([[2, 3]]), "format 2.*Upgrade"),
        (torch.tensor([[1, 2, 2, 0]]), "does not match"),
        (torch.tensor([[1, 4, 4, 0], [1, -1, 0, 0]]), "damaged"),
        (torch.empty(0, 4, dtype=torch.int64), "damaged"),
        ([3], "damaged"),
    ],
)
def test_a_bad_table_is_refused(table, message):
    bank = MemoryBank()
    state = bank.state_dict() | {"rows": torch.ones(3, 1), "rows@ranks": table}
    with pytest.raises(RuntimeError, match=message):
        bank.load_state_dict(state)
    assert len(bank) == 0
