"""The training data: its scale, its order, and whether the labels belong to the inputs."""

import math
from collections.abc import Iterator

import keras
import numpy as np

from outfeed_layers._health.causes.cause import Cause, Level, cause, strong_if
from outfeed_layers._health.evidence.case import Case
from outfeed_layers._health.evidence.rows import Array, is_whole
from outfeed_layers._health.evidence.run import has_kernel, rms
from outfeed_layers._health.verdict import Verdict

LARGE_INPUTS = 10.0
HUGE_INPUTS = 40.0
SMALL_INPUTS = 0.03
LARGE_TARGETS = 20.0
SMALL_TARGETS = 0.02
SORTED_CORRELATION = 0.7

_STANDARDISE = "Standardise each feature, for example with a `Normalization` layer and its `adapt`."


def lost_inputs(case: Case, verdict: Verdict) -> Iterator[Cause]:
    """Inputs whose information is gone before any weight sees it."""
    inputs = case.training.inputs
    rows = len(case.training)
    if len(inputs) != 1 or rows < 32:
        return
    (x,) = inputs.values()
    first = case.layers[0] if case.layers else None
    if isinstance(first, keras.layers.Embedding) and np.isfinite(x).all() and not is_whole(x):
        yield cause(
            Level.CERTAIN,
            "inputs",
            first.name,
            f"The Embedding {first.name!r} takes integer token ids, but its inputs are floats from "
            f"{x.min():.3g} to {x.max():.3g}, which it cuts to whole numbers.",
            "Pass the ids without scaling them, or use a Dense layer for real values.",
        )
        return
    if isinstance(first, keras.layers.Embedding) and x.max() >= first.input_dim:
        yield cause(
            Level.CERTAIN,
            "inputs",
            first.name,
            f"The token ids go up to {x.max():g}, but the Embedding {first.name!r} has a "
            f"vocabulary of only {first.input_dim}. The others are out of range.",
            f"Set `input_dim` to at least {int(x.max()) + 1}.",
        )
        return
    if not case.may_predict:  # This is the early look, with too few batches for these checks.
        return
    distinct = len(case.training.distinct())
    if distinct == 1:
        yield cause(
            Level.STRONG,
            "inputs",
            None,
            f"All {rows} sampled inputs are the same constant, from {x.min():.3g} to "
            f"{x.max():.3g}, so they say nothing about the labels.",
            "Check the preprocessing. An integer division or a cast may have rounded them to zero.",
        )
    elif distinct <= case.batch_size and _repeats_one_batch(x, case):
        yield cause(
            Level.CERTAIN,
            "order",
            None,
            f"Every step gets the same batch, so the model sees only {distinct} samples.",
            "Make the generator or dataset advance to the next batch.",
            samples=distinct,
        )


def _repeats_one_batch(x: Array, case: Case) -> bool:
    size = case.batch_size
    batches = (x[at : at + size] for at in (size, 2 * size, 3 * size))
    return case.steps_per_epoch >= 4 and all(np.array_equal(x[:size], each) for each in batches)


def input_scale(case: Case, verdict: Verdict) -> Iterator[Cause]:
    """Judges what reaches the first kernel, so that a model's own preprocessing counts."""
    run = case.run
    layers = [run.layers[name] for name in run.order]
    at = next((at for at, each in enumerate(layers) if has_kernel(each.layer)), None)
    if at is None or not case.training.inputs:
        return
    if case.reads_tokens and len(case.training.inputs) == 1:
        return
    first = layers[at]
    shaping = (keras.layers.Flatten, keras.layers.Reshape, keras.layers.Concatenate)
    before = [each for each in layers[:at] if not isinstance(each.layer, shaping)]
    numbers = [
        np.nan_to_num(x.reshape(len(x), -1).astype(np.float64), posinf=0, neginf=0)
        for x in case.training.inputs.values()
        if not (case.reads_tokens and is_whole(x))
    ]
    if not numbers:
        return
    x = np.hstack([each[:1024] for each in numbers])
    size = float(np.sqrt(np.square(x).mean()))
    spread = float(np.sqrt(x.var(0).mean()))
    seen = run.samples[0].outputs.get(before[-1].name) if before else None
    if seen and not 0.5 < rms(seen) / (size or 1) < 2:  # The model changes the scale itself.
        yield from _after_preprocessing(case, before[-1].name, rms(seen), seen.std, size)
        return

    spreads = x.std(0)[x.std(0) > 0]
    faint = float((spreads < 0.01 * size).mean()) if spreads.size else 0.0
    span = f"they run from {x.min():.4g} to {x.max():.4g}"
    typical = float(np.percentile(np.abs(x[x != 0]), 80)) if x.any() else 0.0
    extremes, counts = np.unique(x[np.abs(x) > 100 * typical], return_counts=True)
    evidence = {"rms": size, "low": float(x.min()), "high": float(x.max())}
    if size > LARGE_INPUTS and len(extremes) and counts.max() > 0.9 * counts.sum() > 2:
        yield cause(
            Level.STRONG,
            "inputs",
            first.name,
            f"The inputs hold the outlier {extremes[counts.argmax()]:g} in {counts.max()} places, "
            f"far beyond the scale of the rest, which is about {typical:.2g}. It looks like a "
            "sentinel for missing values.",
            "Replace it, for example by the feature's mean.",
            **evidence,
        )
    elif size > LARGE_INPUTS:
        sizes = np.sqrt(np.square(x).mean(0))
        detail = ""
        if sizes.max() > 30 * np.median(sizes) > 0:
            detail = (
                f" Feature {sizes.argmax()} has a size of {sizes.max():.3g}, and the typical "
                f"feature {np.median(sizes):.2g}."
            )
        remedy = _STANDARDISE
        if x.min() >= 0 and 200 < x.max() <= 255:
            remedy = "Divide them by 255, for example with `Rescaling(1 / 255)`."
        elif is_whole(x) and x.min() >= 0 and len(np.unique(x)) > x.max() / 4:
            remedy += " If they are token or category ids, use an `Embedding` layer instead."
        if case.of_type(keras.layers.Normalization):
            remedy = "Call `adapt` on the model's `Normalization` layer before training."
        is_absorbed = at + 1 < len(layers) and "Normalization" in layers[at + 1].type_name
        yield cause(
            strong_if(size > HUGE_INPUTS and not is_absorbed),
            "inputs",
            first.name,
            f"The inputs are not scaled: {span}, with a typical size of {size:.4g}, where the "
            f"initial weights suit about 1.{detail}",
            remedy,
            **evidence,
        )
    elif 0 < spread < SMALL_INPUTS:
        yield cause(
            strong_if(spread < SMALL_INPUTS / 5),
            "inputs",
            first.name,
            f"The inputs are on too small a scale: {span}, and vary by only {spread:.2g}, where "
            "the initial weights suit about 1.",
            "If they were scaled twice, scale them once. Otherwise standardise them.",
            **evidence,
        )
    elif x.shape[1] <= 100 and faint > 0.3:
        yield cause(
            Level.LIKELY,
            "inputs",
            first.name,
            f"The input features are on very different scales: {faint:.0%} of them vary by less "
            f"than a hundredth of the inputs' typical size, {size:.2g}.",
            _STANDARDISE,
            **evidence,
        )


def _after_preprocessing(
    case: Case, name: str, size: float, spread: float, raw_size: float
) -> Iterator[Cause]:
    if size > LARGE_INPUTS or 0 < spread < SMALL_INPUTS / 2:
        has_range = any(hasattr(layer, "value_range") for layer in case.layers)
        if size > LARGE_INPUTS:
            scale = "too large"
            remedy = "Set its `value_range` to that of the inputs." if has_range else _STANDARDISE
        else:
            scale = "too small"
            remedy = "If the inputs were scaled before, remove that layer, so they are not twice."
        yield cause(
            strong_if(size > 2 * LARGE_INPUTS or spread < SMALL_INPUTS / 5),
            "inputs",
            name,
            f"The preprocessing up to {name!r} leaves the inputs on {scale} a scale. Their typical "
            f"size goes from {raw_size:.2g} to {size:.2g}, where the initial weights suit about 1.",
            remedy,
            rms=size,
        )


def target_scale(case: Case, verdict: Verdict) -> Iterator[Cause]:
    head = case.head
    if head is None or head.task != "values" or head.loss.is_crossentropy:
        return
    y = head.labels.astype(np.float64)
    if not np.isfinite(y).all():
        return
    size = float(np.sqrt(np.square(y).mean()))
    spread = float(y.std())
    usual = float(np.percentile(np.abs(y - np.median(y)), 80))
    wild = float((np.abs(y - np.median(y)) > 30 * usual).mean())
    evidence = {"mean": float(y.mean()), "std": spread}
    if usual and wild and spread > 5 * usual:
        yield cause(
            Level.STRONG,
            "targets",
            head.name,
            f"{wild:.1%} of the targets are outliers, up to {np.abs(y).max():.4g} in size, while "
            f"most lie within {usual:.2g} of {np.median(y):.3g}. They dominate the loss.",
            "Remove them if they are errors. Otherwise use a logarithm of the targets, or 'huber'.",
            **evidence,
        )
    elif size > LARGE_TARGETS or 0 < spread < SMALL_TARGETS:
        is_large = size > LARGE_TARGETS
        yield cause(
            strong_if(size > 25 * LARGE_TARGETS or spread < SMALL_TARGETS / 10),
            "targets",
            head.name,
            f"The targets are not scaled, and too {'large' if is_large else 'small'}: their mean "
            f"is {y.mean():.3g} and their standard deviation {spread:.3g}, while a new model's "
            "outputs are about 1.",
            "Standardise the targets, and undo that on the predictions.",
            **evidence,
        )


def order(case: Case, verdict: Verdict) -> Iterator[Cause]:
    targets = case.head.targets(case.labels) if case.head else None
    if targets is None or len(targets.values) < 32 or targets.values.shape[1] > 100:
        return
    if targets.task == "classes" and targets.values.shape[1] > 1:
        return
    if (correlation := _neighbour_correlation(targets.columns())) > SORTED_CORRELATION:
        by = "target" if targets.task == "values" else "class"
        yield cause(
            strong_if(by == "class" and correlation > 0.9),
            "order",
            None,
            f"The data is sorted by {by} and not shuffled: the labels of consecutive samples have "
            f"a correlation of {correlation:.2f}. Each batch undoes what the earlier ones taught.",
            "Shuffle it, with `shuffle=True` or a shuffle buffer as large as the dataset.",
            correlation=correlation,
        )
    elif case.steps_per_epoch >= 8 and targets.task != "values":
        # A small shuffle buffer mixes neighbours, and leaves the order as a whole.
        parts = np.array_split(targets.columns(), 8)
        drift = np.var([part.mean(0) for part in parts], 0).sum() / targets.columns().var(0).sum()
        if drift > 0.25 and len(targets.values) >= 256:
            yield cause(
                Level.STRONG,
                "order",
                None,
                "The data is still largely sorted by class: the place in the epoch explains "
                f"{drift:.0%} of the labels' variance.",
                "Shuffle all of it, with a shuffle buffer as large as the dataset.",
                drift=float(drift),
            )


def imbalance(case: Case, verdict: Verdict) -> Iterator[Cause]:
    score = case.score
    if score is None or score.targets is None or score.guesses is None or score.counted is None:
        return
    targets = score.targets
    if targets.task == "values" or targets.values.shape[1] > 1 or not score.counted.any():
        return
    recalls = targets.recalls(score.guesses, score.counted)
    worst = min(recalls, key=recalls.__getitem__)
    share = float((targets.values == worst).mean())
    if recalls[worst] > 0.5 or case.predictions is None:
        return
    weights = case.predictions.rows.part("sample_weight")
    if isinstance(weights, np.ndarray) and weights.size == len(targets.values):
        totals = {each: weights.ravel()[targets.values[:, 0] == each].sum() for each in recalls}
        if (ratio := max(totals.values()) / totals[worst]) > 10:
            yield cause(
                Level.STRONG,
                "labels",
                None,
                f"With the class or sample weights, class {worst} counts {ratio:.3g} times less "
                f"in the loss than another. The model finds {recalls[worst]:.0%} of its samples.",
                "Set `class_weight` so that each class has about the same total weight.",
                ratio=float(ratio),
            )
        return
    is_rare = share < 0.3 / len(recalls) and len(recalls) <= 20
    if is_rare and case.reference and case.reference.balanced > max(score.skill, 0) + 0.25:
        yield cause(
            Level.STRONG if score.loss_skill > -0.1 else Level.REMAINING,
            "labels",
            None,
            f"The classes are imbalanced: class {worst} has only {share:.1%} of the samples, and "
            f"the model finds {recalls[worst]:.0%} of those. It favours the majority class.",
            "Pass `class_weight` to `fit`, or resample the data.",
            share=share,
        )


def zero_weights(case: Case, verdict: Verdict) -> Iterator[Cause]:
    weights = case.labels.part("sample_weight")
    if isinstance(weights, np.ndarray) and (mean := float(np.abs(weights).mean())) < 0.01:
        yield cause(
            strong_if(not mean),
            "labels",
            None,
            f"The sample weights average {mean:.2g}, which scales the loss and its gradient down "
            "as much.",
            "Scale the sample weights to a mean of 1.",
            mean=mean,
        )


def unrelated_labels(case: Case, verdict: Verdict) -> Iterator[Cause]:
    """A task may also be too hard for the simple models, so the network must have failed too."""
    simple = case.reference
    score = case.score
    progress = case.progress
    if simple is None or score is None or simple.rows < 100 or verdict.failure == "non_finite":
        return
    if max(simple.best, simple.balanced) > 0.02 + 2.5 / math.sqrt(simple.rows):
        return
    # A model that has hardly been trained says nothing about its data.
    is_trained = case.run.typical_update > 2e-3 or score.loss_skill > 0.02
    has_moved = is_trained and progress.steps >= 30
    held_out = case.validation_scores.get(case.scores[0][0].path)
    # The model may have memorised its training data, so prefer the validation score.
    if not has_moved or (held_out.skill > 0.15 if held_out else score.skill > 0.6):
        return
    yield cause(
        Level.CERTAIN if verdict.failure == "validation" else Level.LIKELY,
        "labels",
        None,
        f"The labels do not seem to belong to the inputs. On {simple.rows:,} samples, neither a "
        "linear fit nor the nearest neighbours predict them better than chance, and "
        f"{'the model fails on validation data' if held_out else 'the model does poorly'} too.",
        "Check that the inputs and the labels were shuffled, sorted and split together.",
        skill=simple.best,
    )


def _neighbour_correlation(columns: Array) -> float:
    centred = columns - columns.mean(0)
    return float((centred[1:] * centred[:-1]).sum() / (np.square(centred).sum() or np.inf))
