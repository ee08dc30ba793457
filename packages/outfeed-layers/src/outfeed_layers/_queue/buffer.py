"""The bounded store behind a queue."""

import threading
import warnings
from collections import deque
from typing import Protocol

from outfeed_layers._errors import OutfeedWarning, QueueFullError
from outfeed_layers._queue.options import Options, OutfeedMode
from outfeed_layers._record import Record


class Item(Protocol):
    """A record whose values may still be on their way to the host."""

    nbytes: int

    @property
    def arrived(self) -> bool: ...

    def open(self) -> Record: ...


class Buffer:
    """A first-in, first-out store that never blocks. One thread may read while another trains."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._items: deque[Item] = deque()
        self._lock = threading.Lock()
        self._warned = False
        self.nbytes = 0
        self.dropped = 0

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: Item) -> None:
        with self._lock:
            if self._options.outfeed_mode is OutfeedMode.LAST:
                self._items.clear()
                self.nbytes = 0
            self._items.append(item)
            self.nbytes += item.nbytes
            if self._options.overflow == "drop":
                while self.nbytes > self._options.max_bytes and len(self._items) > 1:
                    self.nbytes -= self._items.popleft().nbytes
                    self.dropped += 1

    def take(self, *, wait: bool = True) -> Record | None:
        """The oldest record, if there is one. Without `wait`, only if it has left the device."""
        with self._lock:
            if not self._items or not (wait or self._items[0].arrived):
                return None
            item = self._items.popleft()
            self.nbytes -= item.nbytes
        return item.open()

    def report_overflow(self) -> None:
        """Raise or warn. This is separate from `put`, so that a step stores all its records."""
        remedy = (
            "Drain it as you go (`OutfeedCallback` does), keep less (`filters`, `every`, "
            "`phases`, `statistics=True`), or raise `max_bytes`."
        )
        limit = self._options.max_bytes
        if self._options.overflow == "error" and self.nbytes > limit:
            raise QueueFullError(
                f"The outfeed queue holds {self.nbytes:,} bytes in {len(self)} records, more than "
                f"max_bytes={limit:,}. No record was lost. {remedy} To let the oldest go, "
                "pass `overflow='drop'`."
            )
        if self.dropped and not self._warned:
            self._warned = True
            warnings.warn(
                f"The outfeed queue reached max_bytes={limit:,} and is dropping its oldest "
                f"records; `queue.dropped` counts them. {remedy}",
                OutfeedWarning,
                stacklevel=2,
            )
