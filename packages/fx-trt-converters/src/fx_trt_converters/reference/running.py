"""Runs a plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ..errors import InputError
from . import accumulation, algebra, elementwise, movement, resampling, windows  # noqa: F401
from .control import ControlFlow, Values, construct_of
from .number_formats import TYPES, held_as, widened
from .plan import RULES, Layer, Plan, Port

# The names that the package ml_dtypes gives to the types that NumPy lacks.
_ARRAY_TYPES = {
    "bfloat16": "BF16",
    "float8_e4m3fn": "FP8",
    "float8_e8m0fnu": "E8M0",
    "float4_e2m1fn": "FP4",
    "int4": "INT4",
}


def run(
    plan: Plan,
    inputs: Mapping[str, Any],
    observe: Callable[[str, torch.Tensor], None] | None = None,
    *,
    tf32: bool = False,
) -> dict[str, torch.Tensor]:
    """The outputs by name. `observe` is shown every tensor outside loops and conditionals."""
    expected = [port.name for port in plan.inputs]
    if not isinstance(inputs, Mapping) or set(inputs) != set(expected):
        got = list(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
        raise InputError(f"The network takes a dict of the inputs {expected}, but got {got}.")
    values = {port.name: _feed(port, inputs[port.name]) for port in plan.inputs}
    compute = functools.partial(_compute, tf32=tf32, quantized=accumulation.quantized(plan.layers))
    flow = ControlFlow(plan.layers, compute)
    outermost = [layer for layer in plan.layers if flow.is_outermost(layer)]
    last_use = {name: index for index, layer in enumerate(outermost) for name in layer.inputs}
    kept: set[str | None] = set(plan.outputs)
    for layer in plan.layers:
        if construct_of(layer) is not None or not flow.is_outermost(layer):
            kept.update(layer.inputs)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for index, layer in enumerate(outermost):
            flow.run(layer, values)
            if observe is not None:
                for port in layer.outputs:
                    observe(port.name, values[port.name])
            for name in layer.inputs:
                if name is not None and last_use[name] == index and name not in kept:
                    values.pop(name, None)
    # Copies, because a result may be a view of an input or of TensorRT's weights.
    return {
        name: values[name].clone(memory_format=torch.contiguous_format) for name in plan.outputs
    }


def _feed(port: Port, given: Any) -> torch.Tensor:
    if not isinstance(given, torch.Tensor):
        array = np.array(given)
        if array.dtype.name in _ARRAY_TYPES:
            dtype = held_as(TYPES[_ARRAY_TYPES[array.dtype.name]])
            given = torch.from_numpy(array.astype(np.float32)).to(dtype)
        else:
            given = torch.from_numpy(array)
    if given.dtype != held_as(port.dtype) or not _fits(given, port):
        raise InputError(
            f"Input '{port.name}' must be {held_as(port.dtype)} of shape {port.dims}, "
            f"but is {given.dtype} of shape {tuple(given.shape)}."
        )
    tensor: torch.Tensor = given.detach().cpu()
    return tensor


def _fits(tensor: torch.Tensor, port: Port) -> bool:
    sizes = zip(port.dims, tensor.shape, strict=False)
    return tensor.dim() == len(port.dims) and all(want in (-1, got) for want, got in sizes)


def _compute(layer: Layer, values: Values, tf32: bool, quantized: set[str]) -> list[torch.Tensor]:
    if layer.kind not in RULES:
        raise layer.unknown("the kind")
    tensors = [None if name is None else values[name] for name in layer.inputs]
    wide = [None if x is None else widened(x) for x in tensors]
    try:
        results = accumulation.compute(layer, wide, tf32, quantized)
    except (NotImplementedError, InputError):
        raise
    except (RuntimeError, IndexError) as error:
        shapes = [tuple(x.shape) for x in tensors if x is not None]
        raise InputError(
            f"{layer.kind} layer '{layer.name}' cannot take inputs of shapes {shapes}: {error}"
        ) from error
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    for port, result in zip(layer.outputs, results, strict=True):
        if not _fits(result, port):  # Check against the shape that TensorRT inferred.
            raise InputError(
                f"{layer.kind} layer '{layer.name}' gave shape {tuple(result.shape)}, "
                f"where TensorRT expects {port.dims}."
            )
    return [x.to(held_as(port.dtype)) for port, x in zip(layer.outputs, results, strict=True)]
