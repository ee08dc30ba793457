"""The model cut into stages, so that a trial rebuilds one and reuses the values before it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.model.branches import Route, along, route_of
from onnx_quant_prep.model.constants import is_constant
from onnx_quant_prep.model.model import Model
from onnx_quant_prep.model.walk import name_of, reads, with_nested
from onnx_quant_prep.runtime.memory import return_freed_memory
from onnx_quant_prep.runtime.session import Session, Values
from onnx_quant_prep.select.nodes import QuantizableNode

# The tensor types that pass through NumPy, by ONNX Runtime's names for them.
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_TYPES = {
    f"tensor({name})": ir.TensorType(ir.DataType[name.upper()])
    for name in ("float", "double", "float16", "bool", "string", *_INTEGERS)
}
Ranks = tuple[int | None, ...]


@dataclass(eq=False)
class Stage:
    """Later stages read the values in `carried`. `live` adds the model's outputs to those.

    A stage runs only with the ranks of its inputs declared. Without them, ONNX Runtime fuses less
    than in the whole model, and its shape inference rejects some valid graphs.
    """

    model: Model
    nodes: list[QuantizableNode]
    carried: set[str]
    live: set[str]
    _sessions: dict[Ranks, Session] = field(default_factory=dict)

    def ranks(self, values: Values) -> Ranks:
        return _ranks(self.model, values)

    def with_ranks(self, values: Values) -> Model:
        return _with_ranks(self.model, values)

    def session(self, values: Values) -> Session:
        ranks = self.ranks(values)
        if ranks not in self._sessions:
            self._sessions[ranks] = Session(self.with_ranks(values))
        return self._sessions[ranks]

    def release(self) -> None:
        """Free the session's copy of the weights until it is next needed."""
        self._sessions.clear()

    def advance(self, values: Values, session: Session | None = None) -> Values:
        return self.keep(values | (session or self.session(values)).run(values))

    def keep(self, values: Values) -> Values:
        kept = {name: value for name, value in values.items() if name in self.live}
        return_freed_memory(
            sum(getattr(values[name], "nbytes", 0) for name in values.keys() - kept)
        )
        return kept


def _ranks(model: Model, values: Values) -> Ranks:
    """None stands for an input that is no tensor."""
    return tuple(
        np.ndim(values[name_of(value)]) if isinstance(value.type, ir.TensorType) else None
        for value in model.graph.inputs
    )


def _with_ranks(model: Model, values: Values) -> Model:
    result = model.copy()
    for value, rank in zip(result.graph.inputs, _ranks(model, values), strict=True):
        if rank is not None:
            value.shape = ir.Shape([None] * rank)
    return result


class StagedModel:
    """Cuts the model once for each route that the feeds take through it."""

    def __init__(self, model: Model, nodes: list[QuantizableNode]) -> None:
        self._model = model
        self._nodes = nodes
        self._stages: dict[Route, list[Stage]] = {}

    def route(self, feed: Values) -> Route:
        return route_of(self._model, feed)

    def stages(self, feed: Values) -> list[Stage]:
        route = self.route(feed)
        if route not in self._stages:
            self._stages[route] = cut(along(self._model, route), self._nodes, feed)
        return self._stages[route]

    def release(self) -> None:
        for stages in self._stages.values():
            for stage in stages:
                stage.release()


def cut(model: Model, nodes: list[QuantizableNode], values: Values) -> list[Stage]:
    """Each stage starts at one of the nodes, or at the control-flow node that holds some."""
    graph = model.graph
    runs = _runs(model.graph, nodes)
    results = set(map(name_of, graph.outputs))
    by_name = {node.name: node for node in nodes}
    last_read = {
        name_of(value): number for number, run in enumerate(runs) for n in run for value in reads(n)
    }
    types = {name_of(value): value.type for value in graph.inputs}
    stages = []
    waiting = list[ir.Node]()
    carried = set(types)
    for number, run in enumerate(runs):
        waiting += run
        made = [value for node in waiting for value in node.outputs]
        carried = {n for n in (*carried, *map(name_of, made)) if last_read.get(n, -1) > number}
        outputs = [value for value in made if value.name in carried or value.name in results]
        if run is runs[-1]:
            outputs += dict.fromkeys(value for value in graph.outputs if is_constant(value))
        if not outputs:
            continue
        piece = _extract(model, waiting, outputs, types)
        session = Session(_with_ranks(piece, values))
        if any(t not in _TYPES for name, t in session.output_types.items() if name in carried):
            continue  # A sequence or an exotic type is alive here, so the stage grows.
        types |= {name: _TYPES.get(kind) for name, kind in session.output_types.items()}
        inside = [by_name[n.name] for n in piece.graph.all_nodes() if n.name in by_name]
        stage = Stage(piece, inside, carried, carried | results, {_ranks(piece, values): session})
        stages.append(stage)
        values = stage.advance(values)
        waiting = []
    return stages


def _runs(graph: ir.Graph, nodes: list[QuantizableNode]) -> list[list[ir.Node]]:
    """The graph's nodes by stage, without those that only produce constants."""
    heads = {node.name for node in nodes}
    owner = {each.name: node.name for node in nodes for each in node.absorbed}
    runs: list[list[ir.Node]] = [[]]
    run_of: dict[str, list[ir.Node]] = defaultdict(list)
    for node in graph:
        if node.name in owner:
            run_of[owner[node.name]].append(node)
        elif not is_constant(node.outputs[0]):
            if any(each.name in heads for each in with_nested(node)):
                runs.append([])
            runs[-1].append(node)
            run_of[name_of(node)] = runs[-1]
    return runs


def _extract(
    model: Model,
    nodes: list[ir.Node],
    outputs: list[ir.Value],
    types: Mapping[str, ir.TypeProtocol | None],
) -> Model:
    constants: dict[ir.Node, None] = {}

    def add_producers(values: Iterable[ir.Value]) -> None:
        for producer in (value.producer() for value in values if is_constant(value)):
            if producer is not None:
                add_producers(reads(producer))
                constants[producer] = None

    add_producers([*(value for node in nodes for value in reads(node)), *outputs])
    piece = model.extract([*constants, *nodes], outputs)
    for value in piece.graph.inputs:
        value.type = types[name_of(value)]
    return piece
