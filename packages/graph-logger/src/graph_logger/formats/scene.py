"""What the drawing code in `assets/` is given: the outline as flat, ready-worded data."""

import re
from functools import lru_cache
from typing import Any

from graph_logger.formats import wording
from graph_logger.formats.outline import Box
from graph_logger.graph import Graph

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


def headline(graph: Graph) -> str:
    """The size of the model in a line."""
    ops = wording.counted(sum(node.kind == "op" for node in graph.nodes), "op")
    parameters = wording.counted(graph.parameter_count, "parameter")
    return f"{ops} · {parameters} · {wording.short_number(graph.flops)} FLOPs"


class Scene:
    """Numbers the boxes: a node's box has the node's id, and groups follow."""

    def __init__(self, graph: Graph, root: Box) -> None:
        self._graph = graph
        self._root = root
        self._parameters = {parameter.name: parameter for parameter in graph.parameters}
        self._flagged = {node for finding in graph.findings for node in finding.nodes}
        self._live = _live_nodes(graph)
        leaves = sorted((box for box in root.walk() if box.node), key=lambda box: box.nodes)
        groups = [box for box in root.walk() if not box.node]
        self.ids = {box: index for index, box in enumerate([*leaves, *groups])}

    def data(self, opened: set[Box]) -> dict[str, Any]:
        """Everything to draw and describe, with `opened` as the first view."""
        graph = self._graph
        data: dict[str, Any] = _printable(
            {
                "name": graph.name,
                "headline": headline(graph),
                "boxes": [self._box(box) for box in self.ids],
                "findings": [
                    {
                        "title": title,
                        "message": message,
                        "items": [{"name": item.name, "nodes": item.nodes} for item in items],
                    }
                    for (title, message), items in wording.grouped(graph.findings).items()
                ],
            }
        )
        return data | {
            "root": self.ids[self._root],
            "open": sorted(self.ids[box] for box in opened),
            "edges": [
                (edge.source, edge.target, edge.output, edge_style(graph, edge.source, edge.kind))
                for edge in graph.edges
            ],
        }

    def _box(self, box: Box) -> dict[str, Any]:
        nodes = [self._graph.nodes[node] for node in box.nodes]
        names = dict.fromkeys(name for node in nodes for name in node.parameters)
        count = sum(self._parameters[name].count for name in names)
        flops = sum(node.flops or 0 for node in nodes)
        entry: dict[str, Any] = {
            "kind": box.kind,
            "label": box.label,
            "detail": box.detail,
            "family": family(box.label if box.kind == "op" else box.detail),
            "children": [self.ids[child] for child in box.children],
            "count": box.count if box.count > 1 else 0,
            "parameters": wording.short_number(count) if count else "",
            "flops": wording.short_number(flops) if flops else "",
            "flagged": not self._flagged.isdisjoint(box.nodes),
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
                "reads": [[n, wording.shape_text(self._parameters[n].shape)] for n in names],
                "arguments": node.arguments,
                "source": node.source,
                "code": node.code,
                "detached": node.detached,
            }
        return {key: value for key, value in entry.items() if value or key == "label"}


def _live_nodes(graph: Graph) -> set[int]:
    """The nodes that an output or a buffer depends on; all of them if there is no output."""
    if not any(node.kind == "output" for node in graph.nodes):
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
