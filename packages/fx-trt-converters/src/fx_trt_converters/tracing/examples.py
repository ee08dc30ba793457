"""Prepares the user's examples for tracing."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.export import Dim

from ..errors import TraceError
from ..torch_internals import pytree


def for_tracing(module: torch.nn.Module, inputs: tuple[Any, ...], dynamic_shapes: Any) -> Any:
    """Copies in which no dynamic axis has size 1, which `torch.export` would take for fixed."""
    # Copies also keep apart a tensor given twice, which would be traced as one input.
    inputs = pytree.tree_map_only(torch.Tensor, _dense_copy, inputs)
    if isinstance(dynamic_shapes, dict):
        try:
            bound = inspect.signature(module.forward).bind(*inputs)
        except TypeError:
            return inputs  # Export says what is wrong.
        bound.arguments.update(_widen(dict(bound.arguments), dynamic_shapes))
        return bound.args
    return _widen(inputs, dynamic_shapes)


def _dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TraceError("TensorRT has no sparse or nested tensors. Make the input a dense one.")
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _widen(example: Any, spec: Any) -> Any:
    if isinstance(example, torch.Tensor) and isinstance(spec, dict | list | tuple):
        for axis, dim in spec.items() if isinstance(spec, dict) else enumerate(spec):
            is_axis = isinstance(axis, int) and 0 <= axis < example.dim()
            if is_axis and example.shape[axis] == 1 and _must_vary(dim):
                example = torch.cat([example, example], axis)
    elif type(example) is dict and isinstance(spec, dict):
        return {key: _widen(item, spec.get(key)) for key, item in example.items()}
    elif type(example) in (list, tuple) and isinstance(spec, list | tuple):
        return type(example)(map(_widen, example, spec)) if len(spec) == len(example) else example
    return example


def _must_vary(dim: Any) -> bool:
    return isinstance(dim, Dim) or getattr(dim, "type", None) is Dim.DYNAMIC.type
