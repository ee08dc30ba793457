"""Converts nodes one by one: by the user's converter, by folding, by ours, or by decomposition."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .. import converters, registry  # noqa: F401  (importing the converters fills their table)
from ..builder.net import Net
from ..builder.value import Value
from ..converters.table import BUILTINS
from ..errors import ConversionError, FxTrtError, UnsupportedError
from ..library import has_type, take_errors
from ..torch_internals import pytree
from ..tracing.profile import Profile
from ..tracing.program import example_of
from ..tracing.source import name_of, place_of
from ..tracing.user_calls import UserCall
from . import calling, folding
from .decomposition import decompose

_MAX_DEPTH = 12
_MAX_RANK = 8


class Interpreter:
    def __init__(self, net: Net, profile: Profile, depth: int = 0) -> None:
        self.net, self._profile, self._depth = net, profile, depth
        self.values: dict[Node, Any] = {}
        """For each node a `Value`, a number, or a list of them."""

    def set_constant(self, node: Node, constant: Any) -> None:
        is_tensor = isinstance(constant, torch.Tensor)
        self.values[node] = self.net.value(constant) if is_tensor else constant

    def convert(self, node: Node) -> None:
        """Add the layers of one node. Raises `UnsupportedError` with the bare reason to refuse."""
        first = self.net.definition.num_layers
        take_errors()
        try:
            self._step(node)
        except (UnsupportedError, NotImplementedError) as refusal:
            raise UnsupportedError(str(refusal) or "The converter refused.") from refusal
        except Exception as error:
            if isinstance(error, ConversionError) and not _has_user_converter(node):
                raise UnsupportedError(_mixed_types(node) + str(error)) from error
            kind = "" if isinstance(error, FxTrtError) else f"{type(error).__name__}: "
            raise ConversionError(
                f"Converting {place_of(node)} failed: {kind}{error} {take_errors()}".strip()
            ) from error
        for index in range(first, self.net.definition.num_layers):
            layer = self.net.definition.get_layer(index)
            if layer.name.startswith("(Unnamed"):
                layer.name = f"{node.name}:{index}"

    def _step(self, node: Node) -> None:
        args, kwargs = map_arg((node.args, node.kwargs), self.values.__getitem__)
        self.values[node] = self._result(node, args, dict(kwargs))

    def _result(self, node: Node, args: Any, kwargs: dict[str, Any]) -> Any:
        if node.target is operator.getitem:
            return args[0][args[1]]
        if not all(map(self._profile.covers, _fakes([node, *node.all_input_nodes]))):
            raise UnsupportedError(
                "A size or number here depends on the values in a tensor, so no optimization "
                "profile can bound it."
            )
        if _has_user_converter(node):
            return calling.call_user(self.net, node, args, kwargs)
        folded = folding.fold(self.net, node, args, kwargs)
        if folded is not NotImplemented:
            return folded
        _refuse_types(node, pytree.tree_leaves((args, kwargs)))
        if node.target in BUILTINS:
            result = calling.call_builtin(self.net, node, args, kwargs)
            if result is not NotImplemented:
                return result
        return self._decomposed(node)

    def _decomposed(self, node: Node) -> Any:
        if self._depth >= _MAX_DEPTH:
            raise UnsupportedError("It has no converter.")
        module = decompose(node, self._profile)
        inner = Interpreter(self.net, self._profile, self._depth + 1)
        operands = iter(self.values[source] for source in node.all_input_nodes)
        for step in module.graph.nodes:
            if step.op == "placeholder":
                inner.values[step] = next(operands)
            elif step.op == "get_attr":
                inner.set_constant(step, getattr(module, step.target))
            elif step.op == "call_function":
                try:
                    inner._step(step)
                except ConversionError as error:
                    raise UnsupportedError(_needs(node, step, error)) from error
        results = map_arg(module.graph.output_node().args[0], inner.values.__getitem__)
        return calling.conform(self.net, node, results, cast=True)


def _needs(node: Node, step: Node, error: Exception) -> str:
    """Why `node` does not convert, given that `step` of its decomposition does not."""
    reason, name = str(error), name_of(step.target)
    is_same = name.split(".")[1:2] == name_of(node.target).split(".")[1:2]  # Its primitive.
    if is_same or reason.startswith("It needs"):
        return reason
    return f"It needs {name}, which does not convert. {reason}"


def _mixed_types(node: Node) -> str:
    """The likely cause of a rejected layer: tracing lets through what PyTorch itself would not."""
    tensors = [fake for fake in _fakes(node.all_input_nodes) if isinstance(fake, torch.Tensor)]
    types = sorted({str(fake.dtype) for fake in tensors if fake.is_floating_point()})
    if len(types) < 2:
        return ""
    return f"It mixes {' and '.join(types)}. Give the model and its examples the same type. "


def _has_user_converter(node: Node) -> bool:
    return isinstance(node.target, UserCall) or registry.for_operator(node.target) is not None


def _fakes(nodes: Iterable[Node]) -> list[Any]:
    return list(pytree.tree_leaves([example_of(node) for node in nodes]))


def _refuse_types(node: Node, arguments: list[Any]) -> None:
    for value in arguments:
        if isinstance(value, Value) and value.const is None and not has_type(value.dtype):
            raise UnsupportedError(f"TensorRT has no {value.dtype}.")
    for fake in _fakes([node]):
        if isinstance(fake, torch.Tensor):
            refuse_tensor(fake)


def refuse_tensor(fake: torch.Tensor) -> None:
    """Raise `UnsupportedError` unless TensorRT can hold the tensor."""
    if not has_type(fake.dtype):
        remedy = " Use float32." if fake.dtype == torch.float64 else ""
        raise UnsupportedError(f"TensorRT has no {fake.dtype}.{remedy}")
    if fake.layout != torch.strided:
        raise UnsupportedError(f"TensorRT has no {fake.layout} tensors.")
    if fake.dim() > _MAX_RANK:
        raise UnsupportedError(f"TensorRT tensors have at most {_MAX_RANK} axes, not {fake.dim()}.")
