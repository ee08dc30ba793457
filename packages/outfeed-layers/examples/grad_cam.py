"""Show which pixels make a small conv net call a digit an 8, with Grad-CAM."""

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits

from outfeed_layers import probe

digits = load_digits()
images, labels = digits.images[..., None] / 16, digits.target

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        layers.Conv2D(16, 3, padding="same", activation="relu"),
        layers.Conv2D(32, 3, padding="same", activation="relu", name="features"),
        layers.GlobalAveragePooling2D(),
        layers.Dense(10),
    ]
)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(0.02), loss)
model.fit(images, labels, 64, epochs=8, verbose=0)

eight = images[labels == 8][:1]
record = probe(model, eight, filters="features", score=lambda logits: logits[:, 8])
weights = record["features_grad"].mean(axis=(1, 2), keepdims=True)
heat = np.maximum((weights * record["features"]).sum(axis=-1), 0)


def drawn(row: np.ndarray) -> str:
    return "".join(2 * " .:-=+*#%@"[round(9 * value)] for value in row)


print(f"{'the digit':20}the evidence for an 8")
for pixels, evidence in zip(eight[0, ..., 0], heat[0] / (heat.max() or 1), strict=True):
    print(f"{drawn(pixels):20}{drawn(evidence)}")
