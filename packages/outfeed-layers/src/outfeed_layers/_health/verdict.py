"""Whether the run has failed, going by its losses and its predictions alone."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from outfeed_layers._health.evidence.case import Case
from outfeed_layers._health.evidence.heads import Score

Failure = Literal["non_finite", "negative", "rose", "inference", "constant", "poor", "validation"]

# Skills are 1 for perfect predictions, and 0 for the best constant one.
LEAST_LOSS_SKILL = 0.03
POOR_GAP = 0.13  # How far a simple reference must be ahead, besides its sampling error.
WEAK_GAP = 0.07
WEAK_SKILL = 0.75
GOOD_SKILL = 0.87
FINE_TUNED_SKILL = 0.6
VALIDATION_GAP = 0.2
INFERENCE_GAP = 0.2
NO_SIGNAL = 0.2
FEWEST_ROWS = 64  # With fewer, the mean loss of the last steps is the better measure.
FEWEST_VALIDATION_ROWS = 16
LEAST_PROGRESS = 0.01
SHORT_RUN = 500  # Steps.


@dataclass(frozen=True)
class Verdict:
    """The judgement of a run. A failure in training also sets `is_weak` and `may_improve`."""

    text: str
    failure: Failure | None = None
    is_weak: bool = False  # It has learnt something, but there are signs that it could do better.
    may_improve: bool = False  # It is not known to fit its training data well.
    output: str | None = None  # The one of several outputs that the text names.


def judge(case: Case) -> Verdict:
    if not case.progress.steps and not case.curve:
        return Verdict("No step has run.")
    checks = (_non_finite, _negative, _rose, _inference, _constant, _poor, _unfinished)
    for check in checks:
        if verdict := check(case):
            return verdict
    score = _reliable_score(case)
    is_weak = score is not None and _is_weak(case, score)
    may_improve = is_weak or score is None or not score.skill >= GOOD_SKILL
    if text := _validation_failure(case):
        return Verdict(text, "validation", is_weak, may_improve)
    return Verdict(_summary(case, score), None, is_weak, may_improve)


def _failed(failure: Failure, reason: str) -> Verdict:
    return Verdict(f"The run failed: {reason}", failure, is_weak=True, may_improve=True)


def _worst_output_failed(case: Case, failure: Failure, predicate: str) -> Verdict:
    output = case.head.name if case.head and len(case.heads) > 1 else None
    subject = f"the output {output!r}" if output else "the model"
    return replace(_failed(failure, f"{subject} {predicate}"), output=output)


def _reliable_score(case: Case) -> Score | None:
    score = case.score
    if score is None or math.isnan(score.skill):
        return None
    values = score.rows if score.targets is None else score.targets.values.size
    is_all_data = score.rows >= len(case.labels)
    return score if values >= FEWEST_ROWS or is_all_data else None


def _non_finite(case: Case) -> Verdict | None:
    if case.run.broken_step is not None:
        return _failed("non_finite", f"it turned to NaN or inf in step {case.run.broken_step}.")
    if not all(map(math.isfinite, case.progress.epoch_losses)):
        return _failed("non_finite", "the loss turned to NaN or inf.")
    return None


def _negative(case: Case) -> Verdict | None:
    """Some losses are negative by design, like a cosine similarity or a log-likelihood."""
    if not case.curve or (loss := case.curve[-1][1]) >= 0 or not case.heads:
        return None
    by_design = (head.loss.family == "other" or head.loss.name == "poisson" for head in case.heads)
    if not any(by_design):
        return _failed("negative", f"the loss turned negative, and is {loss:.3g}.")
    score = case.score
    if score and score.loss < score.perfect_loss - abs(score.constant_loss - score.perfect_loss):
        return _failed("negative", f"the loss fell to {loss:.3g}, below that of perfect answers.")
    return None


def _rose(case: Case) -> Verdict | None:
    losses = [loss for _, loss in case.curve]
    if len(losses) < 2:
        return None
    at = min(range(len(losses)), key=losses.__getitem__)
    best = losses[at]
    last = losses[-1]
    scale = case.constant_loss if case.constant_loss > 0 else abs(losses[0]) * 4
    if score := _reliable_score(case):
        if score.loss_skill > WEAK_SKILL:  # It has recovered since.
            return None
    elif best <= 0:
        return None
    if last > 2 * abs(best) and last - best > scale / 4:
        step = case.progress.first_step + case.curve[at][0]
        return _failed("rose", f"the loss rose from {best:.3g} by step {step} to {last:.3g}.")
    return None


def _inference(case: Case) -> Verdict | None:
    score = _reliable_score(case)
    constant = case.constant_loss
    if score is None or not case.curve or not constant > 0:
        return None
    training = case.curve[-1][1] - case.penalty
    inference = sum(head.loss.weight * each.loss for head, each in case.scores)
    is_apart = inference > 2 * training and inference - training > INFERENCE_GAP * constant
    if is_apart and training < 0.7 * constant:
        return _failed(
            "inference",
            f"the loss is {training:.3g} while training, but {inference:.3g} when the finished "
            f"model predicts the same data. Always predicting the same gives {constant:.3g}.",
        )
    return None


def _constant(case: Case) -> Verdict | None:
    if score := _reliable_score(case):
        no_better = score.loss_skill < LEAST_LOSS_SKILL and score.skill < 0.3
        if no_better or (score.skill < 0.02 and not score.loss_skill > 0.1):
            measure = "" if score.guesses is None else f" It has {score} on its training data."
            return _worst_output_failed(
                case,
                "constant",
                "is no better than always predicting the same. Its loss is "
                f"{score.loss:.3g}, and a constant gives {score.constant_loss:.3g}.{measure}",
            )
        return None
    if not case.curve:
        return None
    first = case.curve[0][1]
    last = case.curve[-1][1]
    constant = case.constant_loss
    if math.isfinite(constant):
        if last - case.penalty > constant - LEAST_LOSS_SKILL * abs(constant):
            return _failed(
                "constant",
                f"the model is no better than always predicting the same. Its loss is {last:.3g}, "
                f"and a constant gives {constant:.3g}.",
            )
    elif case.progress.is_new and len(case.curve) > 2 and first:
        best = min(loss for _, loss in case.curve[1:])
        if first - best < LEAST_PROGRESS * abs(first):
            return _failed("constant", f"the loss stalled, going from {first:.4g} to {last:.4g}.")
    return None


def _poor(case: Case) -> Verdict | None:
    score = _reliable_score(case)
    if score is None or score.guesses is None or score.skill > 1 - POOR_GAP:
        return None
    if _fine_tunes_well(case, score) or (reference := case.reference) is None:
        return None
    margin = POOR_GAP + 0.5 / math.sqrt(min(reference.rows, score.rows))
    if reference.best - score.skill > margin and 1 - score.skill > 1.5 * (1 - reference.best):
        is_regression = score.targets is not None and score.targets.task == "values"
        theirs = f"{reference.best:.2f}" if is_regression else f"{reference.best_accuracy:.0%}"
        return _worst_output_failed(
            case,
            "poor",
            f"has {score} on its training data, where {reference.best_name} "
            f"reaches {theirs} on rows that it has not seen.",
        )
    return None


def _unfinished(case: Case) -> Verdict | None:
    """A weak model that started from nothing, and was still learning fast when the run ended."""
    score = _reliable_score(case)
    progress = case.progress
    losses = [loss for _, loss in case.curve]
    if score is None or len(losses) < 3 or not progress.ended or progress.steps > SHORT_RUN:
        return None
    if score.skill >= WEAK_SKILL or not _is_weak(case, score):
        return None
    # No simple model is fitted to a wide output, such as an image. Only a very low R² counts there.
    is_regression = score.targets is not None and score.targets.task == "values"
    if case.reference is None and not (is_regression and score.skill < NO_SIGNAL):
        return None
    earlier = losses[len(losses) * 2 // 3 - 1]
    held_out = [loss for _, loss in progress.validation_losses]
    has_signal = case.reference is None or case.reference.best > 0.1
    generalises = held_out[-1] == min(held_out) if held_out else has_signal
    if losses[0] > 0.8 * case.constant_loss and losses[-1] < 0.95 * earlier and generalises:
        return _worst_output_failed(
            case,
            "poor",
            f"has only {score} on its training data, and its loss was still "
            f"falling, from {earlier:.3g} to {losses[-1]:.3g} in the last third of the run.",
        )
    return None


def _fine_tunes_well(case: Case, score: Score) -> bool:
    """Fine-tuning is short and slow on purpose, so a simple model may well be ahead of it."""
    losses = case.progress.step_losses
    if not case.progress.is_new or not losses or not case.curve or score.skill < FINE_TUNED_SKILL:
        return False
    has_forgotten = case.curve[-1][1] - case.progress.first_loss > 0.2 * case.constant_loss
    is_fine_tuning = case.has_frozen_layers or case.begins_well or case.trains_pretrained_layers
    return is_fine_tuning and not has_forgotten


def _is_weak(case: Case, score: Score) -> bool:
    if score.skill > 1 - WEAK_GAP or _fine_tunes_well(case, score):
        return False
    reference = case.reference
    if score.guesses is None:
        return score.skill < 0.3
    if reference is None or reference.best < NO_SIGNAL:
        return score.skill < WEAK_SKILL
    return reference.best - score.skill > WEAK_GAP


def _validation_failure(case: Case) -> str | None:
    if not case.progress.validation_losses:
        return None
    last = case.progress.validation_losses[-1][1]
    if not math.isfinite(last):
        return f"The run failed in validation: its loss there is {last}."
    if not case.validation_scores:
        training = case.curve[-1][1] if case.curve else math.nan
        if last > case.constant_loss > 0 and last > 3 * training:
            return (
                f"The run failed in validation: its loss there is {last:.3g}, against "
                f"{training:.3g} in training and {case.constant_loss:.3g} for a constant."
            )
        return None
    for head, score in case.scores:
        other = case.validation_scores.get(head.path)
        if other is None or other.rows < FEWEST_VALIDATION_ROWS:
            continue
        margin = VALIDATION_GAP + 0.7 / math.sqrt(other.rows)
        # A narrow range of validation targets lowers R², though the errors are no larger.
        is_worse = other.loss - score.loss > 0.1 * abs(score.constant_loss)
        if other.loss > 3 * max(other.constant_loss, score.constant_loss, score.loss) > 0:
            return (
                f"The run failed in validation: its loss there is {other.loss:.3g}, against "
                f"{score.loss:.3g} in training and {other.constant_loss:.3g} for a constant."
            )
        if score.skill - other.skill > margin and is_worse:
            return (
                f"The run failed in validation: the model has {other} there, against {score} on "
                "its training data."
            )
    return None


def _summary(case: Case, score: Score | None) -> str:
    if score is not None:
        measure = "" if score.guesses is None else f" It has {score} on its training data."
        return (
            f"The model learns: its loss is {score.loss:.3g}, and always predicting the same gives "
            f"{score.constant_loss:.3g}.{measure}"
        )
    if not case.curve:
        return "The run reports no single loss to judge it by."
    first = case.curve[0][1]
    last = case.curve[-1][1]
    text = f"The loss went from {first:.3g} to {last:.3g}."
    if math.isfinite(case.constant_loss):
        text += f" Always predicting the same gives {case.constant_loss:.3g}."
    return text
