"""Labels whose shape or values do not suit the output and the loss."""

from collections.abc import Iterator

import numpy as np

from outfeed_layers._health.causes.cause import Cause, Level, cause
from outfeed_layers._health.evidence import reference
from outfeed_layers._health.evidence.case import Case
from outfeed_layers._health.evidence.heads import Head
from outfeed_layers._health.evidence.rows import is_whole
from outfeed_layers._health.evidence.targets import Targets, squeezed
from outfeed_layers._health.verdict import Verdict


def shapes(head: Head, case: Case) -> Iterator[Cause]:
    shape = head.labels.shape[1:]
    compares_elements = head.loss.family in ("binary", "hinge", "regression", "divergence")
    if not compares_elements or squeezed(shape) == squeezed(head.shape):
        return
    both = f"The labels have shape {_batch(shape)} and the output has shape {_batch(head.shape)}"
    if head.task == "classes" and len(np.unique(head.labels)) > 1 and _are_ids(head):
        message = (
            f"{both}, so the loss {head.loss.name!r} broadcasts each integer class label "
            f"against all {head.width} units."
        )
        remedy = "Use 'sparse_categorical_crossentropy' with a softmax, or one-hot labels."
    else:
        message = (
            f"{both}, so the loss broadcasts them and compares each label with several outputs."
        )
        remedy = "Make the last layer give the labels' shape."
        if any(getattr(layer, "return_sequences", False) for layer in head.tail):
            remedy = "Set `return_sequences=False` on the last recurrent layer."
        elif len(head.shape) > max(len(shape), 1):
            remedy = "Flatten or pool before the last layer, so that it gives the labels' shape."
    yield cause(
        Level.CERTAIN, "output", head.name, message, remedy, labels=shape, output=head.shape
    )


def label_values(head: Head, case: Case) -> Iterator[Cause]:
    loss = head.loss
    labels = head.labels
    if loss.ignored_class is not None:
        labels = labels[labels != loss.ignored_class]
    if not labels.size:
        return
    low = float(labels.min())
    high = float(labels.max())
    span = f"The labels run from {low:.4g} to {high:.4g}"

    def found(message: str, remedy: str, level: Level = Level.CERTAIN) -> Cause:
        return cause(level, "labels", head.name, message, remedy, low=low, high=high)

    if loss.family == "sparse" and not is_whole(labels):
        yield found(
            f"{span} and are not whole numbers, but {loss.name!r} cuts them to class numbers.",
            "Pass the integer class labels unscaled, or use 'mse' for a regression.",
        )
    elif loss.family == "sparse" and (low < 0 or high >= head.width):
        fits = high - low < head.width
        yield found(
            f"{span}, but the output has {head.width} units, for classes 0 to {head.width - 1}. "
            "The other labels are out of range.",
            f"Subtract {low:g} from the labels, so that they start at 0."
            if fits
            else f"Give the last layer {int(high - min(low, 0)) + 1} units, one for each class.",
        )
    elif loss.family in ("binary", "categorical", "divergence") and (low < -0.01 or high > 1.01):
        values = np.unique(labels)
        if len(values) == 2:
            remedy = f"Map the labels {low:g} and {high:g} to 0 and 1."
        elif is_whole(labels) and len(values) <= 100 and head.width == 1:
            remedy = (
                f"For {len(values)} classes, use `Dense({len(values)}, activation='softmax')` and "
                "'sparse_categorical_crossentropy'."
            )
        else:
            remedy = "For a regression, use the loss 'mse' and a linear output."
            if head.width > 15:
                remedy = "Scale the targets to the range from 0 to 1."
        yield found(f"{span}, but the loss {loss.name!r} needs labels between 0 and 1.", remedy)
    elif head.width > 1 and head.task == "binary" and low >= 0:
        several = float((labels.sum(-1) > 1).mean())
        if several > 0.05 and (head.activation == "softmax" or loss.family == "categorical"):
            culprit = "a softmax" if head.activation == "softmax" else f"the loss {loss.name!r}"
            yield found(
                f"{several:.0%} of the samples have several labels at once (multi-label), but "
                f"{culprit} makes the classes compete for a sum of 1.",
                "Use `activation='sigmoid'` with 'binary_crossentropy'.",
            )
    if low == high and len(labels) >= 64 and case.progress.ended:
        yield found(
            f"All the labels are {low:g}, so there is nothing to learn.",
            "Check how they are made: a cast or a division may have rounded them to one value.",
        )


def classes_as_numbers(case: Case, verdict: Verdict) -> Iterator[Cause]:
    """Class ids trained as a regression. Unlike ratings, a simple classifier predicts them well."""
    head = case.head
    score = case.score
    if head is None or score is None or score.guesses is None or score.targets is None:
        return
    classes = np.unique(head.labels)
    is_candidate = head.task == "values" and head.width == 1 and head.loss.family == "regression"
    if not is_candidate or not 2 < len(classes) <= 30 or not _are_ids(head, len(classes) + 1):
        return
    accuracy = float((np.round(score.guesses) == score.targets.values).mean())
    rows = case.distinct_rows
    if accuracy > 0.8 or (targets := head.targets(rows)) is None:
        return
    as_classes = Targets("classes", targets.values.astype(np.int64))
    simple = reference.reference_for(rows, as_classes, case.reads_tokens)
    if simple and simple.best_accuracy > max(0.8, accuracy + 0.2):
        yield cause(
            Level.CERTAIN,
            "loss",
            head.name,
            f"The labels are {len(classes)} classes, but one output unit with the regression loss "
            f"{head.loss.name!r} treats their numbers as amounts. Rounded, it gets {accuracy:.0%} "
            f"right, where {simple.best_name} on classes gets {simple.best_accuracy:.0%}.",
            f"Use `Dense({len(classes)}, activation='softmax')` and "
            "'sparse_categorical_crossentropy'.",
            accuracy=accuracy,
        )


def _are_ids(head: Head, count: int | None = None) -> bool:
    labels = head.labels
    return is_whole(labels) and labels.min() >= 0 and labels.max() < (count or head.width + 1)


def _batch(shape: tuple[int, ...]) -> str:
    return f"({', '.join(['batch', *map(str, shape)])}{'' if shape else ','})"
