"""Finds out whether operations in place can simply be read as their functional twins."""

from __future__ import annotations

import copy
import operator
import warnings
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from ..compat.torch_internals import pytree, schema_of, storage_of
from ..errors import StateError

# These may return their input or a view of it, though their schemas do not say so.
_QUIET_VIEWS = frozenset(
    """
    dropout feature_dropout alpha_dropout feature_alpha_dropout type_as einsum atleast_1d
    atleast_2d atleast_3d broadcast_tensors meshgrid sum_to_size _unsafe_view unsafe_split
    unsafe_chunk unsafe_split_with_sizes cartesian_prod
    """.split()  # noqa: SIM905
)


def writes(node: Node) -> bool:
    schema = schema_of(node.target)
    return schema is not None and bool(schema.is_mutable)


def functional_twin(target: Any) -> Any:
    """`aten.add.Tensor` for `aten.add_.Tensor`; None where there is no such operator."""
    schema = schema_of(target)
    name = schema.name.split("::")[1]
    if target.namespace != "aten" or torch.Tag.inplace_view in target.tags:
        return None
    plain = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, plain, None)
    wanted = [(formal.name, str(formal.type)) for formal in schema.arguments]
    for overload in packet.overloads() if packet is not None and plain != name else ():
        twin = getattr(packet, overload)
        formals = [(formal.name, str(formal.type)) for formal in schema_of(twin).arguments]
        if formals == wanted and not schema_of(twin).is_mutable:
            return twin
    return None


def needs_functionalization(graph: Graph) -> bool:
    """Whether any write can be seen other than through the node that makes it.

    PyTorch's functionalization handles every case, but it traces the whole model again.
    """
    order = {node: index for index, node in enumerate(graph.nodes)}
    if not any(writes(node) for node in order):
        return False
    groups: dict[object, set[Node]] = {}
    for node in order:
        keys = [node, *_aliased_inputs(node), *_storages(node)]
        merged = {node}.union(*(groups.get(key, ()) for key in keys))
        groups.update(dict.fromkeys([*keys, *merged], merged))
    for node in filter(writes, order):
        if functional_twin(node.target) is None:
            return True
        for alias in groups[node]:
            if alias.op != "call_function":
                return True
            if order[alias] < order[node] and any(order[u] > order[node] for u in alias.users):
                return True
    return False


def functionalized(exported: ExportedProgram) -> ExportedProgram:
    """A new program without writes, by PyTorch's functionalization.

    That takes dropout and einsum for copies, and would lose a write to a view that they return.
    """
    aten = torch.ops.aten
    graph = copy.deepcopy(exported.graph)
    table: dict[Any, Any] = {}
    for node, original in zip(graph.nodes, exported.graph.nodes, strict=True):
        node.name = original.name  # Copying changes names such as `input`.
        if node.target is aten.dropout.default:
            node.target = aten.alias.default
            node.args = node.args[:1]
            node.kwargs = {}
        elif node.target is aten.einsum.default and not table:
            table[node.target] = torch.export.default_decompositions()[node.target]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch's, about its own code.
            functional: ExportedProgram = ExportedProgram(
                exported.graph_module,
                graph,
                exported.graph_signature,
                exported.state_dict,
                exported.range_constraints,
                exported.module_call_graph,
                constants=exported.constants,
                verifiers=exported.verifiers,
            ).run_decompositions(table)
    except (RuntimeError, AssertionError) as error:
        raise StateError(
            f"The model writes in place in a way that cannot be traced: {error}. An engine keeps "
            "no state between calls, so pass any state in and return it."
        ) from error
    return functional


def make_functional(graph: Graph) -> None:
    """Replace each operation in place, in a graph that needs no functionalization."""
    for node in filter(writes, graph.nodes):
        node.target = functional_twin(node.target) or node.target


def _aliased_inputs(node: Node) -> list[Node]:
    if node.op != "call_function":
        return []
    schema = schema_of(node.target)
    if schema is None:
        return node.all_input_nodes if node.target is operator.getitem else []
    if schema.name.split("::")[1] in _QUIET_VIEWS:
        return node.all_input_nodes
    return node.all_input_nodes[:1] if any(r.alias_info for r in schema.returns) else []


def _storages(node: Node) -> list[int]:
    leaves = pytree.tree_leaves(node.meta.get("val")) if node.op != "output" else []
    found = (storage_of(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor))
    return [storage for storage in found if storage is not None]
