"""Puts back the settings of the whole process that a step may change.

A step often changes one at its start and takes it back at its end. A replay can stop in between.
"""

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.backends import cuda, cudnn

_REQUESTS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")]

_Setting = tuple[Callable[[], Any], Callable[[Any], object]]
"""The functions that read and write a setting."""


def _attribute(owner: object, name: str) -> _Setting:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _determinism() -> tuple[bool, bool]:
    is_on = torch.are_deterministic_algorithms_enabled()
    return is_on, torch.is_deterministic_algorithms_warn_only_enabled()


def _set_determinism(modes: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(modes[0], warn_only=modes[1])


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)


def _set_environment(saved: dict[str, str]) -> None:
    for name in os.environ.keys() - saved.keys():
        del os.environ[name]
    os.environ.update(saved)


_MATMUL_PRECISION: _Setting = torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
_SETTINGS: list[_Setting] = [
    (gc.isenabled, lambda is_on: gc.enable() if is_on else gc.disable()),
    (os.getcwd, os.chdir),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, _set_default_device),
    (torch.get_num_threads, torch.set_num_threads),
    _MATMUL_PRECISION,
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (_determinism, _set_determinism),
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    _attribute(cuda.matmul, "allow_tf32"),
    _attribute(cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    _attribute(cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    _attribute(cudnn, "allow_tf32"),
    _attribute(cudnn, "benchmark"),
    _attribute(cudnn, "deterministic"),
    _attribute(cudnn, "enabled"),
    _attribute(torch.backends.mkldnn, "enabled"),
]
# Newer versions of PyTorch choose TF32 through this attribute.
_PRECISIONS = [
    _attribute(owner, "fp32_precision")
    for owner in (cuda.matmul, getattr(cudnn, "conv", None), getattr(cudnn, "rnn", None))
    if hasattr(owner, "fp32_precision")
]
_SETTINGS += _PRECISIONS

SETTERS = frozenset(
    {"chdir", "set_default_dtype", "set_float32_matmul_precision", "use_deterministic_algorithms"}
    | {"detect_anomaly", "set_detect_anomaly", "sdpa_kernel", "cudnn", "mkldnn", "allow_tf32"}
)
"""The names by which code changes those settings for all threads."""


@contextmanager
def process_settings_kept(is_shared: Callable[[object], bool]) -> Iterator[None]:
    """Leave the settings of PyTorch and of the process as they were, or to the other threads."""
    with ExitStack() as stack:
        if not is_shared(sys.path):
            stack.callback(sys.path.__setitem__, slice(None), sys.path.copy())
        if not is_shared(os.environ):
            stack.callback(_restore, os.environ.copy, _set_environment, os.environ.copy())
        for read, write in _SETTINGS:
            # The folder may be gone, and PyTorch's older TF32 flags raise once a newer one is set.
            with suppress(OSError, RuntimeError):
                stack.callback(_restore, read, write, read())
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Have a GPU compute float32 in full during the block."""
    older = [(_MATMUL_PRECISION, "highest"), (_attribute(cudnn, "allow_tf32"), False)]
    with ExitStack() as stack:
        for read, write in _PRECISIONS:  # The older flags write to these too.
            stack.callback(_restore, read, write, read())
        for (read, write), full in older:
            with suppress(RuntimeError):
                if read() != full:
                    stack.callback(write, read())
                    write(full)
        for read, write in _PRECISIONS:
            if read() == "tf32":
                write("ieee")
        yield


@contextmanager
def collection_paused() -> Iterator[None]:
    """Keep the garbage collector from starting by itself during the block."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Handle a request to stop or to save after the block, which would undo the handler's work."""
    with ExitStack() as afterwards, ExitStack() as handlers:
        is_main = threading.current_thread() is threading.main_thread()
        for number in _REQUESTS if is_main else ():
            handler: Any = signal.getsignal(number)
            if callable(handler) and handler is not signal.default_int_handler:
                handlers.callback(signal.signal, number, handler)
                signal.signal(number, partial(afterwards.callback, handler))
        yield


def _restore(read: Callable[[], Any], write: Callable[[Any], object], saved: Any) -> None:
    with suppress(OSError, RuntimeError):
        if read() == saved:
            return
    write(saved)
