"""Makes a network's results NaN for an index out of range, where PyTorch raises an error.

An engine cannot raise on its data. Left alone, TensorRT would read zeros, or write anywhere.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from ..builder.arithmetic import maximum, minimum, product, reduce, where
from ..builder.movement import broadcast_shape, expand, unsqueeze
from ..builder.net import Net
from ..builder.value import Size, Value
from ..passes.indices import Lookup, lookups_in
from ..program.caches import LENGTH_AXIS, UPDATE
from ..program.source import aten_name
from .index_bounds import is_always_valid
from .ranges import SizeRanges

HIDDEN_FAULT = (
    "A bool or 8-bit output depends on it, and an engine can show an index out of range only in "
    "floats, int32 or int64. Return one of those types, or clamp the indices once they are "
    "integers."
)
_SPREAD_NAN = frozenset(
    """
    add alias cat clone contiguous detach div dropout expand flatten gelu layer_norm linear mean mul
    permute reshape rms_norm silu squeeze sub sum tanh to _to_copy transpose unflatten
    unsqueeze view _unsafe_view
    """.split()  # noqa: SIM905
)
"""If any operand of these holds NaN, so does the result. A GPU's ReLU may turn NaN into 0."""


class IndexGuard:
    """For one network, or one body of a loop or branch."""

    def __init__(self) -> None:
        self._faults: list[Value] = []
        """Scalars, of which each is true if some index is out of range."""
        self._bad_rows: dict[Node, Value] = {}

    @property
    def faults(self) -> int:
        return len(self._faults)

    def operands(
        self, node: Node, values: Mapping[Node, Any], sizes: SizeRanges, is_own: bool
    ) -> dict[Node, Any]:
        """What `node` is to read in place of its indices, which is always in range.

        `is_own` says that it is a node of the model, and not of an operator's definition.
        """
        safe: dict[Node, Any] = {}
        if node.target is UPDATE:
            cache, positions, update = (values[source] for source in node.args)  # type: ignore[index]
            last_start = cache.size(LENGTH_AXIS) - update.size(LENGTH_AXIS)
            start = reduce("MIN", positions, None)
            shift = maximum(minimum(start, last_start), 0) - start
            self.add_fault(~shift.eq(0))
            safe[node.all_input_nodes[1]] = positions + shift
        if aten_name(node) == "masked_scatter":  # The mask may ask for more than the source has.
            x, mask, source = (values[operand] for operand in node.args)  # type: ignore[index]
            if mask.const is None or min(source.dims, default=0) < 0:
                wanted = expand(mask, broadcast_shape([x, mask])).to(torch.int64)
                self.add_fault(reduce("SUM", wanted, None) > product(source.shape))
        for lookup in lookups_in(node):
            index = safe.get(lookup.indices, values[lookup.indices])
            if index.const is not None and isinstance(lookup.size, int):
                continue  # Constant indices into a fixed size were tried on the examples.
            if 0 in index.dims or is_always_valid(lookup, values, sizes):
                continue
            safe[lookup.indices] = clamped(index, _size(lookup, values), lookup.from_the_end)
            is_outside = ~safe[lookup.indices].eq(index)
            if is_own and aten_name(node) == "embedding" and _nan_reaches_the_outputs(node):
                self._bad_rows[node] = unsqueeze(is_outside, -1)
            else:
                self.add_fault(is_outside)
        return safe

    def add_fault(self, is_outside: Value) -> None:
        # A sum, since the maximum of no elements is not 0.
        self._faults.append(reduce("SUM", is_outside.to(torch.int32), None) > 0)

    def any_fault(self, net: Net) -> Value:
        if len(self._faults) > 1:
            self._faults = [functools.reduce(operator.or_, self._faults)]
        return self._faults[0] if self._faults else net.value(False)

    def result(self, node: Node, value: Any) -> Any:
        """An embedding's rows are NaN from the start where that suffices. It saves a kernel."""
        return where(self._bad_rows[node], math.nan, value) if node in self._bad_rows else value

    def output(self, value: Any) -> Any:
        """NaN or the least integer throughout, if an index was out of range."""
        if not self._faults or not isinstance(value, Value) or not can_show_a_fault(value.dtype):
            return value
        mark = math.nan if value.is_float else torch.iinfo(value.dtype).min
        return where(self.any_fault(value.net), mark, value)


def clamped(index: Value, size: Size, from_the_end: bool) -> Value:
    return maximum(minimum(index, size - 1), -size if from_the_end else 0).to(index.dtype)


def can_show_a_fault(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype in (torch.int32, torch.int64)


def hidden_faults(guarded: Sequence[Node], outputs: Sequence[Node]) -> list[Node]:
    """The guarded nodes whose fault would leave a plausible value in an output."""
    results = [node for node in outputs if node.target is not UPDATE]
    types = {node: getattr(node.meta.get("val"), "dtype", torch.int64) for node in results}
    pending = [node for node in results if not can_show_a_fault(types[node])]
    if results and len(pending) == len(results):
        pending = list(outputs)  # No output can show the fault of a cache's update either.
    sources: set[Node] = set()
    while pending:
        node = pending.pop()
        if node not in sources and aten_name(node) != "sym_size":
            sources.add(node)
            pending += node.all_input_nodes
    return [node for node in guarded if node in sources]


def _size(lookup: Lookup, values: Mapping[Node, Any]) -> Size:
    if isinstance(lookup.size, int):
        return lookup.size
    table = values[lookup.table]  # type: ignore[index]
    table = getattr(table, "real", table)
    size: Size = product(table.shape) if lookup.axis is None else table.size(lookup.axis)
    return size + lookup.spare


def _nan_reaches_the_outputs(start: Node) -> bool:
    """Whether NaN in a node's result shows in every output that depends on it."""
    dependent, with_nan = {start}, {start}
    for node in start.graph.nodes:
        sources = node.all_input_nodes
        if node.op == "output":
            return all(source in with_nan for source in sources if source in dependent)
        if not dependent.isdisjoint(sources):
            dependent.add(node)
            if _spreads_nan(node) and not with_nan.isdisjoint(sources):
                with_nan.add(node)
    return False


def _spreads_nan(node: Node) -> bool:
    name = aten_name(node)
    fake = node.meta.get("val")
    if not isinstance(fake, torch.Tensor) or not fake.is_floating_point():
        return False
    if name == "slice":  # Such as `x[:, 0:]`, which keeps everything.
        return str(fake.shape) == str(node.all_input_nodes[0].meta["val"].shape)
    return name in _SPREAD_NAN
