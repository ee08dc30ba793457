"""Refuses a model whose result depends on the clock or on a file, which an engine cannot read."""

from __future__ import annotations

import datetime
import io
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import CodeType, FrameType
from typing import Any

import torch

from ..errors import StateError
from .eager import call_model, run_model
from .flow import Running, is_returned
from .program import Program
from .shared_state import is_library
from .state import preserved

_CLOCK, _FILE = "the clock", "a file"
_CLOCKS = (
    *(time.time, time.time_ns, time.monotonic, time.monotonic_ns),
    *(time.perf_counter, time.perf_counter_ns, time.process_time, time.process_time_ns),
    *(time.localtime, time.gmtime, time.strftime),
)
_FILE_FUNCTIONS = (open, os.open, os.stat, os.listdir, os.scandir)
_COMPILED_READERS = ("imread", "imreadmulti", "fromfile")
"""Those of OpenCV and NumPy. Python does not see them open the file."""
_OPEN_FILES = (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper)
_MACHINERY = ("importlib", "_frozen_importlib", "torch._")
"""What imports and PyTorch's compilers read is no input of the model."""

Calls = tuple[Running, ...]


def run_closed_model(program: Program, tensors: Sequence[torch.Tensor]) -> list[Any]:
    """As `run_model`, unless every call reads something from outside that reaches the result."""
    if program.model is None:
        return run_model(program, tensors)
    with preserved(program.model):
        results, reads = _watched(lambda: call_model(program, tensors))
        if reads:  # A table that is loaded on first use is as constant as a weight.
            reads = _watched(lambda: call_model(program, tensors))[1]
    for calls, source in reads.items():
        code, line, *_ = calls[0]
        raise StateError(
            f"The model reads {source} at {code.co_filename}:{line} in every call, and its result "
            "may depend on that. An engine would keep one value for ever. Pass the value in as an "
            "argument, or read it once in `__init__`."
        )
    return results


def _watched(run: Callable[[], list[Any]]) -> tuple[list[Any], dict[Calls, str]]:
    """The results, and the reads that reach them."""
    reads: dict[Calls, str] = {}
    helpers: set[CodeType] = set()

    def observe(frame: FrameType, event: str, function: Any) -> None:
        if event == "call" and not is_library(frame.f_globals.get("__name__")):
            helpers.add(frame.f_code)
        source = _source_of(function) if event == "c_call" else None
        if source and (calls := _calls_to(frame, function.__name__, source)):
            reads[calls] = source

    def watch() -> list[Any]:
        sys.setprofile(observe)
        try:
            return run()
        finally:
            sys.setprofile(None)

    if sys.getprofile() is None and threading.getprofile() is None:
        results = watch()
    else:  # A thread has one such hook, and that of a compiled profiler cannot be put back.
        with ThreadPoolExecutor(1) as pool:
            results = pool.submit(watch).result()
    return results, {calls: reads[calls] for calls in reads if is_returned(calls, helpers)}


def _source_of(function: Any) -> str | None:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    is_date = type(owner) is type and issubclass(owner, datetime.date)
    if function in _CLOCKS or (is_date and name in ("now", "utcnow", "today")):
        return _CLOCK
    is_read = name in _COMPILED_READERS or (type(owner) in _OPEN_FILES and name.startswith("read"))
    if is_read or function in _FILE_FUNCTIONS:
        return _FILE
    return None


def _calls_to(frame: FrameType | None, callee: str, source: str) -> Calls:
    """The model's own functions that are running, from the innermost one outwards."""
    calls = []
    while frame is not None and frame.f_code is not call_model.__code__:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_MACHINERY):
            return ()
        # An object that is made from a file holds its content.
        holds_it = source == _FILE and frame.f_code.co_name == "__init__"
        if not is_library(module) and not holds_it:
            owner = id(frame.f_locals.get("self"))
            calls.append(Running(frame.f_code, frame.f_lineno, callee, owner))
        callee = frame.f_code.co_name
        frame = frame.f_back
    return tuple(calls)
