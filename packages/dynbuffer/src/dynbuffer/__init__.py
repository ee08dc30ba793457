"""PyTorch buffers whose shape is known only at run time."""

__version__ = "0.0.0"
