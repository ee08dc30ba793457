"""Every lookup of an ONNX file is guarded, proven or refused. The oracle is ONNX Runtime."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Fn

import fx_trt_converters as fx_trt

onnx = pytest.importorskip("onnx", reason="needs the extra [onnx]")
onnxruntime = pytest.importorskip("onnxruntime", reason="needs the extra [onnx]")
pytestmark = pytest.mark.quick
RANGES = {"n": (1, 8)}
CONSTANTS = {
    "table": np.arange(1, 16, dtype="float32").reshape(5, 3),
    "palette": np.arange(9, dtype="int32").reshape(3, 3),
    "start": np.zeros(3, "float32"),
    "yes": np.True_,
    "ten": np.float32(10),
    "back": np.int64(-1),
    "huge": np.int64(2**31 - 1),
    "most": np.int64(1000),
    "column": np.array([2, 1]),
    "wide": np.array([2, 3]),
    "first": np.array([0]),
    **{name: np.int64(n) for n, name in enumerate(["zero", "one", "two", "three", "four", "five"])},
}


def write(folder, text, opset=19):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "mine": 1]>'
    model = onnx.parser.parse_model(f"{header} g {text}")
    for name, value in CONSTANTS.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    onnx.save(model, folder / "m.onnx")
    return str(folder / "m.onnx")


def graph(body, output="float[3] y"):
    return f"""(float[n, 3] x, int64[2] i) => ({output}) {{
        sizes = Shape(x)
        n = Gather(sizes, zero)
        {body}
    }}"""


def loop(body, count="n", result="y", condition="yes", stop="go = Identity(c)"):
    """`body` makes a `row` from the counter `t`, and the loop adds the rows up."""
    return f"""{result} = Loop({count}, {condition}, start)
        <body = b (int64 t, bool c, float[3] sum)
        => (bool go, float[3] total) {{ {body} total = Add(sum, row) {stop} }}>"""


def branch(body, result="y"):
    """`body` makes `a`, and runs only for more than two rows."""
    return f"""many = Greater(n, two)
        {result} = If(many) <
            then_branch = first () => (float[3] a) {{ {body} }},
            else_branch = second () => (float[3] a) {{ a = Neg(start) }}
        >"""


def bare(network, **feed):
    return fx_trt.reference.evaluate(network.definition, feed)


def is_guarded(network):
    layers = map(network.definition.get_layer, range(network.definition.num_layers))
    return any("index_guard" in layer.name for layer in layers)


def compare(path, network, feeds):
    """Returns how many of the feeds ONNX Runtime refuses. The network must mark exactly those."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # One of its optimizations turns a lookup into a slice, which is never out of range.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    refused = 0
    for feed in feeds:
        actual = bare(network, **feed)["y"]
        try:
            expected = session.run(["y"], feed)[0]
        except Exception:
            refused += 1
            assert actual.isnan().all(), feed
        else:
            np.testing.assert_allclose(actual, expected, rtol=1e-6)
    return refused


def feeds():
    for rows in (1, 2, 3, 5, 6, 8):
        x = np.arange(rows * 3, dtype="float32").reshape(rows, 3) % 7
        for i in ([0, -1], [1, 4], [5, 0], [0, -6]):
            yield {"x": x, "i": np.array(i)}


def convert(path):
    return fx_trt.convert(path, (torch.ones(4, 3), torch.tensor([0, 1])), RANGES)


SUM = "y = ReduceSum<keepdims = 0>(rows, first)"
GUARDED = {
    "data": f"rows = Gather(x, i) {SUM}",
    "elements": f"""j = Reshape(i, column) k = Expand(j, wide) rows = GatherElements(x, k) {SUM}""",
    "points": "a = GatherND(x, i) y = Add(a, start)",
    "scatter": f"j = Unsqueeze(i, first) v = Cast<to = 1>(first) rows = ScatterND(x, j, v) {SUM}",
    "positions": f"p = Range(zero, n, one) rows = Gather(table, p) {SUM}",
    "a constant into a dynamic axis": "y = Gather(x, two)",
    "a counter": loop("row = Gather(table, t)"),
    "a counter without a condition": loop(
        "row = Gather(table, t)", condition="", stop="go = Identity(yes)"
    ),
    "a counter plus one": loop("u = Add(t, one) row = Gather(x, u)", count="three"),
    "data in a loop": loop("j = Gather(i, t) row = Gather(table, j)", count="two"),
    "a search": loop(
        "row = Gather(x, t)",
        count="most",
        stop="top = ReduceMax<keepdims = 0>(total) go = Less(top, ten)",
    ),
    "a size in a branch": branch("a = Gather(table, n)"),
    "a constant in a branch": branch("a = Gather(x, three)"),
    "a branch in a loop": loop(branch("a = Gather(table, t)", result="row")),
    "a loop in a branch": branch(loop("row = Gather(table, t)", result="a")),
    "a result named as in its branches": f"""many = Greater(n, two)
        p = If(many) <
            then_branch = first () => (int64[2] p) {{ p = Identity(i) }},
            else_branch = second () => (int64[2] p) {{ p = Identity(column) }}
        >
        rows = Gather(table, p) {SUM}""",
    "one coordinate of two": """q = Range(zero, n, one) p = Sub(q, one)
        end = Add(first, back) a = Unsqueeze(p, end) points = Concat<axis = 1>(a, a)
        picked = GatherND(x, points) total = ReduceSum(picked) y = Add(total, start)""",
    "a flattened table": """flat = Flatten<axis = 2>(x) p = Mul(n, two) q = Add(p, two)
        a = Gather(flat, q) y = Add(a, start)""",
    "a scan": """y = Scan<num_scan_inputs = 1,
        body = b (float[3] sum, int64 j) => (float[3] total) {
        row = Gather(x, j) total = Add(sum, row) }>(start, i)""",
}


@pytest.mark.parametrize("name", GUARDED)
def test_the_network_gives_nan_exactly_where_onnx_runtime_raises(name, tmp_path):
    path = write(tmp_path, graph(GUARDED[name]))
    x = torch.ones(4, 3) * 3
    network = fx_trt.convert(path, (x, torch.tensor([0, 1])), RANGES)
    assert network.output_names == ("y",)
    assert network.build()
    assert 0 < compare(path, network, feeds()) < 24


@pytest.mark.parametrize(
    "body",
    [
        loop("row = Gather(x, t)"),
        loop("row = Gather(table, t)", count="five"),
        "y = Gather(x, zero)",
        "last = Sub(n, one) y = Gather(x, last)",
        f"p = Range(zero, n, one) rows = Gather(x, p) {SUM}",
        f"p = ArgMax<axis = 1, keepdims = 0>(x) rows = Gather(table, p) {SUM}",
        f"p = Clip(i, zero, four) rows = Gather(table, p) {SUM}",
        f"p = Mod(i, n) rows = Gather(x, p) {SUM}",
        f"b = Less(i, one) p = Cast<to = 7>(b) rows = Gather(table, p) {SUM}",
    ],
)
def test_indices_that_are_always_valid_need_no_guard(body, tmp_path):
    path = write(tmp_path, graph(body))
    network = convert(path)
    assert not is_guarded(network)
    assert compare(path, network, feeds()) == 0


STEPS = [
    *(f"{op}(@, {other})" for op in ("Add", "Sub", "Min", "Max") for other in ("one", "four", "n")),
    *("Mod(@, n)", "Mod(@, five)", "Clip(@, zero, four)", "Clip(@, one, n)", "Clip(@, , two)"),
    *(f"{op}(@, {other})" for op in ("Mul", "Div", "Mod") for other in ("two", "back", "n")),
    *("Neg(@)", "Sub(n, @)", "Clip(@, four, one)", "Clip(@, back)", "Mod<fmod = 1>(@, five)"),
    *("Concat<axis = 0>(@, wide)", "Less(@, one); Where($, five, @)"),
    *(f"Cast<to = {kind}>(@); Cast<to = 7>($)" for kind in (1, 6, 9)),
    "Mul(@, huge); Cast<to = 6>($); Cast<to = 7>($)",
]


SOURCES = [
    "Identity(i)",
    "Shape(x)",
    "Range(zero, n, one)",
    "Range(n, back, back)",
    "ArgMax<axis = 1, keepdims = 0>(x)",
    "Unsqueeze(t, first)",
]


@given(
    st.sampled_from(SOURCES),
    st.lists(st.sampled_from(STEPS), max_size=3),
    st.sampled_from(["x", "table"]),
)
def test_no_proof_is_wrong(tmp_path_factory, source, steps, table):
    """In a step, `@` is the result of the step before, and `$` that of the node before."""
    lines = [source]
    for step in steps:
        for node in step.replace("@", f"p{len(lines) - 1}").split(";"):
            lines.append(node.replace("$", f"p{len(lines) - 1}"))
    body = " ".join(f"p{n} = {line}" for n, line in enumerate(lines))
    body += f" rows = Gather({table}, p{len(lines) - 1}) {SUM}"
    if "(t," in source:
        body = loop(body.replace("y = ReduceSum", "row = ReduceSum"))
    path = write(tmp_path_factory.mktemp("proof"), graph(body))
    compare(path, fx_trt.convert(path, dynamic_shapes=RANGES, verify=False), feeds())


def test_the_positions_of_a_rotary_embedding(tmp_path):
    text = """(float[1, 1, 2, 6] x, int64[1, 2] i) => (float[1, 1, 2, 6] y) {
        y = RotaryEmbedding(x, table, table, i)
    }"""
    network = fx_trt.convert(write(tmp_path, text, opset=23), verify=False)
    x = torch.ones(1, 1, 2, 6)
    assert bare(network, x=x, i=torch.tensor([[0, 4]]))["y"].isfinite().all()
    assert bare(network, x=x, i=torch.tensor([[0, 5]]))["y"].isnan().all()


def test_a_write_beyond_the_end_of_a_cache(tmp_path):
    text = """(float[1, 1, 5, 8] cache, float[1, 1, 2, 8] x, int64[1] i)
        => (float[1, 1, 5, 8] new, float[1, 1, 5, 8] y) {
        new = TensorScatter(cache, x, i)
        y = Neg(new)
    }"""
    network = fx_trt.convert(write(tmp_path, text, opset=24), verify=False)
    assert network.build()
    feed = {"cache": torch.zeros(1, 1, 5, 8), "x": torch.ones(1, 1, 2, 8)}
    assert bare(network, **feed, i=torch.tensor([3]))["y"][0, 0, :, 0].tolist() == [0, 0, 0, -1, -1]
    assert bare(network, **feed, i=torch.tensor([4]))["y"].isnan().all()


def test_a_lookup_in_a_local_function(tmp_path):
    function = '<domain: "mine", opset_import: ["": 19]> Pick (a, b) => (c) { c = Gather(a, b) }'
    path = write(tmp_path, graph(f"rows = mine.Pick(x, i) {SUM}") + function)
    assert compare(path, convert(path), feeds())


def test_an_argmax_into_a_palette_may_give_bytes(tmp_path):
    body = "p = ArgMax<axis = 1, keepdims = 0>(x) c = Gather(palette, p) f = Cast<to = 1>(c)"
    path = write(tmp_path, graph(f"{body} y = Cast<to = 2>(f)", "uint8[n, 3] y"))
    assert compare(path, convert(path), feeds()) == 0


@pytest.mark.parametrize("outputs", ["bool[3] y", "bool[3] y, float[3] a"])
@pytest.mark.parametrize(
    "body", ["[pick] a = Gather(table, n)", loop("[pick] row = Gather(table, t)", result="a")]
)
def test_a_lookup_is_refused_if_a_bool_output_depends_on_it(body, outputs, tmp_path):
    path = write(tmp_path, graph(f"{body} y = Less(a, ten)", outputs))
    report = fx_trt.check(path, dynamic_shapes=RANGES)
    assert [item.node for item in report.unsupported] == ["pick"]
    assert fx_trt.check(path, dynamic_shapes={"n": (1, 4)}).ok


def test_a_bool_output_that_does_not_depend_on_the_lookup(tmp_path):
    text = graph("y = Gather(table, n) small = Less(x, ten)", "bool[n, 3] small, float[3] y")
    path = write(tmp_path, text)
    network = convert(path)
    assert network.output_names == ("small", "y")
    assert compare(path, network, feeds())


def test_a_constant_index_with_a_bool_output_rejects_an_axis_that_is_too_short(tmp_path):
    body = "both = Concat<axis = 0>(x, x) a = Gather(both, three) y = Less(a, ten)"
    path = write(tmp_path, graph(body, "bool[3] y"))
    network = fx_trt.convert(path, dynamic_shapes={"n": (2, 8)})
    assert network.build()
    assert compare(path, network, (feed for feed in feeds() if len(feed["x"]) > 1)) == 0
    network = fx_trt.convert(path, dynamic_shapes=RANGES, verify=False)
    with pytest.raises(fx_trt.InputError, match="out of range at these sizes"):
        network.evaluate(torch.ones(1, 3), torch.tensor([0, 1]))


def assign_a_column(x):
    y = x.clone()
    y[:, 0] = 1.0
    return y > 2


@pytest.mark.filterwarnings("ignore")  # TorchScript's exporter is deprecated.
@pytest.mark.parametrize(
    "function", [assign_a_column, lambda x: x[torch.arange(x.shape[0]), x.argmax(1)] > 5]
)
def test_exported_indexing_by_two_axes_may_give_bools(function, tmp_path):
    path, axes = str(tmp_path / "m.onnx"), {"x": {0: "n"}}
    names = {"input_names": ["x"], "output_names": ["y"]}
    example = (torch.ones(4, 3),)
    torch.onnx.export(Fn(function), example, path, dynamic_axes=axes, dynamo=False, **names)
    network = fx_trt.convert(path, dynamic_shapes=RANGES)
    assert compare(path, network, ({"x": feed["x"]} for feed in feeds())) == 0


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.Linear(3, 3)
        self.positions = torch.nn.Parameter(torch.randn(5, 3))

    def forward(self, x):
        state = torch.zeros(3)
        for t in range(x.size(0)):
            state = torch.tanh(self.cell(state) + x[t] + self.positions[t])
        return state


@pytest.mark.filterwarnings("ignore")  # TorchScript and its exporter are deprecated.
def test_a_scripted_cell_over_time_steps(tmp_path):
    path, axes = str(tmp_path / "m.onnx"), {"x": {0: "n"}}
    names = {"input_names": ["x"], "output_names": ["y"]}
    model = torch.jit.script(Scripted())
    torch.onnx.export(model, (torch.ones(4, 3),), path, dynamic_axes=axes, dynamo=False, **names)
    assert not is_guarded(fx_trt.convert(path, dynamic_shapes={"n": (1, 5)}))
    network = fx_trt.convert(path, dynamic_shapes=RANGES)
    assert network.build()
    assert compare(path, network, ({"x": feed["x"]} for feed in feeds())) == 8
