"""Watches every step cheaply, and keeps what a replay of the first one that fails will need."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from graph_logger.integrations.finiteness import non_finite, suspects
from graph_logger.recorder import compat
from graph_logger.recorder.device_errors import has_stopped_device
from graph_logger.recorder.inventory import Inventory
from graph_logger.recorder.module_hooks import loss_in
from graph_logger.recorder.own_pass import StepCall
from graph_logger.recorder.step_state import ModelState, cloned, kept_on_host, with_tensors

OVERFLOWS_BEFORE_REPLAY = 8
"""After this many skipped steps in a row, a replay tells a scaler's overflow from a real fault."""

_MAX_DEVICE_BYTES = 1 << 28
"""The copies of one step's micro-batches go to the host once they take this much of a device."""

_DDP_UNUSED = "Expected to have finished reduction in the prior iteration"


@dataclass
class Symptom:
    """What went wrong in a real step.

    Attributes:
        place: Where it showed. An "overflow" is in the gradients under a scaler, and "unused" is
            DDP's error over parameters that got no gradient.
        calls: The micro-batches that may be the cause, in order.
        tensors: The tensors that it showed in, with their kinds of non-finite value.
    """

    place: Literal["error", "unused", "loss", "gradients", "overflow", "buffers", "weights"]
    calls: list[StepCall]
    tensors: dict[str, frozenset[str]] = field(default_factory=dict)
    error: Exception | None = None


class Watch:
    """Reports symptoms to `examine`, until that returns True for one.

    The gradients are checked just before the update, while the weights are still those that the
    step used. On an accelerator all else is checked then too, so that it waits only once.
    """

    def __init__(self, model: nn.Module, examine: Callable[[Symptom], bool]) -> None:
        self.is_on = True
        self.running: StepCall | None = None
        self._model = model
        self._examine = examine
        self._inventory = Inventory(model)
        self._is_sharded = self._inventory.is_sharded
        self._calls: list[StepCall] = []
        self._previous: list[StepCall] = []
        self._is_checked = False
        self._device_bytes = 0
        self._losses: dict[StepCall, Tensor] = {}
        self._updated_by: StepCall | None = None
        self._without_gradient: list[str] = []
        self._overflows = 0
        # The tensors that are not finite from the start, such as a mask of -inf.
        self._exempt: set[str] = set()
        held = self._buffers() | self._weights()
        self._exempt.update(non_finite({name: held[name] for name in suspects(_each(held))}))

    def begin(self, call: StepCall) -> None:
        """A micro-batch is about to run. Keep copies of what it may change."""
        if call.trains and self._is_checked:
            self._previous = self._calls[-1:]
            self._calls = []
            self._is_checked = False
            self._device_bytes = 0
            self._inventory = Inventory(self._model)
        self.running = self.keep(call)
        if call.trains:
            self._calls.append(self.running)

    def keep(self, call: StepCall) -> StepCall:
        """The call with its own copy of the batch and of the model's small state."""
        if self._is_sharded:  # There will be no replay.
            return replace(call, args=(), kwargs={})
        args, kwargs = with_tensors((call.args, call.kwargs), self._copy)
        state = ModelState(self._inventory.modules.values())
        return replace(call, args=args, kwargs=kwargs, state=state)

    def add_result(self, result: Any) -> None:
        """The running micro-batch has returned this."""
        loss = torch.tensor(result) if isinstance(result, float) else loss_in(result)
        if loss is not None and self.running is not None and self.running.trains:
            self._losses[self.running] = loss.detach().clone()

    def before_update(self, wrapper: object, *, is_scaled: bool, is_inside: bool) -> None:
        """The gradients are complete. `is_inside` says that the step function is still running.

        `wrapper` is the model as the trainer calls it, which may be DDP.
        """
        if is_inside and self.running is not None:
            self.running.updates += 1
        gradients = {}
        self._without_gradient = []
        for name, parameter in self._parameters().items():
            if parameter.grad is not None:
                gradients[name] = parameter.grad
            elif parameter.requires_grad:
                self._without_gradient.append(name)
        self._is_checked = True
        # Ask DDP now. The other ranks are waiting, and the run may hang before DDP can raise.
        if error := compat.unfinished_reduction(wrapper):
            self.on_error(error)
        self._check(gradients, self._buffers(), is_scaled=is_scaled)

    def after_update(self) -> None:
        """The weights may have changed. An accelerator's are checked with the next gradients."""
        self._updated_by = self._calls[-1] if self._calls else None
        if all(parameter.is_cpu for parameter in self._inventory.parameters.values()):
            self._check({}, {})

    def finish(self) -> None:
        """The run has ended, so check what was left for later."""
        self._check({}, {})

    def on_error(self, error: Exception) -> None:
        """The running micro-batch, or the update after it, has raised."""
        if _DDP_UNUSED in str(error) and self._calls:
            # By itself DDP notices only in the next step, which may have begun.
            culprits = self._calls[-1:] if self._is_checked else self._previous or self._calls[-1:]
            unused = dict.fromkeys(self._without_gradient, frozenset[str]())
            self._report(Symptom("unused", culprits, unused, error))
        elif self.running is not None:
            self._report(Symptom("error", [self.running], error=error))
        # Between steps, a schedule may raise at the end of an epoch, and a GPU reports late.
        elif self._calls and (part_of_update(error) or has_stopped_device(error)):
            self._report(Symptom("error", self._calls[-1:], error=error))

    def _check(
        self, gradients: dict[str, Tensor], buffers: dict[str, Tensor], *, is_scaled: bool = False
    ) -> None:
        losses = self._losses
        self._losses = {}
        updated_by = self._updated_by
        self._updated_by = None
        weights = self._weights() if updated_by else {}
        groups: dict[object, Any] = {call: [loss] for call, loss in losses.items()}
        named = {"weights": weights, "gradients": gradients, "buffers": buffers}
        found = suspects(groups | {place: each.values() for place, each in named.items()})
        if gradients:
            self._overflows = self._overflows + 1 if is_scaled and "gradients" in found else 0

        # The causes come first: bad weights make a bad loss, and that makes bad gradients.
        if updated_by and "weights" in found and (bad := non_finite(weights)):
            self._report(Symptom("weights", [updated_by], bad))
        for call, loss in losses.items():
            if self.is_on and call in found and (bad := non_finite({"loss": loss})):
                earlier = self._calls[: self._calls.index(call)] if call in self._calls else []
                self._report(Symptom("loss", [*earlier, call], bad))
        if self.is_on and self._calls and "gradients" in found:
            is_due = self._overflows % OVERFLOWS_BEFORE_REPLAY == 0
            if is_due and (bad := non_finite(gradients)):
                self._report(Symptom("overflow" if is_scaled else "gradients", self._calls, bad))
        if self.is_on and self._calls and "buffers" in found and (bad := non_finite(buffers)):
            self._report(Symptom("buffers", self._calls, bad))
            self._exempt.update(bad)

    def _report(self, symptom: Symptom) -> None:
        if not self.is_on:
            return
        self.is_on = False  # The replay must not be watched itself.
        self.is_on = not self._examine(symptom)
        if not self.is_on:
            self.running = None
            self._calls = []
            self._previous = []

    def _parameters(self) -> dict[str, Tensor]:
        # FSDP1's inventory holds stand-ins with no values.
        held = self._inventory.parameters
        named = self._model.named_parameters() if self._inventory.flattened else held.items()
        return {name: parameter for name, parameter in named if not is_lazy(parameter)}

    def _weights(self) -> dict[str, Tensor]:
        trainable = (item for item in self._parameters().items() if item[1].requires_grad)
        return {name: parameter for name, parameter in trainable if name not in self._exempt}

    def _buffers(self) -> dict[str, Tensor]:
        return {
            f"{path}.{name}".removeprefix("."): buffer
            for path, module in self._inventory.modules.items()
            for name, buffer in compat.stored_members(module)[2].items()
            if buffer is not None and f"{path}.{name}".removeprefix(".") not in self._exempt
        }

    def _copy(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            self._device_bytes += tensor.numel() * tensor.element_size()
        if tensor.is_cpu or self._device_bytes <= _MAX_DEVICE_BYTES:
            return cloned(tensor)
        return kept_on_host(tensor)


def _each(tensors: dict[str, Tensor]) -> dict[str, list[Tensor]]:
    return {name: [tensor] for name, tensor in tensors.items()}


def part_of_update(error: Exception) -> str:
    """Such as "AdamW's step", if the clipping, an optimizer or a schedule raised the error."""
    part = ""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        owner = frame.f_locals.get("self")
        function = frame.f_code.co_name
        if isinstance(owner, Optimizer | LRScheduler):
            part = f"{type(owner).__name__}'s step"
        elif "clip_grad" in function or "gradient_clipping" in function:
            part = "the clipping of the gradients"
        elif "learning_rate" in function or "lr_scheduler" in function:
            part = "the schedule of the learning rate"
        elif "closure" in function:  # An optimizer runs the step itself in that.
            part = ""
    return part
