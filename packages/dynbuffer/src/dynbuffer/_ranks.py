"""Which buffers belong to one rank, and the saved table of which rows came from which rank."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

TABLE_SUFFIX = "@ranks"
_PER_RANK = "_dynbuffer_per_rank"
_VERSION = 1


class Part(NamedTuple):
    """One rank's part of a buffer. Only a `MemoryBank` uses `seen` and `seed`."""

    size: int
    seen: int
    seed: int


def position() -> tuple[int, int]:
    """This process's rank and world size: (0, 1) without a process group."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def per_rank(module: nn.Module) -> dict[str, bool]:
    """The module's own buffers that are kept per rank, and whether each is known to hold rows."""
    marked: dict[str, bool] = vars(module).get(_PER_RANK, {})
    return marked


def mark_per_rank(module: nn.Module, name: str, holds_rows: bool) -> None:
    marked = per_rank(module)
    vars(module)[_PER_RANK] = {**marked, name: holds_rows or marked.get(name, False)}


def write_table(parts: Sequence[Part]) -> Tensor:
    return torch.tensor([[_VERSION, *part] for part in parts], dtype=torch.int64, device="cpu")


def deal(rows: Tensor, table: object, rank: int, world: int) -> tuple[Tensor, Part]:
    """This rank's rows: those it saved, or an even share if the world size has changed."""
    parts = _read_table(table, rows)
    if len(parts) == world:
        start = sum(part.size for part in parts[:rank])
        return rows[start : start + parts[rank].size], parts[rank]
    total, seen = len(rows), sum(part.seen for part in parts)
    start, stop = total * rank // world, total * (rank + 1) // world
    share = seen * stop // total - seen * start // total if total else 0
    return rows[start:stop], Part(stop - start, share, parts[rank % len(parts)].seed)


def _read_table(table: object, rows: Tensor) -> list[Part]:
    if isinstance(table, Tensor) and table.dtype == torch.int64 and table.ndim == 2:
        lines = table.tolist() if table.numel() else []
        if lines and lines[0][0] > _VERSION:
            raise ValueError(
                f"its table of ranks has format {lines[0][0]}, and this dynbuffer reads up to "
                f"{_VERSION}. Upgrade dynbuffer."
            )
        parts = [Part(*line[1:]) for line in lines if len(line) == 4 and min(line) >= 0]
        if len(parts) == len(lines) > 0 and rows.shape[:1] == (sum(p.size for p in parts),):
            return parts
    raise ValueError(
        f"its '{TABLE_SUFFIX}' table is damaged or does not match data of shape "
        f"{tuple(rows.shape)}. Delete that key to give every rank all the rows."
    )
