import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Lambda, assert_nothing_left
from torch import nn
from torch.nn import functional as F

from graph_logger import Graph, compare
from graph_logger.recorder.process_settings import process_settings_kept, without_tf32

pytestmark = pytest.mark.quick


class Layer(nn.Module):
    """A transformer layer. Each word in `ways` is another way to write it, or a mistake."""

    def __init__(self):
        super().__init__()
        self.ways = set()
        self.norm = nn.LayerNorm(32)
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x, mask):
        ways = self.ways
        if "own norm" in ways:
            centred = x - x.mean(-1, keepdim=True)
            h = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5)
            h = h * self.norm.weight + self.norm.bias
        else:
            h = self.norm(x)
        if "three projections" in ways:
            weights, biases = self.qkv.weight.chunk(3), self.qkv.bias.chunk(3)
            parts = [F.linear(h, *pair) for pair in zip(weights, biases, strict=True)]
        else:
            parts = self.qkv(h).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (4, 8)).transpose(1, 2) for part in parts)
        if "plain attention" in ways:
            scores = q @ k.mT / math.sqrt(8)
            h = scores.masked_fill(~mask, -torch.inf).softmax(-1) @ v
        else:
            h = F.scaled_dot_product_attention(q, k, v, None if "no mask" in ways else mask)
        h = h.transpose(*((2, 3) if "wrong axes" in ways else (1, 2))).reshape(x.shape)
        x = x + self.out(h)
        h = self.up(x)
        if "extra scale" in ways:
            h = h * 1.01
        h = h.relu() if "relu" in ways else F.gelu(h)
        return x - self.down(h) if "minus" in ways else x + self.down(h)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, x):
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
        for layer in self.layers:
            x = layer(x, mask)
        return x


REWRITES = ["own norm", "three projections", "plain attention"]
MISTAKES = {"relu": "relu", "minus": "sub", "extra scale": "mul", "wrong axes": "transpose"}


def blamed(graph):
    nodes = [graph.nodes[f.nodes[0]] for f in graph.warnings if f.kind == "diverges"]
    return [(node.module, node.op) for node in nodes]


def pair(rewrites=()):
    a = Model()
    b = copy.deepcopy(a)
    for layer in b.layers:
        layer.ways = set(rewrites)
    return a, b, torch.randn(2, 12, 32)


@settings(max_examples=15)
@given(
    st.sets(st.sampled_from(REWRITES)),
    st.sampled_from([None, *MISTAKES]),
    st.integers(0, 2),
    st.booleans(),
)
def test_the_planted_op_is_named_however_the_rest_is_written(rewrites, mistake, layer, swap):
    torch.manual_seed(0)
    a, b, x = pair(rewrites)
    if swap:
        a, b = b, a
    b.layers[layer].ways.add(mistake)
    expected = [(f"layers.{layer}", MISTAKES[mistake])] if mistake else []
    if mistake == "wrong axes" and "plain attention" in rewrites:
        # With no counterpart, a transposition shows only in the op that reads it.
        assert blamed(compare(a, b, x))[0][0].startswith(f"layers.{layer}")
    else:
        assert blamed(compare(a, b, x)) == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_another_precision_is_rounding_but_a_mistake_in_it_is_not(dtype):
    a, b, x = pair()
    b.to(dtype)
    graph = compare(a, b, x)
    assert blamed(graph) == blamed(compare(b, a, x)) == []
    assert 0 < graph.nodes[-1].difference < 0.02
    b.layers[1].ways.add("no mask")
    assert blamed(compare(a, b, x)) == [("layers.1", "scaled_dot_product_attention")]


def test_other_weights_under_other_names():
    a, b, x = pair()
    b.layers[2].up.bias.data[5] += 0.01
    graph = compare(a, Lambda(lambda m, x: m.port(x), port=b), x)
    assert blamed(graph) == [("port.layers.2.up", "linear")]
    assert "port.layers.2.up.bias differs from layers.2.up.bias" in graph.warnings[0].message
    culprit = graph.warnings[0].nodes[0]
    assert {node.difference for node in graph.nodes[:culprit]} == {0}
    assert Graph.load(graph.save("graph.json")) == graph
    assert "Difference" in str(graph)


def test_a_port_with_its_axes_in_another_order():
    layers = {"a": nn.Linear(4, 6), "b": nn.Linear(6, 6)}
    a = Lambda(lambda m, x: m.b(m.a(x).tanh()).exp(), **layers)
    b = Lambda(lambda m, x: m.b(m.a(x.transpose(0, 1)).tanh()).expm1().transpose(0, 1), **layers)
    assert blamed(compare(a, b, torch.randn(3, 5, 4))) == [("", "expm1")]


def test_both_passes_draw_the_same_masks_and_change_nothing():
    a = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(8), nn.Dropout())
    b, x = copy.deepcopy(a), torch.randn(16, 8)
    before = copy.deepcopy((x, a.state_dict(), torch.get_rng_state()))
    assert blamed(compare(a, b, x)) == []
    b[1].eps = 0.1
    assert blamed(compare(a, b, x)) == [("1", "batch_norm")]
    torch.testing.assert_close((x, a.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert_nothing_left(a)


@pytest.mark.parametrize("seed", range(10))
def test_a_sum_that_cancels_raises_no_alarm(seed):
    torch.manual_seed(seed)
    x = torch.randn(4000)
    a, b = Lambda(lambda m, x: x.sum()), Lambda(lambda m, x: x.view(40, 100).sum(0).flip(0).sum())
    assert blamed(compare(a, b, x - x.mean())) == []


def test_a_nan_another_shape_and_nothing_to_compare():
    x, same = torch.randn(8, 8), Lambda(lambda m, x: x.abs().sqrt())
    assert blamed(compare(same, Lambda(lambda m, x: x.abs().sqrt().log().sqrt()), x)) == [
        ("", "log")
    ]
    assert blamed(compare(*[Lambda(lambda m, x: x.sqrt())] * 2, x)) == []
    graph = compare(same, Lambda(lambda m, x: x.abs().sqrt()[:4]), x)
    assert "is 4×8, not 8×8" in graph.warnings[0].message
    with pytest.raises(ValueError, match="no values to compare"):
        compare(same, same, x.to("meta"))


def test_another_setting_that_a_later_norm_hides():
    a = nn.Sequential(nn.LayerNorm(64), nn.LayerNorm(64, eps=1e-12))
    b = copy.deepcopy(a)
    b[0].eps = 1e-3
    graph = compare(a, b, torch.randn(8, 64))
    assert blamed(graph) == [("0", "layer_norm")]
    assert graph.nodes[-1].difference < 1e-6


@pytest.mark.quick
def test_a_layer_that_both_models_skip_is_no_warning():
    model = nn.Linear(4, 4)
    model.spare = nn.Linear(4, 4)
    graph = compare(model, copy.deepcopy(model), torch.randn(8, 4))
    assert not graph.warnings
    assert "spare.weight" in [finding.name for finding in graph.findings]


@pytest.mark.quick
@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_tf32_is_turned_off_for_a_while(precision):
    def settings():
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32

    with process_settings_kept(is_shared=lambda _: False):
        torch.set_float32_matmul_precision(precision)
        with without_tf32():
            assert settings() == ("highest", False)
        assert settings() == (precision, True)
