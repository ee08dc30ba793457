"""The optimizer's settings and the regularizers, as plain numbers."""

from dataclasses import dataclass
from typing import Any

import keras

from outfeed_layers._backends import tensors
from outfeed_layers._compat import keras_layers, keras_optimizers

# The rates that people train with, from low to high. Any other optimizer is taken to be like Adam.
_USUAL_RATES = {
    "SGD": (0.01, 0.5),
    "Adagrad": (0.01, 0.5),
    "Ftrl": (0.01, 0.5),
    "Adadelta": (0.5, 10.0),
    "Adafactor": (1e-3, 0.5),
    "Lion": (1e-4, 0.01),
}
_USUAL_FOR_ADAM = (5e-4, 0.03)


@dataclass(frozen=True)
class Optimizer:
    """An optimizer's class name and its numeric settings."""

    name: str
    options: dict[str, Any]
    has_schedule: bool

    @property
    def usual_rates(self) -> tuple[float, float]:
        low, high = _USUAL_RATES.get(self.name, _USUAL_FOR_ADAM)
        # Momentum adds up the steps.
        damping = max(1 - self.option("momentum"), 0.1)
        return low * damping, high * max(damping, 0.4)

    def option(self, name: str) -> float:
        return float(self.options.get(name) or 0.0)


def describe_optimizer(model: Any) -> Optimizer | None:
    if (optimizer := _own_optimizer(model)) is None:
        return None
    names = ("momentum", "beta_1", "epsilon", "weight_decay", "clipnorm", "clipvalue")
    options = {name: getattr(optimizer, name, None) for name in (*names, "global_clipnorm")}
    numbers = {name: value for name, value in options.items() if isinstance(value, int | float)}
    return Optimizer(type(optimizer).__name__, numbers, keras_optimizers.has_schedule(optimizer))


def learning_rate(model: Any) -> float | None:
    optimizer = _own_optimizer(model)
    return None if optimizer is None else as_float(optimizer.learning_rate)


def regularized_weights(model: Any) -> list[Any]:
    return [weight for weight in model.trainable_weights if weight.regularizer is not None]


def weight_penalty(model: Any) -> float:
    """What the weights' regularizers add to the loss now."""
    with tensors.no_gradients():
        penalties = (weight.regularizer(weight.value) for weight in regularized_weights(model))
        return sum(map(as_float, penalties))


def as_float(value: Any) -> float:
    return float(tensors.to_numpy(tensors.capture(value, None)).mean())


def _own_optimizer(model: Any) -> Any:
    """The one that trains the model. A step of the user's own may leave `compile`'s unused."""
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    optimizer = getattr(optimizer, "wrapped_optimizer", optimizer)
    if keras_layers.has_stock_step(model):
        return optimizer
    held = (each for each in vars(model).values() if isinstance(each, keras.optimizers.Optimizer))
    return optimizer if all(each is model.optimizer for each in held) else None
