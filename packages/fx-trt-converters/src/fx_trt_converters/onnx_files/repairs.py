"""Rewrites or refuses the nodes that NVIDIA's parser accepts and gives another meaning.

They differ only for some values or sizes, so a comparison on a few inputs may miss them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from ..findings import Unsupported
from .graphs import all_nodes, attribute, bodies

_STANDARD = ("", "ai.onnx")
_IGNORED: dict[str, dict[str, Any]] = {
    "Attention": {"left_window_size": -1, "right_window_size": -1},
    "MeanVarianceNormalization": {"epsilon": np.float32(1e-9)},
    "SpaceToDepth": {"mode": b"DCR"},
    **{kind: {"saturate": 1} for kind in ("Cast", "CastLike", "QuantizeLinear")},
    **{kind: {"layout": 0} for kind in ("GRU", "LSTM", "RNN")},
}
"""Attributes that the parser does not read, with the value that it assumes."""


def misread_nodes(model: onnx.ModelProto) -> Iterator[Unsupported]:
    has_float8 = _has_float8(model)
    for node in all_nodes(model.graph.node):
        assumed = _IGNORED.get(node.op_type, {})
        lost = [name for name, value in assumed.items() if attribute(node, name, value) != value]
        if node.domain not in _STANDARD or (lost == ["saturate"] and not has_float8):
            continue
        if node.op_type == "Attention" and any(node.input[6:]):
            lost.append("nonpad_kv_seqlen")
        for name in lost:
            reason = f"NVIDIA's parser would ignore its `{name}`. Export the model without that."
            yield Unsupported(node.name, node.op_type, "", "", "", reason)


def _has_float8(model: onnx.ModelProto) -> bool:
    """`saturate` applies to no other type."""
    nodes = list(all_nodes(model.graph.node))
    graphs = [model.graph, *(body for node in nodes for body in bodies(node))]
    types = {attribute(node, name) for node in nodes for name in ("to", "output_dtype")}
    types |= {item.t.data_type for node in nodes for item in node.attribute}
    types |= {tensor.data_type for graph in graphs for tensor in graph.initializer}
    types |= {value.type.tensor_type.elem_type for value in model.graph.input}
    return any(kind in types for name, kind in TensorProto.DataType.items() if "FLOAT8" in name)


def repaired(model: onnx.ModelProto) -> onnx.ModelProto:
    """A model of the same meaning that the parser reads rightly. `model` stays as it is."""
    if not any(map(_repair_for, all_nodes(model.graph.node))):
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    opset = max(item.version for item in model.opset_import if item.domain in _STANDARD)
    _repair_graph(copy.graph, opset)
    return copy


def _repair_graph(graph: onnx.GraphProto, opset: int) -> None:
    nodes = list(onnx.GraphProto(node=graph.node).node)
    del graph.node[:]
    for node in nodes:
        for body in bodies(node):
            _repair_graph(body, opset)
        if repair := _repair_for(node):
            repair(node, _Replacement(graph, node, opset))
            graph.node[-1].output[0] = node.output[0]
        else:
            graph.node.append(node)


class _Replacement:
    """Appends the nodes that stand for one node. The last of them gives its result."""

    def __init__(self, graph: onnx.GraphProto, node: onnx.NodeProto, opset: int) -> None:
        self._graph = graph
        self._node = node
        self.opset = opset

    def add(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = self._new_name()
        self._graph.node.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def original(self, *inputs: str, **attributes: Any) -> str:
        """The node itself, with other first inputs or more attributes."""
        name = self._new_name()
        self._graph.node.append(self._node)
        node = self._graph.node[-1]
        node.input[: len(inputs)] = inputs
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        node.output[0] = name
        return name

    def constant(self, value: Any, dtype: type = np.int64) -> str:
        return self.add("Constant", value=onnx.numpy_helper.from_array(np.array(value, dtype)))

    def maxima(self, x: str, axis: int) -> str:
        if self.opset < 18:
            return self.add("ReduceMax", x, axes=[axis])
        return self.add("ReduceMax", x, self.constant([axis]))

    def _new_name(self) -> str:
        return f"{self._node.name}.fx_trt.{len(self._graph.node)}"


def _repair_for(node: onnx.NodeProto) -> Callable[[onnx.NodeProto, _Replacement], object] | None:
    match node.op_type if node.domain in _STANDARD else None:
        case "LogSoftmax":
            return _log_softmax
        case "Softplus":
            return _softplus
        case "Attention" if any(node.input[3:4]):
            return _masked_attention
        case "LpPool" if attribute(node, "ceil_mode") and not _is_same_size(node):
            return _lp_pool_rounding_up
        case "AveragePool" | "MaxPool" if _may_start_in_padding(node):
            return lambda node, new: _without_late_windows(node, new, new.original())
        case "Pad" if attribute(node, "mode") == b"wrap":
            return _wrapping_pad
        case "GlobalLpPool":
            return lambda node, new: new.original(new.add("Abs", node.input[0]))
        case "Trilu" if attribute(node, "upper") is None:
            return lambda node, new: new.original(upper=1)
    return None


def _log_softmax(node: onnx.NodeProto, new: _Replacement) -> str:
    """The parser's logarithm of a softmax underflows, though never at a row's largest element."""
    (x,) = node.input
    result = new.original()
    if new.opset < 13:  # A row then spans `axis` and all later axes.
        axis = attribute(node, "axis", 1)
        rows, result = (new.add("Flatten", value, axis=axis) for value in (x, result))
        axis = 1
    else:
        rows, axis = x, attribute(node, "axis", -1)
    shifted = new.add("Sub", rows, new.maxima(rows, axis))
    result = new.add("Add", shifted, new.maxima(result, axis))
    return result if rows == x else new.add("Reshape", result, new.add("Shape", x))


def _softplus(node: onnx.NodeProto, new: _Replacement) -> str:
    """TensorRT's layer is log(exp(x) + 1), which overflows for large x."""
    (x,) = node.input
    return new.add("Add", new.add("Relu", x), new.original(new.add("Neg", new.add("Abs", x))))


def _masked_attention(node: onnx.NodeProto, new: _Replacement) -> str:
    """A query that may attend to nothing gives zeros, where the parser's network gives NaN."""
    mask = node.input[3]
    result = new.original()
    # False hides a key, and so does -inf. Only in a bool does 2 turn into 1.
    two = new.add("CastLike", new.constant(2, np.float32), mask)
    is_bool = new.add("Equal", new.add("Cast", two, to=TensorProto.INT64), new.constant(1))
    hidden = new.add("Where", is_bool, *(new.constant(x, np.float32) for x in (0, -math.inf)))
    is_empty = new.add("Equal", new.maxima(new.add("Cast", mask, to=TensorProto.FLOAT), -1), hidden)
    zero = new.add("CastLike", new.constant(0, np.float32), result)
    heads = attribute(node, "q_num_heads")
    if heads is None:
        return new.add("Where", is_empty, zero, result)
    # The heads lie before the queries or within the last axis, so both places get an axis.
    one = new.constant([1])
    leading = new.add("Concat", new.add("Shape", result, end=-2), one, axis=0)
    batch, before = (new.add("Gather", leading, new.constant([axis])) for axis in (0, 1))
    queries = new.add("Shape", result, start=-2, end=-1)
    within = new.add("Div", new.constant([heads]), before)

    def shape(*sizes: str) -> str:
        return new.add("Concat", batch, *sizes, axis=0)

    is_empty = new.add("Expand", is_empty, shape(new.constant([heads]), queries, one))
    is_empty = new.add("Reshape", is_empty, shape(before, within, queries, one))
    is_empty = new.add("Transpose", is_empty, perm=[0, 1, 3, 2, 4])
    split = new.add("Reshape", result, shape(before, queries, within, new.constant([-1])))
    return new.add("Reshape", new.add("Where", is_empty, zero, split), new.add("Shape", result))


def _may_start_in_padding(pool: onnx.NodeProto) -> bool:
    kernel = attribute(pool, "kernel_shape", [])
    after = attribute(pool, "pads", [0] * 2 * len(kernel))[len(kernel) :]
    axes = zip(kernel, attribute(pool, "strides", [1] * len(kernel)), after, strict=False)
    return bool(attribute(pool, "ceil_mode")) and any(pad + step > size for size, step, pad in axes)


def _is_same_size(pool: onnx.NodeProto) -> bool:
    return bool(attribute(pool, "auto_pad", b"").startswith(b"SAME"))


def _lp_pool_rounding_up(node: onnx.NodeProto, new: _Replacement) -> str:
    """The parser scales a mean by the whole window's size, so zeros complete the last window."""
    rank = len(attribute(node, "kernel_shape"))
    steps = np.array(attribute(node, "strides", [1] * rank))
    pads = attribute(node, "pads", [0] * 2 * rank)
    widths = [0, 0, *pads[:rank], 0, 0, *(pads[rank:] + steps - 1)]
    padded = new.add("Pad", node.input[0], new.constant(widths))
    kept = {name: attribute(node, name) for name in ("dilations", "kernel_shape", "p", "strides")}
    return _without_late_windows(node, new, new.add("LpPool", padded, **kept))


def _without_late_windows(node: onnx.NodeProto, new: _Replacement, result: str) -> str:
    """ONNX drops a last window that starts in the padding, and TensorRT keeps it."""
    rank = len(attribute(node, "kernel_shape"))
    strides = np.array(attribute(node, "strides", [1] * rank))
    before = np.array(attribute(node, "pads", [0] * rank)[:rank])
    axes = new.constant(range(2, 2 + rank))
    sizes = new.add("Gather", new.add("Shape", node.input[0]), axes)
    ends = new.add("Add", sizes, new.constant(before + strides - 1))
    windows = new.add("Div", ends, new.constant(strides))
    return new.add("Slice", result, new.constant([0] * rank), windows, axes)


def _wrapping_pad(node: onnx.NodeProto, new: _Replacement) -> str:
    """ONNX crops by the negative widths before it wraps."""
    x, widths, *_ = node.input
    zero = new.constant([0])
    cropped = new.add("Pad", x, new.add("Min", widths, zero), *node.input[2:])
    return new.original(cropped, new.add("Max", widths, zero))
