"""Layers that create, move or pick elements."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .plan import Layer, along, computes


@computes("CONSTANT", "IConstantLayer", "weights")
def constant(layer: Layer) -> Any:
    port = layer.outputs[0]
    return torch.empty(port.dims) if 0 in port.dims else layer["weights"].reshape(port.dims)


@computes("SHAPE")
def shape(layer: Layer, x: Tensor) -> Tensor:
    return torch.tensor(x.shape, dtype=torch.int64)


@computes("FILL", "IFillLayer", "operation alpha beta")
def fill(
    layer: Layer,
    sizes: Tensor | None = None,
    start: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    layer.pick("operation", {"LINSPACE": None})  # Random values cannot be reproduced.
    dims = layer.outputs[0].dims if sizes is None else sizes.tolist()
    dtype = torch.float64 if layer.outputs[0].dtype.is_floating_point else torch.int64
    first = torch.tensor(layer["alpha"]) if start is None else start
    steps = torch.tensor([layer["beta"]] * len(dims)) if steps is None else steps
    result = first.to(dtype).expand(dims)
    for axis, size in enumerate(dims):
        result = result + along(torch.arange(size) * steps[axis].to(dtype), axis, len(dims))
    return result


@computes(
    "SHUFFLE", "IShuffleLayer", "first_transpose reshape_dims second_transpose zero_is_placeholder"
)
def shuffle(layer: Layer, x: Tensor, sizes: Tensor | None = None) -> Tensor:
    x = x.permute(layer["first_transpose"][: x.dim()])
    dims = layer["reshape_dims"] if sizes is None else sizes.tolist()
    if dims is not None:
        copies = layer["zero_is_placeholder"]
        x = x.reshape([x.shape[i] if n == 0 and copies else n for i, n in enumerate(dims)])
    return x.permute(layer["second_transpose"][: x.dim()])


@computes("SQUEEZE")
def squeeze(layer: Layer, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(axes.reshape(-1).tolist())


@computes("UNSQUEEZE")
def unsqueeze(layer: Layer, x: Tensor, axes: Tensor) -> Tensor:
    for axis in sorted((axes.reshape(-1) % (x.dim() + axes.numel())).tolist()):
        x = x.unsqueeze(axis)
    return x


@computes("CONCATENATION", "IConcatenationLayer", "axis")
def concatenate(layer: Layer, *parts: Tensor) -> Tensor:
    return torch.cat(parts, layer["axis"])


def _reflect(index: Tensor, size: int) -> Tensor:
    period = max(2 * size - 2, 1)
    return torch.minimum(index % period, period - index % period)


@computes("SLICE", "ISliceLayer", "mode start shape stride axes")
def slice_(layer: Layer, x: Tensor, *given: Tensor | None) -> Tensor:
    starts, sizes, strides, filler, axes = (*given, None, None, None, None, None)[:5]
    names = {"start": starts, "shape": sizes, "stride": strides, "axes": axes}
    columns = [layer[name] if x is None else x.tolist() for name, x in names.items()]
    columns[3] = range(x.dim()) if columns[3] is None else columns[3]
    remap = layer.pick(
        "mode",
        {
            "STRICT_BOUNDS": None,
            "WRAP": torch.remainder,
            "CLAMP": lambda index, size: index.clamp(0, size - 1),
            "REFLECT": _reflect,
            "FILL": lambda index, size: torch.where((index < 0) | (index >= size), size, index),
        },
    )
    for start, count, stride, axis in zip(*columns, strict=True):
        size = x.shape[axis]
        last = start + (count - 1) * stride
        if count < 0:
            raise RuntimeError(f"the size {count} is negative")
        if count == 0 or (stride == 1 and start >= 0 and last < size):
            x = x.narrow(axis, start if count else 0, count)
            continue
        index = start + torch.arange(count) * stride
        if remap is not None:
            index = remap(index, size)
        elif min(start, last) < 0 or max(start, last) >= size:
            raise RuntimeError(f"positions {start} to {last} lie outside axis {axis}")
        if layer["mode"] == "FILL":
            edge = x.new_zeros(()) if filler is None else filler.reshape(()).to(x.dtype)
            dims = [1 if a == axis % x.dim() else n for a, n in enumerate(x.shape)]
            x = torch.cat([x, edge.expand(dims)], axis)
        x = x.index_select(axis, index)
    return x


@computes("PADDING", "IPaddingLayer", "pre_padding_nd post_padding_nd")
def padding(layer: Layer, x: Tensor) -> Tensor:
    pairs = list(zip(layer["pre_padding_nd"], layer["post_padding_nd"], strict=True))
    return torch.nn.functional.pad(x, [width for pair in reversed(pairs) for width in pair])


def _checked(index: Tensor, size: int) -> Tensor:
    """Indices from the front. Out of bounds, TensorRT's result is not to be relied on."""
    if index.numel() and (index.min() < -size or index.max() >= size):
        raise IndexError(f"indices {int(index.min())} to {int(index.max())} for a size of {size}")
    return torch.where(index < 0, index + size, index).long()


@computes("GATHER", "IGatherLayer", "mode axis num_elementwise_dims")
def gather(layer: Layer, x: Tensor, index: Tensor) -> Tensor:
    axis, batch = layer["axis"], layer["num_elementwise_dims"]
    mode = layer.pick("mode", {name: name for name in ("DEFAULT", "ELEMENT", "ND")})
    if mode == "ND":
        leading = [along(torch.arange(x.shape[a]), a, index.dim() - 1) for a in range(batch)]
        parts = [_checked(p, x.shape[batch + i]) for i, p in enumerate(index.unbind(-1))]
        return x[(*leading, *parts)]
    index = _checked(index, x.shape[axis])
    if mode == "ELEMENT":
        return x.gather(axis, index)
    if batch:
        raise layer.unknown("num_elementwise_dims in the default mode")
    picked = x.index_select(axis, index.reshape(-1))
    return picked.reshape((*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))


@computes("SCATTER", "IScatterLayer", "mode axis")
def scatter(layer: Layer, x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    if layer.pick("mode", {"ELEMENT": True, "ND": False}):
        return x.scatter(layer["axis"], _checked(index, x.shape[layer["axis"]]), updates)
    parts = [_checked(part, x.shape[axis]) for axis, part in enumerate(index.unbind(-1))]
    return x.index_put(tuple(parts), updates)


@computes("ONE_HOT", "IOneHotLayer", "axis")
def one_hot(layer: Layer, index: Tensor, values: Tensor, depth: Tensor) -> Tensor:
    index = torch.where(index < 0, index + int(depth), index)
    hits = index.unsqueeze(-1) == torch.arange(int(depth))
    return torch.where(hits, values[1], values[0]).movedim(-1, layer["axis"])


@computes("NON_ZERO")
def non_zero(layer: Layer, x: Tensor) -> Tensor:
    return x.nonzero().T


@computes("REVERSE_SEQUENCE", "IReverseSequenceLayer", "batch_axis sequence_axis")
def reverse_sequence(layer: Layer, x: Tensor, lengths: Tensor) -> Tensor:
    axis = layer["sequence_axis"]
    steps = along(torch.arange(x.shape[axis]), axis, x.dim())
    ends = along(lengths, layer["batch_axis"], x.dim())
    return x.gather(axis, torch.where(steps < ends, ends - 1 - steps, steps).expand(x.shape))


@computes("KV_CACHE_UPDATE", "IKVCacheUpdateLayer", "cache_mode update_form")
def update_cache(layer: Layer, cache: Tensor, update: Tensor, starts: Tensor, *_: Any) -> Tensor:
    layer.pick("cache_mode", {"LINEAR": None})
    if layer["update_form"] not in (None, "PADDED_BHND"):
        raise layer.unknown(f"update_form {layer['update_form']}")
    places = along(starts, 0, 4) + along(torch.arange(update.shape[2]), 2, 4)
    return cache.scatter(2, _checked(places, cache.shape[2]).expand(update.shape), update)
