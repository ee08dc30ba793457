"""Chooses each node's precision on half of the data, and confirms that on the other half."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from ..errors import InputError
from ..findings import Float32Module, MixedPrecision
from ..program.eager import HALVES, on_the_examples
from ..program.program import Program
from ..program.source import place_of
from .calibration import NarrowProduct, input_grid, narrow_product
from .halves import Halves, choose_halves
from .judging import Judge, Samples
from .measuring import Measurements, Rounding, Sample, measure_harm
from .operations import PRODUCTS, is_eligible, kind_of
from .request import Request
from .rewriting import rewritten

_ROUNDS = 8
_BISECTIONS = 3
_SAMPLES_FOR_HARM = 8
_TOO_COARSE = "rounding it would change the outputs too much"


@dataclass(frozen=True)
class _Trial:
    """One choice, and how its network did."""

    widened: tuple[Rounding, ...]
    """The roundings that it does without, in the order in which they were given up."""
    halves: Halves
    narrow: dict[Node, NarrowProduct]
    program: Program
    error: float
    """On the samples that the choice is made on."""
    held_out_error: float | None
    """None if there are no other samples, or if the choice failed before them."""

    @property
    def worst_error(self) -> float:
        return max(self.error, self.held_out_error or 0)


def lower_precision(
    program: Program, request: Request, data: Sequence[Sample], tf32: bool
) -> tuple[Program, MixedPrecision]:
    """Without `data`, the choice is made on the examples."""
    _require_usable(program, request, data)
    search = _Search(program, request, data, tf32)
    trials = [search.attempt(())]
    for remaining in reversed(range(_ROUNDS)):
        if trials[-1].worst_error <= request.max_error:
            break
        widened = search.widened(trials[-1], everything=not remaining)
        if widened is None:
            break
        trials.append(search.attempt(widened, is_last=not remaining))
    best = trials[-1]
    # The last round may have given up more than it had to.
    if len(trials) > 1 and trials[-2].error > request.max_error >= best.worst_error:
        too_few = len(trials[-2].widened)
        for _ in range(_BISECTIONS):
            middle = (too_few + len(best.widened)) // 2
            if middle == too_few:
                break
            trial = search.attempt(best.widened[:middle])
            if trial.worst_error <= request.max_error:
                best = trial
            else:
                too_few = middle
    return best.program, search.summary(best)


def _require_usable(program: Program, request: Request, data: Sequence[Sample]) -> None:
    products = [node for node in program.calls if kind_of(node) in PRODUCTS]
    if program.dtypes & set(HALVES) and not any(map(is_eligible, products)):
        raise InputError(
            f'`precision="{request.name}"` starts from a float32 model, and this one already '
            "computes in half precision. Call `model.float()`, outside `torch.autocast`."
        )
    if request.is_narrow and not data:
        raise InputError(
            f'`precision="{request.name}"` takes its ranges from real inputs. Pass some dozens of '
            "them as `data=`, or as `--data` on the command line."
        )
    if len(data) == 1:
        raise InputError(
            "`data` holds one input, but the precision is chosen on half of the inputs and "
            "confirmed on the others. Give at least two, for example by splitting the batch."
        )


class _Search:
    def __init__(
        self, program: Program, request: Request, data: Sequence[Sample], tf32: bool
    ) -> None:
        self._program = program
        self._request = request
        self._tf32 = tf32
        modules = {node: place_of(node).module for node in program.calls}
        pins = request.pins(set(modules.values()))
        self._pins = {node: pins[module] for node, module in modules.items() if module in pins}
        with on_the_examples():
            self._measured = measured = Measurements(program)
        # Alternate inputs, so that data in some order still gives two halves that are alike.
        first, second = data[0::2], data[1::2]
        try:
            expected = [measured.run(x, peaks=True, channels=request.is_narrow) for x in first]
            self._held_out = Samples(second, [measured.run(x) for x in second])
        except InputError as error:
            raise InputError(f"The model itself fails on `data` in PyTorch: {error}") from error
        examples = Samples([program.inputs_at()], [measured.example_outputs])
        self._chosen_on = Samples(first, expected) if data else examples
        self._narrow = self._calibrated()
        self._confirmations = 0
        self._harm: dict[Rounding, float] | None = None

    def _calibrated(self) -> dict[Node, NarrowProduct]:
        weights, channels = self._measured.weights, self._measured.channels
        readers: dict[Any, list[Node]] = defaultdict(list)
        for node in channels:
            if node not in self._pins:
                readers[weights[node].source, weights[node].matrix.dim()].append(node)
        products: dict[Node, NarrowProduct] = {}
        for nodes in readers.values():
            seen = channels[nodes[0]]
            grid = input_grid(self._request.name, seen, [weights[node] for node in nodes])
            products |= {node: narrow_product(grid, seen, weights[node]) for node in nodes}
        return products

    def attempt(self, widened: tuple[Rounding, ...], is_last: bool = False) -> _Trial:
        """The choice that uses every rounding but those in `widened`."""
        request, measured = self._request, self._measured
        narrow = {n: p for n, p in self._narrow.items() if (n, "narrow") not in widened}
        harmful = [node for node, level in widened if level == "half"]
        halves = choose_halves(self._program, request, measured, self._pins, harmful, narrow)
        program = rewritten(self._program, request.dtype, halves, measured.weights, narrow)
        judge = Judge(program, self._tf32, request.max_error)
        error = judge.error_on(self._chosen_on)
        is_due = bool(self._held_out.inputs) and (error <= request.max_error or is_last)
        self._confirmations += is_due
        held_out_error = judge.error_on(self._held_out) if is_due else None
        return _Trial(widened, halves, narrow, program, error, held_out_error)

    def widened(self, trial: _Trial, everything: bool) -> tuple[Rounding, ...] | None:
        """Adds the roundings that do most harm for their work. None if there is none left."""
        if trial.held_out_error == math.inf and self._learn_held_out_peaks():
            return trial.widened
        harm = self._measure_harm()
        work = self._measured.multiply_adds
        free: list[Rounding] = [(node, "narrow") for node in trial.narrow]
        free += [
            (node, "half")
            for node in self._program.calls
            if node in trial.halves.nodes
            and node not in self._pins
            and node.target is not operator.getitem
        ]
        if not free:
            return None
        floor = sum(work.values()) / (10 * len(self._program.calls)) + 1
        free.sort(key=lambda key: -harm.get(key, 0) / (work.get(key[0], 0) + floor))
        total = sum(harm.get(key, 0) for key in free)
        # Variances add. Aim a little below the limit, and do not trust an infinite error.
        share = max((0.9 * self._request.max_error / trial.worst_error) ** 2, 0.1)
        share = share if math.isfinite(trial.worst_error) else 0.5
        widened = list(trial.widened)
        left = total
        for key in free:
            widened.append(key)
            left -= harm.get(key, 0)
            if total and left <= share * total and not everything:
                break
        return tuple(widened)

    def _learn_held_out_peaks(self) -> bool:
        """No ranking by rounding error finds an overflow. False if there was nothing to learn."""
        before = dict(self._measured.peaks)
        for sample in self._held_out.inputs:
            self._measured.run(sample, peaks=True)
        return self._measured.peaks != before

    def _measure_harm(self) -> dict[Rounding, float]:
        if self._harm is None:
            narrow = {n: (self._measured.weights[n], p) for n, p in self._narrow.items()}
            samples = self._chosen_on.inputs[:_SAMPLES_FOR_HARM]
            self._harm = measure_harm(self._program, samples, self._request.dtype, narrow)
        return self._harm

    def summary(self, trial: _Trial) -> MixedPrecision:
        work, halves = self._measured.multiply_adds, trial.halves

        def share(nodes: Iterable[Node]) -> float:
            return sum(work.get(node, 0) for node in nodes) / (sum(work.values()) or 1)

        not_narrow = {
            node: "it is pinned" if node in self._pins else _TOO_COARSE
            for node in self._measured.channels
            if node not in trial.narrow and node in halves.nodes
        }
        in_float32 = {node: why for node, why in halves.kept.items() if node not in trial.narrow}
        return MixedPrecision(
            self._request.name,
            share(halves.nodes - trial.narrow.keys()),
            trial.error if trial.held_out_error is None else trial.held_out_error,
            self._request.max_error,
            self._by_module(in_float32),
            narrow_share=share(trial.narrow),
            half=self._by_module(not_narrow),
            held_out=0 if trial.held_out_error is None else len(self._held_out.inputs),
            confirmations=self._confirmations,
        )

    def _by_module(self, reasons: Mapping[Node, str]) -> tuple[Float32Module, ...]:
        work, peaks = self._measured.multiply_adds, self._measured.peaks
        modules: dict[str, Float32Module] = {}
        for node in sorted(reasons, key=lambda node: (-work.get(node, 0), -peaks[node])):
            place = place_of(node)
            modules.setdefault(place.module, Float32Module(place.module, place.op, reasons[node]))
        return tuple(modules.values())
