"""Checks many tensors for NaN and infinity, and waits for each device once."""

from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from graph_logger.recorder import compat
from graph_logger.recorder.values import readable, summary

Key = TypeVar("Key", bound=Hashable)

_LARGE = 1 << 16


def suspects(groups: Mapping[Key, Iterable[Tensor]]) -> set[Key]:
    """The groups that may hold a NaN or an infinity, or whose finite values overflow a sum."""
    totals: dict[torch.device, list[tuple[Key, Tensor]]] = {}
    with torch.no_grad():
        for key, tensors in groups.items():
            for (device, _), alike in _by_kind(tensors).items():
                sums = map(_total, alike) if device.type == "cpu" else compat.norms(alike)
                totals.setdefault(device, []).append(
                    (key, torch.stack(list(sums)).isfinite().all())
                )
        found = set()
        for entries in totals.values():
            verdicts = torch.stack([is_finite for _, is_finite in entries]).tolist()
            found |= {key for (key, _), good in zip(entries, verdicts, strict=True) if not good}
    return found


def non_finite(tensors: Mapping[str, Tensor]) -> dict[str, frozenset[str]]:
    """Exactly which tensors hold which of "nan", "inf" and "-inf"."""
    return {
        name: kinds for name, tensor in tensors.items() if (kinds := summary(tensor).non_finite)
    }


def _total(values: Tensor) -> Tensor:
    """A number that is not finite if any of the values is not.

    The time goes into reading memory, and a CPU reads two streams faster than one. So this is the
    dot product of the two halves, in which even zero times infinity gives NaN.
    """
    count = values.numel()
    if values.dtype != torch.float32 or count < _LARGE or count % 2 or not values.is_contiguous():
        return values.sum()
    return torch.dot(*values.view(2, -1).unbind())


def _by_kind(tensors: Iterable[Tensor]) -> dict[tuple[torch.device, torch.dtype], list[Tensor]]:
    kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        is_float = tensor.is_floating_point() or tensor.is_complex()
        # No kernel sums the floats of one byte.
        if is_float and (values := readable(tensor)) is not None and values.element_size() > 1:
            kinds.setdefault((values.device, values.dtype), []).append(values)
    return kinds
