"""Runs a serialized engine on PyTorch's current CUDA stream."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch

from .. import library
from ..errors import EngineError
from ..library import TORCH_TYPES, take_errors, trt

_ALIGNMENT = 256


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
        engine = self._engine
        names = map(engine.get_tensor_name, range(engine.num_io_tensors))
        self._on_host = {n: engine.get_tensor_location(n) == trt.TensorLocation.HOST for n in names}
        """For each input and output, whether TensorRT wants it in the CPU's memory."""

    def run(self, inputs: dict[str, torch.Tensor], outputs: Sequence[str]) -> list[torch.Tensor]:
        with self._lock, torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            capturing = torch.cuda.is_current_stream_capturing()
            if self._finished is not None and not capturing:
                # The context has one workspace, and the last call may have used another stream.
                stream.wait_event(self._finished)
            # PyTorch reuses freed memory in stream order, so these need only outlive the enqueue.
            bound = []
            for name, tensor in inputs.items():
                if name in self._on_host:
                    shape = tuple(tensor.shape)
                    _require(self._context.set_input_shape(name, shape), f"take '{name}'")
                    bound.append(self._bind(name, tensor.cpu() if self._on_host[name] else tensor))
            results = [self._allocate(name) for name in outputs]
            bound += map(self._bind, outputs, results)
            _require(self._context.execute_async_v3(stream.cuda_stream), "run the engine")
            if not capturing:
                self._finished = stream.record_event()
            if any(self._on_host.values()):
                stream.synchronize()
            return [result.to(self._device) for result in results]

    def _bind(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        memory = bindable(tensor)
        _require(self._context.set_tensor_address(name, memory.data_ptr()), f"bind '{name}'")
        return memory

    def _allocate(self, name: str) -> torch.Tensor:
        try:
            shape = tuple(self._context.get_tensor_shape(name))
        except ValueError:  # The input sizes contradict each other, or fail an assertion.
            shape = (-1,)
        _require(all(size >= 0 for size in shape), f"work out the shape of '{name}'")
        dtype = TORCH_TYPES[self._engine.get_tensor_dtype(name).name]
        return allocate(shape, dtype, torch.device("cpu") if self._on_host[name] else self._device)


def deserialize(runtime: Any, serialized: bytes) -> Any:
    engine = runtime.deserialize_cuda_engine(serialized)
    if engine is None:
        raise EngineError(
            f"TensorRT could not load the engine: {take_errors()} An engine needs a GPU that it "
            f"was built for, and the TensorRT version that built it (this is {library.version()})."
        )
    return engine


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An empty tensor on a 256-byte boundary, which PyTorch's allocators do not promise."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    spare = tensor.new_empty(tensor.numel() + _ALIGNMENT)
    start = -spare.data_ptr() % _ALIGNMENT // dtype.itemsize
    return spare[start : start + tensor.numel()].view(tensor.shape)


def bindable(tensor: torch.Tensor) -> torch.Tensor:
    """Memory as TensorRT wants it: dense, aligned to 256 bytes, and never at address 0."""
    if tensor.numel() == 0:
        return allocate([1], tensor.dtype, tensor.device)
    if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    return allocate(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)


def _require(succeeded: bool, action: str) -> None:
    if not succeeded:
        raise EngineError(f"TensorRT could not {action}: {take_errors()}")
