"""Pretrained models in `precision="fp16"`, beside `model.half()`. Downloads them.

The precision is chosen on one input and scored on others, against the float32 model in PyTorch.
"""

from __future__ import annotations

import copy
import pydoc_data.topics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch.export import Dim

import fx_trt_converters as fx_trt

TOPICS = ("assignment", "exceptions", "import", "lambda", "naming", "power", "truth", "while")
PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field")


@dataclass
class Case:
    model: torch.nn.Module
    inputs: list[dict[str, torch.Tensor]]
    """The first is the example, and the others are scored."""
    dynamic_shapes: Any = None


def text_case(model: torch.nn.Module, name: str) -> Case:
    """Padded pairs of passages from Python's language reference."""
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    passages = [
        " ".join(pydoc_data.topics.topics[topic].split()[3 : 33 + 9 * index])
        for index, topic in enumerate(TOPICS)
    ]
    keys = ("input_ids", "attention_mask")
    batches = [tokenizer(passages[i::4], padding=True, return_tensors="pt") for i in range(4)]
    axes = {0: Dim("batch", min=1, max=16), 1: Dim("length", min=2, max=512)}
    return Case(
        model, [{k: batch[k] for k in keys} for batch in batches], dict.fromkeys(keys, axes)
    )


def flan_t5() -> Case:
    name = "google/flan-t5-small"
    return text_case(hf.T5EncoderModel.from_pretrained(name), name)


def bert() -> Case:
    name = "google-bert/bert-base-uncased"
    return text_case(hf.BertModel.from_pretrained(name), name)


def resnet() -> Case:
    import skimage

    mean, deviation = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    photos = [
        skimage.transform.resize(getattr(skimage.data, name)(), (224, 224)) for name in PHOTOS
    ]
    pixels = [torch.tensor((photo - mean) / deviation).float().permute(2, 0, 1) for photo in photos]
    model = hf.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return Case(model, [{"pixel_values": image[None]} for image in pixels])


def whisper() -> Case:
    """On synthetic voices (harmonics of a gliding pitch, in syllables) and 24 tokens of text."""
    name = "openai/whisper-tiny"
    time = np.arange(16000 * 12) / 16000
    extractor = hf.WhisperFeatureExtractor.from_pretrained(name)
    inputs = []
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    for seed, pitch in enumerate((110, 160, 220, 300)):
        random = np.random.default_rng(seed)
        phase = (
            2 * np.pi * np.cumsum(pitch * (1 + 0.2 * np.sin(random.uniform(2, 6) * time))) / 16000
        )
        voice = sum(random.random() / k * np.sin(k * phase) for k in range(1, 20))
        sound = 0.1 * voice * np.sin(random.uniform(8, 14) * time).clip(0)
        sound += random.normal(0, 0.003, len(time))
        features = extractor(sound, sampling_rate=16000, return_tensors="pt").input_features
        text = " ".join(pydoc_data.topics.topics[TOPICS[seed]].split()[3:40])
        ids = tokenizer(text, return_tensors="pt").input_ids[:, :24]
        inputs.append({"input_features": features, "decoder_input_ids": ids})
    return Case(hf.WhisperForConditionalGeneration.from_pretrained(name, use_cache=False), inputs)


MODELS: dict[str, Callable[[], Case]] = {
    "flan-t5-small": flan_t5,
    "ResNet-50": resnet,
    "BERT-base": bert,
    "Whisper-tiny": whisper,
}


def worst_error(run: Callable[..., Any], case: Case) -> float:
    """Over the scored inputs and all outputs, as a share of that output's peak."""
    errors = []
    for kwargs in case.inputs[1:]:
        actual = run(**kwargs)
        for key, expected in case.model(**kwargs).items():
            error = (actual[key].float() - expected).abs().nan_to_num(torch.inf).max()
            errors.append(float(error / expected.abs().max()))
    return max(errors)


def halved(model: torch.nn.Module) -> Callable[..., Any]:
    half = copy.deepcopy(model).half()
    return lambda **kwargs: half(
        **{k: x.half() if x.is_floating_point() else x for k, x in kwargs.items()}
    )


@torch.no_grad()
def main(only: Sequence[str] = ()) -> None:
    print("| Model | Multiply-adds in half | Modules in float32 | Error | Error of `.half()` |")
    print("|---|---|---|---|---|")
    for name in [name for name in MODELS if name in only or not only]:
        case = MODELS[name]()
        network = fx_trt.convert(
            case.model.eval(), (), case.dynamic_shapes, kwargs=case.inputs[0], precision="fp16"
        )
        assert network.precision is not None
        network.build()
        ours, plain = worst_error(network.evaluate, case), worst_error(halved(case.model), case)
        share = network.precision.half_share
        kept = len(network.precision.float32)
        print(f"| {name} | {share:.0%} | {kept} | {ours:.2%} | {plain:.2%} |", flush=True)
