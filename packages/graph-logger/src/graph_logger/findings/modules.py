"""Modules of which nothing ran. These are notes: their parameters have findings of their own."""

from collections.abc import Iterator

from graph_logger.findings.reach import Reach
from graph_logger.graph import Finding


def find(reach: Reach) -> Iterator[Finding]:
    """The outermost modules of which nothing ran and nothing was read."""
    graph = reach.graph
    expects_a_call = reach.context.expects_a_call
    used = {"", *(call.module for call in graph.calls)}
    if not any(expects_a_call(m.name) for m in graph.modules if m.name not in used):
        return
    held = [node.name for node in reach.others if node.kind in ("buffer", "update", "constant")]
    used.update([_parent(name) for name in (*held, *reach.readers)])
    active = {""}
    for name in used:
        while name not in active:
            active.add(name)
            name = _parent(name)
    # Calls within TorchScript or `torch.cond` cannot be seen.
    hidden = {node.module for node in graph.nodes if "calls" in reach.steps[node.id].hides}
    # An attention function, fused or not, takes the rate of a dropout module and does its work.
    fused = {node.module for node in graph.nodes if "attention" in node.op or node.op == "softmax"}
    settled = set(hidden)
    for module in graph.modules[1:]:
        name = module.name
        parent = _parent(module.name)
        if parent in settled or (module.type == "Dropout" and parent in fused):
            settled.add(name)
        elif name not in active and expects_a_call(name):
            settled.add(name)
            yield Finding("uncalled_module", name, "never called", severity="note")


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
