"""Hands a node's arguments to a converter, and holds its result to what PyTorch computes."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.operator_schemas import get_signature_for_torch_op

from .. import registry
from ..builder.complex import Complex
from ..builder.net import Net
from ..builder.value import BYTES, HALVES, INNER_TYPES, Value, carrier_of
from ..capture.user_calls import UserCall
from ..compat.library import trt
from ..compat.torch_internals import named_arguments, pytree, schema_of
from ..converters.table import BUILTINS, COMPLEX_BUILTINS, Op, builtin_for
from ..errors import ConversionError, UnsupportedError
from ..program.program import example_of

# The result's fake tensor tells the type, and an engine has one device and one layout.
_PLACEMENT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


def call_builtin(
    net: Net, node: Node, args: Any, kwargs: dict[str, Any], bounds: Callable[[Any], Any]
) -> Any:
    """The result of our own converter, or `NotImplemented` if there is none for this call."""
    fakes = pytree.tree_leaves((example_of(node.args), node.meta.get("val")))
    is_complex = any(isinstance(x, complex) or _has_complex_type(x) for x in fakes)
    builtin = builtin_for(node.target, COMPLEX_BUILTINS if is_complex else BUILTINS)
    if builtin is None:
        return NotImplemented
    schema = schema_of(node.target)
    examples = example_of(node.args)
    if schema is not None:
        positional = [formal.name for formal in schema.arguments if not formal.kwarg_only]
        named = [formal.name for formal in schema.arguments if formal.kwarg_only]
        given = named_arguments(node.target, args, kwargs)
        faked = named_arguments(node.target, examples, example_of(node.kwargs))
        args, examples = ([source[name] for name in positional] for source in (given, faked))
        kwargs = {name: given[name] for name in named if name not in _PLACEMENT}
    op = Op(net, node.target, node.meta.get("val"), _used(node), tuple(examples), bounds)

    def prepare(argument: Any, formal: Any, example: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [prepare(x, formal, like) for x, like in zip(argument, example, strict=True)]
        if not isinstance(argument, Value) or (formal is not None and _takes_sizes(formal)):
            return argument
        if argument.dtype.is_complex:
            return Complex.of(net, argument)
        if builtin.cast == "none":
            return argument.to(carrier_of(argument.dtype))
        # Like any number, a size stays in float32 beside half tensors: it may exceed 65,504.
        wide = builtin.cast == "wide" or not isinstance(example, torch.Tensor)
        return argument.to(torch.float32 if wide and op.dtype in HALVES else op.dtype)

    formals = schema.arguments if schema is not None else [None] * len(args)
    result = builtin.function(op, *map(prepare, args, formals, examples), **kwargs)
    return result if result is NotImplemented else conform(net, node, result, cast=True)


def _has_complex_type(fake: Any) -> bool:
    return isinstance(fake, torch.Tensor) and fake.is_complex()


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

    if any(isinstance(leaf, Complex) for leaf in pytree.tree_leaves((args, kwargs))):
        raise UnsupportedError("A converter of your own cannot be given complex tensors.")
    args, kwargs = pytree.tree_map_only(Value, unwrap, (args, kwargs))
    call: Any = node.target
    if isinstance(call, UserCall):
        converter, target = call.converter, call.target
        args, kwargs = _by_name(call, *call.arguments(*args))
    else:
        converter, target = registry.for_operator(call), call  # type: ignore[assignment]
        given = named_arguments(call, args, kwargs)
        args = ()
        kwargs = {"input" if name == "self" else name: v for name, v in given.items()}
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
            rest = ()
            named = {}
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
    if isinstance(result, Complex):
        parts = (result.real, result.imag)
        return Complex(*(_conform_tensor(net, x, fake, torch.float32, cast) for x in parts))
    is_folded = isinstance(result, Value) and result.const is not None
    is_carried = fake.dtype in INNER_TYPES and not (is_folded and result.dtype == fake.dtype)
    if is_carried and fake.is_complex():
        return _conform(net, Complex.of(net, result), fake, cast)
    return _conform_tensor(net, result, fake, torch.float32 if is_carried else fake.dtype, cast)


def _conform_tensor(net: Net, result: Any, fake: Any, dtype: torch.dtype, cast: bool) -> Value:
    value = net.value(result)
    if dtype in BYTES and value.const is None:
        lowest, dtype = torch.iinfo(dtype).min, torch.int32
        value = (value.to(dtype) - lowest) % 256 + lowest  # PyTorch wraps what does not fit.
    elif cast:
        value = net.value(result, dtype)
    expected = tuple(size if isinstance(size, int) else -1 for size in fake.shape)
    sizes = zip(value.dims, expected, strict=False)
    if value.rank != len(expected) or any(a != b and -1 not in (a, b) for a, b in sizes):
        raise ConversionError(f"The layers give shape {value.dims}, but PyTorch gives {expected}.")
    if cast and any(a < 0 and b == 1 for a, b in zip(value.dims, expected, strict=True)):
        # As of `x[:1]`. Only an axis that is known to have size 1 can be expanded later.
        value = value.reshape([1 if n == 1 else value.size(i) for i, n in enumerate(expected)])
    if value.dtype != dtype:
        raise ConversionError(f"The layers give {value.dtype}, but PyTorch gives {fake.dtype}.")
    if not cast and any(a >= 0 > b for a, b in zip(value.dims, expected, strict=True)):
        raise ConversionError(
            f"The layers give the fixed shape {value.dims}, but in PyTorch it varies: {expected}."
        )
    return value
