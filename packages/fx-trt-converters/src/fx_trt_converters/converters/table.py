"""The table of built-in converters, and what each is told about its node."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch

from ..builder.net import Net
from ..builder.value import BYTES, Operand, Value

_F = TypeVar("_F", bound=Callable[..., Any])

Cast = Literal["none", "result", "wide"]
"""What tensor arguments are cast to: nothing, the result's type, or that with float32 for half."""


@dataclass(frozen=True)
class Op:
    """The node being converted."""

    net: Net
    target: Any
    out: Any
    """PyTorch's fake result: its types and shapes, without data."""
    used: frozenset[int]
    """Which of several results the graph goes on to use. The others may be None."""
    examples: tuple[Any, ...]
    """The positional arguments as fake tensors."""

    @property
    def name(self) -> str:
        return str(self.target.__name__).split(".")[0]

    @property
    def dtype(self) -> torch.dtype:
        """The type in which to compute the first result."""
        first = self.out[0] if isinstance(self.out, list | tuple) else self.out
        dtype: torch.dtype = first.dtype
        return torch.int32 if dtype in BYTES else dtype

    def value(self, operand: Operand) -> Value:
        """A number as a tensor of the result's type. A tensor is returned as it is."""
        return operand if isinstance(operand, Value) else self.net.value(operand, self.dtype)


@dataclass(frozen=True)
class Builtin:
    function: Callable[..., Any]
    cast: Cast
    folds: bool


BUILTINS: dict[Any, Builtin] = {}


def converts(*targets: Any, cast: Cast = "none", folds: bool = True) -> Callable[[_F], _F]:
    """Register `f(op, *arguments)` for callables, or for ATen overloads named in a string.

    Arguments come in the order of the schema, with defaults filled in; those that are
    keyword-only come by name, less the ones on placement and type. The result is cast to PyTorch's
    type. A converter may return `NotImplemented`, before it adds a layer, to have its node
    decomposed. With `folds`, PyTorch computes the node once if all its inputs are constants.
    """

    def register(function: _F) -> _F:
        for target in targets:
            for key in map(_overload, target.split()) if isinstance(target, str) else [target]:
                assert key not in BUILTINS, f"{key} has two converters"
                BUILTINS[key] = Builtin(function, cast, folds)
        return function

    return register


def _overload(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def per_axis(setting: Any, axes: int) -> list[int]:
    """A stride or the like for each spatial axis; PyTorch lets one number stand for all."""
    settings = list(setting) if isinstance(setting, list | tuple) else [setting]
    return settings * axes if len(settings) == 1 else settings
