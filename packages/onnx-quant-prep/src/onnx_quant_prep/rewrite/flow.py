"""Which nodes the caller's own floats reach. Those may be NaN, or of any size."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_quant_prep.data.state import CACHE_INPUTS, HIDDEN
from onnx_quant_prep.model.constants import constant
from onnx_quant_prep.model.walk import (
    bodies,
    is_op,
    name_of,
    optional_operand,
    reads,
    reads_only_shape,
)
from onnx_quant_prep.select.nodes import QuantizableNode
from onnx_quant_prep.simplify.axes import ELEMENTWISE


@dataclass
class Flow:
    """`sources` has the float inputs that each value is computed from, all by name.

    The values in `partly_nan` can have NaN in only some of a row's channels. After a matrix product
    or a layer norm, a row has it in all or in none. Those in `may_fade` can be as faint as a
    float input, since no layer norm with a bias lies between.
    """

    sources: dict[str, frozenset[str]] = field(default_factory=dict)
    partly_nan: set[str] = field(default_factory=set)
    may_fade: set[str] = field(default_factory=set)

    def of(self, names: Iterable[str]) -> frozenset[str]:
        return frozenset[str]().union(*(self.sources.get(name, ()) for name in names))


def has_cache(graph: ir.Graph) -> bool:
    return any(name_of(value).startswith(CACHE_INPUTS) for value in graph.inputs)


def trace_floats(graph: ir.Graph, nodes: Iterable[QuantizableNode]) -> Flow:
    """A language model's cache is no source, since it holds the model's own outputs.

    An encoder's output is a source, but does not fade.
    """
    flow = Flow()
    products = {n.name for n in nodes if n.kind == "matmul" and not n.output_permutation}

    def mark(values: Iterable[ir.Value], sources: frozenset[str], *, partly: bool) -> None:
        for name in map(name_of, values) if sources else ():
            flow.sources[name] = sources
            if partly:
                flow.partly_nan.add(name)

    def walk(body: ir.Graph) -> None:
        for node in (each for each in body if not reads_only_shape(each)):
            inputs = list(map(name_of, reads(node)))
            fills_rows = node.name in products or is_op(node, "LayerNormalization")
            keeps_rows = is_op(node, *ELEMENTWISE) and flow.partly_nan.isdisjoint(inputs)
            mark(node.outputs, flow.of(inputs), partly=not (fills_rows or keeps_rows))
            fades = not (flow.may_fade.isdisjoint(inputs) or _is_norm_with_bias(node))
            flow.may_fade.update(map(name_of, node.outputs) if fades else ())
            for inner in bodies(node):
                mark(inner.inputs, flow.of(inputs), partly=True)
                flow.may_fade.update(map(name_of, inner.inputs) if fades else ())
                walk(inner)

    for value in graph.inputs:
        is_float = value.dtype is not None and value.dtype.is_floating_point()
        if is_float and not name_of(value).startswith(CACHE_INPUTS):
            mark([value], frozenset([name_of(value)]), partly=True)
    flow.may_fade = flow.sources.keys() - {HIDDEN}
    walk(graph)
    return flow


def _is_norm_with_bias(node: ir.Node) -> bool:
    bias = constant(optional_operand(node, 2)) if is_op(node, "LayerNormalization") else None
    return bias is not None and bool(bias.any())
