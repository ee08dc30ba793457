"""Draws a comparison: the second graph, with the removed nodes put back in and marked."""

from dataclasses import replace
from functools import cache

from graph_logger.comparison.changes import located_changes, pair_nodes
from graph_logger.formats.html import to_html
from graph_logger.formats.scene import Changes
from graph_logger.formats.wording import differences_text
from graph_logger.graph import Call, Edge, Graph, Node


def to_diff_html(before: Graph, after: Graph, *, shapes: bool) -> str:
    """The viewer, with each added, removed and changed node and edge marked."""
    pairs = pair_nodes(before, after, shapes)
    graph, old_ids, new_ids = _union(before, after, pairs)
    changes = Changes("", {}, {}, [])
    nodes: tuple[int, ...]
    for change, node in located_changes(before, after, pairs, shapes):
        nodes = () if node is None else ((old_ids if change.kind == "removed" else new_ids)[node],)
        if change.subject in ("module", "parameter", "finding"):
            side, ids = (before, old_ids) if change.kind == "removed" else (after, new_ids)
            nodes = tuple(ids[node] for node in _nodes_of(side, change.name))
        if change.subject == "node":
            mark = "changed" if change.kind == "unknown" else change.kind
            changes.marks.update(dict.fromkeys(nodes, mark))
        states = " → ".join(state for state in (change.before, change.after) if state)
        if change.kind == "unknown":
            states = f"not compared: {states}"
        changes.rows.append((change.kind, f"{change.subject} {change.name}", states, nodes))
    changes.former_modules = {module.name: module for module in before.modules}
    changes.headline = differences_text([kind for kind, *_ in changes.rows])

    old, new = _edges(before, old_ids), _edges(after, new_ids)
    edges = sorted(old | new, key=lambda edge: edge[1])
    graph.edges = tuple(Edge(*edge) for edge in edges)
    for index, edge in enumerate(edges):
        if (edge in old) != (edge in new):
            changes.edge_marks[index] = "removed" if edge in old else "added"
    # A node whose only change is its wiring must not vanish in a fold either.
    for kind, name, _, nodes in changes.rows:
        if name.startswith("edge "):
            changes.marks.update({node: changes.marks.get(node, kind) for node in nodes})
    return to_html(graph, changes=changes)


def _nodes_of(graph: Graph, name: str) -> list[int]:
    """The nodes inside the module of this name, or those that read the parameter."""
    return [
        node.id
        for node in graph.nodes
        if name in node.parameters or f"{node.module}.".startswith(f"{name}.")
    ]


def _edges(graph: Graph, ids: dict[int, int]) -> dict[tuple[int, int, int, str], None]:
    return dict.fromkeys((ids[e.source], ids[e.target], e.output, e.kind) for e in graph.edges)


def _union(
    before: Graph, after: Graph, pairs: dict[int, int]
) -> tuple[Graph, dict[int, int], dict[int, int]]:
    """A graph of both sides' nodes, without edges, and each side's ids in it."""
    calls = list(after.calls)
    same_call: dict[int | None, int | None] = {}
    for old, new in pairs.items():
        a, b = before.nodes[old].call, after.nodes[new].call
        while a is not None and b is not None and a not in same_call:
            if before.calls[a].module == after.calls[b].module:
                same_call[a] = b
            a, b = before.calls[a].parent, after.calls[b].parent

    @cache
    def call_for(call: int | None) -> int | None:
        if call is None or call in same_call:
            return same_call.get(call)
        calls.append(Call(before.calls[call].module, call_for(before.calls[call].parent)))
        return len(calls) - 1

    # A removed node goes behind the last node before it that is still there.
    removed: dict[int, list[Node]] = {}
    anchor = -1
    for node in before.nodes:
        if node.id in pairs:
            anchor = pairs[node.id]
        else:
            removed.setdefault(anchor, []).append(node)
    nodes: list[Node] = []
    old_ids = {}
    new_ids = {}
    for position in range(-1, len(after.nodes)):
        if position >= 0:
            new_ids[position] = len(nodes)
            nodes.append(replace(after.nodes[position], id=len(nodes)))
        for node in removed.get(position, ()):
            old_ids[node.id] = len(nodes)
            nodes.append(replace(node, id=len(nodes), call=call_for(node.call), error=""))
    old_ids |= {old: new_ids[new] for old, new in pairs.items()}
    modules = {module.name: module for module in (*before.modules, *after.modules)}
    parameters = {
        parameter.name: parameter for parameter in (*before.parameters, *after.parameters)
    }
    tables = (tuple(modules.values()), tuple(calls), tuple(parameters.values()))
    return Graph(after.name, tuple(nodes), (), *tables, findings=()), old_ids, new_ids
