"""Judges whether a network's results match the model's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ..errors import InputError
from ..lowering.evaluating import Evaluated
from ..program.comparison import Difference, compare, default_atol, default_rtol, peak_of
from ..program.eager import repeatable, run_graph
from ..program.program import Program
from ..program.rounding import ROUND
from .noise import cancellation_errors, own_errors
from .ties import with_ties_settled

OF_PEAK = {torch.float16: 0.02, torch.bfloat16: 0.08}
"""The share of a result's peak that computing in half precision may cost."""
_FLOAT32_OF_PEAK = 1e-3
INT8_OF_PEAK = 0.05
"""PyTorch's integer kernels round a few values the other way, and each layer spreads that."""


@dataclass(frozen=True)
class Comparison:
    network: Evaluated
    model: Program
    rtol: float
    atol: float | None
    lossy: bool = False
    """Whether the network has fewer bits than the model, so that errors count against the peak."""
    tf32: bool = False
    remedy: str = ""

    @property
    def _widen(self) -> torch.dtype | None:
        return torch.float32 if self.lossy else None

    def differ(self, node: Node, actual: Any, expected: Any, noise: float = 0) -> Difference:
        atol = self.atol
        if atol is None:
            atol = self.model.rounding_step(node) + default_atol(expected) + noise
        return compare(actual, expected, self.rtol, atol, self.lossy)

    def judge(
        self, actual: Sequence[Any], expected: Sequence[Any], noise: Sequence[float] = ()
    ) -> tuple[float, bool]:
        """The largest error, and whether all are within the tolerance."""
        if len(actual) != len(expected):
            return math.inf, False
        noise = noise or [0] * len(actual)
        found = list(map(self.differ, self.model.outputs, actual, expected, noise))
        return max(d.max_abs_error for d in found), all(d.within_tolerance for d in found)

    def judge_allowing_for_rounding(
        self, tensors: list[torch.Tensor], actual: list[Any], expected: list[Any]
    ) -> tuple[float, bool]:
        """`judge`, and on a difference a closer look at whether rounding explains it."""
        error, matches = self.judge(actual, expected)
        if matches or len(actual) != len(expected):
            return error, matches
        noise = self._noise(tensors, expected)
        if self.judge(actual, expected, noise)[1]:
            return error, True
        with suppress(InputError):
            settled = with_ties_settled(
                self.network, tensors, self._is_close, self.tf32, self._widen
            )
            if settled is not None and self.trace_agrees(tensors, expected, noise):
                settled_error, matches = self.judge(actual, settled, noise)
                if matches:
                    return settled_error, True
        return error, False

    def trace_agrees(
        self, tensors: list[torch.Tensor], expected: list[Any], noise: Sequence[float] = ()
    ) -> bool:
        """Whether the traced graph gives in PyTorch what the model gives."""
        with repeatable():
            traced = run_graph(self.model, tensors, widen=self._widen)
        if any(node.target is ROUND for node in self.model.calls):
            noise = [INT8_OF_PEAK * peak_of(result) for result in expected]
        return self.judge(traced, expected, noise)[1]

    def is_unstable(self, tensors: list[torch.Tensor]) -> bool:
        """Whether PyTorch's own result is mostly rounding, as for a singular matrix."""
        try:
            with repeatable():
                results = run_graph(self.model, tensors)
            errors = own_errors(self.model, tensors, results)
        except InputError:
            return False
        return any(
            torch.as_tensor(result).is_floating_point() and error > peak_of(result) > 0
            for error, result in zip(errors, results, strict=True)
        )

    def _is_close(self, actual: Any, expected: Any) -> bool:
        return compare(actual, expected, self.rtol, 0, self.lossy).within_tolerance

    def _noise(self, tensors: list[torch.Tensor], expected: list[Any]) -> list[float]:
        """PyTorch's own rounding errors, as from long sums or differences of close numbers."""
        dtypes = self.model.dtypes
        try:
            noise = cancellation_errors(self.model, tensors)
            if self.lossy or self.rtol != default_rtol(dtypes):
                return noise
            errors = own_errors(self.model, tensors, expected)
        except InputError:  # An operator has no kernel for float64.
            return []
        share = max(OF_PEAK.get(dtype, _FLOAT32_OF_PEAK) for dtype in dtypes)
        return [
            least + min(error, share * peak_of(result))
            for least, error, result in zip(noise, errors, expected, strict=True)
        ]
