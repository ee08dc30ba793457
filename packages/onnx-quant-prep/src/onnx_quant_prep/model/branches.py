"""A model reduced to the branches that one run takes.

A merged decoder is one If around two whole models, chosen by an input. With the branch in the
If's place, it can be cut into stages like any other model.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.model.model import Model
from onnx_quant_prep.model.walk import is_op, name_of, operand, replace_value

# For each If that an input of the model decides, whether it takes its first branch.
Route = tuple[bool, ...]


def route_of(model: Model, feed: Mapping[str, Any]) -> Route:
    return tuple(bool(np.all(feed[name_of(operand(node, 0))])) for node in _switches(model))


def along(model: Model, route: Route) -> Model:
    """The model that runs for feeds of this route."""
    if not route:
        return model
    result = model.copy()
    for node, taken in zip(_switches(result), route, strict=True):
        branch = node.attributes["then_branch" if taken else "else_branch"].as_graph()
        outputs = list(branch.outputs)
        nodes = list(branch)
        branch.outputs.clear()
        branch.remove(nodes)
        for name in list(branch.initializers):
            result.graph.register_initializer(branch.initializers.pop(name))
        copies = [ir.node("Identity", [value]) for value in outputs]
        result.graph.insert_before(node, nodes + copies)
        for old, copy in zip(node.outputs, copies, strict=True):
            replace_value(old, copy.outputs[0])
    return result.pruned()


def _switches(model: Model) -> list[ir.Node]:
    return [node for node in model.graph if is_op(node, "If") and operand(node, 0).is_graph_input()]
