"""Unique names for nodes and values, and the PyTorch module that a node came from."""

import ast
import re

import onnx_ir as ir

from onnx_quant_prep.model.walk import all_graphs, all_nodes, defined_values, name_of


def fresh(stem: str, taken: set[str]) -> str:
    """A name that is not in `taken`, and now is."""
    name = stem
    count = 0
    while name in taken:
        count += 1
        name = f"{stem}_{count}"
    taken.add(name)
    return name


def values_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    return {name_of(value): value for each in all_graphs(graph) for value in defined_values(each)}


def names_in_use(graph: ir.Graph) -> set[str]:
    return {*values_by_name(graph), *map(name_of, all_nodes(graph))}


def make_names_unique(graph: ir.Graph) -> None:
    """Name the unnamed nodes and rename repeats. The same graph always gets the same names."""
    nodes = list(all_nodes(graph))
    taken = set(map(name_of, nodes))
    seen = {""}
    for position, node in enumerate(nodes):
        if name_of(node) in seen:
            node.name = fresh(node.name or f"{node.op_type}_{position}", taken)
        seen.add(name_of(node))

    taken = set(values_by_name(graph))
    seen = set()
    for value in (value for each in all_graphs(graph) for value in defined_values(each)):
        if value.name in seen:
            value.name = fresh(name_of(value), taken)
        seen.add(name_of(value))


def module_path(node: ir.Node) -> str:
    """A path such as `encoder.layer.0.output.dense`, or "" where the export kept none."""
    after = node.successors()
    adds_bias = node.op_type == "MatMul" and [each.op_type for each in after] == ["Add"]
    return (
        # A Conv that the exporter merged with its BatchNorm carries the BatchNorm's metadata.
        (_from_parameter(node) if node.op_type == "Conv" else "")
        or _from_metadata(node)
        or _from_scoped_name(name_of(node))
        or _from_parameter(node)
        # An exporter that transposes a Linear's weight renames it, but not the bias after it.
        or (_from_parameter(after[0]) if adds_bias else "")
    )


def _from_metadata(node: ir.Node) -> str:
    """The `torch.export` exporter lists the enclosing modules, then the operator."""
    try:
        return str(ast.literal_eval(node.metadata_props["pkg.torch.onnx.name_scopes"])[-2])
    except (ValueError, SyntaxError, LookupError, TypeError):
        return ""


def _from_scoped_name(name: str) -> str:
    """The TorchScript exporter writes `/layer1/layer1.0/conv/Conv` for `layer1.0.conv`."""
    parts: list[str] = []
    for scope in name.split("/")[1:-1] if name.startswith("/") else []:
        if parts and scope.startswith(parts[-1] + "."):
            parts.pop()
        parts.append(scope)
    return ".".join(parts)


def _from_parameter(node: ir.Node) -> str:
    names = (name_of(value) for value in node.inputs if value is not None)
    matches = (re.fullmatch(r"(.+)\.(?:weight|bias)", name) for name in names)
    return next((match[1] for match in matches if match), "")
