"""Fills the template with the verdict, the findings and the sampled steps."""

import html
import json
import math
import string
import uuid
from datetime import datetime
from importlib import resources
from pathlib import Path
from typing import Any, Literal

from outfeed_layers._health.diagnosis import Diagnosis
from outfeed_layers._health.evidence.case import Case
from outfeed_layers._health.evidence.run import Run, rms
from outfeed_layers._health.finding import Finding
from outfeed_layers._statistics import Statistics

Stage = Literal["running", "interrupted", "ended"]

_MOST_POINTS = 200


def scope(run: Run) -> str:
    return f"{_counted(len(run.order), 'layer')} over {_counted(len(run.samples), 'sampled step')}"


def write(path: Path, run: Run, case: Case | None, diagnosis: Diagnosis, stage: Stage) -> None:
    files = resources.files(__package__)
    findings = diagnosis.findings
    steps = _counted(case.progress.steps if case else 0, "step")
    status = {
        "running": f"Training had not ended when this was written, after {steps}.",
        "interrupted": f"Training was interrupted after {steps}.",
        "ended": f"Training ended after {steps}.",
    }[stage]
    data = {"loss": _loss(case), **_samples(run, findings)}
    text = string.Template(files.joinpath("page.html").read_text("utf-8")).substitute(
        model=html.escape(run.model_name),
        date=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        status=status,
        outcome="failed" if diagnosis.verdict.failure else "passed",
        verdict=html.escape(diagnosis.verdict.text),
        findings="\n".join(_card(finding, run.order) for finding in findings),
        no_findings="" if findings or not case else f"There are no findings in {scope(run)}.",
        checked="\n".join(f"<li>{_prose(each)}</li>" for each in diagnosis.checked),
        notes="\n".join(f"<li>Not checked: {_prose(each)}</li>" for each in diagnosis.not_checked),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=files.joinpath("page.js").read_text("utf-8"),
    )
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
    try:
        temporary.write_text(text, "utf-8", "xmlcharrefreplace")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def _card(finding: Finding, order: list[str]) -> str:
    symptoms = "".join(
        f"<li>{_title(each, order)}: {_prose(each.message)}</li>" for each in finding.symptoms
    )
    return (
        f"<li><h3>{_title(finding, order)}</h3><p>{_prose(finding.message)}</p>"
        f'<p class="remedy">{_prose(finding.remedy)}</p>'
        + (f'<ul class="symptoms" aria-label="Its symptoms">{symptoms}</ul>' if symptoms else "")
        + "</li>"
    )


def _title(finding: Finding, order: list[str]) -> str:
    where = "" if finding.layer is None else html.escape(finding.layer)
    if finding.layer in order:
        where = f'<a href="#layer-{order.index(finding.layer)}">{where}</a>'
    since = finding.evidence.get("since")
    is_told = since is None or f"step {since}" in finding.message
    when = "" if is_told else f" since step {since}"
    return f"<span>{finding.kind.replace('_', ' ')}</span> {where}{when}".rstrip()


def _prose(text: str) -> str:
    """Text in which backticks mark code."""
    parts = enumerate(html.escape(text).split("`"))
    return "".join(f"<code>{part}</code>" if at % 2 else part for at, part in parts)


def _loss(case: Case | None) -> dict[str, Any]:
    if case is None:
        return {"training": [], "validation": [], "constant": None, "broken": None}
    progress = case.progress
    training = case.curve
    if case.has_stock_step and (losses := progress.step_losses):
        width = math.ceil(len(losses) / _MOST_POINTS)
        windows = {at: losses[at : at + width] for at in range(0, len(losses), width)}
        training = [(at, sum(window) / len(window)) for at, window in windows.items()]

    def points(curve: list[tuple[int, float]]) -> list[list[float | None]]:
        finite = ((step, loss) for step, loss in curve if math.isfinite(loss))
        return [[progress.first_step + step, _number(loss, 5)] for step, loss in finite]

    return {
        "training": points(training),
        "validation": points(progress.validation_losses),
        "constant": _number(case.constant_loss),
        "broken": case.run.broken_step,
    }


def _samples(run: Run, findings: list[Finding]) -> dict[str, Any]:
    samples = run.samples
    findings = [*findings, *(symptom for each in findings for symptom in each.symptoms)]
    dead = {each.layer: each.evidence["share"] for each in findings if each.kind == "dead_units"}
    return {
        "steps": [[sample.step, sample.record.epoch] for sample in samples],
        "layers": [
            {
                "name": name,
                "type": run.layers[name].type_name,
                "flagged": any(finding.layer == name for finding in findings),
                "dead": dead.get(name),
                "outputs": [_cell(sample.outputs.get(name)) for sample in samples],
                "gradients": [_cell(sample.gradients.get(name)) for sample in samples],
                "updates": [
                    _number(sample.updates[name].ratio) if name in sample.updates else None
                    for sample in samples
                ],
            }
            for name in run.order
        ],
    }


def _cell(summary: Statistics | None) -> dict[str, Any] | None:
    if summary is None:
        return None
    return {
        "rms": _number(rms(summary)),
        "range": [_number(summary.min), _number(summary.max)],
        "bins": [math.ceil(1000 * share) for share in summary.histogram],
        "bad": summary.nans + summary.infs,
    }


def _number(value: float, digits: int = 3) -> float | None:
    return float(f"{value:.{digits}g}") if math.isfinite(value) else None
