"""The numbers that a bank saves beside its rows."""

from typing import NamedTuple

import torch
from torch import Tensor

_VERSION = 1


class Header(NamedTuple):
    """`rank` and `world` say whose part the rows are: 0 and 1 if they are the whole bank."""

    seen: int
    seed: int
    rank: int = 0
    world: int = 1

    def write(self) -> Tensor:
        """A tensor that starts with the version, since safetensors drops a state's metadata."""
        return torch.tensor([_VERSION, *self], dtype=torch.int64, device="cpu")

    @staticmethod
    def read(saved: object) -> "Header":
        numbers = []
        if isinstance(saved, Tensor) and saved.dtype == torch.int64 and saved.ndim == 1:
            numbers = [] if saved.is_meta else saved.tolist()
        if numbers and numbers[0] > _VERSION:
            raise ValueError(
                f"the bank was saved in format {numbers[0]}, and this dynbuffer reads up to "
                f"{_VERSION}. Upgrade dynbuffer."
            )
        if len(numbers) != 5 or numbers[0] != _VERSION or min(numbers) < 0:
            raise ValueError(
                "the bank's '_extra_state' is not the five int64 numbers that MemoryBank saves. "
                "Delete that key and pass strict=False to load the rows alone."
            )
        return Header(*numbers[1:])
