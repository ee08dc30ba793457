"""PyTorch to a TensorRT engine, built and checked without a GPU."""

__version__ = "0.0.0"
