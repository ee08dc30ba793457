"""Rewrites the several ways in which libraries spell a rounding to a grid as one operator."""

from __future__ import annotations

from torch.fx import Graph, Node

from ..program.rounding import ROUND
from ..program.source import name_of

_QUANTIZE = "quantized_decomposed.quantize_per_tensor.default"
_DEQUANTIZE = "quantized_decomposed.dequantize_per_tensor.default"
_FAKE_QUANTIZE = "aten.fake_quantize_per_tensor_affine.default"


def merge_roundings(graph: Graph) -> None:
    """As one node, a rounding cannot be split between engines, and `check` can see its step."""
    for node in graph.nodes:
        if name_of(node.target) == _DEQUANTIZE and _undoes(node, node.args[0]):
            node.args = node.all_input_nodes[0].args[:5]
        elif name_of(node.target) != _FAKE_QUANTIZE:
            continue
        node.target = ROUND
        node.kwargs = {}


def _undoes(dequantize: Node, source: object) -> bool:
    if not isinstance(source, Node) or name_of(source.target) != _QUANTIZE:
        return False
    before, levels, after = (n.meta["val"] for n in (source.all_input_nodes[0], source, dequantize))
    is_same_grid = source.args[1:3] == dequantize.args[1:3]
    return is_same_grid and before.dtype == after.dtype and not levels.is_floating_point()
