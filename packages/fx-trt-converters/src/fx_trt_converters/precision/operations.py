"""Which operations can run in half precision, and which of their operands are then cast."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ..compat.torch_internals import named_arguments, pytree, schema_of

ATTENTION = "scaled_dot_product_attention"
PRODUCTS = frozenset(
    f"""
    linear matmul mm bmm mv addmm baddbmm einsum convolution conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d {ATTENTION}
    """.split()
)
"""These gain from half precision, so they use it unless there is a reason not to."""
_BATCH_NORMS = frozenset(("batch_norm", "_native_batch_norm_legit_no_training"))
FOLLOWERS = _BATCH_NORMS | frozenset(
    """
    add sub mul div neg abs maximum minimum clamp where masked_fill relu relu6 leaky_relu hardtanh
    hardswish hardsigmoid gelu silu sigmoid tanh elu dropout max_pool1d max_pool2d max_pool3d
    avg_pool1d avg_pool2d avg_pool3d upsample_nearest2d upsample_bilinear2d view _unsafe_view
    reshape permute transpose t flatten unflatten squeeze unsqueeze expand repeat contiguous clone
    alias detach slice select narrow split split_with_sizes chunk unbind cat stack roll flip pad
    constant_pad_nd pixel_shuffle
    """.split()  # noqa: SIM905
)
"""These stay in half precision if their operands already are, which saves casts."""
_ROW_NORMS = frozenset(("layer_norm", "rms_norm"))
ON_REQUEST = _ROW_NORMS | frozenset(("softmax", "_softmax", "group_norm", "instance_norm", "mean"))
"""These sum many values, so they use half precision only in modules that are pinned to it."""


def kind_of(node: Node) -> str:
    """The name of a node's ATen operator, without its overload; '' for other nodes."""
    schema = schema_of(node.target)
    return str(schema.name).removeprefix("aten::") if schema is not None else ""


def is_float32(node: Node) -> bool:
    leaves = pytree.tree_leaves(node.meta.get("val"))
    return bool(leaves) and all(getattr(x, "dtype", None) == torch.float32 for x in leaves)


def is_same_type_cast(node: Node) -> bool:
    """As `x.to(torch.float32)` is in a float32 model. Later readers of `x` read its result."""
    is_cast = kind_of(node) in ("to", "type_as")
    return is_cast and is_float32(node) and is_float32(node.all_input_nodes[0])


def is_follower(node: Node) -> bool:
    """A norm follows where it is on a residual connection, which would otherwise be in float32.

    It takes its statistics in float32 all the same.
    """
    if kind_of(node) in _ROW_NORMS:
        return _is_added(node)
    return kind_of(node) in FOLLOWERS or is_same_type_cast(node)


def _is_added(node: Node) -> bool:
    return any(
        kind_of(user) == "add" or (kind_of(user) in ("dropout", "alias") and _is_added(user))
        for user in node.users
    )


def is_eligible(node: Node) -> bool:
    if is_same_type_cast(node):
        return True
    known = kind_of(node) in PRODUCTS | FOLLOWERS | ON_REQUEST | {"embedding"}
    rounds = node.kwargs.get("rounding_mode") is not None
    names_a_type = any(isinstance(x, torch.dtype) for x in (*node.args, *node.kwargs.values()))
    return known and not rounds and not names_a_type and is_float32(node)


def operands_of(node: Node) -> list[Node]:
    """The inputs to cast.

    Batch normalisation combines its statistics first, in float32. Attention narrows its own mask.
    """
    if node.target is operator.getitem:
        return []
    if kind_of(node) == ATTENTION:
        return [source for source in node.all_input_nodes if source in node.args[:3]]
    only_first = kind_of(node) in _BATCH_NORMS or is_same_type_cast(node)
    sources = node.all_input_nodes[: 1 if only_first else None]
    return [source for source in sources if is_float32(source)]


@dataclass(frozen=True)
class Weights:
    """The operands of a linear layer or a convolution whose weights are constant."""

    source: Node
    matrix: torch.Tensor
    """Output channels first, then input channels, then the axes of a convolution's kernel."""
    bias: torch.Tensor | None
    groups: int = 1

    @property
    def is_linear(self) -> bool:
        return self.matrix.dim() == 2


def weights_of(node: Node, constants: Mapping[Node, Any]) -> Weights | None:
    """None for any other node. `constants` has the values of the node's constant operands."""
    kind = kind_of(node)
    if kind not in PRODUCTS or not is_eligible(node):
        return None
    given = named_arguments(node.target, node.args, dict(node.kwargs))
    if kind in ("linear", "conv1d", "conv2d", "conv3d") or given.get("transposed") is False:
        source, weight, bias = given["input"], given["weight"], given["bias"]
    elif kind == "addmm" and given["alpha"] == given["beta"] == 1:
        source, weight, bias = given["mat1"], given["mat2"], given["self"]
    elif kind in ("mm", "matmul"):
        source, weight, bias = *given.values(), None
    else:
        return None
    if source in constants or weight not in constants or (bias and bias not in constants):
        return None
    matrix = constants[weight]
    offsets = bias and constants[bias]
    if matrix.numel() == 0 or (matrix.dim() != 2 and "groups" not in given):
        return None
    matrix = matrix if "weight" in given else matrix.T
    if offsets is not None and offsets.shape != matrix.shape[:1]:
        return None
    return Weights(source, matrix, offsets, given.get("groups", 1))


def with_weights(node: Node, weights: Weights) -> tuple[Any, tuple[Any, ...]]:
    """The product as `function(x, matrix, bias, *settings)`: the function and the settings."""
    if weights.is_linear:
        return torch.ops.aten.linear.default, ()
    given = named_arguments(node.target, node.args, dict(node.kwargs))
    return node.target, tuple(given.values())[3:]


def peak(values: Any) -> float:
    """The largest finite magnitude among tensors and numbers."""
    found = [0.0]
    for leaf in pytree.tree_leaves(values):
        if isinstance(leaf, float | int):
            leaf = torch.tensor(float(leaf), dtype=torch.float64)
        if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel():
            low, high = map(float, leaf.detach().aminmax())
            if not math.isfinite(high - low):
                low, high = map(float, leaf.detach().nan_to_num(0, 0, 0).aminmax())
            found.append(max(-low, high))
    return max(found)


def attention_peak(args: Any, kwargs: Any) -> float:
    """Of an attention's operands and its scores. Its converter makes any mask fit."""
    query, key, value = (x.detach() for x in args[:3])
    if kwargs.get("enable_gqa"):
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scale = kwargs.get("scale") or query.shape[-1] ** -0.5
    return peak([query, key, value, (query * scale) @ key.mT])
