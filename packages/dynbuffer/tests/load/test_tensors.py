import pytest
import torch

from dynbuffer._load.tensors import checksum, row_checksums

pytestmark = pytest.mark.quick

DTYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.float64, torch.complex64]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("count", "width"), [(700, 1), (700, 128), (700, 131), (3, 70_001)])
def test_a_checksum_depends_on_the_bits_of_its_own_row(dtype, count, width):
    raw = torch.randint(256, (count, width * dtype.itemsize), dtype=torch.uint8)
    rows = raw.view(dtype)  # Random bits, so some are NaN.
    sums = row_checksums(rows)
    assert torch.equal(sums, torch.cat([row_checksums(batch) for batch in rows.split(97)]))
    assert torch.equal(sums, row_checksums(rows.flip(0)).flip(0))
    before = checksum(rows)
    places = torch.randint(raw.shape[1], (count,))
    raw[torch.arange(count), places] ^= 1 << torch.randint(8, (count,), dtype=torch.uint8)
    assert (row_checksums(rows) != sums).all()
    assert checksum(rows) != before


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_checksums_show_signs_scales_and_order(dtype):
    rows = torch.rand(50, 256, dtype=dtype) + 1
    for edited in -rows, 2 * rows, rows.flip(1), rows.roll(2, 1), rows.roll(128, 1):
        assert (row_checksums(edited) != row_checksums(rows)).all()
