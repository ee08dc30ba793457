"""The fastest INT8 ONNX model that meets your accuracy target."""

__version__ = "0.0.0"
