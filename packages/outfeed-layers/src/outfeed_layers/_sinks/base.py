"""The base class of sinks."""

import abc
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from outfeed_layers._record import Record


class Sink(abc.ABC):
    """A destination for records. Subclasses define `write`, and the rest if they buffer.

    `OutfeedCallback` calls `flush` after each epoch and `close` after each run. It may write
    again after `close`, in a later run. As a context manager, a sink closes on exit.

    Sinks run on the training thread, so a slow one slows training and loses nothing.
    """

    @abc.abstractmethod
    def write(self, record: Record) -> None:
        """Take one record."""

    def note_gap(self, reason: str) -> None:  # noqa: B027
        """Store, for whoever reads the records, that some are missing. It may follow `close`."""

    def flush(self) -> None:  # noqa: B027
        """Store what is buffered."""

    def close(self) -> None:
        """Store what is buffered, and let go of files and threads."""
        self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def make_writable_folder(folder: Path, writer: str, as_typed: object) -> None:
    """Create the folder and try to write in it, so that an error comes before the training."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        trial = folder / f".{uuid.uuid4().hex}.part"
        trial.touch(exist_ok=False)
        trial.unlink()
    except OSError as error:
        problem = f"{writer} cannot write to {as_typed}: {error.strerror}. Choose another path."
        raise type(error)(error.errno, problem) from None


def check_sinks(sinks: Sink | Iterable[Sink]) -> list[Sink]:
    checked = list(sinks) if isinstance(sinks, Iterable) else [sinks]
    if not all(isinstance(sink, Sink) for sink in checked):
        raise TypeError(f"`sinks` must be sinks, as in [NpzSink('records')], not {sinks!r}.")
    return checked
