"""Complex and float64 tensors, which live only inside a network, and Fourier transforms."""

import pytest
import torch
from support import BATCH, Fn, assert_converts
from torch.export import Dim

import fx_trt_converters as fx_trt

LENGTH = Dim("length", min=2, max=30)
TURNS = torch.polar(torch.ones(32, 4), torch.outer(torch.arange(32.0), torch.rand(4)))
WINDOW = torch.hann_window(12)


def pairs(x):
    return torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))


def rotary_in_float64(x):
    frequencies = 1 / 1e4 ** (torch.arange(8, dtype=torch.float64) / 8)
    return torch.outer(torch.arange(x.shape[1]), frequencies).cos().float() * x


CASES = {
    "rotary": lambda x: torch.view_as_real(pairs(x) * TURNS[: x.shape[1]][None]).flatten(2),
    "polar": lambda x: (torch.polar(x.abs(), x * 3).conj() * 2j + x - 1).imag,
    "quotient": lambda x: (pairs(x) / (pairs(x.flip(1)) + 4) / 3).abs(),
    "exp": lambda x: torch.cat([torch.exp(1j * x), x.cfloat()], 2).sum(1).angle(),
    "product": lambda x: (torch.complex(x, x * x).transpose(1, 2) @ pairs(x)).real,
    "mixing": lambda x: torch.fft.fftn(x, dim=(1, 2)).real,
    "filter": lambda x: torch.fft.irfft2(
        torch.fft.rfft2(x, norm="ortho") * 1j, x.shape[1:], norm="ortho"
    ),
    "hermitian": lambda x: torch.fft.hfft(torch.fft.ihfft(x, 11), 7, norm="forward"),
    "float64": rotary_in_float64,
}


@pytest.mark.parametrize("name", CASES)
def test_matches_across_the_profile(name):
    others = [(torch.randn(1, 2, 8),), (torch.randn(8, 29, 8),)]
    shapes = ({0: BATCH, 1: LENGTH},)
    x = torch.randn(2, 6, 8)
    network = assert_converts(CASES[name], x, shapes=shapes, others=others, tolerance=1e-4)
    assert any("float64 is computed in float32" in n for n in network.notes) == (name == "float64")


@pytest.mark.parametrize(
    "settings", [{}, {"normalized": True, "onesided": False}, {"center": False, "hop_length": 5}]
)
def test_stft(settings):
    def power(x):
        spectrum = torch.stft(x, 16, win_length=12, window=WINDOW, return_complex=True, **settings)
        return spectrum.abs() ** 2, torch.view_as_real(spectrum)

    shapes, others = ({0: BATCH, 1: Dim.DYNAMIC(min=40, max=400)},), [(torch.randn(1, 333),)]
    assert_converts(power, torch.randn(2, 64), shapes=shapes, others=others, tolerance=1e-4)


def test_a_masked_spectrum_becomes_a_signal_again():
    def denoise(x):
        spectrum = torch.stft(x, 12, 3, window=WINDOW, return_complex=True)
        return torch.istft(spectrum * spectrum.abs().sigmoid(), 12, 3, window=WINDOW)

    assert_converts(denoise, torch.randn(2, 60), tolerance=1e-4)


@pytest.mark.parametrize(
    ("function", "remedy"),
    [(lambda x: pairs(x + 1) * 2, "view_as_real"), (lambda x: (x + 1).double() / 3, "Use float32")],
)
def test_such_an_output_is_left_to_pytorch(function, remedy):
    x = torch.randn(2, 4)
    with pytest.raises(fx_trt.UnsupportedError, match=remedy):
        fx_trt.convert(Fn(function), (x,))
    assert torch.equal(fx_trt.compile(Fn(function), (x,), runtime="reference")(x), function(x))


def test_they_never_pass_between_engines():
    def spanning(x):
        z, (wide, index) = pairs(x * 2), x.double().max(1, keepdim=True)
        return torch.view_as_real(z * x[:, :2].lgamma()), (wide.lgamma() + wide).float() + index

    report = fx_trt.check(Fn(spanning), (torch.rand(3, 4) + 1,))
    assert (report.matches, report.engines) == (True, 2)


@pytest.mark.parametrize(
    ("function", "example"),
    [
        (lambda t: (t.double() - t[:1].double()).float(), torch.tensor([0, 5, 30]) + 1_700_000_000),
        (
            lambda x: (x.double().square().mean() - x.double().mean() ** 2).float(),
            torch.arange(9.0) + 1e4,
        ),
        (lambda t: (t.double() * t.double()).sin().float(), torch.tensor([3600.0, 7200.5])),
        (lambda x: (x.double() * x.double()).sqrt().float(), torch.tensor([1.0, 2.0])),
        (lambda x: (x.double() * 1e-50).float(), torch.tensor([1.0, 2.0])),
        (lambda x: (x.double() * 0.1).long(), torch.tensor([1e9, 30.0])),
    ],
)
def test_float64_that_matters_stays_in_pytorch(function, example):
    model = Fn(lambda x: function(x + 1) + 1).eval()
    with pytest.raises(fx_trt.UnsupportedError, match="float32 could change its result"):
        fx_trt.convert(model, (example,))
    assert torch.equal(
        fx_trt.compile(model, (example,), runtime="reference")(example), model(example)
    )


FREQUENCIES = torch.tensor([2764.6, 1, 0.7, 1e-4 / 3], dtype=torch.float64)


@pytest.mark.parametrize(
    "function",
    [
        lambda t: torch.outer(t, FREQUENCIES).sin().float(),
        lambda t: torch.outer(FREQUENCIES, t.double()).cos().float(),
        lambda t: (t.double() / 0.3).sin().float(),
        lambda t: torch.polar(torch.ones_like(FREQUENCIES), t[:, None] * FREQUENCIES).imag.float(),
    ],
)
def test_the_sine_of_a_float64_product_is_right_for_large_angles(function):
    large = torch.randn(64) * torch.logspace(-3, 6, 64)
    assert_converts(function, torch.rand(64), others=[(large,)], tolerance=5e-6)


@pytest.mark.parametrize(
    "step", [torch.floor, torch.Tensor.long, lambda t: t >= 503.9999999999, lambda t: t % 1]
)
def test_a_step_function_of_float64_positions_is_left_to_pytorch(step):
    """720 * 0.7 is just below 504 in float64, and 504 in float32."""
    model = Fn(lambda x: x + step(torch.arange(x.shape[0], dtype=torch.float64) * 0.7).float())
    arguments = model, (torch.zeros(8),), (({0: Dim("n", min=2, max=800)},),)
    with pytest.raises(fx_trt.UnsupportedError, match="needs float64"):
        fx_trt.convert(*arguments)
    x = torch.zeros(800)
    torch.testing.assert_close(fx_trt.compile(*arguments, runtime="reference")(x), model(x))


TABLE = torch.arange(64, dtype=torch.float64).reshape(16, 4).sin() * 1000


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x + TABLE[None, : x.shape[0]][0]).float(),
        lambda x: ((-TABLE)[: x.shape[0]] - x.double()).float(),
        lambda x: x.clone().add_(TABLE[: x.shape[0]]),
        lambda x: ((x[:1] - -TABLE[0]) / (TABLE[1] * 1e-9)).float(),
        lambda x: x + TABLE[0, 1],
    ],
)
def test_data_plus_a_float64_table_is_right_where_they_cancel(function):
    shapes = (({0: Dim("n", min=2, max=15)},),)
    network = fx_trt.convert(Fn(function), (torch.randn(5, 4),), shapes)
    x = -TABLE[:15].float()
    torch.testing.assert_close(network.evaluate(x), function(x), rtol=1e-6, atol=0)
    assert network.build()


def test_whole_float64_positions_are_exact_but_their_divisor_may_not_be():
    def model(divisor):
        return Fn(lambda x: x + (torch.arange(1, x.shape[0] + 1).double() % divisor).float())

    arguments = (torch.zeros(8),), (({0: Dim("n", min=2, max=800)},),)
    x = torch.zeros(800)
    assert torch.equal(fx_trt.convert(model(2.5), *arguments).evaluate(x), model(2.5)(x))
    with pytest.raises(fx_trt.UnsupportedError, match="needs float64"):
        fx_trt.convert(model(0.7), *arguments)


def test_a_large_inexact_angle_is_refused_even_if_its_size_is_too_large_to_try():
    def rotary(x):
        angles = torch.arange(x.shape[0], dtype=torch.float64)[:, None] * 0.7371
        return x * torch.cat([angles, angles], 1).cos().float().repeat(1, 2**14)

    x = torch.ones(8, 2**15)
    assert fx_trt.convert(Fn(rotary), (x,), (({0: Dim("n", min=2, max=16)},),))
    with pytest.raises(fx_trt.UnsupportedError, match="needs float64"):
        fx_trt.convert(Fn(rotary), (x,), (({0: Dim("n", min=2, max=2**17)},),))
