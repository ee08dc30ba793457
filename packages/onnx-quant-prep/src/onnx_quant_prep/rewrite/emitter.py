"""Building the nodes that stand in for a quantized one."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.model import Array
from onnx_quant_prep.model.model import Model
from onnx_quant_prep.model.naming import fresh, values_by_name
from onnx_quant_prep.model.walk import name_of, replace_value
from onnx_quant_prep.rewrite.flow import Flow, has_cache
from onnx_quant_prep.rewrite.rounding import Rounded, round_weight
from onnx_quant_prep.rewrite.scheme import OutputFormat, Scheme
from onnx_quant_prep.select.describing import ORT_DOMAIN
from onnx_quant_prep.select.nodes import QuantizableNode

# The last rounding of each node's weight. A search builds many models that share most of them.
RoundingCache = dict[QuantizableNode, tuple[Scheme, Rounded]]
# From this opset on, MaxPool, ReduceMax and ReduceMin take uint8.
UINT8_REDUCTION_OPSET = 12
# A fixed correction that is this many times smaller than its bias leaves a faint row 30 dB.
_HIDDEN_BY_BIAS = 32


class Emitter:
    """Edits `model`, adding nodes before `original`. Equal constants and nodes are made once.

    `checks` has, by the name of a static node, functions that emit the checks of its grids.
    `ranks` has those of the float model's values, as far as they are to be used. With
    `zeros_are_faint`, some static node would give a row of zeros little but its fixed correction.
    """

    original: ir.Node

    def __init__(
        self, model: Model, output_format: OutputFormat, cache: RoundingCache, flow: Flow
    ) -> None:
        self.output_format = output_format
        self.flow = flow
        self.checks: dict[str, list[Callable[[], ir.Value]]] = defaultdict(list)
        self.ranks: dict[str, int] = {}
        self.zeros_are_faint = False
        self.takes_single_tokens = has_cache(model.graph)
        self._model = model
        self._cache = cache
        self._values = values_by_name(model.graph)
        self._taken = set(self._values) | model.node_names()
        self._count = 0
        self._constants: dict[object, ir.Value] = {}
        self._made: dict[object, list[ir.Value]] = {}

    @property
    def opset(self) -> int:
        return self._model.opset

    @contextmanager
    def inside(self, graph: ir.Graph, *, at_start: bool = False) -> Iterator[None]:
        """Add nodes at the end or start of `graph`, whose values hide any others of their names."""
        outer = self._values, self.original
        self._values = self._values | values_by_name(graph)
        self.original = end = ir.node("Identity", [], name=self.name("end"), num_outputs=0)
        if at_start:
            graph[0].prepend(end)
        else:
            graph.append(end)
        yield
        graph.remove(end)
        self._values, self.original = outer

    def rounded(
        self, node: QuantizableNode, scheme: Scheme, rounding: Callable[[], Rounded] | None = None
    ) -> Rounded:
        """The node's weight, from `rounding`, or else with one scale for each output channel."""
        usual = partial(round_weight, node, scheme, pair_safe=self.pair_safe(scheme))
        if node not in self._cache or self._cache[node][0] is not scheme:
            self._cache[node] = scheme, (rounding or usual)()
        return self._cache[node][1]

    def correction_follows_row(self, node: QuantizableNode, weight: Rounded) -> bool:
        """Whether a fixed correction would be a notable part of the output for a faint row."""
        if weight.correction is None or node.input not in self.flow.may_fade:
            return False
        bias = 0.0 if node.bias is None else np.linalg.norm(node.bias.astype(np.float32))
        return bool(np.linalg.norm(weight.correction) * _HIDDEN_BY_BIAS > bias)

    def fixed_bias(self, node: QuantizableNode, weight: Rounded) -> Array | None:
        """The node's bias, without a correction that follows the row."""
        if not self.correction_follows_row(node, weight):
            return weight.bias
        return None if node.bias is None else node.bias.astype(np.float32)

    def pair_safe(self, scheme: Scheme) -> bool:
        return not (scheme.full_range or self.output_format.assume_vnni)

    def value(self, name: str) -> ir.Value:
        return self._values[name]

    def read(self, node: QuantizableNode, name: str) -> ir.Value:
        """One of the node's float inputs. The integer forms compute in float32."""
        value = self.value(name)
        return value if node.weight.dtype == np.float32 else self.to_float32(value)

    def channels_in_place(self, node: QuantizableNode) -> ir.Value:
        """The node's main input. A matrix product's has its channels last."""
        value = self.read(node, node.input)
        if node.input_permutation:
            return self.op("Transpose", value, perm=node.input_permutation)
        return value

    def to_float32(self, value: ir.Value) -> ir.Value:
        return self.op("Cast", value, to=ir.DataType.FLOAT.value)

    def to_node_type(self, node: QuantizableNode, value: ir.Value) -> ir.Value:
        if node.weight.dtype == np.float32:
            return value
        return self.op("Cast", value, to=ir.DataType.FLOAT16.value)

    def finish(self, node: QuantizableNode, value: ir.Value, name: str | None = None) -> None:
        """Put `value` in the place of the node's output, or of the value with that name."""
        name = name or node.output
        value = self.to_node_type(node, value)
        replace_value(self._values[name], value)
        self._values[name] = value

    def constant(self, content: Any, dtype: Any = None) -> ir.Value:
        array = np.asarray(content, dtype, order="C")
        key = (array.dtype.str, array.shape, hashlib.sha256(array.data).digest())
        if key not in self._constants:
            self._constants[key] = self._model.add_constant(self.name(), array)
        return self._constants[key]

    def op(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self.ops(op_type, 1, *inputs, **attributes)[0]

    def ops(
        self, op_type: str, outputs: int, *inputs: ir.Value, **attributes: Any
    ) -> list[ir.Value]:
        key = (self.original.graph, op_type, inputs, repr(attributes))
        if key not in self._made:
            self._made[key] = self._add(ir.node(op_type, inputs, attributes, num_outputs=outputs))
        return self._made[key]

    def branch(self, outputs: Callable[[], list[ir.Value]]) -> ir.Graph:
        """A body for `choice`, of the nodes that `outputs` adds."""
        graph = ir.Graph([], [], nodes=[], name=self.name("branch"))
        with self.inside(graph):
            graph.outputs.extend(outputs())
        return graph

    def choice(self, condition: ir.Value, then: ir.Graph, otherwise: ir.Graph) -> list[ir.Value]:
        branches = {"then_branch": then, "else_branch": otherwise}
        return self._add(ir.node("If", [condition], branches, num_outputs=len(then.outputs)))

    def expanded(self, values: Array) -> ir.Value:
        """Integer weights as floats. ONNX Runtime computes these only when they are needed."""
        return self.unshared("DequantizeLinear", *map(self.constant, (values, np.float32(1))))

    def unshared(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        """A node for one consumer. ONNX Runtime does not fuse a node that others read."""
        return self._add(ir.node(op_type, inputs, attributes))[0]

    def like(
        self, original: ir.Node, op_type: str, *inputs: ir.Value | None, **attributes: Any
    ) -> ir.Value:
        """A node that carries on the name and metadata of the one it replaces."""
        return self._add(ir.node(op_type, inputs, attributes), original)[0]

    def ort_op(
        self,
        original: ir.Node,
        op_type: str,
        outputs: int,
        *inputs: ir.Value | None,
        **attributes: Any,
    ) -> list[ir.Value]:
        """One of ONNX Runtime's own operators, under the name of the node that it replaces."""
        self._model.graph.opset_imports.setdefault(ORT_DOMAIN, 1)
        node = ir.node(op_type, inputs, attributes, domain=ORT_DOMAIN, num_outputs=outputs)
        return self._add(node, original)

    def reduce_channels(self, node: QuantizableNode, op_type: str, value: ir.Value) -> ir.Value:
        """Over the last axis of a value that has the rank of the node's input."""
        return self._reduce(op_type, value, [self.ranks.get(node.input, 0) - 1])

    def reduce_rows(self, op_type: str, value: ir.Value, rank: int) -> ir.Value:
        """Over all axes but the first."""
        return self._reduce(op_type, value, list(range(1, rank)))

    def _reduce(self, op_type: str, value: ir.Value, axes: list[int]) -> ir.Value:
        if self.opset >= 18:
            return self.op(op_type, value, self.constant(axes, np.int64))
        return self.op(op_type, value, axes=axes)

    def channels(self, node: QuantizableNode, vector: Array) -> ir.Value:
        """A vector, shaped to broadcast along the channel axis of the node's input or output."""
        trailing = (1,) * (node.weight.ndim - 2)
        return self.constant(vector.reshape(-1, *trailing), np.float32)

    def smoothed(self, node: QuantizableNode, value: ir.Value, scheme: Scheme) -> ir.Value:
        """What is left of `value` to be rounded."""
        if scheme.divisor is None and not scheme.float_channels:
            return value
        factors = np.ones(node.in_channels) if scheme.divisor is None else 1 / scheme.divisor
        factors[scheme.float_channels] = 0
        return self.op("Mul", value, self.channels(node, factors))

    def _add(self, node: ir.Node, like: ir.Node | None = None) -> list[ir.Value]:
        for value in node.outputs:
            value.name = self.name()
        node.name = name_of(node.outputs[0] if like is None else like)
        if like is not None:
            node.doc_string = like.doc_string
            node.metadata_props.update(like.metadata_props)
        self.original.prepend(node)
        return list(node.outputs)

    def name(self, stem: str = "q") -> str:
        self._count += 1
        return fresh(f"{stem}{self._count}", self._taken)
