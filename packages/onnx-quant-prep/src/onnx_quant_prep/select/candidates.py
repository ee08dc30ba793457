"""Finding every node with a weight, as a candidate for quantization or with a reason why not."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.model.constants import VIEWS, source, stored
from onnx_quant_prep.model.model import Model, is_weight
from onnx_quant_prep.model.walk import (
    all_nodes,
    bodies,
    is_op,
    name_of,
    reads_only_shape,
    with_nested,
)
from onnx_quant_prep.select.describing import Describer, NotQuantizable
from onnx_quant_prep.select.nodes import QuantizableNode, WeightGroup
from onnx_quant_prep.select.selection import Selection

_ALWAYS_LISTED = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "GRU", "LSTM", "RNN")
# A vector is a bias or a norm's gain, and counts as a weight only from this size.
_LARGE_VECTOR_BYTES = 2**16


@dataclass
class Skipped:
    node: ir.Node
    reason: str


@dataclass
class Candidates:
    """Every weighted node of a model is in one of the two lists."""

    groups: list[WeightGroup]
    skipped: list[Skipped]

    @property
    def nodes(self) -> list[QuantizableNode]:
        return [node for group in self.groups for node in group]

    def without(self, reasons: dict[WeightGroup, str]) -> "Candidates":
        skipped = [Skipped(n.node, reason) for group, reason in reasons.items() for n in group]
        groups = [group for group in self.groups if group not in reasons]
        return Candidates(groups, self.skipped + skipped)


def find_candidates(model: Model, selection: Selection | None = None) -> Candidates:
    selection = selection or Selection(None, set())
    describer = Describer(model, selection.exclude)
    out_of_reach = {
        inner: node.op_type
        for node in all_nodes(model.graph)
        if not is_op(node, "If", "Loop")
        for inner in with_nested(node)[1:]
    }
    by_source: dict[str, list[QuantizableNode]] = defaultdict(list)
    skipped = []
    absorbed = set[ir.Node]()
    for node in filter(_is_weighted, all_nodes(model.graph)):
        if node in absorbed:
            continue
        try:
            if node in out_of_reach:
                raise NotQuantizable(f"is inside a {out_of_reach[node]} body")
            found = describer.describe(node)
            absorbed.update(found.absorbed)
            _check(found, selection)
            by_source[found.source].append(found)
        except NotQuantizable as reason:
            skipped.append(Skipped(node, str(reason)))
    candidates = Candidates(list(map(tuple, by_source.values())), skipped)
    problems = {group: _storage_problem(group) for group in candidates.groups}
    return candidates.without({group: problem for group, problem in problems.items() if problem})


def _is_weighted(node: ir.Node) -> bool:
    if is_op(node, *_ALWAYS_LISTED):
        return True
    if bodies(node) or reads_only_shape(node) or source(node.outputs[0]) is not None:
        return False
    tensors = [stored(origin) for origin in map(source, node.inputs) if origin is not None]
    for tensor in (each for each in tensors if each is not None and each.dtype.is_floating_point()):
        is_matrix = sum(length > 1 for length in tensor.shape.numpy()) > 1
        if is_matrix and (is_weight(tensor) or is_op(node, "Gather")):
            return True
        if tensor.nbytes >= _LARGE_VECTOR_BYTES:
            return True
    return False


def _check(found: QuantizableNode, selection: Selection) -> None:
    if found.name in selection.exclude:
        raise NotQuantizable("excluded by your selection")
    if not selection.allows(found.name):
        raise NotQuantizable("not included in your selection")
    if found.weight.dtype not in (np.float32, np.float16):
        raise NotQuantizable(f"its weight is {found.weight.dtype.name}, not float32 or float16")
    second = None if found.recurrence is None else found.recurrence.weight
    numbers = [each for each in (found.weight, found.gain, found.bias, second) if each is not None]
    if not all(each.size and np.isfinite([each.min(), each.max()]).all() for each in numbers):
        raise NotQuantizable("its weight is empty or holds NaN or infinity")


def _storage_problem(group: WeightGroup) -> str | None:
    """Why quantizing these nodes, which share a weight, would not shrink the file."""
    origin = source(group[0].node.inputs[group[0].weight_position])
    assert origin is not None
    own = {each.node for each in group}
    views = [origin]
    for view in views:
        if view.is_graph_output():
            return "its weight is also an output"
        for node in view.consumers():
            if is_op(node, *VIEWS) and source(node.outputs[0]) is origin:
                views.append(node.outputs[0])
            elif node not in own:
                return f"shares its weight with {name_of(node)}, which needs it in float"
    if group[0].weight.size + sum(each.overhead_bytes for each in group) >= group[0].stored_bytes:
        return "its weight is too small: the scales would outweigh the saving"
    return None
