"""Guesses the route of values that leave PyTorch and come back."""

from typing import Any

from graph_logger.recorder.steps import Link


class Exports:
    """The steps that handed values to Python, such as `numpy` and `item`."""

    def __init__(self) -> None:
        self._waiting: list[int] = []
        self._claimed: list[int] = []
        # Each float is kept, so that its id stays its own.
        self.floats: dict[int, tuple[float, int]] = {}

    def add(self, step: int, kind: str, result: Any) -> None:
        """Note what `step` exported."""
        if type(result) is float:
            self.floats[id(result)] = (result, step)
        elif kind == "array":
            self._waiting.append(step)

    def claim(self, *, again: bool) -> list[Link]:
        """The likely sources of array data that comes in now: all exports since the last claim.

        With none, and `again`, it is taken for a second result of the last round trip.
        """
        if self._waiting:
            self._claimed, self._waiting = self._waiting, []
        elif not again:
            return []
        return [(step, 0, "lost") for step in self._claimed]

    def links_for(self, arguments: list[Any]) -> list[Link]:
        """The exports whose very float is among an op's arguments."""
        found = (self.floats.get(id(argument)) for argument in arguments)
        return [(entry[1], 0, "lost") for entry in found if entry is not None]
