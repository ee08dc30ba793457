import pytest
import torch
from support import Fn
from torch.nn import functional as F

import fx_trt_converters as fx_trt


def spelled_out(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


@pytest.mark.parametrize("attention", [F.scaled_dot_product_attention, spelled_out])
def test_attention_fuses_in_half_precision_and_is_named_where_it_does_not(attention):
    examples = torch.randn(3, 2, 2, 32, 32) / 3
    half = fx_trt.check(Fn(attention), tuple(examples.half()))
    assert (half.unfused_attention, sum("mha" in name for name in half.kernels)) == ((), 1)
    full = fx_trt.check(Fn(attention), tuple(examples))
    (place,) = full.unfused_attention
    assert "softmax" in place.op or "attention" in place.op
    assert len(full.kernels) >= 3
    assert "1 attention not fused" in str(full)


def test_memory_is_for_the_largest_profile_and_kernels_are_for_one():
    model, x = Fn(lambda x: (x @ x.T).relu() @ x), torch.randn(4, 8)
    shapes = (({0: torch.export.Dim("rows", min=2, max=4096)},),)
    small, both = (
        fx_trt.check(model, (x,), shapes, profiles=profiles, memory_limit=10**5)
        for profiles in ([{"rows": (2, 8)}], [{"rows": (2, 8)}, {"rows": (9, 4096)}])
    )
    assert both.activation_bytes >= 4 * 4096**2 > small.activation_bytes
    assert len(both.kernels) == len(small.kernels)


def one_query_for_two_attentions(q, k, v):
    return F.scaled_dot_product_attention(q, k, v) + F.scaled_dot_product_attention(q, v, k)


def scaled_keys_that_are_the_values(q, k, v):
    scaled = k / 2
    return F.scaled_dot_product_attention(q, scaled, scaled) + v


@pytest.mark.parametrize("model", [one_query_for_two_attentions, scaled_keys_that_are_the_values])
def test_an_attention_builds_whose_scaled_operand_is_shared(model):
    examples = tuple(torch.randn(3, 1, 2, 4, 16))
    network = fx_trt.convert(Fn(model), examples, verify=False)
    assert network.build()
    torch.testing.assert_close(network.evaluate(*examples), model(*examples))
