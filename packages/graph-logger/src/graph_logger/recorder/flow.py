"""Knows which step each live tensor came from."""

from weakref import ref

from torch import Tensor

from graph_logger.recorder.aliasing import WriteLog
from graph_logger.recorder.steps import Link, Step, Value, shape_of

_MAX_VIEW_CHAIN = 16


class Flow:
    """The steps so far, and the value of each tensor by its identity."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.values: dict[int, Value] = {}
        self.writes = WriteLog()

    def known(self, tensor: Tensor) -> Value | None:
        """The tensor's value, unless its id is new or was a dead tensor's."""
        value = self.values.get(id(tensor))
        return value if value is not None and value[0]() is tensor else None

    def bind(
        self, tensor: Tensor, links: tuple[Link, ...], time: int, parameter: str | None = None
    ) -> Value:
        """From now on, readers of the tensor get these links."""
        value = self.values[id(tensor)] = (ref(tensor), links, shape_of(tensor), time, parameter)
        return value

    def add_source(self, step: Step, tensor: Tensor, *, preexisting: bool = False) -> Value:
        """Add a step that gives just this tensor. Earlier writes apply if it is `preexisting`."""
        index = len(self.steps)
        self.steps.append(step)
        step.outputs.append((shape_of(tensor), tensor.dtype))
        return self.bind(tensor, ((index, 0, "data"),), -1 if preexisting else index)

    def with_writes(self, tensor: Tensor, value: Value) -> Value:
        """The value, brought up to date with writes through other views of the tensor."""
        writes = self.writes.since(tensor, value[3])
        if not writes:
            return value
        links = [*value[1], *((step, output, "view") for step, output in writes)]
        # A loop that fills a tensor slice by slice becomes a chain, not a quadratic fan.
        implied = self._recent_ancestors(writes[-1][0])
        kept = tuple(link for link in links if link[:2] not in implied)
        return self.bind(tensor, kept, writes[-1][0], value[4])

    def borrowed_writes(self, tensor: Tensor) -> tuple[Link, ...]:
        """The links to what was written into memory that the tensor shares without being a view."""
        lender = self.writes.lender_of(tensor)
        value = None if lender is None else self.known(lender)
        if lender is None or value is None:
            return ()
        return tuple((*link[:2], "view") for link in self.with_writes(lender, value)[1])

    def _recent_ancestors(self, index: int) -> set[tuple[int, int]]:
        """The outputs that lead to a write through its first argument, gradients and all."""
        found = set()
        for _ in range(_MAX_VIEW_CHAIN):
            step = self.steps[index]
            if step.detached or not step.links or step.links[0][2] in ("shape", "lost"):
                break
            found.add(step.links[0][:2])
            index = step.links[0][0]
        return found
