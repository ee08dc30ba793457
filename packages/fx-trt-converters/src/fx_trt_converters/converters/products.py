"""Matrix products and distances."""

from __future__ import annotations

import torch

from ..builder.arithmetic import matmul, maximum, reduce
from ..builder.movement import take, transpose, unsqueeze
from ..builder.value import Value
from .reductions import vector_norm
from .table import Op, converts

_DIRECT_ROWS = 25  # Up to here, torch.cdist subtracts rather than multiplies.


@converts("matmul mm bmm mv dot vdot")
def product(op: Op, a: Value, b: Value) -> Value:
    return matmul(a, b)


@converts("linear")
def linear(op: Op, x: Value, weight: Value, bias: Value | None) -> Value:
    result = matmul(x, weight, transpose_b=True)
    return result if bias is None else result + bias


@converts("addmm addmv baddbmm addbmm")
def add_product(op: Op, bias: Value, a: Value, b: Value, *, beta: float, alpha: float) -> Value:
    result = matmul(a, b)
    if op.name == "addbmm":
        result = reduce("SUM", result, 0)
    # A `beta` of 0 drops the bias, even if that holds NaN.
    return result * alpha if beta == 0 else result * alpha + bias * beta


@converts("bilinear")
def bilinear(op: Op, a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    pairs = unsqueeze(a, -1) * unsqueeze(b, -2)
    size = weight.size(1) * weight.size(2)
    return linear(
        op, pairs.reshape([*a.shape[:-1], size]), weight.reshape([weight.size(0), size]), bias
    )


@converts("cdist _cdist_forward _euclidean_dist", cast="wide")
def cdist(op: Op, a: Value, b: Value, p: float = 2, mode: int | None = 1) -> Value:
    many = any(not 0 <= x.dims[-2] <= _DIRECT_ROWS for x in (a, b))
    if p != 2 or mode == 2 or not (mode == 1 or many):
        return vector_norm(op, unsqueeze(a, -2) - unsqueeze(b, -3), p, -1, False)
    squares_a, squares_b = (reduce("SUM", x * x, -1, keep=True) for x in (a, b))
    squared = squares_a + transpose(squares_b, -1, -2) - matmul(a, b, transpose_b=True) * 2
    return maximum(squared, 0).unary("SQRT")


@converts("pdist _pdist_forward", cast="wide")
def pdist(op: Op, x: Value, p: float) -> Value:
    pairs = torch.triu_indices(x.static_size(0), x.static_size(0), 1)
    a, b = (take(x, 0, op.net.value(rows)) for rows in pairs)
    return vector_norm(op, a - b, p, -1, False)
