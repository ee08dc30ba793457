"""Units that have stopped responding to their input."""

import functools
from collections.abc import Iterator

from outfeed_layers._health.evidence.run import Run, Sample, rms, steps_of
from outfeed_layers._health.finding import Finding
from outfeed_layers._statistics import Statistics, share_below

DEAD_SHARE = 0.45
FEWEST_DEAD = 8  # In a small layer, a few unlucky units make a large share.
FEWEST_ROWS = 32
BLOCKING_SHARE = 0.9  # Above this share, the neighbouring layers show symptoms too.
SATURATED_SHARE = 0.7
WRONG_LOSS = 1.0  # A clipped cross-entropy is 16 for a certain mistake, and 0 for a certain hit.
CERTAINTY = 0.98
_CLIP = 1e-7

# Beyond these values, the function's slope is below an eighth of its greatest.
_FLAT_ENDS = {
    "tanh": (-15 / 16, 15 / 16),
    "hard_tanh": (-15 / 16, 15 / 16),
    "sigmoid": (1 / 32, 31 / 32),
    "hard_sigmoid": (1 / 32, 31 / 32),
}


def dead_units(run: Run, found: list[Finding]) -> Iterator[Finding]:
    for name in run.order:
        if not _can_die(run, name) or not (recent := _samples_with_enough_rows(run, name)):
            continue
        pooled = Statistics.merge(sample.outputs[name] for sample in recent)
        units = len(pooled.unit_nonzeros)
        dead = pooled.unit_nonzeros.count(0)
        if not units or (dead < units and (dead < FEWEST_DEAD or dead < DEAD_SHARE * units)):
            continue
        since = run.since(functools.partial(_has_dead, layer=name, share=0.8 * dead / units))
        is_own = not run.layers[name].is_stock
        from_start = since == run.samples[0].step
        if not from_start:
            remedy = "Lower the learning rate, or use 'leaky_relu'."
        elif is_own:
            remedy = "Change that activation so that it passes inputs of this size, as 'relu' does."
        else:
            remedy = "Centre the layer's input and start its bias at zero, or use 'leaky_relu'."
        yield Finding(
            "dead_units",
            name,
            f"{dead} of the {units} units of {name!r} ({dead / units:.0%}) are dead since step "
            f"{since}: {'its own activation' if is_own else 'the ReLU'} gives zero for every "
            "input, and passes no gradient back.",
            remedy,
            {
                "share": dead / units,
                "units": [at for at, count in enumerate(pooled.unit_nonzeros) if not count],
                "steps": steps_of(recent),
                "since": since,
                "is_cause": is_own and from_start and dead >= BLOCKING_SHARE * units,
            },
        )
        if dead >= BLOCKING_SHARE * units:
            return


def _can_die(run: Run, name: str) -> bool:
    """A ReLU, or a layer of the user's own that gives no negative value."""
    layer = run.layers[name]
    if layer.is_stock:
        return layer.activation in ("relu", "relu6")
    outputs = [sample.outputs[name] for sample in run.finite if name in sample.outputs]
    has_gradient = any(name in sample.gradients for sample in run.finite)
    return name in run.hidden and has_gradient and all(each.min >= 0 for each in outputs)


def _has_dead(sample: Sample, layer: str, share: float) -> bool:
    return layer in sample.outputs and sample.outputs[layer].dead_share >= share


def _flat_share(output: Statistics, activation: str) -> float:
    low, high = share_below(output, _FLAT_ENDS[activation])
    return float(low + 1 - high)


def _is_flat(sample: Sample, layer: str, activation: str) -> bool:
    output = sample.outputs.get(layer)
    return bool(output and output.histogram and _flat_share(output, activation) > SATURATED_SHARE)


def saturated(run: Run, found: list[Finding]) -> Iterator[Finding]:
    for name in run.hidden:
        activation = run.layers[name].activation or ""
        parts = [sample.outputs[name] for sample in run.recent if name in sample.outputs]
        if activation not in _FLAT_ENDS or not parts or not all(p.histogram for p in parts):
            continue
        share = sum(_flat_share(part, activation) for part in parts) / len(parts)
        if share >= SATURATED_SHARE:
            since = run.since(functools.partial(_is_flat, layer=name, activation=activation))
            yield Finding(
                "saturated",
                name,
                f"The {activation} of {name!r} is saturated since step {since}: {share:.0%} of its "
                "outputs lie at the flat ends, where almost no gradient passes.",
                "Scale the layer's input to about 1."
                if since == run.samples[0].step
                else "Lower the learning rate.",
                {
                    "share": share,
                    "activation": activation,
                    "steps": steps_of(run.recent),
                    "since": since,
                },
            )

    explained = any(each.kind == "exploding_gradient" for each in found)
    if not explained and (stuck := stuck_output(run)):
        activation = run.layers[stuck].activation or ""
        yield Finding(
            "saturated",
            stuck,
            f"The {activation} of {stuck!r} gives almost only 0 or 1, though the loss is "
            f"{run.last_loss:.3g}. There the loss passes almost no gradient.",
            "Leave the activation out, and give the loss `from_logits=True`.",
            {
                "share": run.typical(lambda sample: _clipped_share(sample, stuck)),
                "activation": activation,
                "steps": steps_of(run.recent),
            },
        )


def stuck_output(run: Run) -> str | None:
    """An output whose probabilities are wrong, and so certain that the loss clips them."""
    has_several_losses = sum(layer.is_head for layer in run.layers.values()) > 1
    if has_several_losses or not (run.last_loss or 0) > WRONG_LOSS:
        return None
    hidden = set(run.hidden)
    for name in run.order:
        if name not in hidden and run.layers[name].activation in ("softmax", "sigmoid"):
            share = run.typical(functools.partial(_clipped_share, layer=name))
            if (share or 0) >= BLOCKING_SHARE:
                return name
    return None


def _clipped_share(sample: Sample, layer: str) -> float | None:
    """The share of zero gradients. Masks give zeros too, so the outputs must be near 0 or 1."""
    if layer not in sample.gradients:
        return None
    output = sample.outputs[layer]
    # For values from 0 to 1, the mean square equals the mean only if each value is 0 or 1.
    is_certain = rms(output) ** 2 >= CERTAINTY * output.mean or output.mean < _CLIP
    return sample.gradients[layer].zero_share if is_certain else 0.0


def _samples_with_enough_rows(run: Run, layer: str) -> list[Sample]:
    """The recent samples, and with small batches earlier ones too. Empty if rows are too few."""
    samples = [sample for sample in run.finite if layer in sample.outputs]
    parts = [sample.outputs[layer] for sample in samples]
    rows = [part.size // (len(part.unit_nonzeros) or 1) for part in parts]
    counts = range(len(run.recent), len(samples) + 1)
    return next((samples[-n:] for n in counts if n and sum(rows[-n:]) >= FEWEST_ROWS), [])


def blocks_gradients(finding: Finding) -> bool:
    is_of_units = finding.kind in ("dead_units", "saturated")
    return is_of_units and finding.evidence["share"] >= BLOCKING_SHARE
