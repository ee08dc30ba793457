"""Types and values that the float32 operator sweep does not reach."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Fn, assert_converts, layer_types, randomized
from torch import nn
from torch.nn import functional as F

import fx_trt_converters as fx_trt

INTEGERS = torch.tensor([[-7, -2, 0], [1, 5, 2**40]])
EDGES = torch.tensor([-math.inf, -1e5, -1.0, -0.0, 0.0, 1e-9, 0.1, 1.0, 30.5, math.inf, math.nan])


def test_constant_pad_keeps_its_order_and_value():
    x = torch.zeros(1, 1, 2, 2)
    padded = assert_converts(nn.ConstantPad2d((1, 2, 3, 4), 2.0), x).evaluate(x)
    assert padded.shape == (1, 1, 9, 5)
    assert padded[0, 0, 3].tolist() == [2, 0, 0, 2, 2]


def test_reflection_pad_does_not_repeat_the_edge():
    x = torch.arange(9.0).reshape(1, 1, 3, 3)
    padded = assert_converts(nn.ReflectionPad2d((2, 1, 0, 1)), x).evaluate(x)
    assert padded[0, 0, 0].tolist() == [2, 1, 0, 1, 2, 1]


@pytest.mark.parametrize(
    "function",
    [
        lambda i: (i // 2, i // -3, i % 3, i % -3, i.fmod(3), i.div(-2, rounding_mode="trunc")),
        lambda i: (i / 2, i * 0.5, i + 2**41, -i, i.abs(), i.sign(), ~i, i.clamp(-1, 3) ** 5),
        lambda i: (i > 0.5, i == 2**40, i <= 1, i.relu(), i.clamp(min=0.5), i.sin().float()),
        lambda i: (i.sum(), i.amax(1), i.cumsum(1), i.argmax(1), *i.sort(1), i.any(0), i.all()),
        lambda i: ((i > 0) + (i < -3), (i > 0) * (i < 3), (i > 0).sum(), (i > 0) ^ (i > 2)),
        lambda i: (torch.where(i > 0, i, 0.5), F.pad(i > 0, (1, 0), value=1), i.bool().float()),
        lambda i: (F.one_hot(i.clamp(0, 3), 5), i.int().clamp(-9, 9).long(), i.to(torch.uint8)),
    ],
)
def test_integers_and_booleans(function):
    assert_converts(function, INTEGERS, tolerance=1e-6)


@pytest.mark.parametrize(
    "function",
    [torch.atan2, torch.copysign, torch.fmax, torch.le, torch.ge, torch.ne, torch.floor_divide],
)
def test_pairs_of_edge_values(function):
    assert_converts(function, EDGES[:, None], EDGES[None, :])


@pytest.mark.parametrize("function", [torch.log1p, torch.expm1, torch.trunc, torch.signbit])
def test_edge_values_keep_their_relative_precision(function):
    actual = fx_trt.convert(Fn(function), (EDGES,)).evaluate(EDGES)
    torch.testing.assert_close(actual, function(EDGES), rtol=1e-6, atol=0, equal_nan=True)


def test_remainder_of_a_large_number_is_precise():
    assert_converts(lambda x: (x % math.tau, x.fmod(-0.3)), torch.tensor([54321.7, -99999.9, 0.6]))


def test_uint8_images():
    image = torch.randint(0, 256, (1, 4, 4, 3), dtype=torch.uint8)
    assert_converts(lambda x: (x.permute(0, 3, 1, 2) / 255, x.float().mean(), x > 200), image)
    assert_converts(lambda x: (x + x, ~x, x, x.flip(1), x.to(torch.int8), x.new_ones(2)), image)


def test_numbers_beyond_float16_survive():
    x = torch.tensor([1000.0, 2000.0], dtype=torch.float16)
    network = assert_converts(lambda x: (x / 100000, x * 1e-8 * 1000), x, tolerance=1e-3)
    assert network.evaluate(x)[0][0] == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-2), (torch.bfloat16, 6e-2)])
def test_half_precision(dtype, tolerance):
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.PReLU(), nn.GroupNorm(2, 4), nn.SiLU()),
        *(nn.Upsample(scale_factor=2), nn.AvgPool2d(2), nn.Flatten(2), nn.Linear(36, 8)),
        *(nn.LayerNorm(8), nn.RMSNorm(8), nn.GELU(), nn.LogSoftmax(-1)),
    )
    x = torch.randn(2, 3, 8, 8, dtype=dtype)
    network = assert_converts(randomized(model).to(dtype), x, tolerance=tolerance)
    assert network.definition.get_output(0).dtype.itemsize == 2


@pytest.mark.parametrize(
    ("module", "layer"),
    [
        (nn.BatchNorm2d(4), "SCALE"),
        (nn.LayerNorm((5, 6)), "NORMALIZATION"),
        (nn.GroupNorm(2, 4), "NORMALIZATION"),
        (nn.InstanceNorm2d(4, affine=True), "NORMALIZATION"),
        (nn.InstanceNorm2d(4, track_running_stats=True), "SCALE"),
        (nn.BatchNorm2d(4, track_running_stats=False), "REDUCE"),
    ],
    ids=str,
)
def test_normalisation_uses_tensorrts_layers(module, layer):
    assert layer in layer_types(assert_converts(randomized(module), torch.randn(3, 4, 5, 6)))


BOUND = st.none() | st.integers(-9, 9)


@given(BOUND, BOUND, st.integers(1, 4))
def test_any_slice(start, end, step):
    assert_converts(lambda x: x[:, start:end:step], torch.randn(2, 6), build=False)


@given(st.lists(st.sampled_from([":", "int", "vector", "matrix"]), min_size=1, max_size=4))
def test_any_advanced_index(kinds):
    def parts(vector, matrix):
        options = {":": slice(None), "int": -1, "vector": vector, "matrix": matrix}
        return tuple(options[kind] for kind in kinds)

    inputs = torch.randn(3, 4, 5, 6), torch.tensor([2, -3]), torch.tensor([[-1], [0], [1]])
    assert_converts(lambda x, *indices: x[parts(*indices)], *inputs, build=False)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_unroll(kind):
    assert_converts(kind(3, 4, batch_first=True, bidirectional=True), torch.randn(2, 3, 3))
