"""graph-logger draws a module that fx-trt-converters has converted in part."""

import pytest
import torch
from torch import nn

import fx_trt_converters as fx_trt
from graph_logger import capture


class Spectral(nn.Module):
    """TensorRT has no singular value decomposition, so the middle stays in PyTorch."""

    def __init__(self):
        super().__init__()
        self.before = nn.Sequential(nn.Linear(8, 6), nn.Tanh())
        self.after = nn.Sequential(nn.Linear(6, 3), nn.ReLU())

    def forward(self, image):
        return self.after(torch.linalg.svdvals(self.before(image)))


@pytest.mark.tensorrt
def test_the_graph_runs_from_engine_through_pytorch_to_engine(tmp_path, digits):
    torch.manual_seed(0)
    model, images = Spectral().eval(), torch.from_numpy(digits[1].images[:5])
    compiled = fx_trt.compile(model, (images,), runtime="reference")
    torch.testing.assert_close(compiled(images), model(images))

    graph = capture(compiled, images)

    assert [(node.kind, node.module, node.shapes) for node in graph.nodes] == [
        ("input", "", ((5, 8, 8),)),
        ("op", "engine_0", ((5, 8, 6),)),
        ("op", "", ((5, 6),)),
        ("op", "engine_1", ((5, 3),)),
        ("output", "", ((5, 3),)),
    ]
    assert "svd" in graph.nodes[2].op
    assert [(edge.source, edge.target) for edge in graph.edges] == [(0, 1), (1, 2), (2, 3), (3, 4)]
    graph.save(tmp_path / "graph.svg")
    assert "engine_1" in (tmp_path / "graph.svg").read_text(encoding="utf-8")
