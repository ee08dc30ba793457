import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BATCH, assert_converts, layer_types
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

MODES = ["zeros", "reflect", "replicate", "circular"]


def test_conv1d_with_kernel_1_and_stride_2():
    assert_converts(nn.Conv1d(3, 6, 1, stride=2), torch.randn(2, 3, 9))


def test_conv3d_with_uneven_circular_padding():
    model = nn.Conv3d(2, 3, 3, 2, (1, 2, 3), padding_mode="circular")
    assert_converts(model, torch.randn(2, 2, 5, 6, 7))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_same_padding_with_an_even_kernel(axes, mode):
    model = getattr(nn, f"Conv{axes}d")(4, 2, 4, 1, "same", groups=2, padding_mode=mode)
    assert_converts(model, torch.randn(2, 4, *[6] * axes))


def per_axis(data, axes, low, high):
    return tuple(data.draw(st.integers(low, high)) for _ in range(axes))


@given(st.data(), st.integers(1, 3), st.sampled_from(MODES), st.booleans(), st.booleans())
def test_any_convolution(data, axes, mode, bias, batched):
    kernel, stride, dilation = (per_axis(data, axes, 1, 3) for _ in range(3))
    padding, groups = per_axis(data, axes, 0, 2), data.draw(st.sampled_from([1, 2, 4]))
    model = getattr(nn, f"Conv{axes}d")(4, 8, kernel, stride, padding, dilation, groups, bias, mode)
    assert_converts(model, torch.randn(*[2] * batched, 4, *(7, 8, 9)[:axes]))


@settings(max_examples=15)
@given(st.data(), st.integers(1, 3), st.booleans())
def test_any_transposed_convolution(data, axes, bias):
    kernel, stride, dilation = (per_axis(data, axes, 1, 3) for _ in range(3))
    extra = tuple(data.draw(st.integers(0, step - 1)) for step in stride)
    padding, groups = per_axis(data, axes, 0, 1), data.draw(st.sampled_from([1, 2]))
    arguments = (4, 6, kernel, stride, padding, extra, groups, bias, dilation)
    model = getattr(nn, f"ConvTranspose{axes}d")(*arguments)
    assert_converts(model, torch.randn(2, 4, *(4, 5, 6)[:axes]))


@pytest.mark.parametrize("mode", MODES)
def test_dynamic_batch_and_length(mode):
    assert_converts(
        nn.Conv1d(3, 4, 3, padding=2, padding_mode=mode),
        torch.randn(2, 3, 9),
        shapes=({0: BATCH, 2: Dim("length", min=4, max=40)},),
        others=[(torch.randn(1, 3, 4),), (torch.randn(8, 3, 40),)],
    )


def test_weights_that_are_inputs():
    assert_converts(F.conv2d, torch.randn(1, 2, 5, 5), torch.randn(3, 2, 2, 2), torch.randn(3))


def test_a_plain_convolution_is_one_layer():
    network = assert_converts(nn.Conv2d(2, 3, 3, 2, 1), torch.randn(1, 2, 8, 8))
    assert layer_types(network) == ["CONVOLUTION"]
