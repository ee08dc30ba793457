"""Operations on runs of rows that offsets mark: bags of embeddings, and the rows of experts."""

from __future__ import annotations

import math

import torch

from ..builder.arithmetic import matmul, maximum, minimum, reduce, where
from ..builder.control import for_each_step
from ..builder.movement import arange, concat, full, narrow, pad, take, unsqueeze
from ..builder.value import Value
from ..errors import UnsupportedError
from ..findings import DENSE_EXPERTS
from .table import Op, converts

_SUM, _MEAN, _MAX = range(3)


@converts("embedding_bag embedding_bag.padding_idx _embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    op: Op,
    table: Value,
    indices: Value,
    offsets: Value,
    scale_grad: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    has_last_offset: bool,
    padding: int | None = None,
) -> list[Value | None]:
    """A loop that takes the next row of every bag, as often as the longest bag needs."""
    if op.used - {0}:
        raise UnsupportedError("Only the embeddings convert, not the results for the gradient.")
    net = op.net
    count = indices.size(0)
    bags = offsets.size(0) - int(has_last_offset)
    edges = concat([offsets.to(torch.int64), net.vector([count])], 0)
    starts, ends = (unsqueeze(narrow(edges, 0, first, bags), 1) for first in (0, 1))
    if padding is not None and padding < 0:  # The private operators write "none" as -1.
        padding = None if op.name.startswith("_") else padding + table.static_size(0)
    # Append a dummy element, which is read by the bags that have ended.
    indices = pad(indices, {0: (0, 1)})
    weights = None if weights is None else pad(weights, {0: (0, 1)})

    def add_row(step: Value, total: Value, taken: Value) -> list[Value]:
        places = minimum(starts + step, count).reshape([-1])
        chosen = take(indices, 0, places)
        rows = take(table, 0, chosen).wide()
        counts = starts + step < ends
        if weights is not None:
            rows = rows * unsqueeze(take(weights, 0, places), 1)
        if padding is not None:
            counts = counts & ~unsqueeze(chosen, 1).eq(padding)
        merged = maximum(total, rows) if mode == _MAX else total + rows
        return [where(counts, merged, total), taken + counts.to(torch.float32)]

    start = [
        full(net, [bags, table.size(1)], -math.inf if mode == _MAX else 0, torch.float32),
        full(net, [bags, 1], 0, torch.float32),
    ]
    total, taken = for_each_step(reduce("MAX", ends - starts, None), start, add_row)
    return [where(taken > 0, total / taken if mode == _MEAN else total, 0.0), None, None, None]


@converts("_grouped_mm")
@converts("grouped_mm_fallback", namespace="transformers")
def grouped_product(
    op: Op,
    x: Value,
    experts: Value,
    ends: Value | None = None,
    bias: Value | None = None,
    *_: object,
) -> Value:
    """Each run of rows times its expert's matrix. `ends` says where the runs end."""
    if bias is not None or experts.rank != 3:
        raise UnsupportedError("It converts only for a stack of matrices, without a bias.")
    if ends is None:
        return matmul(x, experts)
    op.net.notes.append(DENSE_EXPERTS)
    rows = unsqueeze(arange(op.net, x.size(0)), 1)
    edges = pad(ends.to(torch.int64), {0: (1, 0)})

    def add_expert(expert: Value, result: Value) -> list[Value]:
        own = (rows >= take(edges, 0, expert)) & (rows < take(edges, 0, expert + 1))
        return [where(own, matmul(x, take(experts, 0, expert)), result)]

    start = full(op.net, [x.size(0), experts.size(2)], 0, x.dtype)
    return for_each_step(experts.size(0), [start], add_expert)[0]
