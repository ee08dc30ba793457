"""Finds the first NaN or inf in a record."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from outfeed_layers._record import Record
from outfeed_layers._statistics import Statistics


@dataclass(frozen=True)
class NonFinite:
    """Where a training step first held NaN or inf, in the order of computation."""

    step: int
    name: str
    direction: Literal["forward", "backward"]
    nans: int
    infs: int

    def __str__(self) -> str:
        return (
            f"step {self.step}, {self.direction} pass: {self.name!r} is the first recorded value "
            f"that is not finite ({self.nans:,} NaN, {self.infs:,} inf)"
        )


def first_non_finite(record: Record) -> NonFinite | None:
    # A dynamic loss scale rises until gradients overflow; Keras then skips the update and halves
    # the scale. Only a gradient that overflows without being magnified is a fault.
    magnified = record.loss_scale is not None and record.loss_scale > 1
    for name, value in record.items():
        backward = name in record.gradients
        if backward and magnified:
            continue
        if isinstance(value, Statistics) or not np.isfinite(value).all():
            summary = Statistics.of(value)
            if summary.nans or summary.infs:
                direction: Literal["forward", "backward"] = "backward" if backward else "forward"
                return NonFinite(record.step, name, direction, summary.nans, summary.infs)
    return None
