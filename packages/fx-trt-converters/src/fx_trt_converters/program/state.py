"""What a model changes in its own attributes when it runs, and how to undo that."""

from __future__ import annotations

import collections
import inspect
import logging
import numbers
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_DEPTH = 2
"""How far to follow objects that are no modules. Beyond it lie trainers and the like."""
_MAX_ELEMENTS = 2**22
"""Larger tensors are weights, and are not copied."""
_REGISTERS = ("_modules", "_parameters", "_buffers")


class Snapshot:
    """The contents of every container and object that a model holds."""

    def __init__(self, model: torch.nn.Module, tracing: bool = False) -> None:
        """While `tracing`, tensors are fakes and PyTorch itself looks after the buffers."""
        self._tracing = tracing
        self._seen: set[int] = set()
        self._containers: list[tuple[str, Any, Any]] = []
        self._arrays: list[tuple[str, Any, Any]] = []
        self._visit(model, "", _DEPTH)

    def _visit(self, item: Any, path: str, depth: int) -> None:
        if id(item) in self._seen or isinstance(item, str | int | float | torch.nn.Parameter):
            return
        self._seen.add(id(item))
        if isinstance(item, torch.Tensor | np.ndarray):
            if not self._tracing and _is_small(item):
                clone = item.copy() if isinstance(item, np.ndarray) else item.detach().clone()
                self._arrays.append((path, item, clone))
        elif isinstance(item, dict):
            self._containers.append((path, item, dict(item)))
            for key, value in item.items():
                if key == "_buffers" and self._tracing:
                    continue
                self._visit(value, path if key in _REGISTERS else f"{path}.{key}", depth)
        elif isinstance(item, list | tuple | set | collections.deque):
            self._containers.append((path, item, list(item)))
            for index, value in enumerate(item):
                self._visit(value, f"{path}[{index}]", depth)
        elif isinstance(item, torch.nn.Module):
            self._visit(vars(item), path, _DEPTH)
        elif depth and hasattr(item, "__dict__") and not _is_code(item):
            self._visit(vars(item), path, depth - 1)

    def changes(self) -> list[str]:
        """The paths of the attributes that now differ."""
        found = [path for path, now, then in self._arrays if not self._same(now, then)]
        for path, now, then in self._containers:
            if isinstance(now, dict):
                differing = [
                    key
                    for key in {**then, **now}
                    if key not in then or key not in now or not self._same(now[key], then[key])
                ]
                found += [f"{path}.{key}" for key in differing]
            elif len(now) != len(then) or not all(map(self._same, now, then)):
                found.append(path)
        return [path.lstrip(".") for path in found]

    def advanced_since(self, earlier: Snapshot) -> list[str]:
        """The paths of the numbers, arrays and lengths that differ between two snapshots."""
        before, after = earlier._readings(), self._readings()
        paths = [path for path in after if path in before]
        return [path.lstrip(".") for path in paths if not _is_close(before[path], after[path])]

    def _readings(self) -> dict[str, Any]:
        copies = {id(now): then for _, now, then in self._arrays}
        readings: dict[str, Any] = {}
        for path, _, then in self._containers:
            readings[path] = len(then)
            items = then.items() if isinstance(then, dict) else enumerate(then)
            for key, value in items:
                if isinstance(value, numbers.Number) or id(value) in copies:
                    readings[f"{path}.{key}"] = copies.get(id(value), value)
        return readings

    def _same(self, a: Any, b: Any) -> bool:
        if a is b or type(a) is not type(b):
            return a is b
        if isinstance(a, np.ndarray):
            return bool(a.shape == b.shape and a.tobytes() == b.tobytes())
        if isinstance(a, torch.Tensor):
            if self._tracing or a.shape != b.shape or not _is_small(a):
                return False
            return bool(((a == b) | (a.isnan() & b.isnan())).all())
        return isinstance(a, str | int | float) and a == b

    def restore(self) -> None:
        for _, now, then in self._containers:
            if isinstance(now, dict):
                if now.keys() != then.keys() or any(now[key] is not then[key] for key in then):
                    now.clear()
                    now.update(then)
            elif len(now) != len(then) or any(a is not b for a, b in zip(now, then, strict=True)):
                now.clear()
                (now.update if isinstance(now, set) else now.extend)(then)
        for _, now, then in self._arrays:
            if now.shape == then.shape and not self._same(now, then):
                with torch.no_grad():
                    now[...] = then


def _is_small(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return bool(array.size <= _MAX_ELEMENTS)
    is_plain = type(array) is torch.Tensor and array.layout == torch.strided
    return is_plain and not (array.is_meta or array.is_quantized) and array.numel() <= _MAX_ELEMENTS


def _is_close(a: Any, b: Any) -> bool:
    """Floating-point tensors may differ by rounding, since a GPU's sums are not repeatable."""
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
            return False
        return torch.allclose(a, b, atol=1e-6, equal_nan=True, rtol=1e-5 * a.is_floating_point())
    return type(a) is type(b) and np.asarray(a).tobytes() == np.asarray(b).tobytes()


def _is_code(item: Any) -> bool:
    is_operator = callable(item) and type(item).__module__.startswith("torch.")
    kinds = type | types.ModuleType | logging.Logger | torch.fx.Graph
    return is_operator or inspect.isroutine(item) or isinstance(item, kinds)


@contextmanager
def preserved(model: torch.nn.Module, tracing: bool = False) -> Iterator[Snapshot]:
    """Whatever the block does to the model's attributes is undone afterwards."""
    snapshot = Snapshot(model, tracing)
    try:
        yield snapshot
    finally:
        snapshot.restore()
