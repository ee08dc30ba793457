"""Builds a program's engines, and leaves in PyTorch the nodes that convert but do not build."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Sequence

import torch
from torch.fx import Node

from ..errors import BuildError
from ..program.program import Program
from .assembly import assemble
from .building import Target, build, nodes_named
from .partition import Partition, Segment, partition


def build_all(program: Program, target: Target) -> Partition:
    """A partition whose segments have their engines, or else with a `build_error`."""
    refused: dict[Node, str] = {}
    while True:
        parts = partition(program, refused)
        try:
            for segment in parts.segments:
                segment.engine = build(segment.assembly, target)
        except BuildError as error:
            culprits = _Search(program, segment, target).culprits(error)
            if culprits.keys() <= refused.keys():
                parts.build_error = str(error)
                return parts
            refused |= culprits
        else:
            return parts


class _Search:
    """Builds parts of a segment that failed, to find which nodes are the cause."""

    def __init__(self, program: Program, segment: Segment, target: Target) -> None:
        self._program = program
        self._segment = segment
        self._target = target
        values = segment.assembly.values
        self._computed = [
            node
            for node in segment.calls
            if isinstance(node.meta.get("val"), torch.Tensor)
            and getattr(values[node], "const", None) is None
        ]

    def culprits(self, error: BuildError) -> dict[Node, str]:
        """Each with its reason. Empty if the builder's settings or the profile are at fault."""
        if not self._computed or self._failure(self._segment.inputs, [], self._segment.inputs):
            return {}
        named = set(map(_maker, nodes_named(self._segment.assembly, str(error))))
        found = self._failing_alone([n for n in self._computed if _maker(n) in named])
        if not found:
            found = self._first_to_fail(error)
        # A model repeats its layers, and to try each alone is quicker than another search.
        kinds = {node.target for node in found}
        alike = [n for n in self._computed if _maker(n).target in kinds and _maker(n) not in found]
        return found | self._failing_alone(alike)

    def _failing_alone(self, nodes: Sequence[Node]) -> dict[Node, str]:
        found = {}
        for node in nodes:
            members = set()
            pending = [node, _maker(node)]
            inputs = set()
            while pending:
                members.add(current := pending.pop())
                for source in set(current.all_input_nodes) - members:
                    if source in self._computed or source in self._segment.inputs:
                        inputs.add(source)
                    elif source.op == "call_function":
                        pending.append(source)
            calls = [call for call in self._segment.calls if call in members]
            if reason := self._failure(sorted(inputs, key=str), calls, [node]):
                found[_maker(node)] = reason
        return found

    def _first_to_fail(self, error: BuildError) -> dict[Node, str]:
        def fails_up_to(last: Node) -> bool:
            calls = self._segment.calls[: self._segment.calls.index(last) + 1]
            inside = set(calls)
            outputs = [n for n in self._computed if n in inside and not inside >= n.users.keys()]
            return self._failure(self._segment.inputs, calls, outputs or [last]) is not None

        index = bisect.bisect_left(self._computed, True, key=fails_up_to)
        return {_maker(node): _reason(error) for node in self._computed[index : index + 1]}

    def _failure(self, inputs: list[Node], calls: list[Node], outputs: list[Node]) -> str | None:
        assembly = assemble(self._program, inputs, calls, outputs)
        try:
            if outputs and not assembly.unsupported:
                build(assembly, self._target)
        except BuildError as error:
            return _reason(error)
        return None


def _maker(node: Node) -> Node:
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def _reason(error: BuildError) -> str:
    message = str(error).partition("\n  '")[0]
    return f"It converts, but {message}"
