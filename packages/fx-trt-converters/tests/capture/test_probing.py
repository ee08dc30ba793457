"""What tracing cannot see: paths at sizes 0 and 1, tied sizes, and state."""

import copy
import math
import types

import pytest
import torch
from support import BATCH, Fn
from torch import nn
from torch.export import Dim

import fx_trt_converters as fx_trt

pytestmark = pytest.mark.quick
X = torch.arange(12.0).reshape(4, 3) + 1


def centre(x):
    return x - x.mean(0) if x.shape[0] > 1 else x


@pytest.mark.parametrize("example", [X, X[:1]])
def test_a_branch_on_size_one_is_refused(example):
    with pytest.raises(fx_trt.TraceError, match=r"At batch=1 the model takes another path.*min=2"):
        fx_trt.convert(Fn(centre), (example,), (({0: BATCH},),))
    assert fx_trt.check(Fn(centre), (X,), (({0: Dim("batch", min=2, max=8)},),)).ok


def test_a_branch_on_two_sizes_of_one():
    model = Fn(lambda x: x * 2 if x.shape[0] > 1 or x.shape[1] > 1 else x)
    with pytest.raises(fx_trt.TraceError, match="At batch=1, width=1"):
        fx_trt.convert(model, (X,), (({0: BATCH, 1: Dim("width", min=1, max=4)},),))


def test_a_branch_that_changes_nothing_is_kept():
    model = Fn(lambda x: x.sum(0) if x.shape[0] > 1 else x[0])
    assert fx_trt.convert(model, (X,), (({0: BATCH},),)).evaluate(X[:1]).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "single",
    [
        lambda n: n == 1,
        lambda n: not n > 1,
        lambda n: n in (0, 1),
        lambda n: not n - 1,
        lambda n: int(n == 1),
    ],
)
def test_a_branch_that_the_examples_do_not_reveal_is_refused(single):
    model = Fn(lambda x, mask: x + 0 if single(x.shape[0]) else x * mask)
    examples, before = (X, torch.ones(4, 3)), torch.SymBool.__bool__
    with pytest.raises(fx_trt.TraceError, match=r"At batch=1 .* another branch at .*test_probing"):
        fx_trt.convert(model, examples, (({0: BATCH},) * 2,))
    assert torch.SymBool.__bool__ is before
    assert fx_trt.convert(model, examples, (({0: Dim("n", min=2, max=8)},) * 2,)).notes == ()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clamp(max=500) if x.shape[0] == 1 and x.shape[1] == 17 else x + 0,
        lambda x: x.clamp(max=500) if x.shape[0] == 1 and x.shape[1] == 1 else x + 0,
        lambda x: x.clamp(max=500) if x.shape[0] * x.shape[1] == 1 else x + 0,
        lambda x: x.masked_fill(x == (-7.25 if x.shape[0] == 1 else -7.5), 0),
        lambda x: x.maximum(torch.tensor(-1e30 if x.shape[0] == 1 else -2e30)),
    ],
)
def test_a_branch_that_no_random_input_would_reveal_is_refused(function):
    with pytest.raises(fx_trt.TraceError, match="=1 the model takes another branch"):
        fx_trt.convert(Fn(function), (X,), (({0: BATCH, 1: Dim("width", min=1, max=20)},),))


def test_a_branch_for_an_empty_axis_that_the_examples_do_not_reveal():
    model = Fn(lambda past, new: (past.sum(0) + new).abs() if past.shape[0] > 0 else new + 0)
    network = fx_trt.convert(model, (X, X), (({0: Dim("past", max=9)}, None),))
    with pytest.raises(fx_trt.InputError, match="allows 1 to 9"):
        network.evaluate(X[:0], -X)


@pytest.mark.parametrize(("example", "lost"), [(X, 6), (X.repeat(2, 1), 5)])
def test_a_range_that_a_branch_narrows_is_refused(example, lost):
    model = Fn(lambda x: x * 2 if x.shape[0] > 5 else x + 1)
    with pytest.raises(fx_trt.MismatchError, match=f"rejects its inputs at inputs_0_dim0={lost}"):
        fx_trt.convert(model, (example,), (({0: Dim.DYNAMIC(min=1, max=9)},),))


def test_a_size_that_python_fixes_gets_a_remedy_that_works():
    with pytest.raises(fx_trt.InputError, match=r"n\*\*0.5"):
        fx_trt.convert(Fn(lambda x: x / math.sqrt(x.shape[0])), (X,), (({0: BATCH},),))
    network = fx_trt.convert(Fn(lambda x: x / x.shape[0] ** 0.5), (X,), (({0: BATCH},),))
    torch.testing.assert_close(network.evaluate(X[:3]), X[:3] / math.sqrt(3))


def test_a_lower_bound_that_export_raises_is_kept_where_it_is_right():
    shapes = (({0: 2 * Dim("pairs", min=1, max=4)},),)
    assert fx_trt.convert(Fn(torch.neg), (X,), shapes).evaluate(X[:2]).shape == (2, 3)
    shapes = (({0: Dim.DYNAMIC(min=1, max=8)},),)
    with pytest.raises(fx_trt.MismatchError, match="rejects its inputs at inputs_0_dim0=1"):
        fx_trt.convert(Fn(centre), (X,), shapes)
    network = fx_trt.convert(Fn(centre), (X,), shapes, verify=False)
    assert "starts at 2" in network.notes[0]
    with pytest.raises(fx_trt.InputError, match="allows 2 to 8"):
        network.evaluate(X[:1])


@pytest.mark.parametrize("example", [X, X[:0]])
def test_an_axis_may_be_empty(example):
    model, shapes = (
        Fn(lambda past, new: torch.cat([past, new])),
        (({0: Dim("past", min=0, max=9)}, None),),
    )
    report = fx_trt.check(model, (example, X), shapes)
    assert (report.ok, report.notes) == (True, ())
    assert fx_trt.Trial({"past": 0}, "matches", 0) in report.sizes
    assert torch.equal(fx_trt.convert(model, (example, X), shapes).evaluate(X[:0], X), X)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.amax(0), "fails"),
        (lambda x: x.sum(0) + (1 if x.shape[0] > 0 else 0), "takes another"),
    ],
)
def test_an_axis_that_cannot_be_empty_is_noted(function, cause):
    network = fx_trt.convert(Fn(function), (X,), (({0: Dim("rows", max=9)},),))
    assert network.notes[0].startswith(f"Axis 'rows' starts at 1: at rows=0 the model {cause}")
    with pytest.raises(fx_trt.InputError, match="allows 1 to 9"):
        network.evaluate(X[:0])


def test_sizes_that_the_model_ties_or_fixes_are_noted():
    free = {0: Dim.DYNAMIC(max=8), 1: Dim.AUTO}
    model = Fn(lambda a, b: (a + b) @ torch.ones(3))
    notes = fx_trt.convert(model, (X, X), ((free, {0: free[0]}),)).notes
    assert notes == (
        "The model fixes axis 1 of input 'inputs_0' at 3.",
        "The model ties axis 0 of input 'inputs_1' to other sizes: it must equal inputs_0_dim0.",
    )


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.offset, self.seen = step, 0, []
        self.state, self.total = types.SimpleNamespace(calls=0), torch.zeros(3)

    def forward(self, x):
        result = x + self.offset + len(self.seen) + self.state.calls + self.total
        self.step(self, x)
        return result


@pytest.mark.parametrize("action", [fx_trt.convert, fx_trt.check])
@pytest.mark.parametrize(
    ("step", "name"),
    [
        (lambda m, x: setattr(m, "offset", m.offset + x.shape[0]), "offset"),
        (lambda m, x: m.seen.append(1), "seen"),
        (lambda m, x: setattr(m.state, "calls", m.state.calls + 1), "state.calls"),
        (lambda m, x: setattr(m, "total", m.total + x[0]), "total"),
    ],
)
def test_state_in_attributes_is_refused_and_left_alone(step, name, action):
    model = Stateful(step)
    seen = model.seen
    with pytest.raises(fx_trt.TraceError, match=f"changes '{name}' when it runs"):
        action(model, (X,))
    assert (model.offset, model.seen, model.state.calls, model.total.sum()) == (0, [], 0, 0)
    assert model.seen is seen


def test_state_that_the_same_input_twice_does_not_show():
    class Change(nn.Module):
        last = None

        def forward(self, x):
            previous, self.last = x if self.last is None else self.last, x
            return 2 * x - previous

    with pytest.raises(fx_trt.TraceError, match="later call gives another result"):
        fx_trt.convert(Change(), (X,))
    counting = Stateful(lambda m, x: setattr(m, "steps", m.steps + 1))
    counting.steps = 0
    with pytest.raises(fx_trt.TraceError, match="'steps' when it runs, and again"):
        fx_trt.convert(counting, (X,))


class Schedule:
    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1
        return self.calls > 9


def clock(m, x):
    m.time += 0.1
    return x * 2 if m.time > 5 else x + 0


def history(m, x):
    m.log = [*m.log, "call"]
    return x * 2 if len(m.log) > 9 else x + 0


def running_maximum(m, x):
    m.peak = torch.maximum(m.peak, x.max())
    return x / m.peak


def delay(m, x):
    oldest, *m.line = (*m.line, x)
    return x + oldest


def in_the_class(m, x):
    type(m).calls += 1
    return x * 2 if m.calls > 99 else x + 0


CALLS = 0


def in_a_global(m, x):
    global CALLS
    CALLS += 1
    return x * 2 if CALLS > 99 else x + 0


@pytest.mark.parametrize(
    "forward",
    [
        clock,
        history,
        running_maximum,
        delay,
        in_the_class,
        in_a_global,
        lambda m, x: x + m.schedule(),
    ],
)
def test_state_that_shows_only_after_many_calls_or_on_other_data(forward):
    model = type("Model", (nn.Module,), {"forward": forward, "calls": 0})()
    model.time, model.log, model.schedule = 0.0, [], Schedule()
    model.peak, model.line = torch.tensor(50.0), [X] * 9
    with pytest.raises(fx_trt.TraceError, match="An engine keeps no state"):
        fx_trt.convert(model, (X,))
    assert (model.time, model.log, model.schedule.calls, model.peak) == (0, [], 0, 50)


def test_a_plain_tensor_that_is_written_in_place():
    model = Stateful(lambda m, x: m.total.add_(x[0]))
    with pytest.raises(fx_trt.TraceError):
        fx_trt.check(model, (X,))
    assert model.total.tolist() == [0, 0, 0]


def test_state_that_does_not_reach_the_next_result_is_noted():
    model = Stateful(lambda m, x: setattr(m, "last", [x, {"sum": x.sum(), "rows": 4}]))
    report = fx_trt.check(model, (X,), ({0: BATCH},))
    assert report.ok
    assert "changes 'last' when it runs" in report.notes[0]
    assert not hasattr(model, "last")


def test_attributes_that_pytorch_itself_renews_are_no_state():
    model = nn.Sequential(nn.Linear(3, 3), nn.GRU(3, 2)).eval()
    assert fx_trt.check(model, (X,)).notes == ()
    copy.deepcopy(model)(X)


def test_a_saved_program_keeps_its_conditions_or_is_refused(tmp_path):
    model = Fn(lambda x: x * 2 if x.shape[0] % 3 == 0 else x + 1)
    program = torch.export.export(model, (X,), dynamic_shapes=(({0: Dim.DYNAMIC(max=9)},),))
    assert fx_trt.convert(program).notes == ()
    torch.export.save(program, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2")
    if torch.__version__ < "2.9":
        with pytest.raises(fx_trt.TraceError, match="saves no conditions on sizes"):
            fx_trt.convert(loaded)
    else:
        with pytest.raises(fx_trt.InputError, match="traced for inputs with"):
            fx_trt.convert(loaded).evaluate(X[:3])


def attend(x, hide, diagonal):
    scores = x @ x.T
    if x.shape[0] > 1:
        scores = hide(scores, torch.ones(x.shape[0], x.shape[0]).triu(diagonal).bool())
    return scores.softmax(-1) @ x if diagonal else scores.abs().clamp(max=1e-30)


def add_mask(scores, hidden):
    return scores + torch.where(hidden, -1e9, 0).type_as(scores)


def attend_fused(x, **masks):
    x = x[None]
    return nn.functional.scaled_dot_product_attention(x, x, x, **masks if x.shape[1] > 1 else {})


@pytest.mark.parametrize(
    "function",
    [
        lambda x: attend(x, add_mask, 1),
        lambda x: attend(x, lambda scores, hidden: scores.masked_fill(hidden, -math.inf), 1),
        lambda x: attend_fused(x, is_causal=True),
        lambda x: attend_fused(x, attn_mask=torch.ones(x.shape[0], x.shape[0]).tril().bool()),
        lambda x: x + (X[:1] if x.shape == X[:1].shape else X[:1].expand_as(x)),
    ],
)
def test_a_branch_that_only_skips_a_mask_or_a_broadcast_is_kept(function):
    network = fx_trt.convert(Fn(function), (X / 9,), (({0: BATCH},),))
    torch.testing.assert_close(network.evaluate(X[:1]), function(X[:1]))


def test_a_skipped_mask_that_hides_something_is_refused():
    with pytest.raises(fx_trt.TraceError, match="takes another branch"):
        fx_trt.convert(Fn(lambda x: attend(x, add_mask, 0)), (X,), (({0: BATCH},),))


def test_a_branch_in_code_without_a_file_is_found():
    function = eval("lambda x: x.clamp(max=500) if x.shape[0] == 1 else x + 0", {})
    with pytest.raises(fx_trt.TraceError, match="another branch at <string>:1"):
        fx_trt.convert(Fn(function), (X,), (({0: BATCH},),))
