"""The module that `compile` returns."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ..compat import autocast
from ..errors import InputError
from ..findings import MixedPrecision, Unsupported, count, describe
from ..program.signature import Signature
from .cuda import refuse_capture, require_gpu
from .engine import Engine, gpu_of
from .stale_caches import refuse_stale_caches
from .steps import Schedule

Runtime = Literal["cuda", "reference"]


def require_runtime(runtime: str) -> None:
    if runtime not in ("cuda", "reference"):
        raise InputError(f"`runtime` must be 'cuda' or 'reference', not {runtime!r}.")
    if runtime == "cuda":
        require_gpu()


@dataclass(frozen=True)
class Contents:
    """All of a compiled module but its engines and constants."""

    signature: Signature
    schedule: Schedule
    unsupported: tuple[Unsupported, ...]
    notes: tuple[str, ...]
    built_with: str
    precision: MixedPrecision | None = None


class CompiledModule(torch.nn.Module):
    """TensorRT engines with PyTorch operations between them. `compile` and `load` make these.

    The engines are the submodules `engine_0`, `engine_1` and so on.

    Args:
        contents: The signature and the steps. This and the other arguments are internal.
        engines: The engines by name.
        constants: The tensors that the steps in PyTorch read.
        runtime: Where the engines run.

    Attributes:
        runtime: "cuda" or "reference".
    """

    def __init__(
        self,
        contents: Contents,
        engines: Mapping[str, Engine],
        constants: Mapping[str, Any],
        runtime: Runtime,
    ) -> None:
        super().__init__()
        self._contents = contents
        self._constants = dict(constants)
        self._placed: dict[torch.device, dict[str, Any]] = {}
        self.runtime: Runtime = runtime
        for name, engine in engines.items():
            self.add_module(name, engine)
        self.eval()

    @property
    def unsupported(self) -> tuple[Unsupported, ...]:
        """The operations that stayed in PyTorch, and why."""
        return self._contents.unsupported

    @property
    def notes(self) -> tuple[str, ...]:
        """How the model was mapped to TensorRT, such as its quantization."""
        return self._contents.notes

    @property
    def precision(self) -> MixedPrecision | None:
        """What `precision=` chose, or None without it."""
        return self._contents.precision

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Run the module, without gradients. Call it as you call the model.

        Raises:
            InputError: An input has the wrong type or device, or a size outside the profile.
            EngineError: TensorRT cannot load or run an engine on this GPU.
        """
        if self.runtime == "cuda":
            refuse_capture()  # Checking an index waits for the GPU, which would break a capture.
        signature, schedule = self._contents.signature, self._contents.schedule
        tensors = signature.flatten(inputs, kwargs)
        refuse_stale_caches(self, [*inputs, *kwargs.values()])
        device = gpu_of(tensors) if self.runtime == "cuda" else torch.device("cpu")
        placed = [x if x.device == device else x.to(device) for x in tensors]
        if device not in self._placed:
            self._placed[device] = {n: _moved(c, device) for n, c in self._constants.items()}
        values = self._placed[device] | dict(zip(schedule.inputs, placed, strict=True))
        with torch.no_grad(), autocast.suspended():
            return signature.unflatten(schedule.run(values, self.get_submodule, device), tensors)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the module to one zip file, whole or not at all. `load` reads it.

        Raises:
            InputError: The path is a folder, or its folder does not exist.
            FormatError: A step in PyTorch is Python code, which only a pickle could store.
        """
        from .archive import save

        engines = {name: m for name, m in self.named_children() if isinstance(m, Engine)}
        save(path, self._contents, engines, self._constants)

    def extra_repr(self) -> str:
        lines = [f"runtime={self.runtime!r}"]
        if self.unsupported:
            lines.append(f"{count(len(self.unsupported), 'operation')} in PyTorch:")
            lines.append(describe(self.unsupported))
        return "\n".join(lines)


def start_engines(module: CompiledModule, tensors: Sequence[torch.Tensor] = ()) -> None:
    """Load and test the engines now, on the GPU of the `tensors` or else on the current one."""
    if module.runtime == "cuda":
        device = gpu_of([tensor for tensor in tensors if tensor.is_cuda][:1])
        for child in module.children():
            assert isinstance(child, Engine)
            child.session_on(device)


def _moved(constant: Any, device: torch.device) -> Any:
    if isinstance(constant, list | tuple):
        return [_moved(item, device) for item in constant]
    is_elsewhere = isinstance(constant, torch.Tensor) and constant.device != device
    return constant.to(device) if is_elsewhere else constant
