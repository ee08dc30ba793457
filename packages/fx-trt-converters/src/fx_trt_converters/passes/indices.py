"""Finds the tensors that serve as indices, and the range in which they are valid."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..compat.torch_internals import named_arguments
from ..program.source import aten_name

KEEP_EVERY_VALUE = frozenset(
    """
    alias clone contiguous detach expand flatten permute repeat reshape squeeze t to _to_copy
    transpose unflatten unsqueeze view
    """.split()  # noqa: SIM905
)
_ALONG_ONE_AXIS = frozenset(
    """
    gather index_add index_copy index_reduce index_select scatter scatter_add scatter_reduce
    """.split()  # noqa: SIM905
)
_BAGS = ("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
_LOOKUPS = {"embedding", "index", "index_fill", "index_put", "one_hot", "put", "take"}
_LOOKUPS |= {*_BAGS, *_ALONG_ONE_AXIS}


class Lookup(NamedTuple):
    """A read or write of a tensor at the positions that another one holds."""

    indices: Node
    table: Node | int
    """The tensor that is indexed, or just the number of valid positions."""
    axis: int | None = 0
    """None if the indices count all elements."""
    from_the_end: bool = False
    """Whether negative indices are valid."""
    spare: int = 0
    """How many positions after the last are valid, as the end of a bag is."""

    @property
    def size(self) -> Any:
        """The number of valid positions. It may be symbolic."""
        if isinstance(self.table, int):
            return self.table
        fake = self.table.meta["val"]
        is_flat = self.axis is None or fake.dim() == 0
        return (fake.numel() if is_flat else fake.shape[self.axis]) + self.spare


def lookups_in(node: Node) -> Iterator[Lookup]:
    """The lookups that one operation makes."""
    name = aten_name(node)
    if name not in _LOOKUPS:
        return
    given = named_arguments(node.target, node.args, dict(node.kwargs))
    if name == "embedding":
        yield Lookup(given["indices"], given["weight"])
    elif name in _BAGS:
        yield Lookup(given["indices"], given["weight"])
        yield Lookup(given["offsets"], given["indices"], spare=1)
    elif name in _ALONG_ONE_AXIS:
        yield Lookup(given["index"], given["self"], given["dim"])
    elif name == "index_fill":
        yield Lookup(given["index"], given["self"], given["dim"], from_the_end=True)
    elif name in ("put", "take"):
        yield Lookup(given["index"], given["self"], axis=None, from_the_end=True)
    elif name == "one_hot":
        if isinstance(given["num_classes"], int) and given["num_classes"] > 0:
            yield Lookup(given["self"], given["num_classes"])
    else:
        axis = 0
        for index in given["indices"]:
            if index is not None and _holds_indices(index):
                yield Lookup(index, given["self"], axis, from_the_end=True)
            is_mask = index is not None and not _holds_indices(index)
            axis += index.meta["val"].dim() if is_mask else 1


def index_range(node: Node) -> tuple[int, int] | None:
    """The least and greatest value for which every lookup by this tensor is valid, if it is one."""
    ranges = list(_ranges(node))
    if not ranges:
        return None
    return max(low for low, _ in ranges), min(high for _, high in ranges)


def has_index_range(lookup: Lookup) -> bool:
    """Whether the `index_range` of an input covers this lookup."""
    node = lookup.indices
    while _holds_indices(node) and aten_name(node) in KEEP_EVERY_VALUE:
        node = node.all_input_nodes[0]
    return node.op == "placeholder" and _holds_indices(node) and isinstance(lookup.size, int)


def _ranges(node: Node) -> Iterator[tuple[int, int]]:
    for user in node.users if _holds_indices(node) else ():
        if aten_name(user) in KEEP_EVERY_VALUE and user.args[0] is node:
            yield from _ranges(user)
        for lookup in lookups_in(user):
            if lookup.indices is node and isinstance(size := lookup.size, int):
                yield -size if lookup.from_the_end else 0, size - 1


def _holds_indices(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) in (torch.int32, torch.int64)
