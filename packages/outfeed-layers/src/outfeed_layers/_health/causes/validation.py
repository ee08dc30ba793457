"""Why a model that fits its training data fails on the validation data."""

import math
from collections.abc import Iterator

import keras
import numpy as np

from outfeed_layers._health.causes.cause import Cause, Level, cause
from outfeed_layers._health.evidence import reference
from outfeed_layers._health.evidence.case import Case
from outfeed_layers._health.evidence.rows import Array, Rows
from outfeed_layers._health.verdict import Verdict

_SPLIT_ADVICE = (
    "Shuffle the data before you split it. `validation_split` takes the last rows as they are."
)


def validation(case: Case, verdict: Verdict) -> Iterator[Cause]:
    if verdict.failure != "validation":
        return
    for check in (_non_finite, _classes, _inputs, _targets, _pairing, _overfitting):
        if found := next(check(case), None):
            yield found
            return


def _found(message: str, remedy: str, **evidence: object) -> Cause:
    return cause(Level.CERTAIN, "validation_data", None, message, remedy, **evidence)


def _non_finite(case: Case) -> Iterator[Cause]:
    for name, array in case.validation.arrays.items():
        if bad := int((~np.isfinite(array)).sum()):
            yield _found(
                f"The validation data holds NaN or inf, in {bad:,} values of {name!r}.",
                "Drop or fill in those samples, as you do for the training data.",
                count=bad,
            )


def _classes(case: Case) -> Iterator[Cause]:
    for head in case.heads:
        seen = head.targets(case.labels)
        held = head.targets(case.validation)
        if seen is None or held is None or seen.task == "values" or seen.values.shape[1] > 1:
            continue
        classes, counts = np.unique(seen.values, return_counts=True)
        if len(case.distinct_rows if case.training.inputs else case.labels) < 10 * len(classes):
            continue  # So few samples leave out a class by chance.
        # The class at which sorted data was cut may have a few samples on the other side.
        common = classes[counts > 0.2 * np.median(counts)]
        is_new = ~np.isin(held.values, common)
        held_classes = np.unique(held.values)
        if len(held_classes) <= len(classes) / 2 or (
            is_new.mean() > 0.2 and len(held_classes) < len(classes)
        ):
            missing = f" {is_new.mean():.0%} of it is in classes that training hardly sees."
            yield _found(
                f"The validation data holds only the classes {held_classes[:10].tolist()}, as when "
                f"data that is sorted by label is split.{missing if is_new.any() else ''}",
                _SPLIT_ADVICE,
            )
        elif (unseen := np.setdiff1d(held_classes, classes)).size and is_new.mean() > 0.05:
            yield _found(
                f"The validation labels hold the classes {unseen[:10].tolist()}, which training "
                "never sees.",
                "Encode both sets of labels in the same way.",
            )


def _inputs(case: Case) -> Iterator[Cause]:
    for name, seen in case.training.inputs.items():
        held = case.validation.inputs.get(name)
        if held is None or held.shape[1:] != seen.shape[1:]:
            continue
        seen = _matrix(seen)
        held = _matrix(held)
        spread = math.sqrt(seen.var(0).mean()) or 1.0
        ratio = math.sqrt(held.var(0).mean()) / spread
        shift = math.sqrt(np.square(held.mean(0) - seen.mean(0)).mean()) / spread
        noise = 3 / math.sqrt(min(len(seen), len(held)))
        overall_shift = abs(held.mean() - seen.mean()) / (seen.std() or 1)
        if not 0.6 < held.std() / (seen.std() or 1) < 1.7 or overall_shift > 0.4 + noise:
            is_slice = 0.1 < ratio < 1 and _targets_shift(case) is not None
            yield _found(
                "The validation inputs are on another scale than the training inputs. Their mean "
                f"is {held.mean():.3g} and their standard deviation {held.std():.3g}, against "
                f"{seen.mean():.3g} and {seen.std():.3g} in training.",
                _SPLIT_ADVICE if is_slice else "Give them the same preprocessing and scaling.",
                shift=shift,
                ratio=ratio,
            )
        elif shift > 0.25 + noise and _targets_shift(case) is None:
            yield _found(
                "The validation inputs differ from the training inputs: the means of their "
                f"features lie {shift:.2g} standard deviations apart.",
                "Give them the same preprocessing, with the same order of columns, channels and "
                "axes.",
                shift=shift,
            )


def _targets(case: Case) -> Iterator[Cause]:
    if (shifted := _targets_shift(case)) is not None:
        seen, held = shifted
        is_end = held.min() >= np.percentile(seen, 98) or held.max() <= np.percentile(seen, 2)
        is_sorted = is_end and 0.1 < held.std() / seen.std() < 2
        yield _found(
            "The validation targets differ from the training targets in scale or range. Their "
            f"mean is {held.mean():.3g} and their standard deviation {held.std():.3g}, against "
            f"{seen.mean():.3g} and {seen.std():.3g} in training.",
            _SPLIT_ADVICE if is_sorted else "Scale both in the same way.",
        )


def _pairing(case: Case) -> Iterator[Cause]:
    """If a simple model generalises within the training rows, the cause is not overfitting."""
    head = case.head
    simple = case.reference
    held = case.validation_scores.get(head.path) if head else None
    if head is None or simple is None or held is None or simple.best < 0.5:
        return
    if held.skill > simple.best / 2:
        return
    rows: Rows = case.validation.distinct().shuffled(reference.MOST_ROWS)
    targets = head.targets(rows)
    among = reference.reference_for(rows, targets, case.reads_tokens) if targets else None
    if among and among.best > 0.4:
        yield _found(
            "The validation labels follow their inputs, but in another way than the training "
            f"labels do. The model has {held} there, though even {simple.best_name} generalises "
            "among the training samples.",
            "Use the same label encoding, and the same order of input columns, for both sets.",
        )
    elif held.skill < 0.15:
        yield _found(
            f"The validation labels do not belong to their inputs. The model has {held} there, "
            f"though even {simple.best_name} generalises among the training samples.",
            "Check that the validation inputs and labels were shuffled and split together.",
        )


def _overfitting(case: Case) -> Iterator[Cause]:
    losses = case.progress.validation_losses
    step, best = min(losses, key=lambda point: point[1])
    if not math.isfinite(losses[-1][1]):
        return
    # The labels of a short epoch are kept several times over.
    is_short = case.steps_per_epoch < 8 and case.training.inputs
    samples = (
        len(case.distinct_rows)
        if is_short
        else max(len(case.labels), (case.steps_per_epoch - 1) * case.batch_size)
    )
    weights = sum(math.prod(each.shape) for each in case.model.trainable_weights)
    turned = losses[-1][1] > 1.1 * best
    has_dropout = bool(case.of_type(keras.layers.Dropout))
    course = (
        f" The validation loss was lowest in step {case.progress.first_step + step}, at "
        f"{best:.3g}, and has risen to {losses[-1][1]:.3g}."
    )
    yield cause(
        Level.REMAINING,
        "overfitting",
        None,
        f"The model overfits: with {weights:,} weights for about {samples:,} training samples, it "
        f"has memorised them.{course if turned else ''}",
        "Train on more data, or stop there with `EarlyStopping(restore_best_weights=True)`."
        if turned
        else f"Train on more data, or add {'weight decay' if has_dropout else 'dropout'}.",
        weights=weights,
        samples=samples,
    )


def _targets_shift(case: Case) -> tuple[Array, Array] | None:
    """The training and validation targets of a regression, if they are far apart."""
    for head in case.heads:
        seen = head.targets(case.labels)
        held = head.targets(case.validation)
        if seen is not None and held is not None and seen.task == "values":
            spread = seen.values.std() or 1
            shift = abs(held.values.mean() - seen.values.mean()) / spread
            if shift > 1 or not 0.4 < held.values.std() / spread < 2.5:
                return seen.values, held.values
    return None


def _matrix(array: Array) -> Array:
    return np.nan_to_num(array.reshape(len(array), -1)[:1024].astype(np.float64))
