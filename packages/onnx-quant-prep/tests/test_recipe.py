"""Saving a decision and repeating it."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from builders import conv_net, digest, fragile, mlp, normal, op_types, parse, sqnr
from onnx import numpy_helper

from onnx_quant_prep import InputError, TargetNotMetError, quantize
from onnx_quant_prep.io.earlier_results import is_sealed

FROZEN = Path(__file__).parent / "frozen"
X = normal(64, 64)


@pytest.mark.parametrize("format", ["integer", "qdq"])
@pytest.mark.parametrize(
    ("model", "x"),
    [(fragile(), normal(64, 48)), (conv_net(), normal(32, 16, 8, 8))],
    ids=["dense", "conv"],
)
def test_a_recipe_repeats_the_model_byte_for_byte(model, x, format, tmp_path, capsys):
    first = quantize(model, x, min_sqnr=25, format=format, save_recipe=tmp_path / "r.json")
    blind = quantize(model, recipe=tmp_path / "r.json")
    checked = quantize(model, x, recipe=tmp_path / "r.json", progress=True)
    assert len({r.model.SerializeToString() for r in (first, blind, checked)}) == 1
    assert (blind.sqnr, blind.speedup, blind.float_nodes) == ({}, None, first.float_nodes)
    assert checked.sqnr == first.sqnr
    assert "Ranking" not in capsys.readouterr().err


@pytest.fixture
def recipe(tmp_path):
    quantize(mlp(), X).save_recipe(tmp_path / "r.json")
    return tmp_path / "r.json"


def edit(path, change):
    document = json.loads(path.read_bytes())
    change(document)
    path.write_text(json.dumps(document), "utf-8-sig")


def test_retrained_weights_are_calibrated_afresh(recipe):
    with pytest.raises(InputError, match=r"other weights\. Give samples"):
        quantize(mlp(seed=1), recipe=recipe)
    result = quantize(mlp(seed=1), X, recipe=recipe)
    assert sqnr(mlp(seed=1), result.model, x=normal(8, 64)) > 30
    assert "calibrated afresh" in str(result)


def test_a_recipe_that_misses_the_target(recipe):
    with pytest.raises(TargetNotMetError, match="by this recipe"):
        quantize(mlp(), X, recipe=recipe, min_sqnr=50)


def test_a_recipe_edited_by_hand(recipe):
    edit(recipe, lambda r: r["nodes"].pop("first"))
    edit(recipe, lambda r: r.update(version="1", format=" Integer "))
    assert quantize(mlp(), recipe=recipe).float_nodes == {"first": "not in the recipe"}
    edit(recipe, lambda r: r["nodes"].update(first={"mode": "static", "alpha": 0.7}))
    assert quantize(mlp(), X, recipe=recipe).quantized_nodes["first"] == "static, α=0.7"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: r.update(version=7), "version 7.*Upgrade"),
        (lambda r: r.pop("version"), "version None.*Set it to 6"),
        (lambda r: r.update(min_sqnr="N/A"), "'min_sqnr' is 'N/A', not a finite number"),
        (lambda r: r.pop("kind"), "is not a recipe"),
        (lambda r: r.pop("format"), "'format' is missing"),
        (lambda r: r.update(nodes={}), "quantizes no node"),
        (lambda r: r.update(nodes=[]), "damaged"),
        (lambda r: r["nodes"].update(frist=r["nodes"].pop("first")), "Did you mean 'first'"),
        (lambda r: r["nodes"]["first"].update(mode="int4"), "in node 'first': 'mode' is 'int4'"),
        (lambda r: r["nodes"]["first"].update(mode="int8"), "does not apply to 'first'"),
        (lambda r: r["nodes"]["first"].update(mode="dynamic"), "depend on its batch"),
        (lambda r: r["nodes"]["first"].update(zero_point=0), "from 1 to 254"),
        (lambda r: r.update(rewrites=[{"kind": "fuse"}]), "in its rewrites: 'kind' is 'fuse'"),
        (lambda r: r["nodes"]["first"].update(alpah=1), "did you mean 'alpha'"),
        (lambda r: r["nodes"]["first"].update(mean="AAAAAA=="), "does not match its checksum"),
        (lambda r: r["nodes"]["first"].update(float_channels=[1, 1]), "distinct whole numbers"),
        (lambda r: r["nodes"]["first"].update(float_channels=[64]), "no channels of a MatMul"),
        (lambda r: r["nodes"]["first"].update(divisor="!"), "damaged in node 'first'"),
    ],
)
def test_damaged_recipes(recipe, change, message):
    edit(recipe, change)
    with pytest.raises(InputError, match=message):
        quantize(mlp(), recipe=recipe)


def test_options_that_contradict_a_recipe(recipe):
    with pytest.raises(InputError, match="a recipe fixes"):
        quantize(mlp(), recipe=recipe, format="qdq")
    with pytest.raises(InputError, match="needs samples"):
        quantize(mlp(), recipe=recipe, min_sqnr=30)


def frozen_model():
    """One node for each mode. Its weights are exact, so they never change with NumPy."""

    def pattern(*shape):
        steps = np.arange(np.prod(shape)) ** 2 % 101 - 50
        return (steps.reshape(shape) / 256).astype(np.float32)

    return parse(
        """(int64[n, 32, 4] ids) => (float[n, 32, 32] y) {
            words = Gather(table, ids)
            places = Gather(other, ids)
            sum = Add(words, places)
            conv = Conv(sum, kernel)
            relu = Relu(conv)
            narrow = Conv(relu, second_kernel)
            flat = Flatten<axis = 2>(narrow)
            dynamic = MatMul(flat, w1)
            rowwise = MatMul(dynamic, w2)
            static = MatMul(rowwise, w3)
            y = Reshape(static, shape)
        }""",
        table=pattern(40, 16),
        other=pattern(41, 16),
        kernel=pattern(24, 32, 2, 2),
        second_kernel=pattern(32, 24, 2, 2),
        w1=pattern(28, 33),
        w2=pattern(33, 34),
        w3=pattern(34, 32),
        shape=np.array([-1, 32, 32]),
    )


def test_the_frozen_recipe():
    result = quantize(frozen_model(), recipe=FROZEN / "recipe-v1.json")
    assert result.quantized_nodes == {
        **{"words": "int8", "places": "float16", "conv": "static, α=0.5", "narrow": "dynamic"},
        **{"dynamic": "dynamic, α=0.8", "rowwise": "per-row", "static": "static, α=0.5"},
    }
    assert op_types(result.model)["conv"] == "QLinearConv"
    ids = np.arange(8 * 128).reshape(8, 32, 4) ** 2 % 37
    assert sqnr(frozen_model(), result.model, ids=ids) > 27


def test_the_frozen_recipe_with_float_channels():
    result = quantize(frozen_model(), recipe=FROZEN / "recipe-v1-float-channels.json")
    assert result.quantized_nodes == {"dynamic": "dynamic, 2 float channels"}
    assert [0, 27] in [numpy_helper.to_array(t).tolist() for t in result.model.graph.initializer]
    ids = np.arange(8 * 128).reshape(8, 32, 4) ** 2 % 37
    assert sqnr(frozen_model(), result.model, ids=ids) > 35


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("v1", "26aa501a40bbb58f"),
        ("v1-float-channels", "fb6dc0c5aaa631cb"),
        ("v2", "16b285b9b3d2817f"),
    ],
)
def test_a_frozen_recipe_gives_the_model_that_its_release_gave(name, expected, tmp_path):
    result = quantize(frozen_model(), recipe=FROZEN / f"recipe-{name}.json")
    assert digest(result.model) == expected
    assert ("no checksum" in str(result)) == name.startswith("v1")
    result.save_recipe(tmp_path / "again.json")
    assert quantize(frozen_model(), recipe=tmp_path / "again.json").model == result.model


@pytest.mark.parametrize("key", ["divisor", "output_reach", "spread", "loadings"])
def test_one_flipped_bit_of_a_calibration_is_refused(key, tmp_path):
    def flip(document):
        entry = next(each for each in document["nodes"].values() if key in each)
        raw = bytearray(base64.b64decode(entry[key]))
        raw[0] ^= 1
        entry[key] = base64.b64encode(raw).decode()

    edit(path := Path(shutil.copy(FROZEN / "recipe-v2.json", tmp_path)), flip)
    with pytest.raises(InputError, match="does not match its checksum"):
        quantize(frozen_model(), recipe=path)


def test_a_recipe_keeps_its_whole_target(tmp_path):
    quantize(mlp(), X, min_cosine=0.99, outputs=["y"], save_recipe=tmp_path / "r.json")
    edit(tmp_path / "r.json", lambda r: r.update(min_cosine=0.9999999))
    with pytest.raises(TargetNotMetError, match=r"cosine.*by this recipe"):
        quantize(mlp(), X, recipe=tmp_path / "r.json")


def test_a_recipe_knows_other_float16_weights(tmp_path):
    text = "(float16[n, 64] x) => (float16[n, 96] y) { y = MatMul(x, w) }"
    first, second = (parse(text, w=normal(64, 96, seed=seed).astype("f2")) for seed in (0, 1))
    result = quantize(first, X, save_recipe=tmp_path / "r.json")
    assert quantize(first, recipe=tmp_path / "r.json").model == result.model
    with pytest.raises(InputError, match="other weights"):
        quantize(second, recipe=tmp_path / "r.json")


def pooled_model():
    steps = np.arange(16 * 8 * 9) ** 2 % 101 - 50
    return parse(
        """(float[n, 8, 8, 8] x) => (float[n, 16, 3, 3] y) {
            c = Conv(x, w)  r = Relu(c)  y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
        }""",
        w=(steps.reshape(16, 8, 3, 3) / 256).astype(np.float32),
    )


def test_the_frozen_recipe_with_an_integer_pool():
    result = quantize(pooled_model(), recipe=FROZEN / "recipe-v3-integer-pool.json")
    assert digest(result.model) == "82765eeea980d5d0"
    assert sqnr(pooled_model(), result.model, x=normal(8, 8, 8, 8)) > 30


def test_the_frozen_recipe_with_guards(tmp_path):
    frozen = Path(shutil.copy(FROZEN / "recipe-v4.json", tmp_path))
    result = quantize(pooled_model(), recipe=frozen)
    assert digest(result.model) == "c4e60f9f492d9c0b"
    assert sqnr(pooled_model(), result.model, x=normal(8, 8, 8, 8) * 10) > 30
    assert is_sealed(frozen)


def test_the_frozen_qdq_recipe_of_version_4(tmp_path):
    result = quantize(pooled_model(), recipe=FROZEN / "recipe-v4-qdq.json")
    assert digest(result.model) == "d4f8c25c3955c80d"
    result.save_recipe(tmp_path / "again.json")
    assert quantize(pooled_model(), recipe=tmp_path / "again.json").model == result.model


def test_the_frozen_recipe_that_checks_every_grid():
    result = quantize(pooled_model(), recipe=FROZEN / "recipe-v5.json")
    assert digest(result.model) == "4a6a59e32ec40779"
    assert sqnr(pooled_model(), result.model, x=normal(8, 8, 8, 8) * 10) > 30


def test_the_frozen_recipe_with_positive_axes(tmp_path):
    def axes(model):
        stored = {t.name: numpy_helper.to_array(t).tolist() for t in model.graph.initializer}
        return [stored[node.input[1]] for node in model.graph.node if node.op_type == "ReduceMax"]

    path = Path(shutil.copy(FROZEN / "recipe-v6.json", tmp_path))
    model = quantize(frozen_model(), recipe=path).model
    assert digest(model) == "6f8a661ce71de407"
    assert [-1] not in axes(model)
    edit(path, lambda recipe: (recipe.update(version=5), recipe.pop("positive_axes")))
    assert [-1] in axes(quantize(frozen_model(), recipe=path).model)


@pytest.mark.parametrize("name", ["v3-integer-pool", "v4", "v4-qdq"])
def test_an_earlier_recipe_can_be_given_the_checks(name, tmp_path):
    path = Path(shutil.copy(FROZEN / f"recipe-{name}.json", tmp_path))
    assert '"every_grid": true' in str(quantize(pooled_model(), recipe=path).notes)
    edit(path, lambda recipe: recipe.update(guarded=True, every_grid=True))
    checked = quantize(pooled_model(), recipe=path)
    assert not checked.notes
    assert sqnr(pooled_model(), checked.model, x=normal(8, 8, 8, 8) * 10) > 30
