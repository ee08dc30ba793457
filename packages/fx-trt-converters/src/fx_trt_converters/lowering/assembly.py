"""Makes one TensorRT network from nodes of a program."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from ..builder.net import Net
from ..builder.value import Value
from ..compat.library import take_errors, trt_type
from ..compat.torch_internals import pytree
from ..errors import ConversionError, UnsupportedError
from ..findings import Unsupported
from ..program.caches import UPDATE
from ..program.program import Program
from ..program.signature import Extent, TensorInput
from ..program.source import label_of, place_of
from .index_guards import HIDDEN_FAULT, hidden_faults
from .interpreter import Interpreter, refuse_tensor
from .kernels import Kernels

_MISSING = object()
"""Stands for a value that TensorRT cannot hold."""


@dataclass
class Assembly:
    """A network, or with `unsupported` nodes the record of an attempt at one."""

    net: Net
    inputs: list[TensorInput] = field(default_factory=list)
    profiles: list[list[TensorInput]] = field(default_factory=list)
    """The inputs again for each optimization profile, if the user chose them."""
    outputs: list[str] = field(default_factory=list)
    values: dict[Node, Any] = field(default_factory=dict)
    unsupported: dict[Any, Unsupported] = field(default_factory=dict)
    """By node, or for an ONNX file by the node's name."""
    guarded: list[Node] = field(default_factory=list)
    """The nodes whose indices may be out of range, which only the outputs' values show."""
    kernels: Kernels | None = None
    weights_owner: object = None
    """The ONNX parser, which must live as long as the network that it filled."""

    def refuse(self, node: Node, reason: str) -> None:
        place = dataclasses.asdict(place_of(node))
        if node.op == "placeholder":
            place["op"] = "input"
        self.unsupported[node] = Unsupported(**place, reason=reason)


def assemble_whole(program: Program, refused: Mapping[Node, str] | None = None) -> Assembly:
    nodes = program.inputs, program.calls, program.outputs
    return assemble(program, *nodes, program.output_names, refused)


def assemble(
    program: Program,
    inputs: Sequence[Node],
    calls: Sequence[Node],
    outputs: Sequence[Node],
    names: Sequence[str] | None = None,
    refused: Mapping[Node, str] | None = None,
) -> Assembly:
    """Convert `calls`. A refusal does not stop it, so that all of them are found in one pass.

    `names` are for the outputs. `refused` gives the reason for each node that is not to be tried.
    """
    interpreter = Interpreter(Net(), program.profile)
    assembly = Assembly(interpreter.net, values=interpreter.values, guarded=interpreter.guarded)
    for node, constant in program.constants.items():
        interpreter.set_constant(node, constant)
    for node in inputs:
        fake = node.meta["val"]
        try:
            refuse_tensor(fake)
        except UnsupportedError as refusal:
            assembly.refuse(node, str(refusal))
        spec = TensorInput(label_of(node), fake.dtype, program.profile.extents(fake))
        assembly.inputs.append(spec)
        assembly.values[node] = _add_input(assembly.net, spec.name, fake, spec)
    for part in program.profile.parts:
        extents = (part.extents(node.meta["val"]) for node in inputs)
        assembly.profiles.append(
            [TensorInput(s.name, s.dtype, next(extents)) for s in assembly.inputs]
        )
    for node in calls:
        try:
            if refused and node in refused:
                raise UnsupportedError(refused[node])
            if any(assembly.values[source] is _MISSING for source in node.all_input_nodes):
                raise UnsupportedError(_why_missing(node))
            interpreter.convert(node)
        except UnsupportedError as refusal:
            if node.target is not operator.getitem:
                assembly.refuse(node, str(refusal))
            assembly.values[node] = _stand_in(assembly.net, node, program)
    for node in outputs:
        value = assembly.values[node]
        if isinstance(value, Value) and value.const is not None:
            try:
                refuse_tensor(value.const)
            except UnsupportedError as refusal:
                assembly.refuse(node, str(refusal))
    if names:  # These are the model's own outputs.
        for node in hidden_faults(interpreter.guarded, outputs):
            assembly.refuse(node, HIDDEN_FAULT)
    if not assembly.unsupported:
        for index, node in enumerate(outputs):
            value = assembly.net.value(assembly.values[node], _type_of(node))
            # A cache that is updated in place must come straight from its layer.
            if node.target is not UPDATE:
                value = interpreter.guard.output(value)
            _mark_output(assembly, value, names[index] if names else f"output_{index}")
    return assembly


def _why_missing(node: Node) -> str:
    for fake in pytree.tree_leaves([source.meta.get("val") for source in node.all_input_nodes]):
        if isinstance(fake, torch.Tensor):
            refuse_tensor(fake)
    return "It reads a size or number that depends on the values in a tensor."


def _add_input(net: Net, name: str, fake: Any, spec: TensorInput | None = None) -> Any:
    try:
        refuse_tensor(fake)
    except UnsupportedError:
        return _MISSING
    dims = [size if isinstance(size, int) else -1 for size in fake.shape]
    tensor = net.definition.add_input(name, trt_type(fake.dtype), dims)
    if tensor is None:
        raise ConversionError(f"TensorRT rejected input '{name}': {take_errors()}")
    for axis, extent in enumerate(spec.extents if spec else ()):
        if extent.symbol:  # Axes of one name are known to be equal.
            tensor.set_dimension_name(axis, _axis_name(extent))
    return Value(net, tensor)


def _axis_name(extent: Extent) -> str:
    factor = "" if extent.factor == 1 else f"{extent.factor}*"
    return f"{factor}{extent.symbol}{f'{extent.offset:+}' if extent.offset else ''}"


def _stand_in(net: Net, node: Node, program: Program) -> Any:
    """Inputs in place of a refused node's results, so that the nodes after it can be tried."""

    def stand_in(fake: Any) -> Any:
        if not isinstance(fake, torch.Tensor) or not program.profile.covers(fake):
            return _MISSING
        return _add_input(net, f"stand-in {net.definition.num_inputs}", fake)

    return pytree.tree_map(stand_in, node.meta.get("val"))


def _type_of(node: Node) -> torch.dtype | None:
    """None for a size."""
    return getattr(node.meta.get("val"), "dtype", None)


def _mark_output(assembly: Assembly, value: Value, name: str) -> None:
    net = assembly.net
    # An input cannot be an output too, and no tensor can be two outputs.
    if value.const is not None or value.trt.is_network_input or value.trt.is_network_output:
        value = net.emit("identity", value) if value.dtype != torch.uint8 else _recast(value)
    taken = {spec.name for spec in assembly.inputs}
    while name in taken:
        name += "_"
    value.trt.name = name
    net.definition.mark_output(value.trt)
    assembly.outputs.append(name)


def _recast(value: Value) -> Value:
    """A new uint8 tensor, which only a cast may make."""
    return value.net.emit("cast", value.to(torch.float32), trt_type(torch.uint8))
