"""Nodes that the parser misreads are right or refused, on inputs that no comparison has seen."""

import numpy as np
import pytest
import torch

import fx_trt_converters as fx_trt

onnx = pytest.importorskip("onnx", reason="needs the extra [onnx]")
onnxruntime = pytest.importorskip("onnxruntime", reason="needs the extra [onnx]")
pytestmark = pytest.mark.quick


def write(folder, text, opset):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g {text}')
    onnx.save(model, folder / "m.onnx")
    return str(folder / "m.onnx")


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def assert_as_onnx_runtime(path, x, ranges=None):
    network = fx_trt.convert(path, dynamic_shapes=ranges, verify=False)
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close(network.evaluate(x)["y"], torch.from_numpy(expected))


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = LogSoftmax(x)", 11),
        ("y = LogSoftmax<axis = 1>(x)", 13),
        ("y = LogSoftmax(x)", 19),
        ("y = Softplus(x)", 19),
        ("y = Trilu(x)", 19),
        ("y = GlobalLpPool<p = 3>(x)", 19),
        ('p = Constant<value_ints = [0, 0, 0, -1, 0, 0, 0, 2]>() y = Pad<mode = "wrap">(x, p)', 19),
        (
            """total = ReduceSum<keepdims = 0>(x)
            is_any = Cast<to = 9>(total)
            y = If(is_any) <then_branch = a () => (float[2, 3, 4, 4] p) { p = LogSoftmax(x) },
                else_branch = b () => (float[2, 3, 4, 4] q) { q = Softplus(x) }>""",
            19,
        ),
    ],
)
def test_large_and_negative_values(tmp_path, body, opset):
    path = write(tmp_path, f"(float[2, 3, 4, 4] x) => (float[a, b, c, d] y) {{ {body} }}", opset)
    assert_as_onnx_runtime(path, 300 * normal(2, 3, 4, 4))


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize("window", ["[2, 2], pads = [1, 0, 1, 1]", "[1, 3]"])
def test_a_last_window_that_starts_in_the_padding(tmp_path, pool, window):
    node = f"{pool}<ceil_mode = 1, strides = [2, 2], kernel_shape = {window}>(x)"
    path = write(tmp_path, f"(float[1, 2, n, n] x) => (float[1, 2, a, b] y) {{ y = {node} }}", 22)
    for size in (8, 9):
        assert_as_onnx_runtime(path, normal(1, 2, size, size), {"n": (4, 16)})


@pytest.mark.parametrize("mask_type", ["bool", "float"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_query_that_may_attend_to_nothing(tmp_path, mask_type, is_packed):
    shape = "float[b, n, 16]" if is_packed else "float[b, 2, n, 8]"
    heads = "<q_num_heads = 2, kv_num_heads = 2>" if is_packed else ""
    ports = f"({shape} q, {shape} k, {shape} v, {mask_type}[b, 2, n, n] mask) => ({shape} y)"
    path = write(tmp_path, f"{ports} {{ y = Attention{heads}(q, k, v, mask) }}", 23)
    network = fx_trt.convert(path, dynamic_shapes={"b": (1, 4), "n": (1, 8)}, verify=False)
    operands = normal(3, 3, 2, 5, 8).unbind()
    mask = normal(3, 2, 5, 5) > 0.7
    assert not mask.any(-1).all()
    if mask_type == "float":
        mask = torch.where(mask, 0, -np.inf)
    expected = torch.nn.functional.scaled_dot_product_attention(*operands, mask)
    if is_packed:
        *operands, expected = (x.transpose(1, 2).flatten(2) for x in (*operands, expected))
    torch.testing.assert_close(network.evaluate(*operands, mask)["y"], expected)
    assert network.build()


@pytest.mark.parametrize(
    "body", ["y = Attention(x, x, x)", "k = Identity(x) y = Attention(x, k, x)"]
)
def test_queries_that_are_the_keys_build(tmp_path, body):
    path = write(tmp_path, f"(float[1, 2, 4, 8] x) => (float[1, 2, 4, 8] y) {{ {body} }}", 23)
    network, x = fx_trt.convert(path, verify=False), normal(1, 2, 4, 8)
    assert network.build()
    expected = torch.nn.functional.scaled_dot_product_attention(x, x, x)
    torch.testing.assert_close(network.evaluate(x)["y"], expected)


def test_saturate_means_nothing_without_float8(tmp_path):
    body = """scale = Constant<value = float {0.1}>() zero = Constant<value = int8 {0}>()
        a = QuantizeLinear<saturate = 0>(x, scale, zero) y = DequantizeLinear(a, scale, zero)"""
    path = write(tmp_path, f"(float[2, 8] x) => (float[2, 8] y) {{ {body} }}", 19)
    assert_as_onnx_runtime(path, 30 * normal(2, 8))


@pytest.mark.parametrize(
    ("body", "lost"),
    [
        ("y = Attention<left_window_size = 20>(x, x, x)", "left_window_size"),
        ("y = Attention(x, x, x, , , , lengths)", "nonpad_kv_seqlen"),
        ("a = Cast<to = 17, saturate = 0>(x) y = Cast<to = 1>(a)", "saturate"),
        ('y = SpaceToDepth<blocksize = 2, mode = "CRD">(x)', "mode"),
        ("y = MeanVarianceNormalization<epsilon = 0.1>(x)", "epsilon"),
    ],
)
def test_what_the_parser_would_ignore(tmp_path, body, lost):
    ports = "(float[1, 2, 4, 8] x, int64[1] lengths) => (float[a, b, c, d] y)"
    with pytest.raises(fx_trt.UnsupportedError, match=f"would ignore its `{lost}`"):
        fx_trt.convert(write(tmp_path, f"{ports} {{ {body} }}", 23))
