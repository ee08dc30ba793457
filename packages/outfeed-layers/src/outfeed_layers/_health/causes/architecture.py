"""Models that cannot express the task, or that act otherwise in inference than in training."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from keras import layers as stock

from outfeed_layers._compat import keras_graphs
from outfeed_layers._errors import listing
from outfeed_layers._health.causes.cause import Cause, Level, cause, strong_if
from outfeed_layers._health.evidence.case import Case
from outfeed_layers._health.evidence.run import activation_of, has_kernel
from outfeed_layers._health.verdict import Verdict

_LINEAR_NAMES = ("Flatten", "Reshape", "Dropout", "Rescaling", "Identity", "Add", "Concatenate")
_LINEAR_PARTS = ("AveragePooling", "BatchNormalization", "Padding")
_SQUASHING = ("sigmoid", "hard_sigmoid", "softmax")
_DEEP = 10  # Hidden layers with a kernel.


def batch_norm(case: Case, verdict: Verdict) -> Iterator[Cause]:
    norms = [each for each in case.of_type(stock.BatchNormalization) if each.trainable]
    if not norms:
        return
    slowest = max(norms, key=lambda each: each.momentum)
    steps = case.progress.steps
    is_flat = any(len(each.shape) == 2 for each in _first_outputs(case, norms))
    if case.batch_size <= 4 and is_flat:
        yield cause(
            strong_if(case.batch_size <= 2),
            "batch_norm",
            slowest.name,
            f"The batch size is {case.batch_size}, too small for the BatchNormalization "
            f"{slowest.name!r}, which normalises each sample by the statistics of its batch.",
            "Use a batch size of 16 or more, or `LayerNormalization`.",
        )
    elif verdict.failure == "inference" and (left := slowest.momentum**steps) > 1e-4:
        yield cause(
            Level.STRONG if left > 0.01 else Level.LIKELY,
            "batch_norm",
            slowest.name,
            f"The moving statistics of the BatchNormalization {slowest.name!r}, which inference "
            f"uses, lag behind training: with `momentum={slowest.momentum:g}`, they are still "
            f"{left:.1%} their initial values after {steps} steps.",
            f"Lower the momentum to {min(0.9, 1 - 10 / max(steps, 20)):.2g}.",
            momentum=slowest.momentum,
        )
    elif verdict.failure == "inference":
        yield cause(
            Level.REMAINING,
            "batch_norm",
            slowest.name,
            f"The moving statistics of the BatchNormalization {slowest.name!r}, which inference "
            "uses, differ from the statistics of the batches in training.",
            "Use larger, shuffled batches, or `LayerNormalization`.",
        )


def no_nonlinearity(case: Case, verdict: Verdict) -> Iterator[Cause]:
    score = case.score
    simple = case.reference
    head = case.head
    if score is None or head is None or not keras_graphs.is_made_of_layers(case.model):
        return
    inner = [each for each in case.layers if each is not head.layer]
    if not all(map(_is_linear, inner)) or not (head.layer and activation_of(head.layer)):
        return
    if isinstance(head.layer, stock.RNN) or (simple and score.skill < simple.linear - 0.25):
        return  # It is far from even what a linear model can do.
    kernels = [each.name for each in inner if has_kernel(each)]
    is_needed = simple is not None and simple.best > simple.linear + 0.1
    ahead = f" On this data {simple.best_name} does far better." if simple and is_needed else ""
    if len(kernels) > 1 or (kernels and has_kernel(head.layer)):
        yield cause(
            strong_if(is_needed or score.skill < 0.5),
            "architecture",
            kernels[0],
            f"The model has no nonlinearity: the hidden layers {listing(kernels)} have no "
            f"activation, so together they are one linear map.{ahead}",
            "Give them `activation='relu'`.",
            layers=kernels,
        )
    elif is_needed:
        yield cause(
            Level.LIKELY,
            "architecture",
            head.name,
            f"The model is linear, with no hidden layer, but the task is nonlinear.{ahead}",
            "Add a hidden layer with `activation='relu'`.",
        )


def repeated_activation(case: Case, verdict: Verdict) -> Iterator[Cause]:
    if not case.is_chain:
        return
    for first, second in itertools.pairwise(case.run.layers[name] for name in case.run.hidden):
        is_bare = isinstance(second.layer, stock.Activation | stock.Softmax)
        if is_bare and second.activation in _SQUASHING and first.activation in _SQUASHING:
            yield cause(
                Level.STRONG,
                "architecture",
                second.name,
                f"An activation is applied twice: the {second.activation} {second.name!r} follows "
                f"the {first.activation} of {first.name!r}, which squeezes the values into a "
                "narrow range.",
                f"Remove {second.name!r}.",
            )
            return


def hidden_activations(case: Case, verdict: Verdict) -> Iterator[Cause]:
    run = case.run
    by_activation: dict[str | None, list[str]] = {}
    for name in run.hidden:
        if not isinstance(run.layers[name].layer, stock.RNN | stock.Bidirectional):
            by_activation.setdefault(run.layers[name].activation, []).append(name)
    # Attention and gates use a softmax too, but not on the only path.
    if (names := by_activation.get("softmax")) and case.is_chain:
        yield cause(
            Level.STRONG,
            "architecture",
            names[0],
            f"The hidden layers {listing(names)} have a softmax activation, which squeezes their "
            "outputs to a sum of 1 and passes little gradient.",
            "Use 'relu' in hidden layers, and keep the softmax for the output.",
            layers=names,
        )
    elif len(names := by_activation.get("sigmoid", [])) >= 3 and case.is_chain:
        yield cause(
            strong_if(len(names) >= 5),
            "architecture",
            names[0],
            f"The model stacks {len(names)} hidden layers with a sigmoid activation. Each passes "
            "at most a quarter of the gradient back, so it vanishes before the first layers.",
            "Use 'relu' in the hidden layers.",
            layers=names,
        )


def bottleneck(case: Case, verdict: Verdict) -> Iterator[Cause]:
    run = case.run
    head = case.head
    if head is None or not run.samples or not case.is_chain:
        return
    level = _level_of_narrowness(case)
    widths = {
        name: math.prod(axis or 1 for axis in run.samples[0].outputs[name].shape[1:])
        for name in run.hidden
        if name in run.samples[0].outputs
    }
    for name, width in widths.items():
        layer = run.layers[name].layer
        if isinstance(layer, stock.LayerNormalization) and _normalises_one_value(case, name):
            yield cause(
                Level.STRONG,
                "architecture",
                name,
                f"The LayerNormalization {name!r} runs over an axis of length 1, so its output is "
                "the same for every input.",
                "Remove it, or give it the axes that hold the features.",
            )
            return
        inputs = sum(each[0].size for each in case.training.inputs.values())
        if width <= max(2, min(head.width // 2, 4)) and (width < inputs or has_kernel(layer)):
            is_pooling = "Pooling" in type(layer).__name__
            yield cause(
                Level.STRONG if width == 1 and level is Level.LIKELY else level,
                "architecture",
                name,
                f"The {'pooling' if is_pooling else 'hidden'} layer {name!r} is a bottleneck: it "
                f"is too narrow, with only {width} value{'s' * (width > 1)} for each sample.",
                "Use `Flatten` in its place, or give it more channels to pool."
                if is_pooling
                else "Give it more units, such as 32.",
                width=width,
            )
            return


def few_filters(case: Case, verdict: Verdict) -> Iterator[Cause]:
    if not case.is_chain or not case.had_time:
        return
    for name in case.run.hidden:
        layer = case.run.layers[name].layer
        if isinstance(layer, stock.Conv1D | stock.Conv2D | stock.Conv3D) and layer.filters <= 2:
            yield cause(
                _level_of_narrowness(case),
                "architecture",
                name,
                f"The convolution {name!r} is too narrow: with `filters={layer.filters}` it can "
                "pass on hardly any features.",
                "Give it 16 filters or more.",
                filters=layer.filters,
            )
            return


def depth(case: Case, verdict: Verdict) -> Iterator[Cause]:
    kernels = [name for name in case.run.hidden if has_kernel(case.run.layers[name].layer)]
    normalising = stock.BatchNormalization, stock.LayerNormalization, stock.GroupNormalization
    is_plain = case.is_chain and not case.of_type(*normalising)
    is_from_scratch = not (case.trains_pretrained_layers or case.has_frozen_layers)
    if len(kernels) >= _DEEP and is_plain and is_from_scratch and case.had_time:
        yield cause(
            Level.LIKELY,
            "architecture",
            kernels[0],
            f"The model is too deep to train as it is: it has {len(kernels)} hidden layers in a "
            "row, with no normalisation and no residual connection.",
            "Use fewer layers, or add `BatchNormalization` after each.",
            layers=kernels,
        )


def padding(case: Case, verdict: Verdict) -> Iterator[Cause]:
    readers = [
        each
        for each in case.of_type(stock.RNN)
        if not each.return_sequences and not each.go_backwards
    ]
    masks = case.of_type(stock.Masking) or any(
        each.mask_zero for each in case.of_type(stock.Embedding)
    )
    if not readers or masks or len(case.training.inputs) != 1:
        return
    (x,) = case.training.inputs.values()
    if x.ndim < 2:
        return
    is_used = np.asarray(x.reshape(*x.shape[:2], -1).any(-1))
    trailing = float(np.median(is_used[:, ::-1].argmax(1)))
    if trailing >= max(5, 0.25 * x.shape[1]):
        yield cause(
            Level.STRONG,
            "architecture",
            readers[0].name,
            f"The sequences end in padding that is not masked: {readers[0].name!r} typically reads "
            f"{trailing:g} steps of zeros after the last real one, and forgets the sequence.",
            "Set `mask_zero=True` on the Embedding or add a `Masking` layer, or pad at the front.",
            padding=trailing,
        )


def _level_of_narrowness(case: Case) -> Level:
    """An autoencoder is meant to be narrow."""
    head = case.head
    is_autoencoder = head is not None and head.task == "values" and math.prod(head.shape) > 15
    return Level.REMAINING if is_autoencoder else Level.LIKELY


def _is_linear(layer: Any) -> bool:
    name = type(layer).__name__
    if not type(layer).__module__.startswith("keras.") or isinstance(layer, stock.RNN):
        return False
    if isinstance(layer, stock.Normalization) or name in _LINEAR_NAMES:
        return True
    return any(part in name for part in _LINEAR_PARTS) or activation_of(layer) == "linear"


def _first_outputs(case: Case, layers: list[Any]) -> list[Any]:
    outputs = case.run.samples[0].outputs if case.run.samples else {}
    return [each for name, each in outputs.items() if case.run.layers[name].layer in layers]


def _normalises_one_value(case: Case, name: str) -> bool:
    shape = case.run.samples[0].outputs[name].shape
    return all(shape[axis] == 1 for axis in np.atleast_1d(case.run.layers[name].layer.axis))
