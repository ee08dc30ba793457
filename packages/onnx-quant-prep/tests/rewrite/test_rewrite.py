"""Each form of each operator computes what the float one does."""

import numpy as np
import pytest
from builders import (
    control_flow,
    conv_net,
    forced,
    kernels,
    mlp,
    nodes,
    normal,
    op_types,
    parse,
    run,
    sqnr,
    weight,
)
from hypothesis import given, settings
from hypothesis import strategies as st

MATMUL_FORMS = [("dynamic", "integer"), ("per-row", "integer"), ("static", "integer")]
MATMUL_FORMS += [("static", "qdq"), ("weight-only", "integer")]
CONV_FORMS = [("static", "integer"), ("dynamic", "integer"), ("static", "qdq")]
CONV_FORMS += [("weight-only", "integer")]
ALPHAS = st.sampled_from([None, 0.5, 1.0])


@pytest.mark.parametrize(("mode", "format"), MATMUL_FORMS)
@pytest.mark.parametrize("opset", [9, 11, 13, 21])
def test_every_mode_works_at_every_opset(mode, format, opset):
    x = normal(64, 64)
    quantized = forced(mlp(opset), [{"x": x}], mode, 0.5, format)
    assert 30 < sqnr(mlp(opset), quantized, x=x) < 60
    assert quantized.opset_import[0].version == max(opset, 13 if format == "qdq" else 11)
    expected = "MatMul" if format == "qdq" else "Gemm" if mode == "weight-only" else "MatMulInteger"
    assert op_types(quantized)["second"] == expected


@settings(max_examples=80)
@given(
    form=st.sampled_from(MATMUL_FORMS),
    smoothing=ALPHAS,
    flips=st.tuples(st.booleans(), st.booleans()),
    weight_on_left=st.booleans(),
    alpha=st.sampled_from([1.0, -2.0]),
    beta=st.sampled_from([1.0, 0.5, 0.0]),
    c_shape=st.sampled_from([None, (), (40,), (1, 40), (36, 1), (36, 40)]),
    floats=st.sampled_from([0, 4]),
)
def test_gemm_in_all_its_variants(
    form, smoothing, flips, weight_on_left, alpha, beta, c_shape, floats
):
    a, b = normal(36, 51), weight(51, 40)
    a, b = (np.ascontiguousarray(m.T) if flip else m for m, flip in zip((a, b), flips, strict=True))
    x, w = (b, a) if weight_on_left else (a, b)
    inputs = ("w, x" if weight_on_left else "x, w") + ("" if c_shape is None else ", c")
    model = parse(
        f"""(float[{x.shape[0]}, {x.shape[1]}] x) => (float[36, 40] y) {{
            y = Gemm<alpha={alpha}, beta={beta}, transA={flips[0]:d}, transB={flips[1]:d}>({inputs})
        }}""",
        w=w,
        c=normal(*(c_shape or ())),
    )
    quantized = forced(model, [{"x": x}], form[0], smoothing, form[1], floats=floats)
    assert sqnr(model, quantized, x=x) > 33


@pytest.mark.parametrize(("mode", "format"), MATMUL_FORMS)
@pytest.mark.parametrize(
    ("inputs", "shape", "result"),
    [
        ("x, w", (64,), (64,)),
        ("x, w", (2, 3, 5, 64), (2, 3, 5, 64)),
        ("w, x", (64,), (64,)),
        ("w, x", (3, 64, 7), (3, 64, 7)),
    ],
)
def test_matmul_of_any_rank_on_either_side(mode, format, inputs, shape, result):
    text = f"(float{list(shape)} x) => (float{list(result)} y) {{ y = MatMul({inputs}) }}"
    model, x = parse(text, w=weight(64, 64)), normal(*shape)
    assert sqnr(model, forced(model, [{"x": x}], mode, None, format, floats=4), x=x) > 33


@settings(max_examples=80)
@given(
    form=st.sampled_from(CONV_FORMS),
    smoothing=ALPHAS,
    rank=st.integers(1, 3),
    groups=st.sampled_from([1, 2, 8]),
    stride=st.integers(1, 2),
    dilation=st.integers(1, 2),
    tail=st.sampled_from(["Identity(c)", "Relu(c)", "Clip(c, zero, one)", "Add(bias, c)"]),
    normalized=st.booleans(),
)
def test_conv_in_all_its_variants(
    form, smoothing, rank, groups, stride, dilation, tail, normalized
):
    axes = ", ".join("?" * rank)
    middle = "BatchNormalization(a, gain, b, b, variance)" if normalized else "Identity(a)"
    model = parse(
        f"""(float[n, 24, {axes}] x) => (float[n, 96, {axes}] y) {{
            a = Conv<group={groups}, strides={[stride] * rank}, dilations={[dilation] * rank},
                     pads={[1] * 2 * rank}>(x, w, b)
            c = {middle}
            y = {tail}
        }}""",
        w=weight(96, 24 // groups, *[(7,), (3, 3), (2, 2, 2)][rank - 1]),
        b=normal(96),
        bias=normal(96, *[1] * rank),
        gain=normal(96, seed=1),
        variance=1 + normal(96) ** 2,
        zero=0.0,
        one=1.0,
    )
    x = normal(4, 24, *[(40,), (7, 6), (4, 5, 4)][rank - 1]) + 0.5
    assert sqnr(model, forced(model, [{"x": x}], form[0], smoothing, form[1]), x=x) > 30


@settings(max_examples=40)
@given(
    strides=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    padding=st.sampled_from([None, "pads", "VALID", "SAME_UPPER"]),
    channels=st.sampled_from([47, 48]),
    smoothing=ALPHAS,
)
def test_a_pointwise_conv_is_a_product_unless_padded(strides, padding, channels, smoothing):
    rank, axes = len(strides), ", ".join("?" * len(strides))
    extra = {None: "", "pads": f", pads={[1] * 2 * rank}"}.get(padding, f', auto_pad="{padding}"')
    model = parse(
        f"""(float[n, {channels}, {axes}] x) => (float[n, 64, {axes}] y) {{
            y = Conv<strides={strides}{extra}>(x, w, b)
        }}""",
        w=weight(64, channels, *[1] * rank),
        b=normal(64),
    )
    x = normal(4, channels, *(7, 6, 5)[:rank]) + 0.5
    quantized = forced(model, [{"x": x}], "static", smoothing)
    assert sqnr(model, quantized, x=x) > 32
    assert (op_types(quantized)["y"] == "MatMulInteger") == (padding in (None, "VALID"))


def test_convs_with_one_input_round_it_once():
    model = parse(
        """(float[n, 48, 6, 6] x) => (float[n, 48, 4, 4] a, float[n, 64, 3, 3] b) {
            a = Conv<group = 2>(x, w1)
            b = Conv<strides = [2, 2]>(x, w2)
        }""",
        w1=weight(48, 24, 3, 3),
        w2=weight(64, 48, 1, 1),
    )
    x = normal(8, 48, 6, 6)
    quantized = forced(model, [{"x": x}], "static", 0.5)
    assert [node.op_type for node in nodes(quantized)].count("QuantizeLinear") == 1
    assert sqnr(model, quantized, x=x) > 33


@pytest.mark.parametrize("mode", ["dynamic", "per-row", "static"])
def test_onnx_runtime_fuses_each_product_with_its_scales(mode, tmp_path):
    model = forced(mlp(), [{"x": normal(8, 64)}], mode, 0.5)
    fused = kernels(model, tmp_path)
    assert fused.count("MatMulIntegerToFloat") + fused.count("DynamicQuantizeMatMul") == 3


@pytest.mark.parametrize("alpha", [None, 0.8])
def test_chained_convs_hand_over_integers(alpha):
    x = normal(8, 16, 6, 6)
    quantized = forced(conv_net(), [{"x": x}], "static", alpha)
    one, two = (node for node in nodes(quantized) if node.op_type == "QLinearConv")
    assert two.input[0] == one.output[0]
    assert sqnr(conv_net(), quantized, x=x) > 35


@pytest.mark.parametrize("alpha", [None, 0.8])
def test_a_clip_between_convs_still_clips(alpha):
    model = parse(
        """(float[n, 16, 6, 6] x) => (float[n, 16, 2, 2] y) {
            a = Conv(x, w1)
            b = Clip(a, zero, six)
            y = Conv(b, w2)
        }""",
        w1=weight(16, 16, 3, 3) * 8,
        w2=weight(16, 16, 3, 3, seed=1),
        zero=0.0,
        six=6.0,
    )
    x = normal(8, 16, 6, 6)
    quantized = forced(model, [{"x": x}], "static", alpha)
    assert "Clip" not in [node.op_type for node in quantized.graph.node]
    assert sqnr(model, quantized, x=x) > 31


def test_a_conv_channel_with_only_a_bias_keeps_it():
    w, b = weight(16, 16, 3, 3), normal(16)
    w[3] *= 1e-12
    text = "(float[n, 16, 6, 6] x) => (float[n, 16, 4, 4] y) { y = Conv(x, w, b) }"
    model, x = parse(text, w=w, b=b), normal(8, 16, 6, 6)
    (y,) = run(forced(model, [{"x": x}], "static"), x=x)
    np.testing.assert_allclose(y[:, 3], b[3], atol=0.02)


@pytest.mark.parametrize(("mode", "format"), MATMUL_FORMS)
@pytest.mark.parametrize("flag", [True, False])
def test_bodies_of_if_and_loop(mode, format, flag):
    x = normal(32, 48)
    feeds = [{"x": x, "flag": np.array(each)} for each in (True, False)]
    quantized = forced(control_flow(), feeds, mode, 0.5, format)
    assert 28 < sqnr(control_flow(), quantized, x=x, flag=np.array(flag)) < 60


def test_conv_inside_a_branch():
    model = parse(
        """(float[n, 16, 6, 6] x, bool flag) => (float[n, 16, 6, 6] y) {
            y = If(flag) <
                then_branch = yes () => (float[n, 16, 6, 6] a) { a = Conv<pads=[1,1,1,1]>(x, w) },
                else_branch = no () => (float[n, 16, 6, 6] b) { b = Neg(x) }
            >
        }""",
        w=weight(16, 16, 3, 3),
    )
    feed = {"x": normal(8, 16, 6, 6) * np.logspace(-1, 0, 16, dtype="f4")[:, None, None]}
    feed["flag"] = np.array(True)
    assert 33 < sqnr(model, forced(model, [feed], "static", 0.5), **feed) < 60


@pytest.mark.parametrize(("mode", "least"), [("int8", 40), ("float16", 60)])
def test_table_rows_keep_their_own_scale(mode, least):
    table = normal(100, 64) * np.logspace(-2, 3, 100, dtype="f4")[:, None]
    model = parse("(int64[n, t] x) => (float[n, t, 64] y) { y = Gather(table, x) }", table=table)
    quantized = forced(model, [{"x": np.zeros((2, 3), np.int64)}], mode)
    for row in 0, 50, -1:
        assert sqnr(model, quantized, x=np.array([[row]])) > least


def test_per_row_keeps_a_quiet_row_beside_a_loud_one():
    model = parse("(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=weight(64, 64))
    x = normal(3, 64) * np.float32([[1e4], [1e-3], [0]])
    (y,) = run(forced(model, [{"x": normal(8, 64)}], "per-row"), x=x)
    np.testing.assert_allclose(y[1], run(model, x=x)[0][1], atol=1e-4)
    assert np.abs(y[2]).max() < 0.02


@pytest.mark.quick
@pytest.mark.parametrize(("mode", "format"), MATMUL_FORMS)
def test_an_empty_batch_runs(mode, format):
    quantized = forced(mlp(), [{"x": normal(8, 64)}], mode, None, format)
    assert run(quantized, x=normal(0, 64))[0].shape == (0, 16)


@pytest.mark.parametrize(("mode", "format"), [*MATMUL_FORMS, ("8-bit", "ort")])
def test_float16_products_keep_their_types(mode, format):
    model = parse(
        """(float16[n, 64] x, float16[n, 48] c) => (float16[n, 48] y) {
            a = MatMul(x, w)
            b = Add(a, bias)
            y = Gemm<beta = 0.5>(b, v, c)
        }""",
        w=weight(64, 96).astype("f2"),
        bias=normal(96).astype("f2"),
        v=weight(96, 48).astype("f2"),
    )
    feed = {"x": normal(32, 64).astype("f2"), "c": normal(32, 48).astype("f2")}
    quantized = forced(model, [feed], mode, 0.5, format)
    assert quantized.graph.output == model.graph.output
    assert 32 < sqnr(model, quantized, **feed) < 60


@pytest.mark.parametrize(("mode", "format"), CONV_FORMS)
def test_float16_convs_keep_their_types(mode, format):
    model = parse(
        """(float16[n, 16, 6, 6] x) => (float16[n, 16, 2, 2] y) {
            a = Conv(x, w, b)
            r = Relu(a)
            y = Conv(r, v)
        }""",
        w=weight(24, 16, 3, 3).astype("f2"),
        b=normal(24).astype("f2"),
        v=weight(16, 24, 3, 3).astype("f2"),
    )
    x = normal(8, 16, 6, 6).astype("f2")
    assert 32 < sqnr(model, forced(model, [{"x": x}], mode, 0.5, format), x=x) < 60


def test_a_conv_stored_in_int8_runs_on_the_float_kernels(tmp_path):
    quantized = forced(conv_net(), [{"x": normal(8, 16, 6, 6)}], "weight-only", 0.5)
    assert kernels(quantized, tmp_path) == kernels(conv_net(), tmp_path)


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("between", ["Identity(c)", "Relu(c)", "Clip(c, zero, one)"])
def test_a_max_pool_after_a_static_conv_takes_integers(between, opset):
    body = f"r = {between}  y = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(r)"
    if between.startswith("Identity"):
        body = "y = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(c)"
    model = parse(
        f"(float[n, 16, 8, 8] x) => (float[n, 32, 6, 6] y) {{ c = Conv(x, w, b)  {body} }}",
        opset,
        w=weight(32, 16, 3, 3),
        b=normal(32) - 1,
        zero=0.0,
        one=1.0,
    )
    x = normal(16, 16, 8, 8)
    quantized = forced(model, [{"x": x}], "static", 0.5)
    order = [node.op_type for node in nodes(quantized)]
    assert (order.index("MaxPool") < order.index("DequantizeLinear")) == (opset > 11)
    assert sqnr(model, quantized, x=x) > 28


@settings(max_examples=40)
@given(
    opset=st.sampled_from([11, 18]),
    shape=st.sampled_from([(64,), (5, 64), (2, 3, 64)]),
    scale=st.sampled_from([0.0, 1e-12, 1.0, 1e12]),
    sign=st.sampled_from([1, -1]),
)
def test_a_lopsided_row_grid_clips_nothing(opset, shape, scale, sign):
    """It is fitted to rows that are almost all positive, and then gets any row."""
    axes = ", ".join("?" * len(shape))
    text = f"(float[{axes}] x) => (float[{axes}] y) {{ y = MatMul(x, w) }}"
    model = parse(text, opset, w=np.eye(64, dtype=np.float32))
    fitted = np.maximum(normal(*shape), -0.05)
    quantized = forced(model, [{"x": fitted}], "per-row")
    x = fitted * np.float32(sign * scale)
    (y,) = run(quantized, x=x)
    levels = 16 if sign < 0 else 220
    assert (np.abs(y - x) <= np.abs(x).max(axis=-1, keepdims=True) / levels / 1.9 + 1e-7).all()
