"""Converts nodes one by one: by the user's converter, by folding, by ours, or by decomposition."""

from __future__ import annotations

import functools
import operator
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .. import converters, registry  # noqa: F401  (importing the converters fills their table)
from ..builder.net import Net
from ..builder.value import INNER_TYPES, Value, carrier_of
from ..capture.user_calls import UserCall
from ..compat.library import has_type, take_errors
from ..compat.torch_internals import pytree
from ..errors import ConversionError, FxTrtError, UnsupportedError
from ..passes.indices import lookups_in
from ..program.profile import Profile
from ..program.program import example_of
from ..program.source import name_of, place_of
from . import calling, control, folding
from .decomposition import decompose
from .index_guards import IndexGuard
from .narrowing import refuse_lossy_float64, with_exact_angle, with_exact_sum
from .ranges import SizeRanges

_MAX_DEPTH = 12
_MAX_RANK = 8
_NARROWED = "float64 is computed in float32, because TensorRT has no wider type"


class Interpreter:
    def __init__(self, net: Net, profile: Profile) -> None:
        self.net = net
        self._sizes = SizeRanges(profile)
        self._depth = 0
        self.values: dict[Node, Any] = {}
        """For each node a `Value`, a `Complex`, a number, or a list of them."""
        self.guard = IndexGuard()
        self.guarded: list[Node] = []
        """The nodes whose indices may be out of range, which the outputs must then show."""
        self._guards_indices = True
        self._is_definition = False
        """Whether the nodes are PyTorch's definition of an operator, and not the model's own."""

    def set_constant(self, node: Node, constant: Any) -> None:
        is_tensor = isinstance(constant, torch.Tensor)
        self.values[node] = self.net.value(constant) if is_tensor else constant

    def convert(self, node: Node) -> None:
        """Add the layers of one node. Raises `UnsupportedError` with the bare reason to refuse."""
        first = self.net.definition.num_layers
        faults = self.guard.faults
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
        if self.guard.faults > faults:
            self.guarded.append(node)
        for index in range(first, self.net.definition.num_layers):
            layer = self.net.definition.get_layer(index)
            if layer.name.startswith("(Unnamed"):
                layer.name = f"{node.name}:{index}"

    def _step(self, node: Node) -> None:
        if node.target is not operator.getitem:
            self._require_bounded(node)
        replaced: dict[Node, Any] = {}
        if self._guards_indices and not _has_user_converter(node):
            replaced |= self.guard.operands(node, self.values, self._sizes, self._depth == 0)
        if not self._is_definition and not _has_user_converter(node):
            replaced |= with_exact_angle(node, self.values)
            replaced |= with_exact_sum(node, self.values, self._applied_to)
        values = ChainMap(replaced, self.values)
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        self.values[node] = self.guard.result(node, self._result(node, args, dict(kwargs), values))

    def _applied_to(self, node: Node, first: Value) -> Any:
        """The result of a node with another first operand."""
        values: Mapping[Node, Any] = ChainMap({node.all_input_nodes[0]: first}, self.values)
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        return self._result(node, args, dict(kwargs), values)

    def _require_bounded(self, node: Node) -> None:
        if not all(map(self._sizes.profile.covers, _fakes([node, *node.all_input_nodes]))):
            raise UnsupportedError(
                "A size or number here depends on the values in a tensor, so no optimization "
                "profile can bound it."
            )

    def _result(
        self, node: Node, args: Any, kwargs: dict[str, Any], values: Mapping[Node, Any]
    ) -> Any:
        if node.target is operator.getitem:
            return args[0][args[1]]
        if _has_user_converter(node):
            self._check_types(node)
            return calling.call_user(self.net, node, args, kwargs)
        folded = folding.fold(self.net, node, args, kwargs)
        if folded is not NotImplemented:
            return folded
        self._check_types(node)
        if name_of(node.target) in control.CONVERTERS:
            convert = control.CONVERTERS[name_of(node.target)]
            run = functools.partial(self._inlined, node, self._sizes)
            results = convert(self.net, run, self.guard, *args)
            return calling.conform(self.net, node, results, cast=True)
        result = calling.call_builtin(self.net, node, args, kwargs, self._sizes.bounds)
        if result is not NotImplemented:
            return result
        if self._depth >= _MAX_DEPTH:
            raise UnsupportedError("It has no converter.")
        module, sizes = decompose(node, self._sizes)
        operands = [values[source] for source in node.all_input_nodes]
        results = self._inlined(node, sizes, module, operands, self.guard)
        return calling.conform(self.net, node, results, cast=True)

    def _check_types(self, node: Node) -> None:
        if self._depth == 0:
            _refuse_returned(node)
        if not self._is_definition and not _has_user_converter(node):
            refuse_lossy_float64(node, self.values, self._sizes)
        for fake in _fakes([node]):
            if isinstance(fake, torch.Tensor):
                refuse_tensor(fake, inside=True)
                if fake.dtype in (torch.float64, torch.complex128):
                    self.net.notes.append(_NARROWED)

    def _inlined(
        self,
        node: Node,
        sizes: SizeRanges,
        module: GraphModule,
        operands: Sequence[Any],
        guard: IndexGuard,
    ) -> Any:
        """The results of a graph that is `node`'s definition, or one of its branches."""
        inner = Interpreter(self.net, sizes.profile)
        inner._sizes = sizes
        inner._depth = self._depth + 1
        inner.guard = guard
        if name_of(node.target) not in control.CONVERTERS:
            # A definition computes valid indices of its own, but may pass on those it is given.
            inner._is_definition = True
            inner._guards_indices = self._guards_indices and _may_pass_on_indices(node)
        remaining = iter(operands)
        for step in module.graph.nodes:
            if step.op == "placeholder":
                inner.values[step] = next(remaining)
            elif step.op == "get_attr":
                inner.set_constant(step, getattr(module, step.target))
            elif step.op == "call_function":
                try:
                    inner._step(step)
                except ConversionError as error:
                    raise UnsupportedError(_needs(node, step, error)) from error
        return map_arg(module.graph.output_node().args[0], inner.values.__getitem__)


def _may_pass_on_indices(node: Node) -> bool:
    """Whether a definition may look up a given index, as `nll_loss` does. Lookups are exempt."""
    types = {getattr(fake, "dtype", None) for fake in _fakes(node.all_input_nodes)}
    return bool(types & {torch.int32, torch.int64}) and not any(lookups_in(node))


def _needs(node: Node, step: Node, error: Exception) -> str:
    """Why `node` does not convert, given that `step` of its decomposition does not."""
    reason = str(error)
    name = name_of(step.target)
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


def _refuse_returned(node: Node) -> None:
    """Some types convert only between a network's edges."""
    for result in [node, *(user for user in node.users if user.target is operator.getitem)]:
        fake = example_of(result)
        if isinstance(fake, torch.Tensor) and any(user.op == "output" for user in result.users):
            refuse_tensor(fake)


def refuse_tensor(fake: torch.Tensor, inside: bool = False) -> None:
    """Raise `UnsupportedError` unless a network can take and give the tensor, or hold it inside."""
    if fake.dtype in INNER_TYPES and not inside:
        remedy = "`torch.view_as_real`" if fake.is_complex() else "float32"
        raise UnsupportedError(
            f"TensorRT has no {fake.dtype}. Use {remedy} for the model's inputs and outputs."
        )
    if not has_type(carrier_of(fake.dtype)):
        raise UnsupportedError(f"TensorRT has no {fake.dtype}.")
    if fake.layout != torch.strided:
        raise UnsupportedError(f"TensorRT has no {fake.layout} tensors.")
    if fake.dim() > _MAX_RANK:
        raise UnsupportedError(f"TensorRT tensors have at most {_MAX_RANK} axes, not {fake.dim()}.")
