"""The hooks through which the recorder sees each call of a module."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from graph_logger.findings import Context
from graph_logger.recorder import compat
from graph_logger.recorder.arguments import holds_python_data
from graph_logger.recorder.failures import Failures
from graph_logger.recorder.inventory import by_name, tensors_in
from graph_logger.recorder.measuring import Meter, Timing
from graph_logger.recorder.mode import OpMode
from graph_logger.recorder.ops import Op
from graph_logger.recorder.steps import Step
from graph_logger.recorder.tracer import Tracer

_SCRIPT = Op("script")
# Lightning's arguments that number the batch. They are not data.
_COUNTERS = ("batch_idx", "dataloader_idx")


class ModuleHooks:
    """Opens and closes the tracer's calls, and adds the model's inputs and outputs.

    Attributes:
        open_ended: Each call of the model gives inputs and outputs, as in a `record` block.
        model_call: The arguments and keywords of such a call, while it runs.
        ran_elsewhere: The modules that other threads called meanwhile, where no op is seen.
    """

    def __init__(
        self,
        tracer: Tracer,
        failures: Failures,
        mode: OpMode,
        meter: Meter | None,
        context: Context,
    ) -> None:
        self._tracer = tracer
        self._failures = failures
        self._mode = mode
        self._meter = meter
        self._context = context
        self._names = tracer.inventory.module_names
        self._thread = get_ident()
        self._root_depth = 0
        self._scripted = set(filter(compat.is_scripted, tracer.inventory.types))
        self._script_start = 0
        self._script_timing: Timing | None = None
        self.open_ended = False
        self.ran_elsewhere: set[str] = set()
        self.model_call: tuple[tuple[Any, ...], dict[str, Any]] | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Watch module calls for a while."""
        root = self._tracer.inventory.root
        # Only a hook on the module itself gets keyword arguments before the call. A scripted
        # module rejects such a hook, and an encoder layer gives up its fused kernel for it.
        takes_hooks = not (
            type(root) in self._scripted or isinstance(root, nn.TransformerEncoderLayer)
        )
        with ExitStack() as stack:
            stack.enter_context(compat.hooks_on_all_modules(self._enter, self._leave))
            if self.open_ended and takes_hooks:
                hook = _RootHook(self)
                stack.enter_context(
                    root.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
                )
            yield

    def add_inputs(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Add an input for each tensor in a call's arguments."""
        keys = self._tracer.inventory.written_keys
        for name, value in by_name(function, args, kwargs, keys).items():
            if name not in _COUNTERS and holds_python_data(value):
                self._tracer.data_in_python = True
                self._tracer.data_sources.add_argument(name, value, keys)
            for path, tensor in tensors_in(value, name, keys):
                self._tracer.add_input(path, tensor)

    def add_result(self, result: Any, returns_loss: bool) -> None:
        """Add an output for each tensor in a call's result."""
        self._context.has_gradients |= self._tracer.grad_expected
        loss = loss_in(result) if returns_loss else None
        for name, tensor in tensors_in(result, "output", self._tracer.inventory.written_keys):
            is_loss = tensor is loss
            self._tracer.add_end("output", "loss" if is_loss else name, tensor, is_loss=is_loss)

    def enter_root(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Take the keyword arguments of a call of the model as inputs."""
        if self._is_watched() and module is self._tracer.inventory.root and self._root_depth == 1:
            self.model_call = (args, kwargs)
            self._tracer.safely(self.add_inputs, module.forward, (), kwargs)
            self._tracer.unknown_is_input = False

    def _is_watched(self) -> bool:
        """False on other threads and while a backward pass recomputes, where hooks also fire."""
        return not self._mode.in_op and get_ident() == self._thread

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self._mode.may_compile and torch.compiler.is_compiling():
            return
        name = self._names.get(id(module))
        if name is None or not self._is_watched():
            is_ours = name or compat.is_replica(module)
            if is_ours and get_ident() != self._thread:
                self.ran_elsewhere.add(name or "a replica")
            return
        tracer = self._tracer
        try:
            tracer.stack.enter(name, sys._getframe(1), sys._getframe(compat.CALLER_DEPTH))
        except Exception as error:
            tracer.fault = tracer.fault or error
        if not name:
            self._root_depth += 1
            if self.open_ended and self._root_depth == 1:
                tracer.grad_expected = torch.is_grad_enabled() or compat.in_custom_function()
                tracer.safely(self.add_inputs, module.forward, args, {})
        elif self.open_ended and not self._root_depth:
            tracer.data_in_python = True  # The block calls a part of the model, with anything.
        if self._scripted and type(module) in self._scripted:
            tracer.safely(self._start_script, module, args)

    def _leave(self, module: nn.Module, args: tuple[Any, ...], *rest: Any) -> None:
        if self._mode.may_compile and torch.compiler.is_compiling():
            return
        name = self._names.get(id(module))
        if name is None or not self._is_watched():
            return
        tracer = self._tracer
        returned = len(rest) == 2  # After an exception, PyTorch leaves out the keywords.
        if not returned:
            tracer.safely(self._failures.note, sys.exception(), None, "raise", args)
        elif self._scripted and type(module) in self._scripted:
            tracer.safely(self._add_script, module, (args, rest[0]), rest[1])
        tracer.stack.leave(name)
        if not name:
            self._root_depth -= 1
            if self._root_depth == 0:
                self.model_call = None
                tracer.unknown_is_input = self.open_ended
                if returned and self.open_ended:
                    tracer.safely(self.add_result, rest[1], False)

    def _start_script(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        held = [*module.parameters(), *module.buffers()]
        if self._mode.before_write is not None:  # Its writes cannot be seen.
            self._mode.before_write([*held, *(tensor for _, tensor in tensors_in(args, ""))])
        self._script_start = compat.next_sequence_number()
        if self._meter is not None:
            step = Step("op", _SCRIPT.name, self._tracer.stack.current, self._tracer.stack.site)
            self._script_timing = self._meter.start(_SCRIPT, step, (args, held), False)

    def _add_script(self, module: nn.Module, arguments: Any, result: Any) -> None:
        """TorchScript runs outside Python, so the whole call is one op."""
        tracer = self._tracer
        timing = self._script_timing
        if timing is not None:
            timing.stop()
        inputs = [tensor for _, tensor in tensors_in(arguments, "")]
        inputs += [*module.parameters(), *module.buffers()]
        outputs = [tensor for _, tensor in tensors_in(result, "")]
        step = tracer.begin(_SCRIPT, tuple(inputs), {}, tracer.stack.site)
        step.hides = "ops and calls"
        step.autograd_span = (self._script_start, compat.next_sequence_number())
        tracer.add(step, outputs)
        if timing is not None and timing.step is not None:
            step.measurement = timing.step.measurement
            timing.step = step
            timing.note_result(outputs)
        for observer in tracer.observers:
            observer.on_op(step, inputs, outputs)


def loss_in(result: Any) -> Tensor | None:
    """The loss in what a training step returned: a tensor, or a mapping's "loss"."""
    loss = result.get("loss") if isinstance(result, Mapping) else result
    return loss if isinstance(loss, Tensor) else None


class _RootHook:
    """The one hook that sits on the model. A copy or pickle of it does nothing."""

    def __init__(self, hooks: ModuleHooks | None = None) -> None:
        self._hooks = hooks

    def __call__(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and self._hooks is not None:
            self._hooks.enter_root(module, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _RootHook, ()
