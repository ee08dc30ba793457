"""Progress of long steps, on standard error."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm  # type: ignore[import-untyped,unused-ignore]

T = TypeVar("T")


class Progress:
    """Bars on a terminal, a line every ten seconds in a log, or nothing when disabled."""

    def __init__(self, enabled: bool | None) -> None:
        self._terminal = sys.stderr is not None and sys.stderr.isatty()
        self._enabled = self._terminal if enabled is None else enabled

    def say(self, message: str) -> None:
        if self._enabled:
            tqdm.write(message, file=sys.stderr)

    def over(self, items: Iterable[T], label: str, total: int) -> Iterator[T]:
        if self._enabled and self._terminal:
            yield from tqdm(items, desc=label, total=total, leave=False, file=sys.stderr)
            return
        self.say(f"{label} (0/{total})")
        last = time.monotonic()
        for done, item in enumerate(items, 1):
            yield item
            if time.monotonic() - last > 10:
                self.say(f"{label} ({done}/{total})")
                last = time.monotonic()
