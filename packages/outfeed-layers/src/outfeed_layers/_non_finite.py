"""Finds the first NaN or inf of a step, and whether it has harmed the training."""

from dataclasses import dataclass
from typing import Any, Literal

import keras
import numpy as np

from outfeed_layers._errors import listing
from outfeed_layers._record import Record
from outfeed_layers._statistics import Statistics


@dataclass(frozen=True)
class NonFinite:
    """Where a training step first held NaN or inf, in the order of computation.

    Attributes:
        step: The number of the training step.
        name: The first recorded value that is not finite. If all are, it is the part of the batch
            or the weight that is not.
        direction: "forward" or "backward". In the backward pass, the fault lies in what reads the
            named output: the next layer, or the loss.
        nans: How many of the value's elements are NaN.
        infs: How many are infinite.
        in_data: The parts of the step's batch that hold NaN or inf, such as "x" or "y".
    """

    step: int
    name: str
    direction: Literal["forward", "backward"]
    nans: int
    infs: int
    in_data: tuple[str, ...] = ()

    def __str__(self) -> str:
        source = f". It came with the data, in {listing(self.in_data)}" if self.in_data else ""
        return (
            f"step {self.step}, {self.direction} pass: {self.name!r} is the first recorded value "
            f"that is not finite ({self.nans:,} NaN, {self.infs:,} inf){source}"
        )


def faulty_data(record: Record) -> tuple[str, ...]:
    return tuple(name for name, part in record._data.items() if part.nans or part.infs)


def first_non_finite(record: Record) -> NonFinite | None:
    """The first value with NaN or inf among those that the model computed."""
    # A dynamic loss scale rises until gradients overflow; Keras then skips the update and halves
    # the scale. Only a gradient that overflows without being magnified is a fault.
    magnified = record.loss_scale is not None and record.loss_scale > 1
    for name, value in record.items():
        backward = name in record.gradients
        if (backward and magnified) or name in record._data:
            continue
        if isinstance(value, Statistics) or not np.isfinite(value).all():
            summary = Statistics.of(value)
            if summary.nans or summary.infs:
                direction: Literal["forward", "backward"] = "backward" if backward else "forward"
                counts = summary.nans, summary.infs
                return NonFinite(record.step, name, direction, *counts, faulty_data(record))
    return None


def reason_to_stop(record: Record, found: NonFinite | None, model: Any) -> NonFinite | None:
    """A NaN in the data or in a gradient counts only if it reaches the weights.

    A layer may fill in missing data, and a tap computes gradients that training never uses.
    """
    if found and (found.direction == "forward" or record.loss_scale is not None):
        return found
    if first_non_finite_weight(model, record.step) is None:
        return None
    if found is None:
        in_data = faulty_data(record)
        part = record._data[in_data[0]]
        return NonFinite(record.step, in_data[0], "forward", part.nans, part.infs, in_data)
    return found


def first_non_finite_weight(model: Any, step: int) -> NonFinite | None:
    """The optimizer's variables count too, since they may hold a gradient for a later update."""
    for variable in (*model.trainable_weights, *getattr(model.optimizer, "variables", ())):
        if not keras.ops.all(keras.ops.isfinite(variable)):
            summary = Statistics.of(variable.numpy())
            return NonFinite(step, variable.path, "backward", summary.nans, summary.infs)
    return None
