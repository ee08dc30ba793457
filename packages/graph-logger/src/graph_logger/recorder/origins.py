"""Explains the tensors that no recorded op made."""

import re
from collections.abc import Callable

from torch import Tensor, nn

from graph_logger.recorder import internals
from graph_logger.recorder.aliasing import borrows_memory
from graph_logger.recorder.autograd_bridge import AutogradBridge
from graph_logger.recorder.exports import Exports
from graph_logger.recorder.flow import Flow
from graph_logger.recorder.inventory import Inventory
from graph_logger.recorder.steps import Step, Value

_MAX_FRUITLESS_SCANS = 8


class Origins:
    """Adds the step behind a parameter, buffer, constant, or the result of unseen code."""

    def __init__(self, inventory: Inventory, flow: Flow) -> None:
        self._inventory = inventory
        self._flow = flow
        self._scans_left = _MAX_FRUITLESS_SCANS
        self.bridge = AutogradBridge(flow.steps)
        self.exports = Exports()

    def explain(self, tensor: Tensor, reader: Step, module: str, *, may_be_input: bool) -> Value:
        """Give a value to a tensor that `reader`, in `module`, is the first to use."""
        value = self._part_of_model(tensor, reader)
        if value is not None:
            return value
        base = internals.base_of(tensor)
        while base is not None:
            known = self._flow.known(base)
            if known is not None:
                return self._flow.bind(tensor, known[1], known[3], known[4])
            base = internals.base_of(base)
        if self.bridge.made_unseen(tensor):
            step = self._beside(reader, "op", _function_name(tensor))
            self._add_autograd_sources(step, tensor, module, lambda _: True)
            return self._add(step, tensor)

        name = self._inventory.attribute_name(tensor, module)
        if name is None and self._scans_left:  # The pass may have added to the model.
            self._inventory.rescan()
            value = self._part_of_model(tensor, reader)
            if value is not None:
                return value
            self._scans_left -= 1
        if name is None and module:
            name = self._inventory.name_within_objects(tensor, module)
        return self._stranger(tensor, reader, name, may_be_input)

    def complete_function(self, tensor: Tensor, value: Value, reader: Step, module: str) -> Value:
        """Add what a custom autograd function read that its visible ops do not account for."""
        if not self.bridge.made_unseen(tensor):
            return value
        step = self._beside(reader, "op", _function_name(tensor))
        step.shielded = True
        reached = _Ancestry(self._flow.steps, value)
        self._add_autograd_sources(step, tensor, module, lambda source: source not in reached)
        if not step.links and not step.parameters:
            self.bridge.remember(tensor, value[1])
            return value
        inner = self._flow.steps[value[1][0][0]]
        step.call, step.site = inner.call, inner.site
        step.links += value[1]
        return self._add(step, tensor)

    def _part_of_model(self, tensor: Tensor, reader: Step) -> Value | None:
        parameter = self._inventory.parameter_name(tensor)
        if parameter is not None:
            return self._flow.bind(tensor, (), -1, parameter)
        buffer = self._inventory.buffers.get(id(tensor))
        if buffer is None:
            return None
        step = self._beside(reader, "buffer", "buffer")
        step.name = buffer[0]
        step.links += self._flow.borrowed_writes(tensor)
        step.detached = bool(step.links)
        return self._add(step, tensor, preexisting=True)

    def _stranger(self, tensor: Tensor, reader: Step, name: str | None, is_input: bool) -> Value:
        is_parameter = isinstance(tensor, nn.Parameter)
        if name is not None or is_parameter:
            step = self._beside(reader, "constant", "constant")
            step.name = name or "parameter"
            step.unregistered = is_parameter and tensor.requires_grad and not is_input
            return self._add(step, tensor, preexisting=True)
        borrowed = borrows_memory(tensor)
        lost = self.exports.claim(again=borrowed) if borrowed or not is_input else []
        kind = "input" if is_input and not lost else "untracked"
        step = self._beside(reader, kind, kind)
        if kind == "input":
            step.name, step.call = "tensor", None
        step.links += lost
        return self._add(step, tensor)

    def _add_autograd_sources(
        self, step: Step, tensor: Tensor, module: str, wanted: Callable[[int | str], bool]
    ) -> None:
        links, leaves = self.bridge.sources(tensor)
        for leaf in leaves:
            value = self._flow.known(leaf) or self.explain(leaf, step, module, may_be_input=False)
            links += value[1]
            if value[4] is not None and wanted(value[4]):
                step.parameters += (value[4],)
        step.links += [link for link in links if wanted(link[0])]

    def _add(self, step: Step, tensor: Tensor, *, preexisting: bool = False) -> Value:
        value = self._flow.add_source(step, tensor, preexisting=preexisting)
        self.bridge.remember(tensor, value[1])
        return value

    @staticmethod
    def _beside(reader: Step, kind: str, op: str) -> Step:
        step = Step(kind, op, reader.call, reader.site)
        step.chore = reader.chore
        return step


class _Ancestry:
    """The steps and parameters that feed a value from within, or into, a custom function."""

    def __init__(self, steps: list[Step], value: Value) -> None:
        self._found: set[int | str] = set()
        pending = [link[0] for link in value[1]]
        while pending:
            index = pending.pop()
            if index not in self._found:
                self._found.add(index)
                if steps[index].shielded:
                    self._found.update(steps[index].parameters)
                    pending += [link[0] for link in steps[index].links if link[2] != "shape"]

    def __contains__(self, source: int | str) -> bool:
        return source in self._found


def _function_name(tensor: Tensor) -> str:
    """What autograd calls the last operation, such as "Mul" for `MulBackward0`."""
    name = tensor.grad_fn.name() if tensor.grad_fn is not None else ""
    name = re.sub(r"Backward\d*$", "", name.rpartition("::")[2].rstrip(">"))
    return name or "unseen"
