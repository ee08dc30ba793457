"""Puts back what a pass changes, so that a pass of our own leaves no trace."""

import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from contextvars import copy_context
from functools import partial
from types import FrameType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.backends import cudnn
from torch.nn.parameter import is_lazy

from graph_logger.recorder import compat
from graph_logger.recorder.generators import generators_kept
from graph_logger.recorder.inventory import MODULE_MACHINERY, Inventory
from graph_logger.recorder.objects import SavedObjects
from graph_logger.recorder.ops import flat_tensors
from graph_logger.recorder.process_settings import SETTERS
from graph_logger.recorder.scripts import script_calls_reported
from graph_logger.recorder.side_effects import IN_OWN_PASS, Unrepeatable, refuse_unknown_operator
from graph_logger.recorder.steps import Step
from graph_logger.recorder.variables import item_variable, run_reporting_calls
from graph_logger.recorder.writes import trace_writes

_Slot = tuple[Any, str, Tensor]

_ONE_PASS = threading.RLock()
"""Two passes at once would each put back what the other has changed in the process."""
_MAX_WAIT_SECONDS = 300


class Snapshot:
    """Restores the model, the pass's arguments and the random number generators on exit.

    The pass gets copies of the buffers, since kernels such as batch norm's write to them unseen.
    Parameters and other tensors are too large for that, and are copied just before an op writes
    to them. That goes for any tensor from before the pass, whoever holds it.

    Args:
        arguments: What the pass is given.
        step: The step function, if the pass is a replay. All that its code refers to is then put
            back too. It also gets new parameters on the same memory, so that its backward pass
            reaches none of the hooks that DDP or an optimizer have put on the real ones.
    """

    def __init__(
        self,
        model: nn.Module,
        arguments: Iterable[Any] = (),
        *,
        step: Callable[..., Any] | None = None,
    ) -> None:
        self._model = model
        self._arguments = arguments
        self._step = step
        self._original = Inventory(model)
        self._is_sharded = self._original.is_sharded
        self._undo = ExitStack()
        self._guarded: dict[int, Tensor] = {}
        self._by_storage: dict[int | None, list[Tensor]] = {}
        self._raised = False
        self._saved_modules = set(map(id, model.modules()))
        self._stand_ins: dict[int, Tensor] = {}
        self._script_tensors: list[Tensor] = []
        self._empty_hook_tables: list[dict[int, Any]] = []

    def __enter__(self) -> Self:
        if not _ONE_PASS.acquire(timeout=_MAX_WAIT_SECONDS):
            raise Unrepeatable("another thread has been in such a pass for too long")
        with self._undo as undo:
            undo.callback(_ONE_PASS.release)
            self._objects = SavedObjects(for_replay=self._step is not None)
            undo.enter_context(generators_kept())
            # The real pass must not find this one's casts of the weights in autocast's cache.
            undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
            for unit in filter(compat.is_fsdp2_unit, self._original.modules.values()):
                reshard = compat.fsdp2_restorer(unit)
                undo.callback(lambda reshard=reshard: reshard(self._raised))  # type: ignore[misc]
            self._save_modules()
            undo.enter_context(script_calls_reported(self._before_script))
            self._undo = undo.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._raised = kind is not None
        self._undo.close()

    def inventory(self) -> Inventory:
        """The model as the pass finds it. The real tensors are known by their names too."""
        inventory = Inventory(self._model)
        inventory.parameter_names.update(self._original.parameter_names)
        inventory.buffers.update(self._original.buffers)
        return inventory

    def globals_restored(self) -> AbstractContextManager[None]:
        """Put back at the end of a block what `run` has saved inside it."""
        return self._objects.restored_after()

    def run(self, action: Callable[[], Any]) -> Any:
        """Run `action` with its own context variables, and save the globals of all it calls."""
        return copy_context().run(self._run_traced, action, self._save_for)

    def run_once(self, action: Callable[[], Any]) -> Any:
        """Run `action` as a call of the user's own, whose changes to globals stand."""
        token = IN_OWN_PASS.set(True)
        try:
            if self._objects.reach.has_threads:
                return self._run_traced(action, lambda _: None)
            return action()
        finally:
            IN_OWN_PASS.reset(token)

    def _run_traced(self, action: Callable[[], Any], report: Callable[[FrameType], None]) -> Any:
        follow = partial(trace_writes, report=self._objects.before_write)
        has_threads = self._objects.reach.has_threads
        return run_reporting_calls(action, report, follow if has_threads else None)

    def is_shared(self, owner: object, key: object = None) -> bool:
        """Whether another thread can reach this place, which must then be left as it is."""
        return self._objects.is_left(owner, key)

    def refuse_if_locked_out(self, error: Exception) -> None:
        """The pass may have raised only because it wrote to an array that was too large to copy."""
        if self._objects.has_locked_arrays and "read-only" in str(error):
            raise Unrepeatable("the pass writes to NumPy arrays that are too large to copy")

    def before_write(self, tensors: list[Tensor]) -> None:
        """Save the older tensors that an op is about to change, by any view of them."""
        for tensor in tensors:
            storage = compat.storage_id(tensor)
            if storage is not None and self._by_storage.get(storage):
                if self._objects.is_left(tensor):
                    self._objects.before_write(tensor)
                # The real step may yet run a backward pass through them, which checks for writes.
                for each in self._by_storage[storage]:
                    self._undo.enter_context(compat.version_kept(each))
                self._undo.callback(_restorer(self._by_storage[storage]))
                self._by_storage[storage] = []

    def on_value(self, step: Step, tensor: Tensor) -> None:
        """A tensor of unseen origin may be older than the pass, as another model's weight is."""
        if step.kind in ("input", "constant", "untracked"):
            self._guard(tensor)

    def on_op(self, step: Step, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Do nothing, since the tensors that the pass makes need no saving."""

    def _before_script(self, operators: set[str], arguments: Any) -> None:
        """Any tensor that TorchScript is given or holds may be the one that it changes in place."""
        for name in operators if self._step is not None else ():
            refuse_unknown_operator(name)
        if any(name.endswith("_") and not name.endswith("__") for name in operators):
            with compat.unobserved():
                self.before_write([*flat_tensors(arguments), *self._script_tensors])

    def _save_modules(self) -> None:
        self._undo.callback(self._objects.restore)
        self._undo.callback(self._clear_added_hooks)
        inventory = self._original
        swaps: list[_Slot] = []
        for module in inventory.modules.values():
            swaps += self._save_module(module, new_leaves=self._step is not None)
        self._objects.tensors += inventory.parameters.values()
        self._objects.tensors += [buffer for _, buffer in inventory.buffers.values()]
        self._objects.save([*self._arguments, self._step])
        if self._step is not None:
            if self._objects.reach.names_any(SETTERS):
                raise Unrepeatable("another thread changes settings of PyTorch or of the process")
            self._save_hooks(compat.global_hook_tables())
            self._objects.note_compiled_functions(list(sys.modules.values()))
        self._protect_found(swaps)

    def _save_for(self, frame: FrameType) -> None:
        try:
            with compat.unobserved():
                self._objects.save_for(frame)
                self._protect_found([])
        except Exception as error:  # It must not pass for the step's own.
            raise Unrepeatable(f"saving the step's state raised {type(error).__name__}") from error

    def _protect_found(self, swaps: list[_Slot]) -> None:
        """Save the other modules and the tensors among the saved objects, and put in stand-ins."""
        objects = self._objects
        while objects.modules:  # Such as a metric or a teacher.
            other = objects.modules.pop()
            if id(other) in self._saved_modules:
                continue
            if not Inventory(other).is_sharded:
                for module in other.modules():
                    if id(module) not in self._saved_modules:
                        self._saved_modules.add(id(module))
                        swaps += self._save_module(module, new_leaves=False)
            elif self._step is not None:
                raise Unrepeatable("the step has another model that is sharded")
        for tensor in objects.tensors:
            self._guard(tensor)
        objects.tensors.clear()
        objects.close_streams()
        for table, name, tensor in swaps:
            if id(tensor) not in self._stand_ins:
                self._stand_ins[id(tensor)] = _stand_in(tensor)
            if objects.is_left(table):
                objects.swap(item_variable(table, name, tensor), self._stand_ins[id(tensor)])
            else:
                table[name] = self._stand_ins[id(tensor)]

    def _save_module(self, module: nn.Module, *, new_leaves: bool) -> list[_Slot]:
        """Save a module without its children. Returns the tensors that need a stand-in."""
        children, parameters, buffers = compat.members(module)
        objects = self._objects
        attributes = vars(module)
        if objects.reach.trains(module):
            raise Unrepeatable("another thread trains the model or uses its gradients")
        objects.save_table(attributes)
        swaps = [(buffers, name, each) for name, each in buffers.items() if each is not None]
        if objects.is_left(buffers):  # The other thread's writes to a copy would be lost.
            objects.tensors += [each for _, _, each in swaps]
            swaps = []
        self._save_hooks(compat.hook_tables(attributes))
        if isinstance(module, nn.modules.lazy.LazyModuleMixin):  # Its first pass changes its class.
            self._undo.callback(setattr, module, "__class__", type(module))
        if _has_cudnn_dropout(module):
            self._undo.callback(setattr, cudnn, "enabled", cudnn.enabled)
            cudnn.enabled = False
        if isinstance(children, dict):
            objects.save_table(children)
            objects.save_table(buffers)
            if not self._is_sharded:  # FSDP must find in each parameter's place what it put there.
                objects.save_table(parameters)
            swaps += [
                (parameters, name, parameter)
                for name, parameter in parameters.items()
                if is_lazy(parameter) or (new_leaves and type(parameter) is nn.Parameter)
            ]
        elif compat.is_scripted(type(module)):  # Its tables wrap its C++ object.
            for name, value in compat.script_attributes(module).items():
                self._undo.callback(setattr, module, name, value)
                self._script_tensors += flat_tensors(value)
                objects.tensors += flat_tensors(value)
        if id(module) in self._original.flattened:
            self._keep_views(module, self._original.flattened[id(module)])
        held = [value for key, value in attributes.items() if key not in MODULE_MACHINERY]
        if id(module) not in self._original.module_names:
            held += [parameter for _, parameter in parameters.items()]
        if self._step is not None:
            held += [type(module), *compat.forward_hooks(module)]
        objects.save(held)
        return swaps

    def _save_hooks(self, tables: Iterable[dict[int, Any]]) -> None:
        """A pass may add hooks, as the models of transformers do to return their hidden states."""
        for table in tables:
            if table or self._objects.reach.has(table):
                self._objects.save_table(table)
            else:
                self._empty_hook_tables.append(table)  # Most are, and this is faster.

    def _clear_added_hooks(self) -> None:
        for table in filter(None, self._empty_hook_tables):
            table.clear()

    def _keep_views(self, module: nn.Module, names: Iterable[str]) -> None:
        """FSDP1 keeps its views of a parameter as attributes, and needs the newest to stay."""
        attributes = vars(module)
        views: dict[str, Any] = {}

        def put_back() -> None:
            for name in names:
                attributes.pop(name, None)
            attributes.update(views)

        self._objects.around_restore(
            lambda: views.update({name: attributes[name] for name in names if name in attributes}),
            put_back,
        )

    def _guard(self, tensor: Tensor) -> None:
        """Save a tensor before any write to it. Set its gradient aside, so that none is added."""
        if id(tensor) in self._guarded or is_lazy(tensor):
            return
        self._guarded[id(tensor)] = tensor
        self._by_storage.setdefault(compat.storage_id(tensor), []).append(tensor)
        # Views are skipped. FSDP keeps stale ones, which raise when asked for their history.
        is_parameter = isinstance(tensor, nn.Parameter)
        if (
            is_parameter or (compat.base_of(tensor) is None and tensor.requires_grad)
        ) and tensor.is_leaf:
            self._undo.callback(partial(_restore_leaf, tensor, tensor.requires_grad, tensor.grad))
            tensor.grad = None


def _has_cudnn_dropout(module: nn.Module) -> bool:
    """That dropout has a generator of its own, whose state can be neither read nor put back."""
    is_dropping = isinstance(module, nn.RNNBase) and module.dropout > 0
    return is_dropping and any(parameter.is_cuda for parameter in module.parameters())


def _restore_leaf(tensor: Tensor, requires_grad: bool, gradient: Tensor | None) -> None:
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad = requires_grad
    tensor.grad = gradient


def _stand_in(tensor: Tensor) -> Tensor:
    """A copy of a buffer, a new parameter on the same memory, or another uninitialized tensor."""
    if is_lazy(tensor):
        kind: Any = type(tensor)
        return kind(tensor.requires_grad, tensor.device, tensor.dtype)  # type: ignore[no-any-return]
    if isinstance(tensor, nn.Parameter):
        copy: Tensor = nn.Parameter(tensor.data, tensor.requires_grad)
    else:
        copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    vars(copy).update(vars(tensor))
    return copy


def _restorer(tensors: list[Tensor]) -> Callable[[], None]:
    """Save tensors that share a storage: their values, layouts and need of gradients."""
    saved = [(tensor, tensor.data, tensor.requires_grad) for tensor in tensors]
    is_wrapper = bool(compat.wrapped_tensors(tensors[0]))
    memory: Any = tensors[0].data if is_wrapper else tensors[0].untyped_storage()
    values = memory.clone()

    def restore() -> None:
        if not is_wrapper and memory.nbytes() != values.nbytes():
            memory.resize_(values.nbytes())
        memory.copy_(values)
        for tensor, data, required_grad in saved:
            if tensor.requires_grad and not required_grad and compat.base_of(tensor) is None:
                tensor.detach_()  # The write tied it to the pass.
            tensor.data = data

    return restore
