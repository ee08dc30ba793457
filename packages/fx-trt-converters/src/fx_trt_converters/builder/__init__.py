"""Adds layers to a TensorRT network with PyTorch's rules for broadcasting and sizes."""
