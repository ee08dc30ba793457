"""How the weights start, which of them train, and the dropout and regularizers on them."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from outfeed_layers._errors import listing
from outfeed_layers._health.causes.cause import Cause, Level, cause, strong_if
from outfeed_layers._health.evidence.case import Case
from outfeed_layers._health.evidence.run import Layer, has_kernel
from outfeed_layers._health.evidence.settings import regularized_weights
from outfeed_layers._health.verdict import Verdict

LARGE_GAIN = 4.0  # By how much a layer multiplies the size of its input. Usual ones keep it.
SMALL_GAIN = 0.1
HIGH_DROPOUT = 0.65
PENALTY_SHARE = 0.4


def frozen(case: Case, verdict: Verdict) -> Iterator[Cause]:
    if case.run.is_frozen:
        yield cause(
            Level.CERTAIN,
            "frozen",
            None,
            "The whole model is frozen: none of its layers has a trainable weight.",
            "Set `trainable = True` on it, and compile again.",
        )
        return
    held = [each for each in case.layers if not each.trainable and has_kernel(each)]
    held += [each for each in case.of_type(keras.layers.Embedding) if not each.trainable]
    statistics = case.of_type(keras.layers.BatchNormalization)
    has_seen_data = any(
        _values(each.moving_mean).any() for each in statistics if not each.trainable and each.built
    )
    if not has_seen_data and (random := [each.name for each in held if _is_untrained(each)]):
        yield cause(
            Level.STRONG,
            "frozen",
            random[0],
            f"The layers {listing(random[:8])} are frozen (`trainable=False`), but were never "
            "trained: they still hold their random initial weights.",
            "Load pretrained weights into them, or set `trainable = True` and compile again.",
            layers=random,
        )
    elif held and case.head and case.head.layer in held:
        yield cause(
            Level.REMAINING,
            "frozen",
            case.head.name,
            f"The output layer {case.head.name!r} is frozen.",
            "Set `trainable = True` on it, and compile again.",
        )
    elif held and verdict.failure == "poor":
        names = [each.name for each in held]
        yield cause(
            Level.REMAINING,
            "frozen",
            names[-1],
            f"The layers {listing(names[-8:])} are frozen, and the rest of the model has not "
            "made up for that.",
            "Set `trainable = True` on the last of them, compile again, and train on.",
            layers=names,
        )


def initializer(case: Case, verdict: Verdict) -> Iterator[Cause]:
    run = case.run
    layers = [run.layers[name] for name in run.order]
    gains = {each.name: gain for each in layers if (gain := _first_gain(case, each)) is not None}
    if not gains or not case.progress.is_new:
        return
    hidden = [name for name in gains if name in run.hidden]
    default = "Use the default `kernel_initializer`, 'glorot_uniform', or 'he_normal'."

    # A layer that starts at zero on purpose, as in an adapter, gets a gradient and leaves it.
    zero = [name for name in hidden if not gains[name]]
    is_stack = len(zero) == len(hidden) or any(_units_are_equal(run.layers[n].layer) for n in zero)
    if zero and is_stack:
        yield cause(
            Level.STRONG,
            "initializer",
            zero[0],
            f"The kernels of {listing(zero)} are initialised to zero, so their units all compute "
            "the same and pass no gradient back.",
            default,
            layers=zero,
        )
    elif same := [name for name in hidden if gains[name] and _starts_constant(run.layers[name])]:
        yield cause(
            Level.STRONG,
            "initializer",
            same[0],
            f"The kernels of {listing(same)} are initialised to one constant, so their units start "
            "identical, get the same gradient, and never break that symmetry.",
            default,
            layers=same,
        )
    elif large := [name for name, gain in gains.items() if gain > LARGE_GAIN]:
        total = math.prod(gains[name] for name in large)
        yield cause(
            strong_if(total > 30),
            "initializer",
            large[0],
            f"The initial weights of {listing(large)} are too large: their initializer makes these "
            f"layers multiply the size of their input by {total:.3g} in all, where 1 is usual.",
            default,
            gain=total,
            layers=large,
        )
    elif small := [name for name in hidden if 0 < gains[name] < 3 * SMALL_GAIN]:
        total = math.prod(gains[name] for name in small)
        if total < SMALL_GAIN**2:
            yield cause(
                strong_if(total < SMALL_GAIN**4 and verdict.is_weak),
                "initializer",
                small[0],
                f"The initial weights of {listing(small)} are too small: their initializer makes "
                f"these layers shrink the signal to {total:.1e} of its size, and the gradient "
                "vanishes with it.",
                default,
                gain=total,
                layers=small,
            )
    for name in run.hidden:
        start = getattr(run.layers[name].layer, "bias_initializer", None)
        value = getattr(start, "value", None)
        if isinstance(value, int | float) and abs(value) >= 1 and _is_stuck(case, name):
            yield cause(
                Level.STRONG,
                "initializer",
                name,
                f"The biases of {name!r} are initialised to {value:g}, so its units are dead or "
                "saturated from the first step.",
                "Use the default `bias_initializer`, 'zeros'.",
            )
            return


def dropout(case: Case, verdict: Verdict) -> Iterator[Cause]:
    types = keras.layers.Dropout, keras.layers.GaussianDropout, keras.layers.AlphaDropout
    rates = {layer.name: float(layer.rate) for layer in case.of_type(*types)}
    for layer in case.of_type(keras.layers.RNN):
        rates[layer.name] = max(
            getattr(layer, each, 0) for each in ("dropout", "recurrent_dropout")
        )
    if not rates:
        return
    name = max(rates, key=rates.__getitem__)
    kept = math.prod(1 - rate for rate in rates.values())
    if rates[name] >= HIGH_DROPOUT:
        yield cause(
            strong_if(rates[name] >= 0.8),
            "dropout",
            name,
            f"The dropout rate of {name!r} is {rates[name]:g}, which is too high: it drops "
            f"{rates[name]:.0%} of its input in each step. The rate is the share that is dropped, "
            "not the share that is kept.",
            "Lower it to 0.1 to 0.3.",
            rate=rates[name],
        )
    elif rates[name] >= 0.5 and kept < 0.07 and case.is_chain and case.had_time:
        names = [each for each, rate in rates.items() if rate]
        yield cause(
            Level.REMAINING,
            "dropout",
            name,
            f"There is too much dropout: {listing(names)}, at rates of up to {rates[name]:g}, "
            f"together keep only {kept:.1%} of the paths through the model.",
            "Keep one dropout for each hidden layer at most, at a rate of 0.1 to 0.3.",
            rate=rates[name],
        )


def noise(case: Case, verdict: Verdict) -> Iterator[Cause]:
    run = case.run
    for name in run.order:
        layer = run.layers[name].layer
        if isinstance(layer, keras.layers.GaussianNoise) and run.samples[0].outputs[name].std:
            share = min(layer.stddev / run.samples[0].outputs[name].std, 1) ** 2
            if share > 0.6:
                yield cause(
                    strong_if(share > 0.85),
                    "regularizer",
                    name,
                    f"The GaussianNoise {name!r} drowns the signal: with `stddev={layer.stddev:g}` "
                    f"the noise is {share:.0%} of the variance of its output.",
                    "Lower `stddev` to about a tenth of the spread of its input.",
                    share=share,
                )


def augmentation(case: Case, verdict: Verdict) -> Iterator[Cause]:
    strengths = {each.name: _strength(each) for each in case.layers}
    if names := [name for name, strength in strengths.items() if strength >= 0.25]:
        yield cause(
            Level.LIKELY,
            "regularizer",
            names[0],
            f"The random augmentation by {listing(names)} is so strong that it can change what an "
            "input shows, while its label stays.",
            "Weaken or remove it. A factor is a share of the whole image, or of a full turn.",
            layers=names,
        )


def regularizer(case: Case, verdict: Verdict) -> Iterator[Cause]:
    progress = case.progress
    shrinkage = case.run.weight_growth
    if not progress.step_losses:
        return
    first_loss = progress.step_losses[0]
    if weights := regularized_weights(case.model):
        share = min((progress.first_penalty or 0.0) / (abs(first_loss) or math.inf), 1.0)
        if share > PENALTY_SHARE or (shrinkage < 0.6 and share > 0.05):
            strongest = max(weights, key=lambda each: _strength_of(each.regularizer))
            yield cause(
                strong_if(share > 0.7 and shrinkage < 0.8),
                "regularizer",
                strongest.path.split("/")[-2] if "/" in strongest.path else None,
                f"The weight regularizer {_describe(strongest.regularizer)} is too strong. Its "
                f"penalty was {share:.0%} of the loss at the start, and the weights have shrunk to "
                f"{shrinkage:.0%} of their initial size.",
                f"Lower its factor to about {_strength_of(strongest.regularizer) / 100:.0e}.",
                share=share,
            )
    active = [each for each in case.layers if each.activity_regularizer is not None]
    if active and (first_loss > 1.5 * case.constant_loss or _has_faded(case, active)):
        yield cause(
            strong_if(first_loss > 3 * case.constant_loss),
            "regularizer",
            active[0].name,
            f"The activity regularizer {_describe(active[0].activity_regularizer)} of "
            f"{active[0].name!r} is too strong, and drives its outputs to zero. With it the first "
            f"loss was {first_loss:.3g}, and a constant gives {case.constant_loss:.3g}.",
            "Lower its factor a hundredfold.",
        )


def constraint(case: Case, verdict: Verdict) -> Iterator[Cause]:
    for layer in case.layers:
        limit = getattr(layer, "kernel_constraint", None)
        is_tight = getattr(limit, "max_value", math.inf) < 1
        if is_tight or isinstance(limit, keras.constraints.NonNeg):
            detail = f"({limit.max_value:g})" if is_tight and limit else ""
            yield cause(
                Level.LIKELY,
                "regularizer",
                layer.name,
                f"The kernel constraint {type(limit).__name__}{detail} of {layer.name!r} keeps its "
                f"weights {'too small' if is_tight else 'from being negative'}.",
                "Raise its limit to about 3." if is_tight else "Remove the constraint.",
            )
            return


def _values(variable: Any) -> Any:
    return np.asarray(keras.ops.convert_to_numpy(variable), np.float32)


def _is_untrained(layer: Any) -> bool:
    """Training moves a bias from zero, and a kernel past the limits of its uniform start."""
    if not layer.built:
        return False
    if isinstance(layer, keras.layers.Embedding):
        table = _values(layer.embeddings)
        return bool(np.abs(table).max() <= 0.05 and abs(table.std() - 0.029) < 0.004)
    kernels = [_values(each) for each in layer.weights if "kernel" in each.name]
    biases = [_values(each) for each in layer.weights if each.name == "bias"]
    if not kernels or not kernels[0].std() or not all(np.isin(b, (0, 1)).all() for b in biases):
        return False
    if biases and "Uniform" not in type(getattr(layer, "kernel_initializer", None)).__name__:
        return True
    # The largest of many uniform values is √3 standard deviations.
    slack = 0.05 + 2 / math.sqrt(kernels[0].size)
    return bool(abs(np.abs(kernels[0]).max() / kernels[0].std() - math.sqrt(3)) < slack)


def _first_gain(case: Case, layer: Layer) -> float | None:
    """By how much a dense or convolutional layer scaled its input in the first step."""
    is_plain = isinstance(layer.layer, keras.layers.Dense) or layer.type_name.startswith("Conv")
    norm = case.run.samples[0].record.get(f"{layer.name}/kernel_norm")
    kernel = next((each for each in layer.layer.weights if each.name == "kernel"), None)
    if not is_plain or norm is None or kernel is None or math.isnan(norm.mean):
        return None
    gain = float(norm.mean) / math.sqrt(kernel.shape[-1])
    if gain >= 1:
        return gain
    # Glorot scaling averages fan-in and fan-out, so a widening layer shrinks its input by design.
    inputs = math.prod(kernel.shape[:-1])
    return min(gain / min(math.sqrt(2 * inputs / (inputs + kernel.shape[-1])), 1.0), 1.0)


def _starts_constant(layer: Layer) -> bool:
    start = layer.layer.kernel_initializer
    is_constant = isinstance(start, keras.initializers.Ones) or (
        isinstance(start, keras.initializers.Constant) and np.ndim(start.value) == 0
    )
    return is_constant and layer.layer.kernel.shape[-1] > 1


def _units_are_equal(layer: Any) -> bool:
    kernel = _values(layer.kernel)
    return bool(np.allclose(kernel, kernel[..., :1]))


def _is_stuck(case: Case, name: str) -> bool:
    first = case.run.samples[0].outputs.get(name)
    is_bounded = case.run.layers[name].activation in ("tanh", "sigmoid")
    return first is not None and (first.zero_share > 0.8 or (is_bounded and first.std < 0.05))


def _strength(layer: Any) -> float:
    """How far a layer of random augmentation moves an image, as a share of the most."""
    if not type(layer).__name__.startswith("Random"):
        return 0.0
    if isinstance(layer, keras.layers.RandomFlip):
        return 1.0 if "vertical" in layer.mode else 0.0
    factors = (getattr(layer, name, None) for name in ("factor", "height_factor", "width_factor"))
    return max((float(np.abs(each).max()) for each in factors if each is not None), default=0.0)


def _has_faded(case: Case, layers: list[Any]) -> bool:
    run = case.run
    names = [name for name in run.order if run.layers[name].layer in layers]
    return any(run.output_size(name) < 0.2 * run.samples[0].outputs[name].std for name in names)


def _strength_of(regularizer: Any) -> float:
    return max(float(getattr(regularizer, name, 0.0)) for name in ("l1", "l2")) or 0.01


def _describe(regularizer: Any) -> str:
    factors = [
        f"{float(getattr(regularizer, n)):g}" for n in ("l1", "l2") if hasattr(regularizer, n)
    ]
    return f"{type(regularizer).__name__}({', '.join(factors)})"
