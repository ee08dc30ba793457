"""Exact nearest neighbours in bounded memory.

A matrix product ranks the rows quickly, but rounds. So it only nominates candidates, with a lower
bound on the distance of every other row. The candidates' distances are computed from their
differences. A query whose bound does not prove the result is searched again with more precision.
"""

import math
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import functional as F

from dynbuffer import _compat
from dynbuffer._errors import InvalidValueError

METRICS = "euclidean", "cosine"

BLOCK_ELEMENTS = 2**21  # The size of each temporary tensor.
_MAX_QUERIES = 1024
_SPARE_CANDIDATES = 4
_GROUP = 16
_TRACED_ROWS = 2**16


def search(queries: Tensor, rows: Tensor, k: int, metric: str) -> tuple[Tensor, Tensor]:
    """The distances and indices of the `k` nearest rows. Both inputs are matrices."""
    dtype = torch.promote_types(working_dtype(queries), working_dtype(rows))
    queries = queries.to(dtype)
    if _compat.is_tracing():  # A graph cannot branch on the data, so it ranks in float64 at once.
        _, candidates = _candidates(queries.double(), rows, k, metric, _TRACED_ROWS)
        distances, indices = _nearest(queries, rows, candidates, k, metric)
    else:
        elements_per_query = (k + _SPARE_CANDIDATES) * max(rows.shape[1], 8)
        step = max(1, min(_MAX_QUERIES, BLOCK_ELEMENTS // elements_per_query))
        with torch.autocast(queries.device.type, enabled=False):
            found = [_search_some(some, rows, k, metric) for some in queries.split(step)]
        distances, indices = map(torch.cat, zip(*found, strict=True))
    return (distances if metric == "euclidean" else distances.square() / 2).to(dtype), indices


def working_dtype(tensor: Tensor) -> torch.dtype:
    if tensor.is_complex():
        raise InvalidValueError("Distances need real numbers. Store torch.view_as_real(rows).")
    is_wide = tensor.dtype != torch.float32 and tensor.element_size() >= 4
    return torch.float64 if is_wide else torch.float32


def ranking_dtype(tensor: Tensor) -> torch.dtype:
    """A dtype whose matrix products have its full precision, as TensorFloat-32 has not."""
    with suppress(RuntimeError):  # This raises if the precision was set for one backend.
        if torch.get_float32_matmul_precision() == "highest":
            return working_dtype(tensor)
    return _widest_dtype(tensor)


def rounding_share(dtype: torch.dtype, width: int) -> float:
    """A bound on the error of |a|² + |b|² - 2ab, as a share of |a|² + |b|²."""
    return (width + 8) * torch.finfo(dtype).eps


def check_finite(distances: Tensor, what: str) -> None:
    if not distances.isfinite().all():
        raise InvalidValueError(
            f"{what} hold NaN, infinity or values too large to square, so they have no distances. "
            "For a bank, bank.keep(bank.rows.isfinite().flatten(1).all(1)) drops such rows."
        )


def _search_some(
    queries: Tensor, rows: Tensor, k: int, metric: str, attempt: int = 0
) -> tuple[Tensor, Tensor]:
    """Search for some queries. Attempt 1 ranks in float64, and attempt 2 by exact differences."""
    check_finite(torch.linalg.vector_norm(queries, dim=1), "The queries")
    dtype = _widest_dtype(queries) if attempt else ranking_dtype(queries)
    step = max(BLOCK_ELEMENTS // max(*queries.shape, 1) // _GROUP, 1) * _GROUP
    points = queries.detach().to(dtype)
    bounds, candidates = _candidates(points, rows, k, metric, step, by_product=attempt < 2)
    check_finite(bounds, "The bank's rows")
    distances, indices = _nearest(queries, rows, candidates, k, metric)
    # Scaling to unit length moves each point a little.
    slack = 16 * torch.finfo(dtype).eps if metric == "cosine" else 0
    others = (bounds.amax(1).clamp(min=0).sqrt() - slack).clamp(min=0)
    # Distances that differ only in their last digits count as a tie.
    unproven = others < distances[:, -1] * (1 - 4 * torch.finfo(queries.dtype).eps)
    if attempt < 2 and candidates.shape[1] < len(rows) and unproven.any():
        distances = distances.clone()  # Autograd needs the first ones as they are.
        better = _search_some(queries[unproven], rows, k, metric, attempt + 1)
        distances[unproven], indices[unproven] = better
    return distances, indices


def _candidates(
    queries: Tensor, rows: Tensor, k: int, metric: str, step: int, by_product: bool = True
) -> tuple[Tensor, Tensor]:
    """Each query's `k` and a few more best rows: lower bounds on squared distances, and indices."""
    is_tracing = _compat.is_tracing()
    queries = _embedded(queries, metric)
    # Rounding errors grow with the norms, so centre data that lies far from the origin.
    sample = _embedded(rows[:: 1 + rows.shape[0] // 256].to(queries), metric)
    centre = sample.mean(0)
    is_offset = is_tracing or centre.square().sum() > sample.var(0, correction=0).sum()
    centred = queries - centre if is_offset else queries
    shrink = 1 - rounding_share(queries.dtype, queries.shape[1])
    offsets = shrink * centred.square().sum(1, keepdim=True) if by_product else 0
    count = min(k + _SPARE_CANDIDATES, rows.shape[0])
    bounds = queries.new_full((queries.shape[0], count), torch.inf)
    indices = torch.zeros_like(bounds, dtype=torch.int64)
    moved = scores = None
    for start in range(0, rows.shape[0], step):
        block = _embedded(rows[start : start + step].to(queries), metric)
        if is_tracing or block.shape[0] < step:  # Full blocks reuse memory, which is faster.
            moved = scores = None
        if by_product:
            if is_offset:
                block = moved = torch.sub(block, centre, out=moved)
            norms = torch.linalg.vector_norm(block, dim=1, keepdim=True).square()
            scores = torch.addmm(norms, block, centred.T, beta=shrink, alpha=-2, out=scores)
            offsets = offsets + 0 * norms.max()  # One NaN spoils all bounds, so that it is noticed.
        else:
            scores = torch.cdist(block, queries, compute_mode="donot_use_mm_for_euclid_dist") ** 2
        _keep_lowest(bounds, indices, scores, start)
    return bounds + offsets, indices


def _keep_lowest(bounds: Tensor, indices: Tensor, scores: Tensor, start: int) -> None:
    """Merge a block's `scores` (rows by queries, from row `start`) into each query's lowest.

    Only the groups of rows with the lowest minima are examined, which is faster than one `topk`.
    """
    height = scores.shape[0]
    count = bounds.shape[1]
    minima = scores.unflatten(0, (math.gcd(height, _GROUP), -1)).amin(0)
    groups = minima.shape[0]
    active = torch.arange(scores.shape[1], device=scores.device)
    if not _compat.is_tracing():  # Skip the queries for which this block has no better row.
        active = active[minima.amin(0) < bounds.amax(1)]
    chosen = minima.T[active].topk(min(count, groups), largest=False, sorted=False).indices
    found = (chosen[:, :, None] + torch.arange(0, height, groups, device=scores.device)).flatten(1)
    merged = torch.cat([bounds[active], scores[found, active[:, None]]], 1)
    bounds[active], order = merged.topk(count, largest=False, sorted=False)
    indices[active] = torch.cat([indices[active], found + start], 1).gather(1, order)


def _nearest(
    queries: Tensor, rows: Tensor, candidates: Tensor, k: int, metric: str
) -> tuple[Tensor, Tensor]:
    queries = queries.to(_widest_dtype(queries)) if metric == "cosine" else queries
    neighbours = F.embedding(candidates.to(rows.device), rows).to(queries)
    differences = _embedded(neighbours, metric) - _embedded(queries, metric)[:, None]
    distances, order = torch.linalg.vector_norm(differences, dim=2).topk(k, largest=False)
    return distances, candidates.gather(1, order)


def _embedded(rows: Tensor, metric: str) -> Tensor:
    """Points whose Euclidean distances are in the order of the metric's."""
    if metric == "euclidean":
        return rows
    norms = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    # A row of zeros has no direction. It gets an axis of its own, at right angles to all others.
    is_zero = (norms == 0).to(rows.dtype)
    return torch.cat([rows / (norms + is_zero), is_zero], -1)


def _widest_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.device.type == "mps" else torch.float64
