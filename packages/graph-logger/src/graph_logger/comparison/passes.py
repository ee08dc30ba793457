"""Runs the models of a comparison, and keeps what each op gave or how far rounding can move it."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from graph_logger.comparison.changes import pair_nodes
from graph_logger.graph import Graph
from graph_logger.recorder import compat
from graph_logger.recorder.own_pass import capture_call
from graph_logger.recorder.process_settings import without_tf32
from graph_logger.recorder.step_state import cloned, with_tensors
from graph_logger.recorder.steps import Step
from graph_logger.recorder.tracer import Observer
from graph_logger.recorder.values import readable

_EXACT = """clone contiguous cat stack concat pad getitem index_select gather where masked_fill
repeat repeat_interleave tile reshape flatten flip roll tril triu relu neg abs max min amax amin
clamp round floor ceil sign one_hot setitem copy_"""
_EXACT_OPS = frozenset(_EXACT.split())
"""The ops that only move or select values, and so do not round."""

_PERIOD = 65_537
"""The length of the noise. A prime keeps it from lining up with the rows of a tensor."""


@dataclass(eq=False)
class Value:
    """One output of a node, with the masks and other extremes taken out of its numbers.

    Attributes:
        numbers: The values, with zero in place of the extremes.
        extremes: Which elements are NaN (2), or infinite or at the end of their dtype (±1).
        size: The Euclidean norm of the numbers.
        noise: The farthest that it moved in a pass with disturbed rounding.
    """

    numbers: Tensor
    extremes: Tensor | None
    size: float
    noise: float = 0.0

    @classmethod
    def of(cls, tensor: Tensor) -> "Value | None":
        """A copy of the tensor's values, or None if it has none to read."""
        if "sparse" in str(tensor.layout):
            tensor = tensor.detach().to_dense()
        values = readable(tensor)
        if values is None:
            return None
        values = values.detach()
        if values.is_quantized:
            values = values.dequantize()
        elif values.is_complex():
            values = torch.view_as_real(values.resolve_conj())
        is_float = values.is_floating_point()
        # Masks are filled with the least number of their dtype, or with something like -1e9.
        limit = min(torch.finfo(values.dtype).max / 2, 9e8) if is_float else math.inf
        wide = torch.float64 if values.dtype == torch.float64 else torch.float32
        numbers = values.to(wide, copy=True, memory_format=torch.contiguous_format)
        extremes = None
        size = float(torch.linalg.vector_norm(numbers))
        if not size < limit:
            signs = numbers.sign() * ((numbers <= -limit) | numbers.isinf())
            marks = torch.where(numbers.isnan(), 2, signs).to(torch.int8)
            if marks.any():
                extremes = marks
                numbers.masked_fill_(marks != 0, 0)
            size = float(torch.linalg.vector_norm(numbers, dtype=torch.float64))
        return cls(numbers, extremes, size)

    @cached_property
    def mass(self) -> float:
        """The sum of the magnitudes. With `size`, it rules out most pairs at little cost."""
        return float(self.numbers.abs().sum())

    def distance(self, other: "Value", order: tuple[int, ...] | None = None) -> float:
        """The norm of the difference from a value of as many elements, with its axes in `order`."""

        def aligned(tensor: Tensor) -> Tensor:
            tensor = tensor if order is None else tensor.squeeze().permute(order)
            return tensor.reshape(self.numbers.shape).to(self.numbers.device)

        if self.extremes is None or other.extremes is None:
            if self.extremes is not other.extremes:
                return math.inf
        elif not torch.equal(self.extremes, aligned(other.extremes)):
            return math.inf
        return float(torch.linalg.vector_norm(self.numbers - aligned(other.numbers)))


@dataclass
class Pass:
    """A model's graph, and by node id the values of the node's outputs.

    Attributes:
        epsilon: The spacing of the coarsest float that the pass computed with.
    """

    graph: Graph
    values: list[list[Value | None]]
    epsilon: float


class _Keeper:
    def __init__(self) -> None:
        self.values: dict[Step, list[Value | None]] = {}
        self.epsilon = 0.0

    def on_op(self, step: Step, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self.values[step] = [Value.of(tensor) for tensor in outputs]
        for tensor in outputs:
            if tensor.is_floating_point():
                self.epsilon = max(self.epsilon, torch.finfo(tensor.dtype).eps)

    def on_value(self, step: Step, tensor: Tensor) -> None:
        self.on_op(step, [], [tensor])


def _capture(
    model: nn.Module, args: Any, kwargs: Any, observer: Observer
) -> tuple[Graph, list[Step]]:
    """cuDNN uses TF32 by default, whose rounding would hide all that float16's does."""
    with without_tf32() if torch.cuda in compat.accelerators_in_use() else nullcontext():
        return capture_call(model, args, kwargs, observer=observer)


def run(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Pass:
    """One pass that changes nothing."""
    keeper = _Keeper()
    graph, steps = _capture(model, args, kwargs, keeper)
    return Pass(graph, [keeper.values.get(step, []) for step in steps], keeper.epsilon)


def inputs_for(model: nn.Module, other: nn.Module, inputs: Any) -> Any:
    """The inputs, moved from the other model's device and float dtype to this one's."""
    (dtype, device), (other_dtype, other_device) = _home(model), _home(other)

    def moved(tensor: Tensor) -> Tensor:
        if dtype and tensor.dtype == other_dtype:
            tensor = tensor.to(dtype)
        return tensor.to(device) if device and tensor.device == other_device else tensor

    return with_tensors(inputs, moved)


def _home(model: nn.Module) -> tuple[torch.dtype | None, torch.device | None]:
    first = next((each for each in model.parameters() if each.is_floating_point()), None)
    return (None, None) if first is None else (first.dtype, first.device)


class _Disturber:
    """Rounds each op's result a little differently, and notes how far the values then move."""

    def __init__(self, amplitude: float, seed: int) -> None:
        self._amplitude = amplitude
        generator = torch.Generator().manual_seed(seed)
        # The noise is repeated, so that a slice from any offset holds a whole period.
        self._noise = (torch.rand(_PERIOD, generator=generator, device="cpu") * 2 - 1).repeat(2)
        self._offset = 0
        self.values: dict[Step, list[Value | None]] = {}

    def on_op(self, step: Step, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        given = set(map(compat.storage_id, inputs))
        for tensor in outputs if inputs and step.op.removesuffix("_") not in _EXACT_OPS else ():
            if compat.storage_id(tensor) not in given or step.op.endswith("_"):
                self.disturb(tensor)
        self.values[step] = [Value.of(tensor) for tensor in outputs]

    def on_value(self, step: Step, tensor: Tensor) -> None:
        self.values[step] = [Value.of(tensor)]

    def disturb(self, tensor: Tensor) -> Tensor:
        """Move each element by up to the amplitude, in place."""
        values = readable(tensor)
        if values is None or not values.is_floating_point() or 0 in values.stride():
            return tensor
        if values.element_size() == 1 or torch.equal(values, values.round()):
            return tensor  # Whole numbers, such as positions and masks, are exact.
        self._offset = (self._offset + 7919) % _PERIOD
        count = values.numel()
        noise = self._noise[self._offset : self._offset + min(count, _PERIOD)]
        if count > _PERIOD:
            noise = noise.repeat(count // _PERIOD + 1)[:count]
        noise = noise.view(values.shape).to(values.device)
        values.data.mul_(
            1 + self._amplitude * noise.to(torch.promote_types(values.dtype, noise.dtype))
        )
        return tensor


def add_noise(clean: Pass, model: nn.Module, inputs: Any, amplitude: float, seed: int) -> None:
    """Run the model again with other rounding, and raise each value's `noise` to what it moved."""
    disturber = _Disturber(amplitude, seed)
    args, kwargs = with_tensors(inputs, lambda tensor: disturber.disturb(cloned(tensor)))
    graph, steps = _capture(model, args, kwargs, disturber)
    pairs = pair_nodes(clean.graph, graph, shapes=True)
    last_share = amplitude
    for node, values in enumerate(clean.values):
        moved = disturber.values.get(steps[pairs[node]], []) if node in pairs else []
        for position, value in enumerate(values):
            if value is None:
                continue
            other = moved[position] if position < len(moved) else None
            if other is not None and other.numbers.shape == value.numbers.shape:
                noise = value.distance(other)
                if value.size and 0 < noise < math.inf:
                    last_share = noise / value.size
            else:  # The noise changed a choice, such as which expert a token goes to.
                noise = last_share * value.size
            value.noise = max(value.noise, noise)
