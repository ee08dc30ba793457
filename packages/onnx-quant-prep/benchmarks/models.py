"""Download and export the benchmark's models, and cut their samples. Everything is cached."""

import os
import random
import re
import shutil
import sys
from itertools import cycle, islice
from pathlib import Path

import numpy as np

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "onnx-quant-prep-bench"
HUB_NAMES = {
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "minilm-opset11": "Xenova/all-MiniLM-L6-v2",
    "resnet50": "microsoft/resnet-50",
}
TOKENS = 32
SENTENCES = {"search": 128, "score": 256, "tenfold": 1280}
CROPS = {"search": 48, "score": 48, "tenfold": 480}
PHOTOS = {
    "search": ["astronaut.png", "coffee.png", "china.jpg", "rocket.jpg", "camera.png"],
    "score": ["chelsea.png", "motorcycle_left.png", "flower.jpg", "coins.png"],
}


def technical_sentences() -> list[str]:
    """Prose from Python's language reference and scikit-learn's data set descriptions."""
    from pydoc_data.topics import topics

    import sklearn

    descriptions = sorted((Path(sklearn.__file__).parent / "datasets" / "descr").glob("*.rst"))
    texts = [*topics.values(), *(path.read_text("utf-8") for path in descriptions)]
    found = set()
    for paragraph in "\n\n".join(texts).split("\n\n"):
        for sentence in re.split(r"(?<=\.) ", " ".join(paragraph.split())):
            if re.fullmatch(r"[A-Z][\w ,;:'’\"()-]{30,220}\.", sentence):  # noqa: RUF001
                found.add(sentence)
    return sorted(found)


def sentences(split: str) -> list[str]:
    """Half everyday text and half technical. No search sees a sentence that is scored."""
    everyday = Path(__file__).with_name("sentences.txt").read_text("utf-8").splitlines()
    chosen, scored = [], SENTENCES["score"] // 2
    for pool in everyday, technical_sentences():
        random.Random(0).shuffle(pool)
        own = pool[:scored] if split == "score" else pool[scored:]
        chosen += islice(cycle(own), SENTENCES[split] // 2)
    random.Random(0).shuffle(chosen)
    return chosen


def text_samples(name: str, split: str, inputs: list[str]) -> dict[str, np.ndarray]:
    from transformers import AutoTokenizer

    chosen = sentences(split)
    encoded = AutoTokenizer.from_pretrained(HUB_NAMES[name])(
        chosen, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="np"
    )
    return {key: encoded[key] for key in inputs}


def photo_samples(split: str) -> dict[str, np.ndarray]:
    """Random crops. The photos that are scored are not among those that the search sees."""
    import skimage
    import sklearn
    from PIL import Image

    folders = {
        ".jpg": Path(sklearn.__file__).parent / "datasets" / "images",
        ".png": Path(skimage.__file__).parent / "data",
    }
    photos = [
        Image.open(next(f / name for f in folders.values() if (f / name).exists())).convert("RGB")
        for name in PHOTOS["score" if split == "score" else "search"]
    ]
    rng = np.random.default_rng(0)
    crops = []
    for index in range(CROPS[split]):
        photo = photos[index % len(photos)]
        side = int(min(photo.size) * rng.uniform(0.5, 1.0))
        left, top = (int(rng.integers(0, extent - side + 1)) for extent in photo.size)
        crop = photo.crop((left, top, left + side, top + side)).resize((224, 224))
        crops.append((np.asarray(crop) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
    return {"pixel_values": np.stack(crops).transpose(0, 3, 1, 2).astype(np.float32, order="C")}


def export(name: str, path: Path) -> None:
    if name == "minilm-opset11":
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(HUB_NAMES[name], "onnx/model.onnx"), path)
        return

    import torch
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            return self.model(*inputs).logits

    class Embedding(Logits):
        def forward(self, *inputs):
            tokens, mask = self.model(*inputs).last_hidden_state, inputs[1].unsqueeze(-1).float()
            return torch.nn.functional.normalize((tokens * mask).sum(1) / mask.sum(1), dim=-1)

    wrapper, auto, output = {
        "distilbert": (Logits, transformers.AutoModelForSequenceClassification, "logits"),
        "minilm": (Embedding, transformers.AutoModel, "sentence_embedding"),
        "resnet50": (Logits, transformers.AutoModelForImageClassification, "logits"),
    }[name]
    if name == "resnet50":
        example, axes = {"pixel_values": torch.zeros(2, 3, 224, 224)}, {0: "batch"}
    else:
        names = ["input_ids", "attention_mask"]
        example = {key: torch.ones(2, TOKENS, dtype=torch.int64) for key in names}
        axes = {0: "batch", 1: "tokens"}
    torch.onnx.export(
        wrapper(auto.from_pretrained(HUB_NAMES[name])).eval(),
        tuple(example.values()),
        path,
        input_names=list(example),
        output_names=[output],
        dynamic_shapes=(tuple(axes for _ in example),),
        external_data=False,
    )


def prepare(name: str) -> Path:
    """The folder with `model.onnx`, `search.npz`, `score.npz` and `tenfold.npz`."""
    folder = CACHE / name
    if (folder / "tenfold.npz").exists():
        return folder
    import onnx

    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "model.onnx").exists():
        export(name, folder / "model.onnx")
    inputs = [value.name for value in onnx.load(folder / "model.onnx").graph.input]
    for split in SENTENCES:
        rows = photo_samples(split) if name == "resnet50" else text_samples(name, split, inputs)
        np.savez(folder / f"{split}.npz", **rows)
    return folder


if __name__ == "__main__":
    for model_name in sys.argv[1:] or HUB_NAMES:
        print(prepare(model_name))
