"""Where a bank's rows lie in memory. A row that was read never changes under its reader."""

from collections.abc import Mapping

from torch import Tensor

from dynbuffer._block import LARGE_BYTES, Block


class RowStore:
    """An ordered run of rows: some earlier pieces, then `start:stop` of the current block.

    A large block that cannot grow where it is becomes a piece, and a new block follows it.
    Reading joins the pieces and frees each as it goes, so the data is not in memory twice.
    """

    def __init__(self, rows: Tensor, max_capacity: int | None) -> None:
        """Begin with `rows`, which may be the user's or a checkpoint's, and are never written."""
        self.size = len(rows)
        self.like = rows.new_empty((0, *rows.shape[1:]))
        self.row_shape, self.dtype = rows.shape[1:], rows.dtype
        self.lent: Tensor | None = None
        self._lent_as: tuple[object, ...] = ()
        self._max_capacity = max_capacity
        self._pieces = [rows.detach()] if self.size else []
        self._block = Block(self.like, 0)
        self._start = self._stop = 0
        self._spare: Block | None = None

    def read(self) -> Tensor:
        """All rows as one tensor, in amortised constant time."""
        if self._pieces:
            # Most banks are read once they are complete. Leave room only from the second read on.
            self._join(self._capped(self.size + (self.size // 2 if self._lent_as else 0)))
        self.lent = self._block.lend(self._start, self._stop)
        self._lent_as = _place(self.lent)
        return self.lent

    def has_lent(self, rows: Tensor) -> bool:
        """Whether `rows` is the last read, and not moved since by `share_memory` or `.data =`."""
        return rows is self.lent and _place(rows) == self._lent_as

    def extend(self, rows: Tensor) -> None:
        """Add rows at the end."""
        count = rows.shape[0]
        if self._stop + count > self._block.capacity and not self._grow(count):
            self._overflow(rows)
            return
        self._block.data[self._stop : self._stop + count] = rows
        self._stop += count
        self.size += count

    def reserve(self) -> None:
        """Move into one block of the largest capacity, after which nothing has to grow."""
        limit, block = self._max_capacity, self._block
        assert limit is not None
        if self._pieces or (block.capacity < limit and not block.grow(limit)):
            self._join(limit)

    def slide(self, rows: Tensor, size: int) -> None:
        """Add rows and drop the oldest, so that `size` remain. Call `reserve` first."""
        keep = size - rows.shape[0]
        if self._stop + rows.shape[0] > self._block.capacity:
            self._rewind(keep)
        self._start, self.size = self._stop - keep, keep
        self.extend(rows)

    def overwrite(self, rows: Tensor, sources: Mapping[int, int]) -> None:
        """Put `rows[source]` in each slot of `sources`. Call `reserve` first."""
        if sources:
            self._rewind(self.size)
        data = self._block.data
        for slot, source in sources.items():  # An index tensor would be an allocation.
            data[slot] = rows[source]

    def _capped(self, capacity: int) -> int:
        return capacity if self._max_capacity is None else min(capacity, self._max_capacity)

    def _grow(self, count: int) -> bool:
        """Make room in one block for `count` more rows, unless that takes a large copy."""
        capacity = self._capped(2 * self.size + count)
        if not self._pieces and self._block.grow(capacity):
            return True
        if self.size * self._block.row_bytes < LARGE_BYTES:
            self._join(capacity)
            return True
        return False

    def _overflow(self, rows: Tensor) -> None:
        """Fill the current block, and put the rest of the rows in a new one."""
        block, count = self._block, rows.shape[0]
        room = block.capacity - self._stop
        # Blocks of a third bound the memory that joining needs beyond the data to a quarter.
        following = Block(self.like, self._capped(max(count - room, self.size // 3)))
        block.data[self._stop :] = rows[:room]
        following.data[: count - room] = rows[room:]
        self._pieces.append(block.data[self._start :])
        self._block, self._start, self._stop = following, 0, count - room
        self.size += count

    def _join(self, capacity: int) -> None:
        joined = Block(self.like, capacity)
        pieces = [*self._pieces, self._block.data[self._start : self._stop]]
        self._pieces, self._block, self._start, self._stop = pieces, Block(self.like, 0), 0, 0
        stop = 0
        for index in range(len(pieces)):  # The store stays whole at each step, if interrupted.
            start, stop = stop, stop + pieces[index].shape[0]
            pieces[index] = joined.data[start:stop].copy_(pieces[index])
        self._pieces, self._block, self._stop = [], joined, stop

    def _rewind(self, keep: int) -> None:
        """Put the newest `keep` rows at the start of a block that nobody reads."""
        source = target = self._block
        if source.is_read():
            spare = self._spare
            target = Block(self.like, source.capacity) if not spare or spare.is_read() else spare
            self._spare = source
        gap = self._stop - keep
        if keep and (gap or target is not source):
            step = gap if target is source else keep  # A copy must not overlap itself.
            for start in range(0, keep, step):
                stop = min(start + step, keep)
                target.data[start:stop] = source.data[gap + start : gap + stop]
        self._block, self._start, self._stop, self.size = target, 0, keep, keep


def _place(rows: Tensor) -> tuple[object, ...]:
    return rows.data_ptr(), rows.shape, rows.stride(), rows.dtype
