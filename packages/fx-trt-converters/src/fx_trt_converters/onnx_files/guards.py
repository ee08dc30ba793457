"""Gives an ONNX file the guard against indices out of range that our own networks have.

ONNX Runtime raises an error for such an index, and TensorRT would read zeros. So each index is
clamped, and a flag that says whether one was out of range is passed up to the main graph.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper

from ..builder.net import Net
from ..builder.value import Value
from ..findings import Unsupported
from ..lowering.index_guards import HIDDEN_FAULT, IndexGuard
from .graphs import all_nodes, bodies, computed_from
from .lookups import Lookup, lookup_in


def hidden_faults(
    graph: onnx.GraphProto, lookups: Collection[str], unmarked: Collection[str]
) -> Iterator[Unsupported]:
    """The lookups on which one of the outputs depends that cannot show a fault."""
    for node in graph.node if unmarked else ():
        inside = [part for part in all_nodes([node]) if part.name in lookups]
        if inside and not computed_from(graph, node.output).isdisjoint(unmarked):
            for part in inside:
                yield Unsupported(part.name, part.op_type, "", "", "", HIDDEN_FAULT)


def guarded(model: onnx.ModelProto, lookups: Collection[str]) -> onnx.ModelProto:
    """A copy in which the named lookups are guarded. Its last output is the flag."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    rewriter = _Rewriter(copy.graph, lookups, itertools.count())
    copy.graph.output.append(_flag(rewriter.any_fault()))
    return copy


def require_sizes(net: Net, graph: onnx.GraphProto, least: Mapping[str, int]) -> None:
    """Make the network reject input sizes at which the axis of a named lookup is too short."""
    tensors = named_tensors(net.definition)
    for node in graph.node:
        if node.name in least and (lookup := lookup_in(node)):
            size = net.value(Value(net, tensors[lookup.table]).size(lookup.axis), torch.int64)
            message = f"The index of node '{node.name}' is out of range at these sizes."
            net.add("assertion", size > least[node.name] - 1, message)


def named_tensors(definition: Any) -> dict[str, Any]:
    """The inputs and all results of layers. The parser keeps most of the file's names."""
    layers = map(definition.get_layer, range(definition.num_layers))
    tensors = [layer.get_output(i) for layer in layers for i in range(layer.num_outputs)]
    tensors += map(definition.get_input, range(definition.num_inputs))
    return {tensor.name: tensor for tensor in tensors}


def mark_outputs(net: Net) -> None:
    """Replace the flag among the outputs by its mark in the others, which keep their order."""
    definition = net.definition
    *ports, flag = [definition.get_output(index) for index in range(definition.num_outputs)]
    definition.unmark_output(flag)
    guard = IndexGuard()
    guard.add_fault(Value(net, flag))
    layers = map(definition.get_layer, range(definition.num_layers))
    # A cache that is updated in place must come straight from its layer.
    caches = {
        x.get_output(0).name for x in layers if getattr(x.type, "name", "") == "KV_CACHE_UPDATE"
    }
    for port in ports:
        name = port.name
        definition.unmark_output(port)
        marked = port if name in caches else guard.output(Value(net, port)).trt
        if marked is not port:
            port.name = f"{name} before its guard"
            marked.name = name
        definition.mark_output(marked)


def _flag(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.BOOL, [])


class _Rewriter:
    """Guards the lookups of one graph in place, and those of the bodies in it."""

    def __init__(
        self, graph: onnx.GraphProto, lookups: Collection[str], numbers: Iterator[int]
    ) -> None:
        self._graph = graph
        self._lookups = lookups
        self._numbers = numbers
        self._faults: list[str] = []
        nodes = list(onnx.GraphProto(node=graph.node).node)
        del graph.node[:]
        for node in nodes:
            if node.name in lookups and (lookup := lookup_in(node)):
                self._clamp(node, lookup)
            elif any(part.name in lookups for part in all_nodes([node])):
                self._pass_up(node)
            graph.node.append(node)

    def any_fault(self, *others: str) -> str:
        """The name of a scalar that is true if an index was out of range, or one of `others` is."""
        result = self._constant(False)
        for fault in (*others, *self._faults):
            result = self._add("Or", result, fault)
        return result

    def _clamp(self, node: onnx.NodeProto, lookup: Lookup) -> None:
        index = self._add("Cast", node.input[lookup.indices], to=TensorProto.INT64)
        one, axes = self._constant(1), self._constant(lookup.axis)
        if lookup.is_point:
            end = self._add("Add", axes, self._size(index, self._constant(-1)))
            axes = self._add("Range", axes, end, one)
        size = self._size(lookup.table, axes)
        last = self._add("Sub", size, self._size(lookup.block, axes) if lookup.block else one)
        first = self._add("Neg", size) if lookup.from_the_end else self._constant(0)
        safe = self._add("Max", self._add("Min", index, last), first)
        node.input[lookup.indices] = safe
        # An empty table has no valid index, so both ends are compared.
        is_outside = self._add(
            "Or", self._add("Less", index, first), self._add("Greater", index, last)
        )
        counts = self._add("Cast", is_outside, to=TensorProto.INT64)
        flat = self._add("Reshape", counts, self._constant([-1]))  # TensorRT reduces no scalar.
        total = self._add("ReduceSum", flat, keepdims=0)
        self._faults.append(self._add("Greater", total, self._constant(0)))

    def _pass_up(self, node: onnx.NodeProto) -> None:
        """Give an If, Loop or Scan one more result, which is the flag of its bodies."""
        inner = [_Rewriter(body, self._lookups, self._numbers) for body in bodies(node)]
        self._faults.append(self._new_name())
        if node.op_type == "If":
            for branch in inner:
                branch._graph.output.append(_flag(branch.any_fault()))
            node.output.append(self._faults[-1])
            return
        # The flag becomes the first of the states. In a Loop they follow a count and a condition.
        is_loop = node.op_type == "Loop"
        (rewriter,) = inner
        body = rewriter._graph
        before = self._new_name()
        after = rewriter.any_fault(before)
        node.input.insert(2 if is_loop else 0, self._constant(False))
        body.input.insert(2 if is_loop else 0, _flag(before))
        body.output.insert(1 if is_loop else 0, _flag(after))
        node.output.insert(0, self._faults[-1])
        if is_loop and node.input[1]:
            # With a clamped index, the loop might never end. So it stops at the first fault.
            is_valid = rewriter._add("Not", after)
            body.output[0].name = rewriter._add("And", body.output[0].name, is_valid)

    def _size(self, tensor: str, axes: str) -> str:
        return self._add("Gather", self._add("Shape", tensor), axes)

    def _constant(self, value: int | list[int]) -> str:
        array = np.array(value, bool if isinstance(value, bool) else np.int64)
        return self._add("Constant", value=onnx.numpy_helper.from_array(array))

    def _add(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = self._new_name()
        self._graph.node.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def _new_name(self) -> str:
        return f"fx_trt.index_guard.{next(self._numbers)}"
