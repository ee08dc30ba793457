"""Real architectures, small and with random weights, convert whole, match and build."""

import pytest
import torch
import transformers as hf
from support import BATCH, layer_types, randomized
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import fx_trt_converters as fx_trt

SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
TEXT = {"vocab_size": 99, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
VISION = {
    "ResNet": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    ),
    "MobileNetV2": lambda: hf.MobileNetV2Model(
        hf.MobileNetV2Config(depth_multiplier=0.25, image_size=32, initializer_range=0.2)
    ),
    "ConvNeXt": lambda: hf.ConvNextModel(
        hf.ConvNextConfig(hidden_sizes=[8, 16], depths=[1, 1], num_stages=2)
    ),
    "ViT": lambda: hf.ViTModel(hf.ViTConfig(image_size=32, patch_size=8, **SMALL)),
}
LANGUAGE = {
    "BERT": lambda: hf.BertModel(hf.BertConfig(**SMALL, **TEXT)),
    "GPT-2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=32, n_layer=2, n_head=4, **TEXT)),
    "Llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=2, **SMALL, **TEXT)),
}


def assert_same(network, model, *inputs, tolerance=2e-4):
    with torch.no_grad():
        expected = model(*inputs)
    actual = network.evaluate(*inputs)
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", VISION)
def test_vision(name):
    model = randomized(VISION[name]())
    network = fx_trt.convert(model, (torch.randn(2, 3, 32, 32),), ({0: BATCH},))
    for batch in (1, 5):
        assert_same(network, model, torch.randn(batch, 3, 32, 32))
    assert network.build()


class Text(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask)


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, : length // 3] = 0  # Padded on the left, so a causal model has rows that see nothing.
    mask[-1, length - length // 4 :] = 0
    return torch.randint(3, 99, (batch, length)), mask


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        ("BERT", torch.float32, 2e-4),
        ("GPT-2", torch.float32, 2e-4),
        ("Llama", torch.float32, 2e-4),
        ("BERT", torch.float16, 2e-2),
        ("Llama", torch.bfloat16, 3e-2),
    ],
)
def test_language(name, dtype, tolerance):
    model = Text(randomized(LANGUAGE[name]())).to(dtype).eval()
    axes = {0: BATCH, 1: Dim("length", min=1, max=64)}
    network = fx_trt.convert(model, tokens(2, 9), {"ids": axes, "mask": axes})
    for size in ((1, 1), (3, 17), (8, 64)):
        assert_same(network, model, *tokens(*size), tolerance=tolerance)
    assert layer_types(network).count("ATTENTION_INPUT") == 2
    assert network.build()


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(a, b):
            return nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(True))

        self.down1, self.down2, self.bottom = block(3, 4), block(4, 8), block(8, 8)
        self.grow = nn.ConvTranspose2d(8, 8, 2, stride=2)
        self.up2, self.up1, self.head = block(16, 4), block(8, 4), nn.Conv2d(4, 2, 1)

    def forward(self, x):
        a = self.down1(x)
        b = self.down2(F.max_pool2d(a, 2))
        x = self.up2(torch.cat([self.grow(self.bottom(F.max_pool2d(b, 2))), b], 1))
        x = F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
        return self.head(self.up1(torch.cat([x, a], 1)))


def test_unet_with_dynamic_batch_height_and_width():
    model = randomized(UNet())
    axes = {0: BATCH, 2: 4 * Dim("height", min=2, max=16), 3: 4 * Dim("width", min=2, max=16)}
    network = fx_trt.convert(model, (torch.randn(2, 3, 16, 24),), (axes,))
    for shape in ((1, 3, 8, 64), (3, 3, 28, 12)):
        assert_same(network, model, torch.randn(shape))
    assert network.build()
    with pytest.raises(fx_trt.InputError, match=r"size 18, which is not 4 \* n"):
        network.evaluate(torch.randn(1, 3, 18, 16))
