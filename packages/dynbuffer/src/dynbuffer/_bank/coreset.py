"""Exact greedy k-center: again and again, pick the row that is farthest from all earlier picks.

A row's distance to the picks only falls. So the picks among the farthest thousand rows are
those of the plain algorithm, for as long as they are farther than every other row was. The other
rows need only an upper bound, which one matrix product renews for many picks at once.
"""

import torch
from torch import Tensor
from tqdm.auto import tqdm  # type: ignore[import-untyped]

from dynbuffer._bank import search

_CANDIDATES = 1024
_SECONDS_UNTIL_PROGRESS_BAR = 3


def greedy_k_center(rows: Tensor, count: int) -> Tensor:
    """The indices of `count` rows of a matrix, in the order of picking. Row 0 comes first."""
    dtype = search.working_dtype(rows)
    bounds = torch.full((len(rows),), torch.inf, dtype=dtype, device=rows.device)
    picks: list[int] = []
    new_picks = [0]
    progress = tqdm(total=count, desc="Coreset", unit="row", delay=_SECONDS_UNTIL_PROGRESS_BAR)
    with progress, torch.no_grad(), torch.autocast(rows.device.type, enabled=False):
        while len(picks) + len(new_picks) < count:
            picks += new_picks
            progress.update(len(new_picks))
            if new_picks:
                _lower_bounds(bounds, rows, rows[new_picks])
                bounds[new_picks] = -torch.inf  # Even among duplicates, no row is picked twice.
            new_picks = _next_picks(bounds, rows, picks, count - len(picks))
        progress.update(count - len(picks))
    return torch.tensor((picks + new_picks)[:count], dtype=torch.int64, device=rows.device)


def _lower_bounds(bounds: Tensor, rows: Tensor, picked: Tensor) -> None:
    """Lower each row's upper bound on its distance to the picks, given some new ones."""
    dtype = search.ranking_dtype(rows)
    centre = picked.to(dtype).mean(0)
    picked = picked.to(dtype) - centre
    widen = 1 + search.rounding_share(dtype, rows.shape[1])
    picked_norms = widen * picked.square().sum(1, keepdim=True)
    step = max(1, search.BLOCK_ELEMENTS // max(picked.shape))
    squares = []
    for block in rows.split(step):
        block = block.to(dtype) - centre
        nearest = torch.addmm(picked_norms, picked, block.T, alpha=-2).amin(0)
        squares.append(nearest + widen * torch.linalg.vector_norm(block, dim=1).square())
    distances = torch.cat(squares).clamp(min=0).sqrt()
    search.check_finite(distances, "The bank's rows")
    torch.minimum(bounds, distances.to(bounds.dtype), out=bounds)


def _next_picks(bounds: Tensor, rows: Tensor, picks: list[int], most: int) -> list[int]:
    """Pick among the farthest rows while they beat all others, and make their bounds exact."""
    left = len(rows) - len(picks)
    highest, indices = bounds.topk(min(_CANDIDATES + 1, left))
    rest = float(highest[-1]) if left > _CANDIDATES else 0.0
    indices = indices[:_CANDIDATES].sort().values
    candidates = rows[indices].to(bounds.dtype)
    distances = search.search(candidates, rows[picks], 1, "euclidean")[0][:, 0]
    new_picks: list[int] = []
    while len(new_picks) < most:
        farthest, position = distances.max(0)
        if float(farthest) < rest:
            break
        new_picks.append(int(position))
        to_pick = torch.linalg.vector_norm(candidates - candidates[position], dim=1)
        torch.minimum(distances, to_pick, out=distances)
        distances[position] = -torch.inf
    bounds[indices] = distances
    return indices[new_picks].tolist()
