"""ONNX files go through NVIDIA's parser, and are compared with ONNX Runtime."""

import json

import numpy as np
import pytest
import torch

import fx_trt_converters as fx_trt
from fx_trt_converters.cli import main

onnx = pytest.importorskip("onnx", reason="needs the extra [onnx]")
pytest.importorskip("onnxruntime", reason="needs the extra [onnx]")
RANGES = {"batch": (1, 8), "length": (1, 40)}


def write(path, text, external=False, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19, "mine": 1]> g {text}')
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    onnx.save(model, path, save_as_external_data=external, size_threshold=0)
    return str(path)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype("float32")


@pytest.fixture
def encoder(tmp_path):
    text = """(int64[batch, length] ids) => (float[batch, length, 16] hidden) {
        x = Gather(table, ids)
        k = Transpose<perm = [0, 2, 1]>(x)
        scores = MatMul(x, k)
        [attend] weights = Softmax(scores)
        hidden = MatMul(weights, x)
    }"""
    return write(tmp_path / "encoder.onnx", text, external=True, table=normal(50, 16) / 3)


def test_check_across_the_sizes(encoder):
    report = fx_trt.check(encoder, dynamic_shapes=RANGES)
    assert report.ok, report
    tried = [trial.sizes for trial in report.sizes if trial.outcome == "matches"]
    assert {"batch": 8, "length": 40} in tried
    assert {"batch": 1, "length": 1} in tried
    assert 0 < report.max_abs_error < 1e-5
    assert [place.node for place in report.unfused_attention] == ["attend"]
    assert "against ONNX Runtime" in str(report)


def test_convert_evaluates_and_refuses_a_bad_index(encoder):
    network = fx_trt.convert(encoder, (np.array([[1, 2, 3]]),), RANGES)
    x = torch.from_numpy(normal(50, 16) / 3)[[4, 49]][None]
    actual = network.evaluate(ids=torch.tensor([[4, 49]]))["hidden"]
    torch.testing.assert_close(actual, (x @ x.mT).softmax(-1) @ x)
    assert network.describe()["profiles"][0]["ids"]["opt"] == [1, 3]
    with pytest.raises(fx_trt.InputError, match="index 50, which is out of range"):
        network.evaluate(torch.tensor([[50]]))


def test_the_command_with_axes_and_data(encoder, tmp_path, capsys):
    np.savez(tmp_path / "data.npz", ids=np.arange(35, dtype="int32").reshape(5, 7))
    axes = ["--axis", "rows=ids:0", "--axis", "rows=1:2:4", "--axis", "length=1:9"]
    assert main(["check", encoder, *axes, "--data", str(tmp_path / "data.npz"), "--json"]) == 0
    first, last = json.loads(capsys.readouterr().out)["sizes"][:2]
    assert (first["sizes"], last["sizes"]) == ({"rows": 2, "length": 7}, {"rows": 1, "length": 7})
    assert main(["build", encoder, "--profile", "batch=1:4,length=8"]) == 0
    described = json.loads((tmp_path / "encoder.engine.json").read_text())
    assert described["outputs"][0]["shape"] == ["batch", "length", 16]
    assert (described["profiles"][0]["ids"]["max"], len(described["self_tests"])) == ([4, 8], 1)
    assert main(["build", encoder]) == 2
    assert "--axis batch=1:16" in capsys.readouterr().err


def test_the_memory_limit(encoder):
    shapes = {"batch": 1, "length": (1, 8, 100_000)}
    report = fx_trt.check(encoder, dynamic_shapes=shapes, memory_limit=2**20)
    assert 200 < max(trial.sizes["length"] for trial in report.sizes) < 400
    assert "were not tried" in report.notes[0]


def test_a_node_that_the_parser_gets_wrong_is_named(tmp_path, monkeypatch):
    # Without our repair, the parser takes a missing `upper` for 0, where ONNX says 1.
    monkeypatch.setattr("fx_trt_converters.onnx_files.parsing.repaired", lambda model: model)
    text = "(float[4, 4] x) => (float[4, 4] y) { a = Tanh(x) [upper] b = Trilu(a) y = Neg(b) }"
    path = write(tmp_path / "m.onnx", text)
    report = fx_trt.check(path)
    assert (report.matches, report.first_divergence.node) == (False, "upper")
    with pytest.raises(fx_trt.MismatchError, match="differs from ONNX Runtime"):
        fx_trt.convert(path)
    assert main(["build", path]) == 1
    assert not (tmp_path / "m.engine").exists()
    assert main(["build", path, "--no-verify"]) == 0


def test_all_that_the_parser_refuses_is_listed(tmp_path):
    text = """(float[3, 3] x, int64[3] n) => (float y, float[3, 3] z, float[3] w, int64[3] s) {
        [det] y = Det(x)
        a = Relu(x)
        [custom] z = mine.Special(a)
        [wide] b = Cast<to = 11>(n)
        w = Cast<to = 1>(b)
        [bits] s = BitwiseNot(n)
    }"""
    path = write(tmp_path / "m.onnx", text)
    report = fx_trt.check(path)
    assert [item.node for item in report.unsupported] == ["det", "custom", "wide", "bits"]
    assert not report.ok
    with pytest.raises(fx_trt.UnsupportedError, match="4 operations"):
        fx_trt.convert(path)


def test_quantize_and_dequantize_nodes(tmp_path):
    text = """(float[batch, 32] x) => (float[batch, 32] y) {
        q = QuantizeLinear(x, step, zero)
        a = DequantizeLinear(q, step, zero)
        w = DequantizeLinear(levels, step, zero)
        y = MatMul(a, w)
    }"""
    levels = (normal(32, 32) * 30).astype("int8")
    path = write(tmp_path / "q.onnx", text, step=np.float32(0.03), zero=np.int8(0), levels=levels)
    report = fx_trt.check(path, dynamic_shapes={"batch": (1, 4)}, data=[normal(3, 32)])
    assert report.ok, report


def test_a_label_map_with_tied_scores(tmp_path):
    text = """(float[1, 21, 33, 33] x) => (int64[1, 1, 500, 700] y) {
        scores = Resize<mode = "linear">(x, , , sizes)
        y = ArgMax<axis = 1>(scores)
    }"""
    path = write(tmp_path / "m.onnx", text, sizes=np.array([1, 21, 500, 700]))
    assert fx_trt.check(path, tf32=False).matches


def test_bad_files_and_options(encoder, tmp_path):
    (tmp_path / "text.onnx").write_text("hello")
    (tmp_path / "empty.onnx").touch()
    for name, message in [("text", "no ONNX file"), ("empty", "empty"), ("none", "no file")]:
        with pytest.raises(fx_trt.FormatError, match=message):
            fx_trt.check(tmp_path / f"{name}.onnx")
    for options, message in [
        ({"precision": "fp16"}, "the types that it has"),
        ({"dynamic_shapes": {"size": 1}}, r"It has \['batch', 'length'\]"),
        ({"dynamic_shapes": RANGES, "data": [np.ones((9, 2), "int64")]}, "Item 0 of `data`"),
    ]:
        with pytest.raises(fx_trt.InputError, match=message):
            fx_trt.check(encoder, **options)
    for file in tmp_path.iterdir():
        if file.suffix != ".onnx":
            file.unlink()
    with pytest.raises(fx_trt.FormatError, match="keeps its weights in"):
        fx_trt.check(encoder, dynamic_shapes=RANGES)


def test_float64_in_a_branch_is_refused(tmp_path):
    text = """(float[2] x, bool c) => (float[2] y) {
        [choice] y = If(c) <
            then_branch = first () => (float[2] a) { w = Cast<to = 11>(x) a = Cast<to = 1>(w) },
            else_branch = second () => (float[2] b) { b = Neg(x) }
        >
    }"""
    report = fx_trt.check(write(tmp_path / "m.onnx", text))
    assert [item.node for item in report.unsupported] == ["choice"]
