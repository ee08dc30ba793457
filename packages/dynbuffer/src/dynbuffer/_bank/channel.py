"""Messages and tensors between the ranks until they exit, on connections of this package's own.

On a shared process group, a lone append could pair with DDP's all-reduce and spoil both.
"""

import json
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, cached_property
from multiprocessing import util
from typing import Any, TypeAlias
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from dynbuffer import _compat
from dynbuffer._bank.ending import Peers, fail_last
from dynbuffer._errors import InvalidValueError, UnsupportedError
from dynbuffer._load.tensors import as_bytes

Group: TypeAlias = "dist.ProcessGroup | None"

SECONDS_UNTIL_REPORT = 20.0
_REMEDY = (
    "Every rank must make the same calls in the same order. A rank that has no rows appends an "
    "empty batch. For a bank that one rank fills alone, use MemoryBank(local=True). If only some "
    "ranks hold the bank, pass them as group=."
)

_logger = logging.getLogger("dynbuffer")


def channel_of(group: Group) -> "Channel | None":
    """The channel among these ranks, or None if this process is alone. It does not communicate."""
    rank, world = _compat.position(group)
    if rank < 0:
        raise InvalidValueError("This rank is not in the bank's group. Pass each its own group.")
    return None if world == 1 else _channel(group or dist.group.WORLD)


class Channel:
    """Connects a group's ranks at first use. `new_group` would need all other processes too."""

    def __init__(self, group: Any) -> None:
        self.rank = dist.get_rank(group)
        self.ranks = dist.get_process_group_ranks(group)  # Their numbers in the whole job.
        self.has_nccl = "nccl" in dist.get_backend_config(group)
        self._group_store, self._timeout = _compat.store_and_timeout(group)
        self._lock = threading.Lock()
        self._round = 0
        self._call = ""
        self._failure: str | None = None
        self.banks: WeakSet[Any] = WeakSet()
        self.overwritten_edits: list[str] = []  # The next comparison of banks takes these.
        self.last_edits: list[str] = []  # These wait for exit, as ranks free banks at other times.
        self._peers: Any = None
        util.Finalize(None, self._close, exitpriority=-1)  # Unlike `atexit`, this runs in a fork.

    @contextmanager
    def meeting(self, call: str) -> Iterator[None]:
        """Keep other threads out while the ranks exchange what this call needs."""
        with self._lock:
            if self._failure is not None:
                raise UnsupportedError(f"{call} cannot follow an earlier failure: {self._failure}")
            self._call = call
            try:
                yield
            except RuntimeError as error:  # From now on, the ranks are out of step.
                self._failure = f"{call} failed: {error}"
                raise UnsupportedError(f"{self._failure} {_REMEDY}") from error

    def exchange(self, message: Any) -> list[Any]:
        """Every rank's message, which is anything that JSON holds."""
        texts = self._exchange_text(json.dumps([self._call, message]).encode())
        calls, messages = zip(*map(json.loads, texts), strict=True)
        if len(set(calls)) > 1:
            raise InvalidValueError(f"The ranks are out of step: {self.describe(calls)}. {_REMEDY}")
        return list(messages)

    def gather(self, rows: Tensor, counts: list[int]) -> list[Tensor]:
        """Every rank's rows, of which rank `i` has `counts[i]`."""
        padded = rows.new_empty((max(counts), *rows.shape[1:]))
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        if padded.numel():  # As bytes, because no backend knows every dtype.
            self._all_gather([as_bytes(part) for part in parts], as_bytes(padded))
        return [part[:count] for part, count in zip(parts, counts, strict=True)]

    def describe(self, values: Any) -> str:
        holders: dict[str, list[int]] = {}
        for rank, value in zip(self.ranks, values, strict=True):
            holders.setdefault(str(value), []).append(rank)
        return "; ".join(f"{value} on ranks {ranks}" for value, ranks in holders.items())

    def _close(self) -> None:
        """Unless the process fails anyway, fail it if the ranks end with different edits."""
        if _compat.is_excused_at_exit():
            return
        _compat.join_threads()
        for bank in list(self.banks):
            bank._leave()
        edits = ", ".join(sorted(self.overwritten_edits + self.last_edits))
        is_alike = not edits
        with suppress(RuntimeError), self.meeting("the comparison of edits at exit"):
            if self._peers or (edits and self._gloo):  # Only an edit is worth a new connection.
                is_alike = self._peers.end_alike(edits)
            else:  # Ranks with edits may be waiting to connect.
                self._group_store.set_timeout(timedelta(seconds=1))  # Its folder may be gone.
                self._group_store.set("dynbuffer/ended", "")
        if not is_alike:
            sys.stderr.write(
                f"A rank ends after {edits or 'editing a bank'}. Not all ranks confirmed that "
                "edit, so what they saved may lack it. Make it on every rank, and then run "
                "`bank.rows = bank.rows`. For each rank's own rows, use local=True.\n"
            )
            fail_last(self._peers)

    def _exchange_text(self, text: bytes, size: int = 512) -> list[bytearray]:
        buffers = [bytearray(size) for _ in self.ranks]
        own = torch.frombuffer(bytearray(text[:size].ljust(size, b"\n")), dtype=torch.uint8)
        self._all_gather([torch.frombuffer(each, dtype=torch.uint8) for each in buffers], own)
        # Each text is padded with newlines, so one that ends otherwise was cut short.
        are_whole = all(each.endswith(b"\n") for each in buffers)
        return buffers if are_whole else self._exchange_text(text, 8 * size)

    def _all_gather(self, parts: list[Tensor], own: Tensor) -> None:
        if own.is_cuda:  # The exchange of messages has shown that all ranks are here.
            self._nccl.allgather([parts], [own]).wait()
            return
        work = self._gloo.allgather([parts], [own])

        def is_done() -> bool:
            with suppress(RuntimeError):  # A real failure is raised again below.
                work.wait(timedelta(seconds=0.5))
            return bool(work.is_completed())

        self._wait_until(is_done)
        work.wait()

    @cached_property
    def _gloo(self) -> Any:
        # A store can outlive its group, and still hold the keys of an earlier channel.
        generation = self._group_store.add(f"dynbuffer/generation/{self.rank}", 1)
        self._store = dist.PrefixStore(f"dynbuffer/{generation}", self._group_store)  # type: ignore[attr-defined]
        self._store.set(f"connected/{self.rank}", "")
        keys = [f"connected/{rank}" for rank in range(len(self.ranks))]

        def are_all_here() -> bool:
            time.sleep(0.05)
            if util.is_exiting() and self._group_store.check(["dynbuffer/ended"]):
                raise UnsupportedError("A rank has ended without an edit.")
            return bool(self._store.check(keys))

        self._wait_until(are_all_here)
        # Our own wait ends first, since its error can name the missing ranks.
        gloo = self._connect("ProcessGroupGloo", 2 * self._timeout)
        self._peers = Peers(gloo)
        return gloo

    @cached_property
    def _nccl(self) -> Any:
        return self._connect("ProcessGroupNCCL", self._timeout)

    def _connect(self, backend: str, timeout: timedelta) -> Any:
        store = dist.PrefixStore(backend, self._store)  # type: ignore[attr-defined]
        return getattr(dist, backend)(store, self.rank, len(self.ranks), timeout)

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        self._round += 1
        start = time.monotonic()
        is_reported = False
        while not is_done():
            self._store.set(f"waiting/{self.rank}", str(self._round))
            seconds = time.monotonic() - start
            if seconds > self._timeout.total_seconds():
                raise UnsupportedError(self._who_waits(seconds))
            if seconds > SECONDS_UNTIL_REPORT and not is_reported:
                _logger.warning("In %s, %s %s", self._call, self._who_waits(seconds), _REMEDY)
                is_reported = True

    def _who_waits(self, seconds: float) -> str:
        # Adding 0 reads a number from the store, without waiting for its key to exist.
        rounds = {rank: self._store.add(f"waiting/{i}", 0) for i, rank in enumerate(self.ranks)}
        missing = [rank for rank in self.ranks if rounds[rank] != self._round]
        return f"rank {self.ranks[self.rank]} has waited {seconds:.0f} s for ranks {missing}."


_channel = cache(Channel)
