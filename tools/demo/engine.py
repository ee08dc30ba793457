"""Build an FP16 TensorRT engine with fx-trt-converters, and check its numbers without a GPU."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

import fx_trt_converters as fx_trt
from tools.demo.detector import ANY_BATCH


class Engine(NamedTuple):
    report: fx_trt.Report
    error: float  # The largest difference from PyTorch's float32, as a share of the output's peak.


def build(model: nn.Module, samples: Tensor, images: Tensor, path: Path) -> Engine:
    """Write the engine and its report. The `samples` choose the precision; `images` test it."""
    example = (samples[:8],)
    data = [(batch,) for batch in samples.split(64)]
    network = fx_trt.convert(model, example, ANY_BATCH, precision="fp16", data=data, verify="full")
    assert network.report is not None
    path.with_suffix(".txt").write_text(f"{network.report}\n", encoding="utf-8")
    path.write_bytes(network.build())
    with torch.no_grad():
        expected = model(images)
        error = (network.evaluate(images) - expected).abs().max() / expected.abs().max()
    return Engine(network.report, float(error))
