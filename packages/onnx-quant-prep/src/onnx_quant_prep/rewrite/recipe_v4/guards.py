"""Checking each row where it enters the static nodes.

The integer form computes a row that does not fit again in float. The QDQ form answers it with NaN.
"""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.model.naming import values_by_name
from onnx_quant_prep.model.walk import name_of
from onnx_quant_prep.rewrite.emitter import Emitter
from onnx_quant_prep.rewrite.fallback import branch, hand_on, read_outer_values, rename
from onnx_quant_prep.rewrite.recipe_v4.row_axes import (
    Marks,
    permuted,
    swap_to_front,
    trace_rows,
    traced_again,
)
from onnx_quant_prep.rewrite.recipe_v4.spans import Span
from onnx_quant_prep.rewrite.rounding import unsigned_grid
from onnx_quant_prep.rewrite.scheme import Plan, Scheme
from onnx_quant_prep.select.nodes import QuantizableNode

# NaN is worse than a few clipped values, so a QDQ row may reach this many times the grid's end.
_QDQ_REACH = 1.5
_INT64 = ir.DataType.INT64.value


def add_fallback(
    emit: Emitter, span: Span, plan: Plan, emit_without_grids: Callable[[ir.Graph], None]
) -> None:
    """An If hands on the span's exits, with float rows in place of those that do not fit."""
    fast = list(map(emit.value, span.exits))
    with emit.inside(span.graph):
        misfits = []
        for node in span.entrances:
            step, zero = unsigned_grid(plan[node.name])
            low, high = step * (np.array([-0.5, 255.5]) - zero)
            misfits.append(_misfits(emit, node, plan[node.name], low, high))
        any_misfit = emit.op("Cast", _count(emit, misfits), to=ir.DataType.BOOL.value)

        fallback = span.copy
        in_order = span.regroups_in_order
        read_outer_values(emit, fallback)
        with emit.inside(fallback):
            emit_without_grids(fallback)
        with emit.inside(fallback):
            for number, has_rows in enumerate(span.exits.values()):
                if has_rows:
                    slow = fallback.outputs[number]
                    own = _regrouped(emit, misfits, _length(emit, slow)) if in_order else misfits
                    fallback.outputs[number] = _by_row(emit, own, fast[number], slow)
        rename(emit, fallback)
        unchanged = branch(emit, lambda: [emit.op("Identity", value) for value in fast])
        merged = emit.choice(any_misfit, fallback, unchanged)
    hand_on(emit, span.graph, fast, merged)


def prepare_refusal(span: Span) -> Callable[[Emitter, Plan], None]:
    """The rows are traced through the float graph, so this comes before any node is emitted."""
    rows = trace_rows(span.graph)
    values = values_by_name(span.graph)
    outlets = {name: name_of(traced_again(values[name], rows)) for name in span.exits}
    return partial(_add_refusal, span, rows, outlets)


def _add_refusal(
    span: Span, rows: dict[str, Marks | None], outlets: dict[str, str], emit: Emitter, plan: Plan
) -> None:
    """Add NaN to the misfits' rows of the span's exits. Tokens and the like always fit."""
    entrances = [node for node in span.entrances if emit.flow.of([node.input])]
    if not entrances:
        return
    # An exit with rows is sure to be a float.
    with_rows = [name for name, has_rows in span.exits.items() if has_rows]
    names = list(dict.fromkeys(outlets[name] for name in with_rows)) or list(span.exits)
    exits = list(map(emit.value, names))
    with emit.inside(span.graph):
        misfits = []
        for node in entrances:
            low, high = plan[node.name].input_range or (0, 0)
            reach = _QDQ_REACH * max(-low, high)
            marks = rows.get(node.input)
            if node.input_permutation:
                marks = permuted(marks, node.input_permutation)
            misfits.append(_misfits(emit, node, plan[node.name], -reach, reach, marks))
        refused = []
        for name in names:
            marks = rows.get(name) if with_rows else None
            value = _rows_first(emit, emit.value(name), marks)
            count = _count(emit, misfits)
            if with_rows:
                counts = [_stretched(emit, each, _length(emit, value)) for each in misfits]
                count = reduce(partial(emit.op, "Add"), counts)
            is_misfit = emit.op("Cast", count, to=ir.DataType.BOOL.value)
            terms = emit.constant(np.nan, np.float32), emit.constant(0, np.float32)
            term = emit.to_node_type(entrances[0], emit.op("Where", is_misfit, *terms))
            # With the axes reversed, the rows come last, and a vector broadcasts along them.
            value = emit.op("Transpose", emit.op("Add", emit.op("Transpose", value), term))
            refused.append(_rows_first(emit, value, marks))
    hand_on(emit, span.graph, exits, refused)


def _misfits(
    emit: Emitter,
    node: QuantizableNode,
    scheme: Scheme,
    low: float,
    high: float,
    marks: Marks | None = None,
) -> ir.Value:
    """For each row of the node's input, 0 if it lies between the bounds, and otherwise 1."""
    value = emit.smoothed(node, emit.channels_in_place(node), scheme)
    rows = emit.op("Flatten", _rows_first(emit, value, marks), axis=1)
    # ReduceMax and ReduceMin pass over NaN. The mean does not, and NaN fails every comparison.
    highest = emit.op("Max", *(emit.reduce_last(op, rows) for op in ("ReduceMax", "ReduceMean")))
    below = emit.op("Less", highest, emit.constant(high, np.float32))
    above = emit.op("Greater", emit.reduce_last("ReduceMin", rows), emit.constant(low, np.float32))
    misfits = emit.op("Cast", emit.op("Not", emit.op("And", below, above)), to=_INT64)
    return emit.op("Reshape", misfits, emit.constant([-1], np.int64))


def _rows_first(emit: Emitter, value: ir.Value, marks: Marks | None) -> ir.Value:
    swap = swap_to_front(marks)
    return value if swap is None else emit.op("Transpose", value, perm=swap)


def _count(emit: Emitter, misfits: list[ir.Value]) -> ir.Value:
    return emit.op("ReduceSum", emit.op("Concat", *misfits, axis=0), keepdims=0)


def _length(emit: Emitter, value: ir.Value) -> ir.Value:
    return emit.op("Gather", emit.op("Shape", value), emit.constant(0, np.int64))


def _positions(emit: Emitter, length: ir.Value) -> ir.Value:
    return emit.op("Range", emit.constant(0, np.int64), length, emit.constant(1, np.int64))


def _stretched(emit: Emitter, misfits: ir.Value, length: ir.Value) -> ir.Value:
    """A row may have become several, as a clip becomes its frames, or several may have joined."""
    one = emit.constant(1, np.int64)
    column = emit.constant([-1, 1], np.int64)
    at_least_one = emit.op("Max", length, one)
    scaled = emit.op("Mul", _positions(emit, length), _length(emit, misfits))
    starts = emit.op("Reshape", emit.op("Div", scaled, at_least_one), column)
    joined = emit.op("Max", emit.op("Div", _length(emit, misfits), at_least_one), one)
    groups = emit.op("Gather", misfits, emit.op("Add", starts, _positions(emit, joined)))
    worst = emit.reduce_last("ReduceMax", emit.to_float32(groups))
    return emit.op("Reshape", worst, emit.constant([-1], np.int64))


def _regrouped(emit: Emitter, misfits: list[ir.Value], length: ir.Value) -> list[ir.Value]:
    """For so many rows. Unless one count divides the other, every row counts as a misfit."""
    regrouped = []
    one = emit.constant(1, np.int64)
    for each in misfits:
        counts = [emit.op("Max", count, one) for count in (_length(emit, each), length)]
        rest = emit.op("Mul", emit.op("Mod", *counts), emit.op("Mod", *reversed(counts)))
        regrouped.append(
            emit.op("Add", emit.op("Cast", _stretched(emit, each, length), to=_INT64), rest)
        )
    return regrouped


def _by_row(emit: Emitter, misfits: list[ir.Value], fast: ir.Value, slow: ir.Value) -> ir.Value:
    """The rows that fit keep their result. If the rows do not pair up, all take the fallback's."""
    length = _length(emit, slow)
    are_equal = [emit.op("Equal", _length(emit, each), length) for each in (fast, *misfits)]

    def picked() -> list[ir.Value]:
        count = reduce(partial(emit.op, "Add"), misfits)
        offsets = emit.op("Mul", emit.op("Sign", count), length)
        positions = emit.op("Add", _positions(emit, length), offsets)
        return [emit.op("Gather", emit.op("Concat", fast, slow, axis=0), positions)]

    rows_pair_up = reduce(partial(emit.op, "And"), are_equal)
    whole = branch(emit, lambda: [emit.op("Identity", slow)])
    return emit.choice(rows_pair_up, branch(emit, picked), whole)[0]
