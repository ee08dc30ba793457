import doctest
import subprocess
import sys

import pytest

import graph_logger
from graph_logger import recording
from graph_logger.comparison import alignment, divergence
from graph_logger.formats import repeats
from graph_logger.integrations import guard


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_public_names():
    names = """Call Change Edge Finding Graph GraphFileError GraphLogger GraphLoggerError
    GraphLoggerWarning Holder Memory Module Moment Node Output Parameter Recording RecordingError
    capture compare diff guard log_graph mark_stateless record"""
    assert graph_logger.__all__ == names.split()
    assert all(getattr(graph_logger, name).__doc__ for name in graph_logger.__all__)
    assert set(graph_logger.__all__) <= set(dir(graph_logger))
    assert not hasattr(graph_logger, "nothing")


def test_saved_graphs_need_no_framework(flawed):
    flawed.save("g.json")
    result = python(
        "import sys; from graph_logger import Graph; graph = Graph.load('g.json'); str(graph)\n"
        "graph.save('g.html'); graph.save('g.svg'); print(*sys.modules)"
    )
    loaded = set(result.stdout.split())
    assert "graph_logger.formats.svg" in loaded
    assert loaded.isdisjoint(["torch", "lightning", "numpy", "tensorboard", "wandb"])


def test_without_lightning():
    result = python(
        "import sys; sys.modules['lightning'] = sys.modules['pytorch_lightning'] = None\n"
        "import torch; from graph_logger import capture\n"
        "graph = capture(torch.nn.ReLU(), torch.ones(1))\n"
        "print(len(graph.nodes), 'torch._dynamo' in sys.modules)\n"
        "from graph_logger import GraphLogger"
    )
    assert result.stdout == "3 False\n"
    assert 'pip install "graph-logger[lightning]"' in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("package", "order"),
    [("lightning.pytorch", -1), ("pytorch_lightning", 1), ("pytorch_lightning", -1)],
    ids=["before lightning", "after pytorch_lightning", "before pytorch_lightning"],
)
def test_lightning_logs_where_it_did(package, order):
    imports = [f"import {package} as pl", "from graph_logger import GraphLogger"][::order]
    result = python(
        f"import logging; {'; '.join(imports)}\n"
        f"from {package}.demos.boring_classes import BoringModel\n"
        "from lightning_utilities.core import rank_zero\n"
        f"logging.getLogger('{package}').setLevel(logging.ERROR)\n"
        "import pickle; callback = pickle.loads(pickle.dumps(GraphLogger(strict=True)))\n"
        "pl.Trainer(callbacks=callback, max_steps=1, logger=False, enable_progress_bar=False,"
        " enable_model_summary=False).fit(BoringModel())\n"
        "print(rank_zero.log.name, callback.graph.name)"
    )
    assert result.stdout == f"{package}.utilities.rank_zero BoringModel\n", result.stderr
    assert "GPU available" not in result.stderr
    assert "Model graph" not in result.stderr


@pytest.mark.parametrize("module", [alignment, divergence, guard, recording, repeats])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module)
    assert (failed, attempted > 0) == (0, True)
