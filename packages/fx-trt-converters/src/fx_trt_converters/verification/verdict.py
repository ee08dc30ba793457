"""Compares a converted program with PyTorch, input by input, and collects what was found."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import InputError
from ..findings import MixedPrecision, Trial
from ..lowering.evaluating import Evaluated
from ..lowering.partition import Partition, partition
from ..program.comparison import default_rtol
from ..program.eager import HALVES, on_the_examples, repeatable, run_model
from ..program.outside import run_closed_model
from ..program.profile import Point, spell_sizes
from ..program.program import Program
from ..program.signature import check_tensors
from . import diagnosis
from .judging import OF_PEAK, Comparison
from .outcome import TF32_OF_PEAK, Outcome, worst

RANGE_REMEDY = (
    "The model works at these sizes, and its trace does not hold there. Ask only for sizes on one "
    "side of its branch, with other bounds or a derived size such as `8 * Dim(...)`."
)
_TRACED_DIFFERS = (
    "The graph from `torch.export` already differs from the model, so the model takes another "
    "path when it is traced. `nn.TransformerEncoder` does: it zeroes padded positions only when "
    "not traced, unless it is made with `enable_nested_tensor=False`."
)


@dataclass(frozen=True)
class Conversion:
    traced: Program
    """In the model's own types."""
    program: Program
    """What is converted: `traced`, in the precision that was asked for."""
    precision: MixedPrecision | None
    tf32: bool | None
    """None allows TF32 unless it turns out to lose too much."""


class Verdict:
    def __init__(
        self,
        conversion: Conversion,
        parts: Partition,
        rtol: float | None = None,
        atol: float | None = None,
        against_float32: bool = False,
    ) -> None:
        """`against_float32` also compares a model in half precision with its float32 form."""
        self.outcome = Outcome.start("PyTorch", conversion.tf32)
        self._conversion = conversion
        self._explained = self._non_finite = self._finite_on_examples = False
        self._program = traced = conversion.traced
        self._lossy: list[Comparison] = []
        self._with_tf32: Comparison | None = None
        strict = default_rtol(traced.dtypes)
        modes = (True, False) if self.outcome.tf32 else (False,)
        if (precision := conversion.precision) is not None:
            # The float32 network too, so that a wrong converter cannot hide in rounding errors.
            exact = Evaluated(traced, partition(traced))
            self._exact = Comparison(exact, traced, max(strict, min(rtol or 0, 10 * strict)), atol)
            if precision.precision in ("fp16", "bf16"):  # Calibration holds only for its data.
                network = Evaluated(conversion.program, parts)
                loose = 2 * precision.max_error if rtol is None else rtol
                remedy = "Half precision loses too much. Give `data` like this, or pin modules."
                self._lossy = [
                    Comparison(network, traced, loose, atol, True, mode, remedy) for mode in modes
                ]
            return
        network = Evaluated(conversion.program, parts)
        self._exact = Comparison(network, traced, strict if rtol is None else rtol, atol)
        loose = max(rtol or 0, TF32_OF_PEAK, *(OF_PEAK.get(dtype, 0) for dtype in traced.dtypes))
        if against_float32 and (wide := _in_float32(traced)) is not None:
            remedy = (
                "Half precision loses too much against the same model in float32. Convert that "
                "one with `precision=`, which keeps the sensitive modules in float32."
            )
            self._lossy = [
                Comparison(network, wide, loose, atol, True, mode, remedy) for mode in modes
            ]
        elif self.outcome.tf32:
            self._with_tf32 = Comparison(network, traced, loose, atol, True, True)

    def try_examples(self) -> None:
        tensors = self._program.inputs_at()
        with on_the_examples():
            expected = run_closed_model(self._program, tensors)
        self._finite_on_examples = _is_finite(expected)
        trial = self._on_real_inputs(self._program.profile.at(1), tensors, expected, self._lossy)
        precision = self._conversion.precision
        is_empty = any(x.numel() == 0 for x in tensors)  # The mean of nothing is rightly NaN.
        if trial.outcome == "matches" and not is_empty and all(map(_is_all_nan, expected)):
            reason = "Every result is NaN, which proves nothing. Give examples that the model fits."
            trial = dataclasses.replace(trial, outcome="differs", reason=reason)
        elif trial.outcome == "matches" and precision is not None:
            trial = _judged_by_its_own_error(trial, precision)
        self.outcome.trials.append(trial)

    def try_data(self, calls: Sequence[list[torch.Tensor]]) -> None:
        """One trial for each of the sizes in the data, with the worst result at those sizes."""
        trials = []
        for index, tensors in enumerate(calls):
            try:
                expected = run_model(self._program, tensors)
            except InputError as error:
                raise InputError(f"The model fails on item {index} of `data`: {error}") from error
            sizes = check_tensors(self._program.input_specs, tensors)
            # A lower precision was already confirmed on the data when it was chosen.
            trial = self._on_real_inputs(sizes, tensors, expected, [])
            trials.append(trial)
        self.outcome.add_data(trials)

    def try_size(self, point: Point, lossy: bool = True) -> None:
        """Compare on the examples, cut or repeated to other sizes."""
        tensors = self._program.inputs_at(point)
        try:
            expected = run_model(self._program, tensors)
        except InputError as error:
            cause = str(error).splitlines()[0]
            self.outcome.trials.append(
                Trial(point, "skipped", None, f"The model itself fails: {cause}")
            )
            return
        axes = self._program.profile.axes
        if not all(axes[axis][0] <= size <= axes[axis][2] for axis, size in point.items()):
            self.outcome.trials.append(Trial(point, "refused", None, RANGE_REMEDY))
            return
        comparisons = [self._exact, *(self._lossy if lossy else [])]
        trial = self._compare(comparisons, point, tensors, expected, generated=True)
        self.outcome.trials.append(trial)

    def _on_real_inputs(
        self,
        sizes: Point,
        tensors: list[torch.Tensor],
        expected: list[Any],
        lossy: list[Comparison],
    ) -> Trial:
        trial = self._compare([self._exact, *lossy], sizes, tensors, expected)
        if trial.outcome != "matches" or self._with_tf32 is None or not self.outcome.tf32:
            return trial
        with repeatable():
            actual = self._with_tf32.network.run(tensors, True)
        error, matches = self._with_tf32.judge_allowing_for_rounding(tensors, actual, expected)
        trial = self.outcome.with_tf32(trial, error, matches)
        if trial.outcome != "matches":
            self._explain(self._with_tf32, tensors, expected)
        return trial

    def _compare(
        self,
        comparisons: list[Comparison],
        sizes: Point,
        tensors: list[torch.Tensor],
        expected: list[Any],
        generated: bool = False,
    ) -> Trial:
        trials = []
        for comparison in comparisons:
            if comparison.model is not self._program:
                try:
                    expected = run_model(comparison.model, list(map(_widened, tensors)))
                except InputError:  # It casts to half precision itself, so it has no float32 form.
                    continue
            trials.append(self._run(comparison, sizes, tensors, expected, generated))
        return worst(trials)

    def _run(
        self,
        comparison: Comparison,
        sizes: Point,
        tensors: list[torch.Tensor],
        expected: list[Any],
        generated: bool,
    ) -> Trial:
        try:
            with repeatable():
                actual = comparison.network.run(tensors, comparison.tf32)
        except InputError as error:
            if "assertion" in str(error).lower() and self.outcome.trials:
                return Trial(sizes, "refused", None, f"{error} {RANGE_REMEDY}")
            self._explain(comparison, tensors, expected)
            return Trial(sizes, "differs", math.inf, f"The network fails: {error}")
        error_size, matches = comparison.judge_allowing_for_rounding(tensors, actual, expected)
        overflows = self._note_non_finite(comparison, sizes, tensors, actual)
        if matches and not overflows:
            return Trial(sizes, "matches", error_size)
        if generated and not overflows and self._is_invalid(comparison, tensors, expected):
            reason = "Cut or repeated to these sizes, the examples are no valid input of the model."
            return Trial(sizes, "skipped", None, reason)
        self._explain(comparison, tensors, expected)
        return Trial(sizes, "differs", error_size, comparison.remedy or _shapes(actual, expected))

    def _is_invalid(
        self, comparison: Comparison, tensors: list[torch.Tensor], expected: list[Any]
    ) -> bool:
        """Cutting a mask can leave a row with no token, and repeating rows makes them dependent."""
        if self._finite_on_examples and not _is_finite(expected):
            return True
        return comparison.is_unstable(tensors)

    def _explain(
        self, comparison: Comparison, tensors: list[torch.Tensor], expected: list[Any]
    ) -> None:
        if self._explained:
            return
        self._explained = True
        network = comparison.network
        self.outcome.divergence = diagnosis.first_divergence(
            network, tensors, comparison.differ, comparison.lossy, comparison.tf32
        )
        with suppress(InputError):
            self.outcome.overflow = self.outcome.overflow or diagnosis.first_overflow(
                network.program, tensors
            )
            if not comparison.lossy and not comparison.trace_agrees(tensors, expected):
                self.outcome.notes.append(_TRACED_DIFFERS)

    def _note_non_finite(
        self,
        comparison: Comparison,
        sizes: Point,
        tensors: list[torch.Tensor],
        actual: list[Any],
    ) -> bool:
        """Note NaN or infinity from finite inputs, and say whether an overflow is the cause."""
        outputs = [torch.as_tensor(x).to_dense() for x in actual]
        if all(x.isfinite().all() for x in outputs) or not all(x.isfinite().all() for x in tensors):
            return False
        program = comparison.network.program
        overflow = None
        with suppress(InputError):
            overflow = diagnosis.first_overflow(program, tensors)
            self.outcome.overflow = self.outcome.overflow or overflow
            if not self._non_finite:
                self._non_finite = True
                has_nan = any(x.isnan().any() for x in outputs)
                place = diagnosis.first_to_give(
                    program, tensors, torch.isnan if has_nan else torch.isinf
                )
                self.outcome.notes.append(
                    f"The result holds {'NaN' if has_nan else 'infinity'} although the inputs are "
                    f"finite{f' (at {spell_sizes(sizes)})' if sizes else ''}, so those elements "
                    f"prove nothing.{f' It first appears at {place}.' if place else ''}"
                )
        return overflow is not None


def _judged_by_its_own_error(trial: Trial, precision: MixedPrecision) -> Trial:
    """Fail a trial if the error that was measured while choosing a precision is too large."""
    if precision.error <= precision.max_error:
        return trial
    reason = (
        f"In {precision.precision} it is off by {precision.error:.2%}, and `max_error` is "
        f"{precision.max_error:.2%}. Give more `data`, pin fewer modules, or allow more."
    )
    return dataclasses.replace(trial, outcome="differs", reason=reason)


def _is_finite(results: Sequence[Any]) -> bool:
    tensors = (torch.as_tensor(result).to_dense() for result in results)
    return all(tensor.is_quantized or tensor.isfinite().all() for tensor in tensors)


def _in_float32(program: Program) -> Program | None:
    """The float32 form of a model that was halved or is under autocast."""
    if program.model is None:
        return None
    tensors = [*program.model.parameters(), *program.model.buffers(), *program.examples.tensors]
    if not any(tensor.dtype in HALVES for tensor in tensors):
        return dataclasses.replace(program, autocast={}) if program.autocast else None
    shared = {id(tensor): _widened(tensor) for tensor in tensors}
    try:
        return dataclasses.replace(program, model=copy.deepcopy(program.model, shared), autocast={})
    except (TypeError, RuntimeError):  # It holds something that cannot be copied.
        return None


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype not in HALVES:
        return tensor
    wide = tensor.detach().float()
    return torch.nn.Parameter(wide, False) if isinstance(tensor, torch.nn.Parameter) else wide


def _is_all_nan(result: Any) -> bool:
    return (
        isinstance(result, torch.Tensor)
        and result.is_floating_point()
        and result.numel() > 0
        and bool(result.to_dense().isnan().all())
    )


def _shapes(actual: Sequence[Any], expected: Sequence[Any]) -> str:
    got, wanted = ([tuple(getattr(x, "shape", ())) for x in side] for side in (actual, expected))
    return "" if got == wanted else f"The network gives the shapes {got}, and PyTorch {wanted}."
