"""Steps that refuse an index out of range before a compiled module's engines run.

An engine cannot raise on its data. So indices that the model computes from integer inputs, such as
`edges[0]` or `ids + offset`, are also computed in PyTorch and compared with the size of their axis.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ..compat.torch_internals import expression_of, pytree
from ..io.operators import name_for
from ..passes.indices import Lookup, has_index_range, lookups_in
from ..passes.layout import ANY_LAYOUT
from ..program.program import Program
from ..program.source import place_of
from ..runtime.steps import Ref, Schedule, Step

aten = torch.ops.aten


@dataclass(frozen=True)
class IndexChecks:
    inputs: tuple[str, ...]
    steps: tuple[Step, ...]
    constants: dict[str, Any]
    covered: frozenset[str]
    """The names of the lookups of which every index is checked."""

    def run(self, tensors: Sequence[torch.Tensor]) -> None:
        """Raise `InputError` if these inputs of the program give an index out of range."""
        given = {name: x.cpu() for name, x in zip(self.inputs, tensors, strict=True)}
        values = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, self.constants) | given
        Schedule(self.inputs, self.steps, ()).run(values, _no_engine, torch.device("cpu"))


def index_checks_of(program: Program) -> IndexChecks:
    writer = _Writer(program)
    inputs = tuple(node.name for node in program.inputs)
    return IndexChecks(inputs, tuple(writer.steps), writer.constants, frozenset(writer.covered))


def _no_engine(name: str) -> Any:
    raise AssertionError(f"An index check runs no engine, but names {name}.")


class _Writer:
    def __init__(self, program: Program) -> None:
        self.steps: list[Step] = []
        self.constants: dict[str, Any] = {}
        self.covered: set[str] = set()
        self._program = program
        self._results: dict[str, Ref] = {}
        """By the text of their call, since each layer of a model may take the same indices anew."""
        self._refs = {node: Ref(node.name) for node in program.inputs}
        self._checked: set[Ref] = set()
        from_inputs = _computed_from_integer_inputs(program)
        for node in program.calls:
            checked = [
                has_index_range(lookup)
                or (lookup.indices in from_inputs and self._check(node, lookup))
                for lookup in lookups_in(node)
            ]
            if checked and all(checked):
                self.covered.add(node.name)

    def _check(self, node: Node, lookup: Lookup) -> bool:
        """Add the steps for one lookup. False if its size is not known before the engines run."""
        size = self._size(lookup.size - lookup.spare)
        if size is None:
            return False
        size = self._call(operator.add, size, lookup.spare) if lookup.spare else size
        index = self._ref(lookup.indices)
        least = self._call(operator.neg, size) if lookup.from_the_end else 0
        too_small = self._call(aten.lt.Scalar, index, least)
        too_large = self._call(aten.ge.Scalar, index, size)
        outside = self._call(aten.logical_or.default, too_small, too_large)
        if outside not in self._checked:
            self._checked.add(outside)
            is_valid = self._call(aten.logical_not.default, self._call(aten.any.default, outside))
            # The message is saved with the module, so it holds no path of the user's.
            place = dataclasses.replace(place_of(node), source="")
            message = f"An index is out of range in {place}."
            self._call(
                aten._assert_scalar.default, self._call(aten.item.default, is_valid), message
            )
        return True

    def _size(self, size: Any) -> int | Ref | None:
        """None for a dynamic size that no input has. The engine's own guard covers those."""
        if isinstance(size, int):
            return size
        for node in self._program.inputs:
            for axis, other in enumerate(node.meta["val"].shape):
                if not isinstance(other, int) and expression_of(other) == expression_of(size):
                    return self._call(aten.sym_size.int, self._refs[node], axis)
        return None

    def _ref(self, node: Node) -> Ref:
        if node in self._refs:
            return self._refs[node]
        if node.op == "get_attr":
            ref = Ref(f"index_check.{node.name}")
            self.constants[ref.name] = self._program.constants[node].clone()
        else:
            args, kwargs = map_arg((node.args, node.kwargs), self._ref)  # type: ignore[arg-type]
            ref = self._call(ANY_LAYOUT.get(node.target, node.target), *args, **kwargs)
        self._refs[node] = ref
        return ref

    def _call(self, target: Any, /, *args: Any, **kwargs: Any) -> Ref:
        text = repr((target, args, kwargs))
        if text not in self._results:
            self._results[text] = Ref(f"index_check.{len(self.steps)}")
            self.steps.append(Step(target, args, kwargs, (self._results[text].name,)))
        return self._results[text]


def _computed_from_integer_inputs(program: Program) -> set[Node]:
    """The nodes that depend on the values of inputs, and need only arithmetic on integers."""
    integers: set[Node] = set()
    from_inputs: set[Node] = set()
    for node in program.graph.nodes:
        sources = node.all_input_nodes
        if node.target is aten.sym_size.int and sources[0].op == "placeholder":
            integers.add(node)
        elif _is_integer_step(node) and integers.issuperset(sources):
            integers.add(node)
            if node in program.inputs or not from_inputs.isdisjoint(sources):
                from_inputs.add(node)
    return from_inputs


def _is_integer_step(node: Node) -> bool:
    fakes = pytree.tree_leaves(node.meta.get("val"))
    if any(torch.is_tensor(x) and (x.is_floating_point() or x.is_complex()) for x in fakes):
        return False
    if node.op != "call_function":
        return True
    # A random or custom operator need not give the same result twice.
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    is_ordinary = getattr(node.target, "namespace", "aten") == "aten"
    return is_ordinary and not is_random and name_for(node.target) is not None
