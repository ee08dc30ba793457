"""Keeps TensorRT-RTX 1.7 from crashing on scaled queries or keys that are also used elsewhere.

Its builder moves the scaling into the attention, and the other user loses its input. It first
merges layers that are alike, so it is enough that one tensor is scaled for two operands.
"""

from __future__ import annotations

import collections
from typing import Any

from ..builder.net import Net
from ..compat.library import ITensor, trt
from .kernels import kind_of

_PASSING = ("ACTIVATION", "CAST", "IDENTITY", "SHUFFLE")
"""Layers that the builder may drop or merge."""


def hide_shared_scaling(net: Net) -> None:
    """Negate the queries and the keys of such an attention, which changes no score."""
    definition = net.definition
    layers = [definition.get_layer(index) for index in range(definition.num_layers)]
    attentions = [layer for layer in layers if kind_of(layer) == "ATTENTION_INPUT"]
    if not attentions:
        return
    makers = {layer.get_output(0).name: layer for layer in layers if layer.num_outputs}
    readers = (layer for layer in layers if kind_of(layer) != "SHAPE")
    read = [layer.get_input(index) for layer in readers for index in range(layer.num_inputs)]
    read += map(definition.get_output, range(definition.num_outputs))
    uses = collections.Counter(tensor.name for tensor in read if tensor is not None)
    chains = [
        (attention, *_scaled_from(attention.get_input(index), makers))
        for attention in attentions
        for index in (0, 1)
    ]
    origins = collections.Counter(origin for _, origin, scaled in chains if scaled)
    affected = {
        attention.name: attention
        for attention, origin, scaled in chains
        if any(origins[origin] > 1 or uses[name] > 1 for name in scaled)
    }
    for attention in affected.values():
        for index in (0, 1):
            negation = net.add("unary", attention.get_input(index), trt.UnaryOperation.NEG)
            attention.set_input(index, negation.get_output(0))


def _scaled_from(tensor: ITensor, makers: dict[str, Any]) -> tuple[str, list[str]]:
    """The name of the tensor that this one comes from, and of those since the first scaling."""
    passed: list[str] = []
    scaled: list[str] = []
    while (layer := makers.get(tensor.name)) is not None:
        passed.append(tensor.name)
        if kind_of(layer) in _PASSING:
            tensor = layer.get_input(0)
        elif (operand := _unscaled(layer)) is not None:
            tensor, scaled = operand, list(passed)
        else:
            break
    return tensor.name, scaled


def _unscaled(layer: Any) -> ITensor | None:
    """The other operand, if the layer combines it with a single number."""
    operands = map(layer.get_input, (0, 1)) if kind_of(layer) == "ELEMENTWISE" else ()
    larger = [tensor for tensor in operands if any(size != 1 for size in tensor.shape)]
    return larger[0] if len(larger) == 1 else None
