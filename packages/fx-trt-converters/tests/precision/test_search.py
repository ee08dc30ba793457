from collections import OrderedDict

import pytest
import tensorrt_rtx as trt
import torch
import transformers as hf
from support import BATCH, Fn, Partly, randomized
from torch import nn

import fx_trt_converters as fx_trt

pytestmark = pytest.mark.quick


def chain(**modules):
    return nn.Sequential(OrderedDict(modules)).eval()


def mlp():
    return chain(
        first=nn.Linear(64, 64), act=nn.ReLU(), middle=nn.Linear(64, 64), last=nn.Linear(64, 64)
    )


def kept(network):
    return {item.module: item.reason for item in network.precision.float32}


def error_of(network, model, x):
    expected = model(x)
    return ((network.evaluate(x) - expected).abs().max() / expected.abs().max()).item()


@pytest.mark.parametrize(("precision", "low", "high"), [("fp16", 1e-5, 2e-3), ("bf16", 1e-3, 2e-2)])
def test_a_tame_model_is_all_in_half_between_float32_ends(precision, low, high):
    convolve = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)]
    model = randomized(nn.Sequential(*convolve, nn.Flatten(), nn.Linear(288, 200)))
    arguments = model, (torch.randn(2, 3, 8, 8),), ({0: BATCH},)
    network = fx_trt.convert(*arguments, precision=precision)
    assert (network.precision.half_share, kept(network)) == (1, {})
    assert (
        network.definition.get_input(0).dtype
        == network.definition.get_output(0).dtype
        == trt.float32
    )
    assert low < error_of(network, model, torch.randn(7, 3, 8, 8)) < high
    saved = len(fx_trt.convert(*arguments).build()) - len(network.build())
    assert saved > 0.9 * 2 * model[-1].weight.numel()
    assert fx_trt.check(*arguments, precision=precision).ok
    assert model[0].weight.dtype == torch.float32


def overflowing():
    model = mlp()
    model.middle.weight.data *= 1e6
    return chain(body=model, norm=nn.LayerNorm(64), head=nn.Linear(64, 64))


def test_what_would_overflow_stays_in_float32():
    model, x = overflowing(), torch.randn(4, 64)
    network = fx_trt.convert(model, (x,), precision="fp16")
    assert set(kept(network)) == {"body.middle", "body.last"}
    assert "its values reach" in kept(network)["body.middle"]
    assert network.precision.half_share == 0.5
    assert error_of(network, model, torch.randn(4, 64)) < 2e-3
    assert fx_trt.convert(model, (x,), precision="bf16").precision.half_share == 1


def test_check_names_the_first_overflow():
    report = fx_trt.check(
        overflowing(), (torch.randn(4, 64),), precision="fp16", keep_half=["body"]
    )
    assert (report.matches, report.first_overflow.module) == (False, "body.middle")
    assert "first overflows float16" in str(report)


def test_an_overflow_that_only_larger_sizes_reach():
    model = Fn(lambda x: x.T @ x)
    shapes = (({0: torch.export.Dim("rows", min=1, max=1000)},),)
    report = fx_trt.check(model, (torch.full((2, 2), 10.0),), shapes, precision="fp16")
    assert (report.sizes[0].outcome, report.matches) == ("matches", False)
    assert report.first_overflow.peak == 100000


def test_the_scores_inside_attention_count():
    model = Fn(lambda x: nn.functional.scaled_dot_product_attention(x, x, x))
    for scale, share in ((1, 1), (300, 0)):
        network = fx_trt.convert(model, (torch.randn(1, 2, 5, 8) * scale,), precision="fp16")
        assert network.precision.half_share == share


def test_an_attention_in_float32_takes_its_projections_with_it():
    attend = Fn(lambda x: nn.functional.scaled_dot_product_attention(*x.chunk(3, -1)))
    model = chain(first=nn.Linear(8, 8), project=nn.Linear(8, 48), attend=attend)
    x = torch.randn(1, 2, 5, 8)
    network = fx_trt.convert(model, (x,), precision="fp16", keep_float32=["attend"])
    assert kept(network) == {
        "attend": "it is pinned",
        "project": "it feeds an attention in float32",
    }
    assert network.build()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_only_the_module_whose_rounding_matters_stays_in_float32(mode):
    """Every layer rounds as finely, but the offset after `middle` cancels all but its errors."""
    parts = mlp()
    parts.middle.bias.data += 500
    model = chain(
        first=parts.first, middle=parts.middle, back=Fn(lambda x: x - 500), last=parts.last
    )
    with mode():
        network = fx_trt.convert(model, (torch.randn(4, 64),), precision="fp16")
    assert kept(network) == {"middle": "rounding it would change the outputs too much"}
    assert error_of(network, model, torch.randn(4, 64)) < 0.01


def test_a_tighter_limit_keeps_more():
    network = fx_trt.convert(
        mlp(), (torch.randn(4, 64),), precision="bf16", max_error=1e-6, tf32=False
    )
    assert (network.precision.half_share, network.precision.error) == (
        0,
        pytest.approx(0, abs=1e-6),
    )


def test_an_error_just_above_the_limit_is_refused():
    model, x = mlp(), torch.randn(4, 64)
    options = {"precision": "bf16", "keep_half": ["*"], "tf32": False}
    error = fx_trt.convert(model, (x,), **options).precision.error
    with pytest.raises(fx_trt.MismatchError, match="`max_error` is"):
        fx_trt.convert(model, (x,), **options, max_error=error * 0.9)


def test_tf32_goes_off_if_that_is_what_meets_the_limit():
    model, x = nn.Linear(64, 64).eval(), torch.randn(4, 64)
    options = {"precision": "fp16", "keep_float32": ["*"]}
    error = fx_trt.convert(model, (x,), **options).precision.error
    network = fx_trt.convert(model, (x,), **options, max_error=error * 0.9)
    assert not network.describe()["tf32"]


def test_the_innermost_pin_decides():
    model = chain(body=mlp(), head=nn.Linear(64, 64))
    pins = {"keep_float32": ["body"], "keep_half": ["body.mid*"]}
    network = fx_trt.convert(model, (torch.randn(4, 64),), precision="fp16", **pins)
    assert kept(network) == {"body.first": "it is pinned", "body.last": "it is pinned"}


def test_a_compiled_module_with_a_part_in_pytorch(tmp_path):
    model, x = Partly(), torch.randn(2, 4)
    fx_trt.compile(model, (x,), precision="fp16", runtime="reference").save(tmp_path / "m.zip")
    module = fx_trt.load(tmp_path / "m.zip", runtime="reference")
    torch.testing.assert_close(module(x), model(x), rtol=0, atol=3e-3)
    assert module.precision.half_share == 1


def test_t5_with_the_large_values_of_a_trained_one():
    config = hf.T5Config(vocab_size=99, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=4)
    model = hf.T5EncoderModel(config).eval()
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e5
    kwargs = {"input_ids": torch.randint(99, (2, 7)), "attention_mask": torch.ones(2, 7).long()}
    kwargs["attention_mask"][0, 4:] = 0
    report = fx_trt.check(model, kwargs=kwargs, precision="fp16")
    assert report.ok, report
    assert report.precision.float32[0].module.endswith("block.0.layer.1.DenseReluDense.wo")
    assert report.precision.half_share > 0.75
    assert fx_trt.check(model.half(), kwargs=kwargs).first_overflow.module.endswith("wo")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4"}, '"bf16", "int8" or "fp8"'),
        ({"precision": "int8"}, "from real inputs"),
        ({"precision": "fp16", "data": [(torch.ones(1, 64),)]}, "at least two"),
        ({"precision": "fp8", "gpu": "RTX 3090"}, "need compute capability 8.9"),
        ({"keep_half": ["first"]}, "need `precision"),
        ({"precision": "fp16", "keep_half": ["frist"]}, "Did you mean 'first'"),
        ({"precision": "fp16", "keep_half": [nn.Linear]}, "list of their names"),
        ({"precision": "fp16", "keep_half": "act", "keep_float32": "act"}, "in both"),
        ({"precision": "fp16", "max_error": 0}, "above 0"),
        ({"precision": "bf16", "gpu": "T4"}, "need compute capability 8.0"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(fx_trt.InputError, match=message):
        fx_trt.convert(mlp(), (torch.randn(1, 64),), **options)


def test_a_model_that_is_already_half():
    with pytest.raises(fx_trt.InputError, match="starts from a float32 model"):
        fx_trt.convert(mlp().half(), (torch.randn(1, 64).half(),), precision="fp16")
