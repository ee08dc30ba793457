"""The recorder's working notes. They hold no tensor, so no activation outlives its use."""

from typing import Any
from weakref import ReferenceType

import torch
from torch import Tensor

from graph_logger.recorder.sites import Site

Link = tuple[int, int, str]
"""An incoming edge: the source step, which of its outputs, and the kind of edge."""

Spec = tuple[tuple[Any, ...], torch.dtype]
"""A tensor's shape and dtype."""

Value = tuple[ReferenceType[Tensor], tuple[Link, ...], tuple[Any, ...], int, str | None]
"""What is known of a live tensor: a weak reference to it, the links that a reader gets, its shape,
the last step that those links account for, and its name if it is a parameter."""


class Step:
    """A node in the making. The class attributes are the defaults, so few need setting."""

    name = ""
    parameters: tuple[str, ...] = ()
    keywords: dict[str, Any] | None = None
    # The numbers that autograd gave to its nodes during the op, the second excluded.
    autograd_span = (0, 0)
    detached = False
    chore = False
    # Inside a custom autograd function, whose own `backward` decides where gradients go.
    shielded = False
    # It writes to a parameter or buffer, as a moving average does.
    updates_state = False
    # An output that gradients start from.
    is_loss = False
    # An `nn.Parameter` that is not among the model's parameters.
    unregistered = False

    def __init__(self, kind: str, op: str, call: int | None, site: Site | None = None) -> None:
        self.kind = kind
        self.op = op
        self.call = call
        self.site = site
        self.links: list[Link] = []
        self.input_shapes: list[tuple[Any, ...]] = []
        self.arguments: list[Any] = []
        self.outputs: list[Spec] = []


def shape_of(tensor: Tensor) -> tuple[Any, ...]:
    """The tensor's shape, with None for the sizes that it does not have."""
    try:
        return tensor.shape
    except RuntimeError:
        if tensor.is_nested:
            return (tensor.size(0), *[None] * (tensor.dim() - 1))
        return (None,)
