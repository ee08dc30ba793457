"""Reading a model from any source, with clear errors, and without touching the original."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, TypeProto, inliner, numpy_helper

from onnx_quant_prep.errors import InputError, first_line
from onnx_quant_prep.model import Array
from onnx_quant_prep.model.model import NUMPY_TYPES, Model
from onnx_quant_prep.model.naming import make_names_unique
from onnx_quant_prep.model.walk import all_graphs, all_nodes

ModelSource = str | os.PathLike[str] | bytes | ModelProto
# Some exporters write a file for each tensor, and macOS allows a process 256 open files.
_MOST_MAPS = 32


@dataclass
class LoadedModel:
    """A private copy with unique names. `files` and `size` include external data."""

    model: Model
    label: str
    files: list[Path]
    size: int


def load(source: ModelSource) -> LoadedModel:
    proto, label, files, size = _parse(source)
    if not proto.graph.output or not proto.opset_import:
        raise _not_a_model(label)
    if proto.functions:
        proto = inliner.inline_local_functions(proto)
    reader = _TensorReader(label, files)
    model = deserialize(proto, label)
    _replace_tensors(model.graph, reader.read)
    for value in model.graph.initializers.values():
        if not value.is_graph_input() and not value.is_graph_output():
            value.type, value.shape = None, None  # Or each would be declared again in the file.
    if size is None:
        # Protobuf cannot size a message past 2 GB, and then the tensors are all that counts.
        size = reader.total_bytes if reader.total_bytes > 2**30 else int(proto.ByteSize())
    size += sum(reader.data_files.values())
    return LoadedModel(model, label, files + list(reader.data_files), size)


def deserialize(proto: ModelProto, label: str) -> Model:
    """The model in onnx-ir, with unique names and in running order. This uses `proto` up."""
    map_types = _take_map_types(proto)
    _make_dense(proto)
    # onnx-ir logs a value that nothing computes, and goes on. Here that is an error, below.
    logger = logging.getLogger("onnx_ir.serde")
    silence = logging.Filter("nothing")
    logger.addFilter(silence)
    try:
        model = Model(ir.serde.deserialize_model(proto), map_types)
        make_names_unique(model.graph)
        model.graph.sort()  # ONNX Runtime loads unsorted graphs, so they exist.
    except (RuntimeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise InputError(f"{label} cannot be read: {first_line(cause)}.") from error
    finally:
        logger.removeFilter(silence)
    for each in all_graphs(model.graph):
        for value in (*(value for node in each for value in node.inputs), *each.outputs):
            if value is None or value.producer() is not None:
                continue
            if not value.is_graph_input() and not value.is_initializer():
                raise InputError(
                    f"{label} is damaged: nothing computes its value {value.name!r}. "
                    "Export it again."
                )
    return model


def _parse(source: ModelSource) -> tuple[ModelProto, str, list[Path], int | None]:
    if isinstance(source, ModelProto):
        proto = ModelProto()
        proto.CopyFrom(source)
        return proto, "the model", [], None
    if isinstance(source, bytes):
        label = "the model"
        files = []
        content = source
    elif isinstance(source, str | os.PathLike):
        label = os.fspath(source)
        files = [Path(source)]
        try:
            content = files[0].read_bytes()
        except OSError as error:
            raise InputError(f"cannot read the model {label}: {error.strerror}.") from error
    else:
        raise InputError(f"a model is a path, bytes or a ModelProto, not {type(source).__name__}.")
    try:
        return onnx.load_model_from_string(content), label, files, len(content)
    except DecodeError as error:
        raise _not_a_model(label) from error


def _not_a_model(label: str) -> InputError:
    return InputError(f"{label} is truncated or is not an ONNX model. Copy or export it again.")


def _take_map_types(proto: ModelProto) -> dict[str, TypeProto]:
    """onnx-ir has no map type, which is what scikit-learn's classifiers give."""
    taken = {}
    for value in (*proto.graph.input, *proto.graph.value_info, *proto.graph.output):
        if any(t.HasField("map_type") for t in (value.type, value.type.sequence_type.elem_type)):
            taken[value.name] = TypeProto.FromString(value.type.SerializeToString())
            value.ClearField("type")
    return taken


def _make_dense(proto: ModelProto) -> None:
    """onnx-ir has no sparse initializers either. ONNX Runtime expands them in the same way."""
    for sparse in proto.graph.sparse_initializer:
        values, indices = map(numpy_helper.to_array, (sparse.values, sparse.indices))
        dense = np.zeros(sparse.dims, values.dtype)
        if indices.ndim == 2:
            indices = np.ravel_multi_index(tuple(indices.T), dense.shape)
        dense.flat[indices] = values
        proto.graph.initializer.append(numpy_helper.from_array(dense, sparse.values.name))


def _replace_tensors(
    graph: ir.Graph, replace: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> None:
    for value in (value for each in all_graphs(graph) for value in each.initializers.values()):
        if value.const_value is not None:
            value.const_value = replace(value.const_value)
    for node in all_nodes(graph):
        for name, entry in list(node.attributes.items()):
            if entry.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, replace(entry.as_tensor()))


class _TensorReader:
    """Detaches tensors from the parsed file, whose memory protobuf frees only as a whole."""

    def __init__(self, label: str, files: list[Path]) -> None:
        self._label = label
        self._folder = files[0].parent if files else None
        self.data_files: dict[Path, int] = {}
        self._mapped: dict[Path, Array] = {}
        self.total_bytes = 0

    def read(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        self.total_bytes += tensor.nbytes
        try:
            if isinstance(tensor, ir.ExternalTensor):
                return self._read_external(tensor)
            if tensor.dtype in NUMPY_TYPES:
                return ir.Tensor(tensor.numpy(), name=tensor.name)
            return ir.serde.deserialize_tensor(ir.serde.serialize_tensor(tensor))
        except ValueError as error:
            raise InputError(
                f"tensor {tensor.name!r} of {self._label} is damaged: {first_line(error)}. "
                "Export the model again."
            ) from error

    def _read_external(self, tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        """Mapped, not copied. onnx-ir's own reader refuses the links of Hugging Face's cache."""
        offset = tensor.offset or 0
        shape = tensor.shape.numpy()
        path = self._data_file(tensor, offset + tensor.nbytes)
        data = np.zeros(0, np.uint8)
        if len(self._mapped) >= _MOST_MAPS and path not in self._mapped:
            data = np.fromfile(path, np.uint8, tensor.nbytes, offset=offset)
        elif tensor.nbytes:
            if path not in self._mapped:  # Each map keeps a file open, so the tensors share one.
                self._mapped[path] = np.asarray(np.memmap(path, np.uint8, "r"))
            data = self._mapped[path][offset : offset + tensor.nbytes]
        if tensor.dtype in NUMPY_TYPES:
            return ir.Tensor(data.view(tensor.dtype.numpy()).reshape(shape), name=tensor.name)
        return ir.serde.deserialize_tensor(
            TensorProto(name=tensor.name, data_type=tensor.dtype, dims=shape, raw_data=bytes(data))
        )

    def _data_file(self, tensor: ir.ExternalTensor, end: int) -> Path:
        label = self._label
        location = Path(tensor.location)
        if self._folder is None:
            raise InputError(
                f"{label} keeps tensor {tensor.name!r} in the file {str(location)!r}. "
                "Pass the model's path, so that the file can be found."
            )
        if location.is_absolute() or ".." in location.parts:
            raise InputError(
                f"{label} keeps tensor {tensor.name!r} outside its folder, in {location}. "
                "Save the model with its data file beside it."
            )
        path = self._folder / location
        if not path.is_file():
            raise InputError(
                f"{label} keeps its weights in {path}, which is missing. "
                "Copy that file along with the model."
            )
        if not os.access(path, os.R_OK):
            raise InputError(f"cannot read {path}, where {label} keeps its weights.")
        self.data_files[path] = size = path.stat().st_size
        if size < end:
            raise InputError(
                f"{path} is truncated: it has {size:,} bytes and {label} needs at least {end:,}. "
                "Copy or export it again."
            )
        return path
