"""Hands a node's arguments to a converter, and holds its result to what PyTorch computes."""

from __future__ import annotations

import inspect
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.operator_schemas import get_signature_for_torch_op

from .. import registry
from ..builder.net import Net
from ..builder.value import BYTES, HALVES, Value
from ..converters.table import BUILTINS, Op
from ..errors import ConversionError
from ..library import trt
from ..torch_internals import named_arguments, pytree, schema_of
from ..tracing.program import example_of
from ..tracing.user_calls import UserCall

# The result's fake tensor tells the type, and an engine has one device and one layout.
_PLACEMENT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


def call_builtin(net: Net, node: Node, args: Any, kwargs: dict[str, Any]) -> Any:
    builtin, schema = BUILTINS[node.target], schema_of(node.target)
    if schema is not None:
        given = named_arguments(node.target, args, kwargs)
        args = [given[formal.name] for formal in schema.arguments if not formal.kwarg_only]
        named = [formal.name for formal in schema.arguments if formal.kwarg_only]
        kwargs = {name: given[name] for name in named if name not in _PLACEMENT}
    op = Op(net, node.target, node.meta.get("val"), _used(node), example_of(node.args))

    def prepare(argument: Any, formal: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [prepare(item, formal) for item in argument]
        if not isinstance(argument, Value) or (formal is not None and _takes_sizes(formal)):
            return argument
        if builtin.cast == "none":
            if argument.dtype == torch.float64 and argument.const is not None:
                return argument.to(torch.float32)
            return argument.to(torch.int32) if argument.dtype in BYTES else argument
        wide = builtin.cast == "wide" and op.dtype in HALVES
        return argument.to(torch.float32 if wide else op.dtype)

    formals = schema.arguments if schema is not None else [None] * len(args)
    result = builtin.function(op, *map(prepare, args, formals), **kwargs)
    return result if result is NotImplemented else conform(net, node, result, cast=True)


def _takes_sizes(formal: Any) -> bool:
    return "int" in str(formal.type)


def _used(node: Node) -> frozenset[int]:
    return frozenset(
        user.args[1]  # type: ignore[misc]
        for user in node.users
        if user.target is operator.getitem
    )


def call_user(net: Net, node: Node, args: Any, kwargs: dict[str, Any]) -> Any:
    def unwrap(value: Value) -> Any:
        return value.trt if value.const is None else value.const

    args, kwargs = pytree.tree_map_only(Value, unwrap, (args, kwargs))
    call: Any = node.target
    if isinstance(call, UserCall):
        converter, target = call.converter, call.target
        args, kwargs = _by_name(call, *call.arguments(*args))
    else:
        converter, target = registry.for_operator(call), call  # type: ignore[assignment]
        given = named_arguments(call, args, kwargs)
        args, kwargs = (), {"input" if name == "self" else name: v for name, v in given.items()}
    result = converter(net.definition, target, args, kwargs, node.name)

    def wrap(leaf: Any) -> Value:
        if isinstance(leaf, trt.ITensor):
            return Value(net, leaf)
        if isinstance(leaf, torch.Tensor):
            return net.value(leaf)
        hint = " Return `layer.get_output(0)`." if isinstance(leaf, trt.ILayer) else ""
        raise ConversionError(f"The converter returned {type(leaf).__name__}, no ITensor.{hint}")

    leaves = [wrap(leaf) for leaf in pytree.tree_leaves(result)]
    is_single = isinstance(node.meta["val"], torch.Tensor) and len(leaves) == 1
    return conform(net, node, leaves[0] if is_single else leaves, cast=False)


def _by_name(call: UserCall, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Arguments by name, with defaults. Only those that have no name stay positional."""
    for signature in _signatures(call):
        for attempt in (args, (*args[:1], list(args[1:]))):  # `x.view(2, 3)` is `x.view([2, 3])`.
            try:
                bound = signature.bind(*attempt, **kwargs)
            except TypeError:
                continue
            if not all(_fits(signature.parameters[n], v) for n, v in bound.arguments.items()):
                continue
            bound.apply_defaults()
            rest, named = (), {}
            for name, value in bound.arguments.items():
                kind = signature.parameters[name].kind
                if kind is inspect.Parameter.VAR_POSITIONAL:
                    rest = value
                elif kind is inspect.Parameter.VAR_KEYWORD:
                    named.update(value)
                else:
                    named["input" if name == "self" else name] = value
            return rest, named
    return tuple(args[1:]), {"input": args[0], **kwargs} if args else kwargs


def _signatures(call: UserCall) -> list[inspect.Signature]:
    """A Python function's own; for one of PyTorch's built-ins, those of the operator behind it."""
    if inspect.isfunction(call.original) or isinstance(call.target, torch.nn.Module):
        return [inspect.signature(call.original)]
    packet = getattr(torch.ops.aten, call.original.__name__.strip("_"), None)
    found = get_signature_for_torch_op(packet) if packet is not None else None
    return [signature for signature in found or [] if "out" not in signature.parameters]


def _fits(parameter: inspect.Parameter, value: Any) -> bool:
    """Tells an operator's overloads apart. Python functions have only one signature to fit."""
    is_tensor = isinstance(value, torch.Tensor | trt.ITensor)
    if str(parameter.annotation).lower().endswith("list[int]"):
        return isinstance(value, list | tuple) or parameter.name == "dim"
    if parameter.annotation is torch.dtype:
        return isinstance(value, torch.dtype)
    return (
        is_tensor
        or parameter.annotation is not torch.Tensor
        or value is None
        or (parameter.name == "other")
    )


def conform(net: Net, node: Node, result: Any, cast: bool) -> Any:
    """The result, once its types and shapes are seen to be PyTorch's."""
    fake = node.meta.get("val")
    if not isinstance(fake, list | tuple):
        return _conform(net, result, fake, cast)
    if not isinstance(result, list | tuple) or len(result) != len(fake):
        raise ConversionError(f"The converter must return {len(fake)} tensors.")
    used = _used(node)
    return [
        _conform(net, result[i], fake[i], cast) if i in used else None for i in range(len(fake))
    ]


def _conform(net: Net, result: Any, fake: Any, cast: bool) -> Any:
    if not isinstance(fake, torch.Tensor):
        return result
    if isinstance(result, list | tuple):
        raise ConversionError(f"The converter must return one tensor, not {len(result)}.")
    value, dtype = net.value(result), fake.dtype
    if dtype in BYTES and value.const is None:
        lowest, dtype = torch.iinfo(dtype).min, torch.int32
        value = (value.to(dtype) - lowest) % 256 + lowest  # PyTorch wraps what does not fit.
    value = net.value(result, dtype) if cast and dtype is fake.dtype else value
    expected = tuple(size if isinstance(size, int) else -1 for size in fake.shape)
    sizes = zip(value.dims, expected, strict=False)
    if value.rank != len(expected) or any(a != b and -1 not in (a, b) for a, b in sizes):
        raise ConversionError(f"The layers give shape {value.dims}, but PyTorch gives {expected}.")
    if value.dtype != dtype:
        raise ConversionError(f"The layers give {value.dtype}, but PyTorch gives {fake.dtype}.")
    if not cast and any(a >= 0 > b for a, b in zip(value.dims, expected, strict=True)):
        raise ConversionError(
            f"The layers give the fixed shape {value.dims}, but in PyTorch it varies: {expected}."
        )
    return value
