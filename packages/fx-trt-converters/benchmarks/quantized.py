"""Pretrained models in `precision="int8"` and `"fp8"`, with default options. Downloads them.

The networks are scored on inputs that are in neither half of `data`, against the float32 model.
"""

from __future__ import annotations

import pydoc_data.topics
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from PIL import Image, ImageOps

import fx_trt_converters as fx_trt

FIRST_SCORED = 48
"""The first of the shuffled images to score. The calibration was tuned on other images."""
MASKED = slice(3, -1, 6)
"""The positions of the masked tokens in each passage."""


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, kept: slice = slice(None)) -> None:
        super().__init__()
        self.model = model
        self.kept = kept

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).logits[:, self.kept]


@dataclass
class Case:
    model: torch.nn.Module
    data: list[torch.Tensor]
    scored: list[torch.Tensor]
    counted: slice = field(default_factory=lambda: slice(None))
    """The positions of a text whose top-1 counts."""


def images(folder: Path, name: str, calibrated: int, scored: int) -> Case:
    files = sorted(p for p in folder.iterdir() if p.suffix.lower() in (".jpeg", ".jpg", ".png"))
    order = torch.randperm(len(files), generator=torch.Generator().manual_seed(0)).tolist()
    is_vit = "vit" in name
    mean = torch.tensor([0.5] * 3 if is_vit else [0.485, 0.456, 0.406])
    deviation = torch.tensor([0.5] * 3 if is_vit else [0.229, 0.224, 0.225])

    def load(index: int) -> torch.Tensor:
        square = ImageOps.fit(Image.open(files[index]).convert("RGB"), (256, 256))
        pixels = torch.tensor(np.array(square)[16:240, 16:240]) / 255
        return ((pixels - mean) / deviation).permute(2, 0, 1)[None].contiguous()

    return Case(
        Logits(hf.AutoModelForImageClassification.from_pretrained(name)).eval(),
        [load(index) for index in order[:calibrated]],
        [load(index) for index in order[FIRST_SCORED : FIRST_SCORED + scored]],
    )


def bert(_: Path | None, only_masked: bool) -> Case:
    """Passages of 64 tokens from Python's language reference, with every sixth token masked."""
    name = "google-bert/bert-base-uncased"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    texts = [text for _, text in sorted(pydoc_data.topics.topics.items()) if len(text) > 800]
    random.Random(0).shuffle(texts)
    passages = []
    for text in texts[:40]:
        words = " ".join(text.split()[8:])
        ids = tokenizer(words, truncation=True, max_length=64, return_tensors="pt").input_ids
        ids[:, MASKED] = tokenizer.mask_token_id
        passages.append(ids)
    model = hf.BertForMaskedLM.from_pretrained(name)
    if only_masked:
        return Case(Logits(model, MASKED).eval(), passages[:16], passages[16:])
    return Case(Logits(model).eval(), passages[:16], passages[16:], MASKED)


MODELS: dict[str, Callable[..., Case]] = {
    "ResNet-50": partial(images, name="microsoft/resnet-50", calibrated=32, scored=100),
    "BERT-base": partial(bert, only_masked=False),
    "BERT-masked": partial(bert, only_masked=True),
    "ViT-base": partial(images, name="google/vit-base-patch16-224", calibrated=8, scored=24),
}


def row(case: Case, precision: str, expected: torch.Tensor) -> str:
    model = case.model
    data = [(x,) for x in case.data]
    network = fx_trt.convert(model, data[0], precision=precision, data=data)
    actual = torch.cat([network.evaluate(x) for x in case.scored])
    errors = (actual - expected).abs().flatten(1).amax(1) / expected.abs().max()
    agrees = actual.argmax(-1) == expected.argmax(-1)
    agrees = agrees.reshape(len(agrees), -1)[:, case.counted]
    chosen = network.precision
    size = len(network.build())
    assert chosen is not None
    weights = sum(weight.nbytes for weight in model.parameters())
    return (
        f"{chosen.narrow_share:.0%} | {chosen.error:.1%} | {errors.median():.1%} | "
        f"{errors.max():.1%} | {(errors > chosen.max_error).sum()} of {len(errors)} | "
        f"{agrees.sum()} of {agrees.numel()} | {size / 2**20:.0f} MiB | {weights / 2**20:.0f} MiB"
    )


@torch.no_grad()
def main(folder: Path | None, only: Sequence[str] = ()) -> None:
    """`only` names models and precisions. Without a folder of photographs, only BERT runs."""
    print(
        "| Model | Precision | Narrow multiply-adds | Held-out error | Median error "
        "| Largest error | Above `max_error` | Same top-1 | Engine | float32 weights |\n"
        + "|---" * 10
        + "|"
    )
    names = [name for name in MODELS if name in only] or list(MODELS)
    precisions = [name for name in ("int8", "fp8") if name in only] or ["int8", "fp8"]
    for name in names:
        if folder is None and not name.startswith("BERT"):
            print(f"{name} needs --images.")
            continue
        case = MODELS[name](folder)
        expected = torch.cat([case.model(x) for x in case.scored])
        for precision in precisions:
            print(f"| {name} | {precision} | {row(case, precision, expected)} |", flush=True)
