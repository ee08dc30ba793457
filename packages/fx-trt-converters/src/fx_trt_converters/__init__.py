"""PyTorch to a TensorRT engine, built and checked without a GPU."""

from . import reference
from .builder.net import constant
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
from .network import Network, convert
from .registry import tensorrt_converter

__version__ = "0.0.0"

__all__ = [
    "BuildError",
    "ConversionError",
    "EngineError",
    "FormatError",
    "FxTrtError",
    "InputError",
    "MissingTensorRTError",
    "Network",
    "TraceError",
    "UnsupportedError",
    "constant",
    "convert",
    "reference",
    "tensorrt_converter",
]
