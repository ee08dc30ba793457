"""Turns the tracer's steps into a `Graph`."""

import gc
import os

import torch
from torch import nn

from graph_logger.graph import Call, Edge, Graph, Module, Node, Output, Parameter
from graph_logger.recorder import sites
from graph_logger.recorder.arguments import spell_arguments
from graph_logger.recorder.findings import find_all
from graph_logger.recorder.flops import FORMULAS, count_flops
from graph_logger.recorder.steps import Spec, Step, shape_of
from graph_logger.recorder.tracer import Tracer


class _Outputs(dict[Spec, Output]):
    """Most tensors share a few shapes, so each is converted once."""

    def __missing__(self, spec: Spec) -> Output:
        shape = tuple([size if type(size) is int else None for size in spec[0]])
        output = self[spec] = Output(shape, str(spec[1]).removeprefix("torch."))
        return output

    def of(self, spec: Spec) -> Output:
        try:
            return self[spec]
        except TypeError:  # Symbolic sizes have no hash.
            return self[tuple(size if type(size) is int else None for size in spec[0]), spec[1]]


def build_graph(tracer: Tracer) -> Graph:
    """Drop what is not part of the model's computation, and number the rest."""
    # Many small objects and no cycles: collections would find nothing, and only cost time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return _build(tracer)
    finally:
        tracer.flow.steps.clear()
        if collecting:
            gc.enable()


def _build(tracer: Tracer) -> Graph:
    inventory, outputs = tracer.inventory, _Outputs()
    parameters = []
    for name, tensor in inventory.parameters.items():
        like = outputs.of((shape_of(tensor), tensor.dtype))
        parameters.append(Parameter(name, like.shape, like.dtype, tensor.requires_grad))
    own = inventory.own_parameters
    modules = [_module(name, module, own[name]) for name, module in inventory.modules.items()]
    calls = [Call(module, parent) for module, parent in tracer.stack.calls]
    kept = _kept(tracer.flow.steps)
    steps = [tracer.flow.steps[index] for index in kept]
    ids = {index: position for position, index in enumerate(kept)}
    edges = [
        Edge(ids[source], target, output, kind)
        for target, step in enumerate(steps)
        for source, output, kind in (
            step.links if len(step.links) < 2 else dict.fromkeys(step.links)
        )
    ]
    counts = {parameter.name: parameter.count for parameter in parameters}
    graph = Graph(
        name=modules[0].type,
        nodes=_nodes(steps, calls, counts, outputs),
        edges=tuple(edges),
        modules=tuple(modules),
        calls=tuple(calls),
        parameters=tuple(parameters),
        findings=(),
    )
    graph.findings = find_all(graph, steps, inventory.modules)
    return graph


def _kept(steps: list[Step]) -> list[int]:
    """Chores and the tensors that the model holds count only if something else needs them."""
    needed = [False] * len(steps)
    for index in range(len(steps) - 1, -1, -1):
        step = steps[index]
        if needed[index] or not (step.chore or step.kind in ("buffer", "constant", "untracked")):
            needed[index] = True
            for link in step.links:
                needed[link[0]] = True
    return [index for index, keep in enumerate(needed) if keep]


def _nodes(
    steps: list[Step], calls: list[Call], counts: dict[str, int], outputs: _Outputs
) -> tuple[Node, ...]:
    cwd = os.getcwd()  # noqa: PTH109
    nodes = []
    spelled: dict[sites.Site, tuple[str, str]] = {}
    for position, step in enumerate(steps):
        call, site = step.call, step.site
        module = "" if call is None else calls[call].module
        node = Node(position, step.kind, step.op, module, tuple(map(outputs.of, step.outputs)))
        node.name, node.detached, node.call = step.name, step.detached, call
        if site is not None:
            if site not in spelled:
                spelled[site] = sites.spell(site, cwd)
            node.source, node.code = spelled[site]
        if step.parameters:
            node.parameters = tuple(dict.fromkeys(step.parameters))
            node.parameter_count = sum(map(counts.__getitem__, node.parameters))
        if step.op in FORMULAS:
            node.flops = count_flops(step)
        if step.arguments or step.keywords:
            node.arguments = spell_arguments(step.arguments, step.keywords)
        nodes.append(node)
    return tuple(nodes)


def _module(name: str, module: nn.Module, parameters: tuple[str, ...]) -> Module:
    kind = type(module)
    if isinstance(module, torch.jit.ScriptModule):
        return Module(name, str(module.original_name), "torch.jit", "", parameters)
    try:
        settings = " ".join(module.extra_repr().split())[:300]
    except Exception:  # A broken `extra_repr` is no reason to go without the graph.
        settings = ""
    return Module(name, kind.__name__, kind.__module__, settings, parameters)
