"""Puts the verdict, the causes and their symptoms together."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from outfeed_layers._errors import listing
from outfeed_layers._health.causes import EARLY_RULES, RULES
from outfeed_layers._health.causes.cause import Cause, Level
from outfeed_layers._health.evidence.case import Case
from outfeed_layers._health.finding import Finding
from outfeed_layers._health.symptoms import is_cause, is_severe, symptoms_of
from outfeed_layers._health.symptoms.learning import is_too_short
from outfeed_layers._health.verdict import Verdict, judge

_INSIDE_THE_LAYERS = "dead and saturated units, and the gradients' size"
_EVERY_STEP = "every step for NaN and inf"
_OUTPUTS = next(iter(RULES))


@dataclass(frozen=True)
class Diagnosis:
    verdict: Verdict
    findings: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)


def certain_findings(case: Case) -> list[Finding]:
    """The findings that are certain after the first steps."""
    case.may_predict = False
    with np.errstate(all="ignore"):
        causes = [each for rule in EARLY_RULES for each in rule(case, Verdict(""))]
    return [each.finding for each in causes if each.level is Level.CERTAIN]


def diagnose(case: Case) -> Diagnosis:
    with np.errstate(all="ignore"):  # A failed run is full of overflows.
        verdict = judge(case)
        if not case.progress.steps:
            return _without_steps(case, verdict)
        causes = [
            each for rules in RULES.values() for rule in rules for each in rule(case, verdict)
        ]
        symptoms = symptoms_of(case.run)
        findings = _choose(verdict, causes, symptoms, is_judged=case.score is not None)
        checked, not_checked = _coverage(case)
    if verdict.failure and not findings:
        message = f"{verdict.text} No cause was found. Ruled out: {'; '.join(checked)}."
        remedy = "Look at the page for the layer where the activations or gradients go wrong."
        findings = [Finding("unexplained", None, message, remedy, {"ruled_out": checked})]
    return Diagnosis(_with_scope(case, verdict, findings), findings, checked, not_checked)


def _with_scope(case: Case, verdict: Verdict, findings: list[Finding]) -> Verdict:
    """Say so if the verdict is on one output and all the findings are on others."""
    others = {head.name for head in case.heads if head.name and head.name != verdict.output}
    layers = [each.layer for each in findings]
    if verdict.output is None or not others.issuperset(layers):
        return verdict
    named = listing(dict.fromkeys(filter(None, layers)))
    note = (
        f"The findings are about {named}, and none is about {verdict.output!r}. Fix them first, "
        "and check again."
    )
    return replace(verdict, text=f"{verdict.text} {note}")


def _without_steps(case: Case, verdict: Verdict) -> Diagnosis:
    """No step could be recorded, so there are only the epochs' losses to go by."""
    message = f"{verdict.text} No step was recorded, so no cause could be looked for."
    finding = Finding("unexplained", None, message, "See what was not checked.", {})
    return Diagnosis(verdict, [finding] if verdict.failure else [], [], case.run.notes)


def _choose(
    verdict: Verdict, causes: list[Cause], symptoms: list[Finding], *, is_judged: bool
) -> list[Finding]:
    def at(level: Level) -> list[Finding]:
        return [each.finding for each in causes if each.level is level]

    # If the run cannot be scored, strong causes are reported only when it has failed.
    may_improve = verdict.may_improve and (is_judged or verdict.failure is not None)
    own = [each for each in symptoms if is_cause(each)]
    in_data = [each for each in own if each.evidence.get("in_data")]
    leading = in_data + at(Level.CERTAIN) + (at(Level.STRONG) if may_improve else [])
    if not leading:
        leading = own or (at(Level.LIKELY)[:1] if verdict.is_weak else [])
    if not leading and verdict.failure:
        remaining = at(Level.REMAINING)
        high_rate = [each for each in remaining if each.evidence.get("is_too_high")]
        leading = (high_rate or list(filter(is_severe, symptoms)) or remaining or symptoms)[:1]
    if not leading:
        return symptoms if verdict.is_weak or not is_judged else list(filter(is_severe, symptoms))
    first_of_kind = {(each.kind, each.layer): each for each in reversed(leading)}
    leading = [each for each in leading if first_of_kind[each.kind, each.layer] is each]
    explained = tuple(each for each in symptoms if not any(each is other for other in leading))
    return [replace(leading[0], symptoms=explained), *leading[1:]]


def _coverage(case: Case) -> tuple[list[str], list[str]]:
    """What the rules could look at, and what they could not."""
    skipped = set()
    notes = [*case.run.notes, *case.notes]
    if not case.heads:
        skipped |= {_OUTPUTS, "whether the labels suit the inputs"}
        notes.append(
            "The outputs against the labels, which needs Keras's own `train_step`, a loss given to "
            "`compile`, and labels that are dense numbers."
        )
    if math.isnan(case.constant_loss) and case.run.broken_step is None:
        notes.append("Whether the loss is better than that of always predicting the same.")
    if case.training.part("x") is None:
        skipped |= {"the scale and order of the data", "whether the labels suit the inputs"}
        notes.append("The inputs, which are not all dense numbers with a row for each sample.")
    if case.optimizer is None:
        skipped |= {"the optimizer's settings and schedule", "the learning rate"}
        notes.append("The optimizers' settings, since the model has optimizers of its own.")
    if not case.progress.validation_losses:
        skipped.add("the validation data")
    if is_too_short(case.run) and not case.run.is_frozen and case.run.broken_step is None:
        notes.append("Whether each layer's weights move, since too few updates were sampled.")
    checked = [name for name in RULES if name not in skipped]
    return [*checked, _INSIDE_THE_LAYERS, _EVERY_STEP], notes
