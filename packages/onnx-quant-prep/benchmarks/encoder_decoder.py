"""Whole encoder-decoder folders beside ONNX Runtime's quantizer, as Optimum runs them.

tools/run bench onnx-quant-prep --env optimum t5-small whisper-tiny
"""

import json
import logging
import os
import shutil
import subprocess
import sys
import time
import wave
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import models
import numpy as np

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

EXPORTS = {
    "t5-small": ("google-t5/t5-small", "text2text-generation-with-past"),
    "whisper-tiny": ("openai/whisper-tiny", "automatic-speech-recognition-with-past"),
}
FILES = ("encoder_model.onnx", "decoder_model_merged.onnx")
FLOAT = "float"
PEER = "ONNX Runtime dynamic"
OURS = "onnx-quant-prep"
COUNTS = {"t5-small": {"search": 128, "score": 48}, "whisper-tiny": {"search": 128, "score": 24}}
VOICES = ("en_US/ljspeech/medium", "en_US/john/medium")
RATE = 16_000


def export(name: str) -> Path:
    folder = models.CACHE / name
    if not (folder / FLOAT / FILES[1]).exists():
        from optimum.exporters.onnx import main_export

        hub_name, task = EXPORTS[name]
        main_export(hub_name, folder / FLOAT, task=task)
    return folder


def samples(name: str, split: str) -> Path:
    """Sentences to translate, or the same sentences as two synthetic voices speak them."""
    sentences = models.sentences(split)[: COUNTS[name][split]]
    if name == "t5-small":
        path = models.CACHE / name / f"{split}.txt"
        path.write_text("\n".join(f"translate English to German: {s}" for s in sentences), "utf-8")
        return path
    folder = models.CACHE / name / split
    if len(list(folder.glob("*.wav"))) < len(sentences):
        from huggingface_hub import hf_hub_download
        from piper import PiperVoice

        folder.mkdir(exist_ok=True)
        for start, path in enumerate(VOICES):
            file = f"en/{path}/{path.replace('/', '-')}.onnx"
            paths = [hf_hub_download("rhasspy/piper-voices", file + end) for end in ("", ".json")]
            voice = PiperVoice.load(*paths)
            for number in range(start, len(sentences), len(VOICES)):
                if not (output := folder / f"{number:03}.wav").exists():
                    with wave.open(str(output), "wb") as recording:
                        voice.synthesize_wav(sentences[number], recording)
    return folder


def build_peer(folder: Path) -> None:
    """Per channel, with weights that cannot overflow, and inside the decoder's branches too."""
    from onnxruntime.quantization import quantize_dynamic

    logging.disable(logging.WARNING)
    ignore = shutil.ignore_patterns("*.onnx")
    shutil.copytree(folder / FLOAT, folder / PEER, ignore=ignore, dirs_exist_ok=True)
    for file in FILES:
        quantize_dynamic(
            folder / FLOAT / file,
            folder / PEER / file,
            op_types_to_quantize=["MatMul", "Gather", "Transpose"],
            per_channel=True,
            reduce_range=True,
            extra_options={"EnableSubgraph": True},
        )


def search(name: str, folder: Path) -> None:
    command = [sys.executable, "-m", "onnx_quant_prep", "quantize", folder / FLOAT, "--json"]
    command += ["--data", samples(name, "search"), "--min-agreement", "0.98", "-o", folder / OURS]
    start = time.perf_counter()
    used = os.times()
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    seconds = time.perf_counter() - start
    cpu = sum(os.times()[2:4]) - sum(used[2:4])
    (folder / "result.json").write_text(json.dumps(result))
    print(
        f"{name}: {seconds:.0f} s, {cpu:.0f} s of CPU time; it reports "
        f"{result['agreement']['logits']:.1%} agreement, {result['equal_texts']:.0%} equal texts "
        f"and {result['speedup']:.2f}×",
        flush=True,
    )


def load(name: str, folder: Path) -> Any:
    import onnxruntime
    import torch
    from optimum.onnxruntime import ORTModelForSeq2SeqLM, ORTModelForSpeechSeq2Seq

    torch.set_num_threads(1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    kind = ORTModelForSeq2SeqLM if name == "t5-small" else ORTModelForSpeechSeq2Seq
    return kind.from_pretrained(folder, session_options=options, use_merged=True)


def inputs(name: str, folder: Path) -> list[Any]:
    from scipy.io import wavfile
    from scipy.signal import resample_poly
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(folder / FLOAT)
    path = samples(name, "score")
    if name == "t5-small":
        return [processor(s, return_tensors="pt") for s in path.read_text("utf-8").splitlines()]
    recordings = map(wavfile.read, sorted(path.glob("*.wav")))
    sounds = (resample_poly(values / 2**15, RATE, rate) for rate, values in recordings)
    return [processor(each, sampling_rate=RATE, return_tensors="pt") for each in sounds]


def generate(model: Any, feed: Any, forced: Sequence[int] = ()) -> list[int]:
    """The model's choice at each step. With `forced`, it reads those tokens and not its own."""
    import torch

    chosen = []

    def record(_: Any, scores: Any) -> Any:
        chosen.append(int(scores.argmax()))
        if forced:
            scores = torch.full_like(scores, -torch.inf)
            scores[0, forced[len(chosen) - 1]] = 0
        return scores

    model.generate(**feed, max_new_tokens=120, num_beams=1, logits_processor=[record])
    return chosen


def score(name: str, folder: Path) -> None:
    """All models write the float model's texts in turns, so that they do the same work.

    A greedy text is the float one exactly if every choice along the float text is.
    """
    feeds = inputs(name, folder)
    loaded = {tool: load(name, folder / tool) for tool in (FLOAT, PEER, OURS)}
    seconds = {tool: [] for tool in loaded}
    texts = {tool: [] for tool in loaded}
    for model in loaded.values():
        generate(model, feeds[0])
    for feed in feeds:
        for tool, model in loaded.items():
            start = time.perf_counter()
            texts[tool].append(generate(model, feed, () if tool == FLOAT else texts[FLOAT][-1]))
            seconds[tool].append(time.perf_counter() - start)
    tokens = sum(map(len, texts[FLOAT]))
    size = sum((folder / FLOAT / file).stat().st_size for file in FILES) / 1e6
    pace = 1e3 * sum(seconds[FLOAT]) / tokens
    print(f"{name}: {len(feeds)} texts, {tokens} tokens; float: {pace:.1f} ms each, {size:.0f} MB")
    for tool in PEER, OURS:
        same = list(map(np.equal, texts[tool], texts[FLOAT]))
        low, median, high = np.percentile(np.divide(seconds[FLOAT], seconds[tool]), [25, 50, 75])
        size = sum(path.stat().st_size for path in (folder / tool).iterdir()) / 1e6
        print(
            f"  {tool}: {np.concatenate(same).mean():.1%} of tokens, "
            f"{np.mean([each.all() for each in same]):.0%} of texts, "
            f"{median:.2f}× ({low:.2f} to {high:.2f}), {size:.0f} MB",
            flush=True,
        )


def main(names: Sequence[str], steps: Sequence[str]) -> None:
    for name in names:
        folder = export(name)
        if "search" in steps:
            search(name, folder)
        if "peers" in steps:
            build_peer(folder)
        if "accuracy" in steps or "speed" in steps:
            score(name, folder)
