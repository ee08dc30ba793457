"""A bank in a state dict: the names of its keys, and the numbers saved beside its rows."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dynbuffer import _compat
from dynbuffer._errors import InvalidValueError
from dynbuffer._load.replace import NOTE_SUFFIX

COLUMN = "column_"
LABELS = COLUMN + "labels"
PRIORITY = COLUMN + "_priority"  # The random number by which a balanced bank keeps a row.
HEADER = _compat.EXTRA_STATE
TABLE = "rows" + NOTE_SUFFIX  # Only in a gathered bank of version 1.
MARKER = "_rows_marker"  # Stands for the bank in `model.buffers()`. It is never saved.
VERSION = 2


class Part(NamedTuple):
    size: int
    seen: int
    seed: int


class Header(NamedTuple):
    """`rank` and `world` are 0 and 1, unless release 0.1 saved the rows of one rank alone."""

    seen: int
    seed: int
    rank: int = 0
    world: int = 1
    columns: int = 0  # This counts the priorities too.
    parts: Sequence[Part] = ()

    def write(self) -> Tensor:
        """A tensor that starts with the oldest version that can hold these numbers."""
        numbers = [1, *self[:4]]
        if self.columns or self.parts:
            numbers = [VERSION, *self[:5], *(number for part in self.parts for number in part)]
        with torch.inference_mode(False):
            return torch.tensor(numbers, dtype=torch.int64, device="cpu")

    @staticmethod
    def read(saved: object, table: Any = None) -> "Header":
        numbers: list[Any] = []
        if isinstance(saved, Tensor) and saved.dtype == torch.int64 and saved.ndim == 1:
            numbers = [] if saved.is_meta else saved.tolist()
        version = numbers[0] if numbers else 0
        count = len(numbers)
        if version > VERSION:
            raise InvalidValueError(
                f"the bank was saved in format {version}, and this dynbuffer reads up to "
                f"{VERSION}. Upgrade dynbuffer."
            )
        fits = count == 5 if version == 1 else version == 2 and count >= 6 and count % 3 == 0
        if not fits or min(numbers) < 0:
            raise InvalidValueError(
                f"the bank's '{HEADER}' is not the int64 numbers that MemoryBank saves. "
                "Delete that key and pass strict=False to load the rows alone."
            )
        parts = [Part(*numbers[start : start + 3]) for start in range(6, count, 3)]
        if table is not None:
            parts = [Part(*line[-3:]) for line in table.tolist()]
        return Header(*numbers[1:6])._replace(parts=parts)


def is_entry(name: str) -> bool:
    """Whether this is one of a bank's own keys, and not a buffer that a subclass has added."""
    return name == HEADER or is_data(name)


def is_data(name: str) -> bool:
    """Whether a bank's buffer of this name has one entry for each row."""
    return name == "rows" or name.startswith(COLUMN)


def column_names(names: Collection[str]) -> list[str]:
    return [key.removeprefix(COLUMN) for key in names if key.startswith(COLUMN) and key != PRIORITY]
