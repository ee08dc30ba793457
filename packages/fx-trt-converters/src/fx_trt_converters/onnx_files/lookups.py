"""The ONNX operators that read or write a tensor at the positions that another one holds."""

from __future__ import annotations

from typing import NamedTuple

import onnx

from .graphs import attribute


class Lookup(NamedTuple):
    indices: int
    """Which of the node's inputs holds the positions."""
    table: str
    axis: int
    from_the_end: bool = True
    """Whether negative indices are valid."""
    is_point: bool = False
    """Whether the last axis of the indices holds coordinates, for `axis` and the axes after it."""
    block: str = ""
    """A tensor that is written whole from each position on, and must fit."""


def lookup_in(node: onnx.NodeProto) -> Lookup | None:
    inputs = [*node.input, "", "", "", ""]  # An optional input that is left out has no name.
    if node.op_type in ("Gather", "GatherElements", "Scatter", "ScatterElements"):
        return Lookup(1, inputs[0], attribute(node, "axis", 0))
    if node.op_type in ("GatherND", "ScatterND"):
        return Lookup(1, inputs[0], attribute(node, "batch_dims", 0), is_point=True)
    if node.op_type == "RotaryEmbedding" and inputs[3]:
        return Lookup(3, inputs[1], 0, from_the_end=False)
    if node.op_type == "TensorScatter" and inputs[2]:
        axis = attribute(node, "axis", -2)
        return Lookup(2, inputs[0], axis, from_the_end=False, block=inputs[1])
    return None
