"""Private parts of TensorFlow's graphs: the functions that a graph or a dataset calls."""

import copy
from typing import Any

from tensorflow.python.data.ops import dataset_ops, iterator_ops, structured_function
from tensorflow.python.eager.polymorphic_function import (
    atomic_function,
    concrete_function,
    polymorphic_function,
)

Function = polymorphic_function.Function  # The class of what `tf.function` returns.
ConcreteFunction = concrete_function.ConcreteFunction
# Classes, each with the name of one of its methods.
BEGIN_ITERATING = dataset_ops.DatasetV2, "_apply_debug_options"  # Each new iterator calls it.
NEXT_ELEMENT = iterator_ops.OwnedIterator, "_next_internal"


def dataset_of(holder: Any) -> Any:
    """Takes a dataset or an iterator. None for an iterator that was made from its handle."""
    is_dataset = isinstance(holder, dataset_ops.DatasetV2)
    return holder if is_dataset else getattr(holder, "_dataset", None)


def pipeline_functions(dataset: Any) -> list[Any]:
    """The functions of `map`, `filter` and the like. Each has its trace as `function`."""
    stages = {id(dataset): dataset}
    waiting = [dataset]
    while waiting:
        earlier = {id(each): each for each in waiting.pop()._inputs() if id(each) not in stages}
        stages |= earlier
        waiting += earlier.values()
    return [each for stage in stages.values() for each in stage._functions()]


def trace_again(pipeline_function: Any) -> None:
    structured_function.StructuredFunctionWrapper(
        pipeline_function._func,
        "tap",
        input_structure=pipeline_function._input_structure,
        add_to_graph=False,
    )


def operation_names(concrete: Any) -> list[str]:
    """With those in the functions that it calls."""
    called = (each.cached_definition for each in functions_of(concrete.graph).values())
    nodes = [*concrete.graph.get_operations(), *(node for each in called for node in each.node_def)]
    return [node.name for node in nodes]


def untraced_copy(function: Any) -> Any:
    return function._clone(None)


def functions_of(graph: Any) -> dict[str, Any]:
    """By name, with the functions that those call in turn."""
    return dict(graph._functions)


def copy_of_definition(function: Any) -> Any:
    return copy.deepcopy(function.cached_definition)


def add_function(graph: Any, definition: Any, like: Any) -> None:
    graph._add_function(atomic_function.from_function_def(definition, like.function_type))


def set_attribute(operation: Any, name: str, value: Any) -> None:
    operation._set_attr(name, value)
