import pytest
import torch
from support import BATCH, Fn, layer_types
from torch import nn
from torch.ao import quantization
from torch.ao.nn import quantized as nnq
from torch.ao.nn.intrinsic import quantized as nniq

import fx_trt_converters as fx_trt

STEP = 0.05


def with_weights(layer, shape, zero_point, per_channel=False):
    weight = torch.randn(shape) * 0.2
    if per_channel:
        scales, zeros = torch.rand(shape[0]) * 0.01 + 0.005, torch.zeros(shape[0]).long()
        weight = torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8)
    else:
        weight = torch.quantize_per_tensor(weight, 0.01, 0, torch.qint8)
    layer.set_weight_bias(weight, torch.randn(shape[0]))
    layer.scale, layer.zero_point = STEP, zero_point
    return layer


def steps_off(network, model, x):
    return float((network.evaluate(x) - model(x)).abs().max()) / STEP


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("zero_point", [128, 0, 57])
@pytest.mark.parametrize("kind", [nnq.Conv2d, nniq.ConvReLU2d, nnq.Linear])
def test_within_one_step(kind, zero_point, per_channel):
    if kind is nnq.Linear:
        layer = with_weights(kind(8, 5), (5, 8), zero_point, per_channel)
    else:
        layer = with_weights(kind(4, 6, 3, 2, 1, groups=2), (6, 2, 3, 3), zero_point, per_channel)
    model = nn.Sequential(nnq.Quantize(0.04, zero_point, torch.quint8), layer, nnq.DeQuantize())
    x = torch.randn(2, 4, 8, 8)
    network = fx_trt.convert(model, (x,), ({0: BATCH},))
    assert steps_off(network, model, x) < 1.001
    assert steps_off(network, model, torch.randn(5, 4, 8, 8)) < 1.001
    assert network.build()
    native = zero_point == 128
    assert ("QUANTIZE" in layer_types(network)) == native
    assert ("int8 layers" if native else f"zero point {zero_point} in") in " ".join(network.notes)


def test_quantized_tensors_in_and_out():
    layer = with_weights(nnq.Conv2d(2, 3, 3), (3, 2, 3, 3), 128)
    x = torch.quantize_per_tensor(torch.randn(1, 2, 6, 6), 0.04, 128, torch.quint8)
    network = fx_trt.convert(layer, (x,))
    result = network.evaluate(x)
    assert (result.q_scale(), result.q_zero_point()) == (STEP, 128)
    assert (result.int_repr().int() - layer(x).int_repr().int()).abs().max() <= 1
    with pytest.raises(fx_trt.InputError, match="quantization of the example"):
        network.evaluate(x.dequantize())


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = quantization.QuantStub(), quantization.DeQuantStub()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.conv, self.skip = nn.Conv2d(4, 4, 3, padding=1), nnq.FloatFunctional()
        self.head = nn.Sequential(
            nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
        )

    def forward(self, x):
        x = self.stem(self.quant(x))
        return self.dequant(self.head(self.skip.add(self.conv(x), x)))


def test_a_model_from_pytorchs_eager_workflow():
    model, x = Residual().eval(), torch.randn(4, 3, 10, 10)
    quantization.fuse_modules(model, [["stem.0", "stem.1", "stem.2"]], inplace=True)
    model.qconfig = quantization.get_default_qconfig("x86")
    quantization.prepare(model, inplace=True)(x)
    quantization.convert(model, inplace=True)
    before = model(x)
    report = fx_trt.check(model, (x,))
    assert report.ok, report
    assert report.max_abs_error <= model.head[4].scale * 1.001
    assert "explicit arithmetic" in str(report)
    assert type(model.conv) is nnq.Conv2d
    assert torch.equal(model(x), before)


@pytest.mark.parametrize(
    ("middle", "message"),
    [(nnq.Hardswish(0.1, 0), "quantized module '1'"), (Fn(torch.sigmoid), "`sigmoid` of a quant")],
)
def test_other_quantized_operations_are_refused(middle, message):
    model = nn.Sequential(nnq.Quantize(0.1, 128, torch.quint8), middle, nnq.DeQuantize())
    with pytest.raises(fx_trt.FxTrtError, match=message):
        fx_trt.convert(model, (torch.randn(2, 3),))
