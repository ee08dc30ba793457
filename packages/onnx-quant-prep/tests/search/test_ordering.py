"""The knapsack and the choice of contenders, on made-up trials."""

import itertools

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx_quant_prep.rewrite.scheme import Scheme
from onnx_quant_prep.search.ordering import Gain, Knapsack, contenders, savings_in_a_chain
from onnx_quant_prep.search.trials import Trial, predicted_noise
from onnx_quant_prep.select.nodes import QuantizableNode

pytestmark = pytest.mark.quick


def group(kind="matmul", side=256):
    weight = np.zeros((side, side), np.float32)
    node = ir.node("MatMul", [], name="node")
    return (QuantizableNode(node, kind, "x", "y", "w", weight, weight.nbytes),)


def trial(nodes, time_saved, noise=1, mode="dynamic"):
    return Trial(nodes, {"node": Scheme(mode)}, time_saved, np.array([float(noise)]))


def test_noise_is_weighed_against_the_objective():
    quick, large = trial(group(side=64), 0.4), trial(group(side=512), 0.01)
    assert Knapsack([large, quick], Gain("speed", 2**21)).steps == [quick, large]
    assert Knapsack([quick, large], Gain("size", 2**21)).steps == [large, quick]


def modes(savings, objective="speed", kind="matmul"):
    nodes = group(kind)
    options = [trial(nodes, saving, mode=mode) for mode, saving in savings.items()]
    return [each.mode for each in contenders(options, objective)]


def test_a_node_that_gets_slower_is_only_stored_smaller():
    assert modes({"dynamic": -0.1, "weight-only": 0}) == ["weight-only"]
    assert modes({"dynamic": 0.1, "per-row": -0.1, "weight-only": 0}) == ["dynamic"]


def test_a_matmul_gets_no_grid_that_clips_however_fast_it_is():
    assert modes({"per-row": 0.1, "static": 0.3}) == ["per-row"]
    assert modes({"per-row": -0.1, "static": 0.3, "weight-only": 0}) == ["weight-only"]
    assert modes({"static": 0.3}) == ["static"]  # The QDQ form has no other.


def test_for_size_four_bits_are_tried_even_if_slow():
    savings = {"dynamic": 0.2, "weight-only": 0, "8-bit": 0.1, "4-bit": -0.1}
    assert modes(savings, "size") == ["weight-only", "8-bit", "4-bit"]


def test_in_a_chain_a_slow_conv_is_credited():
    stem, wide, depthwise = (trial(group("conv"), s, mode="static") for s in (-0.1, 0.4, -0.1))
    assert savings_in_a_chain([stem, wide, depthwise]) == {stem: 0.4, depthwise: 0.4}


def test_in_a_chain_a_conv_that_gains_little_or_is_faster_dynamic_leaves_no_gap():
    stem, little, usual, wide = (
        trial(group("conv"), s, mode="static") for s in (0.1, 0.001, 0.1, 0.2)
    )
    credited = savings_in_a_chain([stem, little, usual, wide, trial(wide.group, 0.25)])
    assert credited[little] == 0.1
    assert credited[wide] > 0.25


OPTIONS = st.lists(st.tuples(st.integers(1, 50), st.integers(1, 50)), min_size=1, max_size=3)
GROUPS = st.lists(OPTIONS, min_size=1, max_size=4)


def made_up(pairs):
    groups = [[trial((n,), *pair) for pair in options] for n, options in enumerate(pairs)]
    return groups, Knapsack([each for own in groups for each in own], lambda t: t.time_saved)


@given(GROUPS)
def test_no_choice_beats_a_prefix_on_both_noise_and_gain(pairs):
    groups, knapsack = made_up(pairs)

    def totals(trials):
        return sum(t.noise[0] for t in trials if t), sum(t.time_saved for t in trials if t)

    everything = [totals(choice) for choice in itertools.product(*([None, *g] for g in groups))]
    for length in range(len(knapsack.steps) + 1):
        noise, gain = totals({step.group: step for step in knapsack.steps[:length]}.values())
        assert gain == max(other for cost, other in everything if cost <= noise)
        assert knapsack.gain(knapsack.choose(noise)) == gain


@given(GROUPS, st.integers(0, 150))
def test_a_group_stays_in_float_only_if_none_of_its_trials_fits(pairs, budget):
    groups, knapsack = made_up(pairs)
    choice = knapsack.choose(budget)
    used = predicted_noise(choice)
    assert used <= budget
    left = [each for own in groups for each in own if each.group not in choice]
    assert all(used + each.noise[0] > budget for each in left)
