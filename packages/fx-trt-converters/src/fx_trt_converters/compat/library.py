"""Finds the installed TensorRT on first use, and collects what it logs."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch

from ..errors import MissingTensorRTError

ITensor: TypeAlias = Any
ILayer: TypeAlias = Any
INetworkDefinition: TypeAlias = Any

_PACKAGES = ("tensorrt_rtx", "tensorrt")
_TYPE_NAMES = {
    torch.float32: "FLOAT",
    torch.float16: "HALF",
    torch.bfloat16: "BF16",
    torch.int64: "INT64",
    torch.int32: "INT32",
    torch.int8: "INT8",
    torch.uint8: "UINT8",
    torch.bool: "BOOL",
}
TORCH_TYPES = {name: dtype for dtype, name in _TYPE_NAMES.items()}

_log = logging.getLogger("fx_trt_converters.tensorrt")
_thread = threading.local()


@functools.cache
def load() -> Any:
    """The TensorRT module: the one that `FX_TRT_LIBRARY` names, else RTX if it serves this GPU."""
    chosen = os.environ.get("FX_TRT_LIBRARY", "").strip().lower().replace("-", "_")
    if chosen and chosen not in _PACKAGES:
        raise MissingTensorRTError(
            f"FX_TRT_LIBRARY is '{chosen}'. Set it to 'tensorrt_rtx' or 'tensorrt', or unset it."
        )
    candidates = (chosen,) if chosen else _PACKAGES
    installed = [name for name in candidates if importlib.util.find_spec(name) is not None]
    for name in installed:
        try:
            module = importlib.import_module(name)
        except (ImportError, OSError) as error:
            raise MissingTensorRTError(
                f"{name} is installed, but does not load: {error}"
            ) from error
        if name == installed[-1] or _serves_local_gpu(module):
            return module
    raise MissingTensorRTError(
        f"TensorRT is not installed (looked for {' and '.join(candidates)}). Run "
        "`pip install tensorrt-rtx` (the extra [rtx]), which needs no GPU, or "
        "`pip install tensorrt` (the extra [tensorrt]). Neither has a build for macOS."
    )


def _serves_local_gpu(rtx: Any) -> bool:
    if not torch.cuda.is_available():
        return True
    return "SM{}{}".format(*torch.cuda.get_device_capability()) in rtx.ComputeCapability.__members__


class _Lazy:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Tools that inspect modules must not load TensorRT.
            raise AttributeError(name)
        return getattr(load(), name)


trt: Any = _Lazy()


def version() -> str:
    """The library and its version, such as 'tensorrt_rtx 1.7.1.116'."""
    return f"{load().__name__} {load().__version__}"


def trt_type(dtype: torch.dtype) -> Any:
    return getattr(trt.DataType, _TYPE_NAMES[dtype])


def has_type(dtype: torch.dtype) -> bool:
    return dtype in _TYPE_NAMES


@functools.cache
def logger() -> Any:
    """The process's logger. TensorRT keeps the first that it is given, so there is only one."""

    def log(self: Any, severity: Any, message: str) -> None:
        # The builder looks for a GPU, logs that there is none, and carries on.
        if severity.name in ("ERROR", "INTERNAL_ERROR") and "catchCudaError" not in message:
            _thread.errors = [*getattr(_thread, "errors", [])[-7:], message]
        if (recording := getattr(_thread, "recording", None)) is not None:
            recording.append(message)
        _log.debug("%s: %s", severity.name, message)

    return type("Logger", (trt.ILogger,), {"log": log})()


@contextmanager
def recorded_log() -> Iterator[list[str]]:
    """Collect all that TensorRT logs on this thread."""
    _thread.recording = []
    try:
        yield _thread.recording
    finally:
        _thread.recording = None


def take_errors() -> str:
    """What TensorRT logged as errors on this thread since the last call."""
    errors = getattr(_thread, "errors", [])
    _thread.errors = []
    # The position in NVIDIA's sources helps no user.
    cleaned = (re.sub(r"\s*In \S+ at /\S+:\d+", "", error).strip() for error in errors)
    return " ".join(dict.fromkeys(cleaned))
