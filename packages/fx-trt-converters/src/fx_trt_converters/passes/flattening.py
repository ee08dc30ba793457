"""Copies an exported graph into a flat one of our own, leaving the original as it was."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from ..compat.substitutes import traceable_layers
from ..compat.torch_internals import recurrent_layers_whole
from ..errors import StateError, TraceError
from ..findings import DENSE_EXPERTS
from ..program.source import name_of
from .batch_norms import fold_batch_norms
from .cache_updates import mark_cache_updates
from .constant_numbers import fold_constant_numbers
from .masks import drop_idle_masks
from .mutation import functionalized, make_functional, needs_functionalization
from .rewriting import merge_roundings
from .routing import make_routing_dense
from .training import refuse_training

aten = torch.ops.aten
# Checks of metadata hold by construction, and an engine cannot raise on its data.
_DROPPED = (aten._assert_tensor_metadata, aten._assert_async, aten.sym_constrain_range_for_size)
_INNER_TENSOR = "export.access_subclass_inner_tensor.default"
"""How a graph reads the plain tensors inside one of torchao's quantized weights."""


class Flattened:
    """The graph with weights as constants, nested regions inlined and writes made functional."""

    def __init__(self, exported: ExportedProgram) -> None:
        self.outputs: list[Any]
        refuse_training(exported.graph_module)
        self._copy_program(exported)
        if self._autocasts or any(map(needs_functionalization, self._graphs)):
            with recurrent_layers_whole(), traceable_layers():
                self._copy_program(functionalized(exported))
        for graph in self._graphs:
            make_functional(graph)
            merge_roundings(graph)
            drop_idle_masks(graph)
        fold_constant_numbers(self.graph, self.constants)
        fold_batch_norms(self.graph, self.constants)
        mark_cache_updates(list(zip(self.written[::-1], self.outputs[::-1], strict=False)))
        if make_routing_dense(self.graph):
            self.notes.append(DENSE_EXPERTS)
            self.outputs = list(self.graph.output_node().args[0])  # type: ignore[arg-type]
        for value in self.constants.values():
            if isinstance(value, GraphModule):
                value.recompile()

    def _copy_program(self, exported: ExportedProgram) -> None:
        self.graph = Graph()
        self.constants: dict[Node, Any] = {}
        self.inputs: list[Node] = []
        self.written: list[Node] = []
        """The inputs that the model overwrites. Their new values are the last `outputs`."""
        self.notes: list[str] = []
        self.bounds = exported.range_constraints
        self._autocasts = False
        self._graphs = [self.graph]
        """The graph, and those of its branches and loops."""
        state = {**exported.state_dict, **exported.constants}
        arguments = []
        placeholders = exported.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
            if spec.kind == InputKind.USER_INPUT:
                copy = self.graph.placeholder(node.name)
                self.inputs.append(copy)
            else:
                copy = self._constant(node.name, state.get(spec.target or ""))
            copy.meta = dict(node.meta)
            arguments.append(copy)
        results = self._inline(exported.graph_module, arguments)
        by_name = {old.name: new for old, new in zip(placeholders, arguments, strict=True)}
        new_values = []
        self.outputs = []
        for result, out in zip(results, exported.graph_signature.output_specs, strict=True):
            if out.kind == OutputKind.USER_OUTPUT:
                self.outputs.append(result)
            elif out.kind == OutputKind.USER_INPUT_MUTATION:
                self.written.append(by_name[out.target or ""])
                new_values.append(result)
            elif out.kind != OutputKind.TOKEN:
                raise StateError(
                    f"The model changes '{out.target}' when it runs, and an engine keeps no state "
                    "between calls. Call `model.eval()`, or pass the state in and return it."
                )
        self.outputs += new_values
        self.graph.output(self.outputs)
        for node in [node for node in self.constants if not node.users]:
            del self.constants[node]
            self.graph.erase_node(node)

    def _constant(self, name: str, value: Any) -> Node:
        if isinstance(value, torch.Tensor) and value.is_meta:
            raise TraceError(f"'{name}' is on the meta device and has no data. Load the weights.")
        node = self.graph.create_node("get_attr", name, name=name)
        node.target = node.name  # The node's name is unique.
        self.constants[node] = value.detach() if isinstance(value, torch.Tensor) else value
        return node

    def _inline(self, module: GraphModule, arguments: list[Any]) -> Any:
        copies: dict[Node, Any] = {}
        remaining = iter(arguments)
        for node in module.graph.nodes:
            args: Any = map_arg(node.args, copies.__getitem__)
            if node.op == "placeholder":
                copies[node] = next(remaining)
            elif node.op == "output":
                return args[0]
            elif node.op == "get_attr":
                copies[node] = self._constant(node.name, operator.attrgetter(node.target)(module))
            elif name_of(node.target) == "wrap_with_set_grad_enabled":
                copies[node] = self._inline(self.constants[args[1]], args[2:])
            elif name_of(node.target) == "wrap_with_autocast":
                self._autocasts |= bool(args[2])  # The casts appear only on functionalization.
                copies[node] = self._inline(self.constants[args[4]], args[5:])
            elif name_of(node.target) == _INNER_TENSOR and args[0] in self.constants:
                inner = getattr(self.constants[args[0]], args[1])
                copies[node] = self._constant(f"{args[0].name}_{args[1]}", inner)
                copies[node].meta = dict(node.meta)
            elif node.target is operator.getitem and not isinstance(args[0], Node):
                copies[node] = args[0][args[1]]
            elif getattr(node.target, "overloadpacket", None) not in _DROPPED:
                copies[node] = self.graph.node_copy(node, copies.__getitem__)
                if name_of(node.target) in ("cond", "while_loop"):
                    for source in copies[node].all_input_nodes:
                        if isinstance(self.constants.get(source), GraphModule):
                            self.constants[source] = self._flat_copy(self.constants[source])
        raise TraceError("The exported graph has no output.")

    def _flat_copy(self, module: GraphModule) -> GraphModule:
        """A branch or the body of a loop, which stays a graph of its own."""
        outer = self.graph, self.constants
        self.graph = Graph()
        self.constants = {}
        graph, constants = self.graph, self.constants
        formals = [graph.node_copy(node) for node in module.graph.find_nodes(op="placeholder")]
        graph.output(self._inline(module, formals))
        self.graph, self.constants = outer
        self._graphs.append(graph)
        return GraphModule({node.name: value for node, value in constants.items()}, graph)
