import itertools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from outfeed_layers import OutfeedError, Statistics

from .support import describes, one_backend

pytestmark = one_backend
DTYPES = st.sampled_from(["float16", "float32", "float64", "int64", "uint8", "bool"])


@given(arrays(DTYPES, array_shapes(min_dims=0, min_side=0)))
def test_a_summary_agrees_with_numpy(array):
    describes(Statistics.of(array), array, 1e-5)


@given(arrays("float64", st.integers(0, 30)), st.lists(st.integers(0, 30), max_size=4))
def test_merging_parts_gives_the_whole(array, cuts):
    merged = Statistics.merge(np.split(array, sorted(cuts)))
    whole = Statistics(**{**vars(merged), "shape": array.shape})
    describes(whole, array, 1e-9)


@pytest.mark.parametrize(
    ("offset", "scale"), list(itertools.product([0, 3, 1e4], [1e-30, 1, 1e30]))
)
def test_std_is_accurate_at_any_offset_and_scale(offset, scale):
    array = ((np.random.default_rng(0).normal(size=200_001) + offset) * scale).astype("float32")
    assert Statistics.of(array).std == pytest.approx(array.astype("float64").std(), 1e-4, abs=0)


@pytest.mark.parametrize("odd", [0.0, -0.0, -1.0, 1e-40, np.inf, -np.inf, np.nan, -np.nan])
@pytest.mark.parametrize("sign", [1, -1])
def test_one_odd_value_is_seen_in_any_part_of_a_large_array(odd, sign):
    array = sign * np.random.default_rng(0).uniform(0.01, 1, 2**20 + 5000).astype("float32")
    for place in (7, -1):
        changed = array.copy()
        changed[place] = odd
        describes(Statistics.of(changed), changed, 1e-5)


def test_the_layout_in_memory_does_not_matter():
    array = np.maximum(np.random.default_rng(0).normal(size=(90, 100)), 0).astype("float32")
    for view in (array.T, array[::-2, 1::3], np.broadcast_to(array[0], (50, 100))):
        describes(Statistics.of(view), view, 1e-5)


def test_bfloat16():
    summary = Statistics.of(np.array([0, 1, 2, 5], ml_dtypes.bfloat16))
    assert (summary.mean, summary.zero_share) == (2, 0.25)


def test_merged_shapes():
    assert Statistics.merge([np.ones((2, 3)), np.ones((1, 3))]).shape == (None, 3)
    assert Statistics.merge([np.ones((2, 3)), np.ones(3)]).shape == (None,)
    with pytest.raises(OutfeedError, match="at least one"):
        Statistics.merge([])
