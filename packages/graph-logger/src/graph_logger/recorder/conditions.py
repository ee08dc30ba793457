"""What decides the result of a pass besides the model: generators, grad mode and autocast."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from graph_logger.recorder import compat
from graph_logger.recorder.generators import GeneratorStates, generators_kept


@dataclass(frozen=True)
class Conditions:
    """The conditions at one moment. Taking them makes no device wait."""

    generators: GeneratorStates
    grad_enabled: bool
    inference_mode: bool
    autocast: dict[str, torch.dtype | None]

    @classmethod
    def now(cls) -> "Conditions":
        """The present conditions."""
        backends = compat.accelerators_in_use()
        devices = ["cpu", *(backend.__name__.rpartition(".")[2] for backend in backends)]
        return cls(
            generators=GeneratorStates.now(),
            grad_enabled=torch.is_grad_enabled() or compat.in_custom_function(),
            inference_mode=torch.is_inference_mode_enabled(),
            autocast={
                name: torch.get_autocast_dtype(name) if torch.is_autocast_enabled(name) else None
                for name in filter(torch.amp.is_autocast_available, devices)
            },
        )

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Run a block under these conditions, and then go back to the present ones."""
        with ExitStack() as stack:
            stack.enter_context(generators_kept(self.generators))
            stack.enter_context(torch.inference_mode(self.inference_mode))
            stack.enter_context(torch.set_grad_enabled(self.grad_enabled))
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            yield
