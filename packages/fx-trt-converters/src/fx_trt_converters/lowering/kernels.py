"""The kernels and the memory of an engine, which the builder logs even without a GPU."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..compat.library import ILayer, INetworkDefinition, trt

_KERNEL = re.compile(r"^Name: (.*?), LayerType: (\w+),.*?(?:Metadata: (.*))?$", re.MULTILINE)
_MEMORY = re.compile(r"^Total Activation Memory: (\d+)", re.MULTILINE)
_LATER_PROFILE = re.compile(r"_myl[1-9]\d*_\d+$|\[profile \d+\]")
_NO_KERNEL = ("shape_call", "signal", "wait", "NoOp", "Constant")
"""Steps of an engine that launch nothing on the GPU."""
_BETWEEN = ("CAST", "SHUFFLE", "IDENTITY", "QUANTIZE", "DEQUANTIZE", "SELECT")
"""Layers that may lie between an attention's softmax and its second product."""


@dataclass(frozen=True)
class Kernels:
    names: tuple[str, ...]
    """Of one call, in the first optimization profile."""
    activation_bytes: int
    """For the profile that needs most."""
    unfused_attention: tuple[str, ...]
    """The name of a layer in each attention that is more than one kernel."""


def mark_attention(definition: INetworkDefinition) -> list[str]:
    """Label a layer of each attention, so that the log says which kernels it became."""
    layers = [definition.get_layer(index) for index in range(definition.num_layers)]
    makers = {
        layer.get_output(index).name: layer
        for layer in layers
        for index in range(layer.num_outputs)
    }
    found = [layer for layer in layers if kind_of(layer) == "ATTENTION_OUTPUT"]
    for product in (layer for layer in layers if kind_of(layer) == "MATRIX_MULTIPLY"):
        source = makers.get(product.get_input(0).name)
        while source is not None and kind_of(source) in _BETWEEN:
            source = makers.get(source.get_input(2 if kind_of(source) == "SELECT" else 0).name)
        if source is not None and kind_of(source) == "SOFTMAX":
            found.append(source)
    names = {layer.name: layer for layer in found}
    for index, layer in enumerate(names.values()):
        layer.metadata = _label(index)
    return list(names)


def read_kernels(log: Sequence[str], attention: Sequence[str]) -> Kernels:
    """`log` is that of a build with detailed profiling, after `mark_attention`."""
    text = "\n".join(log)
    kernels = [
        (name, labels)
        for name, kind, labels in _KERNEL.findall(text)
        if kind not in _NO_KERNEL and not _LATER_PROFILE.search(name)
    ]
    fused = "".join(labels for name, labels in kernels if "mha" in name)
    built = "".join(labels for _, labels in kernels)
    unfused = (
        name
        for index, name in enumerate(attention)
        if _label(index) in built and _label(index) not in fused
    )
    memory = max(map(int, _MEMORY.findall(text)), default=0)
    return Kernels(tuple(name for name, _ in kernels), memory, tuple(unfused))


def _label(index: int) -> str:
    return f"[attention {index}]"


def kind_of(layer: ILayer) -> Any:
    return trt.ILayer.type.fget(layer).name
