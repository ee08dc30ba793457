"""Splicing the quantized form of each planned node into a graph."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import onnx_ir as ir

from onnx_quant_prep.model.model import Model
from onnx_quant_prep.model.walk import all_graphs, all_nodes, name_of
from onnx_quant_prep.rewrite.conv import ConvEmitter
from onnx_quant_prep.rewrite.emitter import Emitter, RoundingCache
from onnx_quant_prep.rewrite.fallback import add_fallbacks
from onnx_quant_prep.rewrite.flow import Flow, trace_floats
from onnx_quant_prep.rewrite.fused import emit_attention, emit_float_attention, emit_lstm
from onnx_quant_prep.rewrite.matmul import emit_matmul
from onnx_quant_prep.rewrite.norms import split_norms
from onnx_quant_prep.rewrite.scheme import OutputFormat, Plan, Scheme
from onnx_quant_prep.rewrite.segments import Segment, find_segments
from onnx_quant_prep.rewrite.stored import emit_table, emit_weight_only
from onnx_quant_prep.rewrite.streams import Block, integer_blocks
from onnx_quant_prep.select.nodes import Kind, QuantizableNode

_Emitters = Mapping[Kind, Callable[[Emitter, QuantizableNode, Scheme], None]]


def rewrite(
    model: Model,
    nodes: Iterable[QuantizableNode],
    plan: Plan,
    output_format: OutputFormat,
    cache: RoundingCache | None = None,
    *,
    is_stage: bool = False,
) -> Model:
    """A copy of `model` with the plan applied. A stage, which is cut from one, gets no guards."""
    result = model.copy()
    nodes = list(nodes)
    planned = {node.name: node for node in nodes if node.name in plan}
    present = [planned[name] for name in map(name_of, all_nodes(result.graph)) if name in planned]
    is_guarded = output_format.guarded and not is_stage
    flow = trace_floats(result.graph, nodes) if is_guarded else Flow()
    static = [node for node in present if is_guarded and plan[node.name].mode == "static"]
    blocks = integer_blocks(present, plan)
    graphs = all_graphs(result.graph)
    segments = []
    if output_format.format != "qdq":
        # A MatMul, and any node of the QDQ form, fits its grid to each row instead.
        checked = [node for node in static if node.kind != "matmul"]
        segments = [each for graph in graphs for each in find_segments(result, graph, checked)]
        blocks = [block for block in blocks if not segments or _lies_in_one(block, segments)]

    convs = ConvEmitter({node.name: plan[node.name] for node in present}, blocks)
    emit = Emitter(result, output_format, {} if cache is None else cache, flow)
    if output_format.positive_axes and not is_stage:
        emit.ranks = model.ranks()
    usual: _Emitters = {
        "matmul": emit_matmul,
        "conv": convs,
        "table": emit_table,
        "attention": emit_attention,
        "lstm": emit_lstm,
    }
    without_grids: _Emitters = {
        "conv": convs.in_float,
        "attention": emit_float_attention,
    }

    def emit_all(graph: ir.Graph, *, is_fallback: bool) -> None:
        for original in list(all_nodes(graph)):
            name = name_of(original)
            emit.original = original
            if name in convs.blocks and not is_fallback:
                convs.add(emit, convs.blocks[name])
            elif name in planned:
                node = planned[name]
                scheme = plan[name]
                if scheme.mode == "weight-only":
                    emit_weight_only(emit, node, scheme)
                elif scheme.mode == "static" and is_fallback:
                    without_grids[node.kind](emit, node, scheme)
                else:
                    usual[node.kind](emit, node, scheme)

    emit_all(result.graph, is_fallback=False)
    add_fallbacks(emit, segments, partial(emit_all, is_fallback=True))
    result.pruned()
    if output_format.split_norms:
        split_norms(result)
    return result


def _lies_in_one(block: Block, segments: list[Segment]) -> bool:
    """Integers that went from one segment to another would bypass the fallback between them."""
    names = {block.sum.name, *(node.name for node in (*block.writers, *block.readers))}
    return any(names <= set(map(name_of, segment.copy)) for segment in segments)
