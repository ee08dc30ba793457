"""Sees which parameters the real backward pass gives a gradient."""

from functools import partial

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle, unserializable_hook

from graph_logger.recorder.inventory import Inventory


class GradientReceipts:
    """Uses hooks, because `.grad` may be an earlier step's, or may have been cleared since.

    Attributes:
        backward_ran: A backward pass has run to its end since `watch`.
    """

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._received: dict[str, bool] = {}
        self._hooks: list[RemovableHandle] = []
        self.backward_ran = False

    def watch(self) -> None:
        """Call this before each backward pass, since parameters may be frozen in between."""
        for name, parameter in self._inventory.parameters.items():
            learns = parameter.requires_grad and not is_lazy(parameter) and parameter.is_leaf
            if learns and name not in self._received:
                self._received[name] = False
                hook = partial(self._receive, name)
                self._hooks.append(parameter.register_hook(unserializable_hook(hook)))

    def _receive(self, name: str, gradient: Tensor | None) -> None:
        self._received[name] |= gradient is not None

    def close(self) -> dict[str, bool]:
        """Whether each parameter got a gradient, for those of which that is known."""
        while self._hooks:
            self._hooks.pop().remove()
        if not self.backward_ran or self._inventory.flattened:
            return {}
        unknown = self._inventory.stood_in_for
        return {name: got for name, got in self._received.items() if got or name not in unknown}
