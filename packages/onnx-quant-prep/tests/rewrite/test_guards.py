"""Rows that are NaN, or far larger or smaller than the samples, get the float model's answer."""

import numpy as np
import pytest
from builders import (
    assert_standard,
    control_flow,
    conv_net,
    decibels,
    forced,
    mlp,
    normal,
    parse,
    resnet,
    run,
    sqnr,
    weight,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_quant_prep import quantize
from onnx_quant_prep.rewrite.fallback import misfit_probe

pytestmark = pytest.mark.quick


def attention():
    return parse(
        """(float[n, 5, 64] x) => (float[n, 5, 64] y) {
            y = com.microsoft.Attention<num_heads = 4>(x, w, b)
        }""",
        w=weight(64, 192) * np.repeat(np.float32([0.1, 0.1, 1]), 64),
        b=normal(192) / 10,
    )


def pyramid():
    """A value between two Convs is an output too, and a shape of it is read."""
    return parse(
        """(float[n, 16, 6, 6] x) => (float[n, 32, 3, 3] y, float[n, 32, 6, 6] early) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w)
            early = Relu(a)
            shape = Shape(early)
            same = Reshape(early, shape)
            b = Conv(same, v)
            c = Relu(b)
            y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)
        }""",
        w=weight(32, 16, 3, 3),
        v=weight(32, 32, 1, 1),
    )


STATIC = {
    "chain": (conv_net(), (16, 6, 6), "integer"),
    "opset 11": (conv_net(11), (16, 6, 6), "integer"),
    "two exits": (pyramid(), (16, 6, 6), "integer"),
    "products": (mlp(), (64,), "integer"),
    "attention": (attention(), (5, 64), "ort"),
    "qdq chain": (conv_net(), (16, 6, 6), "qdq"),
    "qdq with two exits": (pyramid(), (16, 6, 6), "qdq"),
    "qdq products": (mlp(), (64,), "qdq"),
}


def assert_right_for_any_size(model, quantized, shape):
    x = normal(6, *shape, seed=1)
    usual = run(quantized, x=x)
    x[1] *= 4
    x[4] *= 30
    for before, actual, expected in zip(usual, run(quantized, x=x), run(model, x=x), strict=True):
        assert min(map(decibels, expected[:4], actual[:4])) > 22
        assert decibels(expected[4], actual[4]) > 18
        np.testing.assert_array_equal(actual[[0, 2, 3, 5]], before[[0, 2, 3, 5]])


def assert_not_finite_like_float(model, quantized, shape, value):
    x = normal(16, *shape, seed=1)
    usual = run(quantized, x=x)[0]
    for row in range(1, 16):
        x[row].flat[3 * row] = value
    expected, actual = run(model, x=x)[0], run(quantized, x=x)[0]
    broken = [~np.isfinite(each).reshape(16, -1).all(axis=1) for each in (expected, actual)]
    assert broken[0].any()
    assert broken[1][broken[0]].all()
    return actual[0], usual[0]


@pytest.mark.parametrize("name", STATIC)
def test_a_row_beyond_the_grids_is_right_and_leaves_the_others_alone(name):
    model, shape, format = STATIC[name]
    quantized = forced(model, [{"x": normal(64, *shape)}], "static", 0.5, format)
    assert_right_for_any_size(model, quantized, shape)
    for value in np.nan, np.inf:
        np.testing.assert_array_equal(*assert_not_finite_like_float(model, quantized, shape, value))
    assert quantized.ByteSize() < model.ByteSize() / 1.7


@pytest.mark.parametrize("format", ["integer", "qdq"])
@pytest.mark.parametrize("size", [0.03, 0.001, -0.01, 1e-9])
def test_a_faint_row_is_not_rounded_to_zero(size, format):
    """The norm makes the float model's answer the same at any loudness."""
    model = parse(
        """(float[n, 32, 8] x) => (float[n, 32, 6] y) {
            a = Conv(x, w)  y = LpNormalization<axis = 1>(a)
        }""",
        w=weight(32, 32, 3),
    )
    quantized = forced(model, [{"x": normal(64, 32, 8)}], "static", 0.5, format)
    x = normal(4, 32, 8, seed=1)
    (usual,) = run(quantized, x=x)
    x[2] *= size
    (actual,) = run(quantized, x=x)
    assert decibels(run(model, x=x)[0][2], actual[2]) > 30
    np.testing.assert_array_equal(np.delete(actual, 2, 0), np.delete(usual, 2, 0))


@pytest.mark.parametrize("bias", [0, 1e-4])
@pytest.mark.parametrize(
    ("product", "shape", "mode", "format"),
    [
        ("Conv<pads = [1, 1]>(a, w, b)", (32, 32, 3), "static", "integer"),
        ("Conv<pads = [1, 1], group = 4>(a, w, b)", (32, 8, 3), "static", "integer"),
        ("Conv(a, w, b)", (32, 32, 1), "static", "integer"),
        ("Conv<pads = [1, 1], group = 4>(a, w, b)", (32, 8, 3), "static", "qdq"),
        ("MatMul(a, w)  y = Add(p, b)", (32, 32), "per-row", "integer"),
        ("MatMul(a, w)  y = Add(p, b)", (32, 32), "8-bit", "ort"),
        ("MatMul(a, w)  y = Add(p, b)", (32, 32), "static", "qdq"),
        ("com.microsoft.Attention<num_heads = 4>(a, w, b)", (32, 96), "static", "ort"),
    ],
)
def test_the_correction_of_the_bias_follows_a_faint_row(product, shape, mode, format, bias):
    """The Relu gives the input a mean, which is what the correction is for."""
    output = "p" if "MatMul" in product else "y"
    model = parse(
        f"(float[n, 32, 32] x) => (float[n, 32, 32] y) {{ a = Relu(x)  {output} = {product} }}",
        w=weight(*shape),
        b=normal(96 if "Attention" in product else 32) * np.float32(bias),
    )
    feeds = [{"x": normal(16, 32, 32)}]
    quantized = forced(model, feeds, mode, 0.5, format)
    fixed = forced(model, feeds, mode, 0.5, format, guarded=False)
    x = normal(8, 32, 32, seed=1)
    assert sqnr(model, quantized, x=x) > sqnr(model, fixed, x=x) - 0.5
    x[:3] *= np.float32([0.01, 0.001, 0])[:, None, None]
    (expected,), (actual,) = run(model, x=x), run(quantized, x=x)
    assert min(map(decibels, expected[:2], actual[:2])) > 30
    np.testing.assert_allclose(actual[2], expected[2], atol=1e-7)
    assert run(quantized, x=x[:0])[0].shape == (0, 32, 32)


@pytest.mark.parametrize(("shift", "bias", "products"), [(0, 0, 1), (1, 0, 0), (0, 1, 0)])
def test_the_correction_stays_fixed_where_no_output_can_be_faint(shift, bias, products):
    model = parse(
        """(float[n, 32] x) => (float[n, 32] y) {
            a = LayerNormalization(x, gain, shift)  r = Relu(a)  y = Gemm(r, w, b)
        }""",
        gain=np.ones(32, np.float32),
        shift=normal(32) * shift,
        w=weight(32, 32),
        b=normal(32) * bias,
    )
    quantized = forced(model, [{"x": normal(64, 32)}], "per-row")
    assert [node.op_type for node in quantized.graph.node].count("MatMul") == products


@pytest.mark.parametrize("first", ["Relu", "Identity"])
def test_a_row_of_zeros_or_of_negative_values_is_not_faint(first):
    model = parse(
        f"(float[n, 32, 8] x) => (float[n, 32, 6] y) {{ a = {first}(x)  y = Conv(a, w, b) }}",
        w=weight(32, 32, 3),
        b=normal(32),
    )
    x = normal(64, 32, 8)
    probe = misfit_probe(quantize(model, x, min_sqnr=20)._model).to_proto()
    rows = np.stack([x[0], x[0] * 0, np.minimum(x[0], 0.01 * (first != "Relu")), x[0] / 100])
    assert run(probe, x=rows)[0].ravel().tolist() == [False, False, False, True]


def test_a_search_guards_its_integer_sums():
    result = quantize(resnet(), normal(64, 16, 6, 6), min_sqnr=20)
    assert "integer sum" in result.quantized_nodes["outer"]
    assert_right_for_any_size(resnet(), result.model, (16, 6, 6))


def test_a_pattern_that_the_samples_lack_is_right_though_its_pixels_are_in_range():
    edges = np.float32([1, -1, 1, -1, 1]) * (1 + weight(32, 3, 5, 5))
    model = parse(
        """(float[n, 3, 8, 8] x) => (float[n, 64, 4, 4] y) {
            [stem] a = Conv(x, w)  b = Relu(a)  [body] y = Conv(b, v)
        }""",
        w=edges,
        v=weight(64, 32, 1, 1),
    )
    smooth = np.tile(normal(64, 3, 1, 1), (1, 1, 8, 8)) + normal(64, 3, 8, 8) / 10
    result = quantize(model, smooth, min_sqnr=20)
    assert list(result.quantized_nodes) == ["body"]
    stripes = np.tile(np.float32([2, -2]), (1, 3, 8, 4))
    assert decibels(run(model, x=stripes)[0], run(result.model, x=stripes)[0]) > 30


def aligned(w):
    """Inputs of an ordinary size whose signs match one filter, so that its output is huge."""
    return np.sign(w[0])[None] * 2


# What lies between two Convs. A product and a square let a row grow without a bound.
BETWEEN = {
    "nothing": "b = Identity(a)",
    "relu": "b = Relu(a)",
    "relu6": "b = Clip(a, zero, ceiling)",
    "square": "b = Mul(a, a)",
    "gate": "s = Sigmoid(a)  b = Mul(a, s)",
    "transposed": "b = Transpose<perm = [0, 1, 3, 2]>(a)",
    "sum": "s = Conv(x, u)  t = Add(a, s)  b = Relu(t)",
}


@settings(max_examples=60)
@given(
    between=st.sampled_from(sorted(BETWEEN)),
    format=st.sampled_from(["integer", "qdq"]),
    opset=st.sampled_from([11, 13, 18]),
    alpha=st.sampled_from([None, 0.8]),
    sign=st.sampled_from([1, -1]),
    row=st.integers(0, 3),
)
def test_a_row_that_fits_the_first_grid_and_not_a_later_one(
    between, format, opset, alpha, sign, row
):
    w = weight(32, 32, 3, 3)
    w[1:4] *= 8  # These channels reach the ceiling.
    model = parse(
        f"""(float[n, 32, 3, 3] x) => (float[n, 32, 1, 1] y) {{
            a = Conv(x, w)  {BETWEEN[between]}  y = Conv(b, v)
        }}""",
        opset,
        w=w,
        u=weight(32, 32, 3, 3, seed=1),
        v=np.eye(32, dtype="f4")[:, :, None, None],
        zero=0.0,
        ceiling=20.0,
    )
    quantized = forced(model, [{"x": normal(512, 32, 3, 3)}], "static", alpha, format)
    x = normal(4, 32, 3, 3, seed=1)
    (usual,) = run(quantized, x=x)
    x[row] = sign * aligned(w)
    (expected,), (actual,) = run(model, x=x), run(quantized, x=x)
    np.testing.assert_allclose(actual[row, 0], expected[row, 0], rtol=0.05, atol=0.5)
    np.testing.assert_array_equal(np.delete(actual, row, 0), np.delete(usual, row, 0))


@pytest.mark.parametrize("relu", [True, False])
@pytest.mark.parametrize("sign", [1, -1])
def test_an_integer_sum_that_overflows_takes_the_fallback(relu, sign):
    w = weight(32, 32, 3, 3)
    model = parse(
        f"""(float[n, 32, 3, 3] x) => (float[n, 32, 3, 3] y) {{
            a = Conv<pads = [1, 1, 1, 1]>(x, w)  b = Add(a, x)
            {"c = Relu(b)  y = Conv(c, v)" if relu else "y = Conv(b, v)"}
        }}""",
        w=w,
        v=weight(32, 32, 1, 1),
    )
    samples = normal(256, 32, 3, 3)
    result = quantize(model, np.abs(samples) if relu else samples, min_sqnr=15)
    assert "integer sum" in result.quantized_nodes["a"]
    x = sign * aligned(w)
    assert decibels(run(model, x=x)[0], run(result.model, x=x)[0]) > 30


def test_values_at_a_clips_ceiling_are_no_misfits():
    model = parse(
        """(float[n, 16, 9, 9] x) => (float[n, 16, 5, 5] y) {
            a = Conv(x, w)  b = Clip(a, zero, six)  y = Conv(b, v)
        }""",
        w=weight(16, 16, 3, 3) * np.float32([0.1, 8] * 8)[:, None, None, None],
        v=weight(16, 16, 3, 3, seed=1),
        zero=0.0,
        six=6.0,
    )
    result = quantize(model, normal(128, 16, 9, 9), min_sqnr=20)
    assert len(result.quantized_nodes) == 2
    assert "computed again" not in str(result)


def test_the_speed_allows_for_held_out_rows_that_take_the_fallback(tmp_path):
    quantize(conv_net(), normal(64, 16, 6, 6), min_sqnr=20, save_recipe=tmp_path / "r.json")
    result = quantize(conv_net(), normal(64, 16, 6, 6) * 5, recipe=tmp_path / "r.json")
    assert "100.0% of the held-out rows do not fit a static grid" in str(result)
    assert result.speedup < 1


def test_an_input_with_one_row_for_the_whole_batch():
    model = parse(
        """(float[n, 32, 4, 4] x, float[1, 32, 4, 4] template)
            => (float[n, 32, 4, 4] y, float[1, 32, 4, 4] a) {
            a = Conv(template, w)  b = Add(a, x)  y = Conv(b, v)
        }""",
        w=weight(32, 32, 1, 1),
        v=weight(32, 32, 1, 1, seed=1),
    )
    feed = {"x": normal(32, 32, 4, 4), "template": normal(1, 32, 4, 4)}
    quantized = forced(model, [feed], "static")
    usual = run(quantized, **feed)
    feed["x"][3] *= 20
    y, a = run(quantized, **feed)
    assert decibels(run(model, **feed)[0][3], y[3]) > 30
    np.testing.assert_array_equal(np.delete(y, 3, 0), np.delete(usual[0], 3, 0))
    np.testing.assert_array_equal(a, usual[1])
    feed["template"] *= 20
    assert min(map(decibels, run(model, **feed), run(quantized, **feed))) > 30


def test_a_later_attention_and_its_cache_are_checked():
    model = parse(
        """(float[n, 5, 64] x) => (float[n, 5, 64] y, float[2, n, 4, 5, 16] present) {
            a = com.microsoft.Attention<num_heads = 4>(x, w, b)
            s = Mul(a, a)  q = Mul(s, s)
            y, present = com.microsoft.Attention<num_heads = 4>(q, w, b, "", past)
        }""",
        w=weight(64, 192) * np.repeat(np.float32([0.01, 0.01, 1]), 64),
        b=normal(192) / 10,
        past=np.zeros((2, 2, 4, 0, 16), "f4"),
    )
    feeds = [{"x": normal(2, 5, 64, seed=seed)} for seed in range(16)]
    quantized = forced(model, feeds, "static", 0.5, "ort")
    x = feeds[0]["x"]
    usual = run(quantized, x=x)
    x[1] = x[1, 0]  # Equal tokens do not average out.
    expected, actual = run(model, x=x), run(quantized, x=x)
    assert decibels(expected[0][1], actual[0][1]) > 25
    assert decibels(expected[1][:, 1], actual[1][:, 1]) > 25
    np.testing.assert_array_equal(actual[1][:, 0], usual[1][:, 0])


def test_a_residual_sum_around_an_operator_that_ends_a_segment():
    model = parse(
        """(float[n, 32, 4, 4] x) => (float[n, 32, 4, 4] y) {
            a = Conv(x, w)  b = Conv(a, v)  c = Transpose<perm = [0, 1, 3, 2]>(b)
            d = Conv(c, u)  e = Add(d, a)  y = Conv(e, t)
        }""",
        **{name: weight(32, 32, 1, 1, seed=seed) for seed, name in enumerate("wvut")},
    )
    result = quantize(model, normal(64, 32, 4, 4), min_sqnr=15)
    assert_standard(result.model)
    assert_right_for_any_size(model, result.model, (32, 4, 4))


@pytest.mark.parametrize("format", ["integer", "qdq"])
def test_convs_take_an_empty_batch(format):
    quantized = forced(conv_net(), [{"x": normal(8, 16, 6, 6)}], "static", 0.5, format)
    assert run(quantized, x=normal(0, 16, 6, 6))[0].shape == (0, 16, 6, 6)


def test_an_input_that_enters_later_is_checked_too():
    model = parse(
        """(float[n, 32, 4, 4] x, float[n, 32, 4, 4] late) => (float[n, 32, 4, 4] y) {
            a = Conv(x, w)  b = Add(a, late)  y = Conv(b, v)
        }""",
        w=weight(32, 32, 1, 1),
        v=weight(32, 32, 1, 1, seed=1),
    )
    feed = {"x": normal(32, 32, 4, 4), "late": normal(32, 32, 4, 4, seed=1)}
    quantized = forced(model, [feed], "static")
    feed["late"][3] *= 20
    assert decibels(run(model, **feed)[0][3], run(quantized, **feed)[0][3]) > 30


@pytest.mark.parametrize(
    ("step", "channels", "changed"),
    [
        ("Reshape(a, shape)", 32, [6, 7]),
        ("Reshape(a, shape)", 128, [1]),
        ("Reshape(a, shape)", 96, [2]),
        ("Concat<axis = 0>(a, a)", 64, [3, 27]),
    ],
)
def test_rows_that_change_their_number_take_the_fallback(step, channels, changed):
    model = parse(
        f"""(float[n, 64, 4, 4] x) => (float[m, 32, 4, 4] y) {{
            a = Conv(x, w)  b = {step}  y = Conv(b, v)
        }}""",
        w=weight(64, 64, 1, 1),
        v=weight(32, channels, 1, 1),
        shape=np.array([-1, channels, 4, 4]),
    )
    x = normal(24, 64, 4, 4)
    quantized = forced(model, [{"x": x}], "static")
    (usual,) = run(quantized, x=x)
    x[3] *= 20
    (actual,) = run(quantized, x=x)
    assert min(map(decibels, run(model, x=x)[0], actual)) > 28
    assert np.flatnonzero((actual != usual).any(axis=(1, 2, 3))).tolist() == list(changed)


@pytest.mark.parametrize("flag", [True, False])
def test_bodies_are_guarded(flag):
    feeds = [{"x": normal(64, 48), "flag": np.array(each)} for each in (True, False)]
    quantized = forced(control_flow(), feeds, "static")
    feed = {"x": normal(4, 48) * 6, "flag": np.array(flag)}
    assert decibels(run(control_flow(), **feed)[0], run(quantized, **feed)[0]) > 25


@pytest.mark.parametrize("other", ["h", "x"])
@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_convs_in_a_loop_are_checked_at_each_turn(dtype, other):
    kind, numbers = f"{dtype}[n, 64, 4, 4]", "f4" if dtype == "float" else "f2"
    model = parse(
        f"""({kind} x) => ({kind} y) {{
            y = Loop(steps, "", x) <body = each (int64 i, bool go, {kind} h)
                => (bool more, {kind} b) {{
                more = Identity(go)  a = Conv(h, w)  c = Add(a, {other})  b = Conv(c, v)
            }}>
        }}""",
        steps=np.int64(2),
        w=weight(64, 64, 1, 1).astype(numbers),
        v=weight(64, 64, 1, 1, seed=1).astype(numbers),
    )
    x = normal(16, 64, 4, 4).astype(numbers)
    quantized = forced(model, [{"x": x}], "static")
    (usual,) = run(quantized, x=x)
    x[3] *= 20
    (actual,) = run(quantized, x=x)
    assert decibels(run(model, x=x)[0][3], actual[3]) > 30
    np.testing.assert_array_equal(np.delete(actual, 3, 0), np.delete(usual, 3, 0))


@pytest.mark.parametrize("format", ["integer", "qdq"])
def test_heavy_tails_lose_no_row(format):
    random = np.random.default_rng(0)
    samples, x = (random.standard_t(3, (n, 16, 6, 6)).astype("f4") for n in (32, 1000))
    quantized = forced(conv_net(), [{"x": samples}], "static", 0.5, format)
    assert min(map(decibels, run(conv_net(), x=x)[0], run(quantized, x=x)[0])) > 15


REGROUPED = {
    "time first": """t = Transpose<perm = [1, 0, 2]>(x)  a = MatMul(t, w)  b = Relu(a)
        c = MatMul(b, v)  y = Transpose<perm = [1, 0, 2]>(c)""",
    "time first and flattened": """t = Transpose<perm = [1, 0, 2]>(x)  a = MatMul(t, w)
        b = Reshape(a, flat)  c = Gemm(b, v)  d = Reshape(c, by_time)
        e = Transpose<perm = [1, 0, 2]>(d)  y = Add(e, x)""",
    "frames joined": """t = Reshape(x, flat)  a = MatMul(t, w)  b = Reshape(a, by_row)
        y = MatMul(b, v)""",
}


@pytest.mark.parametrize("name", REGROUPED)
def test_the_qdq_form_leaves_batch_mates_alone_in_any_layout(name):
    model = parse(
        f"(float[n, 5, 64] x) => (float[n, 5, 64] y) {{ {REGROUPED[name]} }}",
        w=weight(64, 64),
        v=weight(64, 64, seed=1),
        flat=[-1, 64],
        by_time=[5, -1, 64],
        by_row=[-1, 5, 64],
    )
    quantized = forced(model, [{"x": normal(64, 5, 64)}], "static", 0.5, "qdq")
    x = normal(4, 5, 64, seed=1)
    (usual,) = run(quantized, x=x)
    x[1, 3] *= 20
    (actual,) = run(quantized, x=x)
    assert decibels(run(model, x=x)[0][1], actual[1]) > 30
    np.testing.assert_array_equal(actual[[0, 2, 3]], usual[[0, 2, 3]])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("mode", ["per-row", "dynamic", "8-bit", "4-bit"])
def test_a_matrix_product_does_not_round_nan_to_a_number(mode, value):
    quantized = forced(mlp(), [{"x": normal(64, 64)}], mode, 0.5, "ort")
    first_rows = assert_not_finite_like_float(mlp(), quantized, (64,), value)
    if mode != "dynamic":
        np.testing.assert_array_equal(*first_rows)


def test_nan_in_one_part_of_joined_features_is_kept():
    model = parse(
        """(float[n, 64] x) => (float[n, 32] y) {
            a, b = Split<axis = 1, num_outputs = 2>(x)
            c = MatMul(a, w)  d = MatMul(b, v)  e = Concat<axis = 1>(c, d)  y = MatMul(e, u)
        }""",
        w=weight(32, 32),
        v=weight(32, 32, seed=1),
        u=weight(64, 32),
    )
    quantized = forced(model, [{"x": normal(64, 64)}], "per-row")
    assert_not_finite_like_float(model, quantized, (64,), np.nan)


@pytest.mark.parametrize("size", [0, 1e-42])
def test_a_row_of_zeros_gives_the_bias(size):
    quantized = forced(mlp(), [{"x": normal(64, 64)}], "per-row")
    x = normal(2, 64) * np.float32(size)
    assert decibels(run(mlp(), x=x)[0], run(quantized, x=x)[0]) > 25
