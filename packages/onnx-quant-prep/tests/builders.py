"""Small models for the tests, and a measure of fidelity that shares no code with the package."""

import hashlib
import json

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def weight(*shape, seed=0):
    fan_in = shape[0] if len(shape) == 2 else np.prod(shape[1:])
    return normal(*shape, seed=seed + 100) / np.float32(np.sqrt(fan_in))


def parse(text, opset=18, **constants):
    """A model from ONNX's text syntax. An unnamed node takes the name of its first output."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    if "com.microsoft" not in text:
        header = f'<ir_version: 10, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(f"{header}\nmodel {text}")
    for name, value in constants.items():
        value = np.float32(value) if isinstance(value, float) else value
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    for node in nodes(model):
        node.name = node.name or node.output[0]
    return model


def nodes(model):
    graphs, found = [model.graph], []
    for graph in graphs:
        found += graph.node
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    return found


def op_types(model):
    return {node.name: node.op_type for node in nodes(model)}


def mlp(opset=18, seed=0):
    return parse(
        """(float[batch, 64] x) => (float[batch, 16] y) {
            [first] a = MatMul(x, w1)
            [first_bias] b = Add(a, b1)
            c = Relu(b)
            [second] d = Gemm<transB = 1>(c, w2, b2)
            e = Relu(d)
            [third] y = MatMul(e, w3)
        }""",
        opset,
        w1=weight(64, 96, seed=seed),
        b1=normal(96) / 10,
        w2=weight(96, 80, seed=seed).T,
        b2=normal(80) / 10,
        w3=weight(80, 16, seed=seed),
    )


def fragile():
    """`cancel` subtracts nearly equal numbers, so rounding it ruins the output."""
    half = weight(48, 48)
    return parse(
        """(float[batch, 48] x) => (float[batch, 48] y) {
            twin = Concat<axis = 1>(x, x)
            [cancel] a = MatMul(twin, w1)
            [robust] b = MatMul(a, w2)
            [sturdy] y = MatMul(b, w3)
        }""",
        w1=np.concatenate([half * 100 + weight(48, 48, seed=1), half * -100]),
        w2=weight(48, 48, seed=2),
        w3=weight(48, 48, seed=3),
    )


def conv_net(opset=18):
    return parse(
        """(float[batch, 16, height, width] x) => (float[batch, 16, height, width] y) {
            [one] a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
            b = Relu(a)
            [two] c = Conv<pads = [1, 1, 1, 1]>(b, w2)
            y = Add(c, x)
        }""",
        opset,
        w1=weight(24, 16, 3, 3),
        b1=normal(24) / 10,
        w2=weight(16, 24, 3, 3),
    )


def resnet(relu=True, seed=0):
    """The first block adds two Convs, and the second adds one to the first's result."""
    loud = np.geomspace(0.1, 3, 32, dtype=np.float32)[:, None, None, None]
    first, second = ("c", "h") if relu else ("d", "i")
    return parse(
        f"""(float[n, 16, 6, 6] x) => (float[n, 32, 6, 6] y) {{
            [branch] a = Conv<pads = [1, 1, 1, 1]>(x, wa)
            [shortcut] b = Conv(x, wb, bias)
            [first] {first} = Add(a, b)
            {"d = Relu(c)" * relu}
            [inner] e = Conv(d, we)
            f = Relu(e)
            [outer] g = Conv<pads = [1, 1, 1, 1]>(f, wg)
            [second] {second} = Add(g, d)
            {"[last] i = Relu(h)" * relu}
            [head] y = Conv(i, wy)
        }}""",
        wa=weight(32, 16, 3, 3, seed=seed) * loud,
        wb=weight(32, 16, 1, 1, seed=1) * loud,
        bias=normal(32) * loud.ravel() / 4,
        we=weight(32, 32, 1, 1, seed=2) / loud.reshape(1, -1, 1, 1),
        wg=weight(32, 32, 3, 3, seed=3) * loud,
        wy=weight(32, 32, 1, 1, seed=4) / loud.reshape(1, -1, 1, 1),
    )


def control_flow():
    """Both branches call their weight `w` and their result `r`. The Loop is inside one."""
    model = parse(
        """(float[batch, 48] x, bool flag) => (float[batch, 48] y) {
            y = If(flag) <
                then_branch = yes () => (float[batch, 48] r) {
                    [in_then] start = MatMul(x, w)
                    r, trace = Loop(steps, "", start) <
                        body = each (int64 i, bool go, float[batch, 48] h)
                            => (bool more, float[batch, 48] next, float[batch, 48] seen) {
                            more = Identity(go)
                            [in_loop] product = MatMul(h, recurrent)
                            next = Tanh(product)
                            seen = Identity(next)
                        }
                    >
                },
                else_branch = no () => (float[batch, 48] r) { [in_else] r = MatMul(x, w) }
            >
        }""",
        steps=np.int64(3),
        recurrent=weight(48, 48),
    )
    for seed, branch in enumerate(model.graph.node[0].attribute, 1):
        branch.g.initializer.append(numpy_helper.from_array(weight(48, 48, seed=seed), "w"))
    return model


def run(model, **feed):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options).run(None, feed)


def kernels(model, folder):
    """The operators that ONNX Runtime runs in the main graph, after its own fusions."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "fused.onnx"), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return [node.op_type for node in onnx.load(folder / "fused.onnx").graph.node]


def decibels(expected, actual):
    expected = np.asarray(expected, np.float64)
    return 10 * np.log10(np.square(expected).sum() / (np.square(expected - actual).sum() + 1e-300))


def sqnr(original, quantized, **feed):
    return min(map(decibels, run(original, **feed), run(quantized, **feed)))


def digest(model):
    """Of the nodes, their wiring and the integer weights. Float sums may differ by CPU."""
    wiring = [(n.name, n.op_type, list(n.input), list(n.output)) for n in model.graph.node]
    arrays = sorted((t.name, numpy_helper.to_array(t)) for t in model.graph.initializer)
    weights = [(name, a.shape, a.tolist() if a.dtype.itemsize < 4 else None) for name, a in arrays]
    return hashlib.sha256(repr((wiring, weights)).encode()).hexdigest()[:16]


def weights_digest(model):
    """Of the integer weights alone."""
    arrays = map(numpy_helper.to_array, model.graph.initializer)
    weights = sorted(a.tobytes() for a in arrays if a.dtype.itemsize < 4 and a.ndim > 1)
    return hashlib.sha256(b"".join(weights)).hexdigest()[:16]


def assert_keeps_choices(model, recipe, folder):
    """Only how a node's input gets its grid may change, and only where that was not safe."""
    from onnx_quant_prep import quantize

    quantize(model, recipe=recipe, save_recipe=folder / "again.json")
    old, new = (json.loads(path.read_bytes()) for path in (recipe, folder / "again.json"))
    renewed = {"version", "seal", "batch_independent", "every_grid"}
    for key in old.keys() - renewed - {"nodes", "float"}:
        assert new[key] == old[key], key
    assert new["float"].items() >= old["float"].items()
    assert new["nodes"].keys() == old["nodes"].keys()
    for name, before in old["nodes"].items():
        after = new["nodes"][name]
        if changed := {key for key in before if after.get(key) != before[key]}:
            assert before["mode"] in ("static", "dynamic")
            assert after["mode"] in ("per-row", "weight-only")
            grids = {"input_range", "output_reach", "integer_sum", "integer_pool"}
            assert changed <= {"mode", "checksum", *grids}


def with_stored_grids(recipe, folder, **changes):
    """A copy of an earlier recipe that is applied as it stands, with no migration."""
    document = json.loads(recipe.read_bytes()) | {"every_grid": True} | changes
    (folder / "stored.json").write_text(json.dumps(document))
    return folder / "stored.json"


def assert_standard(model):
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in nodes(model)} == {""}


def forced(
    model, feeds, mode, alpha=None, format="integer", assume_vnni=False, floats=0, **switches
):
    """Every node of the model in one mode, with no search."""

    from onnx_quant_prep.calibrate.options import Fitter
    from onnx_quant_prep.calibrate.smoothing import Setting
    from onnx_quant_prep.calibrate.stages import StagedModel
    from onnx_quant_prep.calibrate.statistics import calibrate
    from onnx_quant_prep.rewrite import rewrite
    from onnx_quant_prep.rewrite.scheme import OutputFormat
    from onnx_quant_prep.select.candidates import find_candidates

    switches = {"batch_independent": mode != "dynamic"} | switches
    output_format = OutputFormat(format, assume_vnni, **switches)
    light = prepared(model, output_format.opset)
    found = find_candidates(light)
    assert found.groups
    assert not found.skipped
    calibration = calibrate(StagedModel(light, found.nodes), found.nodes, feeds)
    fitter = Fitter(found.nodes, calibration, output_format)
    plan = {node.name: fitter.scheme(node, mode, Setting(alpha, floats)) for node in found.nodes}
    result = rewrite(light, found.nodes, plan, output_format).to_proto()
    if format != "ort":
        assert_standard(result)
    return result


def prepared(model, opset=11):
    from onnx_quant_prep.model.loading import load
    from onnx_quant_prep.model.preparing import lift_weights, raise_opset

    return raise_opset(lift_weights(load(model).model), opset)
