"""A tensor of the network, with operators that add layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import torch

from ..compat.library import TORCH_TYPES, ITensor, has_type, take_errors, trt, trt_type
from ..errors import ConversionError, UnsupportedError

if TYPE_CHECKING:
    from .net import Net

Size: TypeAlias = "int | Value"
"""A size: an int, or a scalar tensor where it is known only at run time."""
Operand: TypeAlias = "Value | float"

HALVES = (torch.float16, torch.bfloat16)
BYTES = (torch.uint8, torch.int8)
"""TensorRT has these only at a network's edges, so inside it their values travel as int32."""
FP8 = torch.float8_e4m3fn
INNER_TYPES = (torch.float64, torch.complex64, torch.complex128, FP8)
"""These travel as float32, so they can neither enter a network nor leave it."""


def carrier_of(dtype: torch.dtype) -> torch.dtype:
    """The type in which a network holds PyTorch's `dtype`."""
    return torch.int32 if dtype in BYTES else torch.float32 if dtype in INNER_TYPES else dtype


class Value:
    """An `ITensor`, or a constant that becomes one when a layer first needs it."""

    is_dequantized = False
    """Whether a dequantize layer gives it, which TensorRT fuses only with the very next layer."""
    counts_up = False
    """Whether it holds the positions of an `arange`, of which none is negative."""
    expanded_axes: tuple[int, ...] = ()
    """The axes along which it is known to repeat one element."""

    def __init__(self, net: Net, tensor: ITensor = None, const: torch.Tensor | None = None) -> None:
        self.net = net
        self.const = const
        self._tensor = tensor
        self._derived: dict[object, Value] = {}
        self.dims: tuple[int, ...]
        """The static shape, with -1 for sizes that vary."""
        if const is not None:
            self.dims = tuple(const.shape)
            self.dtype = const.dtype
            return
        try:
            self.dims = tuple(tensor.shape)
        except (ValueError, RuntimeError):
            raise ConversionError(f"TensorRT rejected a layer: {take_errors()}") from None
        self.dtype = TORCH_TYPES[tensor.dtype.name]

    @property
    def trt(self) -> ITensor:
        if self._tensor is None:
            assert self.const is not None
            self._tensor = self.net.materialize(self.const)
        return self._tensor

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def shape(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)]

    def axis(self, dim: int) -> int:
        """`dim` counted from the front. As in PyTorch, a scalar has the axes 0 and -1."""
        return dim % max(self.rank, 1)

    def size(self, dim: int) -> Size:
        axis = self.axis(dim)
        if self.dims[axis] >= 0:
            return self.dims[axis]
        if "shape" not in self._derived:
            self._derived["shape"] = self.net.emit("shape", self).to(torch.int64)
        if axis not in self._derived:
            index = self.net.value(axis, torch.int32)
            self._derived[axis] = self.net.emit("gather", self._derived["shape"], index, 0)
        return self._derived[axis]

    def static_size(self, dim: int) -> int:
        """The size of an axis that the converter needs to know in advance."""
        if self.dims[dim] < 0:
            raise UnsupportedError(f"The size of axis {self.axis(dim)} must not be dynamic here.")
        return self.dims[dim]

    def static_shape(self) -> list[int]:
        return [self.static_size(axis) for axis in range(self.rank)]

    def to(self, dtype: torch.dtype) -> Value:
        if dtype == self.dtype:
            return self
        if dtype not in self._derived:
            if self.const is not None:
                cast = Value(self.net, const=self.const.to(dtype))
            elif not has_type(dtype):
                raise UnsupportedError(f"TensorRT has no {dtype}.")
            elif torch.uint8 in (dtype, self.dtype) and torch.float32 not in (dtype, self.dtype):
                cast = self.to(torch.float32).to(dtype)  # The only documented way for uint8.
            else:
                cast = self.net.emit("cast", self, trt_type(dtype))
            self._derived[dtype] = cast
        return self._derived[dtype]

    def wide(self) -> Value:
        """In float32, if the tensor is in half precision."""
        return self.to(torch.float32) if self.dtype in HALVES else self

    def reshape(self, sizes: Sequence[Size]) -> Value:
        """As `torch.reshape`; one size may be -1."""
        static = [size for size in sizes if isinstance(size, int)]
        if len(static) < len(sizes):
            layer = self.net.add("shuffle", self, zero_is_placeholder=False)
            layer.set_input(1, self.net.vector(sizes).trt)
            result = self.net.output(layer)
            result.counts_up = self.counts_up
            return result
        if tuple(static) == self.dims:
            return self
        if self.const is not None:
            return Value(self.net, const=self.const.reshape(static))
        result = self.net.emit("shuffle", self, zero_is_placeholder=False, reshape_dims=static)
        result.counts_up = self.counts_up
        return result

    def lift(self, rank: int) -> Value:
        """With leading axes of size 1, up to `rank`."""
        if rank <= self.rank:
            return self
        if ("lift", rank) not in self._derived:
            self._derived["lift", rank] = self.reshape([1] * (rank - self.rank) + self.shape)
        return self._derived["lift", rank]

    def permute(self, order: Sequence[int]) -> Value:
        axes = [self.axis(dim) for dim in order]
        if axes == sorted(axes):
            return self
        if self.const is not None:
            return Value(self.net, const=self.const.permute(axes))
        return self.net.emit("shuffle", self, first_transpose=axes)

    def unary(self, name: str) -> Value:
        return self.net.emit("unary", self, getattr(trt.UnaryOperation, name))

    def activation(self, name: str, **settings: float) -> Value:
        return self.net.emit("activation", self, getattr(trt.ActivationType, name), **settings)

    def eq(self, other: Operand) -> Value:
        return binary("EQUAL", self, other)

    def __add__(self, other: Operand) -> Value:
        return self if _is(other, 0) else binary("SUM", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self if _is(other, 0) else binary("SUB", self, other)

    def __mul__(self, other: Operand) -> Value:
        return self if _is(other, 1) else binary("PROD", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> Value:
        return binary("SUB", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return binary("DIV", self if self.is_float else self.to(torch.float32), other)

    def __rtruediv__(self, other: Operand) -> Value:
        return binary("DIV", other, self if self.is_float else self.to(torch.float32))

    def __floordiv__(self, other: Operand) -> Value:
        return binary("FLOOR_DIV", self, other)

    def __rfloordiv__(self, other: Operand) -> Value:
        return binary("FLOOR_DIV", other, self)

    def __mod__(self, other: Operand) -> Value:
        return self - self // other * other

    def __rmod__(self, other: Operand) -> Value:
        return other - other // self * self

    def __pow__(self, other: Operand) -> Value:
        return binary("POW", self, other)

    def __neg__(self) -> Value:
        return self.unary("NEG") if self.is_float else 0 - self

    def __abs__(self) -> Value:
        return self.unary("ABS")

    def __invert__(self) -> Value:
        return self.unary("NOT")

    def __and__(self, other: Operand) -> Value:
        return binary("AND", self, other)

    def __or__(self, other: Operand) -> Value:
        return binary("OR", self, other)

    def __xor__(self, other: Operand) -> Value:
        return binary("XOR", self, other)

    def __lt__(self, other: Operand) -> Value:
        return binary("LESS", self, other)

    def __gt__(self, other: Operand) -> Value:
        return binary("GREATER", self, other)

    def __le__(self, other: Operand) -> Value:
        return (self < other) | self.eq(other)  # "Not greater" would be true of NaN.

    def __ge__(self, other: Operand) -> Value:
        return (self > other) | self.eq(other)

    def __bool__(self) -> bool:
        raise UnsupportedError("An argument that must be known in advance varies at run time.")


def binary(name: str, left: Operand, right: Operand) -> Value:
    """An element-wise layer, on operands brought to one type and rank."""
    a, b = unify(left, right)
    if a.dtype == torch.bool and name not in ("AND", "OR", "XOR"):
        a, b = a.to(torch.int32), b.to(torch.int32)
    rank = max(a.rank, b.rank)
    operation = getattr(trt.ElementWiseOperation, name)
    return a.net.emit("elementwise", a.lift(rank), b.lift(rank), operation)


def unify(left: Operand, right: Operand) -> tuple[Value, Value]:
    """Two operands, of which one may be a number, in the type that holds both."""
    if isinstance(left, Value) and isinstance(right, Value):
        dtype = torch.promote_types(left.dtype, right.dtype)
        return left.to(dtype), right.to(dtype)
    tensor, number = (left, right) if isinstance(left, Value) else (right, left)
    assert isinstance(tensor, Value)
    assert not isinstance(number, Value)
    dtype = torch.result_type(torch.empty(1, dtype=tensor.dtype), number)
    # PyTorch keeps a number in float32 beside a half tensor, so 1e-8 and 1e5 must survive.
    if dtype == torch.float16 and math.isfinite(number) and number != 0:
        dtype = dtype if 6.2e-5 <= abs(number) <= 65504 else torch.float32
    return tensor.net.value(left, dtype), tensor.net.value(right, dtype)


def _is(operand: Operand, number: int) -> bool:
    return type(operand) is int and operand == number
