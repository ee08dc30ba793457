"""The public surface, and the examples in docstrings and docs."""

import doctest
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import outfeed_layers

from .support import one_backend

DOCS = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))


def test_the_public_names():
    assert outfeed_layers.__all__ == [
        "MaybeOutfeed",
        "MaybeOutfeedQueue",
        "NonFinite",
        "NpzSink",
        "Outfeed",
        "OutfeedCallback",
        "OutfeedError",
        "OutfeedMode",
        "OutfeedOptimizer",
        "OutfeedQueue",
        "OutfeedWarning",
        "QueueFullError",
        "Record",
        "Sink",
        "Statistics",
        "TensorBoardSink",
        "read_npz",
        "tap",
    ]
    assert {name for name in vars(outfeed_layers) if name[0] != "_"} == {*outfeed_layers.__all__}


@pytest.mark.backends("jax")
def test_importing_needs_no_other_framework_and_changes_nothing():
    script = """if True:
        import sys

        class Absent:
            def find_spec(self, name, *_):
                if name in ("tensorboard", "tensorflow", "torch"):
                    raise ModuleNotFoundError(name)

        sys.meta_path.insert(0, Absent())
        import keras
        stock = keras.Model.make_train_function
        import outfeed_layers
        assert keras.Model.make_train_function is stock
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@one_backend
@pytest.mark.parametrize("module", ["_layers", "_queues", "_statistics", "_tap"])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(importlib.import_module(f"outfeed_layers.{module}"))
    assert attempted
    assert not failed


@one_backend
def test_the_examples_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages = [re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S) for page in DOCS]
    assert any(pages)
    for blocks in pages:
        exec("\n".join(blocks), {"__name__": "example"})
