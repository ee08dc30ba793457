"""What simple models, fitted with NumPy, achieve on the same data.

They show whether the inputs predict the labels at all, and how well a network should do at least.
Each is scored on rows that it was not fitted on.
"""

from dataclasses import dataclass

import numpy as np

from outfeed_layers._health.evidence.rows import Array, Rows, is_whole
from outfeed_layers._health.evidence.targets import Targets

MOST_ROWS = 2048
_FEWEST_ROWS = 40
_MOST_FEATURES = 512
_MOST_CLASSES = 200
_MOST_VALUES = 15  # With more, as in an autoencoder, the task is to compress and not to predict.
_TOKEN_BUCKETS = 256
_RANDOM_FEATURES = 256
_FOLDS = 4
_NEIGHBOURS = 5


@dataclass(frozen=True)
class Reference:
    """The simple models' skills, as `Targets.skill` defines them."""

    rows: int
    linear: float
    balanced: float  # Of a linear fit that gives each class the same weight.
    best: float
    best_name: str
    best_accuracy: float


def reference_for(rows: Rows, targets: Targets, reads_tokens: bool) -> Reference | None:
    width = targets.values.shape[1]
    too_wide = width > (1 if targets.task == "classes" else _MOST_VALUES)
    if len(rows) < _FEWEST_ROWS or too_wide or not rows.inputs:
        return None
    columns = targets.columns()
    if columns.shape[1] > _MOST_CLASSES or not np.isfinite(columns).all():
        return None
    features = np.hstack([_features(array, reads_tokens) for array in rows.inputs.values()])
    curved = np.hstack([features, _random_features(features)])
    linear, on_curved = _ridge(curved, columns, (features.shape[1], curved.shape[1]))
    scores = {
        "a linear fit": linear,
        "a fit on random features": on_curved,
        "a nearest-neighbour lookup": _neighbours(features, columns),
    }
    guesses = {name: _decided(each, targets) for name, each in scores.items()}
    skills = {name: targets.skill(each) for name, each in guesses.items()}
    best = max(skills, key=skills.__getitem__)
    balanced = skills["a linear fit"]
    if targets.task != "values":
        balanced = targets.skill(_decided(linear / (2 * columns.mean(0) + 1e-9), targets))
    accuracy = float((guesses[best] == targets.values).mean())
    return Reference(len(rows), skills["a linear fit"], balanced, skills[best], best, accuracy)


def _features(array: Array, reads_tokens: bool) -> Array:
    flat = np.nan_to_num(array.reshape(len(array), -1).astype(np.float64), posinf=0, neginf=0)
    if reads_tokens and is_whole(flat):
        flat = _token_counts(flat.astype(np.int64))
    elif flat.shape[1] > _MOST_FEATURES:
        flat = flat[:, np.random.default_rng(0).choice(flat.shape[1], _MOST_FEATURES, False)]
    spread = flat.std(0)
    standard = (flat - flat.mean(0)) / np.where(spread > 0, spread, 1)
    return np.asarray(np.clip(standard, -5, 5), np.float32)


def _token_counts(tokens: Array) -> Array:
    """How often each token occurs in a row, and which tokens begin and end it."""
    counts = np.zeros((len(tokens), 2, _TOKEN_BUCKETS))
    rows = np.arange(len(tokens))
    np.add.at(counts[:, 0], (rows[:, None], tokens % _TOKEN_BUCKETS), 1)
    counts[rows, 1, tokens[:, 0] % _TOKEN_BUCKETS] += 1
    counts[rows, 1, ~tokens[:, -1] % _TOKEN_BUCKETS] += 1
    flat = counts.reshape(len(tokens), -1)
    return flat[:, flat.any(0)]


def _random_features(features: Array) -> Array:
    random = np.random.default_rng(0)
    width = features.shape[1]
    sums = features @ random.normal(size=(width, _RANDOM_FEATURES)) / np.sqrt(width)
    return np.asarray(np.maximum(sums + random.normal(size=_RANDOM_FEATURES), 0), np.float32)


def _ridge(features: Array, columns: Array, widths: tuple[int, ...]) -> list[Array]:
    """For each width, the held-out predictions of a fit on that many of the first features."""
    x = features.astype(np.float64)
    y = columns - columns.mean(0, np.float64)
    folds = [slice(fold, None, _FOLDS) for fold in range(_FOLDS)]
    # Matrix products take most of the time. Each fit subtracts its held-out fold's from the total.
    products = [x[fold].T @ x[fold] for fold in folds]
    all_products = sum(products)
    all_sums = x.sum(0)
    all_cross = x.T @ y
    predictions = [np.empty(columns.shape) for _ in widths]
    for fold, product in zip(folds, products, strict=True):
        count = len(x) - len(x[fold])
        centre = (all_sums - x[fold].sum(0)) / count
        offset = -y[fold].sum(0) / count
        gram = all_products - product - np.outer(count * centre, centre)
        cross = all_cross - x[fold].T @ y[fold] - np.outer(count * centre, offset)
        for width, fitted in zip(widths, predictions, strict=True):
            penalised = gram[:width, :width].copy()
            penalised[np.diag_indices(width)] += 1 + 20 * width / count
            slopes = np.linalg.solve(penalised, cross[:width])
            fitted[fold] = (x[fold, :width] - centre[:width]) @ slopes + offset
    return [fitted + columns.mean(0, np.float64) for fitted in predictions]


def _neighbours(features: Array, columns: Array) -> Array:
    closeness = features @ features.T
    closeness -= np.square(features).sum(1) / 2
    np.fill_diagonal(closeness, -np.inf)
    total = np.zeros(columns.shape)
    for _ in range(_NEIGHBOURS):
        nearest = closeness.argmax(1)
        total += columns[nearest]
        closeness[np.arange(len(closeness)), nearest] = -np.inf
    return total / _NEIGHBOURS


def _decided(scores: Array, targets: Targets) -> Array:
    if targets.task == "classes":
        return np.asarray(np.unique(targets.values)[scores.argmax(1)])[:, None]
    return (scores > 0.5).astype(np.int64) if targets.task == "binary" else scores
