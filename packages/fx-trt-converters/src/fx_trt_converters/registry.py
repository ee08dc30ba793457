"""Which converter handles what: the user's first, then the built-in ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .errors import InputError

Converter = Callable[[Any, Any, tuple[Any, ...], dict[str, Any], str], Any]
_C = TypeVar("_C", bound=Converter)

USER_CONVERTERS: dict[Any, Converter] = {}


def tensorrt_converter(key: Any) -> Callable[[_C], _C]:
    """Register `f(network, target, args, kwargs, layer_name)` as the converter for `key`.

    `key` is a module class, a function, the name of a tensor method, or an operator such as
    `torch.ops.aten.relu.default` (without the overload, all of them). Decorators stack, and the
    last converter registered for a key is the one used.

    The converter gets the real `INetworkDefinition`; the submodule, function, method name or
    operator; and the arguments by name in `kwargs`. It returns an `ITensor`, or several in the
    structure that PyTorch returns, or raises `UnsupportedError` to refuse.
    """
    if isinstance(key, str):
        if not callable(getattr(torch.Tensor, key, None)):
            raise InputError(f"'{key}' is not a method of torch.Tensor, so nothing could call it.")
    elif isinstance(key, torch.nn.Module):
        raise InputError(f"Register the class {type(key).__name__}, not an instance of it.")
    elif not callable(key) or (isinstance(key, type) and not issubclass(key, torch.nn.Module)):
        raise InputError(
            f"Cannot register a converter for {key!r}. "
            "Give a module class, a function, a method name or an operator of torch.ops."
        )

    def register(converter: _C) -> _C:
        USER_CONVERTERS[key] = converter
        return converter

    return register


def is_operator(key: Any) -> bool:
    return hasattr(key, "overloadpacket") or hasattr(key, "overloads")


def for_operator(operator: Any) -> Converter | None:
    """The user's converter for an operator's overload, or for all its overloads."""
    if not is_operator(operator):
        return None
    return USER_CONVERTERS.get(operator) or USER_CONVERTERS.get(operator.overloadpacket)


def for_module(module: torch.nn.Module) -> Converter | None:
    """The user's converter for a module's class, or for a base whose `forward` it inherits."""
    for cls in type(module).__mro__:
        if cls in USER_CONVERTERS:
            return USER_CONVERTERS[cls]
        if "forward" in vars(cls):
            break
    return None
