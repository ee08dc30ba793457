"""Reading one weighted node as a QuantizableNode, or saying why it is none."""

import math
from collections.abc import Collection
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.model import Array
from onnx_quant_prep.model.constants import constant, is_constant, source, stored
from onnx_quant_prep.model.model import Model
from onnx_quant_prep.model.walk import (
    attribute,
    is_op,
    name_of,
    only_consumer,
    operand,
    optional_operand,
)
from onnx_quant_prep.select.nodes import Kind, QuantizableNode, ResidualSum

ORT_DOMAIN = "com.microsoft"


class NotQuantizable(Exception):
    """Carries the reason why a node stays in float."""


class Describer:
    def __init__(self, model: Model, excluded: Collection[str]) -> None:
        self._model = model
        self._excluded = excluded

    def describe(self, node: ir.Node) -> QuantizableNode:
        match node.domain, node.op_type:
            case "", "MatMul" | "Gemm":
                return self._matmul(node)
            case "", "Conv":
                return self._conv(node)
            case "", "Gather" if is_constant(node.inputs[0]):
                return _table(node)
            case "", "LSTM":
                return _lstm(node)
            case "com.microsoft", "Attention":
                return _attention(node)
        raise NotQuantizable(f"there is no integer form of {node.op_type}")

    def _matmul(self, node: ir.Node) -> QuantizableNode:
        on_left = not is_constant(node.inputs[1])
        found = _weighted(node, "matmul", 0 if on_left else 1)
        if found.weight.ndim != 2:
            raise NotQuantizable(f"its weight has {found.weight.ndim} axes, not 2")
        flip_a = bool(attribute(node, "transA", 0))
        flip_b = bool(attribute(node, "transB", 0))
        if flip_a if on_left else not flip_b:
            found.weight = found.weight.T
            found.transposed = True
        if on_left:
            rank = 2 if node.op_type == "Gemm" else self._ranks.get(found.input)
            if rank is None:
                raise NotQuantizable("its weight is on the left of a tensor of unknown rank")
            if rank > 1:
                found.output_permutation = [*range(rank - 2), rank - 1, rank - 2]
                found.input_permutation = None if flip_b else found.output_permutation
        elif flip_a:
            found.input_permutation = [1, 0]
        if (alpha := attribute(node, "alpha", 1.0)) != 1:
            found.gain = np.full(found.out_channels, alpha, np.float32)
        addend = optional_operand(node, 2)
        beta = attribute(node, "beta", 1.0)
        if addend is not None and beta:
            bias = None if on_left else _per_channel(addend, found, 2, 1)
            if bias is None:
                found.addend = (name_of(addend), beta)
            else:
                found.bias = bias * np.float32(beta)
        if not on_left and found.addend is None:
            _absorb(found, *((2, 1) if node.op_type == "Gemm" else (1, 0)))
        return found

    def _conv(self, node: ir.Node) -> QuantizableNode:
        found = _weighted(node, "conv", 1)
        found.groups = attribute(node, "group", 1)
        found.bias = _bias(node)
        output = _absorb(found, found.weight.ndim, 1)
        before = operand(node, 0).producer()
        if before is not None and (ceiling := _ceiling(before)):
            found.input_rectifier = before
            found.input_ceiling = ceiling
        readers = output.consumers()
        after = _next(output)
        if after is not None and (ceiling := _ceiling(after)):
            found.rectifier = after
            found.ceiling = ceiling
            readers = [after, *after.successors()]
            after = _next(after.outputs[0])
        if after is not None and is_op(after, "Conv"):
            found.feeds = after.name
        if after is not None and is_op(after, "MaxPool") and len(after.outputs) == 1:
            found.pool = after
        found.keep_output_exact = any(each.name in self._excluded for each in readers)
        found.residual = self._residual_sum(output)
        return found

    def _residual_sum(self, term: ir.Value) -> ResidualSum | None:
        add = _next(term)
        if add is None or not is_op(add, "Add") or add.inputs[0] is add.inputs[1]:
            return None
        after = _next(add.outputs[0])
        last = after if after is not None and is_op(after, "Relu") else add
        result = last.outputs[0]
        if result.is_graph_output() or not all(
            is_op(each, "Conv", "Add") and each.graph is add.graph for each in result.consumers()
        ):
            return None
        if any(each.name in self._excluded for each in (last, *result.consumers())):
            return None
        terms = name_of(operand(add, 0)), name_of(operand(add, 1))
        return ResidualSum(name_of(add), terms, name_of(result), last is not add)

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return self._model.ranks()


def _weighted(node: ir.Node, kind: Kind, position: int) -> QuantizableNode:
    origin = source(node.inputs[position])
    weight = constant(node.inputs[position])
    other = operand(node, 0 if position else 1)
    if origin is None or weight is None or (tensor := stored(origin)) is None:
        raise NotQuantizable("has no constant weight")
    if is_constant(other) and kind != "table":
        raise NotQuantizable("has constant inputs only, so ONNX Runtime computes it once")
    names = name_of(other), name_of(node.outputs[0]), name_of(origin)
    return QuantizableNode(node, kind, *names, weight, tensor.nbytes, weight_position=position)


def _table(node: ir.Node) -> QuantizableNode:
    found = _weighted(node, "table", 0)
    if attribute(node, "axis", 0) != 0 or found.weight.ndim < 2:
        raise NotQuantizable("looks up columns or single numbers, not rows")
    return found


def _lstm(node: ir.Node) -> QuantizableNode:
    if attribute(node, "layout", 0):
        raise NotQuantizable("has its batch axis first, which the integer LSTM does not take")
    found, recurrence = (_weighted(node, "lstm", position) for position in (1, 2))
    for each in found, recurrence:
        each.weight = each.weight.reshape(-1, each.weight.shape[-1])
    found.recurrence = recurrence
    return found


def _attention(node: ir.Node) -> QuantizableNode:
    uneven = len(set(attribute(node, "qkv_hidden_sizes", ()))) > 1
    special = any(attribute(node, name, 0) for name in ("do_rotary", "past_present_share_buffer"))
    if uneven or special or any(value is not None for value in node.inputs[5:]):
        raise NotQuantizable("uses an input or an attribute that QAttention does not have")
    found = _weighted(node, "attention", 1)
    found.weight = found.weight.T
    found.transposed = True
    found.bias = _bias(node)
    return found


def _bias(node: ir.Node) -> Array | None:
    if (value := optional_operand(node, 2)) is None:
        return None
    if (bias := constant(value)) is None:
        raise NotQuantizable("its bias is not constant")
    return bias.astype(np.float32)


def _absorb(found: QuantizableNode, rank: int, axis: int) -> ir.Value:
    """Fold the per-channel constants that follow the node, as ONNX Runtime does in float."""
    output = found.node.outputs[0]
    while (node := _next(output)) is not None:
        gain = None
        bias = None
        others = [value for value in node.inputs if value is not output]
        if is_op(node, "Add") and others:
            bias = _per_channel(others[0], found, rank, axis)
        elif is_op(node, "BatchNormalization") and axis == 1 and len(node.outputs) == 1:
            constants = [each for each in map(constant, others) if each is not None]
            if len(constants) == 4 and node.inputs[0] is output:
                scale, shift, mean, variance = (each.astype(np.float32) for each in constants)
                gain = scale / np.sqrt(variance + np.float32(attribute(node, "epsilon", 1e-5)))
                bias = shift - mean * gain
        if bias is None:
            break
        if gain is not None:
            found.gain = gain if found.gain is None else found.gain * gain
        if found.bias is not None:
            bias = bias + found.bias * (1 if gain is None else gain)
        output = node.outputs[0]
        found.bias = bias
        found.output = name_of(output)
        found.absorbed.append(node)
    return output


def _per_channel(
    value: ir.Value | None, found: QuantizableNode, rank: int, axis: int
) -> Array | None:
    """The constant as a vector, if it varies along the channel axis alone."""
    array = constant(value)
    if array is None or array.ndim > rank or array.size != found.out_channels:
        return None
    shape = (1,) * (rank - array.ndim) + array.shape
    return array.astype(np.float32).ravel() if shape[axis] == array.size else None


def _next(value: ir.Value) -> ir.Node | None:
    node = only_consumer(value)
    return node if node is not None and node.graph is value.graph else None


def _ceiling(node: ir.Node) -> float | None:
    """The upper bound of a Relu or of a Clip from zero, and None for any other node."""
    if is_op(node, "Relu"):
        return math.inf
    if not is_op(node, "Clip"):
        return None
    bottom = constant(optional_operand(node, 1))
    high = optional_operand(node, 2)
    top = np.array(math.inf) if high is None else constant(high)
    return None if bottom is None or top is None or bottom != 0 else float(top.item())
