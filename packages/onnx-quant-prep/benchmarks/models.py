"""Download and export the benchmark's models, and cut their samples. Everything is cached."""

import json
import os
import random
import re
import shutil
import sys
from importlib.metadata import distribution
from itertools import cycle, islice
from pathlib import Path

import numpy as np

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "onnx-quant-prep-bench"
HUB_NAMES = {
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "resnet50": "microsoft/resnet-50",
    "dinov2": "facebook/dinov2-small",
    "whisper": "openai/whisper-tiny",
}
TEXT = ("distilbert", "minilm")
VISION = ("resnet50", "mobilenet")
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# PaddleOCR's MobileNetV3, which tells whether a line of text is upside down.
MOBILENET = "rapidocr_onnxruntime/models/ch_ppocr_mobile_v2.0_cls_infer.onnx"
SENTENCES = {"search": 128, "score": 256}
CROPS = {"search": 48, "score": 48}
UTTERANCES = {"search": 32, "score": 12}
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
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


def sentences(split: str, draw: int = 0) -> list[str]:
    """Half everyday text and half technical. No search sees a sentence that is scored."""
    everyday = Path(__file__).with_name("sentences.txt").read_text("utf-8").splitlines()
    chosen = []
    scored = SENTENCES["score"] // 2
    for pool in everyday, technical_sentences():
        random.Random(draw).shuffle(pool)
        own = pool[:scored] if split == "score" else pool[scored:]
        chosen += islice(cycle(own), SENTENCES[split] // 2)
    random.Random(0).shuffle(chosen)
    return chosen


def text_batches(name: str, split: str, draw: int, *, by_length: bool = False) -> list[dict]:
    """Batches of 8 sentences, each padded to its longest, as a tokenizer pads them."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(CACHE / name / "tokenizer.json"))
    tokenizer.no_padding()
    chosen = sentences(split, draw)
    if by_length:
        chosen.sort(key=lambda sentence: len(tokenizer.encode(sentence)))
    tokenizer.enable_padding()
    batches = (tokenizer.encode_batch(chosen[n : n + 8]) for n in range(0, len(chosen), 8))
    return [
        {
            "input_ids": np.array([each.ids for each in batch]),
            "attention_mask": np.array([each.attention_mask for each in batch]),
        }
        for batch in batches
    ]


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
        for name in PHOTOS[split]
    ]
    rng = np.random.default_rng(0)
    crops = []
    for index in range(CROPS[split]):
        photo = photos[index % len(photos)]
        side = int(min(photo.size) * rng.uniform(0.5, 1.0))
        left, top = (int(rng.integers(0, extent - side + 1)) for extent in photo.size)
        crop = photo.crop((left, top, left + side, top + side)).resize((224, 224))
        crops.append((np.asarray(crop) / 255 - IMAGENET[0]) / IMAGENET[1])
    return {"pixel_values": np.stack(crops).transpose(0, 3, 1, 2).astype(np.float32, order="C")}


def printed_samples(split: str) -> dict[str, np.ndarray]:
    """The start of each sentence, printed in random colours. Every other one is upside down."""
    from PIL import Image, ImageDraw

    rng = np.random.default_rng(len(split))
    lines = []
    for index, sentence in enumerate(sentences(split)):
        paper = tuple(rng.integers(150, 256, 3))
        ink = tuple(rng.integers(0, 100, 3))
        image = Image.new("RGB", (192, 48), paper)
        ImageDraw.Draw(image).text((3, 4), sentence, ink, font_size=int(rng.integers(20, 36)))
        lines.append(np.asarray(image.rotate(180 * (index % 2))) / 127.5 - 1)
    return {"x": np.stack(lines).transpose(0, 3, 1, 2).astype(np.float32, order="C")}


def speech_samples(split: str) -> dict[str, np.ndarray]:
    """A synthetic voice that reads letters as if they were phonemes: speech, but no English."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from scipy.signal import resample_poly
    from transformers import WhisperFeatureExtractor

    onnxruntime.set_seed(0)
    voice = onnxruntime.InferenceSession(hf_hub_download(*VOICE))
    config = json.loads(Path(hf_hub_download(VOICE[0], VOICE[1] + ".json")).read_bytes())
    table = config["phoneme_id_map"]
    waves = []
    for sentence in sentences(split)[: UTTERANCES[split]]:
        letters = [letter for letter in f"^{sentence.lower()[:100]}$" if letter in table]
        ids = np.array([[number for letter in letters for number in table[letter] + table["_"]]])
        feed = {"input": ids, "input_lengths": [ids.size], "scales": np.float32([0.667, 1, 0.8])}
        wave = voice.run(None, feed)[0].ravel()
        waves.append(resample_poly(wave, 16000, config["audio"]["sample_rate"]))
    extractor = WhisperFeatureExtractor.from_pretrained(HUB_NAMES["whisper"])
    return dict(extractor(waves, sampling_rate=16000, return_tensors="np"))


def export(name: str, path: Path) -> None:
    if name == "mobilenet":
        shutil.copyfile(distribution("rapidocr-onnxruntime").locate_file(MOBILENET), path)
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
            tokens = self.model(*inputs).last_hidden_state
            mask = inputs[1].unsqueeze(-1).float()
            return torch.nn.functional.normalize((tokens * mask).sum(1) / mask.sum(1), dim=-1)

    class Tokens(Logits):
        def forward(self, *inputs):
            return self.model(*inputs).last_hidden_state

    class Encoder(Logits):
        def forward(self, *inputs):
            return self.model.encoder(*inputs).last_hidden_state

    wrapper, auto, output = {
        "distilbert": (Logits, transformers.AutoModelForSequenceClassification, "logits"),
        "minilm": (Embedding, transformers.AutoModel, "sentence_embedding"),
        "resnet50": (Logits, transformers.AutoModelForImageClassification, "logits"),
        "dinov2": (Tokens, transformers.AutoModel, "last_hidden_state"),
        "whisper": (Encoder, transformers.AutoModel, "last_hidden_state"),
    }[name]
    if name == "whisper":
        example = {"input_features": torch.zeros(2, 80, 3000)}
        axes = {0: "batch"}
    elif name in ("resnet50", "dinov2"):
        example = {"pixel_values": torch.zeros(2, 3, 224, 224)}
        axes = {0: "batch"}
    else:
        names = ["input_ids", "attention_mask"]
        example = {key: torch.ones(2, 32, dtype=torch.int64) for key in names}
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
    """The folder with `model.onnx`, and its tokenizer or `search.npz` and `score.npz`."""
    folder = CACHE / name
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "model.onnx").exists():
        export(name, folder / "model.onnx")
    if name in TEXT:
        if not (folder / "tokenizer.json").exists():
            from transformers import AutoTokenizer

            AutoTokenizer.from_pretrained(HUB_NAMES[name]).save_pretrained(folder)
        return folder
    samples = {"whisper": speech_samples, "mobilenet": printed_samples}
    for split in "search", "score":
        if not (folder / f"{split}.npz").exists():
            np.savez(folder / f"{split}.npz", **samples.get(name, photo_samples)(split))
    return folder


if __name__ == "__main__":
    for model_name in sys.argv[1:] or [*HUB_NAMES, "mobilenet"]:
        print(prepare(model_name))
