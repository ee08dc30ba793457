"""Saving a decision and repeating it."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from builders import (
    assert_keeps_choices,
    conv_net,
    decibels,
    digest,
    fragile,
    mlp,
    normal,
    op_types,
    parse,
    run,
    sqnr,
    weight,
    weights_digest,
    with_stored_grids,
)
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
    edit(recipe, lambda r: r.update(version=7))
    assert quantize(mlp(), X, recipe=recipe).quantized_nodes["first"] == "static, α=0.7"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: r.update(version=8), "version 8.*Upgrade"),
        (lambda r: r.pop("version"), "version None.*Set it to 7"),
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
        **{"words": "int8", "places": "float16"},
        **{"conv": "weight-only, α=0.5", "narrow": "weight-only"},
        **{"dynamic": "per-row, α=0.8", "rowwise": "per-row", "static": "per-row, α=0.5"},
    }
    ids = np.arange(8 * 128).reshape(8, 32, 4) ** 2 % 37
    assert sqnr(frozen_model(), result.model, ids=ids) > 27


def test_the_frozen_recipe_with_float_channels():
    result = quantize(frozen_model(), recipe=FROZEN / "recipe-v1-float-channels.json")
    assert result.quantized_nodes == {"dynamic": "per-row, 2 float channels"}
    assert [0, 27] in [numpy_helper.to_array(t).tolist() for t in result.model.graph.initializer]
    ids = np.arange(8 * 128).reshape(8, 32, 4) ** 2 % 37
    assert sqnr(frozen_model(), result.model, ids=ids) > 35


@pytest.mark.parametrize(
    ("name", "weights", "sqnr_then"),
    [
        ("v1", "7bf88617f073fbcb", 34.2),
        ("v1-float-channels", "5d6898baa6ce197c", 40.3),
        ("v2", "32bd651cf81c6a6f", 29.1),
    ],
)
def test_a_migrated_recipe_keeps_its_weights_and_its_accuracy(name, weights, sqnr_then, tmp_path):
    """The figures are those of the model that the file's own release gave."""
    path = FROZEN / f"recipe-{name}.json"
    result = quantize(frozen_model(), recipe=path)
    ids = np.arange(8 * 128).reshape(8, 32, 4) ** 2 % 37
    assert sqnr(frozen_model(), result.model, ids=ids) > sqnr_then - 0.5
    assert ("no checksum" in str(result)) == name.startswith("v1")
    result.save_recipe(tmp_path / "again.json")
    assert quantize(frozen_model(), recipe=tmp_path / "again.json").model == result.model
    if name != "v2":  # Its rows were always independent.
        result = quantize(frozen_model(), recipe=path, batch_independent=False)
        assert result.quantized_nodes["dynamic"].startswith("dynamic")
    stored = quantize(frozen_model(), recipe=with_stored_grids(path, tmp_path))
    assert weights_digest(stored.model) == weights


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


@pytest.mark.parametrize(
    ("name", "weights", "sqnr_then"),
    [
        ("v3-integer-pool", "16b61205d895bd2c", 38.6),
        ("v4", "16b61205d895bd2c", 38.7),
        ("v4-qdq", "d954da1e24a93491", 39.6),
        ("v5", "16b61205d895bd2c", 37.4),
    ],
)
def test_a_frozen_static_grid_takes_rows_of_any_size(name, weights, sqnr_then, tmp_path):
    path = FROZEN / f"recipe-{name}.json"
    result = quantize(pooled_model(), recipe=path)
    stored = quantize(pooled_model(), recipe=with_stored_grids(path, tmp_path, guarded=True))
    assert weights_digest(stored.model) == weights
    assert ("earlier version" in str(result)) == (name != "v5")
    assert is_sealed(path) == (name != "v3-integer-pool")
    for size in 0.01, 1, 3, 10:
        x = normal(8, 8, 8, 8) * size
        for each in result, stored:
            assert sqnr(pooled_model(), each.model, x=x) > sqnr_then - 0.5
    result.save_recipe(tmp_path / "again.json")
    assert quantize(pooled_model(), recipe=tmp_path / "again.json").model == result.model


def test_the_frozen_recipe_with_positive_axes(tmp_path):
    def axes(model):
        stored = {t.name: numpy_helper.to_array(t).tolist() for t in model.graph.initializer}
        return [stored[node.input[1]] for node in model.graph.node if node.op_type == "ReduceMax"]

    path = Path(shutil.copy(FROZEN / "recipe-v6.json", tmp_path))
    model = quantize(frozen_model(), recipe=path).model
    assert weights_digest(model) == "00fa0677dff1b71c"
    assert [-1] not in axes(model)
    edit(path, lambda recipe: (recipe.update(version=5), recipe.pop("positive_axes")))
    assert [-1] in axes(quantize(frozen_model(), recipe=path).model)


@pytest.mark.parametrize(
    ("build", "names"),
    [
        (frozen_model, ["v1", "v1-float-channels", "v2", "v6", "v7"]),
        (pooled_model, ["v3-integer-pool", "v4", "v4-qdq", "v5"]),
    ],
)
def test_frozen_recipes_keep_their_choices(build, names, tmp_path):
    for name in names:
        assert_keeps_choices(build(), FROZEN / f"recipe-{name}.json", tmp_path)


def test_the_frozen_recipe_with_own_zero_points():
    model = quantize(frozen_model(), recipe=FROZEN / "recipe-v7.json").model
    assert digest(model) == "8977afa03738465b"


def earlier_recipe(path, model, x, mode, **entry):
    """One of version 2, with all nodes in one mode, and the model that it used to give."""
    quantize(model, x, min_sqnr=10, save_recipe=path)
    weighted = (node for node in model.graph.node if node.op_type in ("MatMul", "Gemm", "Conv"))
    nodes = {node.name: {"mode": mode} | entry for node in weighted}
    edit(path, lambda r: r.update(nodes=nodes, guarded=False, batch_independent=False))
    earlier = quantize(model, x, recipe=path, save_recipe=path.with_name("earlier.json"))
    path = path.with_name("earlier.json")
    edit(path, lambda r: (r.update(version=2), r.pop("guarded"), r.pop("positive_axes")))
    return path, earlier.model


@pytest.mark.quick
@pytest.mark.parametrize("mode", ["static", "dynamic", "per-row"])
@pytest.mark.parametrize("shift", [0, 3, -3])
def test_a_migrated_product_is_as_accurate_and_right_for_each_row(mode, shift, tmp_path):
    """A shifted input is lopsided, so a symmetric grid would be coarser than the earlier one."""
    path, earlier = earlier_recipe(tmp_path / "r.json", mlp(), X + shift, mode)
    migrated = quantize(mlp(), recipe=path).model
    x = normal(64, 64, seed=1) + shift
    assert sqnr(mlp(), migrated, x=x) > sqnr(mlp(), earlier, x=x) - 0.5
    (usual,) = run(migrated, x=x)
    x[0] *= 1000
    x[1] = 0
    x[2, 5] = np.nan
    x[3, 5] = -np.inf
    (expected,), (actual,) = run(mlp(), x=x), run(migrated, x=x)
    assert decibels(expected[0], actual[0]) > 30
    assert decibels(expected[1], actual[1]) > 25
    assert not np.isfinite(actual[2:4]).any()
    np.testing.assert_array_equal(actual[4:], usual[4:])
    assert run(migrated, x=x[:0])[0].shape == (0, 16)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_migrated_dynamic_conv_has_independent_rows(groups, tmp_path):
    model = parse(
        f"(float[n, 32, 8] x) => (float[n, 64, 6] y) {{ [one] y = Conv<group = {groups}>(x, w) }}",
        w=weight(64, 32 // groups, 3),
    )
    x = normal(64, 32, 8)
    path, earlier = earlier_recipe(tmp_path / "r.json", model, x, "dynamic")
    migrated = quantize(model, recipe=path).model
    assert sqnr(model, migrated, x=x) >= sqnr(model, earlier, x=x)
    x[0] *= 1000
    assert min(map(decibels, run(model, x=x)[0], run(migrated, x=x)[0])) > 35


def test_a_migrated_conv_on_raw_pixels_is_right_for_patterns_that_the_samples_lack(tmp_path):
    model = parse(
        """(float[n, 3, 8, 8] x) => (float[n, 64, 4, 4] y) {
            [stem] a = Conv(x, w)  b = Relu(a)  [body] y = Conv(b, v)
        }""",
        w=np.float32([1, -1, 1, -1, 1]) * (1 + weight(32, 3, 5, 5)),
        v=weight(64, 32, 1, 1),
    )
    smooth = np.tile(normal(64, 3, 1, 1), (1, 1, 8, 8)) + normal(64, 3, 8, 8) / 10
    smooth += 3  # A dark image would be all zeros after the Relu, and take the fallback.
    path, _ = earlier_recipe(tmp_path / "r.json", model, smooth, "static")
    result = quantize(model, smooth, recipe=path)
    assert result.quantized_nodes == {"stem": "weight-only", "body": "static"}
    stripes = np.tile(np.float32([2, -2]), (1, 3, 8, 4))
    for x in stripes, np.ones_like(stripes), np.sign(normal(1, 3, 8, 8)):
        assert sqnr(model, result.model, x=x) > 25


def test_earlier_grids_never_send_ordinary_rows_to_the_fallback(tmp_path):
    path = FROZEN / "recipe-v4.json"
    blind = quantize(pooled_model(), recipe=path)
    assert "If" not in op_types(blind.model).values()
    assert "Give samples" in str(blind)
    x = normal(64, 8, 8, 8) * 3  # No such row fits the stored grid.
    widened = quantize(pooled_model(), x, recipe=path, save_recipe=tmp_path / "again.json")
    assert "QLinearConv" in op_types(widened.model).values()
    assert "do not fit" not in str(widened)
    assert quantize(pooled_model(), recipe=tmp_path / "again.json").model == widened.model
    # The stored grid meets this target only because every row takes the fallback.
    strict = quantize(pooled_model(), x, recipe=path, min_sqnr=widened.sqnr["y"] + 0.2)
    assert strict.model == blind.model
    assert "Search again" in str(strict)


def test_earlier_grids_stay_where_wider_ones_miss_the_target(tmp_path):
    path = FROZEN / "recipe-v4.json"
    x = normal(64, 8, 8, 8)
    widened = quantize(pooled_model(), x, recipe=path)
    strict = quantize(pooled_model(), x, recipe=path, min_sqnr=widened.sqnr["y"] + 0.2)
    stored = quantize(pooled_model(), recipe=with_stored_grids(path, tmp_path))
    assert digest(strict.model) == digest(stored.model)


@pytest.mark.parametrize("mode", ["static", "dynamic"])
@pytest.mark.parametrize("groups", [1, 4])
def test_a_conv_that_loses_its_grid_keeps_its_smoothing_and_correction(groups, mode, tmp_path):
    """The input's mean magnifies the rounding of the weights, and its channels differ in size."""
    sizes = np.float32([1, 100] * 16)[:, None]
    model = parse(
        f"(float[n, 32, 20] x) => (float[n, 32, 4] y) {{ [one] y = Conv<group = {groups}>(x, w) }}",
        w=weight(32, 32 // groups, 17) / sizes[: 32 // groups],
    )
    x = (normal(64, 32, 20) / 10 + 1) * sizes
    path, earlier = earlier_recipe(tmp_path / "r.json", model, x, mode, alpha=1)
    migrated = quantize(model, recipe=path)
    assert migrated.quantized_nodes == {"one": "weight-only, α=1"}
    assert sqnr(model, migrated.model, x=x) > sqnr(model, earlier, x=x)


def test_a_recipe_whose_checks_were_turned_off_stays_so(tmp_path):
    path = Path(shutil.copy(FROZEN / "recipe-v5.json", tmp_path))
    edit(path, lambda r: r.update(guarded=False))
    quantize(pooled_model(), recipe=path, save_recipe=tmp_path / "again.json")
    result = quantize(pooled_model(), recipe=tmp_path / "again.json")
    assert "If" not in op_types(result.model).values()
    assert '"guarded" to false' in str(result.notes)
