"""Splits a program into as few engines as possible, and the PyTorch operations between them."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from ..builder.value import INNER_TYPES, Value
from ..compat.torch_internals import pytree
from ..errors import ConversionError
from ..findings import Unsupported, describe
from ..passes.layout import refuse_lost_layouts
from ..program.caches import UPDATE
from ..program.program import Program
from .assembly import Assembly, assemble, assemble_whole
from .index_checks import IndexChecks, index_checks_of


@dataclass
class Segment:
    """The nodes of one engine."""

    inputs: list[Node]
    calls: list[Node]
    outputs: list[Node]
    assembly: Assembly
    engine: bytes = b""
    """Empty until it is built."""


@dataclass
class Partition:
    steps: list[Segment | Node]
    """Engines and PyTorch calls, in an order in which they can run."""
    constants: dict[Node, Any] = field(default_factory=dict)
    """What the PyTorch calls and the outputs need of weights and folded values."""
    unsupported: list[Unsupported] = field(default_factory=list)
    build_error: str | None = None
    index_checks: IndexChecks | None = None
    """Those that the split relies on. None for a program that is one network."""

    @property
    def segments(self) -> list[Segment]:
        return [step for step in self.steps if isinstance(step, Segment)]


def partition(program: Program, refused: Mapping[Node, str] | None = None) -> Partition:
    """`refused` gives the reason for each node that must stay in PyTorch although it converts."""
    survey = assemble_whole(program, refused)
    if not survey.unsupported:
        return whole(program, survey)
    refuse_lost_layouts(survey.unsupported)
    return _Splitter(program, survey).split()


def whole(program: Program, assembly: Assembly) -> Partition:
    """The partition of a program that is one network."""
    return Partition([Segment(program.inputs, program.calls, program.outputs, assembly)])


class _Splitter:
    """Gives each node a stage: even ones are engines, odd ones run in PyTorch.

    Constants, arithmetic on sizes, and types such as float64 have no stage. They are repeated
    wherever they are needed, so only tensors that an engine can take pass between the stages.
    """

    def __init__(self, program: Program, survey: Assembly) -> None:
        self._program = program
        self._survey = survey
        self._index_checks = index_checks_of(program)
        # The steps after an engine would turn its mark for a bad index into a plausible result.
        unchecked = [node for node in survey.guarded if node.name not in self._index_checks.covered]
        self._in_pytorch = {*survey.unsupported, *(n for n in unchecked if n.target is not UPDATE)}
        self._stage: dict[Node, int] = {}
        self._ready: dict[Node, int] = {}
        self._order = {node: index for index, node in enumerate(program.graph.nodes)}
        for node in program.graph.nodes:
            self._place(node)

    def _place(self, node: Node) -> None:
        after = max((self._ready[source] for source in node.all_input_nodes), default=0)
        self._ready[node] = after
        if node.op != "call_function" or self._is_constant(node):
            return
        if node.target is operator.getitem and node.args[0] in self._stage:
            self._stage[node] = after
        elif node in self._in_pytorch:
            self._stage[node] = after | 1
        elif not _is_repeated(node):
            self._stage[node] = after + after % 2
        self._ready[node] = self._stage.get(node, after)

    def _is_constant(self, node: Node) -> bool:
        if node.op == "get_attr":
            return True
        leaves = pytree.tree_leaves(self._survey.values[node])
        return bool(leaves) and all(isinstance(v, Value) and v.const is not None for v in leaves)

    def _closure(self, roots: Iterable[Node], fold: bool) -> tuple[list[Node], list[Node]]:
        """The roots with the stageless nodes that they need, and the other nodes that all read."""
        members, sources = set(roots), set()
        pending = list(members)
        while pending:
            for source in pending.pop().all_input_nodes:
                repeated = source.op == "call_function" and source not in self._stage
                if source in members:
                    continue
                if repeated and not (fold and self._is_constant(source)):
                    members.add(source)
                    pending.append(source)
                else:
                    sources.add(source)
        position = self._order.__getitem__
        return sorted(members, key=position), sorted(sources, key=position)

    def split(self) -> Partition:
        end = self._program.graph.output_node()
        last = max(self._stage.values(), default=0) | 1
        stages = [[n for n, s in self._stage.items() if s == k] for k in range(last + 1)]
        stages[last] += [end, *(c for c in self._program.checks if c not in self._stage)]
        closures = [self._closure(nodes, fold=bool(k % 2)) for k, nodes in enumerate(stages)]
        wanted = {source for _, sources in closures for source in sources}
        unsupported = list(self._survey.unsupported.values())
        result = Partition([], unsupported=unsupported, index_checks=self._index_checks)
        for stage, (members, sources) in enumerate(closures):
            if stage % 2:
                result.steps += [node for node in members if node is not end]
                result.constants |= {n: self._value(n) for n in sources if self._is_constant(n)}
            elif outputs := [node for node in stages[stage] if node in wanted]:
                inputs = [node for node in sources if node.op != "get_attr"]
                result.steps.append(self._segment(inputs, members, outputs))
        return result

    def _value(self, node: Node) -> Any:
        return pytree.tree_map_only(Value, lambda value: value.const, self._survey.values[node])

    def _segment(self, inputs: list[Node], calls: list[Node], outputs: list[Node]) -> Segment:
        assembly = assemble(self._program, inputs, calls, outputs)
        if assembly.unsupported:
            found = describe(assembly.unsupported.values())
            raise ConversionError(f"These convert in the whole model, but not in a part:\n{found}")
        return Segment(inputs, calls, outputs, assembly)


def _is_repeated(node: Node) -> bool:
    leaves = pytree.tree_leaves(node.meta.get("val"))
    types = [leaf.dtype for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return not types or any(dtype in INNER_TYPES for dtype in types)
