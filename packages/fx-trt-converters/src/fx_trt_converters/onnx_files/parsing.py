"""Reads an ONNX file into a network, or lists every node that NVIDIA's parser refuses."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner

from ..builder.net import Net
from ..compat.library import logger, take_errors, trt
from ..errors import FormatError
from ..findings import Unsupported
from .graphs import all_nodes, attribute, computed_from, inputs_of
from .repairs import misread_nodes, repaired

_MOST_ATTEMPTS = 50
_FLOAT64 = "TensorRT has no float64, and its parser would compute this in float32."


def load(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """The graph, without the weights that lie in files of their own.

    Its local functions are inlined, and each node has a name of its own.
    """
    if not Path(path).is_file():
        raise FormatError(f"There is no file {path}.")
    if Path(path).suffix.lower() == ".pt2":
        raise FormatError(f"{path} is no ONNX file. Pass `torch.export.load(path)`.")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise FormatError(f"Cannot read {path}. It is damaged, or is no ONNX file.") from error
    if not model.graph.output:
        raise FormatError(f"Cannot read {path}. It is empty, or is no ONNX file.")
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location" and not (Path(path).parent / entry.value).is_file():
                raise FormatError(f"{path} keeps its weights in {entry.value}, which is missing.")
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    names = {""}
    for index, node in enumerate(all_nodes(model.graph.node)):
        while node.name in names:
            node.name = f"{node.name or node.op_type}_{index}"
        names.add(node.name)
    return model


def parse(model: onnx.ModelProto, path: str) -> tuple[Net, Any, list[Unsupported]]:
    """The network, the parser that owns its weights, and what was refused.

    The parser stops at a node that it cannot convert. So each refused node is replaced by inputs,
    and the rest is parsed again.
    """
    refused = [*_in_float64(model), *misread_nodes(model)]
    model = repaired(model)
    net, parser, errors = _attempt(model, path)
    remaining = onnx.shape_inference.infer_shapes(model) if errors else model
    for _ in range(_MOST_ATTEMPTS):
        if not errors:
            break
        refused += errors
        if not _replace_by_inputs(remaining.graph, {error.node for error in errors}):
            break
        errors = _attempt(remaining, path)[2]
    order = {node.name: index for index, node in enumerate(model.graph.node)}
    by_node = {item.node: item for item in reversed(refused)}
    return net, parser, sorted(by_node.values(), key=lambda item: order.get(item.node, -1))


def _attempt(model: onnx.ModelProto, path: str) -> tuple[Net, Any, list[Unsupported]]:
    net = Net()
    parser = trt.OnnxParser(net.definition, logger())
    if parser.parse(model.SerializeToString(), path):
        _allow_unfused_attention(net.definition)
        return net, parser, []
    log = take_errors()
    errors = [parser.get_error(index) for index in range(parser.num_errors)]
    found = [
        _refusal(error.node_name(), error.node_operator() or "graph", _reason(error))
        for error in errors
    ]
    return net, parser, found or [_refusal("", "graph", f"NVIDIA's parser refuses it: {log}")]


def _allow_unfused_attention(definition: Any) -> None:
    """Otherwise an attention builds only if it becomes one kernel, and in float32 none does."""
    for layer in map(definition.get_layer, range(definition.num_layers)):
        if getattr(layer.type, "name", "") == "ATTENTION_INPUT":
            layer.__class__ = trt.IAttentionInputLayer
            layer.attention.decomposable = True


def _reason(error: Any) -> str:
    text = " ".join(error.desc().split())
    if "Plugin not found" in text:
        text = "It knows no such operator."
    return f"NVIDIA's parser refuses it: {text}"


def _refusal(node: str, op: str, reason: str) -> Unsupported:
    return Unsupported(node, op, "", "", "", reason)


def _replace_by_inputs(graph: onnx.GraphProto, names: set[str]) -> bool:
    """Remove these nodes, and those that read a result of unknown type. False if there are none."""
    typed = {
        value.name: value
        for value in (*graph.value_info, *graph.output)
        if value.type.tensor_type.HasField("shape")
    }
    lost: set[str] = set()
    removed = []
    for index, node in enumerate(graph.node):
        if node.name in names or lost.intersection(node.input):
            removed.append(index)
            graph.input.extend(typed[name] for name in node.output if name in typed)
            lost.update(name for name in node.output if name and name not in typed)
    for index in reversed(removed):
        del graph.node[index]
    made = {name for node in graph.node for name in node.output}
    outputs = [value for value in graph.output if value.name in made]
    del graph.output[:]
    graph.output.extend(outputs)
    return bool(removed and graph.node)


def _in_float64(model: onnx.ModelProto) -> Iterator[Unsupported]:
    """Inputs of that type, and casts to it of values that come from an input."""
    inputs = inputs_of(model.graph)
    for value in inputs:
        if value.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE:
            yield _refusal(value.name, "input", _FLOAT64)
    varying = computed_from(model.graph, (value.name for value in inputs))
    for node in model.graph.node:
        if any(_widens(part) and part.input[0] in varying for part in all_nodes([node])):
            yield _refusal(node.name, node.op_type, _FLOAT64)


def _widens(node: onnx.NodeProto) -> bool:
    return node.op_type == "Cast" and attribute(node, "to") == onnx.TensorProto.DOUBLE
