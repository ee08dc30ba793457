"""Where a NaN or an infinity that matters began.

One matters if it survives to the result, to a buffer or parameter, to the op that raised, or to a
gradient. The infinities of a mask are put there on purpose, so the blame for a NaN that comes of
them goes to the op that turns them into one.
"""

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from graph_logger.findings.reach import Reach, place, severity
from graph_logger.graph import Edge, Finding, Node

if TYPE_CHECKING:
    from graph_logger.recorder.steps import BadGradient, Measurement


def find(reach: Reach) -> Iterator[Finding]:
    """The origins in the forward pass, and if the loss is finite those in the backward pass."""
    backward = [] if any(loss.non_finite for loss in reach.losses) else list(_backward(reach))
    norms = [n for n, step in enumerate(reach.steps) if _bad_statistics(step.measurement)]
    forward = []
    if any(node.non_finite for node in reach.graph.nodes):
        harmed = [finding.nodes[0] for finding in backward if finding.severity == "warning"]
        forward = list(_Forward(reach).findings([*harmed, *norms]))
    yield from forward
    for position in norms if not forward else ():
        node = reach.graph.nodes[position]
        values = _spelled(_bad_statistics(reach.steps[position].measurement))
        message = f"{values} begins in the running statistics of {node.op}"
        yield Finding("non_finite", place(node), message, (position,))
    yield from backward
    for parameter, optimizer, kinds in reach.context.bad_updates:
        message = f"{_spelled(kinds)} begins in the step of {optimizer}, from a finite gradient"
        yield Finding("non_finite", parameter, message, tuple(reach.readers.get(parameter, ())))


def _bad_statistics(measurement: "Measurement | None") -> frozenset[str]:
    return frozenset() if measurement is None else measurement.bad_statistics


def _is_overflow(gradient: "BadGradient", loss_scale: float) -> bool:
    """Whether the loss scale can explain the gradient. Only float16 has a range that small."""
    least_scale = 1 if str(gradient.dtype) == "torch.float16" else 2.0**60
    return loss_scale > least_scale and "nan" not in gradient.kinds


def _backward(reach: Reach) -> Iterator[Finding]:
    for node, step in zip(reach.graph.nodes, reach.steps, strict=True):
        if step.measurement is not None and step.measurement.bad_gradient is not None:
            function, kinds, _ = step.measurement.bad_gradient
            message = f"{_spelled(kinds)} begins in the backward pass of {node.op} ({function})"
            expected = _is_overflow(step.measurement.bad_gradient, reach.context.loss_scale)
            if expected:
                message += "; the gradient scaler skips such a step"
            yield Finding("non_finite", place(node), message, (node.id,), severity(not expected))


class _Forward:
    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._nodes = reach.graph.nodes
        # The edges into each node that bring non-finite values.
        self._inputs: dict[int, list[Edge]] = {}
        for edge in reach.graph.edges:
            if edge.kind != "shape" and self._kinds(edge):
                self._inputs.setdefault(edge.target, []).append(edge)
        self._deliberate: set[int] = set()
        for node in self._nodes:
            if (node.non_finite or not node.outputs) and self._is_deliberate(node):
                self._deliberate.add(node.id)

    def findings(self, harmed: list[int]) -> Iterator[Finding]:
        """One for each place at which values that matter began.

        The inputs of the `harmed` nodes matter too, since their backward pass went wrong.
        """
        reach = self._reach
        pending = [loss.id for loss in reach.losses if loss.non_finite]
        updates = [
            node
            for node, step in zip(self._nodes, reach.steps, strict=True)
            if node.kind == "update" or step.role == "state update"
        ]
        for node in [*reach.ends, *updates]:
            if "nan" in node.non_finite or (node.non_finite and node.id not in self._deliberate):
                pending.append(node.id)
        for target in [*harmed, *(node.id for node in self._nodes[-1:] if node.error)]:
            given = (edge.source for edge in self._inputs.get(target, ()))
            pending += [source for source in given if source not in self._deliberate]
        seen = set(pending)
        places = dict[tuple[str, str], list[int]]()
        pending = list(seen)
        while pending:
            node = self._nodes[pending.pop()]
            causes = self._causes(node)
            pending += causes - seen
            seen |= causes
            if not causes:
                name = node.name if node.kind in ("input", "buffer", "constant") else place(node)
                places.setdefault((name, self._message(node)), []).append(node.id)
        for (name, message), nodes in sorted(places.items(), key=lambda item: min(item[1])):
            yield Finding("non_finite", name, message, tuple(sorted(nodes)))

    def _kinds(self, edge: Edge) -> frozenset[str]:
        if edge.kind == "lost":  # What left PyTorch is what the export was given.
            return frozenset().union(*map(self._kinds, self._inputs.get(edge.source, ())))
        measurement = self._reach.steps[edge.source].measurement
        outputs = measurement.non_finite if measurement else ()
        return outputs[edge.output] if edge.output < len(outputs) else frozenset()

    def _is_deliberate(self, node: Node) -> bool:
        """Whether all of the node's non-finite values are a mask's, or unwritten memory."""
        inputs = self._inputs.get(node.id, [])
        step = self._reach.steps[node.id]
        if not inputs and node.kind != "op":
            return node.non_finite == ("-inf",) or (
                node.kind != "input" and "nan" not in node.non_finite
            )
        if not self._deliberate.issuperset(edge.source for edge in inputs):
            return False
        given = set(_literals([step.arguments, list((step.keywords or {}).values())]))
        return "empty" in node.op or given.union(*map(self._kinds, inputs)) >= set(node.non_finite)

    def _causes(self, node: Node) -> set[int]:
        """The sources of the node's non-finite values. It is empty if they begin at the node."""
        inputs = self._inputs.get(node.id, [])
        if node.id not in self._deliberate:
            inputs = [edge for edge in inputs if edge.source not in self._deliberate]
        with_nan = [edge for edge in inputs if "nan" in self._kinds(edge)]
        return {edge.source for edge in with_nan or inputs}

    def _message(self, node: Node) -> str:
        values = _spelled(node.non_finite)
        measurement = self._reach.steps[node.id].measurement
        if measurement is not None and measurement.bad_parameters:
            return f"{values} comes from the parameter {', '.join(measurement.bad_parameters)}"
        if node.kind != "op":
            return (
                f"{values} is already in this {'tensor' if node.kind == 'untracked' else node.kind}"
            )
        if inputs := self._inputs.get(node.id):
            given = _spelled(frozenset().union(*map(self._kinds, inputs)))
            return f"{values} begins at {node.op}, from the {given} of a mask or a fill value"
        return f"{values} begins at {node.op}"


def _literals(argument: Any) -> Iterator[str]:
    if type(argument) is float and not math.isfinite(argument):
        yield str(argument)
    elif type(argument) is list:
        for item in argument:
            yield from _literals(item)


def _spelled(kinds: Iterable[str]) -> str:
    first, *others = sorted(kinds, reverse=True)
    return "NaN" if first == "nan" else "±inf" if others else first
