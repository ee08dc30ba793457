"""The user's own measure of accuracy, and how far it drops."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass

import numpy as np

from onnx_quant_prep.errors import InputError, first_line, listing
from onnx_quant_prep.model import Array

Metric = Callable[..., float]

_STANDARD_ERRORS = 2.0
_RESAMPLES = 30


@dataclass(frozen=True)
class MetricBatch:
    """One run of the model, as a metric with a parameter named `batches` gets it.

    The arrays are the metric's own copies, keyed by name.

    Attributes:
        inputs: What the model was fed, without its state.
        labels: The entries of the data that are not inputs of the model.
        outputs: The outputs of the model that is being scored, which is the float model or a
            quantized one.
        reference: The float model's outputs.
    """

    inputs: dict[str, Array]
    labels: dict[str, Array]
    outputs: dict[str, Array]
    reference: dict[str, Array]


def metric_drop(metric: Metric, batches: list[MetricBatch], rows: int) -> tuple[float, float]:
    """The drop against the float model, and its standard error from resampling.

    Rows are resampled, or whole batches for a metric that asks for them.
    """
    parameters = _parameters(metric)
    by_batch = "batches" in parameters
    whole = _joined(batches)

    def drop(selection: Array) -> float:
        chosen = [batches[position] for position in selection] if by_batch else []
        drawn = _joined(chosen) if by_batch else _rows_of(whole, rows, selection)
        as_float = [MetricBatch(b.inputs, b.labels, b.reference, b.reference) for b in chosen]
        reference = _call(metric, parameters, drawn.reference, drawn.labels, as_float)
        if not math.isfinite(reference):
            raise InputError(f"the metric gives {reference} for the float model.")
        return reference - _call(metric, parameters, drawn.outputs, drawn.labels, chosen)

    count = len(batches) if by_batch else rows
    measured = drop(np.arange(count))
    resampled = []
    for selection in np.random.default_rng(0).integers(count, size=(_RESAMPLES, count)):
        with suppress(ValueError):  # Such as an AUROC over a draw with one class.
            resampled.append(drop(selection))
    finite = [each for each in resampled if math.isfinite(each)]
    margin = _STANDARD_ERRORS * float(np.std(finite or [0.0]))
    return math.inf if math.isnan(measured) else measured, margin


def check_metric(metric: object) -> None:
    """Refuse, before any work, a metric that cannot be called."""
    forms = "`metric` is a function of (outputs, labels), of (batches), or of all three"
    if not callable(metric):
        raise InputError(f"{forms}, not {metric!r}.")
    if parameters := _parameters(metric):
        arguments, keywords = _arguments(parameters, {}, {}, [])
        try:
            inspect.signature(metric).bind(*arguments, **keywords)
        except TypeError as error:
            raise InputError(f"{forms}. With yours, {first_line(error)}.") from error


def _parameters(metric: Metric) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(metric).parameters
    except ValueError:  # Compiled functions may have no signature.
        return {}


def _arguments(
    parameters: Mapping[str, inspect.Parameter], outputs: object, labels: object, batches: object
) -> tuple[tuple[object, ...], dict[str, object]]:
    if "batches" not in parameters:
        return (outputs, labels), {}
    before = list(parameters).index("batches")
    return (outputs, labels)[:before], {"batches": batches}


def _call(
    metric: Metric,
    parameters: Mapping[str, inspect.Parameter],
    outputs: dict[str, Array],
    labels: dict[str, Array],
    batches: list[MetricBatch],
) -> float:
    """The metric gets copies, since it may work in place."""
    copies = [MetricBatch(*map(deepcopy, vars(batch).values())) for batch in batches]
    arguments, keywords = _arguments(parameters, outputs, labels, copies)
    try:
        value = metric(*map(deepcopy, arguments), **keywords)
    except KeyError as error:
        held = [listing(map(repr, table)) or "nothing" for table in (outputs, labels)]
        raise InputError(
            f"the metric asks for the key {error}. The outputs hold {held[0]}, and the labels, "
            f"which are the data's entries that are no inputs of the model, hold {held[1]}."
        ) from error
    try:
        return float(value)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the metric must return one number for all the rows, not {type(value).__name__}."
        ) from error


def _joined(batches: list[MetricBatch]) -> MetricBatch:
    """All batches as one, without the inputs."""

    def join(tables: list[dict[str, Array]]) -> dict[str, Array]:
        names = dict.fromkeys(name for table in tables for name in table)
        return {n: _stack([np.atleast_1d(t[n]) for t in tables if n in t]) for n in names}

    return MetricBatch(
        {},
        join([batch.labels for batch in batches]),
        join([batch.outputs for batch in batches]),
        join([batch.reference for batch in batches]),
    )


def _stack(arrays: list[Array]) -> Array:
    """Rows of different lengths become an array of arrays."""
    if len({array.shape[1:] for array in arrays}) == 1:
        return np.concatenate(arrays)
    return np.fromiter((row for array in arrays for row in array), object)


def _rows_of(whole: MetricBatch, rows: int, selection: Array) -> MetricBatch:
    return MetricBatch(
        *(
            {name: a[selection] if len(a) == rows else a for name, a in table.items()}
            for table in vars(whole).values()
        )
    )
