"""Computing ahead of time what a model derives from its weights alone.

Exporters leave this to the runtime: a weight split in three, normalized, or reduced to its row
norms. Until it is done, the nodes that use the result have no weight to quantize.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.errors import InputError
from onnx_quant_prep.model.constants import source
from onnx_quant_prep.model.model import Model, is_weight
from onnx_quant_prep.model.walk import all_graphs, bodies, name_of, reads, replace_value
from onnx_quant_prep.runtime.session import Session

_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
# Folding may grow the weights that it touches by this much, as row norms beside a matrix do.
_MOST_GROWTH = 1.25


@dataclass
class _Family:
    """Weights, and the values derived from them that the rest of the model reads."""

    weights: set[ir.Value]
    values: set[ir.Value]


def fold_weights(model: Model) -> Model:
    """Fold in place, wherever the results take little more room than their sources."""
    graphs = all_graphs(model.graph)
    origins = {
        value: {value} if is_weight(value.const_value) else set()
        for graph in graphs
        for value in graph.initializers.values()
    }
    used = {value for graph in graphs for value in graph.outputs}
    pure = []
    for node in model.graph.all_nodes():
        if _is_pure(node) and all(value in origins for value in reads(node)):
            sources = set[ir.Value]().union(*(origins[value] for value in reads(node)))
            origins |= dict.fromkeys(node.outputs, sources)
            pure.append(node)
        else:
            used.update(value for value in node.inputs if value is not None)

    families: list[_Family] = []
    for value in sorted((value for value in used if origins.get(value)), key=name_of):
        merged = _Family(set(origins[value]), {value})
        for family in [each for each in families if each.weights & merged.weights]:
            families.remove(family)
            merged = _Family(merged.weights | family.weights, merged.values | family.values)
        families.append(merged)
    for family in families:
        _fold(model, pure, family)
    return model.pruned()


def _is_pure(node: ir.Node) -> bool:
    return not node.domain and not bodies(node) and not node.op_type.startswith(_RANDOM)


def _fold(model: Model, pure: list[ir.Node], family: _Family) -> None:
    computed = sorted((value for value in family.values if source(value) is None), key=name_of)
    if not computed or any(value.is_graph_output() for value in computed):
        return
    needed = set(computed)
    nodes = list[ir.Node]()
    for node in reversed(pure):
        if not needed.isdisjoint(node.outputs):
            needed.update(reads(node))
            nodes.insert(0, node)
    try:
        results = Session(model.extract(nodes, computed)).run({})
    except InputError:  # If the model itself is at fault, running it will say so.
        return
    if not all(isinstance(r, np.ndarray) and r.dtype.kind in "biuf" for r in results.values()):
        return
    kept = family.weights.intersection(map(source, family.values))
    after = sum(array.nbytes for array in results.values()) + _bytes(kept)
    if after > _MOST_GROWTH * _bytes(family.weights):
        return
    for value in computed:
        folded = ir.Value(const_value=ir.Tensor(results[name_of(value)]))
        replace_value(value, folded)
        model.graph.register_initializer(folded)


def _bytes(weights: set[ir.Value]) -> int:
    return sum(value.const_value.nbytes for value in weights if value.const_value is not None)
