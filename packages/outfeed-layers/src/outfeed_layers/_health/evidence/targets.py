"""Labels as classes, as yes or no, or as values, and how well some guesses match them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from outfeed_layers._health.evidence.losses import Loss
from outfeed_layers._health.evidence.rows import Array, is_whole

Task = Literal["classes", "binary", "values"]

_FEWEST_IN_A_CLASS = 5


@dataclass(frozen=True)
class Targets:
    """`values` has a row for each sample. Classes are numbers, and "binary" ones 0 or 1."""

    task: Task
    values: Array

    def columns(self) -> Array:
        """The targets as a matrix of floats, with a column for each class."""
        if self.task != "classes":
            return self.values.astype(np.float32)
        return np.asarray(self.values[:, :1] == np.unique(self.values), np.float32)

    def skill(self, guesses: Array, counted: Array | None = None) -> float:
        """1 for perfect guesses and 0 for a constant one: R², or rescaled balanced accuracy."""
        counted = np.ones(self.values.shape, bool) if counted is None else counted
        if not counted.any():
            return 0.0
        if self.task == "values":
            truth = self.values.astype(np.float64)
            means = (truth * counted).sum(0) / np.maximum(counted.sum(0), 1)
            variance = np.square(truth - means)[counted].mean()
            return float(1 - np.square(truth - guesses)[counted].mean() / (variance or np.inf))
        recalls = self.recalls(guesses, counted)
        chance = 1 / max(len(recalls), 2)
        return float((np.mean(list(recalls.values())) - chance) / (1 - chance))

    def recalls(self, guesses: Array, counted: Array | None = None) -> dict[int, float]:
        """For each class with enough samples, the share of them that was guessed."""
        counted = np.ones(self.values.shape, bool) if counted is None else counted
        classes, places, counts = np.unique(
            self.values[counted], return_inverse=True, return_counts=True
        )
        hits = np.bincount(places, (guesses == self.values)[counted])
        enough = counts >= min(_FEWEST_IN_A_CLASS, counts.max())
        return dict(zip(classes[enough].tolist(), (hits / counts)[enough].tolist(), strict=True))


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of one sample, without the last axis of length 1 that Keras adds or drops."""
    return shape[:-1] if shape[-1:] == (1,) else shape


def task_of(labels: Array, output_shape: tuple[int, ...], loss: Loss) -> Task | None:
    """None if the labels do not line up with an output of that shape."""
    shape = labels.shape[1:]
    width = output_shape[-1] if output_shape else 1
    if squeezed(shape) == squeezed(output_shape) and loss.family != "sparse":
        is_distribution = width > 1 and labels.min() >= 0 and np.allclose(labels.sum(-1), 1, 0.01)
        if is_distribution and (labels.max(-1) > 0.5).mean() > 0.9:
            return "classes"
        is_binary = np.isin(labels, (0, 1)).all() or np.isin(labels, (-1, 1)).all()
        return "binary" if is_binary else "values"
    is_sparse = output_shape[:-1] in (shape, squeezed(shape)) and width > 1 and is_whole(labels)
    return "classes" if is_sparse else None


def targets_of(task: Task, labels: Array, output_shape: tuple[int, ...]) -> Targets:
    if task == "classes":
        is_one_hot = labels.shape[1:] == output_shape
        labels = labels.argmax(-1) if is_one_hot else np.nan_to_num(labels).astype(np.int64)
    elif task == "binary":
        labels = (labels > 0).astype(np.int64)
    return Targets(task, labels.reshape(len(labels), -1))
