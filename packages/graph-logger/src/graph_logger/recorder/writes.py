"""Tells which Python object a frame is about to write to.

Python has no hook for that, and shows a trace function no operands. So this works out the operands
from the instructions, each of which is known by where its expression begins in the source.
"""

import dis
import gc
import sys
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from inspect import getattr_static
from itertools import chain
from types import CodeType, FrameType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from graph_logger.recorder.variables import CLOSURES, belongs_to_run, is_array, own_attributes

EDITING_METHODS = frozenset(
    {"append", "appendleft", "extend", "extendleft", "insert", "pop", "popleft", "popitem"}
    | {"remove", "clear", "sort", "reverse", "rotate", "update", "setdefault", "move_to_end"}
    | {"add", "discard", "difference_update", "intersection_update", "symmetric_difference_update"}
    | {"fill", "put", "partition", "resize", "fromlist", "frombytes", "__setitem__", "__delitem__"}
    | {"paste", "putpixel", "putdata", "putalpha", "alpha_composite"}
)
"""The methods that change a container, an array or an image."""

# The functions that change their first argument.
_EDITING_FUNCTIONS = frozenset(
    {"setattr", "delattr", "__setattr__", "setitem", "delitem", "iadd", "ior"}
    | {"_count_elements", "Draw"}
    | {"heappush", "heappop", "heappushpop", "heapreplace", "heapify"}
    | {"insort", "insort_left", "insort_right", "shuffle", "copyto", "place", "putmask", "at"}
)
_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "STORE_FAST_LOAD_FAST")
_WRITES = ("_ATTR", "_SUBSCR", "_SLICE", "_GLOBAL", "_DEREF")
_NOT_TRACED = ("graph_logger", "importlib", "_frozen_importlib", "torch._")
_Start = tuple[int, float]
"""A line and a column. An instruction may load a second variable, which gets half a column more."""

Report = Callable[[object, object], None]
"""Gets the owner, and the attribute or the key that is written, or None if that is not known."""


class _Operand(NamedTuple):
    """The values that an expression may have, and where it took them from."""

    values: list[Any]
    owners: list[Any]
    key: object = None


@dataclass(slots=True)
class _Within:
    """Stands for an unknown value that is one of the sources, or that one of them holds."""

    sources: list[Any]


def trace_writes(frame: FrameType, report: Report) -> Any:
    """The trace function for a new frame, if it needs one."""
    module = frame.f_globals.get("__name__")
    caller = getattr(frame.f_back and frame.f_back.f_trace, "func", None)
    if belongs_to_run(module) and (caller is None or str(module).startswith(_NOT_TRACED)):
        return None
    # Since Python 3.13, asking for instructions has no effect until the frame has its function.
    frame.f_trace = partial(_FrameTracer(report, caller if type(caller) is _FrameTracer else None))
    frame.f_trace_lines = False
    frame.f_trace_opcodes = bool(_instructions(frame.f_code))
    return frame.f_trace


def _is_write(step: dis.Instruction) -> bool:
    return step.opname.startswith(("STORE", "DELETE")) and step.opname.endswith(_WRITES)


def _is_in_place(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_OP" and step.argrepr.endswith("=")


def _has_out_keyword(code: CodeType) -> bool:
    return any(type(constant) is tuple and "out" in constant for constant in code.co_consts)


@lru_cache(maxsize=4096)
def _instructions(code: CodeType) -> dict[int, dis.Instruction]:
    """By their offsets. Code that can write to nothing has none."""
    steps = list(dis.get_instructions(code))
    edits = not (EDITING_METHODS | _EDITING_FUNCTIONS).isdisjoint(code.co_names)
    if not (edits or _has_out_keyword(code) or any(_is_write(e) or _is_in_place(e) for e in steps)):
        return {}
    found: dict[int, dis.Instruction] = {}
    for step in reversed(steps):  # A trace function is called at an instruction's prefix.
        is_prefix = step.opname == "EXTENDED_ARG"
        found[step.offset] = found[step.offset + 2] if is_prefix else step
    return found


class _FrameTracer:
    def __init__(self, report: Report, caller: "_FrameTracer | None") -> None:
        self._report = report
        self._caller = caller
        self._operands: dict[_Start, _Operand] = {}
        self._running: _Start | None = None
        self._latest: object = None
        self._second: tuple[_Start, str] | None = None

    def __call__(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "opcode":
            try:
                self._before(frame, _instructions(frame.f_code)[frame.f_lasti])
            except BaseException:
                # Python now stops tracing and drops the frame's function, but `finally` may write.
                weakref.finalize(frame.f_trace, self._resume, frame, sys.gettrace())
                raise
        elif event == "return" and self._caller is not None:
            self._caller._take_result(result)
        # Before 3.13, Python now writes the locals back. Stale ones would undo a thread's write.
        frame.f_locals  # noqa: B018

    def _resume(self, frame: FrameType, trace: Any) -> None:
        sys.settrace(trace)
        frame.f_trace = partial(self)
        frame.f_trace_opcodes = True

    def _take_result(self, result: Any) -> None:
        """A property, an operator or a call has returned this."""
        if self._running in self._operands:
            _, owners, key = self._operands[self._running]
            self._set(self._running, [result], owners, key)

    def _set(self, start: _Start, values: list[Any], owners: Any = (), key: object = None) -> None:
        # Holding a tensor would raise the peak of memory, and the recorder sees writes to those.
        values = [value for value in values if not issubclass(type(value), Tensor)]
        self._operands[start] = _Operand(values, owners, key)

    def _before(self, frame: FrameType, step: Any) -> None:
        if step is self._latest:  # It was reported at its prefix too.
            return
        self._latest = step
        name, where = step.opname, step.positions
        start = (where.lineno or 0, where.col_offset or 0)
        self._running = None
        if self._second is not None:  # It may have been stored by the instruction that loads it.
            place, variable = self._second
            self._set(place, [frame.f_locals.get(variable)], key=variable)
            self._second = None
        if name.startswith(("STORE_FAST", "POP_TOP")):
            self._operands.clear()
        if name.startswith(_LOADS):
            variable, *more = step.argval if type(step.argval) is tuple else (step.argval,)
            table = frame.f_globals if name == "LOAD_GLOBAL" else frame.f_locals
            self._set(start, [table.get(variable, frame.f_builtins.get(variable))], key=variable)
            self._second = ((start[0], start[1] + 0.5), more[0]) if more else None
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            if type(step.argval) is not tuple:  # The keywords of a call have its own start.
                self._set(start, [step.argval])
        elif name.endswith(("_GLOBAL", "_DEREF")):
            self._report(frame.f_globals if "GLOBAL" in name else CLOSURES, step.argval)
        elif name.endswith((*_WRITES, "_METHOD")) or name.startswith(("BINARY_OP", "CALL")):
            end = (where.end_lineno or 0, where.end_col_offset or sys.maxsize)
            self._operate(frame.f_code, step, start, end)

    def _operate(self, code: CodeType, step: dis.Instruction, start: _Start, end: _Start) -> None:
        """An instruction that takes the expression at its start, and those inside it."""
        name, operands = step.opname, self._operands
        inner = [operands.pop(each).values for each in sorted(operands) if start < each < end]
        first = operands.get(start)
        if first is None:  # It was loaded second, is in brackets, or is on an earlier line.
            second = [operands.pop(each).values for each in [e for e in operands if e[1] % 1][-1:]]
            earlier = [operands[each].values for each in sorted(operands) if each < start]
            first = _Operand([*chain(*(second or inner or earlier[-1:]))], [])
        self._running = start
        if name.endswith(("_ATTR", "_METHOD")):
            key = step.argval
            if _is_write(step):
                self._write([*first.values, *map(own_attributes, first.values)], key)
            elif key in EDITING_METHODS:
                self._write(first.values, None)
            self._set(start, [_attribute(each, key) for each in first.values], first.values, key)
        elif name.endswith(("_SUBSCR", "_SLICE")) or step.argrepr == "[]":
            key = _only(inner)
            if _is_write(step):
                self._write(first.values, key)
            self._set(start, [v for e in first.values for v in _items(e, key)], first.values, key)
        elif name.startswith("CALL"):
            self._call(code, first, inner)
            self._set(start, _result(first, inner))
        else:
            if _is_in_place(step):
                self._write(first.values, None)
            # After `a.b += c` has added, it stores in `a`.
            self._set(start, first.owners if _is_in_place(step) else [])
        if _is_write(step):
            operands.clear()

    def _call(self, code: CodeType, function: _Operand, arguments: list[list[Any]]) -> None:
        name = str(function.key)
        is_unbound = any(issubclass(type(owner), type) for owner in function.owners)
        if arguments and (name in _EDITING_FUNCTIONS or (is_unbound and name in EDITING_METHODS)):
            key = _only(arguments[1:]) if "attr" in name else None
            self._write([*arguments[0], *map(own_attributes, arguments[0])], key)
        numpy = sys.modules.get("numpy")
        is_numpy = any(owner is numpy or is_array(owner) for owner in function.owners)
        if is_numpy and _has_out_keyword(code):
            self._write([*chain(*arguments[1:] or arguments)], None)

    def _write(self, owners: list[Any], key: object) -> None:
        for owner in owners:
            if type(owner) is _Within:
                known = [each for each in owner.sources if type(each) is not _Within]
                self._write([*owner.sources, *gc.get_referents(*known)], None)
            else:
                self._report(owner, key)


def _only(operands: list[list[Any]]) -> object:
    """The value of the first operand, if it is known and is a plain key."""
    values = operands[0] if operands else []
    return values[0] if len(values) == 1 and type(values[0]) in (str, int) else None


def _attribute(owner: Any, name: str) -> Any:
    if type(owner) is _Within or is_array(owner):  # Such as `T` and `flat`, which are views.
        return owner
    if name == "__dict__":
        return own_attributes(owner)
    value = getattr_static(owner, name, None)
    with suppress(AttributeError, TypeError):
        return value.__get__(owner) if type(value) is MemberDescriptorType else value
    return None


def _items(owner: Any, key: Any) -> list[Any]:
    """What `owner[key]` may be. A part of an array is a view of it."""
    for kind in (dict, list, tuple, deque):
        if issubclass(type(owner), kind):
            with suppress(LookupError, TypeError):
                if key is not None:
                    return [dict.get(owner, key) if kind is dict else kind.__getitem__(owner, key)]
            return [_Within([owner])]
    return [owner]


def _result(function: _Operand, arguments: list[list[Any]]) -> list[Any]:
    """What a function of C may return that was there before. One of Python will tell."""
    first = arguments[0] if arguments else []
    if function.key in ("get", "setdefault"):
        return [item for owner in function.owners for item in _items(owner, _only(arguments))]
    if function.key == "getattr":
        return [_attribute(owner, str(_only(arguments[1:]))) for owner in first]
    if function.key == "vars":
        return list(map(own_attributes, first))
    owners = [each for each in function.owners if not issubclass(type(each), ModuleType)]
    return [_Within([*owners, *first])]
