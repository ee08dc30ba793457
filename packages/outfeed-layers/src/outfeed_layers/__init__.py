"""Activations and gradients from inside Keras's compiled training step."""

__version__ = "0.0.0"
