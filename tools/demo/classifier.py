"""Train a Keras classifier while outfeed-layers streams its activations and gradients."""

from pathlib import Path

import keras

from outfeed_layers import OutfeedCallback, TensorBoardSink, tap
from tools.demo.digits import Digits

EPOCHS = 20


def train(digits: Digits, folder: Path) -> tuple[keras.Model, OutfeedCallback]:
    """Return the model, and the callback whose `history` has each epoch's statistics."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((8, 8), name="image"),
            keras.layers.Flatten(),
            keras.layers.Dense(256, activation="relu", name="dense_1"),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(256, activation="relu", name="dense_2"),
            keras.layers.Dense(10, name="logits"),
        ]
    )
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    with tap(model, filters=["dense", "logits"], gradients=True) as queue:
        sinks = [TensorBoardSink(folder / "tensorboard" / "classifier")]
        outfeed = OutfeedCallback(queue, sinks=sinks, stop_on_nan=True, verbose=False)
        model.fit(digits.images, digits.labels, 64, EPOCHS, verbose=0, callbacks=[outfeed])
    return model, outfeed


def export(model: keras.Model, path: Path) -> Path:
    model.export(str(path), format="onnx", verbose=False)
    return path
