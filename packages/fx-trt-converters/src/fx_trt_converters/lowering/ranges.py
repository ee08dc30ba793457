"""The values that the dynamic sizes of a graph can take, also inside a decomposition."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..compat.torch_internals import bounds_of, expression_of
from ..program.profile import Profile


@dataclass(frozen=True)
class SizeRanges:
    profile: Profile
    originals: Mapping[Any, Any] = field(default_factory=dict)
    """A decomposition has symbols of its own. This gives each in terms of the profile's."""

    def bounds(self, size: Any) -> tuple[float, float]:
        """The least and the greatest value of an int or a symbolic int."""
        if isinstance(size, int):
            return size, size
        return self.bounds_of(expression_of(size))

    def bounds_of(self, expression: Any) -> tuple[float, float]:
        return bounds_of(expression.xreplace(self.originals), self.profile.ranges)

    def hold(self, conditions: Sequence[Any]) -> bool:
        return self.profile.holds([condition.xreplace(self.originals) for condition in conditions])

    def inside(self, originals: Mapping[Any, Any]) -> SizeRanges:
        """For a graph whose symbols stand for expressions of this one's."""
        resolved = {symbol: size.xreplace(self.originals) for symbol, size in originals.items()}
        return SizeRanges(self.profile, resolved)
