"""The last layer and its activation, against the loss and the labels."""

import math
from collections.abc import Iterator

import keras
import numpy as np

from outfeed_layers._health.causes.cause import Cause, Level, cause
from outfeed_layers._health.causes.labels import label_values, shapes
from outfeed_layers._health.causes.losses import choice, own_loss
from outfeed_layers._health.evidence.case import Case
from outfeed_layers._health.evidence.heads import Head
from outfeed_layers._health.evidence.rows import is_whole
from outfeed_layers._health.evidence.run import activation_of
from outfeed_layers._health.verdict import Verdict

RANGES = {
    "softmax": (0.0, 1.0),
    "sigmoid": (0.0, 1.0),
    "hard_sigmoid": (0.0, 1.0),
    "tanh": (-1.0, 1.0),
    "hard_tanh": (-1.0, 1.0),
    "softsign": (-1.0, 1.0),
    "relu": (0.0, math.inf),
    "relu6": (0.0, 6.0),
    "softplus": (0.0, math.inf),
    "exponential": (0.0, math.inf),
    "elu": (-1.0, math.inf),
    "selu": (-1.76, math.inf),
    "gelu": (-0.17, math.inf),
    "silu": (-0.28, math.inf),
    "log_softmax": (-math.inf, 0.0),
}
_NORMALISING = (keras.layers.BatchNormalization, keras.layers.LayerNormalization)
_OUT_OF_REACH = 0.05  # Of the targets' variance.


def mismatch(case: Case, verdict: Verdict) -> Iterator[Cause]:
    """For each output, only the first mismatch: the others mostly follow from it."""
    checks = (_degenerate, shapes, label_values, _last_layers, _logits, _range, own_loss, choice)
    for head in case.heads:
        if not np.isfinite(head.labels).all():
            continue
        found = [each for check in checks for each in check(head, case)]
        if found:
            yield min(found, key=lambda each: each.level)


def _degenerate(head: Head, case: Case) -> Iterator[Cause]:
    loss = head.loss
    labels = head.labels
    classes = len(np.unique(labels))
    is_classes = is_whole(labels) and 2 < classes <= 1000 and loss.is_crossentropy
    widen = (
        f"Use `Dense({classes}, activation='softmax')` and 'sparse_categorical_crossentropy', "
        f"since the labels hold {classes} classes."
    )
    if head.width == 1 and head.activation == "softmax":
        remedy = "Use `activation='sigmoid'` with 'binary_crossentropy'."
        if head.task == "values":
            remedy = widen if is_classes else "Remove the activation, so that the output is linear."
        yield cause(
            Level.CERTAIN,
            "output",
            head.name,
            f"The last layer, {head.name!r}, is a softmax over one unit, so it always gives 1.",
            remedy,
        )
    elif head.width == 1 and loss.family in ("categorical", "sparse"):
        yield cause(
            Level.CERTAIN,
            "loss",
            head.name,
            f"The loss is {loss.name!r} on an output with one unit. It compares units with each "
            "other, so with a single unit it is constant and gives no gradient.",
            widen if is_classes else _loss_for(head),
        )
    elif head.width == 1 and loss.name == "cosine_similarity":
        yield cause(
            Level.CERTAIN,
            "loss",
            head.name,
            "The loss is 'cosine_similarity' on an output with one unit. It sees only the sign of "
            "a single value, and gives no gradient.",
            _loss_for(head),
        )
    elif isinstance(head.layer, keras.layers.Softmax) and isinstance(head.layer.axis, int):
        axis = head.layer.axis
        rank = len(head.shape) + 1
        if axis % rank == 0 or (axis % rank != rank - 1 and head.task == "classes"):
            yield cause(
                Level.CERTAIN if axis % rank == 0 else Level.STRONG,
                "output",
                head.name,
                f"The softmax {head.name!r} runs over axis {axis}, "
                f"{'the batch' if axis % rank == 0 else 'which does not hold the classes'}, so a "
                "sample's class probabilities do not sum to 1.",
                "Use `axis=-1`.",
            )


def _last_layers(head: Head, case: Case) -> Iterator[Cause]:
    if head.layer is None:
        return
    at = head.tail.index(head.layer)
    after = head.tail[:at]
    before = head.tail[at + 1 :]
    for layer in after:
        if isinstance(layer, keras.layers.Dropout) and layer.rate:
            yield cause(
                Level.CERTAIN,
                "dropout",
                layer.name,
                f"The dropout {layer.name!r} comes after the last layer, so in training it sets "
                f"{layer.rate:.0%} of the outputs themselves to zero.",
                "Move the dropout before the last layer.",
            )
    previous = activation_of(before[0]) if before else None
    is_bare = isinstance(head.layer, keras.layers.Activation | keras.layers.Softmax)
    squashing = ("softmax", "sigmoid")
    if is_bare and head.activation in squashing and previous in (*squashing, "tanh", "relu"):
        twice = ", so it is applied twice" if previous == head.activation else ""
        yield cause(
            Level.CERTAIN if previous in squashing else Level.LIKELY,
            "output",
            before[0].name,
            f"The last {head.activation} follows the {previous} of {before[0].name!r}{twice}. "
            "That limits the logits, and the probabilities cannot reach 0 or 1.",
            f"Remove the activation of {before[0].name!r}.",
        )
    if isinstance(head.layer, _NORMALISING):
        spoils = head.loss.is_crossentropy and not head.loss.from_logits
        yield cause(
            Level.CERTAIN if spoils else Level.LIKELY,
            "output",
            head.name,
            f"The last layer is the {type(head.layer).__name__} {head.name!r}, which normalises "
            f"the outputs{' so that they are no probabilities' if spoils else ''}.",
            "Remove it, or move it before the last layer with weights.",
        )


def _logits(head: Head, case: Case) -> Iterator[Cause]:
    loss = head.loss
    activation = head.activation
    if not loss.is_crossentropy and loss.family != "divergence":
        return
    wanted = "sigmoid" if loss.family == "binary" else "softmax"
    if loss.from_logits and activation in ("softmax", "sigmoid"):
        # On TensorFlow, the loss reads the logits behind the activation.
        is_harmless = keras.backend.backend() == "tensorflow" and activation == wanted
        yield cause(
            Level.LIKELY if is_harmless else Level.CERTAIN,
            "loss",
            head.name,
            f"The loss has `from_logits=True`, but {head.name!r} ends in a {activation} and gives "
            f"probabilities, so the {wanted} is applied twice.",
            "Set `from_logits=False`, or remove the activation.",
        )
    elif loss.from_logits and activation in RANGES and activation != "log_softmax":
        yield cause(
            Level.STRONG if RANGES[activation][0] >= 0 else Level.LIKELY,
            "output",
            head.name,
            f"The last layer, {head.name!r}, applies a {activation} to the logits, which cuts off "
            "their range and their gradient.",
            "Remove the activation, so that the output is linear.",
        )
    elif not loss.from_logits and RANGES.get(activation or "") != (0, 1):
        outputs = case.predictions.outputs.get(head.path) if case.predictions else None
        is_outside = outputs is not None and (outputs.min() < -0.01 or outputs.max() > 1.01)
        if activation in (*RANGES, "linear") or is_outside:
            has = "no activation" if activation == "linear" else f"the activation {activation!r}"
            source = f"the last layer, {head.name!r}, has {has} and" if activation else "the model"
            logits = ", or give the loss `from_logits=True`" if activation not in RANGES else ""
            yield cause(
                Level.CERTAIN,
                "output",
                head.name,
                f"The loss {loss.name!r} expects probabilities, but {source} gives raw scores "
                "(logits) outside 0 to 1.",
                f"Use `activation='{wanted}'` on the last layer{logits}.",
            )


def _range(head: Head, case: Case) -> Iterator[Cause]:
    labels = head.labels.astype(np.float64)
    activation = head.activation
    if head.loss.is_crossentropy or activation not in RANGES or head.task in (None, "classes"):
        return
    low, high = RANGES[activation]
    if head.loss.family == "hinge":
        labels = np.where(labels > 0, 1.0, -1.0)
    if activation == "softmax" and (labels >= 0).all() and labels.max() <= 1:
        excess = np.square((labels.sum(-1) - 1) / head.width).mean()
        gives = "values that sum to 1"
    else:
        excess = np.square(labels - labels.clip(low, high)).mean()
        gives = (
            f"no value below {low:g}" if math.isinf(high) else f"values from {low:g} to {high:g}"
        )
    if excess > _OUT_OF_REACH * labels.var(0).mean():
        is_hinge = head.loss.family == "hinge"
        targets = f"the targets run from {labels.min():.3g} to {labels.max():.3g}"
        yield cause(
            Level.CERTAIN if head.loss.is_stock else Level.LIKELY,
            "output",
            head.name,
            f"The last layer, {head.name!r}, has a {activation} activation, whose range is "
            f"limited: it gives {gives}, but "
            f"{'the hinge loss needs scores of -1 and 1' if is_hinge else targets}.",
            "Remove the activation, so that the output is linear.",
            low=float(labels.min()),
            high=float(labels.max()),
        )


def _loss_for(head: Head) -> str:
    if head.task == "binary" or len(np.unique(head.labels)) <= 2:
        return "Use 'binary_crossentropy' with a sigmoid."
    return "Use 'mse' with a linear output, since this is a regression."
