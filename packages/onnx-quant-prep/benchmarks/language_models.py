"""Language models beside ONNX Runtime's quantizers, on lines that no tool saw.

tools/run bench onnx-quant-prep --env optimum distilgpt2 smollm2
"""

import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import models
import numpy as np

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
import onnxruntime

HUB_NAMES = {
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
PEERS = {"distilgpt2": "ONNX Runtime dynamic", "smollm2": "ONNX Runtime 4-bit"}
OURS = "onnx-quant-prep"
SCORED_LINES = 48
PEER_KL_LINES = 32


def export(name: str) -> Path:
    folder = models.CACHE / name
    if not (folder / "float" / "model.onnx").exists():
        from optimum.exporters.onnx import main_export

        main_export(HUB_NAMES[name], folder / "float", task="text-generation-with-past")
    return folder


def build_peer(name: str, folder: Path) -> None:
    from onnxruntime.quantization import quant_pre_process, quantize_dynamic
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.WARNING)
    source = folder / "float" / "model.onnx"
    output = folder / PEERS[name] / "model.onnx"
    output.parent.mkdir(exist_ok=True)
    if name == "distilgpt2":
        # Without its preprocessing, the tied head is expanded again for every token.
        quant_pre_process(source, output, skip_symbolic_shape=True)
        # Per-channel weights, in the 7 bits that are safe without VNNI.
        quantize_dynamic(output, output, per_channel=True, reduce_range=True)
    else:
        quantizer = MatMulNBitsQuantizer(str(source), block_size=32, accuracy_level=4)
        quantizer.process()
        quantizer.model.save_model_to_file(str(output))
        ((_, kl),), _ = compare(folder, [PEERS[name]], models.sentences("search")[:PEER_KL_LINES])
        (folder / "max-kl.txt").write_text(f"{kl / 2:.3f}")


def search(name: str, folder: Path) -> None:
    lines = models.sentences("search")
    options = ["--min-agreement", "0.9"]
    if name == "smollm2":
        lines = lines[:64]
        options = ["--max-kl", (folder / "max-kl.txt").read_text()]
        options += ["--format", "ort", "--optimize", "size", "--time-budget", "200"]
    (folder / "prompts.txt").write_text("\n".join(lines), "utf-8")
    command = [sys.executable, "-m", "onnx_quant_prep", "quantize", folder / "float"]
    command += ["--data", folder / "prompts.txt", "-o", folder / OURS, "--json", *options]
    command += ["--report", folder / "report.html"]
    start = time.perf_counter()
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    seconds = time.perf_counter() - start
    (folder / "result.json").write_text(json.dumps(result))
    print(
        f"{name}, {' '.join(options)}: {seconds:.0f} s for {len(lines)} lines; it reports "
        f"{result['agreement']['logits']:.1%} agreement at {result['speedup']:.2f}×",
        flush=True,
    )


class Decoder:
    """Shares no code with the package."""

    def __init__(self, folder: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        self.session = onnxruntime.InferenceSession(folder / "model.onnx", options)
        self.inputs = {each.name: each.shape for each in self.session.get_inputs()}
        self.cached = [each.name for each in self.session.get_outputs()][1:]

    def steps(self, ids: np.ndarray) -> Iterator[tuple[np.ndarray, float]]:
        """Logits and seconds: for the first half as the prompt, then for each further token."""
        cache = {
            name: np.zeros((1, shape[1], 0, shape[3]), np.float32)
            for name, shape in self.inputs.items()
            if name.startswith("past")
        }
        stops = range(len(ids) // 2, len(ids) + 1)
        for start, stop in zip([0, *stops], stops, strict=False):
            feed = cache | {
                "input_ids": ids[None, start:stop],
                "attention_mask": np.ones((1, stop), np.int64),
                "position_ids": np.arange(start, stop)[None],
            }
            began = time.perf_counter()
            logits, *present = self.session.run(None, {name: feed[name] for name in self.inputs})
            yield logits[0], time.perf_counter() - began
            names = (name.replace("present", "past_key_values") for name in self.cached)
            cache = dict(zip(names, present, strict=True))


def compare(folder: Path, labels: list[str], lines: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Each model's agreement and mean KL, and the seconds of all at each decode step, in turns."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "float" / "tokenizer.json"))
    decoders = [Decoder(folder / label) for label in ["float", *labels]]
    found = []
    times = []
    for line in lines:
        ids = np.array(tokenizer.encode(line).ids)
        for number, step in enumerate(zip(*(each.steps(ids) for each in decoders), strict=True)):
            logits = np.stack([each for each, _ in step])
            logits -= logits.max(axis=2, keepdims=True)
            logs = logits - np.log(np.exp(logits).sum(axis=2, keepdims=True))
            agrees = logs[1:].argmax(axis=2) == logs[0].argmax(axis=1)
            found.append([agrees, (np.exp(logs[0]) * (logs[0] - logs[1:])).sum(axis=2)])
            if number:
                times.append([seconds for _, seconds in step])
    return np.concatenate(found, axis=2).mean(axis=2).T, np.array(times).T


def score(name: str, folder: Path) -> None:
    labels = [PEERS[name], OURS]
    figures, (exact, *times) = compare(folder, labels, models.sentences("score")[:SCORED_LINES])
    print(f"{name}: float takes {np.median(exact) * 1e3:.1f} ms a token")
    for label, (agreement, kl), seconds in zip(labels, figures, times, strict=True):
        low, median, high = np.percentile(exact / seconds, [25, 50, 75])
        size = (folder / label / "model.onnx").stat().st_size / 1e6
        speed = f"{median:.2f}× ({low:.2f} to {high:.2f})"
        print(f"| {label} | {agreement:.1%} | {kl:.3f} | {speed} | {size:.0f} MB |")
    print(f"{OURS} has {np.median(times[0] / times[1]):.2f} of the peer's speed", flush=True)


def main(names: Sequence[str], steps: Sequence[str]) -> None:
    for name in names:
        folder = export(name)
        if "peers" in steps:
            build_peer(name, folder)
        if "search" in steps:
            search(name, folder)
        if "accuracy" in steps or "speed" in steps:
            score(name, folder)
