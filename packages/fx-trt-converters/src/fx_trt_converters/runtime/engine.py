"""One engine as a module. Its call is a single operator to profilers and graph recorders."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from ..errors import InputError
from ..program.signature import TensorInput, check_tensors
from ..reference.plan import Plan
from ..reference.running import run
from .cuda import Session, refuse_capture
from .self_test import SelfTest, Tensors, run_self_test

PARTS = ("serialized", "inputs", "outputs", "plan", "profiles", "self_tests")
"""The arguments of `Engine`, and its attributes that a file stores."""
_handles = itertools.count()
_engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()


# `custom_op` would refuse an output that is an input, updated in place.
torch.library.define("fx_trt::engine", "(Tensor[] inputs, int handle) -> Tensor[]")


@torch.library.impl("fx_trt::engine", "default")
def _run_engine(inputs: list[torch.Tensor], handle: int) -> list[torch.Tensor]:
    return _engines[handle].execute(inputs)


_OPERATOR = torch.ops.fx_trt.engine.default


class Engine(torch.nn.Module):
    """With a `plan`, the CPU evaluator computes it. Otherwise it runs on the GPU of its inputs."""

    def __init__(
        self,
        serialized: bytes,
        inputs: Sequence[TensorInput],
        outputs: Sequence[str],
        plan: Plan | None,
        profiles: Sequence[Sequence[TensorInput]] = (),
        self_tests: Sequence[SelfTest] = (),
    ) -> None:
        super().__init__()
        self.serialized = serialized
        self.plan = plan
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self.profiles = tuple(map(tuple, profiles))
        self.self_tests = list(self_tests)
        self._sessions: dict[torch.device, Session] = {}
        self._handle = next(_handles)
        _engines[self._handle] = self

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with torch.no_grad():  # An engine has no gradient.
            return tuple(_OPERATOR(list(inputs), self._handle))

    def execute(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        check_tensors(self.inputs, tensors)
        feed = {spec.name: tensor for spec, tensor in zip(self.inputs, tensors, strict=True)}
        if self.plan is not None:
            results = run(self.plan, feed)
        else:
            results = self.session_on(gpu_of(tensors)).run(feed, self.profile_for(tensors))
        return [results[name] for name in self.outputs]

    def session_on(self, device: torch.device) -> Session:
        if device not in self._sessions:
            self._sessions[device] = start(self.serialized, device, self.self_tests)
        return self._sessions[device]

    def profile_for(self, tensors: Sequence[torch.Tensor]) -> int:
        """The index of the first optimization profile that allows the tensors."""
        for index, specs in enumerate(self.profiles):
            with suppress(InputError):
                check_tensors(specs, tensors)
                return index
        return 0  # There is only one: the module has checked its inputs against them all.

    def extra_repr(self) -> str:
        inputs = ", ".join(spec.name for spec in self.inputs)
        return f"({inputs}) -> ({', '.join(self.outputs)}), {len(self.serialized)} bytes"

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, tuple(getattr(self, part) for part in PARTS)


def start(serialized: bytes, device: torch.device, self_tests: Sequence[SelfTest]) -> Session:
    """Load an engine on a GPU, and see that it computes what the evaluator did."""
    refuse_capture()
    session = Session(serialized, device)
    for test in self_tests:

        def run_on_gpu(inputs: Tensors, profile: int = test["profile"]) -> Tensors:
            return session.run({name: x.to(device) for name, x in inputs.items()}, profile)

        run_self_test(test, run_on_gpu)
    session.save_kernels()
    return session


def gpu_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        found = ", ".join(sorted(map(str, devices)))
        raise InputError(f"All inputs must be on one CUDA device, but they are on {found}.")
    return devices.pop() if devices else torch.device("cuda", torch.cuda.current_device())
