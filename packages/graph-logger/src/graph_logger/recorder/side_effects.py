"""Keeps a replay from doing what cannot be taken back: fetching, printing, logging and sending."""

import builtins
import csv
import ctypes
import io
import os
import queue
import sys
from _thread import LockType
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from functools import lru_cache, partial
from mmap import mmap
from multiprocessing.queues import Queue
from threading import Thread
from typing import Any
from unittest.mock import patch

from torch.utils.data import DataLoader

from graph_logger.recorder.extensions import unknown_library, unknown_library_of_operator
from graph_logger.recorder.variables import belongs_to_run, imports_around

IS_REPLAYING = ContextVar("is_replaying", default=False)
"""True on the thread of a replay alone. Other threads, such as a prefetcher's, go on as usual."""

IN_OWN_PASS = ContextVar("in_own_pass", default=False)
"""The same for a replay or a `capture`."""

_STREAMS = (
    *(Iterator, DataLoader, queue.Queue, queue.SimpleQueue, Queue),
    *(csv.DictWriter, type(csv.writer(io.StringIO()))),
)

_C_DATA = (ctypes.Array, ctypes.Structure, ctypes._SimpleCData)

_FETCHES = "the step fetches data from an iterator or a queue, and would take more of it"
_USES_THREAD = "the step hands work to another thread or process"
_WRITES = "the step writes, moves or deletes a file"
_SENDS = "the step uses a network connection or a database"

# The modules of the standard library whose objects hide their state, such as a running hash.
_OPAQUE_MODULES = frozenset(
    {"_blake2", "_bz2", "_hashlib", "_lzma", "_sha3", "multiprocessing.sharedctypes", "zlib"}
)
# Pillow's objects that write to an image's own pixels, and not to the replay's copy of them.
_PIXEL_WRITERS = ("ImagingDraw", "PixelAccess")
# The methods of a stand-in that change nothing, and so reach the real object.
_HARMLESS_METHODS = frozenset({"empty", "fileno", "flush", "isatty", "qsize", "tell"})

# By module, the functions that a replay passes over.
_SKIPPED = {
    "builtins": ["breakpoint"],
    "pdb": ["Pdb.set_trace"],
    "logging": ["Logger.handle"],
    "os": ["mkdir"],
    "tqdm.std": ["tqdm.update", "tqdm.display"],
    "torch": ["save"],
    "torch.profiler.profiler": ["profile.step"],
    "safetensors.torch": ["serialize_file"],
    "torch.utils.tensorboard.writer": ["FileWriter.add_event"],
    "tensorboardX.writer": ["FileWriter.add_event"],
    "wandb": ["log"],
    "wandb.sdk.wandb_run": ["Run.log"],
    "mlflow.tracking.client": ["MlflowClient.log_metric", "MlflowClient.log_batch"],
    "comet_ml.experiment": [
        "CometExperiment.log_metric",
        "CometExperiment.log_metrics",
        "CometExperiment.__internal_api__log_metrics__",
    ],
    "lightning.fabric.loggers.csv_logs": ["_ExperimentWriter.log_metrics"],
    "lightning_fabric.loggers.csv_logs": ["_ExperimentWriter.log_metrics"],
}

# A replay passes over these too, unless a module calls them while it is imported.
_REGISTRATIONS = {
    "atexit": ["register", "unregister"],
    "logging": ["basicConfig", "Logger.addHandler", "Logger.removeHandler"],
}

# By reason and module, the functions that end a replay.
# Python writes its `.pyc` files through `posix` and not `os`, so imports still work.
_REFUSED = {
    _WRITES: {
        "os": ["remove", "unlink", "rename", "replace", "rmdir", "truncate", "write"],
        "pyarrow.csv": ["write_csv"],
        "pyarrow.dataset": ["write_dataset"],
        "pyarrow.feather": ["write_feather"],
        "pyarrow.parquet.core": ["ParquetWriter.__init__", "ParquetWriter.write_table"],
    },
    _SENDS: {
        "socket": ["socket.connect", "socket.send", "socket.sendall", "socket.sendto"],
        "ssl": ["SSLSocket.send"],
        "sqlite3": ["connect"],
    },
    # pandas keeps a table's columns in compiled objects, which cannot be put back.
    "the step writes to a table of pandas": {
        "pandas.core.frame": ["DataFrame.__setitem__", "DataFrame.insert", "DataFrame._set_value"],
        "pandas.core.indexing": ["_LocationIndexer.__setitem__"],
        "pandas.core.series": ["Series.__setitem__", "Series._set_value"],
    },
    _USES_THREAD: {
        "asyncio.base_events": ["BaseEventLoop.call_soon_threadsafe"],
        "concurrent.futures.process": ["ProcessPoolExecutor.submit"],
        "concurrent.futures.thread": ["ThreadPoolExecutor.submit"],
        "multiprocessing.connection": ["Connection.send", "Connection.send_bytes"],
        "multiprocessing.pool": ["Pool._check_running"],
        "multiprocessing.process": ["BaseProcess.start"],
        "os": ["system"],
        "queue": ["Queue.put", "Queue.get"],
        "subprocess": ["Popen.__init__"],
        "threading": ["Barrier.wait", "Semaphore.acquire", "Semaphore.release", "Thread.start"],
    },
}


class Unrepeatable(BaseException):
    """Ends a replay, with the reason. The step's own `except Exception` must not catch it."""


def why_irreversible(value: Any) -> str:
    """Why the use of a value cannot be taken back, or an empty string if it can."""
    kind: Any = type(value)
    if issubclass(kind, _STREAMS):  # An open file is an iterator too.
        return _FETCHES
    if kind is LockType and value.locked():  # The real step may hold it, and wait for the replay.
        return "the step takes a lock that is already held"
    if kind.__module__ == "sqlite3":
        return _SENDS
    if hides_state(kind) or kind is mmap or issubclass(kind, _C_DATA):
        return f"the step uses a {kind.__name__} object, whose state cannot be saved"
    if library := unknown_library(value):
        return _uses_compiled_code(library)
    return _USES_THREAD if runs_a_thread(value) else ""


@lru_cache(maxsize=1024)
def hides_state(kind: type) -> bool:
    """Whether Python cannot save what an object of this class keeps in memory."""
    is_opaque = kind.__module__ in _OPAQUE_MODULES or kind.__name__ in _PIXEL_WRITERS
    is_iterator = issubclass(kind, Iterator) and belongs_to_run(kind.__module__)
    return is_opaque or (is_iterator and not hasattr(kind, "fileno"))


def refuse_unknown_operator(name: str) -> None:
    """End a replay before it calls a C++ operator of an unknown library."""
    if library := unknown_library_of_operator(name):
        raise Unrepeatable(_uses_compiled_code(library))


def _uses_compiled_code(library: str) -> str:
    """The reason that ends a replay at a compiled library, with the way around it."""
    return (
        f"the step uses compiled code of {library}, whose state could not be put back. "
        f'If it keeps none, call graph_logger.mark_stateless("{library}") first'
    )


def runs_a_thread(value: Any) -> bool:
    """Whether the object works in the background, as a prefetcher does."""
    kind = type(value)
    if not kind.__dictoffset__ or issubclass(kind, type) or belongs_to_run(kind.__module__):
        return False
    held = [value, *getattr(value, "__dict__", {}).values()]
    return any(issubclass(type(each), Thread) and each.is_alive() for each in held)


class ClosedStream:
    """Takes the place of a value whose use cannot be taken back.

    In a replay it drops what is written. Any other use ends a pass of our own. Other threads, and
    any code that keeps it afterwards, reach the real value through it.
    """

    _stream: Any
    _reason: str

    def __init__(self, stream: Any) -> None:
        vars(self).update(_stream=stream, _reason=why_irreversible(stream) or _FETCHES)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._stream, name)
        if not IN_OWN_PASS.get() or name in _HARMLESS_METHODS:
            return value
        if IS_REPLAYING.get() and (name.startswith(("write", "put")) or name == "close"):
            return _skip
        if name == "buffer":
            return ClosedStream(value)
        return partial(_refuse, self._reason) if callable(value) else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._for_use(), name, value)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        bind = getattr(type(self._stream), "__get__", None)
        return self if bind is None or IS_REPLAYING.get() else bind(self._stream, instance, owner)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._stream)

    def __len__(self) -> int:
        return len(self._stream)

    def __bool__(self) -> bool:
        return bool(self._stream)

    def __iter__(self) -> Any:
        return iter(self._for_use())

    def __next__(self) -> Any:
        return next(self._for_use())

    def __getitem__(self, key: Any) -> Any:
        return self._for_use()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._for_use()[key] = value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._for_use()(*args, **kwargs)

    def __enter__(self) -> Any:
        return self._for_use().__enter__()

    def __exit__(self, *details: object) -> Any:
        return self._stream.__exit__(*details)

    def _for_use(self) -> Any:
        if IN_OWN_PASS.get():
            _refuse(self._reason)
        return self._stream


@contextmanager
def output_withheld() -> Iterator[None]:
    """Drop what this thread prints, logs or appends to a file, and refuse all other output."""
    real_open = builtins.open
    imports = imports_around(sys._getframe())

    def in_imports_only(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if imports_around(sys._getframe()) > imports else None

    def guarded_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "a" in mode or file == os.devnull:
            return real_open(os.devnull, mode, *args, **kwargs)
        if set(mode) & set("wx+"):
            raise Unrepeatable(_WRITES)
        return real_open(file, mode, *args, **kwargs)

    with ExitStack() as stack:
        for flag in (IS_REPLAYING, IN_OWN_PASS):
            stack.callback(flag.reset, flag.set(True))
        if sys.stdout is not None:  # A program without a console has neither stream.
            stack.enter_context(redirect_stdout(ClosedStream(sys.stdout)))
            stack.enter_context(redirect_stderr(ClosedStream(sys.stderr)))
        for owner, name in _loaded(_SKIPPED):
            substitute(stack, owner, name, _skip)
        for owner, name in _loaded(_REGISTRATIONS):
            substitute(stack, owner, name, partial(in_imports_only, getattr(owner, name)))
        for reason, functions in _REFUSED.items():
            for owner, name in _loaded(functions):
                substitute(stack, owner, name, partial(_refuse, reason))
        substitute(stack, builtins, "open", guarded_open)
        substitute(stack, io, "open", guarded_open)
        yield


def guarded_functions() -> dict[int, Callable[..., Any]]:
    """By the id of each module's function that a replay replaces, one that calls its replacement.

    Code that has imported such a function by name would otherwise reach the real one.
    """
    return {
        id(getattr(owner, name)): partial(_call_by_name, owner, name)
        for functions in (_SKIPPED, _REGISTRATIONS, *_REFUSED.values(), {"io": ["open"]})
        for owner, name in _loaded(functions)
        if not isinstance(owner, type)
    }


def _call_by_name(owner: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _loaded(functions: dict[str, list[str]]) -> Iterator[tuple[object, str]]:
    """The owner and the name of each function whose module has been imported."""
    for module, paths in functions.items():
        for path in paths if module in sys.modules else ():
            kind, _, name = path.rpartition(".")
            owner = getattr(sys.modules[module], kind, None) if kind else sys.modules[module]
            if hasattr(owner, name):
                yield owner, name


def substitute(stack: ExitStack, owner: object, name: str, replacement: Callable[..., Any]) -> None:
    """Replace a function or a method for the replay's thread alone, until the stack is closed."""
    original = getattr(owner, name)

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (replacement if IS_REPLAYING.get() else original)(*args, **kwargs)

    stack.enter_context(patch.object(owner, name, choose))


def _skip(*_: Any, **__: Any) -> None:
    pass


def _refuse(reason: str, /, *_: Any, **__: Any) -> None:
    raise Unrepeatable(reason)
