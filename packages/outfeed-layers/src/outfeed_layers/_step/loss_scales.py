"""Tracks the loss scale that each backward pass carries."""

from collections.abc import Hashable
from typing import Any

import keras

from outfeed_layers._backends import tensors
from outfeed_layers._errors import Unrecordable


class LossScales:
    """The scales of one step. A probe on each scaled loss notes which pass starts from it."""

    def __init__(self) -> None:
        self.largest_dynamic: Any = None
        self._marked = False
        self._by_pass: dict[Hashable, dict[int, Any]] = {}
        # From code like `loss * optimizer.scale_loss(1.0)`, where there is no loss to probe.
        self._applied_by_user: dict[int, Any] = {}

    def note_dynamic(self, scale: Any) -> None:
        largest = self.largest_dynamic
        self.largest_dynamic = scale if largest is None else keras.ops.maximum(largest, scale)

    def mark(self, optimizer: Any, loss: Any, scaled: Any, scale: Any) -> Any:
        """A stand-in for the scaled loss."""
        if not tensors.is_tracked(loss):
            self._applied_by_user[id(optimizer)] = scale
            return scaled

        def note(gradient: Any, backward_pass: Hashable) -> None:
            self._by_pass.setdefault(backward_pass, {})[id(optimizer)] = scale

        self._marked = True
        return tensors.probe(scaled, None, note)

    def of(self, backward_pass: Hashable) -> Any:
        """What the pass's gradients have been multiplied by, or None. Raises `Unrecordable`."""
        scales = self._by_pass.get(backward_pass)
        doubtful = scales is None and self._applied_by_user and self._marked
        found = list((scales or self._applied_by_user).values())
        if doubtful or len(found) > 1:
            raise Unrecordable(
                "has no single loss scale to divide out. Give each backward pass one loss, from "
                "one `optimizer.scale_loss(loss)`."
            )
        return found[0] if found else None
