"""Which nodes the result of a pass depends on, and which of them its gradient gets through."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from graph_logger.graph import Edge, Graph, Node
from graph_logger.ignoring import learned_nodes

if TYPE_CHECKING:
    from graph_logger.recorder.steps import Source, Step

_DIFFERENTIABLE = ("float", "bfloat", "complex")


@dataclass
class Context:
    """What the findings must know of a pass, and its graph does not say.

    Attributes:
        has_gradients: The model was called with gradients on.
        is_evaluation: A trainer ran it to validate, test or predict.
        error_is_late: A GPU raised the pass's error, perhaps long after the op that caused it.
        loss_scale: The factor by which a gradient scaler multiplied the loss.
        got_gradient: Whether the real backward pass gave a gradient, by parameter, where known.
        optimized: The parameters that the run's optimizers hold, if all of those are known.
        bad_updates: Each parameter that an optimizer made non-finite, its class, and the values.
        node_of: The node's id for each step that the links in `Step.operands` refer to.
        expects_a_call: Whether the module of this name should be called in every pass.
    """

    has_gradients: bool = False
    is_evaluation: bool = False
    error_is_late: bool = False
    loss_scale: float = 1.0
    got_gradient: dict[str, bool] = field(default_factory=dict)
    optimized: set[str] | None = None
    bad_updates: list[tuple[str, str, frozenset[str]]] = field(default_factory=list)
    node_of: Sequence[int] = ()
    expects_a_call: Callable[[str], bool] = bool


class Reach:
    """What reaches the result of a pass. The lists are indexed by node id.

    Attributes:
        ends: The losses, or without one the outputs.
        value: Whether one of the ends depends on the node.
        gradient: Whether a gradient from one of the ends arrives at the node's inputs.
        readers: The nodes that read each parameter.
    """

    def __init__(self, graph: Graph, steps: list["Step"], context: Context) -> None:
        self.graph = graph
        self.steps = steps
        self.context = context
        self.others = [node for node in graph.nodes if node.kind != "op"]
        self.losses = [node for node in self.others if steps[node.id].role == "loss"]
        self.ends = self.losses or [node for node in self.others if node.kind == "output"]
        self.goal = "the loss" if self.losses else "the output"
        self.readers: dict[str, list[int]] = {}
        for node in graph.nodes:
            for name in node.parameters:
                self.readers.setdefault(name, []).append(node.id)
        # A pass with no output has no known result, so every node counts as reaching it.
        value = self.value = [not self.ends] * len(steps)
        gradient = self.gradient = [False] * len(steps)
        for end in self.ends:
            value[end.id] = gradient[end.id] = True
        # For an op with several outputs: the inputs on which none of the needed ones depends.
        self._unneeded: dict[int, frozenset[Source]] = {}
        for edge in reversed(graph.edges):
            source, target = edge.source, edge.target
            if not value[target] or edge.kind == "shape":
                continue
            if (source, edge.output) in self._unneeded.get(target, ()):
                continue
            if self.ends and steps[source].unrelated_inputs:
                unrelated = steps[source].unrelated_inputs[edge.output]
                self._unneeded[source] = self._unneeded.get(source, unrelated) & unrelated
            if not gradient[source]:
                value[source] = True
                gradient[source] = gradient[target] and self.carries_gradient(edge)

    def users(self, parameter: str) -> list[int]:
        """The readers of a parameter through which one of the ends depends on it."""
        readers = (node for node in self.readers.get(parameter, ()) if self.value[node])
        return [node for node in readers if parameter not in self._unneeded.get(node, ())]

    def carries_gradient(self, edge: Edge) -> bool:
        """Whether a gradient that comes down this edge goes on through its source."""
        source = self.graph.nodes[edge.source]
        step = self.steps[edge.source]
        if edge.kind == "shape" or source.detached:
            return False
        if step.function and not step.recomputed:
            return True
        return edge.kind != "lost" and source.outputs[edge.output].dtype.startswith(_DIFFERENTIABLE)

    @cached_property
    def could_have_gradients(self) -> bool:
        """Whether it makes sense to ask where gradients go."""
        is_float = any(end.outputs[0].dtype.startswith(_DIFFERENTIABLE) for end in self.ends)
        return is_float and not self.context.is_evaluation

    @cached_property
    def loss_is_constant(self) -> bool:
        """Whether the loss is a placeholder, as from a step that only collects features."""
        sources = (node for node in self.graph.nodes if self.value[node.id])
        return bool(self.losses) and not any(
            node.parameters or node.kind not in ("op", "output") for node in sources
        )

    @cached_property
    def is_training(self) -> bool:
        """Whether a missing gradient is a fault: something is meant to learn from this pass."""
        if self.context.is_evaluation or self.loss_is_constant:
            return False
        if self.losses or not self.context.has_gradients:
            return bool(self.losses)
        # A feature extractor whose every output is detached does so on purpose.
        return any(self.gradient[node] for nodes in self.readers.values() for node in nodes)

    @cached_property
    def learned(self) -> set[int]:
        """The nodes whose values depend on a parameter."""
        return learned_nodes(self.graph)

    @cached_property
    def python(self) -> list[bool]:
        """Which nodes feed a value that leaves PyTorch."""
        feeds = [not node.outputs for node in self.graph.nodes]
        for edge in reversed(self.graph.edges):
            if edge.kind != "shape" and feeds[edge.target]:
                feeds[edge.source] = True
        return feeds

    @cached_property
    def direct(self) -> list[bool]:
        """Which nodes reach the result other than through a write to a parameter or buffer."""
        reaches = [node.kind == "output" and self.value[node.id] for node in self.graph.nodes]
        for edge in reversed(self.graph.edges):
            if reaches[edge.target] and edge.kind != "shape":
                reaches[edge.source] = self.steps[edge.source].role != "state update"
        return reaches


def place(node: Node) -> str:
    """Where a node is, as the name of a finding."""
    if node.module and node.source:
        return f"{node.module} ({node.source})"
    return node.source or node.module or "the model"


def severity(is_warning: bool) -> str:
    """The value of `Finding.severity`."""
    return "warning" if is_warning else "note"
