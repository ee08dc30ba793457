"""Turns the tracer's steps into a `Graph`."""

import os
from functools import cache
from typing import Any

import torch
from torch import nn

from graph_logger.graph import Call, Edge, Graph, Module, Node, Output, Parameter, Shape
from graph_logger.recorder import sites
from graph_logger.recorder.arguments import spell_arguments
from graph_logger.recorder.findings import find_all
from graph_logger.recorder.flops import FORMULAS, count_flops
from graph_logger.recorder.steps import Step, shape_of
from graph_logger.recorder.tracer import Tracer


def build_graph(tracer: Tracer) -> Graph:
    """Drop what is not part of the model's computation, and number the rest."""
    inventory = tracer.inventory
    parameters = tuple(
        Parameter(name, _shape(shape_of(tensor)), _dtype(tensor.dtype), tensor.requires_grad)
        for name, tensor in inventory.parameters.items()
    )
    modules = tuple(
        _module(name, module, inventory.own_parameters[name])
        for name, module in inventory.modules.items()
    )
    calls = tuple(Call(module, parent) for module, parent in tracer.calls)
    kept = _kept(tracer.flow.steps)
    steps = [tracer.flow.steps[index] for index in kept]
    ids = {index: position for position, index in enumerate(kept)}
    edges = tuple(
        Edge(ids[source], target, output, kind)
        for target, step in enumerate(steps)
        for source, output, kind in (
            step.links if len(step.links) < 2 else dict.fromkeys(step.links)
        )
    )
    nodes = _nodes(steps, calls, {parameter.name: parameter for parameter in parameters})
    graph = Graph(modules[0].type, nodes, edges, modules, calls, parameters, findings=())
    graph.findings = find_all(graph, steps)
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
    steps: list[Step], calls: tuple[Call, ...], parameters: dict[str, Parameter]
) -> tuple[Node, ...]:
    cwd = os.getcwd()  # noqa: PTH109
    spelled: dict[sites.Site | None, tuple[str, str]] = {None: ("", "")}
    nodes = []
    for position, step in enumerate(steps):
        place = spelled.get(step.site)
        if place is None:
            assert step.site is not None
            place = spelled[step.site] = sites.spell(step.site, cwd)
        node = Node(
            position,
            step.kind,
            step.op,
            "" if step.call is None else calls[step.call].module,
            tuple([Output(_shape(shape), _dtype(dtype)) for shape, dtype in step.outputs]),
            step.name,
        )
        node.source, node.code = place
        node.detached, node.call = step.detached, step.call
        if step.parameters:
            node.parameters = tuple(dict.fromkeys(step.parameters))
            node.parameter_count = sum([parameters[name].count for name in node.parameters])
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


def _shape(sizes: tuple[Any, ...]) -> Shape:
    return tuple([size if type(size) is int else None for size in sizes])


@cache
def _dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
