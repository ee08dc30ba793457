"""Keeps the draws of a pass of our own out of the run's sequences of random numbers."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from graph_logger.recorder import compat
from graph_logger.recorder.private_generators import (
    has_private_copy,
    needs_private_generators,
    private_generators,
)


class GeneratorStates(NamedTuple):
    """The states of the global generators. `devices` has each accelerator's module and index."""

    cpu: Tensor
    python: Any
    numpy: Any
    devices: list[tuple[Any, int, Tensor]]

    @classmethod
    def now(cls) -> Self:
        """The present states. Taking them makes no device wait."""
        numpy_random = sys.modules.get("numpy.random")
        return cls(
            cpu=torch.get_rng_state(),
            python=random.getstate(),
            numpy=numpy_random and numpy_random.get_state(legacy=False),
            devices=[
                (backend, index, backend.get_rng_state(index))
                # Asking another accelerator for its state would start it.
                for backend in compat.accelerators_in_use()
                for index in range(backend.device_count())
            ],
        )

    def set_on_host(self) -> None:
        """Give these states to the generators of PyTorch's CPU, of Python and of NumPy."""
        torch.set_rng_state(self.cpu)
        random.setstate(self.python)
        if self.numpy is not None:
            sys.modules["numpy.random"].set_state(self.numpy)


@contextmanager
def generators_kept(start: GeneratorStates | None = None) -> Iterator[None]:
    """Let a block draw from `start`, or from the present states, without the run's noticing."""
    with ExitStack() as stack:
        present = stack.enter_context(host_generators_kept())
        if start is not None:
            start.set_on_host()
        # With private copies, the block may not draw on a device at all.
        if not has_private_copy(torch.default_generator):
            for backend, index, state in (start or present).devices:
                stack.enter_context(_device_lent(backend, index, state))
        yield


@contextmanager
def host_generators_kept() -> Iterator[GeneratorStates]:
    """The same for a block that draws on no accelerator. It gets the present states."""
    with private_generators() if needs_private_generators() else nullcontext():
        present = GeneratorStates.now()
        try:
            yield present
        finally:
            present.set_on_host()


@contextmanager
def _device_lent(backend: Any, index: int, state: Tensor) -> Iterator[None]:
    """Setting the state of a CUDA generator would also reseed the dropout inside cuDNN's RNNs."""
    before = backend.get_rng_state(index)
    with ExitStack() as stack:
        stack.callback(_put_back, backend, index, before)
        if backend is torch.cuda:
            generator = backend.default_generators[index]
            stack.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
            generator.graphsafe_set_state(torch.Generator(generator.device).set_state(state))
        else:
            backend.set_rng_state(state, index)
        yield


def _put_back(backend: Any, index: int, state: Tensor) -> None:
    # A CUDA graph draws from the state that it was captured with, even while that is swapped out.
    if not torch.equal(backend.get_rng_state(index), state):
        backend.set_rng_state(state, index)
