"""`compare`: the first op at which two models part by more than rounding explains."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from graph_logger.comparison import passes
from graph_logger.comparison.matching import FEW_ELEMENTS, Matching, allowed, match, relative
from graph_logger.comparison.passes import Pass, Value
from graph_logger.errors import ArgumentError
from graph_logger.findings.reach import place
from graph_logger.formats.wording import shape_text
from graph_logger.graph import Finding, Graph, Node
from graph_logger.ignoring import learned_nodes
from graph_logger.recorder.inventory import Inventory
from graph_logger.recording import checked_model

_MOVES = """view reshape permute transpose t T mT swapaxes movedim contiguous flatten unflatten
squeeze unsqueeze expand expand_as view_as reshape_as split chunk unbind getitem narrow clone"""
_REARRANGING = frozenset(_MOVES.split())
_NOISY_PASSES_FOR_FEW = 3


def compare(a: nn.Module, b: nn.Module, /, *args: Any, **kwargs: Any) -> Graph:
    """Run two models on the same inputs and random state, and return the graph of the second.

    If their outputs differ by more than rounding explains, the graph has a `diverges` warning at
    the op of `b` where they part. Tensors are paired by their values, so the models' names and
    structure may differ. All other findings are notes. Each node's `difference` says how far it is
    from its pair in `a`.

    Both passes run as in `capture`, and change nothing. Float inputs are cast to each model's own
    dtype, so a bfloat16 copy can be compared with its original.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from graph_logger import compare
        >>> layer = nn.Linear(4, 4)
        >>> a, b = nn.Sequential(layer, nn.GELU()), nn.Sequential(layer, nn.GELU("tanh"))
        >>> graph = compare(a, b, torch.randn(16, 4))
        >>> graph.nodes[graph.warnings[0].nodes[0]].op
        'gelu'
    """
    for model in (a, b):
        checked_model(model, "compare")
    inputs_a = passes.inputs_for(a, b, (args, kwargs))
    first = passes.run(a, *inputs_a)
    second = passes.run(b, *passes.inputs_for(b, a, (args, kwargs)))
    outputs = _paired_outputs(first, second)
    amplitude = _amplitude(first, second)

    values = [value for old, _ in outputs for value in first.values[old.id] if value]
    has_few = any(value.numbers.numel() < FEW_ELEMENTS for value in values)
    reconfigured = _with_other_arguments(first.graph, second.graph)
    for seed in range(_NOISY_PASSES_FOR_FEW if has_few else 1):
        if reconfigured or _differing(first, second, outputs, amplitude):
            passes.add_noise(first, a, inputs_a, amplitude, seed)
    differing = _differing(first, second, outputs, amplitude)

    matching = match(first, second, amplitude)
    graph = second.graph
    for position, difference in matching.differences.items():
        graph.nodes[position].difference = difference
    graph.occasion = f"compared with {first.graph.name}"
    graph.findings = tuple(replace(finding, severity="note") for finding in graph.findings)
    # A later norm can hide another setting from the outputs, for this input and these weights.
    suspects = [
        node for node in reconfigured if node in matching.differing and node not in matching.equal
    ]
    if differing:
        ends = [new.id for _, new in differing]
        matching.equal.difference_update(ends)
        suspects.append(_first_to_part(first, second, matching, ends))
    if not suspects:
        return graph
    culprit = graph.nodes[min(suspects)]
    ending = (differing or outputs)[0]
    message = _message(culprit, (a, b), (first, second), matching, ending, amplitude)
    name = culprit.name if culprit.kind in ("buffer", "constant", "input") else place(culprit)
    finding = Finding("diverges", name, message, (culprit.id,))
    return replace(graph, findings=(finding, *graph.findings))


def _with_other_arguments(first: Graph, second: Graph) -> list[int]:
    """If both run the same ops in the same order: those that are given other settings."""
    if [node.op for node in first.nodes] != [node.op for node in second.nodes]:
        return []
    pairs = zip(first.nodes, second.nodes, strict=True)
    return [
        new.id
        for old, new in pairs
        if old.arguments != new.arguments
        and old.dtypes == new.dtypes
        and new.op not in _REARRANGING
    ]


def _amplitude(first: Pass, second: Pass) -> float:
    """How far one op's rounding can move an element, as a share of it."""
    epsilon = max(first.epsilon, second.epsilon)
    # Half precision adds up in float32 and rounds once. The wider types round at every addition.
    return epsilon / (2 if first.epsilon < epsilon else 1) if epsilon > 1e-4 else 4 * epsilon


def _paired_outputs(first: Pass, second: Pass) -> list[tuple[Node, Node]]:
    """By name where both name their outputs alike, and else in order."""
    old, new = ([n for n in each.graph.nodes if n.kind == "output"] for each in (first, second))
    named = {node.name: node for node in old}
    pairs = [(named[node.name], node) for node in new if node.name in named]
    pairs = pairs or list(zip(old, new, strict=False))
    if not any(any(first.values[x.id]) and any(second.values[y.id]) for x, y in pairs):
        raise ArgumentError(
            "compare() has no values to compare: both models must return a tensor that is "
            "neither empty nor on the meta device."
        )
    return pairs


def _differing(
    first: Pass, second: Pass, outputs: list[tuple[Node, Node]], amplitude: float
) -> list[tuple[Node, Node]]:
    def differ(old: Value | None, new: Value | None) -> bool:
        if old is None or new is None:
            return old is not new
        if old.numbers.shape != new.numbers.shape:
            return True
        return new.distance(old) > allowed(old, amplitude)

    return [(x, y) for x, y in outputs if differ(first.values[x.id][0], second.values[y.id][0])]


def _first_to_part(first: Pass, second: Pass, matching: Matching, outputs: list[int]) -> int:
    """The first node that differs, and after which no tensor is equal in both models.

    A node with no equal is no evidence by itself: it may be inside another way of computing the
    same thing. It is cleared if a tensor that both models have is computed from it.
    """
    graph = second.graph
    sources: dict[int, list[int]] = {node.id: [] for node in graph.nodes}
    for edge in graph.edges:
        if edge.kind != "shape":
            sources[edge.target].append(edge.source)
    cleared: set[int] = set()
    matters = set(outputs)
    for node in reversed(graph.nodes):
        if node.id in matters:
            matters.update(sources[node.id])
        is_evidence = node.id in matching.equal and _is_informative(node, second)
        if is_evidence or (node.id in cleared and node.id not in matching.equal):
            # A residual sum can hide a small branch, so it does not clear a source that differs.
            uncleared = matching.differing if node.op in ("add", "add_") else {}
            cleared.update(source for source in sources[node.id] if source not in uncleared)
    bad = matters - cleared - matching.equal
    bad = {node for node in bad if any(second.values[node])} | set(outputs)
    roots = [node for node in sorted(bad) if bad.isdisjoint(sources[node])]
    # A mask or a table may just be built in another way, so blame other nodes first.
    learned = learned_nodes(graph)
    culprit = next((n for n in roots if n in matching.differing or n in learned), roots[0])

    # A wrong transposition holds the right values, and so passes for equal until it is used.
    # And a slice that differs is not to blame if the tensor that it was cut from differs.
    def is_earlier_cause(source: Node, reader: Node) -> bool:
        if source.id in matching.differing:
            return source.op in _REARRANGING or reader.op in _REARRANGING
        if source.id not in matching.counterparts:
            return False
        other = first.graph.nodes[matching.counterparts[source.id]]
        has_other_axes = other.op == source.op and other.arguments != source.arguments
        return has_other_axes and _REARRANGING.issuperset((source.op, reader.op))

    nodes = graph.nodes
    while earlier := [s for s in sources[culprit] if is_earlier_cause(nodes[s], nodes[culprit])]:
        culprit = earlier[0]
    return culprit


def _is_informative(node: Node, second: Pass) -> bool:
    """A flag, an index or a tensor of zeros can be equal by chance."""
    is_float = all("float" in dtype or "complex" in dtype for dtype in node.dtypes)
    return is_float and any(value and value.size for value in second.values[node.id])


def _message(
    culprit: Node,
    models: tuple[nn.Module, nn.Module],
    both: tuple[Pass, Pass],
    matching: Matching,
    outputs: tuple[Node, Node],
    amplitude: float,
) -> str:
    first = both[0]
    what = culprit.op if culprit.kind == "op" else f"this {culprit.kind}"
    position = matching.counterparts.get(culprit.id)
    if position is None or culprit.id not in matching.differing:
        sentences = [f"{what} gives a tensor that the first model does not have"]
    else:
        other = first.graph.nodes[position]
        where = other.name or f"{other.op} at {place(other)}"
        difference = "holds the same values in another order than"
        if culprit.id not in matching.equal:
            difference = f"differs by {matching.differences[culprit.id]:.1e} from"
        sentences = [f"{what} {difference} the first model's {where}"]
        if culprit.id not in matching.equal:
            sentences.append(f"Rounding explains {matching.differing[culprit.id]:.1e}")
        if culprit.op == other.op and culprit.arguments != other.arguments:
            sentences.append(f"Its arguments are ({culprit.arguments}), not ({other.arguments})")
        sentences += _other_parameters(models, other, culprit, amplitude)
    old, new = (each.values[node.id][0] for each, node in zip(both, outputs, strict=True))
    if old is not None and new is not None and old.numbers.shape == new.numbers.shape:
        share = relative(old, new, new.distance(old))
        sentences.append(f"At the end, {outputs[1].name} differs by {share:.1e}")
    else:
        shapes = [shape_text(node.shapes[0]) for node in outputs]
        sentences.append(f"At the end, {outputs[1].name} is {shapes[1]}, not {shapes[0]}")
    return ". ".join(sentences)


def _other_parameters(
    models: tuple[nn.Module, nn.Module], old: Node, new: Node, amplitude: float
) -> list[str]:
    theirs, ours = (Inventory(model).parameters for model in models)
    sentences = []
    for their_name, name in zip(old.parameters, new.parameters, strict=False):
        with torch.no_grad():
            a, b = Value.of(theirs[their_name]), Value.of(ours[name])
        if a and b and a.numbers.shape == b.numbers.shape and b.distance(a) > allowed(a, amplitude):
            sentences.append(f"Its parameter {name} differs from {their_name}")
    return sentences
