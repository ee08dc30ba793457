"""onnx-quant-prep beside its peers: SQNR on samples that no tool saw, and speed-up over float.

    tools/run bench onnx-quant-prep [MODEL ...] [--steps search peers accuracy speed profile]

Each step keeps its results in the cache folder, so steps can be run one at a time.
"""

import argparse
import json
import os
import platform
import random
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from itertools import cycle, islice
from pathlib import Path

import models
import numpy as np

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
import onnxruntime
import operators

# ResNet-50's logits share a large offset, which the package leaves out of the signal. Its 12 dB
# are about 30 dB with the offset, for an error that does not move the offset itself.
TARGETS = {
    "distilbert": 30,
    "minilm": 30,
    "resnet50": 12,
    "dinov2": 20,
    "mobilenet": 30,
    "whisper": 25,
}
LANGUAGE_MODELS = ["distilgpt2", "smollm2"]
ENCODER_DECODERS = ["t5-small", "whisper-tiny"]
STEPS = ["search", "peers", "accuracy", "speed", "profile"]
ROUNDS = range(9, 34)
TIMING_SECONDS = 20
REWRITTEN = "float after the rewrites.onnx"

Feed = dict[str, np.ndarray]


def batch_size(name: str) -> int:
    return 1 if name in ("whisper", "dinov2") else 8


def batches(name: str, split: str, draw: int, *, by_length: bool = False) -> list[Feed]:
    if name in models.TEXT:
        return models.text_batches(name, split, draw, by_length=by_length)
    with np.load(models.CACHE / name / f"{split}.npz") as file:
        arrays = dict(file)
    rows = len(next(iter(arrays.values())))
    size = batch_size(name)
    return [{key: a[i : i + size] for key, a in arrays.items()} for i in range(0, rows, size)]


def ours(name: str, draw: int) -> Path:
    return models.CACHE / name / f"onnx-quant-prep, draw {draw}.onnx"


def search(name: str, draw: int) -> None:
    """Run the command line in a process of its own, for its time and peak memory."""
    folder = models.CACHE / name
    samples = folder / "search.npz"
    if name in models.TEXT:
        samples = folder / "search.txt"
        samples.write_text("\n".join(models.sentences("search", draw)), "utf-8")
    command = [sys.executable, "-m", "onnx_quant_prep", "quantize", folder / "model.onnx"]
    command += ["--data", samples, "--min-sqnr", TARGETS[name]]
    command += ["-o", ours(name, draw), "--batch-size", batch_size(name), "--json"]
    command += ["--save-recipe", ours(name, draw).with_suffix(".json")]
    start = time.perf_counter()
    with subprocess.Popen([*map(str, command), "--quiet"], stdout=subprocess.PIPE) as process:
        result = json.loads(process.stdout.read())
        usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - start
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    if "error" in result:
        sys.exit(result["error"])
    print(
        f"{name}, draw {draw}: {seconds:.0f} s, and {usage.ru_utime + usage.ru_stime:.0f} s of CPU "
        f"time; peak {peak:.0f} MB; {len(result['quantized_nodes'])} nodes; "
        f"it reports {min(result['sqnr'].values()):.1f} dB at {result['speedup']:.2f}×",
        *result["notes"],
        sep="\n  ",
        flush=True,
    )


def save_rewritten(name: str, draw: int) -> None:
    """The float model after the rewrites alone, which shows their share of the speed-up."""
    from onnx_quant_prep.model.loading import load
    from onnx_quant_prep.model.preparing import lift_weights
    from onnx_quant_prep.recipe import read_recipe
    from onnx_quant_prep.rewrite.norms import split_norms
    from onnx_quant_prep.simplify.stored import reapply

    folder = models.CACHE / name
    recipe = read_recipe(ours(name, draw).with_suffix(".json"))
    (folder / REWRITTEN).unlink(missing_ok=True)
    if recipe.rewrites or recipe.output_format.split_norms:
        model = reapply(lift_weights(load(folder / "model.onnx").model), recipe.rewrites).model
        if recipe.output_format.split_norms:
            split_norms(model)
        (folder / REWRITTEN).write_bytes(model.to_proto().SerializeToString())


def rivals(name: str, count: int | None = None) -> dict:
    import peers

    every = peers.VISION if name in models.VISION else peers.TRANSFORMERS
    return dict(islice(every.items(), count))


def runner(path: Path) -> Callable[[Feed], np.ndarray]:
    """Gives the model's first output, on one thread of the runtime that it was made for."""
    if path.suffix == ".xml":
        import peers

        settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
        settings |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
        compiled = peers.openvino().Core().compile_model(path, "CPU", settings)
        return lambda feed: compiled(feed)[0]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)[0]


def compared(name: str, draw: int, peers: int | None) -> list[Path]:
    """The float model, the peers and ours, as far as they have been made."""
    paths = [models.CACHE / name / each for each in ("model.onnx", *rivals(name, peers), REWRITTEN)]
    return list(filter(Path.exists, [*paths, ours(name, draw)]))


def accuracy(name: str, draw: int, peers: int | None) -> None:
    paths = compared(name, draw, peers)
    feeds = batches(name, "score", draw)
    outputs = [np.concatenate(list(map(runner(path), feeds))).astype(np.float64) for path in paths]

    def sqnr(expected: np.ndarray, actual: np.ndarray) -> float:
        noise = max(np.square(expected - actual).sum(), 1e-300)
        return 10 * np.log10(np.square(expected).sum() / noise)

    for path, output in zip(paths[1:], outputs[1:], strict=True):
        line = f"{name}, {path.stem}: {sqnr(outputs[0], output):.1f} dB"
        if name == "resnet50":
            centred = (each - each.mean(axis=1, keepdims=True) for each in (outputs[0], output))
            line += f", {sqnr(*centred):.1f} dB without the offset"
        weights = path.with_suffix(".bin") if path.suffix == ".xml" else path
        print(f"{line}, {weights.stat().st_size / 1e6:.1f} MB", flush=True)


def speed(name: str, draw: int, peers: int | None, *, by_length: bool) -> None:
    """Every model runs each batch in turn, so that all see the same machine."""
    paths = compared(name, draw, peers)
    runners = list(map(runner, paths))
    feeds = batches(name, "score", draw, by_length=by_length)
    random.Random(0).shuffle(feeds)
    rounds = []
    end = time.perf_counter() + TIMING_SECONDS
    for feed in islice(cycle(feeds), ROUNDS.stop):
        rounds.append([])
        for run in runners:
            if name in models.TEXT:  # OpenVINO compiles kernels for each new shape.
                run(feed)
            start = time.perf_counter()
            run(feed)
            rounds[-1].append(time.perf_counter() - start)
        if len(rounds) > ROUNDS.start and time.perf_counter() > end:
            break
    times = np.array(rounds[1:]).T

    def ratio(slower: np.ndarray, faster: np.ndarray) -> str:
        low, median, high = np.percentile(slower / faster, [25, 50, 75])
        return f"{median:.2f} ({low:.2f}–{high:.2f})"

    title = f"{name}: float takes {np.median(times[0]) * 1e3:.0f} ms, in {len(times[0])} batches"
    if name in models.TEXT:
        masks = np.concatenate([feed["attention_mask"].ravel() for feed in feeds[: len(rounds)]])
        order = "sorted by length" if by_length else "as they come"
        title += f" {order}, with {1 - masks.mean():.0%} padding"
    print(title)
    for path, seconds in zip(paths[1:], times[1:], strict=True):
        print(f"  {path.stem}: {ratio(times[0], seconds)} × float")
        for other, its_seconds in zip(paths, times, strict=True):
            if path == ours(name, draw) and other.name in rivals(name, peers):
                print(f"    {ratio(its_seconds, seconds)} × {other.stem}", flush=True)


def profile(name: str, draw: int, peers: int | None) -> None:
    """Of the quantized models that ONNX Runtime runs, on batches that have little padding."""
    feeds = batches(name, "score", draw, by_length=True)[2::8]
    print(f"{name}: the time by operator")
    for path in compared(name, draw, peers)[1:]:
        if path.suffix == ".onnx" and path.name != REWRITTEN:
            operators.print_profile(path, feeds)


def describe_machine() -> str:
    cpu = platform.processor() or platform.machine()
    vnni = ""
    if (info := Path("/proc/cpuinfo")).exists():
        lines = info.read_text().splitlines()
        cpu = next((line.split(":")[1].strip() for line in lines if "model name" in line), cpu)
        vnni = " with VNNI" if any("vnni" in line for line in lines) else " without VNNI"
    versions = ", ".join(f"{p} {version(p)}" for p in ("onnxruntime", "onnx"))
    return f"{cpu}{vnni}, {os.cpu_count()} cores; {versions}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    every = ", ".join([*TARGETS, *LANGUAGE_MODELS, *ENCODER_DECODERS, "large"])
    parser.add_argument("models", nargs="*", help=f"any of {every} (default: the first six)")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--draw", type=int, default=0, help="deals the sentences anew")
    parser.add_argument("--peers", type=int, help="compare with only this many peers")
    options = parser.parse_args()
    print(describe_machine())
    if "large" in options.models:
        import large_model

        large_model.main()
    if language := [name for name in options.models if name in LANGUAGE_MODELS]:
        import language_models

        language_models.main(language, options.steps)
    if pairs := [name for name in options.models if name in ENCODER_DECODERS]:
        import encoder_decoder

        encoder_decoder.main(pairs, options.steps)
    done = [*language, *pairs, "large"]
    names = [name for name in options.models or TARGETS if name not in done]
    # A child's peak memory starts from its parent's, so this process stays small for the searches.
    for name in names:
        subprocess.run(
            [sys.executable, models.__file__, name], check=True, stdout=subprocess.DEVNULL
        )
        if "search" in options.steps:
            search(name, options.draw)
    for name in names:
        folder = models.CACHE / name
        if "search" in options.steps:
            save_rewritten(name, options.draw)
        for file, build in rivals(name, options.peers).items() if "peers" in options.steps else ():
            build(folder / "model.onnx", batches(name, "search", options.draw), folder / file)
        if "accuracy" in options.steps:
            accuracy(name, options.draw, options.peers)
        if "speed" in options.steps:
            speed(name, options.draw, options.peers, by_length=False)
            if name in models.TEXT:
                speed(name, options.draw, options.peers, by_length=True)
        if "profile" in options.steps:
            profile(name, options.draw, options.peers)


if __name__ == "__main__":
    main()
