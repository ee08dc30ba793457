"""A traced model: the one form that conversion, checking and partitioning work on."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from ..signature import Signature
from .profile import Profile


@dataclass
class Program:
    graph: Graph
    """Placeholders, `get_attr` nodes and calls without effects, with fakes in `meta['val']`."""
    constants: dict[Node, Any]
    """The value of each `get_attr` node."""
    inputs: list[Node]
    outputs: list[Node]
    checks: list[Node]
    """Assertions on sizes, which nothing uses and which must run all the same."""
    signature: Signature
    profile: Profile
    examples: tuple[Any, ...]
    notes: list[str] = field(default_factory=list)

    @property
    def calls(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.op == "call_function"]


def example_of(argument: Any) -> Any:
    """An argument with each node replaced by its fake value."""
    return torch.fx.node.map_arg(argument, lambda node: node.meta.get("val"))
