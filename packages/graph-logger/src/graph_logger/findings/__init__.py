"""What is wrong with a recorded pass, or worth knowing of it. Each family has a file."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from graph_logger.findings import broadcasting, devices, gradients, modules, non_finite
from graph_logger.findings.reach import Context, Reach, place
from graph_logger.graph import Finding, Graph, Node

if TYPE_CHECKING:
    from graph_logger.recorder.steps import Step

__all__ = ["Context", "find_all"]

_LATE = (
    "A GPU reports this error late, so an earlier op may be the cause. "
    "Run with CUDA_LAUNCH_BLOCKING=1 to have it raised at its own line."
)


def find_all(graph: Graph, steps: list["Step"], context: Context) -> tuple[Finding, ...]:
    """The findings of a graph whose nodes were built from `steps`, the warnings first."""
    reach = Reach(graph, steps, context)
    found: Iterable[Finding]
    if graph.nodes and (last := graph.nodes[-1]).error:
        # The rest of the pass never ran, so nothing can be said of what it would have used.
        found = [_error(reach, last, context), *non_finite.find(reach)]
    else:
        families = (non_finite, broadcasting, gradients, modules, devices)
        found = [finding for family in families for finding in family.find(reach)]
    return tuple(sorted(found, key=lambda finding: finding.severity != "warning"))


def _error(reach: Reach, last: Node, context: Context) -> Finding:
    """An error in a measured backward pass is placed at the op whose backward pass it was."""
    for node, step in zip(reach.graph.nodes, reach.steps, strict=True):
        if step.measurement and (function := step.measurement.raised_in_backward):
            message = f"{last.error}\nIt came from the backward pass of {node.op} ({function})."
            return Finding("error", place(node), message, (node.id, last.id))
    message = f"{last.error}\n{_LATE}" if context.error_is_late else last.error
    return Finding("error", place(last), message, (last.id,))
