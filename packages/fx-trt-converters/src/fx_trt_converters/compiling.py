"""`compile`: engines for what converts, PyTorch for the rest."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from . import library
from .findings import describe, summarize
from .lowering.building import build
from .lowering.partition import Partition, Segment, partition
from .reference.plan import Plan
from .reference.reading import read
from .runtime.engine import Engine
from .runtime.module import CompiledModule, Contents, Runtime, require_runtime
from .runtime.steps import Ref, Schedule, Step
from .torch_internals import pytree
from .tracing.capture import trace
from .tracing.program import Program

_log = logging.getLogger("fx_trt_converters")
# An engine's results do not have the strides with which the model was traced, and views need those.
_ANY_LAYOUT: dict[Any, Any] = {
    torch.ops.aten.view.default: torch.ops.aten.reshape.default,
    torch.ops.aten._unsafe_view.default: torch.ops.aten.reshape.default,
    torch.ops.aten.view_as.default: torch.ops.aten.reshape_as.default,
}


def compile(
    model: torch.nn.Module | ExportedProgram,
    inputs: tuple[Any, ...] | None = None,
    dynamic_shapes: Any = None,
    *,
    runtime: Runtime = "cuda",
    configure: Callable[[Any], object] | None = None,
) -> CompiledModule:
    """A module that runs the model as TensorRT engines, and in PyTorch where it does not convert.

    The first arguments are those of `convert`, and `configure` is that of `Network.build`. Without
    a GPU this raises `EngineError`, unless `runtime="reference"` asks for the CPU evaluator.
    """
    library.load()
    require_runtime(runtime)
    program = trace(model, inputs, dynamic_shapes)
    parts = partition(program)
    if parts.unsupported:
        _log.warning("These operations stay in PyTorch:\n%s", describe(parts.unsupported))
    engines = {}
    for index, segment in enumerate(parts.segments):
        assembly = segment.assembly
        plan = _owning(read(assembly.net.definition)) if runtime == "reference" else None
        serialized = build(assembly, configure)
        engines[f"engine_{index}"] = Engine(serialized, assembly.inputs, assembly.outputs, plan)
    contents = Contents(
        program.signature,
        schedule_of(program, parts),
        tuple(parts.unsupported),
        notes_of(program, parts),
        library.version(),
    )
    constants = {node.name: _copied(value) for node, value in parts.constants.items()}
    return CompiledModule(contents, engines, constants, runtime)


def notes_of(program: Program, parts: Partition) -> tuple[str, ...]:
    return summarize(program.notes + [n for s in parts.segments for n in s.assembly.net.notes])


def schedule_of(program: Program, parts: Partition) -> Schedule:
    """The engines are called `engine_0`, `engine_1`, ..."""
    names = iter(f"engine_{index}" for index in range(len(parts.segments)))
    steps = [
        Step(next(names), _refs(tuple(step.inputs)), {}, _names(step.outputs))
        if isinstance(step, Segment)
        else Step(
            _ANY_LAYOUT.get(step.target, step.target),
            _refs(step.args),
            _refs(step.kwargs),
            (step.name,),
        )
        for step in parts.steps
    ]
    return Schedule(_names(program.inputs), tuple(steps), _names(program.outputs))


def _names(nodes: list[Node]) -> tuple[str, ...]:
    return tuple(node.name for node in nodes)


def _refs(arguments: Any) -> Any:
    def refer(node: Node) -> Any:
        return Ref(node.name)

    return map_arg(arguments, refer)


def _copied(value: Any) -> Any:
    """With tensors of its own, which later changes to the model leave alone."""
    return pytree.tree_map_only(torch.Tensor, torch.clone, value)


def _owning(plan: Plan) -> Plan:
    layers = (dataclasses.replace(layer, settings=_copied(layer.settings)) for layer in plan.layers)
    return dataclasses.replace(plan, layers=tuple(layers))
