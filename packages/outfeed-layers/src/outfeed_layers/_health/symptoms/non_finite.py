"""Where NaN or inf began."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from outfeed_layers._errors import listing
from outfeed_layers._health.evidence.run import Run, Sample, rms
from outfeed_layers._health.finding import Finding
from outfeed_layers._non_finite import NonFinite, faulty_data, first_non_finite
from outfeed_layers._record import Record
from outfeed_layers._statistics import Statistics

_GROWTH = 1e3  # Values that have grown so much since the first step overflow in any layer.
_PARTS = {"x": "inputs", "y": "labels", "sample_weight": "sample weights"}
_REMEDY = (
    "Look there for a logarithm, square root or division at or below zero, or an exponential that "
    "overflows. Add a small epsilon, or clip its input."
)


def non_finite(run: Run, found: list[Finding]) -> Iterator[Finding]:
    broken = (each for each in run.samples if _is_broken(each) or each.step == run.broken_step)
    sample = next(broken, None)
    step = run.broken_step if run.broken_step is not None else sample.step if sample else None
    if step is None:
        return
    record = sample.record if sample else run.broken_sums
    where = first_non_finite(record) if record else None
    evidence: dict[str, Any] = {
        "steps": [step],
        "since": step,
        "in_data": _faulty_data(run, record),
    }
    broken_layers = (
        [n for n, each in sample.updates.items() if math.isnan(each.weights)] if sample else []
    )
    layer: str | None = None
    if broken_layers and sample is run.samples[0]:
        layer = broken_layers[0]
        message = f"The weights of {layer!r} held NaN or inf before training began."
        remedy = "Build the model anew, or load an earlier checkpoint."
        evidence["is_cause"] = True
    elif in_data := evidence["in_data"]:
        parts = " and ".join(dict.fromkeys(_PARTS[name.partition("/")[0]] for name in in_data))
        if where and where.direction == "forward" and not broken_layers:
            layer = run.layer_of(where.name)
        message = (
            f"NaN or inf came with the data of step {step}, in the {parts} ({listing(in_data)})."
        )
        remedy = "Drop or fill in the samples with missing values. `numpy.isfinite` finds them."
        evidence["is_cause"] = True
    elif broken_layers or record is None or (where is None and run.has_finite_loss):
        layer = next(iter(broken_layers), None)
        weights = f"the weights of {layer!r}" if layer else "the weights"
        message = f"Around step {step}, {weights} turned to NaN or inf outside any training step."
        remedy = "Look for a callback or a checkpoint that sets the weights."
        evidence["is_cause"] = True
    elif run.has_hidden_peers and _came_from_a_peer(run, record, where):
        message = (
            f"In step {step}, NaN or inf came with the gradients of another process. The data and "
            "the layers of this one were finite."
        )
        remedy = "Read the report of that process, which names the layer."
        evidence["is_cause"] = True
    else:
        layer, place = _origin(run, record, where)
        if where:
            evidence["direction"] = where.direction
        if where and sample:
            evidence |= {"nans": where.nans, "infs": where.infs}
        message = f"In step {step}, NaN or inf began in {place}. The data was finite."
        remedy = _REMEDY
        is_stock = layer in run.layers and run.layers[layer].is_stock
        if layer in run.layers and run.layers[layer].is_float16 and where and where.infs:
            message += " The values overflow float16, whose largest number is 65,504."
            remedy = "Scale the values down, or compute that layer with `dtype='float32'`."
        elif run.samples and _has_grown(run, sample or run.samples[-1]):
            message += " The values had been growing until they overflowed."
            remedy = "Lower the learning rate, or give the optimizer `global_clipnorm=1.0`."
        else:
            evidence["is_cause"] = not is_stock or "the loss" in place
    yield Finding("non_finite", layer, message, remedy, evidence)


def _is_broken(sample: Sample) -> bool:
    """Gradients that overflow under a loss scale are part of its search, and no fault."""
    record = sample.record
    return not sample.is_finite and bool(first_non_finite(record) or faulty_data(record))


def _faulty_data(run: Run, record: Record | None) -> tuple[str, ...]:
    """On JAX, the record describes the batches of the other processes too."""
    arrays = run.broken_batch.arrays if run.broken_batch else {}
    own = tuple(name for name, array in arrays.items() if not np.isfinite(array).all())
    return own or (faulty_data(record) if record else ())


def _came_from_a_peer(run: Run, record: Record, where: NonFinite | None) -> bool:
    """Whether the first sign is in the weights' gradients, and no single layer explains it."""
    if where is None or where.direction == "forward" or not _weight_of(run, where.name):
        return False
    broken = (name for name, value in record.items() if not _is_finite(value))
    trained = [layer for layer in run.layers.values() if layer.weights]
    trains_one_stock_layer = len(trained) == 1 and trained[0].is_stock
    return trains_one_stock_layer or len({run.layer_of(name) for name in broken}) > 1


def _is_finite(value: Any) -> bool:
    summary = Statistics.of(value)
    return not (summary.nans or summary.infs)


def _weight_of(run: Run, name: str) -> str | None:
    """The weight that a name like `dense/kernel_grad` is about."""
    weights = (weight for layer in run.layers.values() for weight in layer.weights)
    return next((weight for weight in weights if name.startswith(f"{weight}_")), None)


def _has_grown(run: Run, broken: Sample) -> bool:
    """Whether the weights or a stock layer's outputs are far larger than in the first step."""
    first = run.samples[0]
    for name, update in broken.updates.items():
        if name in first.updates and update.weights > _GROWTH * (first.updates[name].weights or 1):
            return True
    return any(
        run.layers[name].is_stock and rms(output) > _GROWTH * max(rms(first.outputs[name]), 1)
        for name, output in broken.outputs.items()
        if name in first.outputs
    )


def _origin(run: Run, record: Record, where: NonFinite | None) -> tuple[str | None, str]:
    if where is None:
        last = next(reversed(run.order), None)
        return last, f"the loss, which reads {last!r}"
    if weight := _weight_of(run, where.name):
        layer = run.layer_of(weight)
        if where.direction == "forward":
            return layer, f"the optimizer's update of {layer!r}"
        return layer, f"the gradient of the weights of {layer!r}"
    if where.direction == "forward":
        layer = run.layer_of(where.name)
        return layer, f"the forward pass of the layer {layer!r}"
    layer = run.layer_of(where.name.partition("#")[0].removesuffix("_grad"))
    # The gradient at a layer's output is made by the layer that the backward pass ran before.
    backward = [name for name in record if name in record.gradients]
    before = backward[: backward.index(where.name)]
    if not before:
        return layer, f"the loss, which reads {layer!r}"
    layer = run.layer_of(before[-1].partition("#")[0].removesuffix("_grad"))
    return layer, f"the backward pass of the layer {layer!r}"
