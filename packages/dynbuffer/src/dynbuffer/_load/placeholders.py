"""What a state dict holds for a dynamic tensor that has no shape yet.

`torch.distributed.checkpoint` fills the state dict of a fresh model. It skips a key that is not
there, and reports a tensor of another shape without knowing the remedy.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from dynbuffer._load.tensors import Watched

# An entry of this shape stands for a buffer that is None.
NONE_SHAPE = (0, 0, 0, 0, 0, 0, 0)

Entries = Mapping[str, Tensor | None]
_open_blocks: dict[int, Mapping[nn.Module, Entries]] = {}  # The arguments of `substituted`.


class Unset:
    shape = NONE_SHAPE  # Stands for a None buffer where a tensor would imply a device.


def stands_for_none(entry: Any) -> bool:
    return not is_lazy(entry) and getattr(entry, "shape", None) == NONE_SHAPE


class _SizeWithRemedy(tuple[int, ...]):
    """A size that adds the remedy to the loader's "Size mismatch" message."""

    def __format__(self, spec: str) -> str:
        return f"{tuple(self)} (use dynbuffer.sized_state_dict, or a trainer's FULL_STATE_DICT)"

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.Size, (tuple(self),)


class Placeholder(Watched):
    def size(self, dim: int | None = None) -> Any:
        return _SizeWithRemedy(self.shape) if dim is None else self.shape[dim]


@contextmanager
def substituted(entries: Mapping[Any, Entries]) -> Iterator[None]:
    """Put these entries in their modules' state dicts, and leave out those that are None."""
    with ExitStack() as stack:
        _open_blocks[id(entries)] = entries
        stack.callback(_open_blocks.pop, id(entries))
        for module, own in entries.items():
            for name in own:
                if not hasattr(module, name):  # `get_model_state_dict` looks up every key.
                    vars(module)[name] = None
                    stack.callback(vars(module).pop, name)
        yield


def substitutes(module: nn.Module) -> Entries:
    blocks = list(_open_blocks.values())
    return {name: entry for block in blocks for name, entry in block.get(module, {}).items()}
