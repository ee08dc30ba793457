"""scikit-learn's 1,797 handwritten digits (E. Alpaydin and C. Kaynak, UCI), split once."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


@dataclass(frozen=True)
class Digits:
    images: NDArray[np.float32]  # (count, 8, 8), from 0 to 1
    labels: NDArray[np.int64]

    def without(self, digit: int) -> "Digits":
        keep = self.labels != digit
        return Digits(self.images[keep], self.labels[keep])


def load() -> tuple[Digits, Digits]:
    """Return the training set, and the test set that only the final figures come from."""
    data = load_digits()
    images, labels = (data.images / 16).astype(np.float32), data.target.astype(np.int64)
    train, test = train_test_split(
        np.arange(len(labels)), test_size=0.3, stratify=labels, random_state=0
    )
    return Digits(images[train], labels[train]), Digits(images[test], labels[test])
