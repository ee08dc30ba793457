"""What a bank keeps when a batch arrives."""

import hashlib
import struct

import torch
from torch import Tensor

from dynbuffer._bank.checks import check_match
from dynbuffer._bank.saved import LABELS, PRIORITY
from dynbuffer._bank.store import Columns, State, Store, length, sliced
from dynbuffer._errors import InvalidValueError

POLICIES = "fifo", "reservoir", "balanced"

_DRAWS_PER_HASH = 128


def appended(state: State, batch: Columns, policy: str, max_rows: int | None) -> Store:
    count = length(batch)
    store = state.store
    seen = max(state.seen, store.size)
    if policy == "balanced":
        labels = batch.get(LABELS)
        if labels is None or labels.ndim != 1 or not torch.can_cast(labels.dtype, torch.int64):
            raise InvalidValueError("A balanced bank needs labels=, with one integer for each row.")
        batch = {**batch, PRIORITY: priorities(state.seed, seen, count)}
    if not store.size or (PRIORITY in batch) != (PRIORITY in store.block):
        store = _prepared(state, batch)
    check_match(batch, store.block)
    if not count:
        return store
    if max_rows is None:
        return store.extended(batch, None)
    free = max_rows - store.size
    if policy != "fifo" and free and seen > store.size:
        raise InvalidValueError(
            f"This bank holds a sample of {store.size} out of {seen} rows, but has "
            f"max_rows={max_rows}. New rows would fill the gap, and the sample would favour them. "
            f"Build it with max_rows={store.size}, or call bank.keep(range(len(bank))) to start a "
            "new sample from these rows."
        )
    if count <= free:
        return store.extended(batch, max_rows)
    if policy == "fifo":
        return store.slid(batch, max_rows)
    if free:
        store = store.extended(sliced(batch, 0, free), max_rows)
        batch = sliced(batch, free, count)
    if policy == "reservoir":
        sources = reservoir_slots(state.seed, seen + free, count - free, max_rows)
    else:
        store = store.joined(max_rows)
        sources = _balanced_slots(store.window(), batch)
    return store.overwritten(batch, sources) if sources else store


def _prepared(state: State, batch: Columns) -> Store:
    """A store for this batch. Columns that have no row shape yet take the batch's."""
    held = dict(state.readable(None).columns)
    device = batch["rows"].device if state.device.type == "meta" else state.device
    # The rows may come from a bank of another policy.
    held.pop(PRIORITY, None)
    with torch.inference_mode(False):
        if PRIORITY in batch:
            held[PRIORITY] = priorities(state.seed, 0, state.size).to(device)
        if held["rows"].shape == (0,) and held.keys() <= {"rows", PRIORITY}:
            held = dict.fromkeys(batch, held["rows"])
        for name, column in batch.items():
            if name in held and held[name].shape == (0,):
                held[name] = torch.empty((0, *column.shape[1:]), dtype=column.dtype, device=device)
    return Store.of(held)


def _draws(seed: int, first: int, count: int) -> list[int]:
    """A random 64-bit number for each of `count` rows, from row `first` of the stream.

    A draw depends only on the seed and the row's number. So a sample is the same however the
    stream is batched or resumed, on any rank or device, and in any release.
    """
    skipped = first % _DRAWS_PER_HASH
    draws: list[int] = []
    for start in range(first - skipped, first + count, _DRAWS_PER_HASH):
        digest = hashlib.shake_128(struct.pack("<QQ", seed, start)).digest(8 * _DRAWS_PER_HASH)
        draws += struct.unpack(f"<{_DRAWS_PER_HASH}Q", digest)
    return draws[skipped : skipped + count]


def reservoir_slots(seed: int, seen: int, count: int, max_rows: int) -> dict[int, int]:
    """Vitter's algorithm R: the new rows that enter, as {slot: index among the new rows}."""
    slots = (draw % (seen + index + 1) for index, draw in enumerate(_draws(seed, seen, count)))
    return {slot: index for index, slot in enumerate(slots) if slot < max_rows}


def priorities(seed: int, first: int, count: int) -> Tensor:
    draws = [draw >> 1 for draw in _draws(seed, first, count)]
    return torch.tensor(draws, dtype=torch.int64, device="cpu")


def _balanced_slots(held: Columns, batch: Columns) -> dict[int, int]:
    """The new rows that enter a full balanced bank, as {slot: index among the new rows}.

    Each label keeps its rows of the lowest random priority, which are a uniform sample. The labels
    take turns: all keep their first row, then their second, and so on until the bank is full.
    """
    size = length(held)
    labels = torch.cat([held[LABELS].cpu(), batch[LABELS].cpu()]).long()
    priorities = torch.cat([held[PRIORITY].cpu(), batch[PRIORITY].cpu()])
    order = priorities.argsort(stable=True)
    order = order[labels[order].argsort(stable=True)]
    counts = labels[order].unique_consecutive(return_counts=True)[1]
    label_starts = (counts.cumsum(0) - counts).repeat_interleave(counts)
    turns = torch.arange(len(order), device="cpu") - label_starts
    order = order[turns.argsort(stable=True)]
    kept = order[:size]
    dropped = order[size:]
    slots = dropped[dropped < size]
    sources = kept[kept >= size] - size
    return dict(zip(slots.tolist(), sources.tolist(), strict=True))
