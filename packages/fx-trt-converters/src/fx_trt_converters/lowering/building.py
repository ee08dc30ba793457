"""Runs TensorRT's builder on a network."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from ..errors import BuildError
from ..library import take_errors
from ..tracing.source import place_of
from .assembly import Assembly


def build(assembly: Assembly, configure: Callable[[Any], object] | None = None) -> bytes:
    builder = assembly.net.builder
    config = builder.create_builder_config()
    take_errors()
    dynamic = [
        spec for spec in assembly.inputs if any(e.low != e.high or e.symbol for e in spec.extents)
    ]
    if dynamic:
        profile = builder.create_optimization_profile()
        for spec in dynamic:
            rows = [(extent.low, extent.optimum, extent.high) for extent in spec.extents]
            profile.set_shape(spec.name, *zip(*rows, strict=True))
        config.add_optimization_profile(profile)
    if configure is not None:
        configure(config)
    engine = builder.build_serialized_network(assembly.net.definition, config)
    if engine is None:
        raise BuildError(_explain(assembly, take_errors() or "It logged no reason."))
    return bytes(engine)


def _explain(assembly: Assembly, log: str) -> str:
    """TensorRT's message, with the nodes whose layers it names."""
    named = set(re.findall(r"(\w+):\d+", log)) | set(re.findall(r"\w+", log))
    layers = {
        assembly.net.definition.get_layer(index).name
        for index in range(assembly.net.definition.num_layers)
    }
    places = [
        f"\n  '{node.name}' is {place_of(node)}"
        for node in assembly.values
        if node.op == "call_function"
        and (f"{node.name}:" in log or node.name in layers)
        and node.name in named
    ]
    return f"TensorRT could not build the engine: {log}{''.join(places)}"
