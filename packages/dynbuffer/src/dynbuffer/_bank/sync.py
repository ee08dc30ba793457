"""Keep a bank the same on every rank. Each function raises on all ranks or on none."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from dynbuffer._bank.channel import Channel
from dynbuffer._bank.store import Columns, State, are_identical, length, sliced
from dynbuffer._errors import InvalidValueError
from dynbuffer._load.tensors import checksum


def compare(channel: Channel, state: State, note: Any, is_compared: bool = False) -> list[Any]:
    """Check that the ranks hold the same bank. `note` travels along; all ranks' are returned."""
    edits = channel.overwritten_edits
    counts = " after ".join([f"{state.size} rows ({state.seen} seen, seed {state.seed})", *edits])
    edits.clear()
    banks, are_compared, notes = zip(*channel.exchange([counts, is_compared, note]), strict=True)
    if len(set(banks)) == 1 and state.size and not all(are_compared):
        banks = tuple(channel.exchange(summary(state.readable(None).columns)))
    if len(set(banks)) > 1:
        raise InvalidValueError(
            f"The ranks hold different banks: {channel.describe(banks)}. Load, clear or edit a "
            "bank on every rank alike. Rows that are added before the process group exists must "
            "be the same everywhere, so seed them. For each rank's own rows, use local=True."
        )
    return list(notes)


def same_rows(channel: Channel, state: State, columns: Columns) -> Columns:
    summaries = compare(channel, state, summary(columns), state.is_compared)
    if len(set(summaries)) > 1:
        raise InvalidValueError(
            f"The ranks passed different rows: {channel.describe(summaries)}. Rows that are "
            "assigned, or appended with replicated=True, must be the same on every rank. To "
            "collect each rank's rows, append them to a bank without replicated=True."
        )
    return columns


def first_ranks_indices(channel: Channel, state: State, indices: Tensor) -> Tensor:
    return channel.gather(indices, compare(channel, state, len(indices)))[0]


def gathered_batch(channel: Channel, state: State, batch: Columns) -> Columns:
    own = layout(batch, on_gpu=state.device.type == "cuda")
    layouts = compare(channel, state, own, state.is_compared)
    rows = all_rows(channel, batch, layouts, state.device)
    ends = pairwise(accumulate((each["count"] for each in layouts), initial=0))
    batches = [sliced(rows, start, stop) for start, stop in ends if start < stop]
    # Two of many ranks may agree by chance, so raise only if every batch has a duplicate.
    if batches and all(any(a is not b and are_identical(a, b) for b in batches) for a in batches):
        raise InvalidValueError(
            "Several ranks appended the same batch, so the bank would hold its rows twice. Give "
            "each rank its own data. If you have gathered the batch already, use replicated=True. "
            "Under tensor parallelism, pass the data-parallel ranks as group=. To start all ranks "
            "with the same rows, assign bank.rows. Append labels as a column beside their features."
        )
    return rows


def layout(columns: Columns, on_gpu: bool = False) -> dict[str, Any]:
    """What the other ranks must know to receive these columns."""
    forms = {n: [str(t.dtype).removeprefix("torch."), *t.shape[1:]] for n, t in columns.items()}
    return {"count": length(columns), "forms": forms, "on_gpu": on_gpu}


def all_rows(channel: Channel, own: Columns, layouts: list[Any], gpu: Any = None) -> Columns:
    """The columns of all ranks, in rank order. A rank without rows need not know their forms."""
    counts = [each["count"] for each in layouts]
    forms = layouts[counts.index(max(counts))]["forms"]
    if any(each["count"] and each["forms"] != forms for each in layouts):
        raise InvalidValueError(
            "All ranks need the same columns, with rows of one dtype and shape, but they have "
            f"{channel.describe(each['forms'] for each in layouts)}."
        )
    device = gpu if channel.has_nccl and all(each["on_gpu"] for each in layouts) else "cpu"
    columns = {}
    for name, (dtype, *shape) in forms.items():
        empty = torch.empty((0, *shape), dtype=getattr(torch, dtype), device=device)
        rows = own[name].to(device) if length(own) else empty
        columns[name] = torch.cat(channel.gather(rows, counts))
    return columns


def summary(columns: Columns) -> str:
    total = sum(checksum(column) for column in columns.values())
    return f"{length(columns)} rows with checksum {total % 2**64:x}"
