"""Private parts of TensorFlow's graphs: the functions that a graph calls."""

import copy
from typing import Any

from tensorflow.python.eager.polymorphic_function import (
    atomic_function,
    concrete_function,
    polymorphic_function,
)

Function = polymorphic_function.Function  # The class of what `tf.function` returns.
ConcreteFunction = concrete_function.ConcreteFunction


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
