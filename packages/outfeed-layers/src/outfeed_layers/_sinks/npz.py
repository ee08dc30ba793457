"""Records on disk, as a folder of numbered `.npz` shards."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from outfeed_layers._errors import OutfeedError
from outfeed_layers._queue.options import check_positive
from outfeed_layers._record import Record
from outfeed_layers._sinks.base import Sink, make_writable_folder
from outfeed_layers._sinks.shard import read_shard, stored_bytes, write_shard

_SHARD_NAME = re.compile(r"shard-(\d+)\.npz", re.IGNORECASE)
_GAPS = "outfeed-gaps.txt"


class NpzSink(Sink):
    """Writes records to `shard-000000.npz`, `shard-000001.npz` and so on, for `read_npz`.

    A shard appears whole or not at all, and holds no record twice, even after Ctrl-C. New shards
    follow those already in the folder.

    Args:
        directory: The folder, which is created if need be.
        shard_bytes: How much to gather in memory before writing a shard. The end of an epoch
            writes one too.

    Raises:
        OSError: If the folder cannot be written to.

    Examples:
        >>> from outfeed_layers import NpzSink, Record, read_npz
        >>> with NpzSink("records") as sink:
        ...     sink.write(Record({"loss": 0.5}, step=0, phase="train"))
        >>> list(read_npz("records"))
        [Record(step=0, phase='train', names=['loss'])]
    """

    def __init__(self, directory: str | os.PathLike[str], *, shard_bytes: int = 2**26) -> None:
        self._shard_bytes = check_positive("shard_bytes", shard_bytes)
        self._directory = Path(directory).expanduser().absolute()
        make_writable_folder(self._directory, "NpzSink", directory)
        self._number = max((number for number, _ in _shards(self._directory)), default=-1) + 1
        self._records: list[Record] = []
        self._nbytes = 0

    def write(self, record: Record) -> None:
        """Take one record, and write a shard if enough have gathered."""
        self._records.append(record)
        self._nbytes += stored_bytes(record)
        if self._nbytes >= self._shard_bytes:
            self.flush()

    def note_gap(self, reason: str) -> None:
        """Add the reason to a file beside the shards, so that `read_npz` refuses them."""
        with (self._directory / _GAPS).open("a", encoding="utf-8") as file:
            file.write(f"{reason}\n")

    def flush(self) -> None:
        """Write the records that have gathered as one shard.

        Raises:
            OSError: If the shard cannot be written. The sink then still has its records.
        """
        while self._records:
            self._try_number(self._number)
            self._number += 1

    def _try_number(self, number: int) -> None:
        """Write the shard, unless another writer in the folder has taken the number."""
        path = self._directory / f"shard-{number:06d}.npz"
        temporary = path.with_name(f".{path.name}.part")
        claimed = True
        written = False
        try:
            try:
                temporary.touch(exist_ok=False)
            except FileExistsError:
                claimed = False
            if claimed and not path.exists():
                write_shard(temporary, self._records)
                written = True
                temporary.replace(path)
                self._records = []
                self._nbytes = 0
            elif claimed:
                temporary.unlink()
        except BaseException:
            # An interrupt can fall between any two lines, so check whether the shard exists.
            if written and path.exists():
                self._records = []
                self._nbytes = 0
            elif claimed:
                temporary.unlink(missing_ok=True)
            raise


def read_npz(path: str | os.PathLike[str], *, allow_gaps: bool = False) -> Iterator[Record]:
    """Read what an `NpzSink` wrote. Only one record's arrays are in memory at a time.

    `path` is the sink's folder, or one shard. The records come in the order they were written.

    Raises:
        FileNotFoundError: If there is nothing at `path`.
        OutfeedError: If the folder holds no shards, or a shard is damaged or in a later format.
            Without `allow_gaps`, also if some steps of the run went unrecorded.
    """
    source = Path(path).expanduser()
    if not source.exists():
        raise FileNotFoundError(f"There is no folder or shard at {source}.")
    gaps = (source if source.is_dir() else source.parent) / _GAPS
    if gaps.exists() and not allow_gaps:
        raise OutfeedError(
            f"The records in {gaps.parent} are incomplete. {gaps.read_text('utf-8').strip()} To "
            "get those that are there, pass `allow_gaps=True`."
        )
    shards = _shards(source) if source.is_dir() else [(0, source)]
    if not shards:
        raise OutfeedError(
            f"{source} holds no shard-<number>.npz files. Pass the folder given to `NpzSink`; "
            "outside a callback, close the sink first."
        )
    return (record for _, shard in shards for record in read_shard(shard))


def _shards(directory: Path) -> list[tuple[int, Path]]:
    matches = ((_SHARD_NAME.fullmatch(path.name), path) for path in directory.iterdir())
    return sorted((int(match[1]), path) for match, path in matches if match)
