"""Finds the writes to a static key-value cache, which TensorRT can make in place."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

from ..program.caches import LENGTH_AXIS, UPDATE

aten = torch.ops.aten
_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def mark_cache_updates(writes: Collection[tuple[Node, Node]]) -> None:
    """`writes` pairs each input that the model overwrites with its new value."""
    for cache, new in writes:
        if new.target is not aten.index_copy.default or new.args[0] is not cache:
            continue
        _, axis, positions, update = new.args
        fake = cache.meta["val"]
        is_cache = fake.dim() == 4 and axis in (LENGTH_AXIS, -2) and fake.dtype in _TYPES
        # Nothing else may need the old contents.
        is_only_reader = all(u is new or u.target is aten.sym_size.int for u in cache.users)
        is_fixed = all(isinstance(size, int) for size in fake.shape[1:])
        if is_cache and is_only_reader and is_fixed and _first_position(positions) is not None:
            new.target = UPDATE
            new.args = (cache, positions, update)


def start_of(new: Node) -> Node | None:
    """The input that says where an update in place starts. None for any other write."""
    return _first_position(new.args[1]) if new.target is UPDATE else None


def _first_position(positions: Any) -> Node | None:
    """For `start` and `start + arange(n)`, where `start` is an input that each call can check."""
    terms = [positions]
    if positions.target is aten.add.Tensor and not positions.kwargs:
        terms = [x for x in positions.args if getattr(x, "target", None) is not aten.arange.default]
    if len(terms) != 1 or getattr(terms[0], "op", None) != "placeholder":
        return None
    start: Node = terms[0]
    is_one_number = all(isinstance(size, int) and size == 1 for size in start.meta["val"].shape)
    return start if is_one_number else None
