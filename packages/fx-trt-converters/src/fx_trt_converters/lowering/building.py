"""Runs TensorRT's builder on a network."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from ..compat import gpus
from ..compat.library import recorded_log, take_errors, trt
from ..errors import BuildError
from ..program.source import place_of
from .assembly import Assembly
from .kernels import mark_attention, read_kernels
from .shared_scaling import hide_shared_scaling


@dataclass(frozen=True)
class Target:
    """What the builder is asked for."""

    capabilities: tuple[gpus.Capability, ...] = ()
    """Empty for the library's default."""
    tf32: bool = True
    configure: Callable[[Any], object] | None = None
    list_kernels: bool = False
    """Whether to fill in `Assembly.kernels`. That puts the layers' details in the engine."""

    def capabilities_for(self, assembly: Assembly) -> tuple[gpus.Capability, ...]:
        return gpus.targets(self.capabilities, assembly.net.least_capability)


def build(assembly: Assembly, target: Target) -> bytes:
    builder = assembly.net.builder
    config = builder.create_builder_config()
    take_errors()
    _add_profiles(assembly, config)
    if not target.tf32:
        config.clear_flag(trt.BuilderFlag.TF32)
    capabilities = target.capabilities_for(assembly)
    if gpus.rtx_capabilities() and capabilities != gpus.defaults():
        config.num_compute_capabilities = len(capabilities)
        for index, (major, minor) in enumerate(capabilities):
            config.set_compute_capability(trt.ComputeCapability(10 * major + minor), index)
    if target.configure is not None:
        target.configure(config)
    hide_shared_scaling(assembly.net)
    attention = []
    if target.list_kernels:
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        attention = mark_attention(assembly.net.definition)
    with recorded_log() as messages:
        engine = builder.build_serialized_network(assembly.net.definition, config)
    if target.list_kernels:
        assembly.kernels = read_kernels(messages, attention)
    if engine is None:
        log = take_errors() or "It logged no reason."
        if "FP32 GEMM" in log:
            log += ' Turing multiplies matrices only in half precision: pass `precision="fp16"`.'
        places = "".join(f"\n  '{n.name}' is {place_of(n)}" for n in nodes_named(assembly, log))
        raise BuildError(f"TensorRT could not build the engine: {log}{places}")
    return bytes(engine)


def _add_profiles(assembly: Assembly, config: Any) -> None:
    dynamic = {
        spec.name
        for spec in assembly.inputs
        if any(extent.low != extent.high or extent.symbol for extent in spec.extents)
    }
    for specs in assembly.profiles or [assembly.inputs] if dynamic else []:
        profile = assembly.net.builder.create_optimization_profile()
        for spec in (spec for spec in specs if spec.name in dynamic):
            rows = [(extent.low, extent.optimum, extent.high) for extent in spec.extents]
            try:
                profile.set_shape(spec.name, *zip(*rows, strict=True))
            except (ValueError, RuntimeError, TypeError) as error:
                raise BuildError(
                    f"TensorRT rejected the profile of '{spec.name}': {take_errors() or error}"
                ) from error
        config.add_optimization_profile(profile)


def nodes_named(assembly: Assembly, log: str) -> list[Node]:
    """The nodes whose layers a message of TensorRT names."""
    definition = assembly.net.definition
    words = set(re.findall(r"\w+", log))
    layers = {definition.get_layer(index).name for index in range(definition.num_layers)}
    return [
        node
        for node in assembly.values
        if node.op == "call_function"
        and (f"{node.name}:" in log or node.name in layers)
        and node.name in words
    ]
