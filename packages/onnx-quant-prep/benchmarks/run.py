"""onnx-quant-prep beside its rivals: SQNR on samples that no tool saw, and speed-up over float.

    tools/run bench onnx-quant-prep [MODEL ...] [--steps search peers score tenfold]

Each step keeps its results in the cache folder, so steps can be run one at a time.
"""

import argparse
import json
import math
import os
import platform
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import models
import numpy as np

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
import onnxruntime

TARGETS = {"distilbert": [30], "minilm": [27, 23], "minilm-opset11": [27], "resnet50": [30]}
STEPS = ["search", "peers", "score", "tenfold"]
BATCH_SIZE = 8
FEWEST_ROUNDS = 18


def batches(path: Path) -> list[dict[str, np.ndarray]]:
    with np.load(path) as file:
        arrays = dict(file)
    rows, size = len(next(iter(arrays.values()))), BATCH_SIZE
    return [{key: a[i : i + size] for key, a in arrays.items()} for i in range(0, rows, size)]


def ours(folder: Path, target: int) -> Path:
    return folder / f"onnx-quant-prep, {target} dB.onnx"


def search(name: str, folder: Path, data: str, target: int, output: Path) -> None:
    """Run the command line in a process of its own, for its time and peak memory."""
    command = [sys.executable, "-m", "onnx_quant_prep", "quantize", folder / "model.onnx"]
    command += ["--data", folder / f"{data}.npz", "--min-sqnr", target, "-o", output]
    command += ["--batch-size", BATCH_SIZE, "--json", "--quiet"]
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
        result = json.loads(process.stdout.read())
        usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - start
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    if "error" in result:
        sys.exit(result["error"])
    tried = sum(node["sqnr"] is not None for node in result["nodes"])
    print(
        f"{name}, {data} samples, {target} dB: {seconds:.0f} s, peak {peak:.0f} MB "
        f"(limit {5 * result['original_bytes'] / 1e6 + 300:.0f}), "
        f"{len(result['quantized_nodes'])} of {tried} nodes, "
        f"it reports {min(result['sqnr'].values()):.1f} dB at {result['speedup']:.2f}×",
        *result["notes"],
        sep="\n  ",
        flush=True,
    )


def rivals(name: str) -> dict:
    import peers

    return peers.VISION if name == "resnet50" else peers.TEXT


def session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def score(name: str, folder: Path) -> None:
    """Every model runs each batch in turn, so that all see the same machine."""
    paths = [folder / f"{label}.onnx" for label in rivals(name)]
    paths += [ours(folder, target) for target in TARGETS[name]]
    paths = [folder / "model.onnx", *filter(Path.exists, paths)]
    sessions, feeds = [session(path) for path in paths], batches(folder / "score.npz")
    times, outputs = [[] for _ in paths], [[] for _ in paths]
    for feed in [feeds[0], *feeds * math.ceil(FEWEST_ROUNDS / len(feeds))]:
        for each, seconds, results in zip(sessions, times, outputs, strict=True):
            start = time.perf_counter()
            results.append(each.run(None, feed)[0].astype(np.float64))
            seconds.append(time.perf_counter() - start)
    times, outputs = np.array(times)[:, 1:], np.array(outputs)[:, 1:]
    print(f"\n{models.HUB_NAMES[name]}: float takes {np.median(times[0]) * 1e3:.0f} ms a batch\n")
    print("| recipe | SQNR | speed-up (quartiles) | size |\n|---|---|---|---|")
    for path, seconds, results in zip(paths[1:], times[1:], outputs[1:], strict=True):
        sqnr = 10 * np.log10(np.square(outputs[0]).sum() / np.square(outputs[0] - results).sum())
        low, median, high = np.percentile(times[0] / seconds, [25, 50, 75])
        speed, size = f"{median:.2f}× ({low:.2f}–{high:.2f})", path.stat().st_size / 1e6
        print(f"| {path.stem} | {sqnr:.1f} dB | {speed} | {size:.0f} MB |", flush=True)


def describe_machine() -> str:
    cpu, vnni = platform.processor() or platform.machine(), ""
    if (info := Path("/proc/cpuinfo")).exists():
        lines = info.read_text().splitlines()
        cpu = next((line.split(":")[1].strip() for line in lines if "model name" in line), cpu)
        vnni = " with VNNI" if any("vnni" in line for line in lines) else " without VNNI"
    versions = ", ".join(f"{p} {version(p)}" for p in ("onnxruntime", "onnx", "torch", "nncf"))
    return f"{cpu}{vnni}, {os.cpu_count()} cores; {versions}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(TARGETS)} (default: all)")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS[:3])
    options = parser.parse_args()
    print(describe_machine())
    names = options.models or list(TARGETS)
    # A child's peak memory starts from its parent's, so this process stays small for the searches.
    subprocess.run([sys.executable, models.__file__, *names], check=True, stdout=subprocess.DEVNULL)
    for name in names:
        folder = models.CACHE / name
        if "search" in options.steps:
            for target in TARGETS[name]:
                search(name, folder, "search", target, ours(folder, target))
        if "tenfold" in options.steps:
            search(name, folder, "tenfold", TARGETS[name][0], folder / "tenfold.onnx")
    for name in names:
        folder = models.CACHE / name
        if "peers" in options.steps:
            for label, build in rivals(name).items():
                build(
                    folder / "model.onnx", batches(folder / "search.npz"), folder / f"{label}.onnx"
                )
        if "score" in options.steps:
            score(name, folder)


if __name__ == "__main__":
    main()
