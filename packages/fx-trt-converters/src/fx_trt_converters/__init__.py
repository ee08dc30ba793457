"""PyTorch to a TensorRT engine, built and checked without a GPU."""

import importlib
from typing import TYPE_CHECKING

from .api.report import Report
from .errors import (
    BuildError,
    ConversionError,
    EngineError,
    FormatError,
    FxTrtError,
    InputError,
    MismatchError,
    MissingTensorRTError,
    TraceError,
    UnsupportedError,
)
from .findings import Divergence, Float32Module, MixedPrecision, Overflow, Trial, Unsupported

__version__ = "0.2.0"

__all__ = [
    "BuildError",
    "CompiledModule",
    "ConversionError",
    "Divergence",
    "EngineError",
    "Float32Module",
    "FormatError",
    "FxTrtError",
    "InputError",
    "MismatchError",
    "MissingTensorRTError",
    "MixedPrecision",
    "Network",
    "Overflow",
    "Report",
    "TraceError",
    "Trial",
    "Unsupported",
    "UnsupportedError",
    "check",
    "compile",
    "constant",
    "convert",
    "load",
    "nms",
    "reference",
    "tensorrt_converter",
]

# The rest imports PyTorch, which takes seconds. It loads on first use, so that the command can
# answer `--help` at once and handle Ctrl-C from its start.
if TYPE_CHECKING:
    from . import reference
    from .api.checking import check
    from .api.compiling import compile
    from .api.network import Network, convert
    from .builder.net import constant
    from .registry import tensorrt_converter
    from .runtime.archive import load
    from .runtime.module import CompiledModule
    from .suppression import nms
else:
    _HOMES = {
        "CompiledModule": ".runtime.module",
        "Network": ".api.network",
        "check": ".api.checking",
        "compile": ".api.compiling",
        "constant": ".builder.net",
        "convert": ".api.network",
        "load": ".runtime.archive",
        "nms": ".suppression",
        "tensorrt_converter": ".registry",
    }

    def __getattr__(name: str) -> object:
        if name == "reference":
            return importlib.import_module(".reference", __name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name], __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
