"""PyTorch to a TensorRT engine, built and checked without a GPU."""

from . import reference
from .builder.net import constant
from .checking import check
from .compiling import compile
from .errors import (
    BuildError,
    ConversionError,
    EngineError,
    FormatError,
    FxTrtError,
    InputError,
    MissingTensorRTError,
    TraceError,
    UnsupportedError,
)
from .findings import Divergence, Unsupported
from .network import Network, convert
from .registry import tensorrt_converter
from .report import Report
from .runtime.archive import load
from .runtime.module import CompiledModule

__version__ = "0.0.0"

__all__ = [
    "BuildError",
    "CompiledModule",
    "ConversionError",
    "Divergence",
    "EngineError",
    "FormatError",
    "FxTrtError",
    "InputError",
    "MissingTensorRTError",
    "Network",
    "Report",
    "TraceError",
    "Unsupported",
    "UnsupportedError",
    "check",
    "compile",
    "constant",
    "convert",
    "load",
    "reference",
    "tensorrt_converter",
]
