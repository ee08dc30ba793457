"""Everything that is known of one `fit`. What takes time is worked out when it is first read."""

import functools
import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from outfeed_layers._backends import tensors
from outfeed_layers._compat import keras_graphs, keras_layers
from outfeed_layers._health.evidence import reference
from outfeed_layers._health.evidence.heads import Head, Score, part_for, tail_of
from outfeed_layers._health.evidence.losses import describe_loss
from outfeed_layers._health.evidence.predictions import Predictions, predict
from outfeed_layers._health.evidence.rows import Rows
from outfeed_layers._health.evidence.run import Run
from outfeed_layers._health.evidence.settings import Optimizer, describe_optimizer, weight_penalty

_FEWEST_EPOCHS = 5
_FEWEST_UPDATES = 50
_WINDOWS = 10
_SHORTEST_WINDOW = 5
_TRAINED_BIAS = 0.01  # A bias with a larger norm has been trained.
_TRAINED_LOSS = 0.6  # As a share of the constant prediction's.
_MERGES = ("Add", "Concatenate", "Multiply", "Average", "Dot", "Subtract", "Maximum")


@dataclass
class Progress:
    """The losses and learning rates of a `fit`. Steps are counted from its first."""

    is_new: bool  # Whether the optimizer had taken no step before.
    ended: bool = False
    first_step: int = 0  # The number that records give the first step.
    steps: int = 0
    step_losses: list[float] = field(default_factory=list)
    epoch_ends: list[int] = field(default_factory=list)
    epoch_losses: list[float] = field(default_factory=list)
    validation_losses: list[tuple[int, float]] = field(default_factory=list)
    rates: list[tuple[int, float]] = field(default_factory=list)
    first_penalty: float | None = None  # Of the weights' regularizers, after the first steps.

    @property
    def highest_rate(self) -> float:
        return max(rate for _, rate in self.rates)

    @property
    def first_loss(self) -> float:
        """The mean of the first three steps, of which there must be one."""
        return statistics.fmean(self.step_losses[:3])

    def add_epoch(self, steps: int, logs: Mapping[str, Any]) -> None:
        name = next((name for name in ("total_loss", "loss") if name in logs), None)
        if name and np.ndim(logs[name]) == 0:
            self.epoch_ends.append(steps)
            self.epoch_losses.append(float(logs[name]))
            if f"val_{name}" in logs:
                self.validation_losses.append((steps, float(logs[f"val_{name}"])))


@dataclass
class Case:
    model: Any
    run: Run
    progress: Progress
    training: Rows
    labels: Rows  # More rows, without their inputs.
    validation: Rows
    may_predict: bool = True
    notes: list[str] = field(default_factory=list)  # What could not be looked at.

    @functools.cached_property
    def has_stock_step(self) -> bool:
        return keras_layers.has_stock_step(self.model)

    @functools.cached_property
    def optimizer(self) -> Optimizer | None:
        return describe_optimizer(self.model)

    @functools.cached_property
    def layers(self) -> list[Any]:
        """The model's layers at any depth, without nested models, in the order they run."""
        places = {id(self.run.layers[name].layer): at for at, name in enumerate(self.run.order)}
        found = [
            layer
            for layer in keras_layers.all_layers(self.model)
            if not isinstance(layer, keras.Model | keras.layers.InputLayer)
        ]
        return sorted(found, key=lambda layer: places.get(id(layer), len(places)))

    @functools.cached_property
    def is_chain(self) -> bool:
        """Whether all that the model computes passes through each of its layers."""
        model = self.model
        is_plain = isinstance(model, keras.Sequential) or keras_graphs.is_made_of_layers(model)
        return is_plain and not any(type(layer).__name__ in _MERGES for layer in self.layers)

    @property
    def had_time(self) -> bool:
        """Whether there were enough updates for a sound model to have learnt."""
        return self.progress.steps // self.run.accumulation_steps >= _FEWEST_UPDATES

    @property
    def has_frozen_layers(self) -> bool:
        return any(each.weights and not each.trainable for each in self.layers)

    @functools.cached_property
    def trains_pretrained_layers(self) -> bool:
        """Whether a new optimizer began on biases that had left their initial zeros."""
        if not self.progress.is_new or not self.run.samples:
            return False
        first = self.run.samples[0].record
        for name, each in self.run.layers.items():
            for weight in "bias", "beta":
                initializer = getattr(each.layer, f"{weight}_initializer", None)
                norm = first.get(f"{name}/{weight}_norm")
                began_at_zero = isinstance(initializer, keras.initializers.Zeros)
                if began_at_zero and norm is not None and norm.mean > _TRAINED_BIAS:
                    return True
        return self.begins_well and not self.has_frozen_layers  # Not all layers have a bias.

    @property
    def begins_well(self) -> bool:
        """Whether the first steps are far better than a constant already."""
        if not self.progress.step_losses:
            return False
        return self.progress.first_loss < _TRAINED_LOSS * self.constant_loss

    def of_type(self, *types: type) -> list[Any]:
        return [layer for layer in self.layers if isinstance(layer, types)]

    @functools.cached_property
    def batch_size(self) -> int:
        first = self.run.samples[0].outputs.values() if self.run.samples else ()
        return next((each.shape[0] or 1 for each in first if each.shape), 1)

    @property
    def steps_per_epoch(self) -> int:
        return next(iter(self.progress.epoch_ends), self.progress.steps)

    # The loss.

    @functools.cached_property
    def curve(self) -> list[tuple[int, float]]:
        """The training loss by step, as means over epochs or over tenths of a short run."""
        progress = self.progress
        losses = self.progress.step_losses
        if len(progress.epoch_losses) >= _FEWEST_EPOCHS or not self.has_stock_step or not losses:
            points = zip(progress.epoch_ends, progress.epoch_losses, strict=True)
            return [(step, loss) for step, loss in points if math.isfinite(loss)]
        count = min(max(len(losses) // _SHORTEST_WINDOW, 1), _WINDOWS)
        windows = np.array_split(losses, count)
        ends = np.cumsum([len(window) for window in windows]).tolist()
        return [(end, float(window.mean())) for end, window in zip(ends, windows, strict=True)]

    @functools.cached_property
    def penalty(self) -> float:
        return weight_penalty(self.model)

    @functools.cached_property
    def constant_loss(self) -> float:
        """What the training loss would be for the best constant prediction. NaN if not known."""
        if not self.heads or len(self.heads) < len(keras_layers.compiled_losses(self.model)):
            return math.nan
        if len(self.scores) == len(self.heads):
            return sum(head.loss.weight * score.constant_loss for head, score in self.scores)
        rows = self.labels.shuffled(reference.MOST_ROWS)
        return sum(head.loss.weight * head.constant_loss(rows) for head in self.heads)

    # The outputs.

    @functools.cached_property
    def heads(self) -> list[Head]:
        """The outputs that have a loss. Empty for a model that computes its loss in its own way."""
        if not self.has_stock_step or keras_layers.has_own_loss(self.model):
            return []
        symbolic = keras_graphs.symbolic_outputs(self.model)
        outputs = {} if symbolic is None else dict(keras.tree.flatten_with_path(symbolic))
        labels = self.labels.part("y")
        heads = []
        for place, (path, function, weight) in enumerate(keras_layers.compiled_losses(self.model)):
            tensor = outputs.get(path)
            if isinstance(labels, dict) and path not in [(name,) for name in labels]:
                names = getattr(self.model, "output_names", ())
                own = labels.get(names[place]) if place < len(names) else None
                own = part_for(labels, path, place) if own is None else own
            else:
                own = part_for(labels, path, place)
            shape = self._output_shape(path, tensor)
            if own is not None and shape is not None and weight:
                loss = describe_loss(function, weight, self.batch_size)
                tail = self._last_layers(path, shape) if tensor is None else tail_of(tensor)
                heads.append(Head(path, place, loss, tail, shape, own))
        return heads

    @functools.cached_property
    def predictions(self) -> Predictions | None:
        return self._predict(self.training)

    @functools.cached_property
    def scores(self) -> list[tuple[Head, Score]]:
        """Each head's score on training data, the worst first."""
        found = [
            (head, score)
            for head in self.heads
            if self.predictions and (score := head.score(self.predictions))
        ]
        return sorted(found, key=lambda pair: np.nan_to_num(pair[1].skill, nan=np.inf))

    @functools.cached_property
    def validation_scores(self) -> dict[tuple[Any, ...], Score]:
        """Each head's score on validation data, by its path."""
        predictions = self._predict(self.validation) if self.scores else None
        scores = ((head.path, predictions and head.score(predictions)) for head, _ in self.scores)
        return {path: score for path, score in scores if score}

    @property
    def head(self) -> Head | None:
        """The head that does worst."""
        return self.scores[0][0] if self.scores else next(iter(self.heads), None)

    @property
    def score(self) -> Score | None:
        return self.scores[0][1] if self.scores else None

    @functools.cached_property
    def distinct_rows(self) -> Rows:
        return self.training.distinct().shuffled(reference.MOST_ROWS)

    @functools.cached_property
    def reference(self) -> reference.Reference | None:
        """The simple models' scores, for the head that does worst."""
        rows = self.distinct_rows
        if self.head is None or (targets := self.head.targets(rows)) is None:
            return None
        return reference.reference_for(rows, targets, self.reads_tokens)

    @property
    def reads_tokens(self) -> bool:
        return bool(self.of_type(keras.layers.Embedding))

    def _output_shape(self, path: tuple[Any, ...], tensor: Any) -> tuple[int, ...] | None:
        if tensor is not None and None not in tensor.shape[1:]:
            return tuple(tensor.shape[1:])
        output = self.predictions.outputs.get(path) if self.predictions else None
        return None if output is None else output.shape[1:]

    def _last_layers(self, path: tuple[Any, ...], shape: tuple[int, ...]) -> list[Any]:
        """Of a subclassed model: the layer that ran last, if the output looks like its output."""
        if path or not self.run.order or not self.predictions:
            return []
        last = self.run.layers[self.run.order[-1]]
        seen = self.run.samples[0].outputs.get(last.name)
        output = self.predictions.outputs[path]
        is_probability = bool(output.min() >= 0 and output.max() <= 1)
        agrees = is_probability == (last.activation in ("softmax", "sigmoid"))
        return [last.layer] if seen and seen.shape[1:] == shape and agrees else []

    def _predict(self, rows: Rows) -> Predictions | None:
        if not self.may_predict or not len(rows) or not self.run.samples or tensors.processes() > 1:
            return None
        sizes = (each.size for each in self.run.samples[0].outputs.values())
        widest = max(sizes, default=1) // self.batch_size or 1
        try:
            return predict(self.model, rows, self.batch_size, widest)
        except Exception as error:  # The model is the user's code, and may take no other call.
            reason = f"{type(error).__name__}: {str(error).strip()[:200]}"
            self.notes.append(f"The model's predictions, since calling it failed ({reason}).")
            return None
