"""The two benchmark models, for MNIST-sized data. The layers named `tapped_*` are recorded."""

from collections.abc import Callable
from dataclasses import dataclass

import keras
from keras import layers


@dataclass
class Case:
    layers: Callable[[], list[keras.Layer]]
    input_shape: tuple[int, ...]
    batch_size: int
    steps: int  # Timed in one round.


CASES = {
    "mlp": Case(
        lambda: [
            layers.Dense(512, "relu", name="tapped_1"),
            layers.Dropout(0.2),
            layers.Dense(256, "relu", name="tapped_2"),
            layers.Dense(10),
        ],
        input_shape=(784,),
        batch_size=128,
        steps=16,
    ),
    "conv": Case(
        lambda: [
            layers.Conv2D(16, 3, activation="relu", name="tapped_1"),
            layers.MaxPooling2D(),
            layers.Conv2D(32, 3, activation="relu", name="tapped_2"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.2),
            layers.Dense(10),
        ],
        input_shape=(28, 28, 1),
        batch_size=64,
        steps=8,
    ),
}
