"""A replay calls no compiled code that may keep state of its own."""

import ctypes
import importlib.util
import shutil
import subprocess
import sys
import sysconfig
import threading
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
from support import Lambda, failure_of

from graph_logger import RecordingError, capture, guard, mark_stateless, record
from graph_logger.recorder import extensions
from graph_logger.recorder.side_effects import IS_REPLAYING

COUNTER = """
#include <Python.h>
static long count;
long next_count(void) { return ++count; }
static PyObject *draw(PyObject *self, PyObject *args) { return PyLong_FromLong(next_count()); }
static PyMethodDef methods[] = {{"draw", draw, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "counter", NULL, 0, methods};
PyMODINIT_FUNC PyInit_counter(void) { return PyModuleDef_Init(&module); }
"""
REPLAYED = "NaN begins at log"


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    """An extension whose `draw` counts its calls in a C variable."""
    include = Path(sysconfig.get_path("include"))
    if sys.platform != "linux" or not shutil.which("cc") or not (include / "Python.h").exists():
        pytest.skip("building the extension needs Linux, a C compiler and Python's headers")
    path = tmp_path_factory.mktemp("extension") / "counter.so"
    command = ["cc", "-shared", "-fPIC", f"-I{include}", "-xc", "-", "-o", path]
    subprocess.run(command, input=COUNTER, text=True, check=True)
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("counter", path))


@pytest.fixture(autouse=True)
def nothing_marked(monkeypatch):
    monkeypatch.setattr(extensions, "_REPLAYED", set(extensions._REPLAYED))


def by_name(counter):
    draw = counter.draw
    return lambda: draw()


def in_a_class(counter):
    class Noise:
        draw = staticmethod(counter.draw)

    return lambda: Noise.draw()


def in_an_autograd_function(counter):
    class Rounding(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x.clone()

        @staticmethod
        def backward(_, gradient):
            return gradient * counter.draw()

    return lambda: Rounding.apply(torch.ones((), requires_grad=True)).backward()


def through_ctypes(counter):
    library = ctypes.CDLL(counter.__file__)
    return lambda: library.next_count()


ROUTES = {
    "module": lambda counter: lambda: counter.draw(),
    "name": by_name,
    "attribute": lambda counter: partial(lambda held: held.at.draw(), SimpleNamespace(at=counter)),
    "tuple": lambda counter: lambda held=(counter.draw,): held[0](),
    "partial": lambda counter: partial(counter.draw, 1),
    "class": in_a_class,
    "backward": in_an_autograd_function,
    "ctypes": through_ctypes,
    "ctypes function": lambda counter: ctypes.CDLL(counter.__file__).next_count,
}


@pytest.mark.quick
@pytest.mark.parametrize("route", ROUTES)
def test_a_counter_in_c_counts_only_the_real_step(counter, route):
    draw = counter.draw
    before = draw()
    message = failure_of(ROUTES[route](counter))
    assert draw() == before + 2
    assert "not replayed, because the step uses compiled code of counter" in message
    assert 'graph_logger.mark_stateless("counter")' in message
    assert counter.draw is draw


@pytest.mark.quick
def test_a_function_that_a_package_exports_and_the_step_looks_up(counter, monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", ModuleType("kernels"))
    sys.modules["kernels"].draw = counter.draw
    before = counter.draw()
    assert "not replayed" in failure_of(lambda: vars(sys.modules["kernels"])["draw"]())
    assert counter.draw() == before + 2


@pytest.mark.quick
@pytest.mark.parametrize("route", ROUTES)
def test_a_library_that_is_marked_stateless_is_called_again(counter, route):
    mark_stateless("counter")
    assert failure_of(ROUTES[route](counter)) == REPLAYED


@pytest.mark.quick
def test_only_a_call_by_the_step_ends_a_replay(counter):
    assert failure_of(lambda: counter.draw.__name__) == REPLAYED
    asked, drawn = threading.Event(), []

    def draw_on_request():
        asked.wait(60)
        drawn.append(counter.draw() - first)

    def ask_in_the_replay():
        if IS_REPLAYING.get():
            asked.set()
            thread.join()
            assert drawn == [1]

    first = counter.draw()
    thread = threading.Thread(target=draw_on_request, daemon=True)
    thread.start()
    assert failure_of(ask_in_the_replay) == REPLAYED
    assert counter.draw() == first + 2


def test_a_healthy_step_of_compiled_code_is_not_disturbed(counter):
    draw = torch.compiler.disable(lambda: counter.draw())
    model = torch.compile(Lambda(lambda m, x: x.sin() * draw()), backend="eager")
    before = counter.draw()
    with record(model) as recording:
        model(torch.ones(2))
    assert counter.draw() == before + 2
    with pytest.raises(RecordingError, match="compiled code of counter"):
        _ = recording.graph


@pytest.mark.quick
def test_operators_are_called_again_if_their_kernels_are_in_python(counter):
    library = torch.library.Library("replayed", "DEF")
    library.define("double(Tensor x) -> Tensor")
    library.impl("double", lambda x: 2 * x, "CPU")
    library.define("noisy(Tensor x) -> Tensor")
    library.impl("noisy", lambda x: counter.draw() * x, "CPU")
    x = torch.ones(2)
    assert failure_of(lambda: torch.ops.replayed.double(x)) == REPLAYED
    assert failure_of(lambda: torch.ops.aten.relu.default(x)) == REPLAYED

    before = counter.draw()
    assert "compiled code of counter" in failure_of(lambda: torch.ops.replayed.noisy(x))
    assert counter.draw() == before + 2


@pytest.mark.quick
def test_an_operator_in_cpp_of_another_library():
    # PyTorch registers this one as an extension would.
    x = torch.ones(2)
    assert "compiled code of _test" in failure_of(lambda: torch.ops._test.leaky_relu(x))
    assert "compiled code of _test" in failure_of(lambda: torch.ops._test.leaky_relu.default(x))
    mark_stateless("_test")
    assert failure_of(lambda: torch.ops._test.leaky_relu(x)) == REPLAYED


def test_the_functions_and_classes_of_cython_and_rust():
    yaml = pytest.importorskip("yaml._yaml", reason="PyYAML was built without Cython")
    rpds = pytest.importorskip("rpds", reason="it comes with jsonschema, which is not installed")
    version, kind = yaml.get_version, rpds.List
    assert "compiled code of yaml" in failure_of(lambda: version())
    assert "compiled code of rpds" in failure_of(lambda: kind([1]))
    assert failure_of(lambda: isinstance(1, kind)) == REPLAYED


def test_a_step_may_read_its_memory_use():
    psutil = pytest.importorskip("psutil", reason="it comes with Accelerate, which is missing")
    assert failure_of(lambda: (psutil.Process().memory_info(), psutil.Process().nice())) == REPLAYED


def test_a_function_that_names_no_module(counter, monkeypatch):
    linalg = pytest.importorskip("scipy.linalg", reason="SciPy is not installed")
    assert failure_of(lambda: linalg.svd([[1.0]])) == REPLAYED
    monkeypatch.setitem(sys.modules, "counter", counter)
    monkeypatch.setattr(counter.draw, "__module__", None)  # As in OpenCV.
    assert "compiled code of counter" in failure_of(counter.draw)


@pytest.mark.quick
def test_mark_stateless_takes_names():
    with pytest.raises(TypeError, match="as a string, but got module"):
        mark_stateless(ctypes)


needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "ScriptModule"), reason="this PyTorch has no TorchScript"
)


@pytest.mark.quick
@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_an_operator_in_cpp_inside_torchscript():
    unit = torch.jit.CompilationUnit("def leaky(x):\n  return torch.ops._test.leaky_relu(x)\n")
    assert "compiled code of _test" in failure_of(lambda: unit.leaky(torch.ones(2)))
    mark_stateless("_test")
    assert failure_of(lambda: unit.leaky(torch.ones(2))) == REPLAYED


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.seen = [0]
        self.total = torch.zeros(())

    def forward(self, x):
        self.calls += 1
        self.seen.append(self.calls)
        self.total.add_(1)
        return x.add_(1)


@pytest.mark.quick
@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_torchscript_changes_is_put_back():
    model = torch.jit.script(Counting())
    x = torch.zeros(())
    capture(model, x)
    assert (model.calls, model.seen, model.total, x) == (0, [0], 0, 0)
    assert failure_of(lambda: model(x)) == REPLAYED
    assert (model.calls, model.seen, model.total, x) == (1, [0, 1], 1, 1)


@pytest.mark.quick
@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_model_with_a_traced_part_is_watched(is_frozen):
    part = torch.jit.trace(torch.nn.Linear(2, 2).eval(), torch.ones(2))
    model = torch.nn.Sequential(
        torch.nn.Linear(2, 2), torch.jit.freeze(part) if is_frozen else part
    )
    step = guard(model, strict=True)(lambda x: model(x.log()).sum().backward())
    step(-torch.ones(2))
    assert step.failure.warnings[0].message == REPLAYED


def test_a_step_may_cluster_with_scikit_learn():
    cluster = pytest.importorskip("sklearn.cluster", reason="scikit-learn is not installed")
    assert failure_of(lambda: cluster.KMeans(2, n_init=1).fit(torch.eye(3).numpy())) == REPLAYED
