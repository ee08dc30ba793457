"""A loss that does not suit the task, or that does not reward right answers."""

import math
from collections.abc import Iterator

import numpy as np

from outfeed_layers._health.causes.cause import Cause, Level, cause
from outfeed_layers._health.evidence.case import Case
from outfeed_layers._health.evidence.heads import Head
from outfeed_layers._health.verdict import Verdict


def own_loss(head: Head, case: Case) -> Iterator[Cause]:
    """Tries the loss on right answers, and on the same answers given to the wrong samples."""
    loss = head.loss
    labels = head.labels[np.random.default_rng(0).permutation(len(head.labels))[: loss.batch_size]]
    if loss.is_stock or (perfect := head.perfect(labels)) is None:
        return
    shuffled = np.roll(perfect, 1, 0)
    if np.allclose(perfect, shuffled):
        return
    right = loss.value(labels, perfect)
    wrong = loss.value(labels, shuffled)
    score = case.score
    if math.isclose(right, wrong, rel_tol=1e-4, abs_tol=1e-6 * float(np.abs(labels).mean())):
        if math.isclose(right, 0, abs_tol=1e-5) and loss.value(labels, perfect + 1) != 0:
            problem = "adds up signed errors, which cancel and can go negative"
            remedy = "Square the errors, or take their absolute value."
        else:
            problem = (
                "compares every label with every prediction, as happens when shapes like (batch,) "
                "and (batch, 1) broadcast"
            )
            remedy = "Reshape the labels and the predictions to the same shape inside the loss."
        yield cause(
            Level.STRONG,
            "loss",
            None,
            f"The loss {loss.name!r} gives {right:.3g} for the right answers and the same for "
            f"shuffled ones. It {problem}.",
            remedy,
            right=right,
            shuffled=wrong,
        )
    elif right > wrong and min(right, wrong, score.loss if score else 0) < 0:
        yield cause(
            Level.STRONG,
            "loss",
            None,
            f"The loss {loss.name!r} has the wrong sign: it gives {right:.3g} for the right "
            f"answers and only {wrong:.3g} for shuffled ones, so training maximises the error.",
            "Negate it, so that a better prediction has a lower loss.",
            right=right,
            shuffled=wrong,
        )
    elif score and score.skill < 0.3 and score.loss < right - abs(wrong - right):
        yield cause(
            Level.STRONG,
            "loss",
            None,
            f"The loss {loss.name!r} is not lowest for the right answers: it gives {right:.3g} for "
            f"those and {score.loss:.3g} for the model's.",
            "Check its sign, and the order of its arguments, which is `(y_true, y_pred)`.",
            right=right,
        )


def choice(head: Head, case: Case) -> Iterator[Cause]:
    """Pairings that can train, but mostly train badly."""
    loss = head.loss
    labels = head.labels
    activation = head.activation

    def found(message: str, remedy: str, level: Level = Level.LIKELY) -> Cause:
        return cause(level, "loss", head.name, message, remedy)

    size = np.abs(labels.astype(np.float64))
    if loss.name == "mean_absolute_percentage_error" and size.min() < 0.02 * size.mean():
        yield found(
            f"The loss {loss.name!r} (MAPE) divides by the targets, and some are at or near zero "
            f"({size.min():.2g}). Those few samples dominate it.",
            "Use 'mse' or 'mae'.",
            Level.STRONG,
        )
    elif loss.name in ("mean_squared_logarithmic_error", "poisson") and labels.min() < 0:
        yield found(
            f"The loss {loss.name!r} is for targets that are not negative, and these go down to "
            f"{labels.min():.3g}.",
            "Use 'mse'.",
            Level.CERTAIN,
        )
    elif loss.name in ("mean_squared_logarithmic_error", "poisson") and activation == "linear":
        yield found(
            f"The loss {loss.name!r} takes the logarithm of the output, but the linear last layer "
            f"{head.name!r} can give negative values.",
            "Use `activation='softplus'` or 'exponential' there.",
            Level.STRONG,
        )
    elif loss.name == "cosine_similarity" and head.task == "values" and head.width < 8:
        yield found(
            "The loss 'cosine_similarity' sees only the direction of the output, and ignores its "
            "size.",
            "Use 'mse' for a regression.",
        )
    elif head.task == "classes" and activation == "sigmoid" and loss.family != "binary":
        yield found(
            f"The last layer, {head.name!r}, is a sigmoid, but each sample has exactly one of "
            f"{head.width} classes.",
            "Use `activation='softmax'` with a categorical cross-entropy.",
            Level.REMAINING,
        )
    elif head.task == "classes" and loss.family in ("regression", "hinge", "binary"):
        yield found(
            f"The loss is {loss.name!r}, but the task is to choose one of {head.width} classes. "
            "That loss gives only a weak gradient for it.",
            "Use 'categorical_crossentropy' with a softmax.",
            Level.REMAINING if loss.family == "binary" else Level.LIKELY,
        )
    elif head.task == "binary" and loss.family == "regression":
        yield found(
            f"The loss is {loss.name!r}, a regression loss, but the labels are two classes.",
            "Use 'binary_crossentropy' with a sigmoid.",
            Level.LIKELY if loss.name == "mean_absolute_error" else Level.REMAINING,
        )
    elif activation == "relu" and case.predictions:
        outputs = case.predictions.outputs.get(head.path)
        if outputs is not None and (dead := ~outputs.reshape(-1, head.width).any(0)).any():
            yield cause(
                Level.LIKELY,
                "output",
                head.name,
                f"The last layer, {head.name!r}, has a ReLU, and {dead.sum()} of its {head.width} "
                "output units are dead: they give zero for every input, and get no gradient.",
                "Remove the activation, so that the output is linear.",
            )


def loss_weights(case: Case, verdict: Verdict) -> Iterator[Cause]:
    if len(case.scores) < 2:
        return
    shares = [abs(head.loss.weight * score.constant_loss) for head, score in case.scores]
    if max(shares) > 30 * shares[0] > 0:
        weak = case.scores[0][0]
        strong = case.scores[int(np.argmax(shares))][0]
        ratio = max(shares) / shares[0]
        yield cause(
            Level.STRONG,
            "loss",
            weak.name,
            f"The loss of the output {strong.name!r} is on a scale {ratio:.3g} times that of "
            f"{weak.name!r}, so it dominates the sum and {weak.name!r} is hardly trained.",
            "Balance the two with `loss_weights`, or scale the targets to about 1.",
            ratio=ratio,
        )
