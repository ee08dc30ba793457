"""Results are right on x86 without VNNI, wherever they were made."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from builders import decibels, forced, normal, parse, run
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper

pytestmark = pytest.mark.quick


def ones(kind):
    if kind == "MatMul":
        text, shape = "(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", (64,)
        return parse(text, w=np.ones((64, 64), np.float32)), np.ones((4, *shape), np.float32)
    if kind in ("Chain", "Rectified"):
        between = "Relu" if kind == "Rectified" else "Identity"
        body = f"a = Conv(x, w) b = {between}(a) y = Conv(b, v)"
        w, v = np.ones((16, 16, 3, 3), np.float32), np.ones((24, 16, 3, 3), np.float32)
        text = f"(float[n, 16, 5, 5] x) => (float[n, 24, 1, 1] y) {{ {body} }}"
        return parse(text, w=w, v=v), np.ones((4, 16, 5, 5), np.float32)
    if kind.startswith("Depthwise"):
        side = int(kind[-1])
        text = "(float[n, 99, 7, 7] x) => (float[n, 99, ?, ?] y) { y = Conv<group = 99>(x, w) }"
        w = np.ones((99, 1, side, side), np.float32)
        return parse(text, w=w), np.ones((4, 99, 7, 7), np.float32)
    channels, side = {"Conv": (16, 3), "OddConv": (15, 3), "Pointwise": (64, 1)}[kind]
    text = f"(float[n, {channels}, 5, 5] x) => (float[n, 32, ?, ?] y) {{ y = Conv(x, w) }}"
    w = np.ones((32, channels, side, side), np.float32)
    return parse(text, w=w), np.ones((4, channels, 5, 5), np.float32)


def int8_weight(model):
    arrays = [numpy_helper.to_array(tensor) for tensor in model.graph.initializer]
    return max((array for array in arrays if array.dtype == np.int8), key=np.size).astype(int)


@given(inputs=st.integers(40, 49), offset=st.floats(-3, 3), seed=st.integers(0, 99))
def test_no_pair_of_weights_can_overflow_16_bits(inputs, offset, seed):
    text = f"(float[n, {inputs}] x) => (float[n, 32] y) {{ y = MatMul(x, w) }}"
    model = parse(text, w=normal(inputs, 32, seed=seed) + np.float32(offset))
    w = int8_weight(forced(model, [{"x": normal(4, inputs)}], "dynamic", 0.5))
    assert np.abs(w[0:-1:2] + w[1::2]).max() * 255 < 2**15


def test_weights_keep_more_than_seven_bits():
    model = parse("(float[n, 256] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=normal(256, 8))
    w = int8_weight(forced(model, [{"x": normal(4, 256)}], "dynamic"))
    assert np.abs(w).max(axis=0).mean() > 85


@pytest.mark.parametrize(("kind", "format"), [("Depthwise3", "integer"), ("Rectified", "qdq")])
def test_a_conv_that_cannot_saturate_uses_all_eight_bits(kind, format):
    model, x = ones(kind)
    stored = forced(model, [{"x": x}], "static", format=format).graph.initializer
    kernel = next(t for t in stored if len(t.dims) == 4 and t.data_type == t.INT8)
    assert numpy_helper.to_array(kernel).max() == 127


def without_vnni():
    """A prefix under which Python sees an x86 CPU with AVX2 and no VNNI."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        pytest.skip("saturation is particular to x86, and is emulated on Linux")
    with open("/proc/cpuinfo") as file:  # noqa: PTH123
        flags = file.read()
    if "avx2" in flags and "vnni" not in flags:
        return []
    for prefix in ["qemu-x86_64", "-cpu", "Haswell"], ["valgrind", "--tool=none"]:
        if shutil.which(prefix[0]):
            return prefix
    pytest.skip("needs an AVX2 CPU without VNNI, or qemu-user or valgrind to present one")


RUN_ALL = """
import pathlib, numpy, onnxruntime
for path in pathlib.Path().glob("*.onnx"):
    y = onnxruntime.InferenceSession(path).run(None, {"x": numpy.load(path.stem + ".npy")})
    numpy.save(path.stem + ".npy", y[0])
"""


def test_on_a_cpu_that_saturates(tmp_path):
    prefix, expected = without_vnni(), {}
    cases = [("MatMul", mode, "integer", False) for mode in ("dynamic", "per-row", "static")]
    for kind in "Conv", "OddConv", "Pointwise":
        cases += [(kind, "dynamic", "integer", False), (kind, "static", "integer", False)]
        cases += [(kind, "static", "qdq", False)]
    cases += [("MatMul", "static", "qdq", False), ("MatMul", "dynamic", "integer", True)]
    cases += [(kind, "static", "qdq", False) for kind in ("Chain", "Rectified", "Depthwise3")]
    cases += [(f"Depthwise{side}", "static", "integer", False) for side in (3, 5, 7)]
    cases += [("MatMul", "8-bit", "ort", False)]
    for kind, mode, format, assume_vnni in cases:
        (model, x), name = ones(kind), f"{kind}-{mode}-{format}-{assume_vnni}"
        quantized = forced(model, [{"x": x}], mode, None, format, assume_vnni)
        onnx.save(quantized, tmp_path / f"{name}.onnx")
        np.save(tmp_path / f"{name}.npy", x)
        expected[name] = run(model, x=x)[0]
    command = [*prefix, sys.executable, "-c", RUN_ALL]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    wrong = [n for n, y in expected.items() if decibels(y, np.load(tmp_path / f"{n}.npy")) < 35]
    # The one that was made for VNNI shows that this CPU does saturate.
    assert wrong == ["MatMul-dynamic-integer-True"]
