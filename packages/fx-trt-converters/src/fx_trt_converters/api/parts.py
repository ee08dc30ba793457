"""For a model whose shapes or branches depend on data: which of its submodules convert alone."""

from __future__ import annotations

import collections
from contextlib import ExitStack, suppress
from typing import Any

import torch

from ..capture.tracing import trace
from ..compat.torch_internals import pytree
from ..errors import FxTrtError
from ..lowering.assembly import assemble_whole
from ..program.eager import repeatable
from ..program.state import preserved

_ATTEMPTS = 12
"""The most submodules to try. Each needs a trace, and the user is waiting for an error."""


def advice_on_parts(model: Any, inputs: Any, kwargs: Any) -> str:
    """A sentence for the end of an error message, or ''."""
    if not isinstance(model, torch.nn.Module):
        return ""
    calls = _first_calls(model, inputs, kwargs)
    pending = collections.deque(_children("", model))
    found: list[str] = []
    attempts = 0
    while pending and attempts < _ATTEMPTS:
        name, module = pending.popleft()
        attempts += module in calls
        if module in calls and _converts(module, *calls[module]):
            found.append(name)
        else:
            pending += _children(f"{name}.", module)
    if not found:
        return ""
    return (
        f"\nThese submodules convert on their own: {', '.join(map(repr, found))}. Convert each "
        "with the inputs that it receives, and leave the rest in PyTorch. To suppress boxes inside "
        "an engine, call `fx_trt.nms`."
    )


def _children(prefix: str, module: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """Those with weights, since the others are not worth an engine."""
    return [(prefix + name, x) for name, x in module.named_children() if list(x.parameters())]


def _first_calls(model: torch.nn.Module, inputs: Any, kwargs: Any) -> dict[torch.nn.Module, Any]:
    """The arguments with which each submodule is first called on the examples."""
    calls: dict[torch.nn.Module, Any] = {}

    def record(module: torch.nn.Module, args: Any, keywords: Any) -> None:
        calls.setdefault(module, (args, keywords))

    # The error that this explains matters more than one from running the model.
    with suppress(Exception), preserved(model), repeatable(), ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        args, keywords = pytree.tree_map_only(torch.Tensor, torch.clone, (inputs, kwargs))
        model(*(args or ()), **(keywords or {}))
    return calls


def _converts(module: torch.nn.Module, args: Any, kwargs: Any) -> bool:
    try:
        return not assemble_whole(trace(module, args, None, kwargs)).unsupported
    except FxTrtError:
        return False
