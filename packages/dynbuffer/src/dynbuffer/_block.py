"""A run of memory with room for rows, which knows whether anyone is still reading it."""

import math
import mmap
import sys
from contextlib import suppress

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from dynbuffer._torch import storage_users

_MAP_FROM_BYTES = 1 << 20


class Block:
    """Room for `capacity` rows with the shape, dtype and device of those in `like`."""

    def __init__(self, like: Tensor, capacity: int) -> None:
        self.capacity = capacity
        with torch.inference_mode(False):  # Rows added in validation must serve in training.
            self.data = _allocate((capacity, *like.shape[1:]), like.dtype, like.device)
        self._own_users = storage_users(self.data)

    def is_read(self) -> bool:
        """Whether something lent from here is alive, be it only in an autograd graph."""
        return storage_users(self.data) > self._own_users

    def lend(self, start: int, stop: int) -> Tensor:
        """These rows without a copy, as a tensor that is not a view.

        A view would share the block's version counter, so writing other rows would fail a
        pending backward pass. Saving a view would also write the whole block.
        """
        with torch.inference_mode(False):
            view = self.data[start:stop]
            if view.numel() and (view.is_cpu or view.is_cuda):
                with suppress(BufferError, RuntimeError):  # DLPack lacks a few dtypes.
                    return torch.from_dlpack(to_dlpack(view))
            return view.data


def _allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if sys.platform == "linux" and device.type == "cpu" and size >= _MAP_FROM_BYTES:
        # glibc may keep freed blocks of up to 32 MiB, which would double the peak while blocks
        # are joined. A mapping costs memory only where written, and all of it is given back.
        with suppress(OSError):  # PyTorch's allocator then says what is wrong.
            pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
            with suppress(OSError, AttributeError):  # Not every kernel has huge pages.
                pages.madvise(mmap.MADV_HUGEPAGE)
            return torch.frombuffer(pages, dtype=dtype).view(shape)
    return torch.empty(shape, dtype=dtype, device=device)
