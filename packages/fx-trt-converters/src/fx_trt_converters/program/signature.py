"""What a converted model takes and returns, and the check of real inputs against it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..compat.torch_internals import children_of, pytree
from ..errors import InputError
from . import caches

Range = tuple[int, int, int]
"""The least, the usual and the greatest size."""

_NO_TOKENS = object()
"""Stands for a tensor of an empty cache, whose shape follows from the other inputs."""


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

    def quantize(self, values: torch.Tensor) -> torch.Tensor:
        return torch.quantize_per_tensor(values, self.scale, self.zero_point, self.dtype)

    def round(self, values: torch.Tensor) -> torch.Tensor:
        return self.quantize(values).dequantize()


@dataclass(frozen=True)
class TensorInput:
    name: str
    dtype: torch.dtype
    extents: tuple[Extent, ...]
    grid: Grid | None = None
    contiguous: bool = False
    """Whether it must be contiguous, because the result depends on its layout in memory."""
    index_range: tuple[int, int] | None = None
    """The least and greatest value, if the model uses the input as indices."""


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
class PassedOn:
    """A result that is one of the inputs, unchanged. The engine does not copy it."""

    input: int
    """Its index among the tensor inputs."""


@dataclass(frozen=True)
class Write:
    """An output of the engine with the new value of an input that the model overwrites."""

    name: str
    input: int
    """Its index among the tensor inputs."""
    span: tuple[int, Extent] | None = None
    """For a cache that is updated in place: the input with the first position, and their number."""


@dataclass(frozen=True)
class Signature:
    input_tree: Any
    inputs: tuple[TensorInput | Fixed, ...]
    output_tree: Any
    outputs: tuple[TensorOutput | PassedOn | Fixed, ...]
    names: tuple[str, ...] = ()
    """The keyword of each argument, or '' if it has none."""
    positional: int | None = None
    """How many arguments may be given by position. None means all."""
    profiles: tuple[dict[str, Range], ...] = ()
    """The optimization profiles by axis name, if the user chose them."""
    writes: tuple[Write, ...] = ()
    """These follow the model's results among the engine's outputs."""

    def flatten(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
        """The tensors among the arguments, once all are checked."""
        leaves = leaves_of(self.input_tree, self.arrange(args, kwargs))
        specs = []
        tensors: list[Any] = []
        for expected, given in zip(self.inputs, leaves, strict=True):
            if isinstance(expected, TensorInput):
                specs.append(expected)
                tensors.append(given if given is _NO_TOKENS else _real_values(expected, given))
            elif isinstance(given, torch.Tensor) or given != expected.value:
                raise InputError(
                    f"Argument '{expected.name}' was fixed at {expected.value!r} on conversion, "
                    f"but is {given!r}. Convert again with the new value, or make it a tensor."
                )
        if any(tensor is _NO_TOKENS for tensor in tensors):
            tensors = _with_empty_caches(specs, tensors)
        sizes = check_tensors(specs, tensors)
        if self.profiles and not any(_allows(profile, sizes) for profile in self.profiles):
            raise InputError(
                f"Outside every optimization profile: the sizes are {sizes}, and the profiles "
                f"allow (min, optimum, max) of {' or '.join(map(str, self.profiles))}."
            )
        for spec, tensor in zip(specs, tensors, strict=True):
            _require_valid_indices(spec, tensor)
        for write in self.writes:
            _require_own_memory(write.input, specs, tensors)
        _require_room([write for write in self.writes if write.span], specs, tensors, sizes)
        return tensors

    def arrange(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """All arguments in the order of the examples."""
        total = self.input_tree.num_children
        rest = self.names[len(args) :]
        if len(args) > total or (not kwargs and len(args) < total):
            missing = f" It also needs {list(rest)}." if rest and all(rest) else ""
            raise InputError(f"The model takes {total} inputs, but got {len(args)}.{missing}")
        if self.positional is not None and len(args) > self.positional:
            raise InputError(
                f"Pass {list(self.names[self.positional :])} by keyword, as the examples were. "
                "By position they could be mixed up."
            )
        if set(kwargs) != set(rest):
            raise InputError(
                f"After {len(args)} positional inputs the converted model takes the keywords "
                f"{[name for name in rest if name]}, but got {list(kwargs)}."
            )
        return tuple(caches.unpack([*args, *(kwargs[name] for name in rest)]))

    def unflatten(self, results: Sequence[Any], inputs: Sequence[torch.Tensor]) -> Any:
        """The results in the model's structure. Overwrites the `inputs` that the model would."""
        remaining = iter(results)
        leaves = []
        for output in self.outputs:
            if isinstance(output, Fixed):
                leaves.append(output.value)
            elif isinstance(output, PassedOn):
                leaves.append(inputs[output.input])
            else:
                leaves.append(_restored(output, next(remaining)))
        for write, value in zip(self.writes, remaining, strict=True):
            # This copies nothing if the engine has updated the input in place.
            inputs[write.input].detach().copy_(value)
        return caches.pack(pytree.tree_unflatten(leaves, self.output_tree))


def _require_valid_indices(spec: TensorInput, tensor: torch.Tensor) -> None:
    if spec.index_range is None or tensor.numel() == 0:
        return
    low, high = spec.index_range
    for value in torch.stack(tensor.aminmax()).tolist():
        if not low <= value <= high:
            raise InputError(
                f"Input '{spec.name}' holds the index {value}, which is out of range: the model "
                f"looks it up in a tensor that has only {low} to {high}."
            )


def _require_room(
    writes: list[Write],
    specs: list[TensorInput],
    tensors: list[torch.Tensor],
    sizes: dict[str, int],
) -> None:
    """Refuse tokens that do not fit, since TensorRT would write past the end of the cache."""
    spans = [write.span for write in writes if write.span]
    firsts = [tensors[start].reshape(()).to(tensors[0].device) for start, _ in spans]
    starts = torch.stack(firsts).tolist() if firsts else []  # One wait for the GPU.
    for write, start, (_, new) in zip(writes, starts, spans, strict=True):
        count = sizes[new.symbol] * new.factor + new.offset if new.symbol in sizes else new.low
        room = tensors[write.input].shape[caches.LENGTH_AXIS]
        if not 0 <= start <= room - count:
            raise InputError(
                f"The cache '{specs[write.input].name}' has room for {room} tokens, so {count} "
                f"more do not fit at position {start}. Reset it, or convert with a longer one."
            )


def _require_own_memory(index: int, specs: list[TensorInput], tensors: list[torch.Tensor]) -> None:
    """The trace takes its inputs for separate, so it would not see a write through another one."""
    start, end = _addresses(tensors[index])
    for other, tensor in enumerate(tensors):
        other_start, other_end = _addresses(tensor)
        if other != index and max(start, other_start) < min(end, other_end):
            raise InputError(
                f"The model overwrites input '{specs[index].name}', which shares memory with input "
                f"'{specs[other].name}'. Give each a tensor of its own."
            )


def _addresses(tensor: torch.Tensor) -> tuple[int, int]:
    if tensor.numel() == 0:
        return 0, 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def leaves_of(tree: Any, arguments: tuple[Any, ...]) -> list[Any]:
    leaves = []
    for child, argument in zip(children_of(tree), arguments, strict=True):
        takes_cache = not child.is_leaf() and child.context is caches.KeyValueCache
        if takes_cache and (argument is None or caches.is_empty(argument)):
            leaves += [_NO_TOKENS] * child.num_leaves
            continue
        try:
            leaves += child.flatten_up_to(argument)
        except ValueError as error:
            raise InputError(f"The inputs are not nested as the examples were: {error}") from None
    return leaves


def _with_empty_caches(specs: list[TensorInput], tensors: list[Any]) -> list[torch.Tensor]:
    given = [(spec, x) for spec, x in zip(specs, tensors, strict=True) if x is not _NO_TOKENS]
    sizes = check_tensors([spec for spec, _ in given], [x for _, x in given])
    device = given[0][1].device if given else None

    def empty(spec: TensorInput) -> torch.Tensor:
        shape = [
            sizes[e.symbol] * e.factor + e.offset if e.symbol in sizes else e.optimum
            for e in spec.extents
        ]
        shape[caches.LENGTH_AXIS] = 0
        return torch.empty(shape, dtype=spec.dtype, device=device)

    return [empty(spec) if x is _NO_TOKENS else x for spec, x in zip(specs, tensors, strict=True)]


def _allows(profile: Mapping[str, Range], sizes: Mapping[str, int]) -> bool:
    return all(low <= sizes[name] <= high for name, (low, _, high) in profile.items())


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
        return output.grid.quantize(value)
    return value.item() if output.is_number and isinstance(value, torch.Tensor) else value


def check_tensors(
    expected: Sequence[TensorInput], tensors: Sequence[torch.Tensor]
) -> dict[str, int]:
    """The size of each named axis. Raises `InputError` for tensors outside the profile."""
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
                    raise InputError(f"The profile ties two sizes, but {other} and {where}.")
    return {name: size for name, (size, _) in symbols.items()}
