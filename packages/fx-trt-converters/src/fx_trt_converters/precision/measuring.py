"""Measures what fewer bits would do to each node of a float32 program."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils.flop_counter import FlopCounterMode

from ..compat.torch_internals import pytree
from ..program.comparison import peak_of
from ..program.eager import call_node, run_graph
from ..program.program import Program
from .bounds import Bounds
from .calibration import ChannelRanges, NarrowProduct
from .operations import (
    ATTENTION,
    PRODUCTS,
    Weights,
    attention_peak,
    is_eligible,
    kind_of,
    peak,
    weights_of,
    with_weights,
)

Sample = Sequence[torch.Tensor]
"""A tensor for each input of a program."""
Rounding = tuple[Node, Literal["half", "narrow"]]
"""A node's use of half precision, or of int8 or FP8."""


class Measurements:
    """The peaks, ranges and work of a float32 program, on the examples and then on any data."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.varying = _downstream(program, through_sizes=True)
        """The nodes that are not constant."""
        self.from_data = _downstream(program, through_sizes=False)
        """The nodes that depend on the inputs' values, and not only on their sizes."""
        self.peaks: dict[Node, float] = {}
        """The largest magnitude that a node reads or computes."""
        self.multiply_adds: dict[Node, int] = {}
        self.weights: dict[Node, Weights] = {}
        self.channels: dict[Node, ChannelRanges] = {}
        self.bounds = Bounds(self.varying)
        with torch.no_grad():
            self.example_outputs = run_graph(program, program.inputs_at(), self._survey)

    def run(self, sample: Sample, peaks: bool = False, channels: bool = False) -> list[Any]:
        """The outputs. The flags say which of the measurements take the sample in."""

        def observe(node: Node, args: Any, kwargs: Any, result: Any) -> None:
            if peaks:
                self._record_peak(node, args, kwargs, result)
            if channels and node in self.weights:
                weights = self.weights[node]
                seen = ChannelRanges.of(_operands(node, args, kwargs)[weights.source], weights)
                known = self.channels.get(node)
                self.channels[node] = seen if known is None else known.merged(seen)

        with torch.no_grad():
            return run_graph(self._program, sample, observe)

    def _survey(self, node: Node, args: Any, kwargs: Any, result: Any) -> None:
        self._record_peak(node, args, kwargs, result)
        if node not in self.varying:
            return
        operands = _operands(node, args, kwargs)
        constants = {source: x for source, x in operands.items() if source not in self.varying}
        weights = weights_of(node, constants)
        self.bounds.observe(node, constants, weights)
        if weights is not None and node in self.from_data:
            self.weights[node] = weights
        if kind_of(node) in PRODUCTS:
            self.multiply_adds[node] = _multiply_adds(node, args, kwargs, result)

    def _record_peak(self, node: Node, args: Any, kwargs: Any, result: Any) -> None:
        if node not in self.varying or not is_eligible(node):
            return
        kind = kind_of(node)
        if kind == ATTENTION:
            read = attention_peak(args, kwargs)
        elif node in self.peaks:  # The constants were seen with the examples.
            operands = _operands(node, args, kwargs).items()
            read = peak([x for s, x in operands if s in self.varying and torch.is_tensor(x)])
        else:
            is_arithmetic = kind in ("add", "sub", "mul", "div", "where", "masked_fill", "clamp")
            leaves = pytree.tree_leaves((args, kwargs))
            read = peak([x for x in leaves if is_arithmetic or not isinstance(x, int)])
        self.peaks[node] = max(self.peaks.get(node, 0), read, peak(result))


def _downstream(program: Program, through_sizes: bool) -> set[Node]:
    found = set(program.inputs)
    for node in program.calls:
        is_size = kind_of(node) in ("sym_size", "sym_numel")
        if found.intersection(node.all_input_nodes) and (through_sizes or not is_size):
            found.add(node)
    return found


def _operands(node: Node, args: Any, kwargs: Any) -> dict[Node, Any]:
    """The value of each node that `node` reads, given the arguments with which it was called."""
    found: dict[Node, Any] = {}

    def pair(formal: Any, actual: Any) -> None:
        if isinstance(formal, Node):
            found[formal] = actual
        elif isinstance(formal, list | tuple):
            for items in zip(formal, actual, strict=True):
                pair(*items)

    pair((node.args, list(node.kwargs.values())), (args, list(kwargs.values())))
    return found


def _multiply_adds(node: Node, args: Any, kwargs: Any, result: torch.Tensor) -> int:
    if kind_of(node) == ATTENTION:
        query, key, value = args[:3]
        return int(
            math.prod(result.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
        )
    on_meta = pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
    with FlopCounterMode(display=False) as counter:
        call_node(node, *on_meta)
    return int(counter.get_total_flops()) // 2


def measure_harm(
    program: Program,
    samples: Sequence[Sample],
    dtype: torch.dtype,
    narrow: Mapping[Node, tuple[Weights, NarrowProduct]],
) -> dict[Rounding, float]:
    """For each rounding, the variance that it alone adds to the outputs, to first order.

    That is its error times the gradient of a random projection of the outputs, which takes one
    backward pass for all nodes. Where no gradient arrives, it is the node's own error.
    """
    own: dict[Rounding, float] = defaultdict(float)
    at_outputs: dict[Rounding, float] = defaultdict(float)

    def rounded(x: torch.Tensor) -> torch.Tensor:
        return x.to(dtype).float() if x.dtype == torch.float32 else x

    def observe(node: Node, args: Any, kwargs: Any, result: Any) -> Any:
        if not is_eligible(node) or not isinstance(result, torch.Tensor):
            return None
        with torch.no_grad():
            half = call_node(node, *pytree.tree_map_only(torch.Tensor, rounded, (args, kwargs)))
            results: dict[Rounding, torch.Tensor] = {(node, "half"): rounded(half)}
            if node in narrow:
                operands = _operands(node, args, kwargs)
                results[node, "narrow"] = _narrow_result(node, operands, *narrow[node])
            errors = {key: (x - result).nan_to_num(0, 0, 0) for key, x in results.items()}
            size = result.nan_to_num(0, 0, 0).norm().clamp(min=1e-30)
            for key, error in errors.items():
                own[key] += float(error.norm() / size) ** 2
        result = result.clone() if result.requires_grad else result.detach().requires_grad_()

        def record(gradient: torch.Tensor) -> None:
            for key, error in errors.items():
                at_outputs[key] += float((gradient * error).nan_to_num(0).double().square().sum())

        result.register_hook(record)
        return result

    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False), torch.enable_grad():
        for sample in samples:
            try:
                outputs = run_graph(program, [x.clone() for x in sample], observe)
                outputs = [x for x in outputs if getattr(x, "requires_grad", False) and x.numel()]
                directions = [
                    torch.randn(x.shape, generator=generator)
                    / ((peak_of(x) or 1) * x.numel() ** 0.5)
                    for x in outputs
                ]
                torch.autograd.backward(outputs, directions)
            except RuntimeError:  # An operation has no derivative.
                at_outputs.clear()
    return {**own, **at_outputs}


def _narrow_result(
    node: Node, operands: Mapping[Node, Any], weights: Weights, product: NarrowProduct
) -> Any:
    x = product.grid.apply(operands[weights.source])
    function, settings = with_weights(node, weights)
    return function(x, product.matrix, product.bias, *map_arg(settings, operands.__getitem__))
