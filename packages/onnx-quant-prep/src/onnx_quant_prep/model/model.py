"""A model in onnx-ir whose weights are NumPy arrays, so that copies and cuts share them."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np
import onnx_ir as ir
from onnx import GraphProto, ModelProto, TensorProto, TypeProto, checker, helper, shape_inference

from onnx_quant_prep.model import Array
from onnx_quant_prep.model.saving import file_pieces
from onnx_quant_prep.model.walk import all_nodes, defined_values, name_of, prune, reads

# Smaller tensors stay in the serialized graph, where shape inference can read them.
INLINE_BYTES = 512
# Protobuf's limit, less room for the graph.
SINGLE_FILE_BYTES = 2**31 - 2**26
_ALIGNMENT = 4096
NUMPY_TYPES = frozenset(
    ir.DataType.from_numpy(np.dtype(name))
    for name in ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?")
)


def is_weight(tensor: ir.TensorProtocol | None) -> bool:
    """Whether the tensor is handed to ONNX Runtime as an array, apart from the graph."""
    return tensor is not None and tensor.dtype in NUMPY_TYPES and tensor.nbytes > INLINE_BYTES


@dataclass
class Model:
    """`map_types` holds the types of the inputs and outputs that onnx-ir cannot describe."""

    ir_model: ir.Model
    map_types: Mapping[str, TypeProto] = field(default_factory=dict)

    @property
    def graph(self) -> ir.Graph:
        return self.ir_model.graph

    @property
    def opset(self) -> int:
        return max(self.graph.opset_imports.get(domain, 0) for domain in ("", "ai.onnx"))

    @property
    def weights(self) -> dict[str, Array]:
        return {
            name: value.const_value.numpy()
            for name, value in self.graph.initializers.items()
            if value.const_value is not None and is_weight(value.const_value)
        }

    @property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self.weights.values())

    def add_constant(self, name: str, array: Array) -> ir.Value:
        value = ir.Value(name=name, const_value=ir.Tensor(array, name=name))
        self.graph.register_initializer(value)
        return value

    def copy(self) -> "Model":
        return Model(self.ir_model.clone(), self.map_types)

    def pruned(self) -> "Model":
        """Drop dead nodes and weights, in place."""
        prune(self.graph)
        return self

    def extract(self, nodes: Sequence[ir.Node], outputs: Iterable[ir.Value]) -> "Model":
        """These nodes as a model. What else they read becomes its inputs, which have no types."""
        outputs = list(outputs)
        outside = dict.fromkeys([*(value for node in nodes for value in reads(node)), *outputs])
        for node in nodes:
            for value in node.outputs:
                outside.pop(value, None)
        view = ir.GraphView(
            [value for value in outside if value.const_value is None],
            outputs,
            nodes=nodes,
            initializers=[value for value in outside if value.const_value is not None],
            opset_imports=self.graph.opset_imports,
            name="part",
        )
        graph = view.clone()
        for value in defined_values(graph):
            value.type = None
            value.shape = None
        for node in graph:
            node.metadata_props.clear()  # Stack traces, which would slow every session's start.
        return Model(ir.Model(graph, ir_version=self.ir_model.ir_version))

    @property
    def proto(self) -> ModelProto:
        """A new ModelProto that reads the names in `weights` without defining them."""
        graph = self.graph
        shell = copy.copy(self.ir_model)
        shell.graph = ir.GraphView(  # type: ignore[assignment]
            graph.inputs,
            graph.outputs,
            nodes=graph,
            initializers=[v for v in graph.initializers.values() if not is_weight(v.const_value)],
            doc_string=graph.doc_string,
            opset_imports=graph.opset_imports,
            name=graph.name,
            metadata_props=graph.metadata_props,
        )
        proto = ir.serde.serialize_model(shell)
        for value in (*proto.graph.input, *proto.graph.output):
            if value.name in self.map_types:
                value.type.CopyFrom(self.map_types[value.name])
        return proto

    def to_proto(self) -> ModelProto:
        proto = self.proto
        for name, array in self.weights.items():
            _declare(proto.graph, name, array).raw_data = array.tobytes()
        return proto

    def to_external_proto(self, location: str, file: BinaryIO | None = None) -> ModelProto:
        """The graph, with references to weights in the file `location`, which `file` receives."""
        proto = self.proto
        offset = 0
        for name, array in self.weights.items():
            tensor = _declare(proto.graph, name, array)
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in ("location", location), ("offset", offset), ("length", array.nbytes):
                tensor.external_data.add(key=key, value=str(value))
            if file is not None:
                file.seek(offset)
                file.write(np.ascontiguousarray(array).data)
            offset += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        return proto

    def with_weights_as_inputs(self) -> ModelProto:
        """A valid model without the weights' bytes, for ONNX's own tools."""
        proto = self.proto
        for name, array in self.weights.items():
            data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            proto.graph.input.append(helper.make_tensor_value_info(name, data_type, array.shape))
        return proto

    def ranks(self) -> dict[str, int]:
        """By name, for the values whose rank follows from the graph."""
        try:
            graphs = [shape_inference.infer_shapes(self.with_weights_as_inputs()).graph]
        except (shape_inference.InferenceError, checker.ValidationError):
            return {}
        for graph in graphs:
            graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
        return {
            value.name: len(value.type.tensor_type.shape.dim)
            for graph in graphs
            for value in (*graph.input, *graph.value_info, *graph.output)
            if value.type.tensor_type.shape.dim
        }

    def file_bytes(self) -> int:
        """The size on disk: exact for a single file, and without padding past 2 GB."""
        if self.weight_bytes <= SINGLE_FILE_BYTES:
            return sum(map(len, file_pieces(self.proto, self.weights)))
        return int(self.to_external_proto("").ByteSize()) + self.weight_bytes

    @property
    def needs_data_file(self) -> bool:
        """Whether the weights are too large to be saved inside the model."""
        return self.weight_bytes > SINGLE_FILE_BYTES

    def node_names(self) -> set[str]:
        return set(map(name_of, all_nodes(self.graph)))

    def quantized_operator(self) -> str | None:
        """The type of some node that shows the model to be quantized already."""
        marks = ("QuantizeLinear", "DequantizeLinear", "Integer", "QLinear", "Quantize", "NBits")
        for node in all_nodes(self.graph):
            if node.op_type in ("QGemm", "QAttention") or any(m in node.op_type for m in marks):
                return node.op_type
        return None


def _declare(graph: GraphProto, name: str, array: Array) -> TensorProto:
    data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor: TensorProto = graph.initializer.add(name=name, data_type=data_type, dims=array.shape)
    return tensor
