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
        self.linear, self.bank = nn.Linear(3, 3), MemoryBank(max_rows, policy)

    def forward(self, x):
        features = self.linear(x)
        scores = (features @ self.bank.rows.T).sum(1) / len(self.bank)
        if self.training:
            self.bank.append(features)
        return scores


def fitted(*settings):
    """Nothing has read the bank since its last append."""
    torch.manual_seed(1)
    model = Scorer(*settings).eval()
    for batch in torch.rand(5, 3, 3):
        model.bank.append(batch)
    return model


X = torch.arange(15.0).view(5, 3)
BATCH = ({0: torch.export.Dim("batch")},)


@pytest.mark.parametrize("settings", [(), (4, "fifo"), (4, "reservoir")])
@pytest.mark.parametrize("strict", [False, True])
def test_torch_export(settings, strict):
    model = fitted(*settings)
    program = torch.export.export(model, (X[:2],), dynamic_shapes=BATCH, strict=strict)
    expected, size = model(X), len(model.bank)
    model.bank.append(torch.ones(20, 3))  # The model goes on, and the program stays as it was.
    file = io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    assert_close(loaded.module()(X), expected)
    assert loaded.state_dict["bank.rows"].untyped_storage().nbytes() == size * 12


def test_onnx(tmp_path):
    path = tmp_path / "model.onnx"
    torch.onnx.export(fitted(), (X[:2],), path, dynamic_shapes=({0: "batch"},), verbose=False)
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert_close(torch.from_numpy(session.run(None, {"x": X.numpy()})[0]), fitted()(X))


def test_an_export_that_appends_is_refused():
    model = fitted().train()
    with pytest.raises(RuntimeError, match=r"cannot append.*model\.eval"):
        torch.export.export(model, (X,))
    assert_close(model.state_dict(), fitted().state_dict())


def test_fx_and_jit_tracing():
    assert_close(torch.fx.symbolic_trace(fitted())(X), fitted()(X))
    assert_close(torch.jit.trace(fitted(), (X,))(X), fitted()(X))


def test_compiled_training_equals_eager_training():
    eager, model = fitted(6).train(), fitted(6).train()
    compiled = torch.compile(model, backend="aot_eager")
    for batch in torch.rand(6, 2, 3):
        eager(batch).sum().backward()
        compiled(batch).sum().backward()
    assert_close(model.state_dict(), eager.state_dict())
    assert_close(model.linear.weight.grad, eager.linear.weight.grad)
    torch.compiler.reset()
    assert_close(torch.compile(fitted(), backend="eager", fullgraph=True)(X), fitted()(X))
