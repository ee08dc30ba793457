"""Notes each op as a step. This runs for every op, so it leaves what it can to `build`."""

from collections.abc import Callable, Iterable
from functools import partial
from types import FrameType
from typing import Any, Protocol
from weakref import ref

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from graph_logger.recorder import compat
from graph_logger.recorder.arguments import (
    DataSources,
    configuration_of,
    numbers_in,
    settings_of,
    written_numbers,
)
from graph_logger.recorder.flops import sparse_share
from graph_logger.recorder.inventory import Inventory
from graph_logger.recorder.ops import COPYING_IMPORTS, Op, flat_tensors
from graph_logger.recorder.origins import UNNAMED_INPUT, Origins, inputs_behind
from graph_logger.recorder.scopes import CallStack, Site
from graph_logger.recorder.steps import WITHOUT_GRADIENTS, Source, Step
from graph_logger.recorder.tensors import TensorInfo, TensorTable, shape_of

_PLAIN = frozenset(
    {int, float, bool, str, complex, type(None), type(...), torch.dtype, torch.device, torch.Size}
)
# The order of the tensor arguments that `flops` reads, for calls that pass them by keyword.
_KEYWORD_ORDER = {
    **dict.fromkeys(["input", "query"], 0),
    **dict.fromkeys(["key", "weight", "mat", "mat1", "batch1"], 1),
    "value": 2,
}


class Observer(Protocol):
    """Gets the tensors behind each step, to measure, compare or protect them."""

    def on_op(self, step: Step, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """An op has run. It is no node of the graph if it made and changed nothing."""

    def on_value(self, step: Step, tensor: Tensor) -> None:
        """A step stands for a tensor that no op was seen to make, or for an output."""


class Tracer:
    """Builds the list of steps from the ops and module calls that are reported to it.

    Attributes:
        fault: The recorder's own first failure. From then on the pass runs unwatched.
        unknown_is_input: The model is not running, so an unknown tensor is an input.
        data_in_python: Numbers of the batch may be among the arguments of ops.
    """

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.table = TensorTable()
        self.observers: list[Observer] = []
        self.fault: Exception | None = None
        self.data_in_python = False
        self.data_sources = DataSources()
        self._settings: dict[str, frozenset[Any]] = {}
        self.origins = Origins(inventory, self.table, partial(_report_value, self.observers))
        self.stack = CallStack(inventory)
        self.grad_expected = torch.is_grad_enabled()
        self.unknown_is_input = False
        # Inside a custom function gradients are off already, so these blocks must be counted.
        self.no_grad_blocks = 0
        self._from_functions: set[int] = set()
        self._floats = self.origins.exports.floats
        for name, parameter in inventory.parameters.items():
            if type(parameter) is nn.Parameter or not is_lazy(parameter):
                # A strong reference, since `swap_tensors` refuses a parameter with a weak one.
                value = TensorInfo(partial(_itself, parameter), (), shape_of(parameter), -1, name)
                self.table.values[id(parameter)] = value
                if type(parameter) is not nn.Parameter:
                    self.table.bind_wrapped(parameter, value)

    def safely(self, note: Callable[..., object], *args: Any) -> None:
        """Do some of the recorder's work, and keep a failure of it from the pass."""
        if self.fault is None:
            try:
                with compat.unobserved():
                    note(*args)
            except Exception as error:
                self.fault = error

    def read(self, tensor: Tensor, step: Step, shape_only: bool = False) -> None:
        """Make the tensor an input of the step."""
        value = self._value(tensor, step)
        step.input_shapes.append(value.shape)
        step.operands.append("_" if shape_only else value.parameter or value.links)
        if shape_only:
            if value.links and value.links[0] not in step.links:
                step.links.append((*value.links[0][:2], "shape"))
            return
        step.links += value.links
        if value.parameter is not None:
            step.parameters += (value.parameter,)

    def _value(self, tensor: Tensor, reader: Step) -> TensorInfo:
        table = self.table
        value = table.values.get(id(tensor))
        if value is None or value.ref() is not tensor:
            self._from_functions.discard(id(tensor))
            value = self._first_value(tensor, reader)
        elif id(tensor) in self._from_functions and not reader.function:
            self._from_functions.remove(id(tensor))
            if value.links:
                value = self.origins.complete_function(
                    tensor, value, reader, self.stack.module, self.grad_expected
                )
        return table.with_writes(tensor, value) if table.writes else value

    def _first_value(self, tensor: Tensor, step: Step) -> TensorInfo:
        is_input = self.unknown_is_input
        return self.origins.explain(tensor, step, self.stack.module, may_be_input=is_input)

    def begin(
        self,
        op: Op,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None,
        site: Site | None,
        frame: FrameType | None = None,
    ) -> Step:
        """Read an op's arguments, before it runs and perhaps changes them."""
        step = Step("op", op.name, self.stack.current, site)
        if not torch.is_grad_enabled():
            if compat.in_custom_function():
                self._note_function(step, compat.function_scope(frame))
            else:
                step.detached = self.grad_expected
                step.detached_because = WITHOUT_GRADIENTS
        # Until something is written in place, a known tensor can skip the checks in `read`.
        values = self.table.values
        plain = op.shape_only < 0 and not self.table.writes and not self._from_functions
        for argument in args:
            if type(argument) in _PLAIN:
                step.arguments.append(argument)
                step.operands.append("None" if argument is None else "_")
            elif plain and (value := values.get(id(argument))) and value.ref() is argument:
                step.input_shapes.append(value.shape)
                step.operands.append(value.parameter or value.links)
                step.links += value.links
                if value.parameter is not None:
                    step.parameters += (value.parameter,)
            elif isinstance(argument, Tensor):
                self.read(argument, step, len(step.input_shapes) == op.shape_only)
            else:
                step.arguments.append(self._read_nested(argument, step))
        if kwargs:
            self._read_keywords(kwargs, step)
        if self._floats:
            others = [*step.arguments, *(step.keywords or {}).values()]
            step.links += self.origins.exports.links_for(others)
        is_outside = self.unknown_is_input and step.call is None
        if (self.data_in_python or op.imports or is_outside) and (step.arguments or step.keywords):
            step.safe_numbers = self._module_settings().union(
                written_numbers(frame), numbers_in(op.defaults)
            )
            step.data_names = self.data_sources.names_in(step, args, kwargs or {})
        if op.product:
            step.work = sparse_share(op.name, flat_tensors((args, kwargs)))
        return step

    def _module_settings(self) -> frozenset[Any]:
        """The running module's settings and the model's configuration, as at the first op."""
        name = self.stack.module
        if name not in self._settings:
            modules = self.inventory.modules
            self._settings[name] = settings_of(modules[name]) | configuration_of(modules[""])
        return self._settings[name].difference(numbers_in(x for x, _ in self._floats.values()))

    def _note_function(self, step: Step, scope: compat.FunctionScope) -> None:
        step.function = scope
        if not self.grad_expected:
            return
        if not scope.has_backward:
            function = "reentrant checkpoint" if scope.recomputed else "custom function"
            step.detached = True
            step.detached_because = f"in a {function} whose inputs need no gradient"
        elif scope.recomputed and self.no_grad_blocks:
            step.detached = True
            step.detached_because = WITHOUT_GRADIENTS

    def _read_keywords(self, kwargs: dict[str, Any], step: Step) -> None:
        if _PLAIN.issuperset(map(type, kwargs.values())):
            step.keywords = kwargs.copy()
            return
        keywords = step.keywords = {}
        tensors = []
        for key, argument in kwargs.items():
            if type(argument) in _PLAIN:
                keywords[key] = argument
            elif not isinstance(argument, Tensor):
                keywords[key] = self._read_nested(argument, step)
            elif key != "out":
                tensors.append(key)
        if len(tensors) > 1:
            tensors.sort(key=lambda key: (_KEYWORD_ORDER.get(key, 9), key))
        for key in tensors:
            step.operands.append(f"{key}=")
            self.read(kwargs[key], step)

    def _read_nested(self, argument: Any, step: Step) -> Any:
        """Read the tensors in an argument, and return it with `Tensor` in their place."""
        if isinstance(argument, slice):
            ends = (argument.start, argument.stop, argument.step)
            if _PLAIN.issuperset(map(type, ends)):
                return argument
            return slice(*self._read_nested(ends, step))
        if isinstance(argument, (list, tuple)):
            if _PLAIN.issuperset(map(type, argument)):
                return list(argument)
            return [p if type(p) in _PLAIN else self._read_nested(p, step) for p in argument]
        if isinstance(argument, Tensor):
            self.read(argument, step)
            return Tensor
        if isinstance(argument, torch.ScriptObject):
            step.input_shapes += compat.packed_weight_shapes(argument)
        elif hasattr(argument, "__array_interface__"):
            step.links += self.origins.exports.claim(again=True)
        return type(argument)

    def finish(self, step: Step, op: Op, arguments: Any, result: Any) -> list[Tensor]:
        """Add the step of an op that wrote to none of its arguments, and return what it made.

        An op may hand back an argument, as `contiguous` or an idle `dropout` does. Later readers
        could mean either of the two, so leaving the op out is what keeps the edges right.
        """
        table = self.table
        if type(result) is not Tensor:
            made = [tensor for tensor in flat_tensors(result) if table.known(tensor) is None]
        else:
            made = [result] if table.known(result) is None else []
        if not made:
            return made
        if not made[0].requires_grad and op.shape_only < 0 and _drops_gradient(arguments, result):
            step.detached = True
        # A derivative's autograd nodes lead into the forward pass, past the inputs of `grad`.
        if type(result) is not Tensor and len(step.input_shapes) > 1 and op.name != "grad":
            step.unrelated_inputs = self._unrelated_inputs(arguments, result, made)
        if type(result) is not Tensor or step.function or _is_unusual():
            self.add(step, made)
            for tensor in made if op.name == "grad" else ():
                self.origins.bridge.remember(tensor, table.values[id(tensor)].links)
            return made
        index = len(table.steps)
        shape = shape_of(result)
        table.steps.append(step)
        step.outputs.append((shape, result.dtype))
        table.values[id(result)] = TensorInfo(
            ref(result), ((index, 0, "data"),), shape, index, None
        )
        return made

    def _unrelated_inputs(
        self, arguments: Any, result: Any, made: list[Tensor]
    ) -> tuple[frozenset[Source], ...]:
        """For each new tensor, the inputs that autograd connects to other results only.

        The weights that multi-head attention returns, for one, skip its output projection.
        """
        inputs = flat_tensors(arguments)
        results = flat_tensors(result)
        if len(results) < 2 or compat.transform_level() is not None:
            return ()
        behind = {id(tensor): inputs_behind(tensor, inputs) for tensor in results}
        connected = set().union(*behind.values())
        known = {id(t): value.sources() for t in inputs if (value := self.table.known(t))}
        unrelated = []
        for tensor in made:
            apart = connected - behind[id(tensor)] if _is_float(tensor) else set()
            sources = frozenset(source for key in apart for source in known.get(key, ()))
            unrelated.append(sources.difference(*(known[key] for key in known.keys() - apart)))
        return tuple(unrelated) if any(unrelated) else ()

    def finish_special(
        self, step: Step, op: Op, arguments: Any, result: Any, written: list[Tensor]
    ) -> list[Tensor]:
        """The same for an op that writes in place, detaches, or crosses to or from Python."""
        stops = op.detaches or op.export or (op.imports and _copies_tensors(step))
        if stops and (step.recomputed or not step.function):
            step.detached = True
            step.detached_because = ""
        if op.export:
            self.origins.exports.add(len(self.table.steps), op.export, result)
            self.add(step, [])
            if type(result) is not bool:
                self.data_in_python = True
                self.data_sources.add_read(op.name, result)
            if any(tensor.device.type != "cpu" for tensor in flat_tensors(arguments)):
                step.role = "device wait"
            return []
        if op.imports and any(_is_data(argument) for argument in step.arguments):
            step.links += self.origins.exports.claim(again=False)
        if not written:
            return self.finish(step, op, arguments, result)

        index = len(self.table.steps)
        before = [self.table.known(tensor) for tensor in written]
        made = [t for t in flat_tensors(result) if not any(t is target for target in written)]
        self.add(step, written + made)
        if not op.keeps_values and any(map(self.inventory.is_state, written)):
            step.role = "state update"
        for output, (tensor, old) in enumerate(zip(written, before, strict=True)):
            if not op.keeps_values:
                self.table.writes.add(tensor, index, output)
            if old and (old.parameter is not None or (step.detached and not op.detaches)):
                # Autograd does not see this write, so gradients still take the earlier route.
                links = (*old.links[: 1 if old.parameter is None else 0], (index, output, "data"))
                self.table.bind(tensor, links, index, old.parameter)
        return written + made

    def pass_through(self, arguments: Any, result: Any) -> None:
        """Let what an op of sharding or offloading gives stand for what it was given."""
        table = self.table
        sources = [table.known(t) or table.alias_of(t) for t in flat_tensors(arguments)]
        known = [source for source in sources if source is not None]
        links = tuple(dict.fromkeys(link for source in known for link in source.links))
        parameter = known[0].parameter if len(known) == 1 else None
        if parameter is not None:
            self.inventory.stood_in_for.add(parameter)
        for tensor in flat_tensors(result) if links or parameter else ():
            if table.known(tensor) is None:
                as_of = min(source.as_of for source in known)
                table.bind_wrapped(tensor, table.bind(tensor, links, as_of, parameter))

    def add(self, step: Step, outputs: Iterable[Tensor]) -> None:
        """Add a step that gives these tensors."""
        table = self.table
        index = len(table.steps)
        table.steps.append(step)
        for output, tensor in enumerate(outputs):
            value = table.bind(tensor, ((index, output, "data"),), index)
            step.outputs.append((value.shape, tensor.dtype))
            table.bind_wrapped(tensor, value)
            if step.function:
                self._from_functions.add(id(tensor))
            if (type(tensor) is not Tensor or tensor.is_inference()) and compat.storage_id(
                tensor
            ) is not None:
                table.by_storage[tensor.untyped_storage()] = value
            # What `vmap` hands out is a view of the tensor inside its wrapper.
            inner = tensor
            while (wrapped := compat.unwrapped(inner)) is not None:
                table.bind(inner := wrapped, value.links, index)
                step.work = max(step.work or 1, inner.numel() // max(tensor.numel(), 1))

    def add_input(self, name: str, tensor: Tensor) -> None:
        """Add an input node, unless the tensor was computed from something in the graph."""
        value = self.table.known(tensor)
        if value is not None and len(value.links) == 1:
            source = self.table.steps[value.links[0][0]]
            # Such as `model(torch.randn(...))`, or a batch that a trainer has moved to its device.
            is_fresh = source.kind == "op" and not source.input_shapes and not source.links
            if source.call is None and (is_fresh or self._is_unnamed_input(source)):
                source.kind = source.op = "input"
                source.name = name
                source.detached = source.bookkeeping = False
                source.detached_because = ""
                source.operands.clear()
                source.links.clear()
        elif value is None and self.inventory.parameter_name(tensor) is None:
            step = Step("input", "input", None)
            step.name = name
            self.origins.add_source(step, tensor)

    def _is_unnamed_input(self, step: Step) -> bool:
        if step.bookkeeping and step.op == "to" and len(step.links) == 1:
            step = self.table.steps[step.links[0][0]]
        return step.kind == "input" and step.name == UNNAMED_INPUT

    def add_end(self, kind: str, name: str, tensor: Tensor, *, is_loss: bool = False) -> Step:
        """Add an output or update node."""
        step = Step(kind, kind, None)
        step.name = name
        step.role = "loss" if is_loss else ""
        self.read(tensor, step)
        step.outputs.append((shape_of(tensor), tensor.dtype))
        self.table.steps.append(step)
        _report_value(self.observers, step, tensor)
        return step

    def add_updates(self) -> None:
        """Add an update node for each buffer that the pass replaced or wrote to."""
        table = self.table
        for name, buffer in self.inventory.current_buffers():
            value = table.known(buffer)
            if value is None and table.writes.since(buffer, -1):
                value = self._first_value(buffer, Step("update", "update", None))
            elif value is None and (borrowed := table.borrowed_writes(buffer)):
                value = table.bind(buffer, borrowed, len(table.steps))
            links = () if value is None else table.with_writes(buffer, value).links
            if links and ((last := table.steps[links[-1][0]]).kind != "buffer" or last.links):
                self.add_end("update", name, buffer).call = last.call


def _report_value(observers: list[Observer], step: Step, tensor: Tensor) -> None:
    for observer in observers:
        observer.on_value(step, tensor)


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _is_unusual() -> bool:
    return torch.is_inference_mode_enabled() or compat.transform_level() is not None


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _drops_gradient(arguments: Any, result: Any) -> bool:
    """Whether autograd gave no gradient to an op's floats, although an argument has one."""
    results = flat_tensors(result)
    return (
        torch.is_grad_enabled()
        and any(map(_is_float, results))
        and compat.transform_level() is None
        and not any(tensor.requires_grad for tensor in results)
        and any(tensor.requires_grad for tensor in flat_tensors(arguments))
    )


def _copies_tensors(step: Step) -> bool:
    """Whether an op such as `torch.tensor` makes its tensor of others, or of a list of them."""
    given = len(step.input_shapes) - (step.op == "new_tensor")
    in_list = any(type(argument) is list for argument in step.arguments)
    return given > 0 and (in_list or step.op in COPYING_IMPORTS)


def _is_data(argument: Any) -> bool:
    return type(argument) is list and bool(argument) and argument[0] is not Tensor
