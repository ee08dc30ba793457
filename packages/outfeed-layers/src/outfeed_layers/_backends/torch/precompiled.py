"""Shows a tap the TorchScript, exported programs and CUDA graphs that run, and call no layer."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from outfeed_layers._backends.interface import Lookout
from outfeed_layers._compat import call_stack, torch_graphs
from outfeed_layers._compat.overrides import ClassPatch, listening

_open: list[Lookout] = []


def retracing_elsewhere(lookout: Lookout) -> AbstractContextManager[None]:
    return listening(lookout, _open, _patches())


def may_run(precompiled: Any, layers: list[Any]) -> bool:
    """A CUDA graph does not tell which memory it reads, so each may be the model's."""
    if isinstance(precompiled, torch.cuda.CUDAGraph):
        return True
    weights = [weight.value for weight in layers[0].weights]
    return not _memory_of(weights).isdisjoint(_memory_of(torch_graphs.tensors_in(precompiled)))


def may_train(precompiled: Any) -> bool:
    """The others' backward passes reach the hooks on the weights."""
    return isinstance(precompiled, torch.cuda.CUDAGraph)


def _memory_of(tensors: list[Any]) -> set[int]:
    plain = (each for each in tensors if type(each) in (torch.Tensor, torch.nn.Parameter))
    dense = (each for each in plain if each.layout == torch.strided)
    return {each.untyped_storage().data_ptr() for each in dense} - {0}


@functools.cache
def _patches() -> list[ClassPatch]:
    return [
        ClassPatch(owner, name, functools.partial(_reported, position))
        for owner, name, position in torch_graphs.RUNS
    ]


def _reported(position: int, call: Callable[..., Any]) -> Callable[..., Any]:
    def reported(*args: Any, **kwargs: Any) -> Any:
        # `torch.compile` runs graphs of its own, and leaves the tapped layers' hooks outside them.
        if not torch.compiler.is_compiling() and not call_stack.in_torch_compile():
            for lookout in list(_open):
                lookout.report(args[position])
        return call(*args, **kwargs)

    return reported
