"""`diff`: what changed between two graphs, in terms of modules and not of node ids."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from graph_logger.comparison.alignment import Pairs, align
from graph_logger.comparison.sizes import ChangedSizes
from graph_logger.errors import ArgumentTypeError
from graph_logger.formats.wording import printable, shape_text, tensors_text
from graph_logger.graph import Graph, Node

_Facts = dict[tuple[str, str], str]
_LEFT_OUT = re.compile(r"(?<![\w.'<])(?<!dtype=)(int|float|complex|bool|str)(?![\w.'])|…\]")
_NAMED_DATA = re.compile(r"<[\w.\[\]]+>")


@dataclass(slots=True)
class Change:
    """One difference between two graphs.

    Attributes:
        kind: "added", "removed" or "changed"; or "unknown" for an op that takes a number which
            may be data, so that the graphs leave it out and cannot tell whether it changed.
        subject: "module", "parameter", "node", "edge" or "finding".
        name: Which one.
        before: What it was, or None if it was added.
        after: What it is, or None if it was removed.
    """

    kind: str
    subject: str
    name: str
    before: str | None
    after: str | None

    def __str__(self) -> str:
        sign = {"added": "+", "removed": "-", "unknown": "?"}.get(self.kind, "~")
        states = " -> ".join(state for state in (self.before, self.after) if state)
        return printable(f"{sign} {self.subject} {self.name}" + (f": {states}" if states else ""))


def diff(before: Graph, after: Graph, *, shapes: bool = True) -> list[Change]:
    """List what changed between two graphs. Source lines and measurements do not count.

    Nor do the values of tensors, which `compare` checks. The list is empty only if the graphs
    are known to be the same.

    Args:
        before: The first graph.
        after: The second graph.
        shapes: Whether shapes count, and the arguments that give sizes. Leave them out to compare
            passes over batches of different sizes.

    Examples:
        >>> import torch
        >>> from graph_logger import capture, diff
        >>> x = torch.ones(3)
        >>> changes = diff(capture(torch.nn.ReLU(), x), capture(torch.nn.Tanh(), x))
        >>> [str(change) for change in changes if change.subject == "node"]
        ['- node relu: (inplace=False) 3 float32', '+ node tanh: 3 float32']
    """
    for graph in (before, after):
        if not isinstance(graph, Graph):
            raise ArgumentTypeError(
                f"diff() takes two Graphs, but got {type(graph).__name__}. "
                "Get one from Graph.load(path), capture(model, ...) or recording.graph."
            )
    pairs = pair_nodes(before, after, shapes)
    return [change for change, _ in located_changes(before, after, pairs, shapes)]


def located_changes(
    before: Graph, after: Graph, pairs: dict[int, int], shapes: bool
) -> Iterator[tuple[Change, int | None]]:
    """Each change with its node, if it has one: of `before` if removed, and else of `after`."""
    yield from ((change, None) for change in _compare(_declarations(before), _declarations(after)))
    yield from _node_changes(before, after, pairs, shapes)
    yield from _edge_changes(before, after, pairs)
    yield from ((change, None) for change in _compare(_findings(before), _findings(after)))


def _change(subject: str, name: str, before: str | None, after: str | None) -> Change:
    kind = "added" if before is None else "removed" if after is None else "changed"
    return Change(kind, subject, name, before, after)


def _compare(before: _Facts, after: _Facts) -> Iterator[Change]:
    for key in before | after:
        if before.get(key) != after.get(key):
            yield _change(*key, before.get(key), after.get(key))


def _declarations(graph: Graph) -> _Facts:
    facts = {("module", m.name or "(model)"): f"{m.type}({m.settings})" for m in graph.modules}
    for parameter in graph.parameters:
        state = f"{shape_text(parameter.shape)} {parameter.dtype}"
        facts["parameter", parameter.name] = state + ("" if parameter.trainable else ", frozen")
    return facts


def _findings(graph: Graph) -> _Facts:
    # The other kinds are named by a source line, and show as changes of nodes and edges.
    kinds = ("unused_parameter", "detached_parameter", "uncalled_module")
    return {("finding", f.name): f.message for f in graph.findings if f.kind in kinds}


def _by_module(graph: Graph) -> dict[str, list[Node]]:
    groups: dict[str, list[Node]] = {}
    for node in graph.nodes:
        groups.setdefault(node.module, []).append(node)
    return groups


def pair_nodes(before: Graph, after: Graph, shapes: bool) -> dict[int, int]:
    """Align each module's nodes as a text diff aligns lines, so an insertion shifts nothing."""
    pairs: dict[int, int] = {}
    new_groups = _by_module(after)
    for module, old in _by_module(before).items():
        new = new_groups.get(module, [])
        pairs.update((old[i].id, new[j].id) for i, j in _pair_module(old, new, shapes))
    return pairs


def _pair_module(old: list[Node], new: list[Node], shapes: bool) -> Pairs:
    ops_a, ops_b = ([(n.kind, n.op, n.name) for n in nodes] for nodes in (old, new))
    a, b = (
        [(op, _state(node, shapes)) for op, node in zip(ops, nodes, strict=True)]
        for ops, nodes in ((ops_a, old), (ops_b, new))
    )
    by_op = align(ops_a, ops_b)
    if all(a[i] == b[j] for i, j in by_op):
        return by_op
    # Of two equal ops side by side, the wrong one may have been paired. So also try pairing the
    # unchanged nodes first, and the rest in the gaps between them.
    by_state: Pairs = []
    i = j = 0
    for end_a, end_b in [*align(a, b), (len(a), len(b))]:
        if i < end_a and j < end_b:
            by_state += [(i + p, j + q) for p, q in align(ops_a[i:end_a], ops_b[j:end_b])]
        by_state.append((end_a, end_b))
        i, j = end_a + 1, end_b + 1
    return max(by_op, by_state[:-1], key=lambda pairs: sum(1 + (a[i] == b[j]) for i, j in pairs))


def _names(graph: Graph) -> list[str]:
    """Such as "encoder/add#2" for the second `add` in `encoder`."""
    seen: Counter[str] = Counter()
    names = []
    for node in graph.nodes:
        name = f"{node.kind} {node.name}" if node.name else f"{node.module}/{node.op}".lstrip("/")
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return names


def _state(node: Node, shapes: bool) -> str:
    parts = [
        f"({node.arguments})" if shapes and node.arguments else "",
        tensors_text(node.outputs) if shapes else ", ".join(node.dtypes),
        "reads " + ", ".join(node.parameters) if node.parameters else "",
        "detached" if node.detached else "",
        f"raises {node.error.partition(':')[0]}" if node.error else "",
    ]
    return " ".join(filter(None, parts))


def _hides_numbers(node: Node) -> bool:
    """Whether an op's arguments leave out a number. In `x.to(float)` the word is a dtype."""
    return node.kind == "op" and node.op != "to" and bool(_LEFT_OUT.search(node.arguments))


def _without_data(state: str) -> str:
    blank = _NAMED_DATA.sub("?", _LEFT_OUT.sub("?", state.replace("…]", "?]")))
    return re.sub(r"\[[\]\[?, ]*\?\]+", "?", blank)


def _node_changes(
    before: Graph, after: Graph, pairs: dict[int, int], shapes: bool
) -> Iterator[tuple[Change, int]]:
    old_inputs, new_inputs = _inputs(before), _inputs(after)
    sizes = None if shapes else ChangedSizes(before, after, pairs)
    for node, name in zip(before.nodes, _names(before), strict=True):
        if node.id not in pairs:
            yield _change("node", name, _state(node, shapes), None), node.id
            continue
        other = after.nodes[pairs[node.id]]
        old, new = _state(node, shapes), _state(other, shapes)
        if sizes is not None and not sizes.explain_arguments(node, other):
            old, new = f"({node.arguments}) {old}", f"({other.arguments}) {new}"
        # Files of earlier releases have no operands. A change in their number shows in the edges.
        is_reordered = node.operands and other.operands and node.operands != other.operands
        if old == new and is_reordered and len(old_inputs[node.id]) == len(new_inputs[other.id]):
            old, new = f"{node.op}({node.operands})", f"{other.op}({other.operands})"
        is_unknown = _hides_numbers(node) or _hides_numbers(other)
        if is_unknown and _without_data(old) == _without_data(new):
            states = (f"({node.arguments})", f"({other.arguments})")
            yield Change("unknown", "node", name, *states), other.id
        elif old != new:
            yield _change("node", name, old, new), other.id
    paired = set(pairs.values())
    for node, name in zip(after.nodes, _names(after), strict=True):
        if node.id not in paired:
            yield _change("node", name, None, _state(node, shapes)), node.id


def _edge_changes(
    before: Graph, after: Graph, pairs: dict[int, int]
) -> Iterator[tuple[Change, int]]:
    """Compare the inputs of each node that both graphs have, in order: `a - b` is not `b - a`."""
    old_inputs, new_inputs = _inputs(before), _inputs(after)
    old_names, new_names = _names(before), _names(after)
    for old_id, new_id in sorted(pairs.items()):
        old, new = old_inputs[old_id], new_inputs[new_id]
        if [(pairs.get(source), note) for source, note in old] != new:
            was = ", ".join(old_names[source] + note for source, note in old) or "nothing"
            now = ", ".join(new_names[source] + note for source, note in new) or "nothing"
            yield _change("edge", f"into {new_names[new_id]}", was, now), new_id


def _inputs(graph: Graph) -> list[list[tuple[int, str]]]:
    inputs: list[list[tuple[int, str]]] = [[] for _ in graph.nodes]
    for edge in graph.edges:
        note = f"[{edge.output}]" if edge.output else ""
        note += "" if edge.kind == "data" else f" ({edge.kind})"
        inputs[edge.target].append((edge.source, note))
    return inputs
