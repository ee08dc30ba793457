"""`ignore=`: leaves out findings by kind or by name."""

from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase

from graph_logger.errors import ArgumentTypeError
from graph_logger.graph import Finding, Graph

CAUSES = ("detached_path", "lost_edge")
"""The kinds of finding that are warnings only if they cost a parameter its gradient."""


def checked_patterns(ignore: str | Iterable[str]) -> tuple[str, ...]:
    """The patterns as a tuple. A lone string is one pattern."""
    is_list = isinstance(ignore, Iterable) and not isinstance(ignore, str)
    patterns: tuple[object, ...] = tuple(ignore) if is_list else (ignore,)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ArgumentTypeError(
                f"ignore takes kinds and names as strings, but got {type(pattern).__name__}. "
                'Write, for example, ignore=["detached_path", "encoder.pooler"].'
            )
    return tuple(map(str, patterns))


def remaining(graph: Graph, patterns: tuple[str, ...]) -> tuple[Finding, ...]:
    """The findings that no pattern matches. One that only causes ignored ones becomes a note."""
    kept = [f for f in graph.findings if not any(_matches(f, pattern) for pattern in patterns)]
    starved = starved_nodes(graph, kept)
    excused = starved_nodes(graph, graph.findings) - starved
    return tuple(
        replace(f, severity="note")
        if f.kind in CAUSES and starved.isdisjoint(f.nodes) and not excused.isdisjoint(f.nodes)
        else f
        for f in kept
    )


def starved_nodes(graph: Graph, findings: Iterable[Finding]) -> set[int]:
    """The nodes that depend on a parameter which a warning says is detached."""
    warned = (f for f in findings if f.kind == "detached_parameter" and f.severity == "warning")
    return downstream(graph, (node for finding in warned for node in finding.nodes))


def downstream(graph: Graph, nodes: Iterable[int]) -> set[int]:
    """These nodes, and all whose values depend on them."""
    found = set(nodes)
    for edge in graph.edges if found else ():
        if edge.source in found and edge.kind != "shape":
            found.add(edge.target)
    return found


def learned_nodes(graph: Graph) -> set[int]:
    """The nodes whose values depend on a parameter."""
    return downstream(graph, (node.id for node in graph.nodes if node.parameters))


def _matches(finding: Finding, pattern: str) -> bool:
    if pattern in (finding.kind, finding.name):
        return True
    return any(fnmatchcase(finding.name, pattern + rest) for rest in ("", ".*", " (*"))
