"""Private parts of the graphs that PyTorch runs without the Python that they were made from."""

import operator
from typing import Any

import torch
from torch.fx.graph_module import _WrappedCall
from torch.jit._recursive import wrap_cpp_module

# Classes, each with the method that runs a graph, and the graph's place in its arguments.
RUNS: list[tuple[type, str, int]] = [
    (torch.ScriptMethod, "__call__", 0),
    (torch.ScriptFunction, "__call__", 0),
    (_WrappedCall, "__call__", 1),
    (torch.cuda.CUDAGraph, "replay", 0),
]


def tensors_in(graph: Any) -> list[Any]:
    """The weights and constants of TorchScript or of a `GraphModule`."""
    if isinstance(graph, torch.fx.GraphModule):
        nodes = (node for node in graph.graph.nodes if node.op == "get_attr")
        return [operator.attrgetter(node.target)(graph) for node in nodes]
    inlined = graph.inlined_graph  # Its nodes are valid only while it is held.
    constants = (node for node in inlined.findAllNodes("prim::Constant") if node.hasAttributes())
    held = [node.t("value") for node in constants if node.kindOf(node.attributeNames()[0]) == "t"]
    if isinstance(graph, torch.ScriptMethod):
        held += wrap_cpp_module(graph.owner).parameters()
    return held
