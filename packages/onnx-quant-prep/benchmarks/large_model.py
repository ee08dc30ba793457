"""The peak memory of a search on a synthetic model whose weights are in a data file of 2.2 GB.

tools/run bench onnx-quant-prep large
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

LAYERS = 66
WIDTH = 2900
SAMPLES = 128


def save_model(folder: Path, rng: np.random.Generator) -> None:
    """One weight at a time, because a child's peak memory starts from its parent's."""
    products = " ".join(f"h{n + 1} = MatMul(h{n}, w{n})" for n in range(LAYERS))
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        chain (float[n, {WIDTH}] h0) => (float[n, {WIDTH}] h{LAYERS}) {{ {products} }}""")
    with (folder / "model.data").open("wb") as file:
        for n in range(LAYERS):
            weight = rng.standard_normal((WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)
            tensor = model.graph.initializer.add(name=f"w{n}", dims=weight.shape)
            tensor.data_type = tensor.FLOAT
            tensor.data_location = tensor.EXTERNAL
            place = {"location": "model.data", "offset": file.tell(), "length": weight.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(weight.data)
    onnx.save(model, folder / "model.onnx")


def main() -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_model(folder, rng)
        np.save(folder / "samples.npy", rng.standard_normal((SAMPLES, WIDTH), np.float32))
        command = [sys.executable, "-m", "onnx_quant_prep", "quantize", "model.onnx", "--quiet"]
        command += ["--data", "samples.npy", "--min-sqnr", "12", "-o", "int8.onnx", "--json"]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as process:
            result = json.loads(process.stdout.read())
            usage = os.wait4(process.pid, 0)[2]
        size = (folder / "model.data").stat().st_size
    if "error" in result:
        sys.exit(result["error"])
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"large: {len(result['quantized_nodes'])} nodes; peak {peak / 1e9:.2f} GB, which is "
        f"{peak / size:.2f} times the model's {size / 1e9:.2f} GB"
    )
