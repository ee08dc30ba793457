"""Computing a segment again in float, for the rows that do not fit one of its grids."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.model.model import Model
from onnx_quant_prep.model.walk import (
    all_graphs,
    ancestors,
    defined_values,
    name_of,
    replace_value,
    with_nested,
)
from onnx_quant_prep.rewrite.checks import FULL
from onnx_quant_prep.rewrite.emitter import Emitter
from onnx_quant_prep.rewrite.segments import Segment

EmitInFloat = Callable[[ir.Graph], None]
_MISFITS = "True for each row that does not fit a static grid."


def add_fallbacks(emit: Emitter, segments: Sequence[Segment], emit_in_float: EmitInFloat) -> None:
    """After each segment, an If hands on its outputs, with float rows in place of the misfits."""
    exits = [[emit.value(name_of(value)) for value in each.copy.outputs] for each in segments]
    merged = [
        _add_fallback(emit, segment, fast, emit_in_float)
        for segment, fast in zip(segments, exits, strict=True)
    ]
    for segment, fast, checked in zip(segments, exits, merged, strict=True):
        _hand_on(emit, segment.graph, fast, checked)


def misfit_probe(model: Model) -> Model | None:
    """A copy whose outputs mark the misfits of each segment in the main graph, if it has any."""
    if not any(node.doc_string == _MISFITS for node in model.graph):
        return None
    probe = model.copy()
    probe.graph.outputs[:] = [n.outputs[0] for n in probe.graph if n.doc_string == _MISFITS]
    return probe.pruned()


def _add_fallback(
    emit: Emitter, segment: Segment, fast: list[ir.Value], emit_in_float: EmitInFloat
) -> list[ir.Value]:
    fallback = segment.copy
    with emit.inside(segment.graph):
        # ONNX Runtime starts with the last of these. Each check then runs right after its Conv,
        # while the map is in the cache, and no map has to be kept for it.
        levels = {
            node: [check() for check in emit.checks[name_of(node)]] for node in reversed(fallback)
        }
        misfits = _misfits(emit, [level for each in levels.values() for level in each])
        misfits.producer().doc_string = _MISFITS  # type: ignore[union-attr]
        count = emit.op("ReduceSum", emit.to_float32(misfits), keepdims=0)
        any_misfit = emit.op("Cast", count, to=ir.DataType.BOOL.value)

        if segment.batch_inputs:
            _redo_misfits(emit, segment, fast, misfits, emit_in_float)
        else:
            _redo_batch(emit, fallback, fast, levels, emit_in_float)
        _rename(emit, fallback)
        unchanged = emit.branch(lambda: [emit.op("Identity", value) for value in fast])
        return emit.choice(any_misfit, fallback, unchanged)


def _misfits(emit: Emitter, levels: list[ir.Value]) -> ir.Value:
    highest = emit.op("Max", *dict.fromkeys(levels))
    return emit.op("Greater", highest, emit.constant(FULL - 0.5, np.float32))


def _redo_misfits(
    emit: Emitter,
    segment: Segment,
    fast: list[ir.Value],
    misfits: ir.Value,
    emit_in_float: EmitInFloat,
) -> None:
    """The fallback computes only the rows that need it."""
    fallback = segment.copy
    readers = {name_of(value): list(value.uses()) for value in fallback.inputs}
    _read_outer_values(emit, fallback)
    flat = emit.constant([-1], np.int64)
    with emit.inside(fallback, at_start=True):
        rows = emit.op("Reshape", emit.op("NonZero", emit.op("Reshape", misfits, flat)), flat)
        for name in segment.batch_inputs:
            chosen = emit.op("Gather", emit.value(name), rows)
            chosen.name = name  # It hides the whole batch from the nodes that are emitted next.
            for node, position in readers[name]:
                node.replace_input_with(position, chosen)
    with emit.inside(fallback):
        emit_in_float(fallback)
    with emit.inside(fallback):
        places = emit.op("Reshape", rows, emit.constant([-1, 1], np.int64))
        for number, slow in enumerate(fallback.outputs):
            fallback.outputs[number] = emit.op("ScatterND", fast[number], places, slow)


def _redo_batch(
    emit: Emitter,
    fallback: ir.Graph,
    fast: list[ir.Value],
    levels: dict[ir.Node, list[ir.Value]],
    emit_in_float: EmitInFloat,
) -> None:
    """The fallback computes all rows, and the misfits take their results from it.

    Each output follows only the checks before it, since it may have one row for the whole batch.
    """
    own_levels = []
    caches = set()
    for number, value in enumerate(fallback.outputs):
        producer = value.producer()
        assert producer is not None
        before = ancestors([producer])
        own_levels.append([level for node in fallback if node in before for level in levels[node]])
        if producer.op_type == "Attention" and value.index() == 1:
            caches.add(number)
    _read_outer_values(emit, fallback)
    with emit.inside(fallback):
        emit_in_float(fallback)
    with emit.inside(fallback):
        for number, slow in enumerate(fallback.outputs):
            misfits = _misfits(emit, own_levels[number])
            if number in caches:  # Its axes are [2, rows, heads, tokens, channels].
                misfits = emit.op("Reshape", misfits, emit.constant([-1, 1, 1, 1], np.int64))
            fallback.outputs[number] = emit.op("Where", misfits, slow, fast[number])


def _read_outer_values(emit: Emitter, fallback: ir.Graph) -> None:
    """A branch has no inputs or weights of its own. It reads those of the graph around it."""
    for value in (*fallback.inputs, *fallback.initializers.values()):
        value.replace_all_uses_with(emit.value(name_of(value)))
    fallback.inputs.clear()
    fallback.initializers.clear()


def _rename(emit: Emitter, fallback: ir.Graph) -> None:
    """Its nodes and values still have the names of those that they were copied from."""
    fallback.name = emit.name("fallback")
    for graph in all_graphs(fallback):
        for item in (*graph, *(value for value in defined_values(graph) if value.producer())):
            item.name = emit.name("f")


def _hand_on(emit: Emitter, graph: ir.Graph, old: list[ir.Value], new: list[ir.Value]) -> None:
    """Give the new values to all readers of the old ones, but for those that they come from."""
    makers = ancestors(node for node in (value.producer() for value in new) if node is not None)
    keep_the_old = {inner for node in makers if node.graph is graph for inner in with_nested(node)}
    for before, after in zip(old, new, strict=True):
        uses = [(node, position) for node, position in before.uses() if node in keep_the_old]
        replace_value(before, after)
        before.name = emit.name("unchecked")
        for node, position in uses:
            node.replace_input_with(position, before)
    graph.sort()
