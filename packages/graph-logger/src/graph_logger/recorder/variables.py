"""Finds the variables that a step can change besides its arguments."""

import gc
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

# These run the training and log it. Their objects are not the step's, and other threads use them.
_RUN_PACKAGES = sys.stdlib_module_names | {
    *("accelerate", "comet_ml", "datasets", "lightning", "lightning_fabric", "mlflow"),
    *("pytorch_lightning", "tensorboard", "tensorboardX", "torch", "tqdm", "wandb"),
    *("graph_logger", "mpmath", "sympy", "triton"),  # The last three serve PyTorch's compiler.
    "threadpoolctl",  # scikit-learn limits its threads with it, and takes the limits back.
}


SCALARS = frozenset({str, bytes, int, float, complex, bool, type(None)})
CLOSURES = object()
"""Stands for the owner of the variables that nested functions share."""


class Variable(NamedTuple):
    """The value that a place holds now, the functions that read and write it, and where it is."""

    value: Any
    read: Callable[[], Any]
    assign: Callable[[Any], object]
    owner: object
    key: object


def item_variable(table: Any, key: Any, value: Any, kind: Any = dict) -> Variable:
    """An entry of a dict or a list, which is used through the methods of the class `kind`."""
    read, assign = (partial(each, table, key) for each in (kind.__getitem__, kind.__setitem__))
    return Variable(value, read, assign, table, key)


def is_array(value: object) -> bool:
    """Whether it is one of NumPy's, without importing NumPy or waking a lazy object."""
    return "numpy" in sys.modules and issubclass(type(value), sys.modules["numpy"].ndarray)


def own_attributes(value: object) -> dict[str, Any]:
    """An object's `__dict__`, or an empty dict. Asking as usual would make a lazy module load."""
    try:
        table = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return table if type(table) is dict else {}


def belongs_to_run(module_name: str | None) -> bool:
    """Whether a module is part of Python, of PyTorch, of a trainer or of a tracker."""
    return str(module_name).partition(".")[0] in _RUN_PACKAGES


def closure_variables(function: FunctionType) -> Iterator[Variable]:
    """The variables that a function shares with the functions around it."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        read = partial(getattr, cell, "cell_contents")
        assign = partial(setattr, cell, "cell_contents")
        with suppress(ValueError):  # The cell is still empty.
            yield Variable(read(), read, assign, CLOSURES, name)


def class_variables(kind: type) -> Iterator[Variable]:
    """The methods and the other attributes that a class defines itself."""
    for name, value in vars(kind).items():
        if name == "__call__" or not name.startswith(("__", "_abc_")):
            read = partial(vars(kind).get, name)
            yield Variable(value, read, partial(_assign_in_class, kind, name), kind, name)


def _assign_in_class(kind: type, name: str, value: Any) -> None:
    if name not in vars(kind) or vars(kind)[name] is not value:  # An enum refuses any assignment.
        setattr(kind, name, value)


def slots_of(kind: type) -> Iterator[str]:
    """The attributes that a class and its bases keep outside `__dict__`."""
    for base in kind.__mro__:
        slots = vars(base).get("__slots__", ())
        for slot in [slots] if isinstance(slots, str) else slots:
            if not slot.startswith("__"):
                yield slot


def slot_variables(value: Any) -> Iterator[Variable]:
    """The attributes that an object keeps outside its `__dict__`."""
    for slot in slots_of(type(value)):
        if hasattr(value, slot):
            read = partial(getattr, value, slot)
            yield Variable(read(), read, partial(_assign_in_slot, value, slot), value, slot)


def _assign_in_slot(owner: Any, slot: str, value: Any) -> None:
    with suppress(AttributeError):  # A subclass has made it read-only.
        object.__setattr__(owner, slot, value)


def named_globals(frame: FrameType) -> Iterator[tuple[dict[str, Any], str]]:
    """Each global that the frame's code names, in its own module or in one that it names."""
    names = frame.f_code.co_names
    tables = [frame.f_globals]
    seen = set()
    modules = [sys.modules.get(name) for name in names]  # It may import them itself.
    for table in tables:  # The list grows meanwhile.
        yield from ((table, name) for name in names if name in table)
        for module in [*modules, *map(table.get, names)]:
            if issubclass(type(module), ModuleType) and id(module) not in seen:
                seen.add(id(module))
                if not belongs_to_run(vars(module).get("__name__")):
                    tables.append(vars(module))


def callbacks_running_in(frame: FrameType) -> list[FunctionType]:
    """The closures that may be running in the frame, if PyTorch or a trainer has called it.

    Such a function, like an operator's kernel, may be held where the step's variables do not lead.
    A frame does not tell its function, so this asks the garbage collector, which is slow.
    """
    caller = frame.f_back.f_globals.get("__name__") if frame.f_back else None
    if not frame.f_code.co_freevars or not belongs_to_run(caller):
        return []
    return [each for each in gc.get_referrers(frame.f_code) if type(each) is FunctionType]


def run_reporting_calls(
    action: Callable[[], Any],
    report: Callable[[FrameType], None],
    follow: Callable[[FrameType], Any] | None,
) -> Any:
    """Run `action`, and `report` each function before it first runs, unless it belongs to the run.

    A static search from the step would reach whole libraries, so this follows what really runs.
    `follow` gives the trace function of each call.
    """
    seen: dict[int, CodeType] = {}
    imports = imports_around(sys._getframe())

    def on_call(frame: FrameType, *_: object) -> Any:
        if id(frame.f_code) in seen:
            pass
        elif belongs_to_run(frame.f_globals.get("__name__")):
            seen[id(frame.f_code)] = frame.f_code
        elif imports_around(frame) == imports:  # An import is not undone, so its work must last.
            seen[id(frame.f_code)] = frame.f_code
            report(frame)
        else:
            return None
        return follow and follow(frame)

    # Coverage keeps a stack of calls, so its tracer must come back in the frame where it left.
    previous = sys.gettrace()
    # Python 3.12 reports instructions only if a frame has asked for them before `settrace`.
    sys._getframe().f_trace_opcodes = follow is not None
    sys.settrace(on_call)
    try:
        return action()
    finally:
        sys.settrace(previous)


def imports_around(frame: FrameType) -> int:
    """How many modules are running their top-level code, in the frame and its callers."""
    return sum(outer.f_code.co_name == "<module>" for outer, _ in traceback.walk_stack(frame))
