"""Traversal of a graph and the bodies of its control-flow nodes."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

import onnx_ir as ir


def bodies(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for entry in node.attributes.values():
        if entry.type == ir.AttributeType.GRAPH:
            found.append(entry.as_graph())
        elif entry.type == ir.AttributeType.GRAPHS:
            found += entry.as_graphs()
    return found


def all_graphs(graph: ir.Graph) -> list[ir.Graph]:
    return [graph, *graph.subgraphs()]


def all_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """A graph's own nodes come before those of its bodies. Generated names count in this order."""
    for each in all_graphs(graph):
        yield from each


def with_nested(node: ir.Node) -> list[ir.Node]:
    """The node and all that its bodies hold."""
    return [node, *(inner for body in bodies(node) for inner in body.all_nodes())]


def defined_values(graph: ir.Graph) -> list[ir.Value]:
    """The values that this graph itself defines, each once."""
    outputs = (value for node in graph for value in node.outputs if value.name)
    return list(dict.fromkeys([*graph.inputs, *graph.initializers.values(), *outputs]))


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the outer values that its bodies capture."""
    values = [value for value in node.inputs if value is not None]
    for body in bodies(node):
        values += [value for inner in body for value in reads(inner) if value.graph is not body]
    return list(dict.fromkeys(values))


def ancestors(nodes: Iterable[ir.Node], within: Container[ir.Node] | None = None) -> set[ir.Node]:
    """The nodes and all that they depend on, through the nodes `within` if those are given."""
    found = set[ir.Node]()
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node not in found and (within is None or node in within):
            found.add(node)
            producers = (value.producer() for value in reads(node))
            waiting += [each for each in producers if each is not None]
    return found


def operand(node: ir.Node, position: int) -> ir.Value:
    """An input that the operator requires."""
    value = node.inputs[position]
    assert value is not None
    return value


def optional_operand(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def only_consumer(value: ir.Value) -> ir.Node | None:
    consumers = value.consumers()
    return consumers[0] if len(consumers) == 1 and not value.is_graph_output() else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def is_op(node: ir.Node, *op_types: str) -> bool:
    """Whether the node is one of these operators of standard ONNX."""
    return node.op_type in op_types and not node.domain


def reads_only_shape(node: ir.Node) -> bool:
    """Whether the node's result is the same for any values of its input."""
    return is_op(node, "Shape", "Size")


def name_of(item: ir.Node | ir.Value) -> str:
    return item.name or ""


def replace_value(old: ir.Value, new: ir.Value) -> None:
    """Give `new` the name, the readers and the place among the outputs that `old` had."""
    name = old.name
    old.name = f"{old.name}/replaced"
    new.name = name
    if old.is_graph_output():
        new.type = old.type
        new.shape = old.shape
        new.doc_string = old.doc_string
        new.metadata_props.update(old.metadata_props)
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def prune(graph: ir.Graph) -> None:
    """Drop the nodes and constants that no output depends on."""
    for node in reversed(graph):
        if any(value.uses() or value.is_graph_output() for value in node.outputs):
            for body in bodies(node):
                prune(body)
        else:
            # onnx-ir's own pass leaves a removed node's bodies reading outer values.
            for each in with_nested(node):
                for position in range(len(each.inputs)):
                    each.replace_input_with(position, None)
            graph.remove(node)
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
            del graph.initializers[name]
