"""Parameters that get no gradient, and the places where their gradients are lost."""

from collections.abc import Iterator

from graph_logger.findings.reach import Reach, place, severity
from graph_logger.graph import Finding
from graph_logger.ignoring import starved_nodes


def find(reach: Reach) -> Iterator[Finding]:
    """The parameters first, then the causes."""
    parameters = list(_parameters(reach))
    starved = starved_nodes(reach.graph, parameters)
    yield from parameters
    yield from _unregistered(reach)
    yield from _detached_paths(reach, starved)
    yield from _lost_edges(reach, starved)


def _parameters(reach: Reach) -> Iterator[Finding]:
    for parameter in reach.graph.parameters:
        nodes = tuple(reach.readers.get(parameter.name, ()))
        users = reach.users(parameter.name)
        learns = parameter.trainable and reach.is_training
        # If the real backward pass was seen, it overrules the graph.
        got_gradient = reach.context.got_gradient.get(parameter.name)
        if got_gradient or any(reach.gradient[node] for node in users):
            optimized = reach.context.optimized
            if got_gradient is False:
                message = f"reaches {reach.goal}, but the backward pass gave it no gradient"
                yield Finding("detached_parameter", parameter.name, message, nodes)
            elif learns and optimized is not None and parameter.name not in optimized:
                message = "gets a gradient, but no optimizer holds it, so it never changes"
                yield Finding("not_in_optimizer", parameter.name, message, nodes)
            continue
        if users:
            if parameter.trainable and reach.could_have_gradients:
                message = f"reaches {reach.goal}, but gets no gradient from it"
                yield Finding(
                    "detached_parameter", parameter.name, message, nodes, severity(learns)
                )
            continue
        if reach.loss_is_constant and nodes:
            if not parameter.trainable or all(reach.steps[node].detached for node in nodes):
                continue
            learns = True  # It was read with gradients on, so the constant may be an accident.
        elif not reach.losses and not reach.context.is_evaluation:
            learns = parameter.trainable and reach.context.has_gradients and bool(reach.ends)
        message = f"read, but never reaches {reach.goal}" if nodes else "never read"
        if any(reach.python[node] for node in nodes):
            message = f"reaches a Python value, such as a condition, but not {reach.goal}"
        message += "" if parameter.trainable else " (frozen)"
        yield Finding("unused_parameter", parameter.name, message, nodes, severity(learns))


def _unregistered(reach: Reach) -> Iterator[Finding]:
    for node in reach.others:
        if reach.steps[node.id].role == "unregistered parameter":
            message = "reads a parameter that model.parameters() lacks, as from a plain list"
            yield Finding("unregistered_parameter", place(node), message, (node.id,))


def _detached_paths(reach: Reach, starved: set[int]) -> Iterator[Finding]:
    """The places where a value that depends on trainable parameters loses its gradient."""
    graph = reach.graph
    cuts = [node for node in graph.nodes if node.detached]
    if not cuts or not reach.could_have_gradients:
        return
    trainable = {parameter.name for parameter in graph.parameters if parameter.trainable}
    learns = [not trainable.isdisjoint(node.parameters) for node in graph.nodes]
    follows_cut = [False] * len(learns)
    for edge in graph.edges:
        if learns[edge.source] and reach.carries_gradient(edge):
            learns[edge.target] = True
        if graph.nodes[edge.source].detached:
            follows_cut[edge.target] = True
    places: dict[tuple[str, str], list[int]] = {}
    for node in cuts:
        # A block without gradients is reported where it starts, not at each of its ops.
        because = reach.steps[node.id].detached_because
        if learns[node.id] and reach.direct[node.id] and not (because and follows_cut[node.id]):
            cause = f"gradients stop at {node.op}" + (f", {because}" if because else "")
            places.setdefault((place(node), cause), []).append(node.id)
    yield from _grouped("detached_path", places, starved)


def _lost_edges(reach: Reach, starved: set[int]) -> Iterator[Finding]:
    graph = reach.graph
    sources: dict[int, list[int]] = {n.id: [] for n in reach.others if n.kind == "untracked"}
    for edge in graph.edges:
        if edge.kind == "lost":
            sources.setdefault(edge.target, []).append(edge.source)
    places: dict[tuple[str, str], list[int]] = {}
    for target, exports in sorted(sources.items()):
        if exports:
            ops = " and ".join(sorted({graph.nodes[export].op for export in exports}))
            message = f"a value left PyTorch through {ops} and probably comes back here"
        elif reach.value[target]:
            message = "a tensor of unseen origin: a global, or made by code outside PyTorch"
        else:
            continue
        places.setdefault((place(graph.nodes[target]), message), []).extend([target, *exports])
    return _grouped("lost_edge", places, starved)


def _grouped(
    kind: str, places: dict[tuple[str, str], list[int]], starved: set[int]
) -> Iterator[Finding]:
    for (name, message), nodes in places.items():
        yield Finding(kind, name, message, tuple(nodes), severity(not starved.isdisjoint(nodes)))
