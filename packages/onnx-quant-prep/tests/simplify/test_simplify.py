"""The exact rewrites, on small transformers whose float outputs are the oracle."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from builders import (
    assert_keeps_choices,
    assert_standard,
    op_types,
    parse,
    prepared,
    run,
    sqnr,
    weight,
    weights_digest,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

from onnx_quant_prep import InputError, quantize
from onnx_quant_prep.simplify.padding import SkipPadding
from onnx_quant_prep.simplify.positions import ReadPositions
from onnx_quant_prep.simplify.simplifier import Simplifier

WIDTH = 32
LAYER = """
    q@ = MatMul(h@, wq@)  k@ = MatMul(h@, wk@)  v@ = MatMul(h@, wv@)
    whole@ = Shape(h@)  leading@ = Slice(whole@, zeros, twos)
    split@ = Concat<axis = 0>(leading@, heads)
    qh@ = Reshape(q@, split@)  kh@ = Reshape(k@, split@)  vh@ = Reshape(v@, split@)
    qt@ = Transpose<perm = [0, 2, 1, 3]>(qh@)
    kt@ = Transpose<perm = [0, 2, 3, 1]>(kh@)
    vt@ = Transpose<perm = [0, 2, 1, 3]>(vh@)
    scores@ = MatMul(qt@, kt@)  masked@ = Add(scores@, penalty)  p@ = Softmax<axis = -1>(masked@)
    context@ = MatMul(p@, vt@)  ct@ = Transpose<perm = [0, 2, 1, 3]>(context@)
    joined@ = Reshape(ct@, whole@)
    o@ = MatMul(joined@, wo@)  sum@ = Add(o@, h@)
    square@ = Mul(sum@, sum@)  power@ = ReduceMean<axes = [-1]>(square@)  size@ = Sqrt(power@)
    norm@ = Div(sum@, size@)
    up@ = MatMul(norm@, wu@)  biased@ = Add(up@, b@)  act@ = Relu(biased@)
    down@ = MatMul(act@, wd@)  h# = Add(down@, norm@)
"""
HEADS = {
    "first": "token = Gather<axis = 1>(h2, zero)  y = Tanh(token)",
    "last": "token = Gather<axis = 1>(h2, minus_one)  y = Tanh(token)",
    "third": "token = Slice(h2, twos, threes, ones)  y = Flatten(token)",
    "masked mean": """column = Reshape(real, as_column)  kept = Mul(h2, column)
        y = ReduceMean<axes = [1], keepdims = 0>(kept)""",
    "plain mean": "y = ReduceMean<axes = [1], keepdims = 0>(h2)",
    "tokens": "y = Identity(h2)",
}


def pattern(*shape, seed=0):
    """Exact values, which never change with NumPy."""
    steps = (np.arange(np.prod(shape)) + 7 * seed) ** 2 % 103 - 51
    return (steps.reshape(shape) / 256).astype(np.float32)


def transformer(head, opset=17, draw=weight, output_type="float"):
    layers = "".join(LAYER.replace("@", str(n)).replace("#", str(n + 1)) for n in range(2))
    shapes = {"wq": (WIDTH, WIDTH), "wk": (WIDTH, WIDTH), "wv": (WIDTH, WIDTH)}
    shapes |= {"wo": (WIDTH, WIDTH), "wu": (WIDTH, 64), "wd": (64, WIDTH)}
    weights = {
        f"{name}{n}": draw(*shape, seed=10 * n + seed)
        for seed, (name, shape) in enumerate(shapes.items())
        for n in range(2)
    }
    integers = {"zero": 0, "minus_one": -1, "zeros": [0], "ones": [1], "twos": [2], "threes": [3]}
    integers |= {"heads": [2, WIDTH // 2], "as_keys": [0, 1, 1, -1], "as_column": [0, 0, 1]}
    axes = "n, t, w" if head == "tokens" else "n, w"
    return parse(
        f"""(int64[n, t] ids, int64[n, t] mask) => ({output_type}[{axes}] y) {{
            h0 = Gather(table, ids)
            real = Cast<to = 1>(mask)  keys = Reshape(real, as_keys)  padded = Sub(one, keys)
            penalty = Mul(padded, lowest)
            {layers}
            {HEADS.get(head, head)}
        }}""",
        opset,
        **weights,
        **{name: np.array(value) for name, value in integers.items()},
        **{f"b{n}": pattern(64, seed=n) for n in range(2)},
        table=pattern(50, WIDTH) * 8,
        one=1.0,
        lowest=-1e30,
    )


def batch(seed, rows=8, tokens=12):
    rng = np.random.default_rng(seed)
    mask = np.arange(tokens) < rng.integers(3, tokens + 1, (rows, 1))
    return {"ids": rng.integers(1, 50, (rows, tokens)) * mask, "mask": mask.astype(np.int64)}


BATCHES = [batch(seed) for seed in range(12)]


@cache
def simplified(head, opset=17, allow_zeros=False):
    simplifier = Simplifier(BATCHES[:2], allow_zeros=allow_zeros, is_timed=False)
    return simplifier.simplify(prepared(transformer(head, opset)))


@pytest.mark.quick
@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize(
    ("head", "kinds"),
    [
        ("first", [ReadPositions, SkipPadding]),
        ("masked mean", [SkipPadding]),
        # These read padded positions for some masks, whether or not the samples have such masks.
        ("third", [ReadPositions]),
        ("last", [ReadPositions]),
        ("plain mean", []),
        ("tokens", []),
    ],
)
def test_a_rewrite_is_made_only_where_no_output_can_change(head, kinds, opset):
    found = simplified(head, opset)
    assert list(map(type, found.rewrites)) == kinds
    assert_standard(found.model.to_proto())


MASKS = st.integers(3, 9).flatmap(
    lambda tokens: st.lists(
        st.lists(st.integers(0, 1), min_size=tokens, max_size=tokens), min_size=1, max_size=5
    )
)


@settings(max_examples=60)
@given(head=st.sampled_from(["first", "last", "third", "masked mean"]), mask=MASKS)
def test_any_mask_gives_the_outputs_of_the_original(head, mask):
    mask = np.array(mask)
    feed = {"ids": np.random.default_rng(mask.sum()).integers(0, 50, mask.shape), "mask": mask}
    expected, actual = (
        run(model.to_proto(), **feed)[0]
        for model in (simplified(head).original, simplified(head).model)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_only_real_tokens_and_read_positions_reach_the_products():
    model = simplified("first").model.to_proto()
    for name in "up0", "k1", "q1", "up1":
        model.graph.output.add(name=name)
    _, early, keys, queries, late = run(model, **BATCHES[3])
    assert early.shape[:2] == keys.shape[:2] == (1, BATCHES[3]["mask"].sum())
    assert queries.shape[:2] == late.shape[:2] == (8, 1)


def test_an_infinite_token_stays_in_its_own_row():
    model = simplified("masked mean").model.to_proto()
    table = next(each for each in model.graph.initializer if each.name == "table")
    spoiled = numpy_helper.to_array(table).copy()
    spoiled[49] = np.inf
    table.CopyFrom(numpy_helper.from_array(spoiled, "table"))
    ids = np.array([[49, 49, 0, 0], [0, 0, 5, 0], [49, 0, 0, 0], [0, 0, 0, 0]])
    (y,) = run(model, ids=ids, mask=np.int64(ids > 0))
    assert np.isfinite(y).all(axis=1).tolist() == [False, True, False, True]


def test_labels_that_agree_by_chance_prove_nothing():
    head = "mean = ReduceMean<axes = [1]>(h2)  low = Less(mean, lowest)  y = Flatten(low)"
    model = prepared(transformer(head, output_type="bool"))
    assert Simplifier(BATCHES[:2], is_timed=False).simplify(model).rewrites == ()


def test_a_rewrite_that_saves_nothing_is_dropped():
    feed = batch(0, tokens=40) | {"mask": np.ones((8, 40), np.int64)}
    feed["mask"][0, -1] = 0
    model = prepared(transformer("masked mean"))
    assert Simplifier([feed], is_timed=False).simplify(model).rewrites == ()


@pytest.mark.quick
def test_outputs_with_a_token_axis_get_zeros_only_on_request(tmp_path):
    model, feed = transformer("tokens"), batch(99)
    padded = feed["mask"] == 0
    kept = quantize(model, BATCHES, min_sqnr=20)
    assert sqnr(model, kept.model, **feed) > 20
    assert "--skip-padding" in str(kept)

    recipe = tmp_path / "recipe.json"
    skipped = quantize(model, BATCHES, min_sqnr=20, skip_padding=True, save_recipe=recipe)
    assert_standard(skipped.model)
    (expected,), (actual,) = run(model, **feed), run(skipped.model, **feed)
    assert not actual[padded].any()
    assert np.square(expected - actual)[~padded].sum() < np.square(expected)[~padded].sum() / 100
    assert quantize(model, BATCHES, recipe=recipe).model == skipped.model


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    recipe = tmp_path_factory.mktemp("classifier") / "recipe.json"
    return quantize(transformer("first"), BATCHES, min_sqnr=20, save_recipe=recipe), recipe


def test_a_rewritten_and_quantized_row_is_the_same_alone(classifier):
    model, feed = classifier[0].model, batch(50)
    assert len(classifier[0].rewrites) == 2
    assert op_types(model)["up0"] == "MatMulInteger"
    assert sqnr(transformer("first"), model, **feed) > 20
    for row, together in enumerate(run(model, **feed)[0]):
        alone = run(model, **{name: array[row : row + 1] for name, array in feed.items()})[0][0]
        np.testing.assert_allclose(alone, together, atol=1e-5)


def test_a_recipe_repeats_the_rewrites(classifier):
    result, recipe = classifier
    assert quantize(transformer("first"), recipe=recipe).model == result.model
    retrained = transformer("first", draw=pattern)
    assert sqnr(retrained, quantize(retrained, BATCHES, recipe=recipe).model, **batch(50)) > 20


def test_a_recipe_is_not_trusted_on_another_graph(classifier, tmp_path):
    recipe = classifier[1]
    with pytest.raises(InputError, match="proven on another graph"):
        quantize(transformer("last"), recipe=recipe)
    with pytest.raises(InputError, match="rewrites change 'y'"):
        quantize(transformer("last"), BATCHES, recipe=recipe)
    with pytest.raises(InputError, match="do not fit this model: it has no 'token'"):
        quantize(transformer("plain mean"), recipe=recipe)

    document = json.loads(recipe.read_bytes())
    document["rewrites"][0] |= {"start": 1, "end": 2}
    (tmp_path / "edited.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match="rewrites were edited"):
        quantize(transformer("first"), recipe=tmp_path / "edited.json")


def test_the_qdq_form_keeps_static_shapes():
    assert quantize(transformer("first"), BATCHES, min_sqnr=10, format="qdq").rewrites == []


def test_the_frozen_recipe_with_rewrites(tmp_path):
    model = transformer("first", draw=pattern)
    frozen = Path(__file__).parents[1] / "frozen" / "recipe-v3.json"
    assert_keeps_choices(model, frozen, tmp_path)
    result = quantize(model, recipe=frozen)
    assert len(result.rewrites) == 2
    assert weights_digest(result.model) == "c5970e02dcc0781f"
    assert sqnr(model, result.model, **batch(50)) > 20


def test_a_batch_of_no_rows_passes_a_reshape_that_allows_zeros():
    model = parse(
        """(float[n, t, 32] x) => (float[n, 2, 16] y) {
            h = MatMul(x, w)
            leading = Shape<end = 2>(x)  split = Concat<axis = 0>(leading, heads)
            parts = Reshape<allowzero = 1>(h, split)
            y = Gather<axis = 1>(parts, zero)
        }""",
        w=weight(32, 32),
        heads=[-1, 16],
        zero=np.int64(0),
    )
    x = pattern(4, 6, 32)
    found = Simplifier([{"x": x}], is_timed=False).simplify(prepared(model))
    assert list(map(type, found.rewrites)) == [ReadPositions]
    for rows in x, x[:0]:
        (expected,), (actual,) = (run(each, x=rows) for each in (model, found.model.to_proto()))
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, atol=1e-5)
