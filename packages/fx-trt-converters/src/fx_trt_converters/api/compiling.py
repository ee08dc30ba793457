"""`compile`: engines for what converts, PyTorch for the rest."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch.export import ExportedProgram

from ..compat import autocast, gpus, library
from ..compat.gpus import Gpu
from ..compat.torch_internals import pytree
from ..errors import BuildError, InputError
from ..findings import describe
from ..lowering.fallback import build_all
from ..lowering.index_checks import index_checks_of
from ..lowering.scheduling import engine_name, notes_of, schedule_of
from ..reference.plan import Plan
from ..reference.reading import read
from ..runtime.engine import Engine
from ..runtime.module import CompiledModule, Contents, Runtime, require_runtime, start_engines
from .description import self_tests_of
from .options import Options, Precision, is_onnx, needing_the_evaluator

_log = logging.getLogger("fx_trt_converters")


def compile(
    model: torch.nn.Module | ExportedProgram,
    inputs: tuple[Any, ...] | None = None,
    dynamic_shapes: Any = None,
    *,
    runtime: Runtime = "cuda",
    configure: Callable[[Any], object] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    output_names: Sequence[str] | Literal["keys"] | None = None,
    profiles: Sequence[Mapping[str, int | tuple[int, ...]]] | None = None,
    precision: Precision | None = None,
    data: Iterable[Any] | None = None,
    keep_float32: Sequence[str] = (),
    keep_half: Sequence[str] = (),
    max_error: float | None = None,
    tf32: bool | None = None,
    gpu: Gpu | None = None,
    verify: bool = True,
) -> CompiledModule:
    """Make a module that runs the model as TensorRT engines, and in PyTorch where it must.

    An operation stays in PyTorch if it has no converter or if TensorRT cannot build it.
    The module is compared with the model, and on a GPU each engine then runs its self-test. The
    arguments that are not listed here are those of `convert`.

    Args:
        runtime: "cuda" runs the engines on a GPU. "reference" builds the same engines but computes
            them with the CPU evaluator, which is for checking and not for speed.
        configure: Called with each `IBuilderConfig` before its build.
        gpu: With the "cuda" runtime, the default also covers the GPU of this machine.
        verify: False skips the comparison with the model, and the self-tests.

    Raises:
        MismatchError: The module differs from the model, or rejects sizes that were asked for.
        EngineError: The runtime is "cuda", and there is no GPU or an engine fails on it.
        BuildError: TensorRT made no engine, and no single operation is the cause.

    Examples:
        >>> import torch
        >>> import fx_trt_converters as fx_trt
        >>> module = fx_trt.compile(torch.nn.ReLU(), (torch.ones(2),), runtime="reference")
        >>> module(torch.tensor([-1.0, 2.0]))
        tensor([0., 2.])
    """
    if is_onnx(model):
        raise InputError("`compile` takes a PyTorch model. For an ONNX file, use `convert`.")
    library.load()
    require_runtime(runtime)
    if gpu is None and runtime == "cuda" and gpus.local_capability() not in gpus.defaults():
        gpu = gpus.local_capability()
    options = Options(
        kwargs=kwargs,
        output_names=output_names,
        profiles=profiles,
        precision=precision,
        data=data,
        keep_float32=keep_float32,
        keep_half=keep_half,
        max_error=max_error,
        tf32=tf32,
        gpu=gpu,
    )
    prepared = options.prepare(model, inputs, dynamic_shapes)
    program = prepared.program
    target = dataclasses.replace(prepared.target, configure=configure)
    notes = []
    with autocast.suspended(), needing_the_evaluator():
        parts = build_all(program, target)
        if verify and parts.build_error is None:
            outcome = prepared.verify(parts)
            notes = outcome.notes
            if outcome.tf32 != target.tf32:
                parts = build_all(program, dataclasses.replace(target, tf32=False))
    if parts.build_error is not None:
        raise BuildError(parts.build_error)
    if parts.unsupported:
        _log.warning("These operations stay in PyTorch:\n%s", describe(parts.unsupported))
    engines = {}
    for index, segment in enumerate(parts.segments):
        assembly = segment.assembly
        plan = _owning(read(assembly.net.definition)) if runtime == "reference" else None
        engines[engine_name(index)] = Engine(
            segment.engine,
            assembly.inputs,
            assembly.outputs,
            plan,
            assembly.profiles,
            self_tests_of(assembly) if verify else (),
        )
    schedule = schedule_of(program, parts)
    checks = parts.index_checks or index_checks_of(program)
    contents = Contents(
        program.signature,
        dataclasses.replace(schedule, steps=(*checks.steps, *schedule.steps)),
        tuple(parts.unsupported),
        (*notes_of(program, parts), *notes),
        library.version(),
        prepared.precision,
    )
    constants = {node.name: _copied(value) for node, value in parts.constants.items()}
    constants |= checks.constants
    module = CompiledModule(contents, engines, constants, runtime)
    start_engines(module, program.examples.tensors)
    return module


def _copied(value: Any) -> Any:
    """A copy with cloned tensors, so that later changes to the model do not reach it."""
    return pytree.tree_map_only(torch.Tensor, torch.clone, value)


def _owning(plan: Plan) -> Plan:
    layers = (dataclasses.replace(layer, settings=_copied(layer.settings)) for layer in plan.layers)
    return dataclasses.replace(plan, layers=tuple(layers))
