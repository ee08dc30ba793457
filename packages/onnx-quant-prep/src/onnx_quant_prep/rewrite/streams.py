"""Residual streams that stay in integers from one block of Convs to the next.

Integers can be added only on one grid, so all Convs that read a stream must share theirs.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from onnx_quant_prep.model import Array
from onnx_quant_prep.rewrite.scheme import Plan, Scheme
from onnx_quant_prep.select.nodes import QuantizableNode, ResidualSum


@dataclass
class Block:
    """`writers` make terms of the sum. `readers` read its result, or its other term."""

    sum: ResidualSum
    writers: list[QuantizableNode]
    readers: list[QuantizableNode]


def blocks_of(nodes: Iterable[QuantizableNode], plan: Plan) -> list[Block]:
    """The sums that have static Convs on every side."""
    readers = defaultdict(list)
    writers = defaultdict(list)
    for node in nodes:
        if node.kind == "conv" and node.name in plan and plan[node.name].mode == "static":
            readers[node.input].append(node)
            if node.residual is not None:
                writers[node.residual].append(node)
    found = []
    for total, own in writers.items():
        read = [total.output, *(t for t in total.terms if all(t != node.output for node in own))]
        block = Block(total, own, [node for name in read for node in readers[name]])
        shapes = {(node.out_channels, node.weight.ndim) for node in own}
        shapes |= {(node.in_channels, node.weight.ndim) for node in block.readers}
        signed = any(_range(plan[node.name])[0] < 0 for node in block.readers)
        # A grid from zero does the Relu's work.
        if all(map(readers.get, read)) and len(shapes) == 1 and not (total.rectified and signed):
            found.append(block)
    return found


def integer_blocks(nodes: Iterable[QuantizableNode], plan: Plan) -> list[Block]:
    """Those that the plan adds in integers. An edited recipe may have left one without its grid."""
    return [
        block
        for block in blocks_of(nodes, plan)
        if all(plan[node.name].integer_sum for node in block.writers)
        and all(_same_grid(plan[block.readers[0].name], plan[node.name]) for node in block.readers)
    ]


def streams_of(blocks: Iterable[Block]) -> list[list[Block]]:
    """The blocks, grouped where one reads the sum of another."""
    streams: list[list[Block]] = []
    for block in blocks:
        joined = [s for s in streams if any({*block.readers} & {*each.readers} for each in s)]
        streams = [stream for stream in streams if stream not in joined]
        streams.append([*(each for stream in joined for each in stream), block])
    return streams


def _same_grid(one: Scheme, other: Scheme) -> bool:
    return one.input_range == other.input_range and np.array_equal(_divisor(one), _divisor(other))


def _range(scheme: Scheme) -> tuple[float, float]:
    assert scheme.input_range is not None
    return scheme.input_range


def _divisor(scheme: Scheme) -> Array:
    return np.ones(1, np.float32) if scheme.divisor is None else scheme.divisor
