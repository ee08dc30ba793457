"""Build a TensorRT engine with fx-trt-converters, and check its numbers without a GPU."""

from pathlib import Path

import torch
from torch import Tensor, nn

import fx_trt_converters as fx_trt
from tools.demo.detector import ANY_BATCH


def build(model: nn.Module, images: Tensor, path: Path) -> float:
    """Write the engine, and return its network's largest error against PyTorch on `images`."""
    network = fx_trt.convert(model, (images[:64],), dynamic_shapes=ANY_BATCH)
    path.write_bytes(network.build())
    with torch.no_grad():
        return float((network.evaluate(images) - model(images)).abs().max())
