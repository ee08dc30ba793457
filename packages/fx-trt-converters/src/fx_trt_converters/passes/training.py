"""Refuses graphs that were traced in training mode."""

from __future__ import annotations

from torch.fx import GraphModule, Node

from ..compat.torch_internals import named_arguments, schema_of
from ..errors import TraceError
from ..program.source import place_of


def refuse_training(root: GraphModule) -> None:
    graphs = [module.graph for module in root.modules() if isinstance(module, GraphModule)]
    found = [(node, why) for graph in graphs for node in graph.nodes if (why := _training(node))]
    if found:
        node, why = found[0]
        more = f", as are {len(found) - 1} more operations" if len(found) > 1 else ""
        raise TraceError(
            f"{place_of(node)} is in training mode{more}: {why}. Call `model.eval()` before "
            "converting or exporting, and pass `training=self.training` to functional calls."
        )


def _training(node: Node) -> str | None:
    if schema_of(node.target) is None:
        return None
    name = str(node.target)
    given = named_arguments(node.target, node.args, dict(node.kwargs))
    if given.get("dropout_p") or ("dropout" in name and given.get("train") and given.get("p")):
        return "dropout zeroes values at random"
    if given.get("train") and given.get("dropout") and given.get("num_layers", 1) > 1:
        return "dropout zeroes values at random"
    if "rrelu" in name and given.get("training"):
        return "its slopes are random"
    own_statistics = given.get("training") or given.get("use_input_stats") or "with_update" in name
    if own_statistics and given.get("running_mean") is not None:
        return "it normalises by the batch and updates its running statistics"
    return None
