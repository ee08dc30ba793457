"""Reads weights that NumPy has no type for. This is the one use of the bindings' memory layout."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from ..library import TORCH_TYPES


class _Weights(ctypes.Structure):
    """`nvinfer1::Weights`, as NvInferRuntime.h declares it."""

    _fields_ = (("type", ctypes.c_int32), ("values", ctypes.c_void_p), ("count", ctypes.c_int64))


def view(weights: Any) -> torch.Tensor:
    """The data of a `Weights` object, which has no accessor for bfloat16."""
    if weights.size == 0:
        return torch.empty(0)
    if weights.dtype.name not in TORCH_TYPES:
        raise NotImplementedError(f"The CPU evaluator does not know {weights.dtype.name} weights.")
    # A pybind11 object holds the address of its C++ value right after the Python header.
    address = ctypes.c_void_p.from_address(id(weights) + object.__basicsize__).value
    raw = _Weights.from_address(address) if address else None
    if raw is None or (raw.type, raw.count) != (int(weights.dtype), weights.size):
        raise NotImplementedError(
            f"The CPU evaluator cannot read {weights.dtype.name} weights from this TensorRT."
        )
    data = (ctypes.c_char * weights.nbytes).from_address(raw.values)
    return torch.frombuffer(data, dtype=TORCH_TYPES[weights.dtype.name])
