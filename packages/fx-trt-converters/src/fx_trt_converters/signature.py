"""What a converted model takes and returns, and the check of real inputs against it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .errors import InputError
from .torch_internals import pytree


@dataclass(frozen=True)
class Extent:
    """The sizes that an axis may have: its part of the optimization profile."""

    low: int
    optimum: int
    high: int
    symbol: str = ""
    """Axes with the same symbol vary together: each is `symbol * factor + offset`."""
    factor: int = 1
    offset: int = 0


@dataclass(frozen=True)
class Grid:
    """The quantization of a tensor that the model takes or returns. Engines see its real values."""

    scale: float
    zero_point: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Grid:
        if tensor.qscheme() != torch.per_tensor_affine:
            raise InputError("A quantized input needs one scale for the whole tensor.")
        return cls(tensor.q_scale(), tensor.q_zero_point(), tensor.dtype)


@dataclass(frozen=True)
class TensorInput:
    name: str
    dtype: torch.dtype
    extents: tuple[Extent, ...]
    grid: Grid | None = None
    contiguous: bool = False
    """Whether it must be contiguous, because the result depends on its layout in memory."""


@dataclass(frozen=True)
class Fixed:
    """An argument or result that is no tensor. Tracing made it a constant."""

    name: str
    value: Any


@dataclass(frozen=True)
class TensorOutput:
    name: str
    grid: Grid | None = None
    is_number: bool = False
    """Whether the model returns a size, which the engine gives as a scalar tensor."""


@dataclass(frozen=True)
class Signature:
    input_tree: Any
    inputs: tuple[TensorInput | Fixed, ...]
    output_tree: Any
    outputs: tuple[TensorOutput | Fixed, ...]

    def flatten(self, arguments: tuple[Any, ...]) -> list[torch.Tensor]:
        """The tensors among the arguments, once all are checked."""
        leaves = leaves_of(self.input_tree, arguments)
        tensors = []
        for expected, given in zip(self.inputs, leaves, strict=True):
            if isinstance(expected, TensorInput):
                tensors.append(_real_values(expected, given))
            elif isinstance(given, torch.Tensor) or given != expected.value:
                raise InputError(
                    f"Argument '{expected.name}' was fixed at {expected.value!r} on conversion, "
                    f"but is {given!r}. Convert again with the new value, or make it a tensor."
                )
        check_tensors([i for i in self.inputs if isinstance(i, TensorInput)], tensors)
        return tensors

    def unflatten(self, tensors: Sequence[Any]) -> Any:
        """The results in the structure that the model returns."""
        remaining = iter(tensors)
        leaves = [
            output.value if isinstance(output, Fixed) else _restored(output, next(remaining))
            for output in self.outputs
        ]
        return pytree.tree_unflatten(leaves, self.output_tree)


def leaves_of(tree: Any, arguments: tuple[Any, ...]) -> list[Any]:
    if len(arguments) != tree.num_children:
        raise InputError(f"The model takes {tree.num_children} inputs, but got {len(arguments)}.")
    try:
        return list(tree.flatten_up_to(arguments))
    except ValueError as error:
        raise InputError(f"The inputs are not nested as the examples were: {error}") from None


def _real_values(expected: TensorInput, given: Any) -> torch.Tensor:
    if not isinstance(given, torch.Tensor):
        raise InputError(f"Input '{expected.name}' must be a tensor, not {type(given).__name__}.")
    grid = Grid.of(given) if given.is_quantized else None
    if grid != expected.grid:
        raise InputError(
            f"Input '{expected.name}' must have the quantization of the example "
            f"({expected.grid}), but has {grid}."
        )
    if expected.contiguous and (not given.is_contiguous() or given.storage_offset()):
        raise InputError(
            f"Input '{expected.name}' must be contiguous and start its storage, because the model "
            f"reads memory (`as_strided`, `resize_`). It has strides {given.stride()} and offset "
            f"{given.storage_offset()}. Pass `x.clone(memory_format=torch.contiguous_format)`."
        )
    return given.dequantize() if given.is_quantized else given


def _restored(output: TensorOutput, value: Any) -> Any:
    if output.grid is not None:
        grid = output.grid
        return torch.quantize_per_tensor(value, grid.scale, grid.zero_point, grid.dtype)
    return value.item() if output.is_number and isinstance(value, torch.Tensor) else value


def check_tensors(expected: Sequence[TensorInput], tensors: Sequence[torch.Tensor]) -> None:
    """Raise `InputError` unless the tensors lie within the optimization profile."""
    symbols: dict[str, tuple[int, str]] = {}
    for spec, tensor in zip(expected, tensors, strict=True):
        if tensor.dtype != spec.dtype or tensor.dim() != len(spec.extents):
            raise InputError(
                f"Input '{spec.name}' must be {spec.dtype} with {len(spec.extents)} axes, "
                f"but is {tensor.dtype} of shape {tuple(tensor.shape)}."
            )
        for axis, (extent, size) in enumerate(zip(spec.extents, tensor.shape, strict=True)):
            where = f"axis {axis} of input '{spec.name}' has size {size}"
            if not extent.low <= size <= extent.high:
                fixed = extent.low == extent.high
                allowed = f"only {extent.low}" if fixed else f"{extent.low} to {extent.high}"
                raise InputError(
                    f"Outside the optimization profile: {where}, and the profile allows {allowed}. "
                    "Convert again with `dynamic_shapes` that include this size."
                )
            if extent.symbol:
                base, rest = divmod(size - extent.offset, extent.factor)
                first, other = symbols.setdefault(extent.symbol, (base, where))
                if rest:
                    rule = f"{extent.factor} * n + {extent.offset}"
                    raise InputError(f"Outside the profile: {where}, which is not {rule}.")
                if base != first:
                    raise InputError(f"`dynamic_shapes` ties two sizes, but {other} and {where}.")
