"""Comparisons, checksums and dtype rules, and a tensor that counts edits through `.data`."""

import random
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from dynbuffer import _compat

_CHECKSUM_BLOCK = 2**16  # This many words fit a CPU's cache.
_SEGMENT = 2**7  # Float64 holds the exact sum of this many 32-bit words with 15-bit weights.


class Watched(Tensor):
    """A view whose edits through `.data` count like others. Its results and copies are plain."""

    __torch_function__ = _compat.NO_TORCH_FUNCTION

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def identical(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors have the same shape, dtype and bits, so that NaN equals NaN."""
    if (a.shape, a.dtype, a.layout, a.is_meta) != (b.shape, b.dtype, b.layout, b.is_meta):
        return False
    if a.is_meta or a.numel() == 0:
        return True
    if a.is_quantized:
        return torch.equal(a, b)
    if a.layout != torch.strided:
        a, b = a.to_sparse_coo().coalesce(), b.to_sparse_coo().coalesce()
        return identical(a.indices(), b.indices()) and identical(a.values(), b.values())
    return torch.equal(as_bytes(a), as_bytes(b).to(a.device))


def checksum(tensor: Tensor) -> int:
    """A number that identical tensors share on any device, and others almost never."""
    if tensor.is_meta:
        return 0
    values = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    sums = [row_checksums(block[None]) for block in values.reshape(-1).split(_CHECKSUM_BLOCK)]
    return hash(tuple(torch.cat(sums).tolist())) % 2**64


def row_checksums(rows: Tensor) -> Tensor:
    """An exact weighted sum of each row's bits. It uses floats, whose matrix products are fast."""
    word = {1: torch.uint8, 2: torch.int16}.get(rows.element_size(), torch.int32)
    words = as_bytes(rows).view(word)
    width = len(words) // max(len(rows), 1)
    segments = 1 + (width - 1) // _SEGMENT
    weights = _weights(min(width, _SEGMENT), 15, rows.device).double()
    block_size = _CHECKSUM_BLOCK if rows.is_cpu else 64 * _CHECKSUM_BLOCK
    blocks = words.view(len(rows), width).split(1 + (block_size - 1) // max(width, 1))
    padded = weights.new_zeros((len(blocks[0]), segments, len(weights)))
    room = padded.flatten(1)[:, :width]
    sums = []
    for block in blocks:
        room[: len(block)] = block
        sums.append(padded @ weights)
    return (torch.cat(sums)[: len(rows)].long() * _weights(segments, 62, rows.device)).sum(1)


@cache
def _weights(count: int, bits: int, device: torch.device) -> Tensor:
    numbers = random.Random(0).sample(range(1, 2**bits, 2), count)
    return torch.tensor(numbers, dtype=torch.int64, device=device)


def as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def compact(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if saving it would write more than its own elements."""
    if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def holds_exactly(target: torch.dtype, source: torch.dtype) -> bool:
    """Whether `target` is `source`, or a float dtype that has every value of it."""
    if target == source:
        return True
    if not _are_floats_of_a_kind(target, source):
        return False
    wide = torch.finfo(target)
    narrow = torch.finfo(source)
    return wide.bits > narrow.bits and wide.max >= narrow.max


def parameter_dtype(own: Tensor | None, saved: torch.dtype, default: torch.dtype) -> torch.dtype:
    """The dtype after a load: `own`'s if both are real or both complex floats, else the saved.

    An empty placeholder of the `default` dtype always takes the saved dtype.
    """
    if own is None or (own.dtype == default and not is_lazy(own) and own.numel() == 0):
        return saved
    return own.dtype if _are_floats_of_a_kind(own.dtype, saved) else saved


def _are_floats_of_a_kind(a: torch.dtype, b: torch.dtype) -> bool:
    return (a.is_floating_point and b.is_floating_point) or (a.is_complex and b.is_complex)


def buffer_dtype(own: Tensor | None, saved: Tensor, default: torch.dtype) -> torch.dtype:
    """Like `parameter_dtype`, but it rounds only a buffer that PyTorch itself could have loaded."""
    dtype = parameter_dtype(own, saved.dtype, default)
    fits = own is not None and (is_lazy(own) or (own.shape == saved.shape and own.numel() > 0))
    return dtype if fits or holds_exactly(dtype, saved.dtype) else saved.dtype
