"""Sends the calls of a module or a Python function to a hook for a while."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

Hook = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Called with the original, the positional arguments and the keyword arguments."""


@contextmanager
def redirect_forward(module: torch.nn.Module, hook: Hook) -> Iterator[None]:
    original = module.forward
    had_own = "forward" in vars(module)

    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return hook(original, args, kwargs)

    vars(module)["forward"] = forward
    try:
        yield
    finally:
        if had_own:
            vars(module)["forward"] = original
        else:
            del vars(module)["forward"]


@contextmanager
def redirect_function(function: types.FunctionType, hook: Hook) -> Iterator[None]:
    """Swap the function's code, which reaches its callers however they hold it."""
    code = function.__code__
    original = types.FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__ = function.__kwdefaults__
    function.__code__ = _jump(len(code.co_freevars), functools.partial(hook, original))
    try:
        yield
    finally:
        function.__code__ = code


def _jump(cells: int, destination: Callable[..., Any]) -> types.CodeType:
    """Code that calls `destination(args, kwargs)` and fits a function with that many cells."""
    names = "".join(f"cell{index}, " for index in range(cells))
    scope: dict[str, Any] = {}
    exec(
        f"def outer({names}):\n"
        "    def jump(*args, **kwargs):\n"
        f"        destination, _ = 'destination', lambda: ({names})\n"
        "        return destination(args, kwargs)\n"
        "    return jump\n",
        scope,
    )
    code: types.CodeType = scope["outer"](*[None] * cells).__code__
    constants = tuple(destination if c == "destination" else c for c in code.co_consts)
    return code.replace(co_consts=constants)
