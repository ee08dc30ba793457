"""Combines the updates that go to one position, which TensorRT's scatter layer cannot do."""

from __future__ import annotations

import math

import torch

from ..builder.arithmetic import maximum, reduce, where
from ..builder.control import for_each_step
from ..builder.movement import along, arange, expand, full, narrow, pad, take, take_along, unsqueeze
from ..builder.value import Value, binary
from ..compat.library import trt
from .ranking import bitonic_sort

_MOST_PAIRS = 2**22
"""Up to here it is cheaper to compare every update with every element than to sort the updates."""


def accumulate(
    x: Value,
    axis: int,
    index: Value,
    new: Value,
    kind: str,
    include_self: bool,
    most: tuple[int, int],
) -> Value:
    """`index` broadcasts to `new`, and is -1 where there is no update.

    `most` has the elements of `x` and the updates along `axis`, at the largest sizes.
    """
    if x.dtype == torch.bool:
        x, new = x.to(torch.int32), new.to(torch.int32)
    x, new = x.wide(), new.wide()
    name = {"prod": "PROD", "amax": "MAX", "amin": "MIN"}.get(kind, "SUM")
    if math.prod(most) <= _MOST_PAIRS:
        total, counts = _by_comparing(x, axis, index, new, name)
    else:
        total, counts = _by_sorting(x, axis, index, new, name, most[1])
    if include_self:
        total = binary(name, total, x)
    if kind == "mean":
        divisor = maximum(counts + int(include_self), 1).to(x.dtype)
        total = total / divisor if x.is_float else total // divisor
    return where(counts > 0, total, x)


def _by_comparing(x: Value, axis: int, index: Value, new: Value, name: str) -> tuple[Value, Value]:
    """The combined updates of each element, and their number."""
    top = math.inf if x.is_float else torch.iinfo(x.dtype).max
    neutral = {"PROD": 1, "MAX": -top, "MIN": top, "SUM": 0}[name]
    hits = unsqueeze(index, axis).eq(along(arange(x.net, x.size(axis)), axis, x.rank + 1))
    total = reduce(name, where(hits, unsqueeze(new, axis), neutral), axis + 1)
    return total, reduce("SUM", hits.to(torch.int32), axis + 1)


def _by_sorting(
    x: Value, axis: int, index: Value, new: Value, name: str, most: int
) -> tuple[Value, Value]:
    """The same in `most * log(most)` steps: equal indices are brought together and scanned."""
    net = x.net
    # Append a dummy update, which is read by the elements that get no real one.
    index, new = pad(index.to(torch.int64), {axis: (0, 1)}, fill=-1), pad(new, {axis: (0, 1)})
    keys, order = bitonic_sort(index, axis, False, max(most + 1, 2))
    count = keys.size(axis)
    spread = along(arange(net, count), axis, x.rank)
    distances = net.value(2 ** torch.arange(max(most, 1).bit_length()))

    def combine(step: Value, keys: Value, totals: Value, counts: Value) -> list[Value]:
        distance = take(distances, 0, step)
        positions = arange(net, keys.size(axis))
        earlier = maximum(positions - distance, 0)
        is_same = take(keys, axis, earlier).eq(keys) & along(positions >= distance, axis, x.rank)
        return [
            keys,
            where(is_same, binary(name, totals, take(totals, axis, earlier)), totals),
            where(is_same, counts + take(counts, axis, earlier), counts),
        ]

    # The keys travel as state, because a loop's body cannot read the result of another loop.
    start = [keys, _pick(new, axis, order), full(net, keys.shape, 1, torch.int32)]
    _, totals, counts = for_each_step(distances.dims[0], start, combine)

    # The last of a run of equal indices has its total. The others go to places of their own.
    following = narrow(pad(keys, {axis: (0, 1)}, fill=-1), axis, 1, count)
    targets = where((keys > -1) & ~following.eq(keys), keys + count, spread)
    shape = [count + x.size(axis) if a == axis else n for a, n in enumerate(keys.shape)]
    table = full(net, shape, -1, torch.int64)
    mode = trt.ScatterMode.ELEMENT
    table = net.emit("scatter", table, targets, expand(spread, keys.shape), mode, axis=axis)
    last = narrow(table, axis, count, x.size(axis))
    found = maximum(last, 0)
    return _pick(totals, axis, found), where(last > -1, _pick(counts, axis, found), 0)


def _pick(x: Value, axis: int, index: Value) -> Value:
    """As `torch.take_along_dim`."""
    if all(size == 1 for a, size in enumerate(index.dims) if a != axis):
        return take(x, axis, index.reshape([-1]))
    sizes = [-1 if a == axis else size for a, size in enumerate(x.shape)]
    return take_along(x, axis, expand(index, sizes))
