"""`convert`, and the network that it returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from . import library, reference
from .errors import UnsupportedError
from .findings import count, describe, summarize
from .library import INetworkDefinition
from .lowering.assembly import Assembly, assemble_whole
from .lowering.building import build
from .signature import Signature
from .tracing.capture import trace


class Network:
    """A model as a TensorRT network. `convert` makes these."""

    def __init__(self, assembly: Assembly, signature: Signature, notes: list[str]) -> None:
        self._assembly, self._signature = assembly, signature
        self.notes: tuple[str, ...] = summarize(notes + assembly.net.notes)
        """What is worth knowing about the conversion, such as how quantization was mapped."""

    @property
    def definition(self) -> INetworkDefinition:
        """The real, strongly typed `INetworkDefinition`."""
        return self._assembly.net.definition

    @property
    def input_names(self) -> tuple[str, ...]:
        """The engine's inputs, in the order of the tensors in the model's arguments."""
        return tuple(spec.name for spec in self._assembly.inputs)

    @property
    def output_names(self) -> tuple[str, ...]:
        """The engine's outputs, in the order of the tensors in the model's result."""
        return tuple(self._assembly.outputs)

    def build(self, *, configure: Callable[[Any], object] | None = None) -> bytes:
        """The serialized engine. `configure` may change the `IBuilderConfig` before the build."""
        return build(self._assembly, configure)

    def evaluate(self, *inputs: Any) -> Any:
        """What the network computes, worked out on the CPU, in the model's own structure."""
        feed = dict(zip(self.input_names, self._signature.flatten(inputs), strict=True))
        results = reference.evaluate(self.definition, feed)
        return self._signature.unflatten([results[name] for name in self.output_names])

    def __repr__(self) -> str:
        inputs, outputs = ", ".join(self.input_names), ", ".join(self.output_names)
        return f"Network(({inputs}) -> ({outputs}), {count(self.definition.num_layers, 'layer')})"


def convert(
    model: torch.nn.Module | ExportedProgram,
    inputs: tuple[Any, ...] | None = None,
    dynamic_shapes: Any = None,
) -> Network:
    """Convert a whole model to a TensorRT network.

    `inputs` is a tuple of examples; an `ExportedProgram` brings its own. `dynamic_shapes` is as in
    `torch.export`: its bounds set the optimization profile, and the examples give the optimum.
    Raises `UnsupportedError`, with every operation that does not convert.
    """
    library.load()
    program = trace(model, inputs, dynamic_shapes)
    assembly = assemble_whole(program)
    if assembly.unsupported:
        found = list(assembly.unsupported.values())
        raise UnsupportedError(
            f"{count(len(found), 'operation')} cannot be converted:\n{describe(found)}\n"
            "`compile` leaves such operations in PyTorch.",
            found,
        )
    return Network(assembly, program.signature, program.notes)
