"""Fourier transforms as matrix products, since TensorRT has no FFT."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..builder.arithmetic import matmul, where
from ..builder.complex import Complex
from ..builder.movement import arange, move_axis, pad, squeeze, stack, transpose, unsqueeze, window
from ..builder.value import Size, Value
from ..errors import UnsupportedError
from .complex_numbers import converts_complex
from .patches import overlap_add
from .shapes import unfold
from .table import Op, converts

_KINDS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
_REAL_RESULT, _HALF_RESULT = ("irfft", "hfft"), ("rfft", "ihfft")
_ALL = " ".join(f"fft_{kind}{axes}" for kind in _KINDS for axes in ("", "2", "n"))
Signal = Complex | Value


def _transform(kind: str, x: Signal, dim: int, n: Size, norm: str | None) -> Any:
    """One of `_KINDS` along an axis, for a signal of `n` samples."""
    real, imag = (x.real, x.imag) if isinstance(x, Complex) else (x.to(torch.float32), None)
    net = real.net
    is_inverse = kind.startswith("i")
    rows = unsqueeze(arange(net, real.size(dim)), 1)
    columns = arange(net, n // 2 + 1 if kind in _HALF_RESULT else n)
    count = net.value(n, torch.float32)
    angles = (rows * columns % n).to(torch.float32) * ((2 if is_inverse else -2) * math.pi) / count
    weights = (rows < n).to(torch.float32)
    if kind in _REAL_RESULT:  # Each frequency stands for its negative too, if it has one.
        alone = rows.eq(0) | (rows * 2).eq(n)
        weights = where(alone, 1.0, (rows * 2 < n).to(torch.float32) * 2)
    if norm == "ortho":
        weights = weights / count.unary("SQRT")
    elif is_inverse != (norm == "forward"):
        weights = weights / count
    cos, sin = (angles.unary(name) * weights for name in ("COS", "SIN"))

    def times(part: Value, matrix: Value) -> Value:
        return move_axis(matmul(move_axis(part, dim, -1), matrix), -1, dim)

    first = times(real, cos) if imag is None else times(real, cos) - times(imag, sin)
    if kind in _REAL_RESULT:
        return first
    return Complex(first, times(real, sin) if imag is None else times(real, sin) + times(imag, cos))


@converts(_ALL)
@converts_complex(_ALL)
def fft(op: Op, x: Signal, sizes: Any, dims: Any, norm: str | None) -> Signal:
    kind = op.name.removeprefix("fft_").rstrip("2n")
    shape = (x.real if isinstance(x, Complex) else x).shape
    if op.name.endswith("fft"):
        sizes, dims = [-1 if sizes is None else sizes], [dims]
    dims = list(dims or range(-len(sizes or shape), 0))
    steps = []
    for dim, size in zip(dims, sizes or [-1] * len(dims), strict=True):
        op.limit_pairs(op.examples[0].size(dim), op.out.size(dim))
        own = kind if dim == dims[-1] else "ifft" if kind.startswith("i") else "fft"
        usual = (shape[dim] - 1) * 2 if own in _REAL_RESULT else shape[dim]
        steps.append((own, dim, usual if size == -1 else size))
    for own, dim, size in reversed(steps) if kind in _HALF_RESULT else steps:
        x = _transform(own, x, dim, size, norm)
    return x


def _centred_window(op: Op, given: Value | None, length: int | None, n: int) -> Value:
    taper = op.net.value(torch.ones(length or n)) if given is None else given
    missing = n - taper.static_size(0)
    return pad(taper, {0: (missing // 2, missing - missing // 2)})


@converts("stft")
@converts_complex("stft")
def stft(
    op: Op,
    x: Signal,
    n: int,
    hop: int | None,
    length: int | None,
    taper: Value | Complex | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None = None,
) -> Any:
    if isinstance(x, Complex) or isinstance(taper, Complex) or align_to_window:
        raise UnsupportedError(
            "It converts for real signals and windows, with no `align_to_window`."
        )
    op.limit_pairs(n, n)
    frames = unfold(op, x, -1, n, hop or n // 4) * _centred_window(op, taper, length, n)
    kind = "fft" if onesided is False else "rfft"
    spectrum = _transform(kind, frames, -1, n, "ortho" if normalized else None)
    parts = [transpose(part, -1, -2) for part in (spectrum.real, spectrum.imag)]
    return Complex(*parts) if op.out.is_complex() else stack(parts, -1)


@converts_complex("istft")
def istft(
    op: Op,
    spectrum: Complex,
    n: int,
    hop: int | None,
    length: int | None,
    taper: Value | Complex | None,
    centred: bool,
    normalized: bool,
    onesided: bool | None,
    samples: Size | None,
    return_complex: bool,
) -> Value:
    if return_complex or isinstance(taper, Complex):
        raise UnsupportedError("It converts only for real signals and windows.")
    op.limit_pairs(n, n)
    taper = unsqueeze(_centred_window(op, taper, length, n), 1)
    frames = _transform("irfft", spectrum, -2, n, "ortho" if normalized else None) * taper
    squares = window((taper * taper).lift(3), {2: (0, frames.size(-1), 0)})
    total, envelope = (overlap_add(op, x, [hop or n // 4]) for x in (frames.lift(3), squares))
    margin = n // 2 if centred else 0
    samples = total.size(-1) - 2 * margin if samples is None else samples
    signal = window(total / envelope, {-1: (margin, samples, 1)}, "FILL")
    return squeeze(signal, [1] if frames.rank == 3 else [0, 1])
