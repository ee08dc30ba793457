"""What a bank holds, and where it lies in memory. A row that was read is never written again."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from dynbuffer._bank.saved import LABELS, PRIORITY
from dynbuffer._load.tensors import identical, row_checksums

# The rows and the named columns, all of one length, by the name of their buffer.
Columns = dict[str, Tensor]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Store(NamedTuple):
    """`size` rows in order: the earlier `pieces`, then the *window* `start:stop` of the block.

    Each change gives a new store, and leaves the old one's rows as they were.
    """

    block: Columns
    start: int
    stop: int
    size: int
    pieces: list[Columns]
    is_shared: bool = False  # Whether anybody else may hold a view of the block.
    # Slots and rows still to be written to an unshared block. Writing them twice does no harm.
    pending: tuple[Tensor, Columns] | None = None

    @staticmethod
    def of(columns: Columns) -> "Store":
        """A store over these tensors. It never writes to them, since they may be the user's."""
        block = {name: column.detach() for name, column in columns.items()}
        return Store(block, 0, length(block), length(block), [], is_shared=True)

    def window(self) -> Columns:
        return sliced(self.block, self.start, self.stop)

    def views(self) -> Columns:
        """The window for readers. `torch.save` writes a whole storage, so each gets its own."""
        views = {name: column.detach() for name, column in self.window().items()}
        for name, view in views.items():
            if view.nbytes < self.block[name].nbytes and not view.is_meta:
                start = view.storage_offset() * view.element_size()
                memory = view.untyped_storage()[start : start + view.nbytes]
                view.data = view.data.set_(memory, 0, view.shape, view.stride())
        return views

    def extended(self, batch: Columns, limit: int | None) -> "Store":
        """With rows added at the end. Those that do not fit start a new block, so none move."""
        block, start, stop, size, pieces, is_shared, _ = self
        count = length(batch)
        room = length(block) - stop
        if count <= room:
            _write(block, stop, batch)
            return Store(block, start, stop + count, size + count, pieces, is_shared)
        # Joining needs memory for all rows plus one block, so a block is a quarter of the rows.
        capacity = size // 4 if limit is None else min(size // 4, limit - size - room)
        following = _allocated(block, max(capacity, count - room))
        _write(block, stop, sliced(batch, 0, room))
        _write(following, 0, sliced(batch, room, count))
        filled = [sliced(block, start, stop + room)] if size + room else []
        return Store(following, 0, count - room, size + count, pieces + filled)

    def slid(self, batch: Columns, limit: int) -> "Store":
        """With rows added and the oldest dropped, so that `limit` remain.

        When the block is used up, the rows move to a new one with room for half as many more.
        """
        if length(batch) > limit:
            batch = sliced(batch, length(batch) - limit, length(batch))
        count = length(batch)
        store = self
        if self.pieces or self.stop + count > length(self.block):
            store = self.moved(limit + limit // 2, newest=limit - count)
        _write(store.block, store.stop, batch)
        return Store(store.block, store.stop + count - limit, store.stop + count, limit, [])

    def overwritten(self, batch: Columns, sources: Mapping[int, int]) -> "Store":
        """With row `sources[slot]` of the batch in each of these slots."""
        store = self.moved(self.size, self.size) if self.is_shared else self.joined(self.size)
        slots, chosen = torch.tensor([list(sources), list(sources.values())], device="cpu")
        rows = {name: t.to(store.block[name]) for name, t in selected(batch, chosen).items()}
        return store._replace(pending=(slots, rows))

    def joined(self, capacity: int) -> "Store":
        """With all rows in the block. If that takes a new one, it has this capacity."""
        if self.pieces:
            return self.moved(capacity, self.size)
        if self.pending is None:
            return self
        slots, rows = self.pending
        for name, column in self.block.items():
            _as_integers(column.data)[slots] = _as_integers(rows[name])
        return self._replace(pending=None)

    def moved(self, capacity: int, newest: int) -> "Store":
        """With the `newest` rows at the start of a new block."""
        block = _allocated(self.block, capacity)
        count = min(self.stop - self.start, newest)
        stop = newest - count
        _write(block, stop, sliced(self.block, self.stop - count, self.stop))
        for index in reversed(range(len(self.pieces))):
            size = length(self.pieces[index])
            count = min(size, stop)
            stop -= count
            _write(block, stop, sliced(self.pieces[index], size - count, size))
            if count == size:  # The copy takes the piece's place, which frees it.
                self.pieces[index] = sliced(block, stop, stop + count)
        return Store(block, 0, newest, newest, [])


@dataclass(slots=True)  # If it were frozen, PyTorch 2.6 would recompile whenever a field changes.
class State:
    """All of a bank's content. A change replaces it whole, so no thread sees half a change."""

    store: Store
    seen: int  # The number of rows that were appended, including those that were dropped.
    seed: int
    # On several ranks, the `checksums` of the rows from before anybody could edit them. PyTorch
    # does not count edits through `.data` or NumPy.
    agreed: Store | None = None
    is_compared: bool = False  # Whether all ranks are known to hold these same rows.
    is_edited: bool = False  # Whether the rows differed from `agreed` before they were moved.
    was_read: bool = False  # Whether the bank was read since it was last loaded or cleared.
    # The tensors that readers get. They are None from an append until the next read.
    views: Columns | None = None
    layouts: object = None  # How the new views lay in memory.

    @staticmethod
    def of(columns: Columns, seen: int, seed: int, is_edited: bool = False) -> "State":
        """A state that holds these very tensors, and never writes to them."""
        store = Store.of(columns)
        layouts = _layouts(columns)
        return State(store, seen, seed, is_edited=is_edited, views=columns, layouts=layouts)

    @property
    def size(self) -> int:
        return self.store.size if self.views is None else length(self.views)

    @property
    def columns(self) -> Columns:
        """The rows and columns of a readable state. Of another, only their forms are right."""
        return self.views or self.store.block

    @property
    def device(self) -> torch.device:
        return self.columns["rows"].device

    def joined(self, max_rows: int | None) -> "State":
        """With all rows in the store's window. Nobody may hold on to a view of that."""
        # Most banks are read once, when they are complete. Leave spare room from the second read.
        capacity = self.size + (self.size // 2 if self.was_read else 0)
        store = self.store.joined(min(capacity, max_rows or capacity))
        return self if store is self.store else replace(self, store=store, was_read=True)

    def readable(self, max_rows: int | None) -> "State":
        """With views for readers. If earlier views were moved, a new store holds them."""
        if self.views is None:
            store = self.joined(max_rows).store._replace(is_shared=True)
            views = store.views()
            return replace(self, store=store, was_read=True, views=views, layouts=_layouts(views))
        if _layouts(self.views) == self.layouts:
            return self
        return State.of(self.views, self.seen, self.seed, self.has_edits())

    def has_edits(self) -> bool:
        """Whether a readable state holds anything that the ranks have not agreed on."""
        if self.is_edited or self.agreed is None:
            return self.is_edited
        agreed = self.agreed.joined(self.agreed.size).window()
        sums = checksums(self.columns)["rows"]
        return not (sums.is_meta or torch.equal(agreed["rows"].to(sums.device), sums))


@torch.inference_mode(False)
def checksums(columns: Columns) -> Columns:
    """A checksum for each row, plus the columns that a policy needs to evict the same rows."""
    sums = [row_checksums(column) for name, column in columns.items() if name != PRIORITY]
    deciding = {name: columns[name] for name in (LABELS, PRIORITY) if name in columns}
    return {"rows": torch.stack(sums).sum(0), **deciding}


def _layouts(columns: Columns) -> object:
    return [(t.data_ptr(), t.shape, t.stride(), t.dtype) for t in columns.values()]


def length(columns: Columns) -> int:
    return columns["rows"].shape[0]


def are_identical(a: Columns, b: Columns) -> bool:
    return a.keys() == b.keys() and all(identical(a[name], b[name]) for name in a)


def sliced(columns: Columns, start: int, stop: int) -> Columns:
    return {name: column[start:stop] for name, column in columns.items()}


def selected(columns: Columns, indices: Tensor) -> Columns:
    with torch.inference_mode(False):
        return {
            name: _as_integers(t).index_select(0, indices.to(t.device)).view(t.dtype)
            for name, t in columns.items()
        }


def _allocated(like: Columns, capacity: int) -> Columns:
    with torch.inference_mode(False):  # Rows added in validation must serve in training.
        return {name: t.new_empty((capacity, *t.shape[1:])) for name, t in like.items()}


def _write(block: Columns, start: int, batch: Columns) -> None:
    # Views share a version counter, by which autograd notices a user's edit. Writing unread rows is
    # no such edit, so it goes through `data`, which has a counter of its own.
    for name, rows in batch.items():
        block[name].data[start : start + rows.shape[0]] = rows


def _as_integers(tensor: Tensor) -> Tensor:
    """The same bits in a dtype that indexing supports, as it does not uint16 or some float8."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return tensor.view(_INTEGERS.get(tensor.element_size(), tensor.dtype))
