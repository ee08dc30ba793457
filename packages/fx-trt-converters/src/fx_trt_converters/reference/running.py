"""Runs a plan."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ..errors import InputError
from . import algebra, elementwise, movement, resampling, windows  # noqa: F401  (fills RULES)
from .plan import RULES, Layer, Plan, Port

_HALVES = (torch.float16, torch.bfloat16)


def run(
    plan: Plan,
    inputs: Mapping[str, Any],
    observe: Callable[[str, torch.Tensor], None] | None = None,
) -> dict[str, torch.Tensor]:
    """The outputs by name. `observe` is shown every tensor on the way."""
    expected = [port.name for port in plan.inputs]
    if not isinstance(inputs, Mapping) or set(inputs) != set(expected):
        got = list(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
        raise InputError(f"The network takes a dict of the inputs {expected}, but got {got}.")
    values = {port.name: _feed(port, inputs[port.name]) for port in plan.inputs}
    last_use = {name: index for index, layer in enumerate(plan.layers) for name in layer.inputs}
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for index, layer in enumerate(plan.layers):
            for port, result in zip(layer.outputs, _compute(layer, values), strict=True):
                values[port.name] = result
                if observe is not None:
                    observe(port.name, result)
            for name in layer.inputs:
                if name is not None and last_use[name] == index and name not in plan.outputs:
                    values.pop(name, None)
    # Copies, because a result may be a view of an input or of TensorRT's weights.
    return {
        name: values[name].clone(memory_format=torch.contiguous_format) for name in plan.outputs
    }


def _feed(port: Port, given: Any) -> torch.Tensor:
    if not isinstance(given, torch.Tensor):
        array = np.array(given)
        is_bfloat = array.dtype.name == "bfloat16"
        given = torch.from_numpy(array.view(np.int16) if is_bfloat else array)
        given = given.view(torch.bfloat16) if is_bfloat else given
    if given.dtype != port.dtype or not _fits(given, port):
        raise InputError(
            f"Input '{port.name}' must be {port.dtype} of shape {port.dims}, "
            f"but is {given.dtype} of shape {tuple(given.shape)}."
        )
    tensor: torch.Tensor = given.detach().cpu()
    return tensor


def _fits(tensor: torch.Tensor, port: Port) -> bool:
    sizes = zip(port.dims, tensor.shape, strict=False)
    return tensor.dim() == len(port.dims) and all(want in (-1, got) for want, got in sizes)


def _compute(layer: Layer, values: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    if layer.kind not in RULES:
        raise layer.unknown("the kind")
    tensors = [None if name is None else values[name] for name in layer.inputs]
    wide = [x.float() if x is not None and x.dtype in _HALVES else x for x in tensors]
    try:
        results = RULES[layer.kind].compute(layer, *wide)
    except (NotImplementedError, InputError):
        raise
    except (RuntimeError, IndexError) as error:
        shapes = [tuple(x.shape) for x in tensors if x is not None]
        raise InputError(
            f"{layer.kind} layer '{layer.name}' cannot take inputs of shapes {shapes}: {error}"
        ) from error
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    for port, result in zip(layer.outputs, results, strict=True):
        if not _fits(result, port):  # TensorRT's own shape inference is a second opinion.
            raise InputError(
                f"{layer.kind} layer '{layer.name}' gave shape {tuple(result.shape)}, "
                f"where TensorRT expects {port.dims}."
            )
    return [result.to(port.dtype) for port, result in zip(layer.outputs, results, strict=True)]
