"""Compare the ranks at exit, where none waits for another's work and a failure comes last."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any
from zlib import crc32

import torch

GRACE = timedelta(seconds=5)


class Peers:
    """Pairs each rank with the first. Either can receive while it works, so the later compares."""

    def __init__(self, gloo: Any) -> None:
        self._gloo = gloo
        ranks = [0] if gloo.rank() else range(1, gloo.size())
        self._inbox = {rank: torch.tensor(0, device="cpu") for rank in ranks}
        self._receives = [gloo.recv([number], rank, 0) for rank, number in self._inbox.items()]

    def end_alike(self, edits: str) -> bool:
        own = torch.tensor(1 + crc32(edits.encode()), device="cpu")  # Without edits, this is 1.
        for rank, number in self._inbox.items():
            try:
                self._gloo.send([own], rank, 0).wait()
            except RuntimeError:  # That rank has gone. If it sent nothing, it confirmed no edit.
                self._inbox[rank] = number.clamp(min=1)
        for receive in self._receives:
            with suppress(RuntimeError):  # The messages may cross, so each gets time to arrive.
                receive.wait(GRACE)
        return all(number in (0, own) for number in self._inbox.values())

    def meet(self) -> None:
        """Wait until each peer calls this or ends. By now, Python may have cleared all globals."""
        for rank, number in self._inbox.items():
            try:
                (self._gloo.send if rank else self._gloo.recv)([number], rank, 1).wait()
            except RuntimeError:
                continue


@dataclass
class _Failure:
    wait_for_peers: Callable[[], None]  # A launcher kills all ranks as soon as one fails.

    def __del__(self, exit_now: Any = os._exit) -> None:
        self.wait_for_peers()
        exit_now(1)


def fail_last(peers: Peers | None) -> None:
    """Exit with status 1, but only after all exit handlers have run and all files are closed."""
    wait = peers.meet if peers else partial(time.sleep, GRACE.total_seconds())
    vars(sys).setdefault("dynbuffer_failures", []).append(_Failure(wait))  # `sys` is cleared last.
    vars(os)["_exit"] = lambda _: vars(sys).pop("dynbuffer_failures").clear()  # A fork calls this.
