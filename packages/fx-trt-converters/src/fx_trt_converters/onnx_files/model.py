"""An ONNX file as a network with a signature, and inputs for it at any size."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
import torch

from ..compat import gpus
from ..compat.library import TORCH_TYPES
from ..compat.torch_internals import pytree
from ..errors import InputError
from ..findings import Place, Unsupported
from ..lowering.assembly import Assembly
from ..lowering.index_guards import can_show_a_fault
from ..program.data import Files, read_calls
from ..program.examples import resized
from ..program.profile import Point, Profile
from ..program.signature import Extent, Range, Signature, TensorInput, TensorOutput, check_tensors
from ..verification.outcome import Outcome
from .bounds import unproven_lookups
from .comparing import OnnxVerdict
from .graphs import attribute, inputs_of
from .guards import guarded, hidden_faults, mark_outputs, named_tensors, require_sizes
from .parsing import load, parse

_ANY_SIZE = (0, 1, 2**31 - 1)
_LEAST_CAPABILITY = {"BF16": gpus.AMPERE, "FP8": (8, 9)}


class OnnxModel:
    def __init__(
        self, path: str | os.PathLike[str], axis_names: Sequence[tuple[str, str, int]]
    ) -> None:
        self.path = os.fspath(path)
        self.proto = load(path)
        self.operations = len(self.proto.graph.node)
        self.assembly = self._parsed(self.proto)
        if self.assembly.unsupported:
            return
        net = self.assembly.net
        definition = net.definition
        self._inputs = [definition.get_input(i) for i in range(definition.num_inputs)]
        outputs = [definition.get_output(i) for i in range(definition.num_outputs)]
        self.assembly.outputs = [port.name for port in outputs]
        self._refuse_ports([*self._inputs, *outputs])
        if not self.assembly.unsupported:
            self.shapes = self._named_shapes([*self._inputs, *outputs], axis_names)
        layers = map(definition.get_layer, range(definition.num_layers))
        self.types = {layer.get_output(0).dtype.name for layer in layers if layer.num_outputs}
        """TensorRT's names for all the types that the network computes in."""
        net.least_capability = max(
            (_LEAST_CAPABILITY.get(t, (0, 0)) for t in self.types), default=(0, 0)
        )

    def _parsed(self, proto: onnx.ModelProto) -> Assembly:
        net, parser, refused = parse(proto, self.path)
        unsupported = {item.node: item for item in refused}
        return Assembly(net, unsupported=unsupported, weights_owner=parser)

    def guard_lookups(self) -> None:
        """Guard the lookups that are not sure to be in range at the sizes that were set."""
        old, graph = self.assembly, self.proto.graph
        definition = old.net.definition
        ranges = {
            dim.dim_param or f"{value.name}_dim{axis}": self.profile.axes[name][::2]
            for value in inputs_of(graph)
            for axis, dim in enumerate(value.type.tensor_type.shape.dim)
            if isinstance(name := self.shapes[value.name][axis], str)
        }
        lookups = unproven_lookups(self.proto, definition, ranges)
        outputs = map(definition.get_output, range(definition.num_outputs))
        unmarked = [x.name for x in outputs if not can_show_a_fault(TORCH_TYPES[x.dtype.name])]
        hidden = {item.node: item for item in hidden_faults(graph, lookups, unmarked)}
        # No output could show the fault. With a constant index it lies in the sizes alone.
        tensors = named_tensors(definition)
        least = {
            node.name: size
            for node in graph.node
            if node.name in hidden and (size := lookups[node.name]) and node.input[0] in tensors
        }
        old.unsupported = {name: item for name, item in hidden.items() if name not in least}
        if old.unsupported or not lookups:
            return
        new = self._parsed(guarded(self.proto, lookups.keys() - least.keys()))
        self.assembly = dataclasses.replace(
            new, inputs=old.inputs, profiles=old.profiles, outputs=old.outputs
        )
        new.net.least_capability = old.net.least_capability
        definition = new.net.definition
        self._inputs = [definition.get_input(i) for i in range(definition.num_inputs)]
        if not new.unsupported:
            require_sizes(new.net, graph, least)
            mark_outputs(new.net)

    def _refuse_ports(self, ports: list[Any]) -> None:
        for port in ports:
            if port.dtype.name not in TORCH_TYPES:
                reason = f"Its type is {port.dtype.name}. Convert that inside the graph."
            elif port.is_network_input and port.is_shape_tensor:
                reason = "Its values decide a shape. Make it a constant, or an axis of an input."
            else:
                continue
            kind = "input" if port.is_network_input else "output"
            self.assembly.unsupported[port.name] = Unsupported(port.name, kind, "", "", "", reason)

    def _named_shapes(
        self, ports: list[Any], given: Sequence[tuple[str, str, int]]
    ) -> dict[str, list[int | str]]:
        """A size that varies has the user's name, or else the file's, or else its place."""
        graph = self.proto.graph
        declared = {
            (value.name, axis): dim.dim_param
            for value in (*graph.input, *graph.output)
            for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        }
        names = {
            (port.name, axis): declared.get((port.name, axis)) or f"{port.name}_dim{axis}"
            for port in ports
            for axis, size in enumerate(port.shape)
            if size < 0
        }
        renamed = {}
        for name, owner, axis in given:
            if (owner, axis) not in names:
                listed = ", ".join(f"{place[0]}:{place[1]}" for place in names) or "none"
                raise InputError(f"{owner}:{axis} is no dynamic axis. Those are: {listed}.")
            renamed[names[owner, axis]] = name
        names = {place: renamed.get(name, name) for place, name in names.items()}
        return {
            port.name: [names.get((port.name, axis), size) for axis, size in enumerate(port.shape)]
            for port in ports
        }

    def set_sizes(self, ranges: Any, profiles: Any, inputs: Any, kwargs: Any, data: Any) -> None:
        """Take the user's ranges for the axes, which a file lacks, and their real inputs."""
        sizes = (size for port in self._inputs for size in self.shapes[port.name])
        self.profile = Profile({}, [])
        self.profile.axes = {size: _ANY_SIZE for size in sizes if isinstance(size, str)}
        example = None if inputs is None and kwargs is None else [self._by_name(inputs, kwargs)]
        unbounded = self._signature()
        self.examples = read_calls(example, unbounded)
        self.data = [] if isinstance(data, Files) else read_calls(data, unbounded)
        calls = self.examples + self.data
        seen = check_tensors(self._specs(self.profile), calls[0]) if calls else {}
        self.profile.axes = self._ranges(ranges or {}, profiles or [], seen)
        if profiles is not None:
            self.profile.split(profiles)
        self.signature = self._signature()
        self.examples = read_calls(self.examples or None, self.signature)
        self.data = read_calls(self.data or data, self.signature)
        self.assembly.inputs = self._specs(self.profile)
        self.assembly.profiles = [self._specs(part) for part in self.profile.parts]

    def _by_name(self, inputs: Any, kwargs: Any) -> dict[str, Any]:
        if not isinstance(inputs, tuple | None) or len(inputs or ()) > len(self._inputs):
            raise InputError(f"`inputs` must be a tuple of at most {len(self._inputs)} examples.")
        names = (port.name for port in self._inputs)
        return {**dict(zip(names, inputs or (), strict=False)), **(kwargs or {})}

    def _ranges(self, given: Any, profiles: Any, seen: Point) -> dict[str, Range]:
        if not isinstance(given, Mapping):
            raise InputError(
                "For an ONNX file, `dynamic_shapes` is a dict like {'batch': (1, 16)}."
            )
        if unknown := [name for name in given if name not in self.profile.axes]:
            raise InputError(
                f"The file has no dynamic axis {unknown}. It has {list(self.profile.axes)}."
            )
        self.profile.split([given] if not profiles else [given, *profiles])
        ranges = {}
        for axis in self.profile.axes:
            parts = self.profile.parts[:1] if axis in given else self.profile.parts[1:]
            bounds = [part.axes[axis] for part in parts if part.axes[axis] != _ANY_SIZE]
            if bounds:
                low = min(b[0] for b in bounds)
                high = max(b[2] for b in bounds)
                has_optimum = isinstance(given.get(axis), tuple | list) and len(given[axis]) == 3
                # Models often need a multiple of a power of two.
                middle = 2 ** round(math.log2(max(low, 1) * max(high, 1)) / 2)
                usual = bounds[0][1] if has_optimum else seen.get(axis, middle)
                ranges[axis] = (low, min(max(usual, low), high), high)
        self.profile.parts = []
        if missing := [axis for axis in self.profile.axes if axis not in ranges]:
            raise InputError(
                f"TensorRT needs a range for the dynamic axes {missing}. Give each one, as in "
                f"`--axis {missing[0]}=1:16` or `dynamic_shapes={{'{missing[0]}': (1, 16)}}`."
            )
        return ranges

    def _specs(self, profile: Profile) -> list[TensorInput]:
        def extent(size: int | str) -> Extent:
            if isinstance(size, int):
                return Extent(size, size, size)
            return Extent(*profile.axes[size], size)

        ranges = {name: (-rows, rows - 1) for name, rows in self._table_rows().items()}
        return [
            TensorInput(
                port.name,
                TORCH_TYPES[port.dtype.name],
                tuple(map(extent, self.shapes[port.name])),
                index_range=ranges.get(port.name),
            )
            for port in self._inputs
        ]

    def _signature(self) -> Signature:
        """The inputs go by position or by name, and the result is a dict."""
        specs = self._specs(self.profile)
        outputs = self.assembly.outputs
        return Signature(
            pytree.tree_structure((0,) * len(specs)),
            tuple(specs),
            pytree.tree_structure(dict.fromkeys(outputs, 0)),
            tuple(map(TensorOutput, outputs)),
            tuple(spec.name for spec in specs),
            profiles=tuple(part.axes for part in self.profile.parts),
        )

    def inputs_at(self, point: Point) -> Iterator[list[torch.Tensor]]:
        """Inputs to try in turn: the user's, resized, and then ever plainer random ones."""
        specs = self.assembly.inputs
        shapes = [[point.get(e.symbol, e.optimum) for e in spec.extents] for spec in specs]
        for call in (self.examples + self.data)[:1]:
            yield list(map(resized, call, shapes))
        generator = torch.Generator().manual_seed(0)
        rows = self._table_rows()
        for plainness in range(3):
            tensors = []
            for spec, shape in zip(specs, shapes, strict=True):
                if spec.dtype.is_floating_point:
                    draw = torch.rand if plainness else torch.randn
                    values = draw(shape, generator=generator)
                elif plainness:
                    values = torch.full(shape, 2 - plainness)
                else:
                    count = 256 if spec.dtype == torch.uint8 else rows.get(spec.name, 2)
                    values = torch.randint(count, shape, generator=generator)
                    if count == 2 and shape and values.numel():
                        values[..., 0] = 1  # It may be a mask, which must keep something.
                tensors.append(values.to(spec.dtype))
            yield tensors

    def _table_rows(self) -> dict[str, int]:
        """For each input that looks rows up in a weight, as token ids do, how many there are."""
        tables = {tensor.name: tensor.dims for tensor in self.proto.graph.initializer}
        rows: dict[str, int] = {}
        for node in self.proto.graph.node:
            if node.op_type == "Gather" and tables.get(node.input[0]):
                count = tables[node.input[0]][attribute(node, "axis", 0)]
                rows[node.input[1]] = min(count, rows.get(node.input[1], count))
        return rows

    def place_of(self, layer: str) -> Place:
        """The node that the parser named a layer after."""
        nodes = [node for node in self.proto.graph.node if layer.startswith(node.name)]
        node: onnx.NodeProto | None = max(nodes, key=lambda n: len(n.name), default=None)
        return Place(node.name if node else layer, node.op_type if node else "layer", "", "", "")

    def compare(
        self,
        tf32: bool | None,
        rtol: float | None = None,
        atol: float | None = None,
        memory_limit: int | None = None,
    ) -> Outcome:
        """With a `memory_limit` across all sizes, and without one at the usual and smallest."""
        return OnnxVerdict(self, tf32, rtol, atol).run(memory_limit)
