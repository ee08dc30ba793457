"""Scaled dot-product attention, and its static cache."""

from __future__ import annotations

import math

import torch

from ..builder.arithmetic import matmul, reduce, where
from ..builder.movement import along, arange, broadcast_shape, expand, narrow, squeeze, unsqueeze
from ..builder.value import Operand, Value
from ..compat.library import trt
from .shapes import repeat_interleave
from .table import Op, converts

_LOW_ROW = -1e3
_ABSORBING_ROW = -1e8


@converts("scaled_dot_product_attention")
def attention(
    op: Op,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    *,
    scale: Operand | None,
    enable_gqa: bool = False,
) -> Value:
    """Causal only where the call says so: a mask is always applied as the mask that it is."""
    if scale is None:
        width = query.size(-1)
        scale = width**-0.5 if isinstance(width, int) else width.to(torch.float32) ** -0.5
    query = (query * scale).to(key.dtype)
    if causal and mask is not None:
        mask = _hide(mask, _causal_mask(query, key))
        causal = False
    if mask is not None and mask.dtype not in (torch.bool, query.dtype):
        query, mask = _narrow_mask(query, mask)
    if _fits_layer(query, key, value, enable_gqa):
        result = _layer(query, key, value, mask, causal)
    else:
        if enable_gqa:
            key, value = (
                repeat_interleave(op, x, query.size(-3) // x.size(-3), -3) for x in (key, value)
            )
        result = _spelled_out(query, key, value, _causal_mask(query, key) if causal else mask)
    return result if mask is None else zero_hidden_rows(result, mask)


def zero_hidden_rows(result: Value, mask: Value) -> Value:
    """PyTorch gives zeros for a query that may attend to nothing, where softmax gives NaN."""
    attends = reduce("MAX", mask, -1, keep=True)
    return where(attends if mask.dtype == torch.bool else ~attends.eq(-math.inf), result, 0)


@converts("update_cache", namespace="fx_trt")
def update_cache(op: Op, cache: Value, positions: Value, update: Value) -> Value:
    """TensorRT 10.15 brought the layer. Its output is the memory of its input."""
    if not hasattr(op.net.definition, "add_kv_cache_update"):
        places = expand(along(positions, 2, 4), update.shape)
        return op.net.emit("scatter", cache, places, update, trt.ScatterMode.ELEMENT, axis=2)
    first = narrow(positions.lift(1), 0, 0, 1).to(torch.int32)
    starts = expand(first, [cache.size(0)])
    return op.net.emit("kv_cache_update", cache, update, starts, trt.KVCacheMode.LINEAR)


def _narrow_mask(query: Value, mask: Value) -> tuple[Value, Value]:
    """Cast a float32 mask to half precision, where a row that is all -1e9 would be all -inf.

    Softmax ignores a shift, so such a row is raised to 0. If it is so low that adding the scores
    to it changes nothing in float32, its query becomes 0 to match.
    """
    top = reduce("MAX", mask, -1, keep=True)
    shift = where((top < _LOW_ROW) & (top > -math.inf), top, 0)
    return where(top < _ABSORBING_ROW, 0, query), (mask - shift).to(query.dtype)


def _causal_mask(query: Value, key: Value) -> Value:
    rows, columns = (arange(query.net, x.size(-2)) for x in (query, key))
    return ~(columns > unsqueeze(rows, 1))


def _hide(x: Value, visible: Value) -> Value:
    return x & visible if x.dtype == torch.bool else where(visible, x, -math.inf)


def _fits_layer(query: Value, key: Value, value: Value, grouped: bool) -> bool:
    """TensorRT 10.14 brought the layer. It broadcasts nothing and has one head size."""
    if not hasattr(query.net.definition, "add_attention"):
        return False
    if not query.rank == key.rank == value.rank or query.rank not in (3, 4):
        return False
    q, k, v = ((1, *x.dims)[-4:] for x in (query, key, value))
    heads_fit = k[1] == v[1] and min(q[1], k[1]) > 0 and (grouped or q[1] == k[1])
    return heads_fit and q[0] == k[0] == v[0] and q[3] == k[3] == v[3] > 0


def _layer(query: Value, key: Value, value: Value, mask: Value | None, causal: bool) -> Value:
    net, rank = query.net, query.rank
    operands = (query.lift(4), key.lift(4), value.lift(4), trt.AttentionNormalizationOp.SOFTMAX)
    if hasattr(net.definition, "add_attention_v2"):
        kind = trt.CausalMaskKind.UPPER_LEFT if causal else trt.CausalMaskKind.NONE
        layer = net.add("attention_v2", *operands, kind, decomposable=True)
    else:
        layer = net.add("attention", *operands, causal, decomposable=True)
    if mask is not None:
        layer.mask = expand(mask, [-1, -1, query.size(-2), key.size(-2)]).trt
    return net.output(layer) if rank == 4 else squeeze(net.output(layer), [0])


def _spelled_out(query: Value, key: Value, value: Value, mask: Value | None) -> Value:
    scores = matmul(query, key, transpose_b=True)
    if mask is not None:
        scores = expand(scores, broadcast_shape([scores, mask]))
        scores = _hide(scores, mask) if mask.dtype == torch.bool else scores + mask
    return matmul(query.net.emit("softmax", scores, axes=1 << (scores.rank - 1)), value)
