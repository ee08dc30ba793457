"""Explains the tensors that no recorded op made."""

import re
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from graph_logger.recorder import compat
from graph_logger.recorder.inventory import Inventory
from graph_logger.recorder.steps import Link, Step
from graph_logger.recorder.tensors import TensorInfo, TensorTable, borrows_memory


class AutogradBridge:
    """Recovers edges across code that PyTorch does not report, from what autograd kept.

    Scripted functions, C++ extensions and the kernels in custom autograd functions never reach a
    function mode. Autograd numbers its nodes in order, so the numbers that were given out during
    each recorded op tell which nodes are accounted for, with no need to keep a tensor.
    """

    def __init__(self, steps: list[Step]) -> None:
        self._steps = steps
        self._first = compat.next_sequence_number()
        self._spans: list[tuple[int, int, int]] = []
        self._indexed = 0
        # Notes go on autograd's nodes, under this key. A node's number would not identify it,
        # since an accelerator's backward pass makes nodes on a thread that counts for itself.
        self._key = object()

    def remember(self, tensor: Tensor, links: tuple[Link, ...]) -> None:
        """Note the source of a tensor whose autograd node has no number of a recorded op."""
        if tensor.grad_fn is not None:
            node: Any = tensor.grad_fn
            node.metadata[self._key, tensor.output_nr] = links

    def made_unseen(self, tensor: Tensor) -> bool:
        """Whether the tensor's autograd node was made during the pass, but by no recorded op."""
        if tensor.grad_fn is None:
            return False
        number = compat.sequence_number(tensor.grad_fn)
        return number >= self._first and self._step_at(number) is None

    def sources(self, tensor: Tensor) -> tuple[list[Link], list[Tensor]]:
        """The nearest steps and the leaf tensors behind the tensor in the autograd graph."""
        links: list[Link] = []
        leaves: list[Tensor] = []
        seen: set[tuple[Any, int]] = set()
        pending: list[tuple[Any, int]] = [(tensor.grad_fn, tensor.output_nr)]
        while pending:
            node, output = entry = pending.pop()
            if node is None or entry in seen:
                continue
            seen.add(entry)
            if hasattr(node, "variable"):
                leaves.append(node.variable)
                continue
            number = compat.sequence_number(node)
            step = self._step_at(number)
            if (self._key, output) in node.metadata:
                links += node.metadata[self._key, output]
            elif step is not None:
                links.append((step, min(output, len(self._steps[step].outputs) - 1), "data"))
            elif number >= self._first:
                pending += reversed(node.next_functions)
        return links, leaves

    def _step_at(self, number: int) -> int | None:
        for index in range(self._indexed, len(self._steps)):
            first, last = self._steps[index].autograd_span
            if last > first and self._steps[index].outputs:
                self._spans.append((first, last, index))
        self._indexed = len(self._steps)
        position = bisect_right(self._spans, number, key=lambda span: span[0]) - 1
        if position >= 0 and number < self._spans[position][1]:
            return self._spans[position][2]
        return None


def inputs_behind(output: Tensor, inputs: list[Tensor]) -> set[int]:
    """The ids of those inputs of an op to which autograd leads from one of its outputs."""
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    if any(output is tensor for tensor in wanted):
        return {id(output)}
    ids = {id(tensor) for tensor in wanted}
    entries = {(t.grad_fn, t.output_nr): id(t) for t in wanted if t.grad_fn is not None}
    found: set[int] = set()
    seen: set[Any] = {None}
    pending: list[tuple[Any, int]] = [(output.grad_fn, output.output_nr)]
    while pending and len(found) < len(ids):
        node, _ = entry = pending.pop()
        if entry in entries:
            found.add(entries[entry])
        elif hasattr(node, "variable"):
            found |= ids & {id(node.variable)}
        elif node not in seen:
            seen.add(node)
            pending += node.next_functions
    return found


class Exports:
    """The steps that handed values to Python, such as `numpy` and `item`."""

    def __init__(self) -> None:
        self._waiting: list[int] = []
        self._claimed: list[int] = []
        # Each float is held, so that its id is not reused.
        self.floats: dict[int, tuple[float, int]] = {}

    def add(self, step: int, kind: str, result: Any) -> None:
        """Note what `step` exported."""
        if type(result) is float:
            self.floats[id(result)] = (result, step)
        elif kind == "array":
            self._waiting.append(step)

    def claim(self, *, again: bool) -> list[Link]:
        """The likely sources of array data that comes in now: all exports since the last claim.

        With none, and `again`, it is taken for a second result of the last round trip.
        """
        if self._waiting:
            self._claimed = self._waiting
            self._waiting = []
        elif not again:
            return []
        return [(step, 0, "lost") for step in self._claimed]

    def links_for(self, arguments: list[Any]) -> list[Link]:
        """The exports whose very float is among an op's arguments."""
        listed = [item for argument in arguments if type(argument) is list for item in argument]
        found = (self.floats.get(id(argument)) for argument in [*arguments, *listed])
        return [(entry[1], 0, "lost") for entry in found if entry is not None]


UNNAMED_INPUT = "tensor"
_MAX_FRUITLESS_SCANS = 8


class Origins:
    """Adds the step behind a parameter, buffer, constant, or the result of unseen code."""

    def __init__(
        self, inventory: Inventory, table: TensorTable, on_source: Callable[[Step, Tensor], None]
    ) -> None:
        self._on_source = on_source
        self._inventory = inventory
        self._table = table
        self._scans_left = _MAX_FRUITLESS_SCANS
        self.bridge = AutogradBridge(table.steps)
        self.exports = Exports()

    def explain(
        self, tensor: Tensor, reader: Step, module: str, *, may_be_input: bool
    ) -> TensorInfo:
        """Find the origin of a tensor that `reader`, in `module`, is the first to use."""
        value = self._held_or_alias(tensor, reader, module)
        if value is not None:
            return value
        if self.bridge.made_unseen(tensor):
            step = self._beside(reader, "op", _function_name(tensor))
            step.hides = "ops"
            self._add_autograd_sources(step, tensor, module, lambda _: True)
            return self.add_source(step, tensor)

        name = self._inventory.attribute_name(tensor, module)
        if name is None and self._scans_left:  # The pass may have added to the model.
            self._inventory.rescan()
            value = self._held_or_alias(tensor, reader, module)
            if value is not None:
                return value
            self._scans_left -= 1
        if name is None and module:
            name = self._inventory.name_within_objects(tensor, module)
        return self._unknown_tensor(tensor, reader, name, may_be_input)

    def _held_or_alias(self, tensor: Tensor, reader: Step, module: str) -> TensorInfo | None:
        """The value of a parameter, a buffer, or another name for a known tensor."""
        inventory = self._inventory
        parameter = inventory.parameter_name(tensor) or inventory.slot_name(tensor, [module])
        if parameter is None and (isinstance(tensor, nn.Parameter) or inventory.flattened):
            parameter = inventory.slot_name(tensor, inventory.modules)
        if parameter is not None:
            if inventory.parameters[parameter] is not tensor:
                inventory.stood_in_for.add(parameter)
            value = self._table.bind(tensor, (), -1, parameter)
            self._table.bind_wrapped(tensor, value)
            return value
        buffer = inventory.buffer_name(tensor, module)
        if buffer is not None:
            step = self._beside(reader, "buffer", "buffer")
            step.name = buffer
            step.links += self._table.borrowed_writes(tensor)
            step.detached = bool(step.links)
            return self.add_source(step, tensor, preexisting=True)
        alias = self._table.alias_of(tensor)
        return alias and self._table.bind(tensor, alias.links, alias.as_of, alias.parameter)

    def complete_function(
        self, tensor: Tensor, value: TensorInfo, reader: Step, module: str, grad_expected: bool
    ) -> TensorInfo:
        """Add what a custom autograd function did that its visible ops do not account for."""
        inner = self._table.steps[value.links[0][0]]
        if self.bridge.made_unseen(tensor):
            step = self._beside(inner, "op", _function_name(tensor))
            step.function = compat.FunctionScope()
            reached = _Ancestry(self._table.steps, value)
            self._add_autograd_sources(step, tensor, module, lambda source: source not in reached)
            if inner.recomputed or not (step.links or step.parameters):
                self.bridge.remember(tensor, value.links)
                return value
            step.hides = "ops"
        elif grad_expected and inner.recomputed and _lacks_gradient(tensor) and not inner.detached:
            step = self._beside(inner, "op", "checkpoint")
            step.detached = True
            step.detached_because = "since a reentrant checkpoint did not return this tensor"
        else:
            return value
        step.links += value.links
        return self.add_source(step, tensor)

    def _unknown_tensor(
        self, tensor: Tensor, reader: Step, name: str | None, is_input: bool
    ) -> TensorInfo:
        is_parameter = isinstance(tensor, nn.Parameter)
        if name is not None or is_parameter:
            step = self._beside(reader, "constant", "constant")
            step.name = name or "parameter"
            if is_parameter and tensor.requires_grad and not is_input:
                step.role = "unregistered parameter"
            return self.add_source(step, tensor, preexisting=True)
        borrowed = borrows_memory(tensor)
        lost = self.exports.claim(again=borrowed) if borrowed or not is_input else []
        kind = "input" if is_input and not lost else "untracked"
        step = self._beside(reader, kind, kind)
        if kind == "input":
            step.name = UNNAMED_INPUT
            step.call = None
        step.links += lost
        return self.add_source(step, tensor)

    def _add_autograd_sources(
        self, step: Step, tensor: Tensor, module: str, wanted: Callable[[int | str], bool]
    ) -> None:
        links, leaves = self.bridge.sources(tensor)
        for leaf in leaves:
            value = self._table.known(leaf) or self.explain(leaf, step, module, may_be_input=False)
            links += value.links
            if value.parameter is not None and wanted(value.parameter):
                step.parameters += (value.parameter,)
        step.links += [link for link in links if wanted(link[0])]

    def add_source(self, step: Step, tensor: Tensor, *, preexisting: bool = False) -> TensorInfo:
        """Add a step that gives just this tensor."""
        value = self._table.add_source(step, tensor, preexisting=preexisting)
        self._table.bind_wrapped(tensor, value)
        self.bridge.remember(tensor, value.links)
        self._on_source(step, tensor)
        return value

    @staticmethod
    def _beside(reader: Step, kind: str, op: str) -> Step:
        step = Step(kind, op, reader.call, reader.site)
        step.bookkeeping = reader.bookkeeping
        return step


class _Ancestry:
    """The steps and parameters that feed a value from within, or into, a custom function."""

    def __init__(self, steps: list[Step], value: TensorInfo) -> None:
        self._found: set[int | str] = set()
        pending = [link[0] for link in value.links]
        while pending:
            index = pending.pop()
            if index not in self._found:
                self._found.add(index)
                if steps[index].function:
                    self._found.update(steps[index].parameters)
                    pending += [link[0] for link in steps[index].links if link[2] != "shape"]

    def __contains__(self, source: int | str) -> bool:
        return source in self._found


def _lacks_gradient(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and not tensor.requires_grad


def _function_name(tensor: Tensor) -> str:
    """What autograd calls the last operation, such as "Mul" for `MulBackward0`."""
    name = tensor.grad_fn.name() if tensor.grad_fn is not None else ""
    name = re.sub(r"Backward\d*$", "", name.rpartition("::")[2].rstrip(">"))
    return name or "unseen"
