"""Computes a TensorRT network on the CPU, layer by layer, as NVIDIA documents each.

Nothing here knows of FX graphs or of the converters: the network itself is the only input.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from .reading import read as _read
from .running import run as _run

__all__ = ["evaluate"]


def evaluate(definition: Any, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The outputs of an `INetworkDefinition` by name, for tensors or arrays by input name.

    Raises `NotImplementedError` on a layer, mode or type that it does not know, and `InputError`
    on inputs that the network cannot take. If a parser made the network, keep the parser alive:
    it owns the weights.
    """
    return _run(_read(definition), inputs)
