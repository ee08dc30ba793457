"""Making a node's input or output an output of the model, from any depth of If and Loop."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.model import Array
from onnx_quant_prep.model.model import Model
from onnx_quant_prep.model.naming import fresh, names_in_use, values_by_name
from onnx_quant_prep.model.walk import bodies, name_of, operand
from onnx_quant_prep.select.nodes import QuantizableNode


@dataclass
class Tap:
    """`value` as seen from the node `at`. `permutation` puts its channels last."""

    at: str
    value: str
    channels: int
    permutation: list[int] | None

    def rows(self, array: Array, *, raw: bool) -> Array:
        if raw and self.permutation:
            array = array.transpose(self.permutation)
        return array.reshape(-1, self.channels).astype(np.float32, copy=False)


def input_tap(node: QuantizableNode) -> Tap:
    return Tap(node.name, node.input, node.in_channels, _channels_last(node))


def output_tap(node: QuantizableNode) -> Tap:
    return Tap(node.name, node.output, node.out_channels, _channels_last(node))


def rectifier_tap(node: QuantizableNode) -> Tap:
    """The node's input as it was before its rectifier."""
    rectifier = node.input_rectifier
    assert rectifier is not None
    before = name_of(operand(rectifier, 0))
    return Tap(name_of(rectifier), before, node.in_channels, _channels_last(node))


def _channels_last(node: QuantizableNode) -> list[int] | None:
    return [0, *range(2, node.weight.ndim), 1] if node.kind == "conv" else node.input_permutation


class Tapper:
    """Edits `model`. What a body computes comes out flat: every iteration's values, in order."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._values = values_by_name(model.graph)
        self._taken = names_in_use(model.graph)

    def expose(self, tap: Tap) -> str:
        """The name under which a run gives the value. For the main graph it is the value's own."""
        graph = self._model.graph
        on_top = any(node.name == tap.at for node in graph)
        value = self._values[tap.value] if on_top else self._flat(graph, tap)
        assert value is not None
        if not value.is_graph_input() and not value.is_graph_output():
            graph.outputs.append(value)
        return name_of(value)

    def _flat(self, graph: ir.Graph, tap: Tap) -> ir.Value | None:
        for node in graph:
            if node.name == tap.at:
                value = self._add(
                    graph, "Cast", self._values[tap.value], to=ir.DataType.FLOAT.value
                )
                if tap.permutation:
                    value = self._add(graph, "Transpose", value, perm=tap.permutation)
                return self._add(graph, "Reshape", value, self._constant(np.array([-1])))
            for body in bodies(node):
                if (inner := self._flat(body, tap)) is not None:
                    through = self._through_if if node.op_type == "If" else self._through_loop
                    return through(node, body, inner)
        return None

    def _through_if(self, node: ir.Node, body: ir.Graph, inner: ir.Value) -> ir.Value:
        for branch in bodies(node):
            value = inner if branch is body else self._add(branch, "Identity", self._nothing())
            branch.outputs.append(value)
        node.resize_outputs(len(node.outputs) + 1)
        return self._vector(node.outputs[-1])

    def _through_loop(self, node: ir.Node, body: ir.Graph, inner: ir.Value) -> ir.Value:
        """Append each iteration's values to a new loop-carried vector."""
        carried = len(body.inputs) - 2
        so_far = self._vector(ir.Value())
        body.inputs.append(so_far)
        body.outputs.insert(1 + carried, self._add(body, "Concat", so_far, inner, axis=0))
        node.resize_inputs(carried + 3)
        node.replace_input_with(carried + 2, self._nothing())
        # The new output goes before the scan outputs, so each of those moves up by one.
        node.resize_outputs(len(body.outputs) - 1)
        for position in reversed(range(carried, len(node.outputs) - 1)):
            old, new = node.outputs[position : position + 2]
            new.name = old.name
            new.type = old.type
            new.shape = old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            self._values[name_of(new)] = new
        return self._vector(node.outputs[carried])

    def _nothing(self) -> ir.Value:
        return self._constant(np.zeros(0, np.float32))

    def _constant(self, array: Array) -> ir.Value:
        return self._model.add_constant(fresh("tap", self._taken), array)

    def _add(self, graph: ir.Graph, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        node = ir.node(op_type, inputs, attributes, name=fresh("tap", self._taken))
        self._vector(node.outputs[0]).shape = None
        graph.append(node)
        return node.outputs[0]

    def _vector(self, value: ir.Value) -> ir.Value:
        value.name = fresh("tap", self._taken)
        value.type = ir.TensorType(ir.DataType.FLOAT)
        value.shape = ir.Shape([None])
        return value
