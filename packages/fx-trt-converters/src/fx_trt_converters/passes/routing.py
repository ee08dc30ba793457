"""Rewrites experts that pick their tokens with a mask, so that no shape depends on data.

`y[mask] = expert(x[mask])` becomes `y = where(mask, expert(x), y)`, and likewise for the indices of
`torch.where(mask)` with `index_add`. That holds only if everything between the picking and the
writing back treats each row on its own. Otherwise the graph stays as it is.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from ..compat.torch_internals import expression_of, fake_result, hint_of, named_arguments, pytree
from ..program.program import example_of
from ..program.source import name_of
from .indices import Lookup, lookups_in

aten = torch.ops.aten
# If the picked rows are still an axis of the result, these worked along other axes.
_ROW_WISE = frozenset(
    """
    linear matmul mm addmm layer_norm rms_norm dropout to _to_copy type_as clone contiguous alias
    detach unsqueeze squeeze select chunk split split_with_sizes unbind cat sum mean gelu silu
    getitem where index index_select embedding view reshape softmax
    """.split()  # noqa: SIM905
)


def make_routing_dense(graph: Graph) -> bool:
    """True if the graph changed."""
    changed = False
    for node in list(graph.nodes):
        mask = _mask_of(node) if node.users else None
        if mask is not None:
            changed |= _Routing(node, mask).rewrite()
    return changed


def _kind(node: Node) -> str:
    return name_of(node.target).removeprefix("aten.").split(".")[0]


def _tensors(value: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(example_of(value)) if isinstance(x, torch.Tensor)]


def _mask_of(node: Node) -> Node | None:
    """The mask with which a node picks rows, if it does."""
    if node.target in (aten.where.default, aten.nonzero_numpy.default):
        found: Any = node.args
    elif node.target is aten.index.Tensor:
        found = node.args[1]
    else:
        return None
    is_mask = len(found) == 1 and example_of(found[0]).dtype == torch.bool
    return found[0] if is_mask and hint_of(_tensors(node)[0].shape[0]) is None else None


class _Routing:
    def __init__(self, source: Node, mask: Node) -> None:
        self._graph = source.graph
        self._source = source
        self._mask = mask
        self._count = expression_of(_tensors(source)[0].shape[0])
        self._rank = example_of(mask).dim()
        self._inside = [node for node in self._graph.nodes if self._varies(node)]
        # PyTorch gives each use of one mask the same count.
        self._sources = [node for node in self._inside if _mask_of(node) is mask]
        self._sinks = [
            node
            for node in self._graph.nodes
            if node not in self._inside and any(map(self._varies, node.all_input_nodes))
        ]

    def _mentions(self, size: Any) -> bool:
        return hasattr(size, "node") and self._count in expression_of(size).free_symbols

    def _varies(self, node: Node) -> bool:
        leaves = pytree.tree_leaves(example_of(node)) if node.op == "call_function" else []
        return any(self._mentions(size) for x in leaves for size in getattr(x, "shape", [x]))

    def _axis(self, fake: torch.Tensor) -> int | None:
        """The one axis that has the picked rows."""
        axes = [axis for axis, size in enumerate(fake.shape) if self._mentions(size)]
        is_plain = len(axes) == 1 and expression_of(fake.shape[axes[0]]) == self._count
        return axes[0] if is_plain else None

    def _is_row_wise(self, node: Node) -> bool:
        results = _tensors(node)
        kind = _kind(node)
        if not results:  # The count may be checked and may shape a view, but is no number to use.
            return all(not _tensors(u) or _kind(u) in ("view", "reshape") for u in node.users)
        axis = self._axis(results[0])
        if axis is None or any(self._axis(x) is None for x in results):
            return False
        if kind in ("view", "reshape"):
            before = _tensors(node.args[0])[0]
            leading = (*before.shape[: self._axis(before)], *results[0].shape[:axis])
            return all(isinstance(size, int) and size == 1 for size in leading)
        if kind == "softmax":
            return bool(example_of(node.args[1]) % results[0].dim() != axis)
        if kind in ("index", "index_select", "embedding"):
            return not self._varies(node.all_input_nodes[0]) and _mask_of(node) is None
        return kind in _ROW_WISE or torch.Tag.pointwise in getattr(node.target, "tags", ())

    def _coordinate(self, index: Any) -> int | None:
        """Which of the results of `torch.where(mask)` an argument is."""
        is_part = getattr(index, "target", None) is operator.getitem
        return int(index.args[1]) if is_part and index.args[0] in self._sources else None

    def _writes_back(self, node: Node) -> bool:
        if node.target is aten._assert_scalar.default:
            return True
        if node.target not in (aten.index_add.default, aten.index_put.default):
            return False
        given = named_arguments(node.target, node.args, dict(node.kwargs))
        target, rows = (example_of(x) for x in (node.args[0], given.get("source", node.args[2])))
        sizes = list(example_of(self._mask).shape)
        if node.target is aten.index_add.default:
            axis = self._coordinate(given["index"])
            if axis is None or given["dim"] != 0:
                return False
            sizes = [sizes[axis]]
        else:
            indices = [x if x is self._mask else self._coordinate(x) for x in given["indices"]]
            if indices not in ([self._mask], list(range(self._rank))):
                return False
        if self._axis(rows) != 0 or rows.dim() != target.dim() - len(sizes) + 1:
            return False
        return list(map(str, sizes)) == list(map(str, target.shape[: len(sizes)]))

    def rewrite(self) -> bool:
        steps = [node for node in self._inside if node not in self._sources]
        if not self._sinks or not (
            all(map(self._is_row_wise, steps)) and all(map(self._writes_back, self._sinks))
        ):
            return False
        axes = {n: self._coordinate(n.args[2]) for n in self._sinks if _kind(n) == "index_add"}
        row_axes = {node: list(map(self._rows_to_blank, lookups_in(node))) for node in steps}
        for node in self._sinks:
            if node.target is aten._assert_scalar.default:
                self._graph.erase_node(node)
        for node in self._sources:
            with self._graph.inserting_before(node):
                self._pick_all(node)
        for node in steps:
            if node.users:
                for lookup, axis in zip(list(lookups_in(node)), row_axes[node], strict=True):
                    if axis is not None:
                        self._blank_other_rows(node, lookup.indices, axis)
                node.meta["val"] = self._fake(node.target, node.args, node.kwargs)
        for node in (node for node in self._sinks if _tensors(node)):
            with self._graph.inserting_before(node):
                self._replace(node, self._written(node, axes.get(node)))
        return True

    def _rows_to_blank(self, lookup: Lookup) -> int | None:
        """The axis of the picked rows, if the indices of the other rows may be out of range."""
        coordinate = self._coordinate(lookup.indices)
        sizes = example_of(self._mask).shape
        if coordinate is not None and str(sizes[coordinate]) == str(lookup.size):
            return None
        return self._axis(example_of(lookup.indices))

    def _blank_other_rows(self, node: Node, indices: Node, axis: int) -> None:
        """Rows that the mask leaves out, such as padding with the id -1, look up position 0."""
        with self._graph.inserting_before(node):
            shape = [-1] + [1] * (example_of(indices).dim() - axis - 1)
            is_picked = self._call(aten.reshape.default, self._mask, shape)
            blanked = self._call(aten.where.ScalarOther, is_picked, indices, 0)
        node.replace_input_with(indices, blanked)

    def _pick_all(self, node: Node) -> None:
        if node.target is aten.index.Tensor:
            self._replace(
                node, self._call(aten.flatten.using_ints, node.args[0], 0, self._rank - 1)
            )
            return
        for user in list(node.users):
            axis: Any = user.args[1]
            steps = self._call(aten.arange.default, self._sizes()[axis])
            steps = self._call(aten.view.default, steps, [-1] + [1] * (self._rank - axis - 1))
            grid = self._call(aten.expand_as.default, steps, self._mask)
            self._replace(user, self._call(aten.flatten.using_ints, grid))
        self._graph.erase_node(node)

    def _written(self, node: Node, axis: int | None) -> Node:
        given = named_arguments(node.target, node.args, dict(node.kwargs))
        target = given["self"]
        rows = given.get("source", node.args[2])
        mask = self._mask
        for _ in range(example_of(rows).dim() - 1):
            mask = self._call(aten.unsqueeze.default, mask, -1)
        rows = self._call(aten.unflatten.int, rows, 0, self._sizes())
        if axis is None and not given["accumulate"]:
            return self._call(aten.where.self, mask, rows, target)
        rows = self._call(aten.where.ScalarOther, mask, rows, 0)
        if axis is not None and (others := [a for a in range(self._rank) if a != axis]):
            rows = self._call(aten.sum.dim_IntList, rows, others)
        rows = self._call(aten.mul.Tensor, rows, given.get("alpha", 1))
        return self._call(aten.add.Tensor, target, rows)

    def _sizes(self) -> list[Any]:
        return [
            size if isinstance(size, int) else self._call(aten.sym_size.int, self._mask, axis)
            for axis, size in enumerate(example_of(self._mask).shape)
        ]

    def _fake(self, target: Any, args: Any, kwargs: Any) -> Any:
        call = functools.partial(target, *example_of(args), **example_of(kwargs))
        return fake_result(call, example_of(self._mask))

    def _call(self, target: Any, *args: Any) -> Node:
        node = self._graph.call_function(target, args)
        node.meta = self._source.meta | {"val": self._fake(target, args, {})}
        return node

    def _replace(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new)
        self._graph.erase_node(old)
