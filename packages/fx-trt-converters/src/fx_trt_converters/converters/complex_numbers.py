"""Arithmetic on complex tensors, such as rotary embeddings use."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..builder.arithmetic import matmul
from ..builder.complex import Complex
from ..builder.movement import broadcast_shape, expand, stack, take
from ..builder.value import Operand, Value
from ..compat.torch_internals import pytree
from ..errors import UnsupportedError
from .binary import atan2, hypot
from .table import COMPLEX_BUILTINS, Op, builtin_for, converts

converts_complex = functools.partial(converts, table=COMPLEX_BUILTINS)
Number = Complex | Value | complex


@converts_complex(
    "alias clone contiguous detach resolve_conj resolve_neg neg sum sum.dim_IntList mean mean.dim",
    "view reshape _unsafe_view view_as reshape_as flatten.using_ints unflatten.int unsqueeze",
    "squeeze squeeze.dim squeeze.dims permute transpose.int t mT expand expand_as repeat flip roll",
    "slice.Tensor select.int narrow index.Tensor index_select gather embedding cat stack chunk",
    "split.Tensor split_with_sizes unbind.int where.self slice_scatter select_scatter index_put",
    "zeros new_zeros zeros_like empty.memory_format new_empty empty_like",
)
def each_part(op: Op, *arguments: Any, **settings: Any) -> Any:
    """Operations that do to the real part what they do to the imaginary one."""
    builtin = builtin_for(op.target)
    assert builtin is not None

    def part_of(name: str, argument: Any) -> Any:
        is_data = isinstance(argument, Complex) or (
            isinstance(argument, Value) and argument.is_float
        )
        return getattr(Complex.of(op.net, argument), name) if is_data else argument

    real, imag = (
        builtin.function(op, *pytree.tree_map(functools.partial(part_of, n), arguments), **settings)
        for n in ("real", "imag")
    )
    return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)


@converts_complex("_to_copy to.dtype to.dtype_layout to.device to.other type_as")
def cast(op: Op, x: Complex | Value, *_: object, **__: object) -> Complex | Value:
    x = Complex.of(op.net, x)
    if op.out.dtype == torch.bool:
        return ~(x.real.eq(0) & x.imag.eq(0))
    return x if op.out.is_complex() else x.real


@converts_complex("copy")
def copy(op: Op, x: Complex | Value, source: Number, non_blocking: bool) -> Complex:
    if not isinstance(x, Complex):
        raise UnsupportedError(
            "Copying complex numbers to a real tensor loses a part. Use `.real`."
        )
    new = Complex.of(op.net, source)
    return Complex(expand(new.real, x.real.shape), expand(new.imag, x.real.shape))


@converts_complex("view_as_complex")
def from_pairs(op: Op, x: Value) -> Complex:
    return Complex(*(take(x, -1, op.net.value(index)) for index in range(2)))


@converts_complex("view_as_real")
def to_pairs(op: Op, z: Complex) -> Value:
    return stack([z.real, z.imag], -1)


@converts_complex("complex")
def from_parts(op: Op, real: Value, imag: Value) -> Complex:
    shape = broadcast_shape([real, imag])
    return Complex(expand(real, shape), expand(imag, shape))


@converts_complex("polar")
def polar(op: Op, length: Value, angle: Value) -> Complex:
    return Complex(length * angle.unary("COS"), length * angle.unary("SIN"))


@converts_complex("real imag")
def part(op: Op, z: Complex) -> Value:
    return z.real if op.name == "real" else z.imag


@converts_complex("conj _conj conj_physical")
def conjugate(op: Op, z: Complex) -> Complex:
    return z.conjugate()


@converts_complex("abs")
def absolute(op: Op, z: Complex) -> Value:
    return hypot(op, z.real, z.imag)


@converts_complex("angle")
def angle(op: Op, z: Complex) -> Value:
    return atan2(op, z.imag, z.real)


@converts_complex("exp")
def exp(op: Op, z: Complex) -> Complex:
    return polar(op, z.real.unary("EXP"), z.imag)


@converts_complex("add.Tensor add.Scalar sub.Tensor sub.Scalar")
def add(op: Op, a: Number, b: Number, alpha: complex = 1) -> Complex:
    a, b = Complex.of(op.net, a), Complex.of(op.net, b if alpha == 1 else mul(op, b, alpha))
    return a + b if op.name == "add" else a - b


@converts_complex("mul.Tensor mul.Scalar")
def mul(op: Op, a: Number, b: Number) -> Complex:
    if isinstance(b, Complex | complex):
        a, b = b, a
    a = Complex.of(op.net, a)
    if isinstance(b, Complex | complex):
        return a * Complex.of(op.net, b)
    return Complex(a.real * b, a.imag * b)


@converts_complex("div.Tensor div.Scalar")
def div(op: Op, a: Number, b: Complex | Operand) -> Complex:
    a = Complex.of(op.net, a)
    if isinstance(b, Complex | complex):
        b = Complex.of(op.net, b)
        length = hypot(op, b.real, b.imag)  # Its square might overflow.
        a = a * Complex(b.real / length, -b.imag / length)
        b = length
    return Complex(a.real / b, a.imag / b)


@converts_complex("matmul mm bmm")
def product(op: Op, a: Complex, b: Complex) -> Complex:
    return Complex(
        matmul(a.real, b.real) - matmul(a.imag, b.imag),
        matmul(a.real, b.imag) + matmul(a.imag, b.real),
    )
