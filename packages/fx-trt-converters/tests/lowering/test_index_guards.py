"""An index out of range: a bare engine gives NaN, and `evaluate` and compiled modules raise."""

import math

import pytest
import torch
from support import Fn, assert_converts, layer_types
from torch.export import Dim
from torch.nn import functional as F

import fx_trt_converters as fx_trt

pytestmark = pytest.mark.quick
X = torch.arange(15.0).reshape(5, 3) + 1
GOOD = torch.tensor([0, 2, 3, 4])
AXES = ({0: Dim("rows", min=5, max=9)}, None)


def bare(network, *inputs):
    """What the engine computes, with none of the checks around it."""
    feed = dict(zip(network.input_names, inputs, strict=True))
    return fx_trt.reference.evaluate(network.definition, feed)["output_0"]


LOOKUPS = {
    "embedding": lambda x, i: F.embedding(i, x) * 2,
    "embedding before ReLU": lambda x, i: F.embedding(i, x).relu(),
    "embedding before a slice": lambda x, i: F.embedding(i, x)[:1],
    "index": lambda x, i: x[i].argmax(1),
    "two axes": lambda x, i: x[i % 2, i - 2],
    "take": lambda x, i: x[:, 0].take(i),
    "put": lambda x, i: x[:, 0].put(i, x[:4, 1]),
    "bags": lambda x, i: F.embedding_bag(i, x, torch.tensor([0, 2])),
    "offsets": lambda x, i: F.embedding_bag(GOOD, x, i),
    "index_add": lambda x, i: x.index_add(0, i, x[:4]),
    "index_fill": lambda x, i: x.index_fill(0, i, 7),
    "one_hot": lambda x, i: F.one_hot(i, 5) * x[:5, 0],
    "nll_loss": lambda x, i: F.nll_loss(x[:, :1].T.expand(4, -1), i),
    "masked_scatter": lambda x, i: x[:4, 0].masked_scatter(i % 5 == 0, x[0, :1]),
    "from floats": lambda x, i: x[(i * 1.0).long()],
    "computed size": lambda x, i: torch.cat([x, x])[i * 2],
    "in a branch": lambda x, i: torch.cond(x.sum() > 0, lambda: x[i], lambda: -x[i], ()),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_bare_engine_gives_no_plausible_result(name):
    function, wrong = LOOKUPS[name], torch.tensor([0, 2, 3, 5])
    with pytest.raises((IndexError, RuntimeError)):
        LOOKUPS["index" if name == "in a branch" else name](X, wrong)
    network = fx_trt.convert(Fn(function), (X, GOOD), (AXES,))
    assert network.build()
    torch.testing.assert_close(bare(network, X, GOOD), function(X, GOOD))
    result = bare(network, X, wrong)
    if name == "embedding":
        assert result.isnan().all(1).tolist() == [False, False, False, True]
    else:
        mark = math.nan if result.is_floating_point() else -(2**63)
        torch.testing.assert_close(result, torch.full_like(result, mark), equal_nan=True)


@pytest.mark.parametrize("name", ["take", "put", "bags", "offsets", "one_hot", "index_fill"])
def test_evaluate_and_compiled_modules_raise(name):
    arguments = Fn(LOOKUPS[name]), (X, GOOD), (AXES,)
    module = fx_trt.compile(*arguments, runtime="reference")
    for run in (fx_trt.convert(*arguments).evaluate, module):
        with pytest.raises(fx_trt.InputError, match="out of range"):
            run(X, torch.tensor([0, 2, 3, 5]))


def test_positions_beyond_a_table():
    model = Fn(lambda x: x + F.embedding(torch.arange(x.shape[0]), X))
    network = fx_trt.convert(model, (X,), (({0: Dim("rows", min=2, max=9)},),))
    assert bare(network, torch.ones(6, 3))[5].isnan().all()


@pytest.mark.parametrize(
    "function",
    [lambda x: x[torch.arange(x.shape[0])], lambda x: x.gather(1, x.topk(2).indices)],
)
def test_indices_that_are_valid_by_construction_cost_nothing(function):
    assert "REDUCE" not in layer_types(fx_trt.convert(Fn(function), (X,), (AXES[:1],)))


@pytest.mark.parametrize("function", [lambda x, i: x[i] > 3, lambda x, i: (x[i] > 3, x[i])])
def test_outputs_that_cannot_show_it_are_refused(function):
    model = Fn(function)
    with pytest.raises(fx_trt.UnsupportedError, match="floats, int32 or int64"):
        fx_trt.convert(model, (X, GOOD))
    module = fx_trt.compile(model, (X, GOOD), runtime="reference")
    torch.testing.assert_close(module(X, GOOD), model(X, GOOD))
    with pytest.raises(fx_trt.InputError, match="out of"):
        module(X, GOOD + 1)


def test_a_bool_output_that_does_not_depend_on_the_lookup_is_right():
    network = fx_trt.convert(Fn(lambda x, i: (x > 3, x[(i * 1.0).long()])), (X, GOOD))
    is_large, rows = network.evaluate(X, GOOD + 1)
    assert torch.equal(is_large, X > 3)
    assert rows.isnan().all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i.clamp(0, 4)] > 3,
        lambda x, i: x[i % 5] > 3,
        lambda x, i: x[(i > 2).long()] > 3,
        lambda x, i: x[torch.bucketize(i, GOOD)] > 3,
        lambda x, i: x.repeat(52, 1)[i.to(torch.uint8).long()].to(torch.uint8),
    ],
)
def test_any_output_will_do_if_no_index_can_be_out_of_range(function):
    assert_converts(function, X, GOOD, others=[(X, torch.tensor([1, 255, 5, 99]))])


@pytest.mark.parametrize(
    "function", [lambda i: i.clamp(0, 5), lambda i: i.clamp(max=4), lambda i: i % 6]
)
def test_a_bound_that_is_too_wide_keeps_the_guard(function):
    with pytest.raises(fx_trt.UnsupportedError, match="floats, int32 or int64"):
        fx_trt.convert(Fn(lambda x, i: x[function(i)] > 3), (X, GOOD))


def by_mask(x, i):
    result = torch.zeros(4, 3)
    is_token = (i >= 0) & (i < 5)
    result[is_token] = F.embedding(i[is_token], x)
    return result


def by_positions(x, i):
    result = torch.zeros(4, 3)
    (tokens,) = torch.where(i >= 0)
    result[tokens] += x[i[tokens]]
    return result


@pytest.mark.parametrize(
    ("function", "indices"),
    [
        (lambda x, i: x.index_fill(0, i, 7), [-1, -5, 0, 2]),
        (lambda x, i: x.index_fill(-2, i, x[1, 1]), [-1, -5, 0, 2]),
        (lambda x, i: F.cross_entropy(x.T[[0, 1, 2, 0]], i), [0, -100, 4, 1]),
        (by_mask, [1, -1, 99, 4]),
        (by_positions, [1, -100, -1, 4]),
    ],
)
def test_negative_and_masked_indices_are_no_fault(function, indices):
    assert_converts(function, X, GOOD, others=[(X, torch.tensor(indices))])


def test_a_row_that_the_mask_picks_is_still_guarded():
    network = fx_trt.convert(Fn(by_positions), (X, GOOD))
    assert bare(network, X, torch.tensor([0, -1, 5, 1])).isnan().all()


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_the_padding_of_a_multilabel_loss_does_not_count(reduction):
    def loss(x, labels):
        return F.multilabel_margin_loss(x, labels, reduction=reduction)

    padded = torch.tensor([[2, -1, 0], [-1, -1, -1], [1, 0, -1], [0, 1, 2], [1, 1, -1]])
    assert_converts(loss, X / 9, padded.abs(), others=[(X / 9, padded)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[:4][x[i.long(), 0] > 5],
        lambda x, i: x[i.long()].lgamma().argmax(1),
    ],
)
def test_pytorch_steps_after_a_lookup_do_not_hide_a_bad_index(function, tmp_path):
    fx_trt.compile(Fn(function), (X, GOOD.float()), runtime="reference").save(tmp_path / "m.zip")
    module = fx_trt.load(tmp_path / "m.zip", runtime="reference")
    assert torch.equal(module(X, GOOD.float()), function(X, GOOD.float()))
    with pytest.raises(fx_trt.InputError, match="out of bounds"):
        module(X, GOOD + 1.0)


def after_a_branch(x, i):
    return torch.cond(x.sum() > 0, lambda: x[i], lambda: -x[:4], ()).argmax(1)


def in_a_loop(x, i):
    def step(count, total):
        return count + 1, total + x[i[count[None]]]

    return torch.while_loop(lambda count, _: count < 4, step, (torch.tensor(0), x[:1] * 0))[0]


def in_a_loops_condition(x, i):
    start = torch.tensor([0])
    return torch.while_loop(lambda at: (i[at] != 4).all(), lambda at: (at + 1,), (start,))[0]


@pytest.mark.parametrize("function", [after_a_branch, in_a_loop, in_a_loops_condition])
def test_a_fault_ends_a_loop_and_reaches_the_outputs(function):
    network = assert_converts(function, X, GOOD)
    assert (bare(network, X, torch.tensor([0, 2, 3, 5])) == -(2**63)).all()
