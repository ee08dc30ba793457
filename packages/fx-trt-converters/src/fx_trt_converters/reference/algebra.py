"""Reductions, matrix products, normalisation, attention and ranking."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .plan import Layer, along, axes_in, computes


def _extreme(x: Tensor, axis: int, largest: bool) -> Tensor:
    if x.shape[axis]:
        return x.amax(axis, keepdim=True) if largest else x.amin(axis, keepdim=True)
    limits = (-math.inf, math.inf)
    if not x.is_floating_point():
        limits = (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return x.sum(axis, keepdim=True).fill_(limits[not largest])


@computes("REDUCE", "IReduceLayer", "op axes keep_dims")
def reduce(layer: Layer, x: Tensor) -> Tensor:
    axes = axes_in(layer["axes"])
    count = math.prod(x.shape[axis] for axis in axes)
    step = layer.pick(
        "op",
        {
            "SUM": lambda x, axis: x.sum(axis, keepdim=True),
            "AVG": lambda x, axis: x.sum(axis, keepdim=True),
            "PROD": lambda x, axis: x.prod(axis, keepdim=True),
            "MAX": lambda x, axis: _extreme(x, axis, True),
            "MIN": lambda x, axis: _extreme(x, axis, False),
        },
    )
    for axis in reversed(axes):
        x = step(x, axis)
    x = x / count if layer["op"] == "AVG" else x
    return x if layer["keep_dims"] else x.squeeze(axes)


@computes("CUMULATIVE", "ICumulativeLayer", "op exclusive reverse")
def cumulative(layer: Layer, x: Tensor, given: Tensor) -> Any:
    axis = int(given)
    x = x.flip(axis) if layer["reverse"] else x
    x = layer.pick("op", {"SUM": torch.cumsum})(x, axis)
    if layer["exclusive"] and x.shape[axis]:
        x = x.roll(1, axis).index_fill(axis, torch.tensor(0), 0)
    return x.flip(axis) if layer["reverse"] else x


@computes("TOPK", "ITopKLayer", "op k axes")
def top_k(layer: Layer, x: Tensor, given: Tensor | None = None) -> list[Tensor]:
    (axis,) = axes_in(layer["axes"])
    largest = layer.pick("op", {"MAX": True, "MIN": False})
    k = layer["k"] if given is None else int(given)
    if k == 1:  # Among equals, the lower index comes first.
        return list(x.max(axis, keepdim=True) if largest else x.min(axis, keepdim=True))
    return [part.narrow(axis, 0, k) for part in x.sort(dim=axis, descending=largest, stable=True)]


@computes("SOFTMAX", "ISoftMaxLayer", "axes")
def softmax(layer: Layer, x: Tensor) -> Tensor:
    (axis,) = axes_in(layer["axes"])
    return x.softmax(axis)


@computes("MATRIX_MULTIPLY", "IMatrixMultiplyLayer", "op0 op1")
def matrix_multiply(layer: Layer, a: Tensor, b: Tensor) -> Any:
    forms = {"NONE": lambda x: x, "TRANSPOSE": lambda x: x.mT}
    a = layer.pick("op0", forms | {"VECTOR": lambda x: x.unsqueeze(-2)})(a)
    b = layer.pick("op1", forms | {"VECTOR": lambda x: x.unsqueeze(-1)})(b)
    vectors = [axis for axis, op in ((-2, "op0"), (-1, "op1")) if layer[op] == "VECTOR"]
    return (a @ b).squeeze(vectors)


@computes("EINSUM", "IEinsumLayer", "equation")
def einsum(layer: Layer, *operands: Tensor) -> Tensor:
    return torch.einsum(layer["equation"], *operands)


@computes("NORMALIZATION", "INormalizationLayer", "axes epsilon num_groups")
def normalization(layer: Layer, x: Tensor, scale: Tensor, shift: Tensor) -> Any:
    groups = layer["num_groups"]
    axes = axes_in(layer["axes"])
    data = x
    if groups > 1:
        data = x.reshape(x.shape[0], groups, -1)
        axes = [2]
        # The first version of the layer has a scale for each group, the second for each channel.
        scale, shift = (w.repeat_interleave(x.shape[1] // w.shape[1], 1) for w in (scale, shift))
    centred = data - data.mean(axes, keepdim=True)
    deviation = (centred.square().mean(axes, keepdim=True) + layer["epsilon"]).sqrt()
    return (centred / deviation).reshape(x.shape) * scale + shift


@computes("LRN", "ILRNLayer", "window_size alpha beta k")
def local_response(layer: Layer, x: Tensor) -> Any:
    size = layer["window_size"]
    squares = torch.nn.functional.pad(x.square(), [0, 0, 0, 0, size // 2, size // 2])
    return x / (layer["k"] + layer["alpha"] * squares.unfold(-3, size, 1).mean(-1)) ** layer["beta"]


_UNKNOWN_ATTENTION = ("normalization_quantize_scale", "query_lengths", "key_value_lengths")


@computes(
    "ATTENTION_INPUT",
    "IAttentionInputLayer",
    " ".join(("norm_op causal causal_kind mask query_form key_value_form", *_UNKNOWN_ATTENTION)),
)
def attention(layer: Layer, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    """The whole attention. The network shows it as an input layer and an output layer."""
    for name in (*_UNKNOWN_ATTENTION, "query_form", "key_value_form"):
        if layer[name] not in (None, "PADDED_BHND"):
            raise layer.unknown(name)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT
    if layer.outputs[0].dtype == torch.float16:  # On a GPU they may overflow.
        scores = scores.half().float()
    rows, columns = scores.shape[-2:]
    kind = layer["causal_kind"] or ("UPPER_LEFT" if layer["causal"] else "NONE")
    if kind != "NONE":
        offsets = {"UPPER_LEFT": 0, "LOWER_RIGHT": columns - rows}
        if kind not in offsets:
            raise layer.unknown(f"causal_kind {kind}")
        visible = torch.ones(rows, columns, dtype=torch.bool).tril(offsets[kind])
        scores = scores.masked_fill(~visible, -math.inf)
    if layer["mask"] is not None:
        mask = rest[0]
        scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    normalize = layer.pick("norm_op", {"SOFTMAX": lambda x: x.softmax(-1), "NONE": lambda x: x})
    return normalize(scores) @ value


@computes("ATTENTION_OUTPUT")
def attention_output(layer: Layer, result: Tensor) -> Tensor:
    return result


@computes("ROTARY_EMBEDDING", "IRotaryEmbeddingLayer", "interleaved rotary_embedding_dim")
def rotary(layer: Layer, x: Tensor, cos: Tensor, sin: Tensor, places: Tensor | None = None) -> Any:
    width = layer["rotary_embedding_dim"] or x.shape[-1]
    cos, sin = ((table if places is None else table[places]).unsqueeze(1) for table in (cos, sin))
    turned = x[..., :width]
    pair_axis = -1 if layer["interleaved"] else -2
    a, b = turned.unflatten(-1, (-1, 2) if layer["interleaved"] else (2, -1)).unbind(pair_axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], pair_axis).flatten(-2)
    return torch.cat([turned, x[..., width:]], -1)


@computes("RAGGED_SOFTMAX")
def ragged_softmax(layer: Layer, x: Tensor, lengths: Tensor) -> Tensor:
    inside = along(torch.arange(x.shape[-1]), -1, x.dim()) < lengths
    return torch.where(inside, x.masked_fill(~inside, -math.inf).softmax(-1), 0)


@computes("NMS", "INMSLayer", "bounding_box_format topk_box_limit")
def suppress(
    layer: Layer,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor,
    overlap: Tensor | None = None,
    floor: Tensor | None = None,
) -> list[Tensor]:
    """Rows of (batch, class, box), by falling score within each batch, and their number."""
    first, second = boxes[..., :2], boxes[..., 2:]
    if layer.pick("bounding_box_format", {"CORNER_PAIRS": False, "CENTER_SIZES": True}):
        first, second = first - second / 2, first + second / 2
    corners = torch.stack([torch.minimum(first, second), torch.maximum(first, second)], -2)
    corners = corners if boxes.dim() == 4 else corners.unsqueeze(2)
    corners = corners.expand(*scores.shape, 2, 2)
    rows = []
    for batch, table in enumerate(scores):
        kept: list[list[int]] = [[] for _ in range(table.shape[1])]
        order = table.flatten().argsort(descending=True, stable=True)[: layer["topk_box_limit"]]
        for box, kind in (divmod(index, len(kept)) for index in order.tolist()):
            if table[box, kind] <= (0 if floor is None else floor) or len(kept[kind]) >= most:
                continue
            ratios = _overlaps(corners[batch, box, kind], corners[batch, kept[kind], kind])
            if not (ratios > (0 if overlap is None else overlap)).any():
                kept[kind].append(box)
                rows.append([batch, kind, box])
    return [torch.tensor(rows).reshape(-1, 3), torch.tensor(len(rows))]


def _overlaps(box: Tensor, others: Tensor) -> Tensor:
    """Intersection over union, of boxes given as their lowest and highest corner."""
    sides = torch.minimum(box[1], others[:, 1]) - torch.maximum(box[0], others[:, 0])
    shared = sides.clamp(min=0).prod(-1)
    return shared / ((box[1] - box[0]).prod() + (others[:, 1] - others[:, 0]).prod(-1) - shared)
