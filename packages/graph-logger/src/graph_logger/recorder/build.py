"""Turns the tracer's steps into a `Graph`."""

import os
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache, partial
from itertools import accumulate, compress, starmap
from operator import itemgetter

import torch
from torch import nn

from graph_logger.findings import Context, find_all
from graph_logger.graph import Call, Edge, Graph, Module, Node, Output, Parameter, Shape
from graph_logger.recorder import compat, scopes
from graph_logger.recorder.arguments import spell_arguments, spell_operands
from graph_logger.recorder.flops import count_flops
from graph_logger.recorder.measuring import Meter
from graph_logger.recorder.measuring.peak import memory_of
from graph_logger.recorder.measuring.ranges import drop_ranges_of_data
from graph_logger.recorder.process_settings import collection_paused
from graph_logger.recorder.steps import WITHOUT_GRADIENTS, Measurement, Spec, Step
from graph_logger.recorder.tensors import shape_of
from graph_logger.recorder.tracer import Tracer

_HELD = frozenset({"buffer", "constant", "untracked"})
_source = itemgetter(0)


def _outputs(specs: Iterable[Spec]) -> tuple[Output, ...]:
    return tuple([_output(_known_sizes(shape), dtype) for shape, dtype in specs])


@lru_cache(maxsize=4096)
def _output(shape: Shape, dtype: torch.dtype) -> Output:
    return Output(shape, str(dtype).removeprefix("torch."))


def _known_sizes(shape: tuple[object, ...]) -> Shape:
    return tuple([size if type(size) is int else None for size in shape])


def build_graph(tracer: Tracer, meter: Meter | None, context: Context) -> tuple[Graph, list[Step]]:
    """The graph and its nodes' steps, without what is no part of the model's computation."""
    # Many small objects and no cycles: collections would find nothing, and only cost time.
    with collection_paused():
        try:
            return _build(tracer, meter, context)
        finally:
            tracer.table.steps = []


def _build(tracer: Tracer, meter: Meter | None, context: Context) -> tuple[Graph, list[Step]]:
    inventory = tracer.inventory
    parameters = []
    for name, tensor in inventory.parameters.items():
        like = _output(_known_sizes(shape_of(tensor)), tensor.dtype)
        parameters.append(Parameter(name, like.shape, like.dtype, tensor.requires_grad))
    modules = [
        _module(name, module, tuple(inventory.slots[name].values()))
        for name, module in inventory.modules.items()
    ]
    calls = list(starmap(Call, tracer.stack.calls))
    steps, ids = _kept(tracer.table.steps)
    if any(step.role == "loss" for step in steps):
        for step in steps:  # With a loss, it matters that the whole model ran under `no_grad()`.
            step.detached |= step.detached_because == WITHOUT_GRADIENTS
    edges = [
        Edge(ids[source], target, output, kind)
        for target, step in enumerate(steps)
        for source, output, kind in (dict.fromkeys(step.links) if step.links[1:] else step.links)
    ]
    counts = {parameter.name: parameter.count for parameter in parameters}
    graph = Graph(
        name=modules[0].type,
        nodes=_nodes(steps, calls, counts),
        edges=tuple(edges),
        modules=tuple(modules),
        calls=tuple(calls),
        parameters=tuple(parameters),
        findings=(),
    )
    context.expects_a_call = lambda name: _expects_a_call(inventory.modules[name])
    context.node_of = ids
    if meter is not None:
        graph.memory = memory_of(meter, steps, graph.nodes)
        drop_ranges_of_data(graph)
    graph.findings = find_all(graph, steps, context)
    return graph, steps


def _kept(steps: list[Step]) -> tuple[list[Step], Sequence[int]]:
    """The steps that become nodes, and each step's id.

    Bookkeeping and the tensors that the model holds count only if something else needs them.
    """
    dropped = {i for i, step in enumerate(steps) if step.bookkeeping or step.kind in _HELD}
    if dropped:
        for index in range(len(steps) - 1, min(dropped), -1):
            if index not in dropped:
                dropped.difference_update(map(_source, steps[index].links))
    if not dropped:
        return steps, range(len(steps))
    keep = [index not in dropped for index in range(len(steps))]
    return list(compress(steps, keep)), list(accumulate(keep, initial=0))


def _nodes(steps: list[Step], calls: list[Call], counts: dict[str, int]) -> tuple[Node, ...]:
    line_of = cache(partial(scopes.spell, cwd=os.getcwd()))  # noqa: PTH109
    spelled: dict[str, str] = {}
    nodes = []
    for position, step in enumerate(steps):
        op = step.op
        call = step.call
        parameters = step.parameters
        count = 0
        arguments = ""
        if parameters:
            parameters = tuple(dict.fromkeys(parameters))
            count = sum(map(counts.__getitem__, parameters))
        if step.safe_numbers is not None:
            arguments = spell_arguments(step)
        elif step.arguments or step.keywords:
            key = f"{step.arguments}{step.keywords}"  # Layers repeat, and so do their arguments.
            if key not in spelled:
                spelled[key] = spell_arguments(step)
            arguments = spelled[key]
        source, code = ("", "") if step.site is None else line_of(step.site)
        flops, uncounted = count_flops(step)
        nodes.append(
            Node(
                position,
                step.kind,
                op,
                "" if call is None else calls[call].module,
                _outputs(step.outputs),
                step.name,
                parameters,
                count,
                flops,
                source,
                code,
                arguments,
                step.detached,
                call,
                uncounted,
            )
        )
        if step.kind == "op":
            nodes[-1].operands = spell_operands(step)
        if step.failure is not None:
            nodes[-1].error = step.failure.error
            nodes[-1].inputs = _outputs(step.failure.inputs)
        if step.measurement is not None:
            _add_measurement(nodes[-1], step.measurement)
    return tuple(nodes)


def _add_measurement(node: Node, measurement: Measurement) -> None:
    node.seconds = None if measurement.seconds is None else round(measurement.seconds, 9)
    if measurement.backward_seconds is not None:
        node.backward_seconds = round(measurement.backward_seconds, 9)
    node.output_bytes = measurement.output_bytes
    node.saved_bytes = measurement.saved_bytes
    node.output_range = measurement.output_range
    node.non_finite = tuple(sorted(frozenset().union(*measurement.non_finite), reverse=True))


def _expects_a_call(module: nn.Module) -> bool:
    """False for a container, which has no `forward`, and for a metric, which may not be due."""
    bases = type(module).__mro__
    has_forward = "forward" in vars(module) or any(
        "forward" in vars(base) for base in bases if base is not nn.Module
    )
    return has_forward and not any(base.__module__.startswith("torchmetrics.") for base in bases)


def _module(name: str, module: nn.Module, parameters: tuple[str, ...]) -> Module:
    kind = type(module)
    if compat.is_scripted(kind):
        return Module(name, str(module.original_name), "torch.jit", "", parameters)
    try:
        settings = " ".join(module.extra_repr().split())[:300]
    except Exception:  # A broken `extra_repr` is no reason to go without the graph.
        settings = ""
    if compat.is_fsdp2_unit(module) and kind.__name__.startswith("FSDP"):
        kind = kind.__bases__[-1]
    return Module(name, kind.__name__, kind.__module__, settings, parameters)
