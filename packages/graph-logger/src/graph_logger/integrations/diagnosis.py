"""Replays a step that failed, and makes the graph that says why."""

import traceback
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from graph_logger.errors import RecordingError
from graph_logger.graph import Finding, Graph
from graph_logger.integrations.watch import Symptom, part_of_update
from graph_logger.recorder.device_errors import has_stopped_device
from graph_logger.recorder.messages import gist, shareable_text
from graph_logger.recorder.own_pass import PassRefusedError, StepCall, graph_without_pass, replay

_MAX_NAMES = 5


class Diagnosis(NamedTuple):
    """The graph of a failure.

    Attributes:
        recurred: The replay failed in the same way. None if there could be no replay.
    """

    graph: Graph
    recurred: bool | None


def diagnose(model: nn.Module, symptom: Symptom, optimizers: Iterable[Any]) -> Diagnosis:
    """Replay the suspected micro-batches in order, until one fails."""
    last = symptom.calls[-1]
    if has_stopped_device(symptom.error):  # A replay would fail at its first op, and blame that.
        return _without_replay(model, symptom, "the GPU runs nothing after such an error")
    if isinstance(symptom.error, torch.OutOfMemoryError):  # Its frames hold the activations.
        traceback.clear_frames(symptom.error.__traceback__)
    for call in symptom.calls:
        try:
            graph, raised = replay(
                model,
                call,
                measure=True,
                optimizers=optimizers,
                until_update=symptom.place != "error",
            )
        except PassRefusedError as refusal:
            return _without_replay(model, symptom, refusal.reason)
        except (RecordingError, RuntimeError) as error:
            return _without_replay(model, symptom, f"that failed with {_quoted(error)}")
        graph.occasion = call.occasion
        if symptom.place == "weights":
            return Diagnosis(_with_bad_update(graph, symptom), True)
        if symptom.place == "unused":
            return Diagnosis(_with_unused(graph, symptom), True)
        if symptom.error is not None:
            recurred = raised == gist(symptom.error)
        else:
            recurred = any(finding.kind == "non_finite" for finding in graph.warnings)
        if recurred:
            return Diagnosis(graph, True)
    remark = "A replay from the same random state did not fail in this way"
    if symptom.place == "loss":  # The step may return another number than it trains on.
        remark = "A replay from the same random state found none in the loss of the backward pass"
    if symptom.error is not None and (part := part_of_update(symptom.error)):
        remark = f"That was inside {part}, and a replay leaves the update out"
    return Diagnosis(_with_symptom(graph, last, symptom, remark), False)


def describe(symptom: Symptom, graph: Graph) -> str:
    """What was seen in the real step, as a sentence without its full stop."""
    if symptom.error is not None:
        shapes = [shape for node in graph.nodes for shape in node.shapes]
        return f"The step raised {_quoted(symptom.error, shapes)}"
    values = "NaN" if any("nan" in kinds for kinds in symptom.tensors.values()) else "inf"
    if symptom.place == "loss":
        return f"The loss was {values}"
    names = ", ".join(list(symptom.tensors)[:_MAX_NAMES])
    if len(symptom.tensors) > _MAX_NAMES:
        names += f" and {len(symptom.tensors) - _MAX_NAMES} more"
    place = "gradients" if symptom.place == "overflow" else symptom.place
    return f"{values} was in the {place} ({names})"


def _quoted(error: Exception, shapes: Iterable[Any] = ()) -> str:
    return shareable_text(error, shapes).removesuffix(".")


def _without_replay(model: nn.Module, symptom: Symptom, obstacle: str) -> Diagnosis:
    graph = graph_without_pass(model, symptom.error)
    if symptom.place == "unused":
        graph = _with_unused(graph, symptom)
    remark = f"It was not replayed, because {obstacle}"
    return Diagnosis(_with_symptom(graph, symptom.calls[-1], symptom, remark), None)


def _with_symptom(graph: Graph, call: StepCall, symptom: Symptom, remark: str) -> Graph:
    finding = Finding("failure", call.occasion, f"{describe(symptom, graph)}. {remark}")
    return replace(graph, occasion=call.occasion, findings=(finding, *graph.findings))


def _with_bad_update(graph: Graph, symptom: Symptom) -> Graph:
    """The replay could only use the weights that had gone bad, so it shows the consequences."""
    causes = []
    for name, kinds in symptom.tensors.items():
        values = "NaN" if "nan" in kinds else "inf"
        message = f"{values} begins in the update of the weights that followed this batch"
        readers = tuple(node.id for node in graph.nodes if name in node.parameters)
        causes.append(Finding("non_finite", name, message, readers))
    others = [finding for finding in graph.findings if finding.kind != "non_finite"]
    return replace(graph, findings=(*causes, *others))


def _with_unused(graph: Graph, symptom: Symptom) -> Graph:
    """Add what the real step left unused, since the replay may have taken another branch."""
    named = {finding.name for finding in graph.warnings}
    message = "got no gradient on this rank, so DDP cannot go on"
    unused = [Finding("unused_parameter", n, message) for n in symptom.tensors if n not in named]
    stopped = Finding(
        "failure",
        graph.occasion or symptom.calls[-1].occasion,
        "DDP cannot go on, because this step gave some parameters no gradient on this rank",
    )
    return replace(graph, findings=(stopped, *unused, *graph.findings))
