"""Residual streams that stay in integers."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from builders import assert_keeps_choices, assert_standard, kernels, normal, parse, resnet, sqnr

from onnx_quant_prep import ExcludeNodes, QuantizationPreprocessor, quantize
from onnx_quant_prep.search import costs

X, UNSEEN = normal(64, 16, 6, 6), normal(8, 16, 6, 6, seed=1)


def summed(result):
    return {name for name, scheme in result.quantized_nodes.items() if "integer sum" in scheme}


@pytest.mark.parametrize("relu", [True, False])
def test_the_sums_between_static_convs_are_integer_additions(relu, tmp_path):
    result = quantize(resnet(relu), X, min_sqnr=20)
    assert summed(result) == {"branch", "shortcut", "outer"}
    assert_standard(result.model)
    assert kernels(result.model, tmp_path).count("QLinearAdd") == 2
    assert sqnr(resnet(relu), result.model, x=UNSEEN) > 22


def test_a_conv_that_pays_only_with_integer_sums_is_static(monkeypatch):
    class SlowAlone(costs.EstimatedCosts):
        def _saving(self, node, trial):
            if node.name == "outer" and not trial.plan["outer"].integer_sum:
                return -0.1 * (not trial.computes_in_float)
            return super()._saving(node, trial)

    monkeypatch.setattr(costs, "EstimatedCosts", SlowAlone)
    assert summed(quantize(resnet(), X, min_sqnr=20)) == {"branch", "shortcut", "outer"}


def test_the_sums_stay_in_float_if_the_target_has_no_room():
    loose = quantize(resnet(), X, min_sqnr=20)
    tight = quantize(resnet(), X, min_sqnr=loose.sqnr["y"])
    assert summed(tight) < summed(loose)
    assert tight.sqnr["y"] > loose.sqnr["y"]


@pytest.mark.parametrize("excluded", ["last", "head"])
def test_an_excluded_node_reads_no_rounded_sum(excluded):
    passes = QuantizationPreprocessor([ExcludeNodes(excluded)])
    assert "outer" not in summed(quantize(resnet(), X, min_sqnr=20, preprocessor=passes))


def test_a_recipe_repeats_the_sums_and_survives_an_edit(tmp_path):
    path = tmp_path / "recipe.json"
    result = quantize(resnet(), X, min_sqnr=20, save_recipe=path)
    assert quantize(resnet(), recipe=path).model == result.model
    other = quantize(resnet(seed=9), X, recipe=path).model
    assert kernels(other, tmp_path).count("QLinearAdd") == 2

    whole = path.read_text()
    for name in "shortcut", "inner", "outer", "head":
        recipe = json.loads(whole)
        del recipe["nodes"][name]
        path.write_text(json.dumps(recipe))
        edited = quantize(resnet(), recipe=path).model
        onnx.checker.check_model(edited)
        assert sqnr(resnet(), edited, x=UNSEEN) > 25


def cancelling():
    """Its two terms are far larger than their sum. The weights never change with NumPy."""
    w = np.float32(np.arange(3 * 32 * 32) ** 2 % 101 - 50).reshape(3, 32, 32, 1, 1) / 256
    return parse(
        """(float[n, 32, 4, 4] x) => (float[n, 32, 4, 4] y) {
            a = Conv(x, u)  b = Conv(x, v)  c = Add(a, b)  d = Relu(c)  y = Conv(d, w)
        }""",
        u=w[0] + w[1] / 8,
        v=-w[0],
        w=w[2],
    )


def test_terms_that_cancel_are_not_clipped(tmp_path):
    frozen = Path(__file__).parents[1] / "frozen" / "recipe-v2-integer-sum.json"
    assert_keeps_choices(cancelling(), frozen, tmp_path)
    searched = quantize(cancelling(), normal(64, 32, 4, 4), min_sqnr=10)
    for result in searched, quantize(cancelling(), normal(64, 32, 4, 4), recipe=frozen):
        assert "QLinearAdd" in kernels(result.model, tmp_path)
        assert sqnr(cancelling(), result.model, x=normal(8, 32, 4, 4, seed=1)) > 15
