"""`torch.cond` and `torch.while_loop`, whose arguments are graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from ..builder.control import Conditional, Loop
from ..builder.net import Net
from ..builder.value import Value, carrier_of
from ..compat.torch_internals import pytree
from ..errors import UnsupportedError
from .index_guards import IndexGuard

Run = Callable[[GraphModule, Sequence[Any], IndexGuard], Any]
"""Adds the layers of a graph, and returns its results."""


def cond(
    net: Net,
    run: Run,
    guard: IndexGuard,
    predicate: Value | bool,
    if_true: GraphModule,
    if_false: GraphModule,
    operands: Sequence[Any],
) -> Any:
    condition = net.value(predicate, torch.bool)
    if condition.const is not None:
        return run(if_true if condition.const else if_false, operands, guard)
    # Weights and sizes stay outside, where layers can still treat them as such.
    formals = if_true.graph.find_nodes(op="placeholder")
    varying = [
        index
        for index, (x, formal) in enumerate(zip(operands, formals, strict=True))
        if isinstance(x, Value) and x.const is None and isinstance(formal.meta["val"], torch.Tensor)
    ]
    branches = Conditional(condition, _carried(net, [operands[index] for index in varying]))
    results = []
    guards = (IndexGuard(), IndexGuard())
    for graph, inner in zip((if_true, if_false), guards, strict=True):
        given = dict(enumerate(operands)) | dict(zip(varying, branches.enter(), strict=True))
        results.append(_carried(net, run(graph, list(given.values()), inner)))
    if any(inner.faults for inner in guards):
        guard.add_fault(branches.join(*(inner.any_fault(net) for inner in guards)))
    return [branches.join(a, b) for a, b in zip(*results, strict=True)]


def while_loop(
    net: Net,
    run: Run,
    guard: IndexGuard,
    condition: GraphModule,
    body: GraphModule,
    initial: Sequence[Any],
    others: Sequence[Any],
) -> Any:
    loop = Loop(_carried(net, initial))
    operands = [*loop.state, *others]
    in_condition, in_body = IndexGuard(), IndexGuard()
    goes_on = _carried(net, run(condition, operands, in_condition))[0]
    following = _carried(net, run(body, operands, in_body))
    # With a clamped index, the loop might never end. So it stops at the first fault.
    if in_condition.faults:
        goes_on = goes_on & ~in_condition.any_fault(net)
    if in_body.faults:
        goes_on = goes_on & ~loop.carry(net.value(False))
        following.append(in_body.any_fault(net))
    loop.run_while(goes_on)
    results = loop.close(following)
    if in_body.faults:
        guard.add_fault(results.pop())
    if in_condition.faults:  # The last test's fault cannot leave the loop, so repeat the test.
        run(condition, [*results, *others], guard)
    return results


def _carried(net: Net, results: Any) -> list[Value]:
    leaves = pytree.tree_leaves(results)
    if not all(isinstance(x, Value) and not x.dtype.is_complex for x in leaves):
        raise UnsupportedError("Only real tensors can be the state of a loop or leave a branch.")
    return [net.value(x, carrier_of(x.dtype)) for x in leaves]


CONVERTERS: dict[str, Callable[..., Any]] = {"cond": cond, "while_loop": while_loop}
