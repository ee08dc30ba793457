"""What a queue was offered and what it lost, so that it can say why something is missing."""

import warnings

from outfeed_layers._errors import OutfeedWarning, listing


class Diagnostics:
    """Collects each warning once, and also emits it if `aloud` is true."""

    def __init__(self, *, aloud: bool = True) -> None:
        self.expecting = False  # A layer, optimizer or tap is going to enqueue.
        self.received = False
        self.missed: str | None = None  # Why a value offered since the last record was lost.
        self.gap: str | None = None  # Why records are missing. The next read raises this.
        self.gaps: list[str] = []  # All such reasons so far, read or not.
        self.left_out: tuple[str, ...] = ()  # Sentences on all that the records lack.
        self.missed_fit = False  # Whether `fit` has run a step that was not wrapped for it.
        self.saw_own_step = False  # Whether a training step other than Keras's own has run.
        self.offered: dict[str, None] = {}  # The names that were compared with the filters.
        self.warnings: list[str] = []
        self._aloud = aloud

    def note_gap(self, reason: str, *, warn: bool = True) -> None:
        """Warn now, so that training goes on, and have the next read of the queue raise."""
        self.gap = reason
        if reason not in self.gaps:
            self.gaps.append(reason)
        self.leave_out(reason, warn=warn)

    def leave_out(self, message: str, *, warn: bool = True) -> None:
        """Name something that is not recorded, in each record and summary from now on."""
        if message not in self.left_out:
            self.left_out += (message,)
        if warn:
            self.warn_once(message)

    def take_gap(self) -> str | None:
        """The reason why records are missing, for the one read that raises it."""
        gap, self.gap = self.gap, None
        return gap

    def warn_once(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            if self._aloud:
                warnings.warn(message, OutfeedWarning, stacklevel=2)

    def unmatched(self, filters: tuple[str, ...] | None) -> list[str]:
        """The filters that no offered name contains. Empty until a name has been offered."""
        if not self.offered:
            return []
        return [text for text in filters or () if not any(text in name for name in self.offered)]

    def no_match_message(self, filters: tuple[str, ...] | None) -> str:
        return (
            f"No name offered to the queue contains the filter {listing(self.unmatched(filters))}. "
            f"The names are: {listing(self.offered)}."
        )
