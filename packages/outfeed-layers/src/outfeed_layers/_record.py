"""One step's values on the host."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, get_args

from outfeed_layers._errors import missing
from outfeed_layers._statistics import Statistics

Phase = Literal["train", "evaluate", "predict", "call"]
PHASES: tuple[Phase, ...] = get_args(Phase)


class Record(Mapping[str, Any]):
    """What one step recorded: a mapping from names to read-only arrays, or to `Statistics`.

    Names come in the order of computation: forward, then backward, then the weights.

    Attributes:
        step: How many steps of this phase came before, so 0 for the first. It runs on across
            epochs and runs, and a resumed `fit` goes on where the earlier epochs ended.
        phase: "train", "evaluate", "predict", or "call" outside Keras's steps.
        epoch: The epoch of `fit`, counted from 0 as in Keras's callbacks. None outside `fit`.
        gradients: The names whose values are gradients.
        loss_scale: The step's dynamic loss scale, already divided out of the gradients, or the
            largest if it has several. None without gradients or without a `LossScaleOptimizer`.
        left_out: Sentences that name what could not be recorded, and why. The `KeyError` for a
            name that the record lacks has them too.
    """

    __slots__ = (
        "_data",
        "_values",
        "epoch",
        "gradients",
        "left_out",
        "loss_scale",
        "phase",
        "step",
    )

    def __init__(
        self,
        values: Mapping[str, Any],
        *,
        step: int,
        phase: Phase,
        gradients: Iterable[str] = (),
        loss_scale: float | None = None,
        epoch: int | None = None,
        left_out: Iterable[str] = (),
    ) -> None:
        self._values = dict(values)
        self.step = step
        self.phase = phase
        self.epoch = epoch
        self.gradients = frozenset(gradients)
        self.loss_scale = loss_scale
        self.left_out = tuple(left_out)
        # The batch, summarised to tell whether a NaN came with the data.
        self._data: Mapping[str, Statistics] = {}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """A record that an earlier release pickled lacks some attributes."""
        for name, value in {"epoch": None, "left_out": (), "_data": {}, **state[1]}.items():
            setattr(self, name, value)

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            raise missing(name, self.left_out)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        left_out = f", left_out={self.left_out}" if self.left_out else ""
        return f"Record(step={self.step}, phase={self.phase!r}, names={list(self)}{left_out})"
