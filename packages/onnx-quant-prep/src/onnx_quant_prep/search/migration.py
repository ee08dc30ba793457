"""Carrying a recipe's decisions over from a version whose models did not look after each row."""

from dataclasses import replace

from onnx_quant_prep.rewrite.scheme import OutputFormat, Plan, Scheme
from onnx_quant_prep.select.candidates import Candidates
from onnx_quant_prep.select.nodes import QuantizableNode

MIGRATED = (
    "The recipe is of an earlier version, and its model was given today's checks of each row. "
    "Those take time, and can make static Convs slower than float. Search again for speed."
)


def migrate(
    plan: Plan, earlier: OutputFormat, current: OutputFormat, candidates: Candidates
) -> Plan:
    """No input is rounded more coarsely than it was, so this needs no samples."""
    nodes = {node.name: node for node in candidates.nodes}
    migrated = dict(plan)
    for name in plan.keys() & nodes.keys():
        node = nodes[name]
        scheme = plan[name]
        has_fixed_grid = scheme.mode == "static" and current.format != "qdq"
        shared_a_grid = earlier.depends_on_batch(scheme) and not earlier.batch_independent
        must_part = shared_a_grid and current.batch_independent
        if node.kind == "matmul" and (has_fixed_grid or must_part):
            migrated[name] = replace(scheme, mode="per-row", input_range=None, own_zero_point=True)
        elif must_part:
            migrated[name] = _weight_only(node, scheme)
    return migrated


def _weight_only(node: QuantizableNode, scheme: Scheme) -> Scheme:
    """For a node that has no integer form with a grid for each row."""
    if node.groups > 1:  # Each group's weights would need divisors of their own.
        return Scheme("weight-only")
    return replace(scheme, mode="weight-only")
