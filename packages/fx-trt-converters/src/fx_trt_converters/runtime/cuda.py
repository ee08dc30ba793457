"""Runs a serialized engine on PyTorch's current CUDA stream."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch

from .. import library
from ..errors import EngineError
from ..library import TORCH_TYPES, take_errors, trt


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise EngineError(
            "Running an engine needs an NVIDIA GPU and a CUDA build of PyTorch, and none is "
            'available. `runtime="reference"` computes the same networks with the CPU evaluator, '
            "which is for checking and not for speed."
        )


def require_version(built_with: str) -> None:
    if built_with != library.version():
        raise EngineError(
            f"The engine was built with {built_with}, and this is {library.version()}. An engine "
            "runs only on the version that built it: compile the model again, or install that one."
        )


class Session:
    """An engine, loaded on one device."""

    def __init__(self, serialized: bytes, device: torch.device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._finished: torch.cuda.Event | None = None
        take_errors()
        with torch.cuda.device(device):
            self._runtime = trt.Runtime(library.logger())
            self._engine = deserialize(self._runtime, serialized)
            self._context = self._engine.create_execution_context()
        if self._context is None:
            raise EngineError(f"TensorRT made no execution context: {take_errors()}")

    def run(self, inputs: dict[str, torch.Tensor], outputs: Sequence[str]) -> list[torch.Tensor]:
        with self._lock, torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            capturing = torch.cuda.is_current_stream_capturing()
            if self._finished is not None and not capturing:
                # The context has one workspace, and the last call may have used another stream.
                stream.wait_event(self._finished)
            for name, tensor in inputs.items():
                _require(self._context.set_input_shape(name, tuple(tensor.shape)), f"take '{name}'")
            results = [self._allocate(name) for name in outputs]
            bound = {name: bindable(tensor) for name, tensor in inputs.items()}
            bound |= {name: bindable(t) for name, t in zip(outputs, results, strict=True)}
            for name, tensor in bound.items():
                _require(
                    self._context.set_tensor_address(name, tensor.data_ptr()), f"bind '{name}'"
                )
            _require(self._context.execute_async_v3(stream.cuda_stream), "run the engine")
            if not capturing:
                self._finished = stream.record_event()
        return results

    def _allocate(self, name: str) -> torch.Tensor:
        try:
            shape = tuple(self._context.get_tensor_shape(name))
        except ValueError:  # The input sizes contradict each other, or fail an assertion.
            shape = (-1,)
        _require(all(size >= 0 for size in shape), f"work out the shape of '{name}'")
        dtype = TORCH_TYPES[self._engine.get_tensor_dtype(name).name]
        return torch.empty(shape, dtype=dtype, device=self._device)


def deserialize(runtime: Any, serialized: bytes) -> Any:
    engine = runtime.deserialize_cuda_engine(serialized)
    if engine is None:
        raise EngineError(
            f"TensorRT could not load the engine: {take_errors()} An engine needs a GPU that it "
            f"was built for, and the TensorRT version that built it (this is {library.version()})."
        )
    return engine


def bindable(tensor: torch.Tensor) -> torch.Tensor:
    """Memory as TensorRT wants it: dense, aligned to 256 bytes, and never at address 0."""
    if tensor.numel() == 0:
        return tensor.new_empty(1)
    if tensor.is_contiguous() and tensor.data_ptr() % 256 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _require(succeeded: bool, action: str) -> None:
    if not succeeded:
        raise EngineError(f"TensorRT could not {action}: {take_errors()}")
