"""Weights that do not move."""

from collections.abc import Iterator
from typing import Any

from outfeed_layers._errors import listing
from outfeed_layers._health.evidence.run import Run, Sample, steps_of
from outfeed_layers._health.finding import Finding
from outfeed_layers._health.symptoms.units import blocks_gradients

STILL_RATIO = 1e-6  # About ten times the rounding of a float32 weight.
FEWEST_SAMPLES = 5

_EXPLAINING = ("non_finite", "underflow", "vanishing_gradient", "exploding_gradient")


def not_learning(run: Run, found: list[Finding]) -> Iterator[Finding]:
    if any(each.kind in _EXPLAINING or blocks_gradients(each) for each in found):
        return
    trained = [
        name for name in dict.fromkeys([*run.order, *run.layers]) if run.layers[name].weights
    ]
    samples = [sample for sample in run.finite if sample.updates]
    if run.is_frozen or is_too_short(run):
        return

    # A layer that never ran is unused, which is not a fault of the training.
    used = [name for name in trained if name in run.order or name in samples[-1].updates]
    still = {name: ratio for name in used if (ratio := _movement(name, samples)) < STILL_RATIO}
    ignored = [name for name in still if not any(name in sample.updates for sample in samples)]
    cut_off = [name for name in still if name not in ignored and _has_no_gradient(name, samples)]
    slow = [name for name in still if name not in ignored and name not in cut_off]
    if ignored:
        message = f"The optimizer is never given the trainable weights of {listing(ignored)}."
        remedy = "Pass them to it in `train_step`, or freeze them if they are meant to stay."
        yield _finding(ignored[-1], message, remedy, samples, layers=ignored, is_cause=True)
    if cut_off and len(cut_off) == len(used):
        message = (
            "No gradient reaches any weight, so the loss or the last layer is not differentiable."
        )
        remedy = "Remove the `argmax`, rounding, comparison or cast to integers there."
        yield _finding(cut_off[-1], message, remedy, samples, layers=cut_off, is_cause=True)
    elif cut_off:
        after = run.order[run.order.index(cut_off[-1]) :] if cut_off[-1] in run.order else []
        own = next((name for name in after if not run.layers[name].is_stock), None)
        place = f"in {own!r}" if own else f"after {cut_off[-1]!r}"
        message = (
            f"No gradient reaches the weights of {listing(cut_off)}. It is cut off {place}, by a "
            "`stop_gradient` or an operation that is not differentiable, such as rounding."
        )
        remedy = "Remove that operation, or freeze those layers if they are meant to stay."
        yield _finding(cut_off[-1], message, remedy, samples, layers=cut_off, is_cause=True)
    if slow:
        everywhere = len(still) == len(used)
        ratio = max(still[name] for name in slow)
        weights = "the weights" if everywhere else f"the weights of {listing(slow)}"
        amount = f"by more than {ratio:.0e} of their size" if ratio else "at all"
        message = (
            f"No step changes {weights} {amount}. Training usually changes them by 1e-4 to 1e-2."
        )
        layer = None if everywhere else slow[-1]
        remedy = "Raise the learning rate, and check its schedule."
        yield _finding(layer, message, remedy, samples, layers=slow, update_ratio=ratio)


def is_too_short(run: Run) -> bool:
    steps = [sample.step for sample in run.finite if sample.updates]
    return len(steps) < FEWEST_SAMPLES or steps[-1] - steps[0] < run.accumulation_steps


def _movement(layer: str, samples: list[Sample]) -> float:
    """The greatest relative change in one step, in the samples or on average between them."""
    updates = [
        (sample.step, sample.updates[layer]) for sample in samples if layer in sample.updates
    ]
    if not updates:
        return 0.0
    (start, first) = updates[0]
    (end, last) = updates[-1]
    # With accumulation or a warm-up, the sampled steps may be the ones that change nothing.
    drift = abs(last.weights - first.weights) / (last.weights or 1) / (end - start or 1)
    return max(drift, *(update.ratio for _, update in updates))


def _has_no_gradient(layer: str, samples: list[Sample]) -> bool:
    return not any(sample.updates[layer].gradient for sample in samples if layer in sample.updates)


def _finding(
    layer: str | None, message: str, remedy: str, samples: list[Sample], **evidence: Any
) -> Finding:
    return Finding(
        "not_learning",
        layer,
        message,
        remedy,
        {**evidence, "steps": steps_of(samples), "since": samples[0].step},
    )
