"""Which axis of a value holds the batch's rows. PyTorch's attention, for one, puts time first."""

from collections.abc import Sequence

import onnx_ir as ir

from onnx_quant_prep.model.walk import attribute, is_op, name_of, reads, reads_only_shape
from onnx_quant_prep.simplify.axes import ELEMENTWISE

# The place of the rows, as a mark on each axis. For the first axis, the rank need not be known.
Marks = tuple[bool, ...]
FIRST: Marks = (True,)


def trace_rows(graph: ir.Graph) -> dict[str, Marks | None]:
    """For each value that comes from an input, by name. None says that the trace was lost."""
    rows: dict[str, Marks | None] = dict.fromkeys(map(name_of, graph.inputs), FIRST)
    for node in (each for each in graph if not reads_only_shape(each)):
        if before := [rows[name] for name in map(name_of, reads(node)) if name in rows]:
            rows |= dict.fromkeys(map(name_of, node.outputs), _after(node, before))
    return rows


def _after(node: ir.Node, before: list[Marks | None]) -> Marks | None:
    if is_op(node, *ELEMENTWISE):
        return next(filter(None, before), None)
    if is_op(node, "Transpose"):
        return permuted(before[0], attribute(node, "perm", []))
    if is_op(node, "LayerNormalization", "MatMul") and len(before) == 1:
        return before[0]
    stay_first = set(before) == {FIRST} and not is_op(node, "Squeeze", "Unsqueeze")
    return FIRST if stay_first else None


def permuted(marks: Marks | None, permutation: Sequence[int]) -> Marks | None:
    if marks is None or marks.index(True) not in permutation:
        return None
    after = tuple(axis == marks.index(True) for axis in permutation)
    return FIRST if after[0] else after


def swap_to_front(marks: Marks | None) -> list[int] | None:
    """The permutation that puts the rows first, and back again. Channels are never the rows."""
    if marks is None or marks[-1]:
        return None
    axis = marks.index(True)
    return [{0: axis, axis: 0}.get(each, each) for each in range(len(marks))]


def traced_again(value: ir.Value, rows: dict[str, Marks | None]) -> ir.Value:
    """The value, or a later one that alone carries it on and whose rows can be told."""
    later = value
    while rows.get(name_of(later)) is None:
        readers = [node for node in later.consumers() if not reads_only_shape(node)]
        if len(readers) != 1 or later.is_graph_output() or readers[0].graph is not value.graph:
            return value
        if not is_op(readers[0], "Add", "Reshape", "Transpose"):
            return value
        later = readers[0].outputs[0]
    return later
