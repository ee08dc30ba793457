"""The packages load together in either order, and each loads only its own framework."""

import json
import subprocess
import sys

import pytest

from tools.tasks.workspace import packages

NEEDS = {
    "dynbuffer": {"torch"},
    "fx_trt_converters": {"torch"},
    "graph_logger": {"torch"},
    "onnx_quant_prep": {"onnx", "onnxruntime"},
    "outfeed_layers": {"keras", "tensorflow"},
}
WATCHED = {"jax", "lightning", "pytorch_lightning", "tensorrt_rtx", "transformers"}
WATCHED |= {"comet_ml", "mlflow", "wandb", *NEEDS}.union(*NEEDS.values())

SCRIPT = """
import importlib, json, sys
for name in sys.argv[1:]:
    module = importlib.import_module(name)
print(json.dumps(list(sys.modules)))
"""


def loaded_by(*names):
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, *names], text=True)
    return WATCHED & set(json.loads(output.splitlines()[-1]))


@pytest.fixture(scope="module")
def keras_brings():
    """Keras loads JAX, where it is installed, on any backend."""
    return loaded_by("keras")


@pytest.mark.parametrize("name", [package.import_name for package in packages().values()])
def test_each_loads_only_its_own_framework(name, keras_brings):
    allowed = NEEDS[name] | (keras_brings if "keras" in NEEDS[name] else set())
    assert loaded_by(name) - allowed == {name}


@pytest.mark.parametrize("order", [list(NEEDS), list(NEEDS)[::-1]], ids=["forward", "backward"])
def test_all_five_load_together(order, keras_brings):
    assert loaded_by(*order) - keras_brings.union(*NEEDS.values()) == set(NEEDS)
