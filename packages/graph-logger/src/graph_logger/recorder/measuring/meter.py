"""Fills in the `Measurement` of each step. It reads tensors, and changes and keeps none."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakSet, ref

from torch import Tensor

from graph_logger.recorder import compat, ops
from graph_logger.recorder.inventory import Inventory
from graph_logger.recorder.measuring.backward import BackwardWatch
from graph_logger.recorder.measuring.memory import Activity, MemoryLog
from graph_logger.recorder.measuring.timing import Clock, Timing
from graph_logger.recorder.steps import Measurement, Step
from graph_logger.recorder.tensors import TensorTable
from graph_logger.recorder.values import Summary, storages, summary

_REARRANGING = frozenset({"view", "reshape", "transpose", "permute", "contiguous", "flatten"})


class Meter:
    """Measures the forward pass itself, and has the backward pass of each op watched.

    Attributes:
        optimizers: The optimizers that are known to belong to the step, by their ids.
    """

    def __init__(
        self, inventory: Inventory, table: TensorTable, safely: Callable[..., None]
    ) -> None:
        self.memory = MemoryLog()
        self.optimizers: dict[int, Any] = {}
        self._inventory = inventory
        self._table = table
        self._clock = Clock(self.memory)
        self._backward = BackwardWatch(self._clock, safely)
        held = [*inventory.parameters.values(), *(held for _, held in inventory.buffers.values())]
        self._counted = WeakSet(storages(held))
        self._saved_tensor_hooks_seen = False
        # The steps of the checkpoint that is running, and of each reentrant one by its call.
        self._checkpoint: list[Step] | None = None
        self._reentrant: dict[int, list[Step]] = {}
        self._bad_before_op: frozenset[str] = frozenset()
        self._bad_before_update: set[int] = set()
        self._gradient_sizes: dict[str, int] = {}
        self._last_read: tuple[ref[Tensor], Summary] | None = None

    def start(self, op: ops.Op, step: Step | None, arguments: Any, is_update: bool) -> Timing:
        """Start on an op. One that is not drawn, such as an optimizer's, has no step."""
        inputs = ops.flat_tensors(arguments)
        if step is not None:
            step.measurement = Measurement()
        if op.name in ops.RUNNING_STATISTICS:
            self._bad_before_op = _bad_statistics(inputs)
        return Timing(self._clock, op.name, "optimizer" if is_update else "forward", step, inputs)

    def on_op(self, step: Step, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Note all about an op that has just run."""
        if self._inventory.stood_in_for:  # Gathered copies of parameters are not counted.
            self._counted.update(storages(self._parameters_among(inputs).values()))
        self._join_checkpoint(step)
        measurement = self._measure_values(step, outputs, inputs)
        self._watch_backward(step, inputs, outputs)
        new = set(storages(outputs)).difference(storages(inputs))
        measurement.output_bytes = sum(storage.nbytes() for storage in new)
        measurement.saved_bytes = measurement.saved_bytes or 0
        if any(measurement.non_finite):
            parameters = self._parameters_among(inputs)
            bad = (name for name, tensor in parameters.items() if summary(tensor).non_finite)
            measurement.bad_parameters = tuple(bad)
        if step.op in ops.RUNNING_STATISTICS and not self._bad_before_op:
            measurement.bad_statistics = _bad_statistics(inputs)

    def on_value(self, step: Step, tensor: Tensor) -> None:
        """Note the range of an input, an output, or the result of unseen code."""
        self._measure_values(step, [tensor])
        if step.kind == "op":
            self.memory.begin(Activity("forward", step))
            self.memory.note([tensor])
        if step.kind in ("op", "output", "update"):
            self._watch_backward(step, [], [tensor])
        else:
            self._backward.leave_out(tensor)

    def before_update(self, optimizer: Any) -> None:
        """An optimizer is about to step."""
        self.optimizers[id(optimizer)] = optimizer
        self._note_gradients()
        self._bad_before_update = {id(p) for p in _held_by(optimizer) if summary(p).non_finite}

    def after_update(self, optimizer: Any, found: list[tuple[str, str, frozenset[str]]]) -> None:
        """Add (parameter, optimizer, kinds) for each that went bad from a finite gradient."""
        for parameter in _held_by(optimizer):
            name = self._inventory.parameter_name(parameter)
            if name is None or id(parameter) in self._bad_before_update:
                continue
            kinds = summary(parameter).non_finite
            if kinds and (parameter.grad is None or not summary(parameter.grad).non_finite):
                found.append((name, type(optimizer).__name__, kinds))

    def close(self, *, raised: bool) -> None:
        """Stop watching the backward pass and the memory."""
        self._backward.close(raised=raised)
        self.memory.close()
        with compat.unobserved():
            self._note_gradients()

    def resident_bytes(self, device: str) -> tuple[int, int, int]:
        """The sizes of the parameters, the gradients and the optimizers' state on a device."""
        states = [getattr(optimizer, "state", {}) for optimizer in self.optimizers.values()]
        state = ops.flat_tensors([list(each.values()) for each in states])
        return (
            _sizes(self._inventory.parameters.values()).get(device, 0),
            self._gradient_sizes.get(device, 0),
            _sizes(state).get(device, 0),
        )

    def _parameters_among(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        known = ((self._table.known(tensor), tensor) for tensor in tensors)
        return {value.parameter: tensor for value, tensor in known if value and value.parameter}

    def _note_gradients(self) -> None:
        """Note the size of the gradients, before they may be cleared."""
        gradients = [p.grad for p in self._inventory.parameters.values() if p.is_leaf]
        for device, size in _sizes(ops.flat_tensors(gradients)).items():
            self._gradient_sizes[device] = max(size, self._gradient_sizes.get(device, 0))

    def _join_checkpoint(self, step: Step) -> None:
        if not compat.saved_tensor_hooks_are_on():
            self._checkpoint = None
        elif self._checkpoint is None:
            self._checkpoint = []
            self._saved_tensor_hooks_seen = True
        if step.bookkeeping:
            return
        if step.function is not None and step.recomputed:
            self._reentrant.setdefault(step.function.call, []).append(step)
        elif self._checkpoint is not None:
            self._checkpoint.append(step)

    def _measure_values(
        self, step: Step, outputs: list[Tensor], inputs: Sequence[Tensor] = ()
    ) -> Measurement:
        measurement = step.measurement = step.measurement or Measurement()
        if self._last_read and _rearranges(step, inputs, outputs, self._last_read[0]()):
            summaries = [self._last_read[1]]
        else:
            summaries = [summary(tensor) for tensor in outputs]
        is_activation = len(outputs) == 1 and type(outputs[0]) is Tensor
        self._last_read = (ref(outputs[0]), summaries[0]) if is_activation else None
        measurement.non_finite = tuple(each.non_finite for each in summaries)
        ends = [end for each in summaries for end in each.ends]
        if ends and "empty" not in step.op:  # Its values are whatever the memory held.
            measurement.output_range = (min(ends), max(ends))
        return measurement

    def _watch_backward(self, step: Step, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        for node in self._backward.new_nodes(outputs):
            if hasattr(node, "variable"):  # It adds to a leaf's gradient, and keeps nothing.
                self._backward.watch(node, step, None)
                continue
            number = compat.sequence_number(node)
            # On an accelerator, `grad` makes its nodes on a thread with numbers of its own.
            is_own = step.op == "grad" or number >= step.autograd_span[0] > 0
            owner = step if is_own else self._function_before(step, number) or step
            is_function = "Checkpoint" in node.name()
            checkpoint = self._reentrant.get(number) if is_function else self._checkpoint
            self._backward.watch(node, owner, checkpoint)
            # Under a checkpoint, asking what a node keeps would recompute it.
            may_ask = self._checkpoint is None if is_own else not self._saved_tensor_hooks_seen
            if may_ask and (saved := compat.saved_tensors(node)):
                if is_own:
                    self.memory.note(saved, inputs)
                new = {storage for storage in storages(saved) if storage not in self._counted}
                self._counted.update(new)
                assert owner.measurement is not None
                size = sum(storage.nbytes() for storage in new)
                owner.measurement.saved_bytes = (owner.measurement.saved_bytes or 0) + size

    def _function_before(self, step: Step, call: int) -> Step | None:
        """The last op of a custom function, which is charged with the function's autograd node."""
        sources = (self._table.steps[source] for source, _, _ in step.links)
        inner = [source for source in sources if source.function and source.measurement]
        matching = (each for each in inner if each.function and each.function.call == call)
        return next(matching, inner[0] if inner else None)


def _rearranges(
    step: Step, inputs: Sequence[Tensor], outputs: list[Tensor], tensor: Tensor | None
) -> bool:
    """Whether the op gives this tensor's values in another order, so that none need be read."""
    return (
        step.op in _REARRANGING
        and len(inputs) == len(outputs) == 1
        and inputs[0] is tensor
        and outputs[0].dtype == tensor.dtype
    )


def _bad_statistics(inputs: list[Tensor]) -> frozenset[str]:
    statistics = ops.running_statistics(tuple(inputs), {})
    return frozenset().union(*(summary(tensor).non_finite for tensor in statistics))


def _held_by(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _sizes(tensors: Iterable[Tensor]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for storage in set(storages(tensors)):
        sizes[str(storage.device)] = sizes.get(str(storage.device), 0) + storage.nbytes()
    return sizes
