"""Giving every model the same random draws, so that two of them differ only by their rounding.

A `seed` attribute would not do: what ONNX Runtime draws from it depends on the session's earlier
runs. So each random node reads from a table that depends on nothing but the node's name.
"""

import zlib
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.model.model import Model
from onnx_quant_prep.model.walk import (
    all_nodes,
    attribute,
    is_op,
    name_of,
    operand,
    optional_operand,
    replace_value,
)

_FIXABLE = ("Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
# A prime, so that the table's repeats line up with no axis.
_TABLE_LENGTH = 65521
_CAST_LIKE_OPSET = 15


def fixable_nodes(model: Model) -> list[ir.Node]:
    return [node for node in all_nodes(model.graph) if is_op(node, *_FIXABLE)]


def unfixable_nodes(model: Model) -> list[ir.Node]:
    """The nodes that may still be random after `fix_draws`."""
    return [
        node
        for node in all_nodes(model.graph)
        if is_op(node, "Multinomial")
        or (is_op(node, "Dropout") and optional_operand(node, 2) is not None)
        or (node.domain == "com.microsoft" and node.op_type == "Sampling")
    ]


def fix_draws(model: Model) -> Model:
    """A copy that draws the same in every run, or the model itself if it draws nothing."""
    if not fixable_nodes(model):
        return model
    fixed = model.copy()
    for node in fixable_nodes(fixed):
        _replace(node, fixed)
    return fixed.pruned()


def _replace(node: ir.Node, model: Model) -> None:
    name = name_of(node.outputs[0])
    added = list[ir.Node]()

    def add(op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        label = f"{name}/draws_{len(added)}"
        added.append(
            ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=label)], name=label)
        )
        return added[-1].outputs[0]

    def constant(value: Any, dtype: type = np.int64) -> ir.Value:
        return add("Constant", value=ir.tensor(np.asarray(value, dtype)))

    random = np.random.default_rng(zlib.crc32(name.encode()))
    if "Normal" in node.op_type:
        table = random.normal(
            attribute(node, "mean", 0), attribute(node, "scale", 1), _TABLE_LENGTH
        )
    else:
        table = random.uniform(attribute(node, "low", 0), attribute(node, "high", 1), _TABLE_LENGTH)

    shape = add("Shape", operand(node, 0)) if node.inputs else constant(attribute(node, "shape"))
    count = add("Size", add("ConstantOfShape", shape))
    positions = add("Mod", add("Range", constant(0), count, constant(1)), constant(_TABLE_LENGTH))
    draws = add("Reshape", add("Gather", constant(table, np.float32), positions), shape)
    if node.op_type == "Bernoulli":
        draws = add("Less", draws, add("Cast", operand(node, 0), to=int(ir.DataType.FLOAT)))
    if (dtype := attribute(node, "dtype")) is not None:
        draws = add("Cast", draws, to=dtype)
    elif node.inputs and model.opset >= _CAST_LIKE_OPSET:
        draws = add("CastLike", draws, operand(node, 0))
    node.prepend(added)
    replace_value(node.outputs[0], draws)
