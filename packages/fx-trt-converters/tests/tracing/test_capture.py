import pytest
import torch
from support import BATCH, Fn, assert_converts
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import fx_trt_converters as fx_trt
from fx_trt_converters import torch_internals as internals

aten = torch.ops.aten


@pytest.mark.parametrize("action", [fx_trt.convert, fx_trt.check])
@pytest.mark.parametrize(
    "layer", [nn.Dropout(0.1), nn.Dropout1d(0.1), nn.BatchNorm1d(3), nn.RReLU()], ids=str
)
def test_training_mode(layer, action):
    model = nn.Sequential(nn.ReLU(), layer).train()
    with pytest.raises(fx_trt.TraceError, match=r"module '1'.*training mode.*model\.eval\(\)"):
        action(model, (torch.randn(2, 3, 4),))
    assert layer.training
    assert getattr(layer, "num_batches_tracked", 0) == 0


def test_functional_dropout_that_ignores_eval():
    with pytest.raises(fx_trt.TraceError, match=r"training=self\.training"):
        fx_trt.convert(Fn(F.dropout).eval(), (torch.ones(3),))


def test_control_flow_on_data(capsys):
    def branch(x):
        return x + 1 if x.sum() > 0 else x - 1

    with pytest.raises(fx_trt.TraceError, match=r"test_capture.py:\d+ \(`return x \+ 1 if.*where"):
        fx_trt.convert(Fn(branch), (torch.ones(3),))
    assert capsys.readouterr().err == ""


def test_state_that_changes():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            return x + self.calls.add_(1)

    model = Counter()
    with pytest.raises(fx_trt.TraceError, match="changes 'calls'"):
        fx_trt.check(model, (torch.ones(1),))
    assert model.calls == 0


def through_a_view(x):
    y = x * 2
    y[0].relu_()
    return y


def seen_by_an_earlier_view(x):
    y = x * 2
    flat = y.view(-1)
    y += 1
    return flat


def through_dropout(x):
    y = x * 2
    row = y[0]
    F.dropout(y, training=False).neg_()
    return row


def without_aliases(x):
    y = x * 2
    kept = y + 1
    y.relu_().add_(x)
    return y, kept


@pytest.mark.parametrize(
    "function", [through_a_view, seen_by_an_earlier_view, through_dropout, without_aliases]
)
def test_writes_in_place(function):
    assert_converts(function, torch.randn(2, 3), build=False)


def test_common_models_are_traced_only_once(monkeypatch):
    monkeypatch.delattr(torch.export.ExportedProgram, "run_decompositions")
    assert_converts(lambda x: F.softsign(without_aliases(x)[0]), torch.randn(2, 3), build=False)


def test_overwriting_an_input_is_noted():
    network = fx_trt.convert(nn.ReLU(inplace=True), (torch.ones(2),))
    assert "overwrites its input 'input'" in network.notes[0]


def test_regions_of_grad_mode_and_autocast():
    def function(x):
        with torch.enable_grad():
            x = x + 1
        with torch.autocast("cpu", torch.bfloat16):
            return x @ x

    assert_converts(function, torch.randn(3, 3), tolerance=2e-2)


def test_a_branch_on_a_size_becomes_an_assertion():
    def function(x):
        return x * 2 if x.shape[0] % 2 == 0 else x

    shapes, others = ({0: Dim.DYNAMIC(max=8)},), [(torch.ones(6),)]
    network = assert_converts(function, torch.ones(4), shapes=shapes, others=others)
    with pytest.raises(fx_trt.InputError, match="traced for inputs with"):
        network.evaluate(torch.ones(3))


def test_a_decomposition_that_fixes_a_size_is_refused():
    arguments = (torch.randn(2, 3, 3),), ({0: BATCH},)
    with pytest.raises(fx_trt.UnsupportedError, match="only for fixed sizes"):
        fx_trt.convert(
            Fn(lambda x: torch.gradient(x, dim=0, edge_order=1)[0]), arguments[0], (arguments[1],)
        )


def test_pytorchs_private_api_is_as_we_use_it():
    x = torch.ones(2, 3)
    assert internals.named_arguments(aten.add.Tensor, (x, 1), {})["alpha"] == 1
    assert internals.storage_of(x) == internals.storage_of(x[1]) != internals.storage_of(x + 1)
    assert internals.version_of(x) + 1 == internals.version_of(x.add_(1))
    assert internals.is_composite(aten.linear.default)
    assert internals.decomposition_of(aten.glu.default) is not None
    assert internals.serialized_dtype(7) == torch.float32

    program = torch.export.export(nn.ReLU(), (x,), dynamic_shapes=({0: BATCH},))
    fake = next(iter(program.graph.nodes)).meta["val"]
    assert internals.hint_of(fake.shape[0]) == 2
    assert isinstance(internals.size_guards(program), list)
    module, conditions = internals.trace_call(lambda t: t + int(t.shape[0]), [fake])
    assert [node.target for node in module.graph.nodes][1] == aten.add.Tensor
    symbol = internals.expression_of(fake.shape[0])
    assert [bool(conditions[0].subs(symbol, size)) for size in (2, 3)] == [True, False]
    assert symbol.is_Symbol
