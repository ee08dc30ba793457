"""Inverses, determinants and linear systems, by elimination in a loop.

TensorRT has no layers for these. The loops suit the small matrices of geometry and statistics.
Where PyTorch raises an error for a matrix that is singular or not positive, these give NaN.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from ..builder.arithmetic import matmul, maximum, reduce, where
from ..builder.control import for_each_step
from ..builder.movement import (
    arange,
    broadcast_shape,
    concat,
    expand,
    full,
    narrow,
    squeeze,
    take,
    transpose,
    unsqueeze,
)
from ..builder.value import Value
from .table import Op, converts

_TAYLOR_TERMS = 12


@dataclass(frozen=True)
class _Elimination:
    solution: Value
    pivots: Value
    """Their product is the determinant."""
    info: Value
    """As in LAPACK: 0, or the first pivot that is 0, counted from 1."""


def _rows(a: Value) -> Value:
    return unsqueeze(arange(a.net, a.size(-1)), 1)


def _identity(a: Value) -> Value:
    return _rows(a).eq(arange(a.net, a.size(-1))).to(a.dtype)


def _line(a: Value, dim: int, index: Value) -> Value:
    """A row or column, with its axis kept."""
    return take(a, dim, index.reshape([1]))


def _first(failed: Value) -> Value:
    """Counted from 1, the first true element of each column vector; 0 if there is none."""
    size = failed.size(-2)
    places = unsqueeze(arange(failed.net, size), 1) + 1
    return reduce("MIN", where(failed, places, size + 1), [-2, -1]) % (size + 1)


def _eliminate(a: Value, b: Value | None = None) -> _Elimination:
    """Gauss-Jordan elimination with partial pivoting, of `a x = b`."""
    n = a.size(-1)
    rows = _rows(a)
    system = a
    if b is not None:
        batch = broadcast_shape([narrow(narrow(x, -1, 0, 1), -2, 0, 1) for x in (a, b)])[:-2]
        system = concat([expand(x, [*batch, -1, -1]) for x in (a, b)], -1)

    def clear_column(k: Value, m: Value, pivots: Value) -> list[Value]:
        sizes = where(rows < k, -1.0, abs(_line(m, -1, k)))
        best = where(sizes.eq(reduce("MAX", sizes, -2, keep=True)), rows, n - 1)
        chosen = reduce("MIN", best, -2, keep=True)
        row = reduce("SUM", where(rows.eq(chosen), m, 0.0), -2, keep=True)
        m = where(rows.eq(chosen), _line(m, -2, k), m)
        pivot = _line(row, -1, k)
        row = row / where(pivot.eq(0), 1.0, pivot)
        signed = where(chosen.eq(k), pivot, -pivot)
        return [
            where(rows.eq(k), row, m - _line(m, -1, k) * row),
            where(rows.eq(k), signed, pivots),
        ]

    start = [system, full(a.net, [*system.shape[:-1], 1], 1, a.dtype)]
    system, pivots = for_each_step(n, start, clear_column)
    solution = system if b is None else narrow(system, -1, n, b.size(-1))
    solution = where(reduce("MAX", pivots.eq(0), -2, keep=True), math.nan, solution)
    return _Elimination(solution, squeeze(pivots, [-1]), _first(pivots.eq(0)))


def _solve(a: Value, b: Value, left: bool = True) -> Value:
    if left:
        return _eliminate(a, b).solution
    return _t(_eliminate(_t(a), _t(b)).solution)


def _t(a: Value) -> Value:
    return transpose(a, -1, -2)


def _triangle(a: Value, upper: bool, unit: bool = False) -> Value:
    rows = _rows(a)
    columns = arange(a.net, a.size(-1))
    a = where(rows > columns if upper else rows < columns, 0.0, a)
    return where(rows.eq(columns), 1.0, a) if unit else a


@converts("linalg_inv linalg_inv_ex inverse", cast="wide")
def inverse(op: Op, a: Value, *, check_errors: bool = False) -> Value | list[Value]:
    found = _eliminate(a, _identity(a))
    return [found.solution, found.info] if op.name.endswith("_ex") else found.solution


@converts("linalg_solve linalg_solve_ex", cast="wide")
def solve(op: Op, a: Value, b: Value, *, left: bool, check_errors: bool = False) -> Any:
    is_vector = b.rank == 1 or b.dims == a.dims[:-1]
    result = squeeze(_solve(a, unsqueeze(b, -1)), [-1]) if is_vector else _solve(a, b, left)
    if op.name == "linalg_solve":
        return result
    return [result, _eliminate(a).info if 1 in op.used else None]


@converts("linalg_solve_triangular", cast="wide")
def solve_triangular(
    op: Op, a: Value, b: Value, *, upper: bool, left: bool, unitriangular: bool
) -> Value:
    return _solve(_triangle(a, upper, unitriangular), b, left)


@converts("triangular_solve", cast="wide")
def triangular_solve(
    op: Op, b: Value, a: Value, upper: bool, transposed: bool, unit: bool
) -> list[Value]:
    triangle = _triangle(a, upper, unit)
    result = _solve(_t(triangle) if transposed else triangle, b)
    return [result, expand(a, [*result.shape[:-2], -1, -1])]


@converts("linalg_det det", cast="wide")
def determinant(op: Op, a: Value) -> Value:
    if a.dims[-1] == 0:
        return full(op.net, a.shape[:-2], 1, a.dtype)
    return reduce("PROD", _eliminate(a).pivots, -1)


@converts("linalg_slogdet slogdet logdet", cast="wide")
def log_determinant(op: Op, a: Value) -> Value | list[Value]:
    is_empty = a.dims[-1] == 0
    pivots = full(op.net, [*a.shape[:-2], 1], 1, a.dtype) if is_empty else _eliminate(a).pivots
    sign, size = (
        reduce("PROD", pivots.unary("SIGN"), -1),
        reduce("SUM", abs(pivots).unary("LOG"), -1),
    )
    return where(sign < 0, math.nan, size) if op.name == "logdet" else [sign, size]


@converts("linalg_cholesky linalg_cholesky_ex cholesky", cast="wide")
def cholesky(op: Op, a: Value, upper: bool = False, check_errors: bool = False) -> Any:
    a, rows, columns = _t(a) if upper else a, _rows(a), arange(op.net, a.size(-1))

    def finish_column(k: Value, m: Value) -> list[Value]:
        column = _line(m, -1, k)
        column = where(rows < k, 0.0, column / _line(column, -2, k).unary("SQRT"))
        return [where(columns.eq(k), column, where(columns > k, m - column * _t(column), m))]

    (lower,) = for_each_step(a.size(-1), [a], finish_column)
    diagonal = reduce("SUM", where(rows.eq(columns), lower, 0.0), -1, keep=True)
    result = _t(lower) if upper else lower
    return [result, _first(~(diagonal > 0))] if op.name.endswith("_ex") else result


@converts("cholesky_solve", cast="wide")
def cholesky_solve(op: Op, b: Value, factor: Value, upper: bool) -> Value:
    lower = _triangle(_t(factor) if upper else factor, upper=False)
    return _solve(_t(lower), _solve(lower, b))


@converts("cholesky_inverse", cast="wide")
def cholesky_inverse(op: Op, factor: Value, upper: bool) -> Value:
    return cholesky_solve(op, _identity(factor), factor, upper)


@converts("linalg_matrix_exp matrix_exp", cast="wide")
def exponential(op: Op, a: Value) -> Value:
    """Taylor's series for the matrix halved until its norm is below 1, squared as many times."""
    norm = reduce("MAX", reduce("SUM", abs(a), -2, keep=True), -1, keep=True)
    halvings = (maximum(norm, 1).unary("LOG") / math.log(2)).unary("CEIL")
    halvings = where(halvings < 200, halvings, 0.0)  # Infinity and NaN must not loop for ever.
    small = a / op.net.value(2.0) ** halvings
    result = expand(_identity(a), a.shape)
    for term in range(_TAYLOR_TERMS, 0, -1):
        result = _identity(a) + matmul(small, result) / term

    def square(step: Value, m: Value) -> list[Value]:
        return [where(step.to(m.dtype) < halvings, matmul(m, m), m)]

    return for_each_step(reduce("MAX", halvings, None).to(torch.int64), [result], square)[0]
