"""Recovers edges across code that PyTorch does not report, from what autograd kept.

Scripted functions, C++ extensions and the kernels in custom autograd functions never reach a
function mode. Autograd numbers its nodes in order, so the numbers that were given out during
each recorded op tell which nodes are accounted for, with no need to keep a tensor.
"""

from bisect import bisect_right
from typing import Any

from torch import Tensor

from graph_logger.recorder import internals
from graph_logger.recorder.steps import Link, Step


class AutogradBridge:
    """Maps autograd's nodes to steps."""

    def __init__(self, steps: list[Step]) -> None:
        self._steps = steps
        self._first = internals.next_sequence_number()
        self._spans: list[tuple[int, int, int]] = []
        self._indexed = 0
        self._single: dict[tuple[int, int], tuple[Link, ...]] = {}

    def remember(self, tensor: Tensor, links: tuple[Link, ...]) -> None:
        """Note the source of a tensor whose autograd node no recorded op made."""
        if tensor.grad_fn is not None:
            self._single[internals.sequence_number(tensor.grad_fn), tensor.output_nr] = links

    def made_unseen(self, tensor: Tensor) -> bool:
        """Whether the tensor's autograd node was made during the pass, but by no recorded op."""
        if tensor.grad_fn is None:
            return False
        number = internals.sequence_number(tensor.grad_fn)
        return number >= self._first and self._step_at(number) is None

    def sources(self, tensor: Tensor) -> tuple[list[Link], list[Tensor]]:
        """The nearest steps and the leaf tensors behind the tensor in the autograd graph."""
        links: list[Link] = []
        leaves: list[Tensor] = []
        seen: set[tuple[Any, int]] = set()
        pending: list[tuple[Any, int]] = [(tensor.grad_fn, tensor.output_nr)]
        while pending:
            node, output = entry = pending.pop()
            if node is None or entry in seen:
                continue
            seen.add(entry)
            if hasattr(node, "variable"):
                leaves.append(node.variable)
                continue
            number = internals.sequence_number(node)
            step = self._step_at(number)
            if (number, output) in self._single:
                links += self._single[number, output]
            elif step is not None:
                links.append((step, min(output, len(self._steps[step].outputs) - 1), "data"))
            elif number >= self._first:
                pending += reversed(node.next_functions)
        return links, leaves

    def _step_at(self, number: int) -> int | None:
        for index in range(self._indexed, len(self._steps)):
            first, last = self._steps[index].autograd_span
            if last > first and self._steps[index].outputs:
                self._spans.append((first, last, index))
        self._indexed = len(self._steps)
        position = bisect_right(self._spans, number, key=lambda span: span[0]) - 1
        if position >= 0 and number < self._spans[position][1]:
            return self._spans[position][2]
        return None
