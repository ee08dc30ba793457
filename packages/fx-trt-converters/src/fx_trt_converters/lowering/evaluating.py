"""Computes a partitioned program on the CPU: networks with the evaluator, the rest in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from ..builder.value import Value
from ..program.program import Program
from ..reference.reading import read
from ..reference.running import run
from .partition import Partition, Segment
from .scheduling import engine_name, schedule_of

Observer = Callable[[Node, torch.Tensor], None]


class Evaluated:
    def __init__(self, program: Program, parts: Partition) -> None:
        self.program = program
        self._parts = parts
        self._schedule = schedule_of(program, parts)
        self._segments = {engine_name(i): segment for i, segment in enumerate(parts.segments)}
        self._plans = {
            name: read(segment.assembly.net.definition) for name, segment in self._segments.items()
        }

    def run(
        self, tensors: Sequence[torch.Tensor], tf32: bool = False, observe: Observer | None = None
    ) -> list[Any]:
        """`observe` is shown the result of each node that a network computes."""

        def engine(name: str) -> Callable[..., list[torch.Tensor]]:
            assembly = self._segments[name].assembly
            show = None if observe is None else _by_node(self._segments[name], observe)

            def call(*inputs: torch.Tensor) -> list[torch.Tensor]:
                feed = {spec.name: x for spec, x in zip(assembly.inputs, inputs, strict=True)}
                results = run(self._plans[name], feed, show, tf32=tf32)
                return [results[output] for output in assembly.outputs]

            return call

        values = {node.name: value for node, value in self._parts.constants.items()}
        values.update(zip(self._schedule.inputs, tensors, strict=True))
        return self._schedule.run(values, engine, torch.device("cpu"))


def _by_node(segment: Segment, observe: Observer) -> Callable[[str, torch.Tensor], None]:
    makers: dict[str, list[Node]] = {}
    for node, value in segment.assembly.values.items():
        if isinstance(value, Value) and value.const is None:
            makers.setdefault(value.trt.name, []).append(node)

    def show(name: str, tensor: torch.Tensor) -> None:
        for node in makers.get(name, ()):
            observe(node, tensor)

    return show
