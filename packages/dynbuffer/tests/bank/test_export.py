import io

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from dynbuffer import MemoryBank


class Scorer(nn.Module):
    def __init__(self, max_rows=None, policy="fifo"):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.bank = MemoryBank(max_rows, policy)

    def forward(self, x):
        features = self.linear(x)
        scores = (features @ self.bank.rows.T * self.bank["weights"]).sum(1) / len(self.bank)
        if self.training:
            self.bank.append(features, weights=x[:, 0])
        return scores


def fitted(*settings):
    """Nothing has read the bank since its last append."""
    torch.manual_seed(1)
    model = Scorer(*settings).eval()
    for batch in torch.rand(5, 3, 3):
        model.bank.append(batch, weights=batch[:, 0])
    return model


X = torch.arange(15.0).view(5, 3)
BATCH = ({0: torch.export.Dim("batch")},)


@pytest.mark.parametrize("settings", [(), (4, "fifo"), (4, "reservoir")])
@pytest.mark.parametrize("strict", [False, True])
def test_torch_export(settings, strict):
    model = fitted(*settings)
    program = torch.export.export(model, (X[:2],), dynamic_shapes=BATCH, strict=strict)
    expected = model(X)
    size = len(model.bank)
    model.bank.append(torch.ones(20, 3), weights=torch.ones(20))  # The program stays as it was.
    file = io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    assert_close(loaded.module()(X), expected)
    sizes = {t.untyped_storage().nbytes() for t in loaded.constants.values()}
    assert sizes - {0} == {size * 12, size * 4}


@pytest.mark.parametrize("settings", [(), (4, "fifo")])
def test_onnx(tmp_path, settings):
    path = tmp_path / "model.onnx"
    model = fitted(*settings)
    torch.onnx.export(model, (X[:2],), path, dynamic_shapes=BATCH, dynamo=True, verbose=False)
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert_close(torch.from_numpy(session.run(None, {"x": X.numpy()})[0]), fitted(*settings)(X))


def test_an_export_that_appends_is_refused():
    model = fitted().train()
    with pytest.raises(RuntimeError, match=r"cannot append.*model\.eval"):
        torch.export.export(model, (X,), strict=False)
    assert_close(model.state_dict(), fitted().state_dict())


def test_fx_tracing():
    assert_close(torch.fx.symbolic_trace(fitted())(X), fitted()(X))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_jit_tracing():
    assert_close(torch.jit.trace(fitted(), (X,))(X), fitted()(X))


def test_compiled_training_equals_eager_training():
    eager = fitted(6).train()
    model = fitted(6).train()
    compiled = torch.compile(model, backend="aot_eager")
    for batch in torch.rand(6, 2, 3):
        eager(batch).sum().backward()
        compiled(batch).sum().backward()
    assert_close(model.state_dict(), eager.state_dict())
    assert_close(model.linear.weight.grad, eager.linear.weight.grad)
    torch.compiler.reset()
    assert_close(torch.compile(fitted(), backend="eager", fullgraph=True)(X), fitted()(X))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("settings", "most"), [((8, "fifo"), 1), ((8, "reservoir"), 1), ((None, "fifo"), 2)]
)
def test_a_compiled_reader_needs_one_graph_and_one_more_if_the_bank_grows(settings, most):
    graphs = []
    torch.compiler.reset()
    eager = fitted(*settings)
    model = fitted(*settings)
    with torch._dynamo.config.patch(force_nn_module_property_static_shapes=False):
        compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
        for batch in torch.rand(12, 3, 3):
            assert_close(compiled(X), eager(X))
            for each in eager, model:
                each.bank.append(batch, weights=batch[:, 0])
    assert len(graphs) == most


def test_a_compiled_view_of_a_queue_shows_the_current_rows():
    torch.compiler.reset()
    view = torch.compile(lambda bank: bank.rows[1:], backend="aot_eager")
    for bank in MemoryBank(8), MemoryBank(8):  # The second one finds the function compiled.
        bank.append(torch.arange(8))
        for step in range(8, 14):
            bank.append(torch.tensor([step]))
            assert view(bank).tolist() == list(range(step - 6, step + 1))
