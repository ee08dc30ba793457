"""Copies a program with some nodes in fewer bits, and casts where two types meet."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ..compat.torch_internals import pytree
from ..program.program import Program
from .calibration import InputGrid, NarrowProduct
from .halves import Halves
from .operations import Weights, is_same_type_cast, operands_of, with_weights

aten = torch.ops.aten


def rewritten(
    program: Program,
    dtype: torch.dtype,
    halves: Halves,
    weights: Mapping[Node, Weights],
    narrow: Mapping[Node, NarrowProduct],
) -> Program:
    """Inputs and outputs keep their types, and each node's result keeps its name."""
    writer = _Writer(program)
    for node in program.graph.nodes:
        own_type = dtype if node in halves.nodes else torch.float32
        if node in narrow:
            writer.add_narrow(node, own_type, weights[node], narrow[node])
        elif node in halves.scaled:
            writer.add_scaled(node, own_type, weights[node], halves.scaled[node])
        elif node in halves.nodes:
            writer.add_half(node, dtype)
        else:
            writer.add_unchanged(node)
    return writer.program()


class _Writer:
    def __init__(self, original: Program) -> None:
        self._original = original
        self._graph = Graph()
        self._copies: dict[Node, Node] = {}
        self._constants: dict[Node, Any] = {}
        self._casts: dict[tuple[Node, torch.dtype], Node] = {}
        self._rounded: dict[tuple[InputGrid, torch.dtype], Node] = {}

    def program(self) -> Program:
        original = self._original
        return dataclasses.replace(
            original,
            graph=self._graph,
            constants=self._constants,
            inputs=[self._copies[node] for node in original.inputs],
            outputs=[self._as_traced(node) for node in original.outputs],
            checks=[self._copies[node] for node in original.checks],
        )

    def add_unchanged(self, node: Node) -> None:
        reads = {source: self._as_traced(source) for source in node.all_input_nodes}
        self._copies[node] = self._graph.node_copy(node, reads.__getitem__)
        if node in self._original.constants:
            self._constants[self._copies[node]] = self._original.constants[node]

    def add_half(self, node: Node, dtype: torch.dtype) -> None:
        operands = operands_of(node)
        reads = {
            source: self._cast(self._copies[source], dtype, node)
            if source in operands
            else self._as_traced(source)
            for source in node.all_input_nodes
        }
        copy = self._copies[node] = self._graph.node_copy(node, reads.__getitem__)
        if is_same_type_cast(node):
            copy.target = aten.alias.default
            copy.args = copy.args[:1]
            copy.kwargs = {}
        copy.meta["val"] = _in_type(node.meta["val"], dtype)

    def add_scaled(self, node: Node, dtype: torch.dtype, weights: Weights, factor: float) -> None:
        x = self._cast(self._copies[weights.source], dtype, node)
        matrix = self._constant(node, "weight", weights.matrix / factor)
        bias = None if weights.bias is None else self._constant(node, "bias", weights.bias / factor)
        small = self._product(node, f"{node.name}_scaled", weights, x, matrix, bias)
        arguments = (self._cast(small, torch.float32, node), factor)
        self._copies[node] = self._call(node, node.name, aten.mul.Tensor, arguments)

    def add_narrow(
        self, node: Node, dtype: torch.dtype, weights: Weights, product: NarrowProduct
    ) -> None:
        key = (product.grid, dtype)
        if key not in self._rounded:
            x = self._cast(self._copies[weights.source], dtype, node)
            self._rounded[key] = self._on_grid(node, x, product.grid)
        matrix = self._constant(node, "weight", product.matrix)
        matrix = self._round(node, matrix, *product.rounding())
        bias = self._constant(node, "bias", product.bias)
        operands = (self._rounded[key], matrix, bias)
        self._copies[node] = self._product(node, node.name, weights, *operands)

    def _on_grid(self, reader: Node, x: Node, grid: InputGrid) -> Node:
        steps = (("gains", aten.mul.Tensor, grid.gains), ("offsets", aten.add.Tensor, grid.offsets))
        for name, function, numbers in steps:
            if numbers is not None:
                arguments = (x, self._constant(reader, name, numbers))
                x = self._call(reader, f"{reader.name}_with_{name}", function, arguments)
        return self._round(reader, x, *grid.rounding())

    def _round(self, reader: Node, x: Node, function: Any, *settings: Any) -> Node:
        given = [self._constant(reader, "grid", s) if torch.is_tensor(s) else s for s in settings]
        return self._call(reader, f"{x.name}_rounded", function, (x, *given))

    def _product(
        self, node: Node, name: str, weights: Weights, x: Node, matrix: Node, bias: Node | None
    ) -> Node:
        dtype = x.meta["val"].dtype
        function, settings = with_weights(node, weights)
        operands = [part and self._cast(part, dtype, node) for part in (matrix, bias)]
        arguments = (x, *operands, *map_arg(settings, self._as_traced))
        product = self._call(node, name, function, arguments)
        product.meta["val"] = _in_type(node.meta["val"], dtype)
        return product

    def _call(self, owner: Node, name: str, function: Any, arguments: tuple[Any, ...]) -> Node:
        """A node with the type and shape of its first argument. Findings give `owner`'s place."""
        node = self._graph.create_node("call_function", function, arguments, name=name)
        node.meta = owner.meta | {"val": arguments[0].meta["val"]}
        return node

    def _constant(self, owner: Node, role: str, value: torch.Tensor) -> Node:
        node = self._graph.create_node("get_attr", f"{owner.name}_{role}")
        node.target = node.name  # The node's name is unique.
        node.meta["val"] = value.to("meta")
        self._constants[node] = value
        return node

    def _as_traced(self, source: Node) -> Node:
        """The copy of a node, in the type that it had."""
        traced = source.meta.get("val")
        if not isinstance(traced, torch.Tensor):
            return self._copies[source]
        return self._cast(self._copies[source], traced.dtype, source)

    def _cast(self, x: Node, dtype: torch.dtype, owner: Node) -> Node:
        if x.meta["val"].dtype == dtype:
            return x
        if (x, dtype) not in self._casts:
            name = f"{x.name}_{str(dtype).removeprefix('torch.')}"
            cast = self._call(owner, name, aten._to_copy.default, (x,))
            cast.kwargs = {"dtype": dtype}
            cast.meta["val"] = _in_type(x.meta["val"], dtype)
            self._casts[x, dtype] = cast
        return self._casts[x, dtype]


def _in_type(fakes: Any, dtype: torch.dtype) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda x: x.to(dtype), fakes)
