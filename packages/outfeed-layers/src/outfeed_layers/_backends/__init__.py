"""The adapter for the backend that Keras runs on. Only that one is imported.

A backend is a folder with `tensors.py` and `steps.py`, as `interface.py` describes them.
"""

import importlib
from typing import cast

import keras

from outfeed_layers._backends.interface import Steps, Tensors

_NAME = keras.backend.backend()
if _NAME not in ("tensorflow", "jax", "torch"):
    raise ImportError(
        f"outfeed-layers does not run on Keras's {_NAME!r} backend. "
        "Set KERAS_BACKEND to 'tensorflow', 'jax' or 'torch'."
    )

tensors = cast(Tensors, importlib.import_module(f"{__name__}.{_NAME}.tensors"))
steps = cast(Steps, importlib.import_module(f"{__name__}.{_NAME}.steps"))
