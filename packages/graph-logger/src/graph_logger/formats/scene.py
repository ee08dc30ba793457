"""What the drawing code in `assets/` is given: the outline as flat data, with its text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from graph_logger.formats import wording
from graph_logger.formats.costs import Costs
from graph_logger.formats.outline import Box
from graph_logger.graph import Graph, Module
from graph_logger.ignoring import downstream

_FAMILIES = {
    "attention": r"attention|attn|transformer",
    "norm": r"norm",
    "weights": r"linear|conv|matmul|^b?mm$|addb?mm|einsum|embed|lstm|gru|rnn|mlp",
    "activation": r"elu|silu|sigmoid|tanh|softm|softplus|mish|swish|activation|glu$",
    "shape": r"^(view|reshape|permute|transpose|m?t|(un)?squeeze|expand|(un)?flatten|getitem|to"
    r"|contiguous|split|chunk|unbind|cat|stack|float|clone|repeat|narrow)(_as|_)?$",
}


@lru_cache(maxsize=1024)
def family(name: str) -> str:
    """The colour group of an op or a module type."""
    return next((key for key, words in _FAMILIES.items() if re.search(words, name, re.I)), "other")


def edge_style(graph: Graph, source: int, kind: str) -> str:
    """An edge's kind, or "detached" for data that carries no gradient back."""
    return "detached" if kind == "data" and graph.nodes[source].detached else kind


@dataclass
class Changes:
    """What a comparison adds to a graph that holds the nodes of both sides.

    Attributes:
        headline: What to say in place of the model's size.
        marks: "added", "removed" or "changed", by node id.
        edge_marks: "added" or "removed", by position in the graph's edges.
        rows: Each difference as (kind, name, description, node ids).
        former_modules: The first graph's modules, by name.
    """

    headline: str
    marks: dict[int, str]
    edge_marks: dict[int, str]
    rows: list[tuple[str, str, str, tuple[int, ...]]]
    former_modules: dict[str, Module] = field(default_factory=dict)


class Scene:
    """Numbers the boxes: a node's box has the node's id, and groups follow."""

    def __init__(self, graph: Graph, root: Box, changes: Changes | None = None) -> None:
        self._graph = graph
        self._root = root
        self._changes = changes or Changes(wording.headline(graph), {}, {}, [])
        self._is_comparison = changes is not None
        self._parameters = {parameter.name: parameter for parameter in graph.parameters}
        self._flagged = {node for finding in graph.warnings for node in finding.nodes}
        self._harmful = _spread_of_non_finite(graph)
        self._live = _live_nodes(graph)
        boxes = list(root.walk())
        self._costs: dict[Box, Costs] = {}
        for box in reversed(boxes):
            costs = self._costs[box] = Costs.of(box.node) if box.node else Costs()
            for child in box.children:
                costs.add(self._costs[child])
        leaves = sorted((box for box in boxes if box.node), key=lambda box: box.nodes)
        groups = [box for box in boxes if not box.node]
        self.ids = {box: index for index, box in enumerate([*leaves, *groups])}

    def data(self, opened: set[Box]) -> dict[str, Any]:
        """Everything to draw and describe, with `opened` as the first view."""
        graph = self._graph
        changes = self._changes
        read = {name for node in graph.nodes for name in node.parameters}
        data: dict[str, Any] = _printable(
            {
                "name": graph.name,
                "headline": changes.headline,
                "boxes": [self._box(box) for box in self.ids],
                "findings": [
                    {
                        "title": title,
                        "message": " ".join(message.splitlines()),
                        "kind": items[0].kind,
                        "style": "error" if items[0].kind == "error" else items[0].severity,
                        "items": [{"name": item.name, "nodes": item.nodes} for item in items],
                    }
                    for (title, message), items in wording.grouped(graph.findings).items()
                ],
                "changes": changes.rows if self._is_comparison else None,
                "memory": self._memory(),
                "idle": [*self._idle_parameters(read), *self._idle_modules()],
            }
        )
        edges = [
            (edge.source, edge.target, edge.output, edge_style(graph, edge.source, edge.kind))
            for edge in graph.edges
        ]
        for index, (source, target, output, style) in enumerate(edges):
            if source in self._harmful and target in self._harmful and style != "shape":
                edges[index] = (source, target, output, "bad")
        for index, mark in changes.edge_marks.items():
            edges[index] = (*edges[index][:3], mark)
        return data | {
            "root": self.ids[self._root],
            "open": sorted(self.ids[box] for box in opened),
            "edges": edges,
        }

    def _memory(self) -> dict[str, Any] | None:
        memory = self._graph.memory
        if memory is None or not memory.peak_bytes:
            return None
        return {
            "peak": memory.peak_bytes,
            "facts": wording.memory_facts(memory),
            "holders": [
                (wording.holder_text(each), each.bytes, wording.bytes_text(each.bytes), each.node)
                for each in memory.holders
            ],
            "timeline": [
                (each.phase, each.bytes, wording.bytes_text(each.bytes), each.node)
                for each in memory.timeline
            ],
        }

    def _idle_parameters(self, read: set[str]) -> Iterator[dict[str, Any]]:
        """The parameters that have no box, since no op read them."""
        for parameter in self._graph.parameters:
            if parameter.name not in read:
                tensor = f"{wording.shape_text(parameter.shape)} {parameter.dtype}"
                trainable = "yes" if parameter.trainable else "no"
                facts = [("Kind", "parameter"), ("Shape", tensor), ("Trainable", trainable)]
                yield {"name": parameter.name, "detail": "never read", "facts": facts}

    def _idle_modules(self) -> Iterator[dict[str, Any]]:
        names = {f.name for f in self._graph.findings if f.kind == "uncalled_module"}
        for module in self._graph.modules:
            if module.name in names:
                facts = [("Type", module.type), ("Settings", module.settings)]
                yield {"name": module.name, "detail": "never called", "facts": facts}

    def _box(self, box: Box) -> dict[str, Any]:
        nodes = [self._graph.nodes[node] for node in box.nodes]
        costs = self._costs[box]
        names = dict.fromkeys(name for node in nodes for name in node.parameters)
        count = sum(self._parameters[name].count for name in names)
        amounts = {name: (n, text) for name, n in costs.sums.items() if (text := costs.text(name))}
        if count:
            amounts["parameters"] = (count, wording.short_number(count))
        if costs.difference is not None:
            amounts["difference"] = (costs.difference, costs.difference_text())
        marks = {self._changes.marks.get(node) for node in box.nodes}
        entry: dict[str, Any] = {
            "kind": box.kind,
            "label": box.label,
            "detail": box.detail,
            "family": family(box.label if box.kind == "op" else box.detail),
            "children": [self.ids[child] for child in box.children],
            "count": box.count if box.count > 1 else 0,
            "costs": amounts,
            "range": costs.range_text(),
            "bad": sorted(frozenset().union(*(self._harmful.get(node, ()) for node in box.nodes))),
            "flagged": not self._flagged.isdisjoint(box.nodes),
            "failed": any(node.error for node in nodes),
            "mark": "changed" if len(marks) > 1 else next(iter(marks), None),
            "dead": self._live.isdisjoint(box.nodes),
        }
        if box.module is not None:
            entry |= {"path": box.module.name, "settings": box.module.settings}
        if box.node is not None:
            node = box.node
            entry |= {
                "path": node.module,
                "shapes": [wording.shape_text(shape) for shape in node.shapes],
                "dtypes": node.dtypes,
                "range": wording.range_text(node.output_range, node.non_finite),
                "allocates": wording.bytes_text(node.output_bytes) if node.output_bytes else "",
                "given": wording.tensors_text(node.inputs),
                "reads": [[n, wording.shape_text(self._parameters[n].shape)] for n in names],
                "arguments": node.arguments,
                "source": node.source,
                "code": node.code,
                "detached": node.detached,
            }
        return {key: value for key, value in entry.items() if value or key == "label"}


def _spread_of_non_finite(graph: Graph) -> dict[int, tuple[str, ...]]:
    """The nodes that hold a NaN, or an infinity that follows from a warning's origin."""
    warned = (finding for finding in graph.warnings if finding.kind == "non_finite")
    reached = downstream(graph, (node for finding in warned for node in finding.nodes))
    return {
        node.id: node.non_finite
        for node in graph.nodes
        if "nan" in node.non_finite or (node.non_finite and node.id in reached)
    }


def _live_nodes(graph: Graph) -> set[int]:
    """The nodes that an output or a buffer depends on; all of them without a finished pass."""
    if not any(node.kind == "output" for node in graph.nodes) or any(n.error for n in graph.nodes):
        return set(range(len(graph.nodes)))
    live = {node.id for node in graph.nodes if node.kind in ("output", "update")}
    for edge in sorted(graph.edges, key=lambda edge: -edge.target):
        if edge.target in live:
            live.add(edge.source)
    return live


def _printable(value: Any) -> Any:
    if isinstance(value, str):
        return value if value.isprintable() else wording.printable(value)
    if isinstance(value, dict):
        return {key: _printable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_printable(item) for item in value]
    return value
