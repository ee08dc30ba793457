"""What `check` found."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from .findings import Divergence, Unsupported, count, describe


@dataclass(frozen=True)
class Report:
    operations: int
    """The number of operations in the traced graph."""
    unsupported: tuple[Unsupported, ...]
    engines: int
    """The number of engines that `compile` makes."""
    max_abs_error: float
    """Against PyTorch, over all outputs, with the unsupported operations left in PyTorch."""
    matches: bool
    first_divergence: Divergence | None
    """Where the outputs do not match: the first node that does not."""
    build_error: str | None
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether the whole model converts, matches PyTorch and builds."""
        return not self.unsupported and self.matches and self.build_error is None

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, in which an error that is not finite is None."""

        def record(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            return {name: None if value == math.inf else value for name, value in fields}

        return {"ok": self.ok, **dataclasses.asdict(self, dict_factory=record)}

    def __str__(self) -> str:
        total = count(self.operations, "operation")
        if self.unsupported:
            lines = [f"Converts: no, {len(self.unsupported)} of {total} unsupported"]
            lines.append(describe(self.unsupported))
        else:
            lines = [f"Converts: yes, {total}"]
        verdict = "yes" if self.matches else "no"
        lines.append(f"Matches:  {verdict}, largest error against PyTorch {self.max_abs_error:.2g}")
        if (first := self.first_divergence) is not None:
            lines.append(f"  first off by {first.max_abs_error:.2g} at {first}")
        built = (
            f"no. {self.build_error}"
            if self.build_error
            else f"yes, {count(self.engines, 'engine')}"
        )
        lines.append(f"Builds:   {built}")
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])
