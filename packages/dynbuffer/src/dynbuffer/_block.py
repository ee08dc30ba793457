"""A run of memory with room for rows, which knows whether anyone is still reading it."""

import math
import mmap
import sys
from contextlib import suppress

import torch
from torch import Tensor
from torch.utils import dlpack

from dynbuffer._torch import storage_users

LARGE_BYTES = 1 << 20
_HUGE_PAGE = 2 << 20


class Block:
    """Room for `capacity` rows with the shape, dtype and device of those in `like`."""

    def __init__(self, like: Tensor, capacity: int) -> None:
        self._like, self.capacity = like, capacity
        self.row_bytes = math.prod(like.shape[1:]) * like.element_size()
        self._pages = _map(capacity * self.row_bytes) if like.is_cpu else None
        self._attach()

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
                    return dlpack.from_dlpack(dlpack.to_dlpack(view))  # type: ignore[attr-defined]
            return view.data

    def grow(self, capacity: int) -> bool:
        """Have the kernel enlarge the block without a copy, if it can. The address may change."""
        if self._pages is None or self.is_read():
            return False
        try:
            self.data.set_(torch.UntypedStorage(0, device="cpu"))  # Forget the old address.
            self._pages.resize(_whole_pages(capacity * self.row_bytes))
            self.capacity = capacity
        except (OSError, SystemError, BufferError):
            return False
        finally:
            self._attach()
        return True

    def _attach(self) -> None:
        like, shape = self._like, (self.capacity, *self._like.shape[1:])
        with torch.inference_mode(False):  # Rows added in validation must serve in training.
            if self._pages is None:
                self.data = torch.empty(shape, dtype=like.dtype, device=like.device)
            else:
                flat = torch.frombuffer(self._pages, dtype=like.dtype, count=math.prod(shape))
                self.data = flat.resize_(shape)
        self._own_users = storage_users(self.data)


def _map(size: int) -> mmap.mmap | None:
    """Large blocks on Linux are mappings, which can grow and cost memory only where written."""
    if sys.platform == "linux" and size >= LARGE_BYTES:
        with suppress(OSError):  # PyTorch's allocator then says what is wrong.
            pages = mmap.mmap(-1, _whole_pages(size), flags=mmap.MAP_PRIVATE)
            with suppress(OSError, AttributeError):  # Not every kernel has huge pages.
                pages.madvise(mmap.MADV_HUGEPAGE)
            return pages
    return None


def _whole_pages(size: int) -> int:
    return size + -size % _HUGE_PAGE
