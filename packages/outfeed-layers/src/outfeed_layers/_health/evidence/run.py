"""The sampled steps of one `fit`, arranged by layer for the rules and the page."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import keras

from outfeed_layers._health.evidence.rows import Rows
from outfeed_layers._record import Record
from outfeed_layers._statistics import Statistics
from outfeed_layers._step.observer import Observer

_MOST_SAMPLES = 64
_RECENT = 8


@dataclass(frozen=True)
class Layer:
    """What is known of a layer without running it."""

    name: str
    layer: Any
    is_head: bool  # The model names it as one of its outputs.
    weights: tuple[str, ...]  # The names of its trainable weights in a record.

    @property
    def type_name(self) -> str:
        return type(self.layer).__name__

    @property
    def activation(self) -> str | None:
        return activation_of(self.layer)

    @property
    def is_float16(self) -> bool:
        return bool(self.layer.compute_dtype == "float16")

    @property
    def is_stock(self) -> bool:
        """Whether all that it computes is Keras's own code."""
        own = [type(self.layer).call, getattr(self.layer, "activation", None) or keras.Layer]
        modules = (getattr(each, "__module__", None) or "" for each in own)
        is_lambda = isinstance(self.layer, keras.layers.Lambda)
        return not is_lambda and all(module.startswith("keras.") for module in modules)


@dataclass(frozen=True)
class Update:
    """The norms of one layer's trainable weights, taken together, in one step."""

    weights: float
    gradient: float
    change: float

    @property
    def ratio(self) -> float:
        return self.change / self.weights if self.weights else float(self.change > 0)


@dataclass
class Sample:
    """One step. Layers come in the order they ran, each with its first output."""

    record: Record
    loss_scale: float
    outputs: dict[str, Statistics] = field(default_factory=dict)
    gradients: dict[str, Statistics] = field(default_factory=dict)
    updates: dict[str, Update] = field(default_factory=dict)

    @property
    def step(self) -> int:
        return self.record.step

    @functools.cached_property
    def is_finite(self) -> bool:
        """Whether the update was finite. A NaN that does not reach the weights does no harm."""
        if not self.updates:  # No weights were seen, so go by the last output.
            return not any(last.nans or last.infs for last in list(self.outputs.values())[-1:])
        norms = (u.weights + u.gradient + u.change for u in self.updates.values())
        return all(map(math.isfinite, norms))

    def gradient_norm(self, layer: str) -> float | None:
        if (summary := self.gradients.get(layer)) is None or summary.nans or summary.infs:
            return None
        return rms(summary) * math.sqrt(summary.size)


@dataclass
class Run:
    model_name: str
    fixed_loss_scale: float = 1.0
    accumulation_steps: int = 1
    layers: dict[str, Layer] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    broken_step: int | None = None  # The first with NaN or inf in its loss or its update.
    broken_batch: Rows | None = None
    has_finite_loss: bool = False  # In the broken step.
    broken_sums: Record | None = None  # Of its tensors, if it was neither sampled nor replayed.
    has_hidden_peers: bool = False  # Other processes add gradients, and their layers are unseen.
    last_loss: float | None = None
    is_frozen: bool = False
    notes: list[str] = field(default_factory=list)  # What could not be looked at.

    def add(self, record: Record) -> Sample:
        sample = Sample(record, record.loss_scale or self.fixed_loss_scale)
        for name in record:
            if name in record.gradients:
                break
            if (layer := self.layer_of(name)) and layer not in sample.gradients:
                if (gradient := record.get(f"{name}_grad")) is not None:
                    sample.outputs[layer] = record[name]
                    sample.gradients[layer] = gradient
                sample.outputs.setdefault(layer, record[name])
        for each in self.layers.values():
            if weights := [name for name in each.weights if f"{name}_norm" in record]:
                sample.updates[each.name] = _update(record, weights)
        self.samples.append(sample)
        if len(self.samples) > _MOST_SAMPLES:  # Thin out the middle, where the gap is smallest.
            steps = [each.step for each in self.samples]
            middle = range(_RECENT, len(steps) - _RECENT)
            del self.samples[min(middle, key=lambda at: steps[at + 1] - steps[at - 1])]
        return sample

    def layer_of(self, name: str) -> str | None:
        """The layer behind a name like `lstm/0#2`."""
        if name not in self.layers:
            name = name.partition("#")[0]
        while name and name not in self.layers:
            name = name.rpartition("/")[0]
        return name or None

    @property
    def finite(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.is_finite]

    @property
    def recent(self) -> list[Sample]:
        """The samples that describe the model as it is now: the later half, and at most eight."""
        finite = self.finite
        return finite[len(finite) // 2 :][-_RECENT:]

    @property
    def order(self) -> list[str]:
        """The layers in the order they run."""
        return list(dict.fromkeys(name for sample in self.samples[:2] for name in sample.outputs))

    @property
    def hidden(self) -> list[str]:
        """The layers before the last one with weights, except for the model's outputs."""
        order = self.order
        weighted = [at for at, name in enumerate(order) if self.layers[name].weights]
        return [name for name in order[: max(weighted, default=0)] if not self.layers[name].is_head]

    @property
    def typical_update(self) -> float:
        """By what share of their size a usual step changes the weights of the median layer."""
        ratios = [ratio for sample in self.finite if (ratio := _median_update(sample))]
        return median(ratios) if ratios else 0.0

    @property
    def largest_update(self) -> float:
        return max(map(_median_update, self.finite), default=0.0)

    @property
    def typical_gradient(self) -> float:
        """The usual norm of the gradient of all weights."""
        return self.typical(lambda s: math.hypot(*(u.gradient for u in s.updates.values()))) or 0.0

    @property
    def weight_growth(self) -> float:
        """The size of the median layer's weights, over their size in the first step."""
        if not (finite := self.finite):
            return 1.0
        first = finite[0].updates
        last = finite[-1].updates
        ratios = [
            last[n].weights / first[n].weights for n in first if n in last and first[n].weights
        ]
        return median(ratios) if ratios else 1.0

    def since(self, shows: Callable[[Sample], bool]) -> int:
        """The first step of the last stretch of samples that show something."""
        finite = self.finite
        last_without = max((at for at, each in enumerate(finite) if not shows(each)), default=-1)
        return finite[min(last_without + 1, len(finite) - 1)].step

    def typical(self, measure: Callable[[Sample], float | None]) -> float | None:
        """The median over the recent samples."""
        values = [value for sample in self.recent if (value := measure(sample)) is not None]
        return median(values) if values else None

    def output_size(self, layer: str) -> float:
        """The typical root mean square of the layer's output."""
        return self.typical(lambda s: rms(s.outputs[layer]) if layer in s.outputs else None) or 0.0


def rms(summary: Statistics) -> float:
    return math.hypot(summary.mean, summary.std)


def _median_update(sample: Sample) -> float:
    ratios = [update.ratio for update in sample.updates.values() if update.weights]
    return median(ratios) if ratios else 0.0


def has_kernel(layer: Any) -> bool:
    """Whether the layer mixes its inputs with weights, as dense and recurrent layers do."""
    return any("kernel" in weight.name for weight in layer.weights)


def steps_of(samples: Iterable[Sample]) -> list[int]:
    return [sample.step for sample in samples]


def describe_layers(model: Any, observer: Observer) -> dict[str, Layer]:
    weights: dict[str, list[str]] = {}
    for variable in model.trainable_weights:
        if found := observer.weight_names.get(id(variable)):
            weights.setdefault(found[0], []).append(found[1])
    heads = getattr(model, "output_names", None) or ()
    layers = {named.key: named.layer for named in observer.layers.values()}
    if model.name in weights:  # It has weights of its own.
        layers.setdefault(model.name, model)
    return {
        name: Layer(name, layer, layer.name in heads, tuple(weights.get(name, ())))
        for name, layer in layers.items()
    }


def activation_of(layer: Any) -> str | None:
    """The name of the function that the layer applies last."""
    if isinstance(layer, keras.layers.Bidirectional):
        layer = layer.forward_layer
    if isinstance(layer, keras.layers.TimeDistributed):
        layer = layer.layer
    if isinstance(layer, keras.layers.ReLU):
        return None if layer.negative_slope else "relu"
    if isinstance(layer, keras.layers.Softmax):
        return "softmax"
    if isinstance(layer, keras.layers.RNN):
        layer = layer.cell
    # A layer of another library may have an `activation` that it applies in its middle.
    if not type(layer).call.__module__.startswith("keras."):
        return None
    activation = getattr(layer, "activation", None)
    if isinstance(activation, keras.layers.ReLU):
        return activation_of(activation)
    return getattr(activation, "__name__", None)


def _update(record: Record, weights: list[str]) -> Update:
    def number(name: str) -> float:
        return float(record[name].mean) if name in record else 0.0  # NaN unless it is finite.

    norms = [number(f"{name}_norm") for name in weights]
    ratios = [number(f"{name}_update_ratio") for name in weights]
    return Update(
        math.hypot(*norms),
        math.hypot(*(number(f"{name}_grad_norm") for name in weights)),
        math.hypot(*(norm * ratio for norm, ratio in zip(norms, ratios, strict=True))),
    )
