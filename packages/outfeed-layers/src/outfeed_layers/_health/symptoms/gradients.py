"""Gradients that grow or shrink too much, on their way back or as training goes on."""

import itertools
import math
from collections.abc import Iterator

from outfeed_layers._health.evidence.run import Run, Sample, rms, steps_of
from outfeed_layers._health.finding import Finding
from outfeed_layers._health.symptoms.units import blocks_gradients, stuck_output

VANISHING_RATIO = 1e-4
EXPLODING_RATIO = 1e3
GROWTH_IN_TIME = 1e3
GRADIENT_OVER_WEIGHTS = 1e3
_SMALLEST_FLOAT16 = 2.0**-24
UNDERFLOW_RMS = 8 * _SMALLEST_FLOAT16  # Three bits are left.


def vanishing_gradient(run: Run, found: list[Finding]) -> Iterator[Finding]:
    """Only the first layers count: a weak side branch, like a new adapter, is no fault."""
    if any(blocks_gradients(each) or each.kind == "underflow" for each in found):
        return
    ratios = _ratios_to_the_top(run)
    trained = (name for name in ratios if run.layers[name].weights)
    if vanishing := list(itertools.takewhile(lambda name: ratios[name] < VANISHING_RATIO, trained)):
        worst = min(vanishing, key=ratios.__getitem__)
        culprit = _sudden_change(ratios, worst)
        cause = f" Most of it is lost in {culprit!r}." if culprit else ""
        yield Finding(
            "vanishing_gradient",
            culprit or worst,
            f"The gradient that reaches {worst!r} is {ratios[worst]:.0e} of the one near the "
            f"output, so the first layers hardly learn.{cause}",
            "Check that layer's initializer and scale."
            if culprit
            else "Use 'relu' or 'gelu' with a matching initializer, and add normalisation layers "
            "or residual connections.",
            {"ratio": ratios[worst], "layers": vanishing, "steps": steps_of(run.recent)},
        )


def exploding_gradient(run: Run, found: list[Finding]) -> Iterator[Finding]:
    samples = [sample for sample in run.finite if sample.updates]
    if not samples:
        return
    first = samples[0]
    peak = max(samples, key=_total_gradient)
    before = _total_gradient(first)
    after = _total_gradient(peak)
    ratios = _ratios_to_the_top(run)
    exploding = [n for n in ratios if run.layers[n].weights and ratios[n] > EXPLODING_RATIO]
    size = run.typical(lambda sample: _total_gradient(sample) / _total_weights(sample)) or 0.0

    if growth := _growth_to_a_stuck_output(run):
        yield growth
    elif before and after > GROWTH_IN_TIME * before and after > _total_weights(first):
        name = _largest_gradient(peak)
        yield Finding(
            "exploding_gradient",
            name,
            f"The weights' gradient grew from a norm of {before:.2g} in step {first.step} to "
            f"{after:.2g} in step {peak.step}, and is largest in {name!r}.",
            "Lower the learning rate, or give the optimizer `global_clipnorm=1.0`.",
            {"first_norm": before, "norm": after, "steps": [first.step, peak.step]},
        )
    elif exploding:
        worst = max(exploding, key=ratios.__getitem__)
        culprit = _sudden_change(ratios, worst)
        cause = f" Most of that growth is in {culprit!r}." if culprit else ""
        yield Finding(
            "exploding_gradient",
            culprit or worst,
            f"The gradient that reaches {worst!r} is {ratios[worst]:.0e} times the one near the "
            f"output.{cause}",
            "Start with smaller weights, add normalisation layers, or give the optimizer "
            "`global_clipnorm=1.0`.",
            {"ratio": ratios[worst], "layers": exploding, "steps": steps_of(run.recent)},
        )
    elif size > GRADIENT_OVER_WEIGHTS:
        name = _largest_gradient(samples[-1])
        yield Finding(
            "exploding_gradient",
            name,
            f"The gradient is {size:.0e} times as large as the weights, and largest in {name!r}.",
            "Scale the inputs and the targets to about 1, or start with smaller weights.",
            {"gradient_over_weights": size, "steps": steps_of(run.recent)},
        )


def underflow(run: Run, found: list[Finding]) -> Iterator[Finding]:
    if any(map(blocks_gradients, found)) or stuck_output(run):
        return
    sizes = {name: run.typical(lambda s, name=name: _scaled_rms(s, name)) for name in run.order}  # type: ignore[misc]
    backward = {name: size for name, size in reversed(sizes.items()) if size is not None}
    # A zero gradient was cut off or rounded away. Estimate its size from the next layer's.
    for later, name in itertools.pairwise(list(backward)):
        if not backward[name]:
            gain = run.output_size(later) / (run.output_size(name) or math.inf)
            backward[name] = backward[later] * gain
    underflowing = [
        name
        for name, size in backward.items()
        if run.layers[name].is_float16 and size < UNDERFLOW_RMS
    ]
    trained = [name for name in backward if run.layers[name].weights]
    if trained and trained[-1] in underflowing:
        name = next(name for name in underflowing if name in trained)
        scale = run.recent[-1].loss_scale
        zeros = run.recent[-1].gradients[name].zero_share
        yield Finding(
            "underflow",
            name,
            f"From {name!r} back, the gradient is too small for float16, whose smallest number is "
            f"{_SMALLEST_FLOAT16:.0e}. There it is about {backward[name]:.0e} with a loss scale of "
            f"{scale:g}, and {zeros:.0%} of it is zero.",
            "Wrap the optimizer in `LossScaleOptimizer` or raise its scale, or use "
            "'mixed_bfloat16'.",
            {
                "rms": backward[name],
                "loss_scale": scale,
                "zero_share": zeros,
                "layers": underflowing,
                "steps": steps_of(run.recent),
            },
        )


def _growth_to_a_stuck_output(run: Run) -> Finding | None:
    """Layers that magnify values magnify the gradient too, but a clipping loss hides that."""
    sizes = {name: size for name in run.hidden if (size := run.output_size(name))}
    trained = [name for name in sizes if run.layers[name].weights]
    if not trained or not (stuck := stuck_output(run)):
        return None
    first = next(iter(sizes))
    last = next(reversed(sizes))
    if sizes[last] < EXPLODING_RATIO * max(sizes[first], 1):
        return None
    ratios = {name: sizes[last] / size for name, size in sizes.items()}
    culprit = _sudden_change(ratios, first)
    cause = f" Most of that growth is in {culprit!r}." if culprit else ""
    return Finding(
        "exploding_gradient",
        culprit or trained[0],
        f"The values grow {ratios[first]:.0e}-fold from {first!r} to {last!r}, and a gradient "
        f"grows alike on its way back.{cause} They drive {stuck!r} to 0 and 1, where the loss "
        "passes almost no gradient.",
        "Start with smaller weights, lower the learning rate, or add normalisation layers.",
        {"ratio": ratios[first], "layers": trained, "steps": steps_of(run.recent)},
    )


def _ratios_to_the_top(run: Run) -> dict[str, float]:
    """Each hidden layer's gradient norm over the last one's. Those that get none are left out.

    The output is not the reference, since a confident mistake makes a softmax's gradient huge.
    """
    norms = {name: run.typical(lambda s, name=name: s.gradient_norm(name)) for name in run.hidden}  # type: ignore[misc]
    reached = {name: norm for name, norm in norms.items() if norm}
    top = next(reversed(reached.values()), 1.0)
    return {name: norm / top for name, norm in reached.items()}


def _sudden_change(ratios: dict[str, float], worst: str) -> str | None:
    """The layer that accounts for most of the way from `worst`'s ratio to 1, if one does."""
    for earlier, later in itertools.pairwise(ratios):
        if math.log(ratios[earlier] / ratios[later]) / math.log(ratios[worst]) > 0.6:
            return later
    return None


def _scaled_rms(sample: Sample, layer: str) -> float | None:
    """The size of the gradient as the backward pass held it."""
    return rms(sample.gradients[layer]) * sample.loss_scale if layer in sample.gradients else None


def _total_gradient(sample: Sample) -> float:
    return math.hypot(*(update.gradient for update in sample.updates.values()))


def _total_weights(sample: Sample) -> float:
    return math.hypot(*(update.weights for update in sample.updates.values())) or math.inf


def _largest_gradient(sample: Sample) -> str:
    return max(sample.updates, key=lambda name: sample.updates[name].gradient)
