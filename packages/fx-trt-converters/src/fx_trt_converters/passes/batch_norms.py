"""Folds each batch normalisation into the convolution before it.

TensorRT-RTX would run the two as they are, with a kernel that needs more memory.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from .. import registry
from ..compat.torch_internals import named_arguments

aten = torch.ops.aten
_CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d)
_NORMS = (aten.batch_norm.default, aten._native_batch_norm_legit_no_training.default)


def fold_batch_norms(graph: Graph, constants: dict[Node, Any]) -> None:
    """The normalisation stays as an alias, so that its module can still be named."""
    for norm in [node for node in graph.nodes if node.target in _NORMS]:
        conv = norm.all_input_nodes[0]
        results = [norm] if norm.target is aten.batch_norm.default else list(norm.users)
        if getattr(conv.target, "overloadpacket", None) not in _CONVOLUTIONS or len(conv.users) > 1:
            continue
        if any(node.target is operator.getitem and node.args[1] != 0 for node in results):
            continue
        given = named_arguments(conv.target, conv.args, dict(conv.kwargs))
        folded = _folded(conv, given, norm, constants)
        if folded is None:
            continue
        with graph.inserting_before(conv):
            for role, value in zip(("weight", "bias"), folded, strict=True):
                given[role] = graph.create_node("get_attr", f"{conv.name}_{role}")
                given[role].target = given[role].name  # The node's name is unique.
                given[role].meta["val"] = value.to("meta")
                constants[given[role]] = value
        conv.args = tuple(given.values())
        conv.kwargs = {}
        for node in results:
            node.target = aten.alias.default
            node.args = (conv,)
            node.kwargs = {}
        if norm not in results:
            graph.erase_node(norm)
    for node in [node for node in constants if not node.users]:
        del constants[node]
        graph.erase_node(node)


def _folded(
    conv: Node, given: dict[str, Any], norm: Node, constants: dict[Node, Any]
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The convolution's new weight and bias, or None if the two must stay apart."""
    settings = named_arguments(norm.target, norm.args, dict(norm.kwargs))
    operands = [given["weight"], given["bias"]]
    operands += [settings[name] for name in ("weight", "bias", "running_mean", "running_var")]
    is_constant = all(x is None or type(constants.get(x)) is torch.Tensor for x in operands)
    has_converter = any(registry.for_operator(node.target) for node in (conv, norm))
    if not is_constant or has_converter or settings.get("training"):
        return None
    weight, bias, gain, shift, mean, variance = map(constants.get, operands)
    assert weight is not None
    assert mean is not None
    assert variance is not None
    if conv.meta["val"].dim() != weight.dim():  # Without a batch, axis 1 is not the channels.
        return None
    scale = (variance.double() + settings["eps"]).rsqrt() * (1 if gain is None else gain)
    offset = ((0 if bias is None else bias) - mean.double()) * scale
    offset = (offset if shift is None else offset + shift).to(weight.dtype)
    scale = scale.to(torch.promote_types(weight.dtype, torch.float32))
    scaled = (weight * scale.reshape(-1, *[1] * (weight.dim() - 1))).to(weight.dtype)
    return (
        (scaled, offset)
        if scaled.sum(dtype=scale.dtype).isfinite() and offset.isfinite().all()
        else None
    )
