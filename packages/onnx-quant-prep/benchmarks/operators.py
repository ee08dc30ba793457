"""Where a model's time goes, by operator, from ONNX Runtime's profiler."""

import json
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnxruntime

REPEATS = 3
SHOWN = 14
INTEGER_PRODUCTS = {"DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QGemm", "QLinearConv"}


def microseconds(path: Path, feeds: list[dict[str, np.ndarray]]) -> Counter[str]:
    """For a mean batch, on one thread. Each node counts with its fastest run of each batch."""
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        options.enable_profiling = True
        options.profile_file_prefix = f"{folder}/profile"
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        for feed in feeds:
            for _ in range(REPEATS):
                session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    runs = defaultdict(list)
    for event in events:
        if event["cat"] == "Node":
            runs[event["name"], event["args"]["op_name"]].append(event["dur"])
    found = Counter()
    for (_, operator), durations in runs.items():
        if operator != "If":  # The nodes of its branches are listed too.
            found[operator] += np.reshape(durations, (-1, REPEATS)).min(axis=1).sum() / len(feeds)
    return found


def print_profile(path: Path, feeds: list[dict[str, np.ndarray]]) -> None:
    found = microseconds(path, feeds)
    total = found.total()
    products = sum(found.pop(operator, 0) for operator in INTEGER_PRODUCTS)
    shares = ", ".join(f"{name} {time / total:.1%}" for name, time in found.most_common(SHOWN))
    print(
        f"  {path.stem}: {total / 1e3:.1f} ms, of which integer products take "
        f"{products / 1e3:.1f} ms ({products / total:.1%}); {shares}",
        flush=True,
    )
