"""`diff`: what changed between two graphs, in terms of modules and not of node ids."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher

from graph_logger.formats.wording import outputs_text, printable, shape_text
from graph_logger.graph import Graph, Node

_Facts = dict[tuple[str, str], str]


@dataclass(slots=True)
class Change:
    """One difference between two graphs.

    Attributes:
        kind: "added", "removed" or "changed".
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
        sign = {"added": "+", "removed": "-"}.get(self.kind, "~")
        states = " -> ".join(state for state in (self.before, self.after) if state)
        return printable(f"{sign} {self.subject} {self.name}" + (f": {states}" if states else ""))


def diff(before: Graph, after: Graph, *, shapes: bool = True) -> list[Change]:
    """The differences in modules, parameters, nodes, edges and findings. Empty if there are none.

    Source lines do not count. With `shapes=False` the nodes' shapes and arguments do not either,
    which compares passes over batches of different sizes.
    """
    for graph in (before, after):
        if not isinstance(graph, Graph):
            raise TypeError(
                f"diff() takes two Graphs, but got {type(graph).__name__}. "
                "Get one from Graph.load(path), capture(model, ...) or recording.graph."
            )
    pairs = _pair_nodes(before, after)
    return [
        *_compare(_declarations(before), _declarations(after)),
        *_node_changes(before, after, pairs, shapes),
        *_edge_changes(before, after, pairs),
        *_compare(_findings(before), _findings(after)),
    ]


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


def _pair_nodes(before: Graph, after: Graph) -> dict[int, int]:
    """Align each module's nodes as a text diff aligns lines, so an insertion shifts nothing."""
    pairs: dict[int, int] = {}
    new_groups = _by_module(after)
    for module, old in _by_module(before).items():
        new = new_groups.get(module, [])
        a, b = ([(n.kind, n.op, n.name) for n in nodes] for nodes in (old, new))
        head = _shared_start(a, b)
        tail = _shared_start(a[head:][::-1], b[head:][::-1])
        middle = (a[head : len(a) - tail], b[head : len(b) - tail])
        # Exact matching is quadratic in repeated ops, so long stretches skip the commonest.
        matcher = SequenceMatcher(None, *middle, autojunk=len(middle[1]) > 2000)
        blocks = [(head + i, head + j, size) for i, j, size in matcher.get_matching_blocks()]
        for i, j, size in [(0, 0, head), *blocks, (len(a) - tail, len(b) - tail, tail)]:
            pairs.update((old[i + k].id, new[j + k].id) for k in range(size))
    return pairs


def _shared_start(a: list[tuple[str, str, str]], b: list[tuple[str, str, str]]) -> int:
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))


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
        outputs_text(node) if shapes else ", ".join(node.dtypes),
        "reads " + ", ".join(node.parameters) if node.parameters else "",
        "detached" if node.detached else "",
    ]
    return " ".join(filter(None, parts))


def _node_changes(
    before: Graph, after: Graph, pairs: dict[int, int], shapes: bool
) -> Iterator[Change]:
    for node, name in zip(before.nodes, _names(before), strict=True):
        old = _state(node, shapes)
        new = _state(after.nodes[pairs[node.id]], shapes) if node.id in pairs else None
        if old != new:
            yield _change("node", name, old, new)
    paired = set(pairs.values())
    for node, name in zip(after.nodes, _names(after), strict=True):
        if node.id not in paired:
            yield _change("node", name, None, _state(node, shapes))


def _edge_changes(before: Graph, after: Graph, pairs: dict[int, int]) -> Iterator[Change]:
    """Compare the inputs of each node that both graphs have, in order: `a - b` is not `b - a`."""
    old_inputs, new_inputs = _inputs(before), _inputs(after)
    old_names, new_names = _names(before), _names(after)
    for old_id, new_id in sorted(pairs.items()):
        old, new = old_inputs[old_id], new_inputs[new_id]
        if [(pairs.get(source), note) for source, note in old] != new:
            was = ", ".join(old_names[source] + note for source, note in old) or "nothing"
            now = ", ".join(new_names[source] + note for source, note in new) or "nothing"
            yield _change("edge", f"into {new_names[new_id]}", was, now)


def _inputs(graph: Graph) -> list[list[tuple[int, str]]]:
    inputs: list[list[tuple[int, str]]] = [[] for _ in graph.nodes]
    for edge in graph.edges:
        note = f"[{edge.output}]" if edge.output else ""
        note += "" if edge.kind == "data" else f" ({edge.kind})"
        inputs[edge.target].append((edge.source, note))
    return inputs
