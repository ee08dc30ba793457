"""`quantize` and `analyze`, from the outside."""

import json

import numpy as np
import onnx
import pytest
from builders import (
    assert_standard,
    control_flow,
    conv_net,
    decibels,
    fragile,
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

from onnx_quant_prep import (
    ExcludeNodes,
    IncludeNodes,
    InputError,
    QuantizationPreprocessor,
    TargetNotMetError,
    analyze,
    quantize,
)

X = normal(64, 64)


def test_the_result_meets_the_target_on_new_data_and_says_so():
    result = quantize(mlp(), X, min_sqnr=30)
    assert_standard(result.model)
    assert set(result.quantized_nodes) == {"first", "second", "third"}
    fresh = sqnr(mlp(), result.model, x=normal(8, 64, seed=9))
    assert fresh >= 30
    assert result.sqnr["y"] == pytest.approx(fresh, abs=2.5)
    assert result.original_bytes == mlp().ByteSize()
    assert result.quantized_bytes == result.model.ByteSize() < result.original_bytes / 2
    assert result.held_out_rows == 32
    assert result.speedup == result.float_seconds / result.quantized_seconds


@pytest.mark.parametrize(("model", "x"), [(mlp(), X), (conv_net(), normal(32, 16, 8, 8))])
def test_onnx_runtime_runs_it_on_integer_kernels(model, x, tmp_path):
    """The only float products are those with one column, for a correction that follows the row."""
    quantized = quantize(model, x, min_sqnr=25).model
    found = kernels(quantized, tmp_path)
    assert not {*found} & {"Gemm", "Conv", "FusedGemm", "FusedConv", "FusedMatMul"}
    columns = {each.name for each in quantized.graph.initializer if each.dims[1:] == [1]}
    products = [node.input[1] for node in quantized.graph.node if node.op_type == "MatMul"]
    assert columns.issuperset(products)
    assert found.count("MatMul") == len(products)


def test_the_sensitive_node_stays_in_float():
    result = quantize(fragile(), normal(64, 48), min_sqnr=28)
    assert set(result.quantized_nodes) == {"robust", "sturdy"}
    assert "too sensitive" in result.float_nodes["cancel"]
    assert result.nodes[0].name == "cancel"
    assert result.nodes[0].sqnr < 10 < 35 < result.nodes[1].sqnr


@settings(max_examples=8)
@given(target=st.floats(30, 39), seed=st.integers(0, 9), format=st.sampled_from(["integer", "qdq"]))
def test_whatever_is_returned_holds_on_new_data(target, seed, format):
    try:
        result = quantize(mlp(seed=seed), normal(256, 64), min_sqnr=target, format=format)
    except TargetNotMetError:
        assert target > 35
    else:
        fresh = normal(20, 8, 64, seed=5)
        outputs = [[run(m, x=x)[0] for x in fresh] for m in (mlp(seed=seed), result.model)]
        assert decibels(*outputs) >= target


def test_few_samples_get_a_static_grid_that_new_data_fits():
    result = quantize(mlp(), X, format="qdq", min_sqnr=28)
    assert len(result.quantized_nodes) == 3
    assert result.sqnr["y"] > 32
    assert sqnr(mlp(), result.model, x=normal(2000, 64)) > 30


def test_held_out_rows_can_veto_the_search():
    """Batches are dealt in turns by size, so the larger of each two is held out."""
    model = parse(
        """(float[n, 64] x, float[n, 64] z) => (float[n, 64] y, float[n, 64] t) {
            [exposed] product = MatMul(x, w)
            y = Tanh(product)
            [safe] t = MatMul(z, v)
        }""",
        w=np.concatenate([np.zeros((1, 64), "f4"), weight(63, 64)]),
        v=weight(64, 64),
    )
    batches = [{"x": normal(n, 64), "z": normal(n, 64, seed=1)} for n in range(8, 16)]
    for batch in batches[1::2]:
        batch["x"][:, 1] = 0
        batch["x"][:, 2:] *= 1e-3
        batch["x"][:, 0] = 1e12
    assert set(quantize(model, batches, min_sqnr=30).quantized_nodes) == {"safe"}


def test_an_unreachable_target_gives_the_best_figure_and_no_file(tmp_path):
    with pytest.raises(TargetNotMetError, match=r"80 dB is out of reach.* best is 4\d") as caught:
        quantize(mlp(), X, tmp_path / "out.onnx", min_sqnr=80, report=tmp_path / "report.html")
    assert 40 < caught.value.best < 50
    assert not list(tmp_path.iterdir())


def test_a_loud_output_does_not_cover_for_a_quiet_one():
    model = fragile()
    model.graph.node.append(onnx.helper.make_node("Mul", ["x", "million"], ["loud"], "loud"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1e6), "million"))
    model.graph.output.append(onnx.helper.make_tensor_value_info("loud", 1, ["batch", 48]))
    result = quantize(model, normal(64, 48), min_sqnr=28)
    assert "cancel" in result.float_nodes
    assert result.sqnr["loud"] == 150
    assert 28 < result.sqnr["y"] < 50


def test_small_scores_beside_large_boxes_meet_the_target_too():
    model = fragile()
    del model.graph.output[:]
    head = parse(
        """(float[n, 48] x, float[n, 48] y) => (float[n, 96] both) {
            [boxes] boxes = MatMul(x, large)
            both = Concat<axis = 1>(boxes, y)
        }""",
        large=weight(48, 48) * 2000,
    ).graph
    model.graph.node.extend(head.node)
    model.graph.initializer.extend(head.initializer)
    model.graph.output.extend(head.output)
    result = quantize(model, normal(64, 48), min_sqnr=28)
    expected, actual = (run(m, x=normal(8, 48, seed=3))[0] for m in (model, result.model))
    assert decibels(expected[:, 48:], actual[:, 48:]) > 28
    assert set(result.float_nodes) == {"cancel"}
    assert "48 small of 96 positions on axis 1" in str(result)


def test_features_of_very_different_scales_are_all_kept():
    scales = np.logspace(-4, 4, 64, dtype=np.float32)
    text = "(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }"
    model = parse(text, w=weight(64, 64) / scales[:, None])
    result = quantize(model, X * scales, min_sqnr=32)
    assert sqnr(model, result.model, x=normal(8, 64, seed=1) * scales) > 32
    assert "α=" in result.quantized_nodes["y"]


def test_names_axes_and_metadata_survive():
    model = mlp(opset=9)
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    model.doc_string, model.producer_name, model.model_version = "A model.", "me", 7
    model.graph.node[0].metadata_props.add(key="origin", value="dense")
    before = model.SerializeToString()
    quantized = quantize(model, X).model
    assert model.SerializeToString() == before
    for field in "metadata_props", "doc_string", "producer_name", "model_version":
        assert getattr(quantized, field) == getattr(model, field)
    assert quantized.graph.input == model.graph.input
    assert quantized.graph.output == model.graph.output


@pytest.mark.parametrize("format", ["integer", "qdq"])
def test_a_float_node_reads_the_float_input_that_its_sibling_rounds(format):
    model = parse(
        """(float[n, 64] x) => (float[n, 64] rounded, float[n, 64] exact) {
            rounded = MatMul(x, w)
            exact = MatMul(x, v)
        }""",
        w=weight(64, 64),
        v=weight(64, 64, seed=1),
    )
    selection = QuantizationPreprocessor([ExcludeNodes("exact")])
    result = quantize(model, X, format=format, preprocessor=selection)
    assert result.float_nodes == {"exact": "excluded by your selection"}
    np.testing.assert_array_equal(run(result.model, x=X)[1], run(model, x=X)[1])


def test_an_excluded_conv_gets_an_unrounded_input():
    selection = QuantizationPreprocessor([ExcludeNodes("two")])
    for independent, first in (True, "Conv"), (False, "ConvInteger"):
        options = {"preprocessor": selection, "batch_independent": independent}
        kinds = op_types(quantize(conv_net(), normal(32, 16, 8, 8), **options).model)
        assert (kinds["one"], kinds["two"]) == (first, "Conv")
        assert "DequantizeLinear" not in kinds.values()


def test_an_include_pass_limits_the_candidates():
    result = quantize(mlp(), X, preprocessor=QuantizationPreprocessor([IncludeNodes("s*")]))
    assert list(result.quantized_nodes) == ["second"]


def test_control_flow_is_searched_too():
    data = {"x": normal(64, 48), "flag": np.arange(64) % 3 == 0}
    result = quantize(control_flow(), data, min_sqnr=25)
    assert_standard(result.model)
    assert set(result.quantized_nodes) == {"in_then", "in_loop", "in_else"}


def test_a_branch_that_no_sample_takes_stays_in_float():
    result = quantize(control_flow(), {"x": normal(64, 48), "flag": True}, min_sqnr=25)
    assert result.float_nodes == {"in_else": "no sample reaches it"}


@pytest.mark.parametrize("name", ["", "same"])
def test_unnamed_and_repeated_nodes_are_told_apart(name):
    model = fragile()
    for node in model.graph.node:
        node.name = name
    result = quantize(model, normal(64, 48), min_sqnr=28)
    assert (len(result.quantized_nodes), len(result.float_nodes)) == (2, 1)
    assert sqnr(fragile(), result.model, x=normal(8, 48)) > 28


def embedder():
    return parse(
        """(int64[n, t] ids) => (float[n, t, 64] y) {
            [lookup] rows = Gather(table, ids)
            [dense] y = MatMul(rows, w)
        }""",
        table=normal(500, 64) ** 5,
        w=weight(64, 64),
    )


def test_a_table_shrinks_as_far_as_the_target_allows():
    ids = np.random.default_rng(0).integers(500, size=(256, 12))
    loose = quantize(embedder(), ids, min_sqnr=20)
    assert loose.quantized_nodes["lookup"] == "int8"
    assert loose.quantized_bytes < 0.3 * loose.original_bytes
    qdq = quantize(embedder(), ids, min_sqnr=10, format="qdq")
    assert qdq.quantized_nodes["lookup"] == "float16"


def test_a_weight_shared_by_many_nodes_is_stored_once():
    layers = "\n".join(f"h{n + 1} = MatMul(h{n}, w)" for n in range(6))
    rotation = np.linalg.qr(normal(96, 96))[0]
    model = parse(f"(float[n, 96] h0) => (float[n, 96] h6) {{ {layers} }}", w=rotation)
    result = quantize(model, normal(64, 96), min_sqnr=20)
    assert len(result.quantized_nodes) == 6
    assert result.quantized_bytes < result.original_bytes / 2


def test_a_tied_embedding_and_head_shrink_together():
    model = parse(
        """(int64[n] ids) => (float[n, 300] y) {
            [lookup] rows = Gather(table, ids)
            flipped = Transpose(table)
            [head] y = MatMul(rows, flipped)
        }""",
        table=normal(300, 64),
    )
    result = quantize(model, np.arange(64), min_sqnr=25)
    assert set(result.quantized_nodes) == {"lookup", "head"}
    assert result.quantized_bytes < result.original_bytes
    with pytest.raises(TargetNotMetError, match="shares its weight with lookup"):
        quantize(model, np.arange(64), preprocessor=QuantizationPreprocessor([ExcludeNodes("l*")]))


@settings(max_examples=25)
@given(inputs=st.integers(1, 60), outputs=st.integers(1, 60), qdq=st.booleans())
def test_the_model_never_grows(inputs, outputs, qdq):
    text = f"(float[n, {inputs}] x) => (float[n, {outputs}] y) {{ y = MatMul(x, w) }}"
    model = parse(text, w=weight(inputs, outputs))
    try:
        result = quantize(model, normal(32, inputs), min_sqnr=5, format="qdq" if qdq else None)
    except TargetNotMetError:
        assert inputs * outputs < 500
    else:
        assert result.model.ByteSize() < model.ByteSize()


def test_a_bank_is_quantized_though_its_norms_are_computed_from_it():
    model = parse(
        """(float[n, 64] x) => (float[n] y) {
            flipped = Transpose(bank)
            [dot] dot = MatMul(x, flipped)
            norms = ReduceSumSquare<keepdims = 0>(bank, last)
            distances = Sub(norms, dot)
            y = ReduceMin<keepdims = 0>(distances, last)
        }""",
        bank=normal(200, 64),
        last=np.array([-1]),
    )
    result = quantize(model, X)
    assert list(result.quantized_nodes) == ["dot"]
    assert result.quantized_bytes < result.original_bytes / 3
    assert sqnr(model, result.model, x=X[:8]) > 30


def test_weights_split_from_one_tensor_are_quantized():
    model = parse(
        """(float[n, 64] x) => (float[n, 32] y) {
            left, right = Split<axis = 1, num_outputs = 2>(packed)
            a = MatMul(x, left)
            b = MatMul(x, right)
            y = Add(a, b)
        }""",
        packed=weight(64, 64),
    )
    result = quantize(model, X)
    assert set(result.quantized_nodes) == {"a", "b"}
    assert_standard(result.model)


def test_sequences_labels_and_passed_through_inputs():
    model = parse(
        """(float[n, 64] x) => (float[n, 64] y, int64[n] label, seq(float[n, 64]) both,
                                float[n, 64] x) {
            list = SequenceConstruct(x)
            [one] a = MatMul(x, w)
            both = SequenceInsert(list, a)
            last = SequenceAt(both, position)
            [two] y = MatMul(last, v)
            label = ArgMax<axis = 1, keepdims = 0>(x)
        }""",
        w=weight(64, 64),
        v=weight(64, 64, seed=1),
        position=np.int64(1),
    )
    result = quantize(model, X)
    assert set(result.quantized_nodes) == {"one", "two"}
    assert result.sqnr["label"] == result.sqnr["x"] == 150
    assert 30 < result.sqnr["y"] < result.sqnr["both"] < 60


def test_old_exports_with_weights_as_inputs_constants_and_functions():
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 18, "local": 1]>
        model (float[n, 64] x, float[64, 64] w) => (float[n, 64] y) {
            y = local.Dense(a, v)
            a = local.Dense(x, w)
        }
        <domain: "local", opset_import: ["": 18]>
        Dense (i, m) => (o) { o = MatMul(i, m) }"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight(64, 64), "w"))
    value = onnx.numpy_helper.from_array(weight(64, 64, seed=1))
    model.graph.node.append(onnx.helper.make_node("Constant", [], ["v"], value=value))
    result = quantize(model, X)
    assert_standard(result.model)
    assert [node.op_type for node in nodes(result.model)].count("MatMulInteger") == 2
    assert sqnr(model, result.model, x=X[:8]) > 30


def accuracy(outputs, labels):
    return (outputs["y"].argmax(axis=1) == labels["label"]).mean()


def test_a_metric_with_labels_as_the_target():
    x = normal(256, 48)
    data = {"x": x, "label": run(fragile(), x=x)[0].argmax(axis=1)}
    strict = quantize(fragile(), data, metric=accuracy, max_drop=0.1)
    assert set(strict.float_nodes) == {"cancel"}
    assert 0 <= strict.metric_drop <= 0.1
    assert strict.min_sqnr is None
    lax = quantize(fragile(), data, metric=accuracy, max_drop=1)
    assert not lax.float_nodes
    assert lax.metric_drop > 0.2


def test_an_unreachable_metric_gives_the_smallest_drop():
    def closeness(outputs, labels):
        return -np.abs(outputs["y"] - labels["truth"]).mean()

    with pytest.raises(TargetNotMetError, match="metric drop") as caught:
        quantize(mlp(), {"x": X, "truth": run(mlp(), x=X)[0]}, metric=closeness, max_drop=1e-6)
    assert 1e-4 < caught.value.best < 1e-2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": accuracy}, "go together"),
        ({"metric": accuracy, "max_drop": -1}, "above zero"),
        ({"metric": lambda outputs, labels: np.nan, "max_drop": 1}, "nan for the float model"),
        ({"min_sqnr": float("nan")}, "a number of dB"),
        ({"format": "int4"}, "'ort' or 'qdq'"),
        ({"batch_size": 0}, "batch size is a whole number"),
        ({"threads": 1.5}, "thread count is a whole number"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        quantize(mlp(), X, **options)


def test_analyze_ranks_and_traces_the_curve():
    found = analyze(fragile(), normal(64, 48), min_sqnr=28)
    assert [node.name for node in found.nodes if node.reason] == ["cancel"]
    measured = [point for point in found.curve if point.measured]
    assert {point.quantized_nodes for point in measured} >= {2, 3}
    (chosen,) = (point for point in measured if point.chosen)
    assert chosen.quantized_nodes == 2
    # Noise powers add up, which is what the search relies on. It predicts from the worst rows.
    predicted = [point for point in found.curve if not point.measured]
    assert predicted[-1].sqnr == pytest.approx(measured[-1].sqnr - 0.5, abs=1)
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["float_nodes"].keys() == {
        "cancel"
    }


def test_analyze_reports_a_target_out_of_reach():
    found = analyze(mlp(), X, min_sqnr=80)
    assert (found.quantized_nodes, found.speedup) == ({}, None)
    assert "out of reach" in str(found)
    assert len(found.nodes) == 3


def test_a_node_that_would_pass_alone_is_not_called_too_sensitive():
    result = quantize(mlp(), X, min_sqnr=39)
    assert result.float_nodes
    assert all("no room" in reason for reason in result.float_nodes.values())
