"""Breaks one operation without a converter into simpler ones, by PyTorch's own definition.

`run_decompositions()` would trace the whole model again, which costs more than exporting it.
"""

from __future__ import annotations

import logging
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ..errors import UnsupportedError
from ..torch_internals import decomposition_of, is_composite, trace_call
from ..tracing.profile import Profile
from ..tracing.source import name_of
from .folding import is_random

_NO_CONVERTER = "It has no converter. `@tensorrt_converter` registers one."
_log = logging.getLogger(__name__)


def decompose(node: Node, profile: Profile) -> GraphModule:
    """A graph with a placeholder for each of the node's input nodes."""
    if is_random(node.target) and not is_composite(node.target):
        raise UnsupportedError("It draws random numbers, which would not be PyTorch's.")
    if name_of(node.target) in ("cond", "while_loop"):
        raise UnsupportedError(
            "Control flow that depends on data does not convert. Use `torch.where`."
        )
    definition = decomposition_of(node.target)
    if definition is None:
        raise UnsupportedError(_NO_CONVERTER)
    sources = node.all_input_nodes

    def call(*operands: Any) -> Any:
        given = dict(zip(sources, operands, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        on_cpu = {k: torch.device("cpu") if k == "device" else v for k, v in kwargs.items()}
        return definition(*args, **on_cpu)

    try:
        module, conditions = trace_call(call, [source.meta["val"] for source in sources])
    except Exception as error:
        _log.debug("PyTorch could not decompose %s", node.target, exc_info=True)
        raise UnsupportedError(_NO_CONVERTER) from error
    if any(step.target is node.target for step in module.graph.nodes):
        raise UnsupportedError(_NO_CONVERTER)
    if not profile.holds(conditions):
        raise UnsupportedError(
            "It converts only for fixed sizes: PyTorch's definition of it is not the same "
            "across the dynamic range."
        )
    module.graph.eliminate_dead_code(lambda step: step.op in ("placeholder", "output"))
    return module
