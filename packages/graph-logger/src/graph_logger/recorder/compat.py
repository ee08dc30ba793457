"""Every use of PyTorch's private API, and every difference between its versions."""

import re
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache, partial
from operator import attrgetter, itemgetter
from threading import get_ident
from types import FrameType, ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.utils import _python_dispatch, _pytree

next_sequence_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
"""The number that autograd will give to the next node it makes on this thread."""

unobserved = torch._C.DisableTorchFunction
"""A context in which reading a tensor's attributes reaches no function mode."""

transform_level: Callable[[], int | None] = torch._C._functorch.maybe_current_level
"""None, unless `vmap` or another transform of `torch.func` is running."""

outside_transforms = torch._C._DisableFuncTorch
"""A context in which those transforms leave ops alone."""

CALLER_DEPTH = 4
"""How many frames lie between a module's hook and the code that called the module."""

FAST_PATH_MODULES = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def sequence_number(grad_fn: Any) -> int:
    """The position of an autograd node in the order in which this thread made them."""
    return int(grad_fn._sequence_nr())


autocast_is_on: Callable[[], bool] = torch._C._is_any_autocast_enabled
"""Whether autocast is on for any kind of device."""

outside_dispatch_modes = torch._C._DisableTorchDispatch
"""A context in which ops on plain tensors reach no dispatch mode."""


def push_dispatch_mode(mode: Any) -> None:
    """Turn a dispatch mode on for this thread, or for the autograd node that is running."""
    torch._C._push_on_torch_dispatch_stack(mode)


def pop_dispatch_mode() -> None:
    """Turn the innermost dispatch mode off."""
    torch._C._pop_torch_dispatch_stack(None)


@contextmanager
def dispatch_mode_on(mode: Any) -> Iterator[None]:
    """This also keeps the mode alive. Torch 2.6 crashes on popping one that nothing else holds."""
    push_dispatch_mode(mode)
    try:
        yield
    finally:
        pop_dispatch_mode()


def innermost_dispatch_mode() -> object:
    """The dispatch mode that would see an op first, or None."""
    return _python_dispatch._get_current_dispatch_mode()


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode that does not load the compiler, which takes seconds."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def let_through_dispatch_modes(operator: Any) -> None:
    """On torch 2.6 a higher-order operator needs a rule for each dispatch mode that is on."""
    if hasattr(_python_dispatch.TorchDispatchMode, "supports_higher_order_operators"):
        return
    for kind in set(DispatchMode.__subclasses__()).difference(operator.python_key_table):
        operator.py_impl(kind)(lambda _, *args, **kwargs: operator(*args, **kwargs))


def named_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of an operator's call. A dispatch mode is not given those at their defaults."""
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def call_with_generator(
    mode: Any, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], generator: Any
) -> Any:
    """From a dispatch mode, call a random operator of the CPU with another default generator."""
    names = [argument.name for argument in operator._schema.arguments]
    if "generator" in names:
        kwargs = dict(zip(names, args, strict=False)) | kwargs
        given = kwargs.get("generator")
        if given is None or given._cdata == torch.default_generator._cdata:  # type: ignore[attr-defined]
            kwargs["generator"] = generator
        return operator(**kwargs)
    if not operator.__name__.startswith(("rand", "native_dropout")):
        return operator(*args, **kwargs)
    # Such as `randn_like`. Its kernel calls one that takes a generator, which the mode must see.
    keys: Any = torch._C.DispatchKey
    key = keys.NestedTensorCPU if getattr(args[0], "is_nested", False) else keys.CPU
    with dispatch_mode_on(mode):
        return operator.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def dropped_arguments(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None, caller: FrameType
) -> dict[str, Any]:
    """The arguments that one of PyTorch's Python functions was given, and kept from the mode.

    Such a function lists its arguments by hand when it calls a mode, and some leave one out:
    `l1_loss` loses its `weight`. The values are still in the function's own frame.
    """
    code = func.__code__
    frame = caller.f_back
    names = code.co_varnames[len(args) : code.co_argcount + code.co_kwonlyargcount]
    missing = [name for name in names if name not in (kwargs or ())]
    if not missing or frame is None or frame.f_code is not code:
        return {}
    given = frame.f_locals
    return {name: given[name] for name in missing if given.get(name) is not None}


def count_gradient_hooks(tensor: Tensor) -> int:
    """How many hooks may change the tensor's gradient, before or after it is stored."""
    return len(tensor._backward_hooks or ()) + len(tensor._post_accumulate_grad_hooks or ())


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    """The values of a sparse tensor, and then its indices."""
    tensor = tensor.detach()
    if tensor.layout == torch.sparse_coo:
        return [tensor._values(), tensor._indices()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
    return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """The value with the function applied to each tensor in its lists, tuples and dicts."""
    return _pytree.tree_map_only(Tensor, function, value)


def returned_types(operator: Any) -> list[str]:
    """The types of an operator's results, as its schema spells them."""
    return [str(result.type) for result in operator._schema.returns]


def finished_work() -> Any:
    """What a collective's operator returns for the caller to wait on, already done."""
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result([])
    c10d: Any = torch._C._distributed_c10d
    return c10d._create_work_from_future(future).boxed()


def unfinished_reduction(wrapper: object) -> RuntimeError | None:
    """The error that a DDP wrapper will raise in its next step, if any. This sends nothing."""
    if isinstance(wrapper, nn.parallel.DistributedDataParallel) and hasattr(wrapper, "reducer"):
        try:
            wrapper._check_reducer_finalized()
        except RuntimeError as error:
            return error
    return None


def backend_and_store_classes() -> tuple[type, type]:
    """The base of `ProcessGroupGloo` and `ProcessGroupNCCL`, and that of all stores."""
    c10d: Any = torch._C._distributed_c10d
    return c10d.Backend, c10d.Store


def process_group_store() -> Any:
    """The key-value store that the ranks of the default process group share."""
    return torch.distributed.distributed_c10d._get_default_store()


def norms(tensors: list[Tensor]) -> Sequence[Tensor]:
    """The norm of each tensor, in one kernel of an accelerator, and at least in float32."""
    dtype = torch.float32 if tensors[0].element_size() == 2 else None
    return torch._foreach_norm(tensors, 2, dtype=dtype)


def in_custom_function() -> bool:
    """Whether the `forward` of a `torch.autograd.Function` is running.

    It turns off both kinds of gradient, where `no_grad()` turns off only the backward one.
    """
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


class FunctionScope(NamedTuple):
    """What the running custom autograd functions mean for the gradients of an op inside them.

    Attributes:
        recomputed: The innermost is a reentrant checkpoint, whose backward pass runs the ops
            again, so that the ordinary rules of autograd hold for them.
        has_backward: Autograd will call the outermost one's `backward`. It will not if no input
            of the function requires a gradient.
        call: A number that the ops in one call of the outermost function share.
    """

    recomputed: bool = False
    has_backward: bool = True
    call: int = -1


def function_scope(frame: FrameType | None) -> FunctionScope:
    """Look at the custom functions around `frame`, of which PyTorch keeps no other record."""
    recomputed = None
    has_backward = True
    call = -1
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            first = frame.f_locals.get(code.co_varnames[0])
            if recomputed is None and not isinstance(first, nn.Module):
                recomputed = is_reentrant_checkpoint(frame)
            if isinstance(first, torch.autograd.function.BackwardCFunction):
                has_backward = any(node is not None for node, _ in first.next_functions)
                call = sequence_number(first)
        frame = frame.f_back
    return FunctionScope(bool(recomputed), has_backward, call)


def is_reentrant_checkpoint(frame: FrameType) -> bool:
    """Whether the frame is the `forward` of PyTorch's reentrant checkpoint, or of a copy of it."""
    return frame.f_code.co_qualname == "CheckpointFunction.forward"


def no_grad_change(frame: FrameType | None) -> int:
    """1 if the frame enters the user's `no_grad()` block, -1 if it leaves one, and otherwise 0."""
    changes = {"no_grad.__enter__": 1, "no_grad.__exit__": -1}
    while frame is not None and frame.f_globals.get("__name__") == "torch.autograd.grad_mode":
        change = changes.get(frame.f_code.co_qualname)
        frame = frame.f_back
        if change and frame is not None:
            return 0 if is_reentrant_checkpoint(frame) else change
    return 0


def saved_tensor_hooks_are_on() -> bool:
    """Whether checkpointing or offloading takes over what autograd saves."""
    if innermost_hooks := getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None):
        return innermost_hooks(True) is not None
    try:  # Before torch 2.8.
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def saved_tensors(grad_fn: Any) -> list[Tensor]:
    """What an autograd node keeps for backward. Under a checkpoint, asking would recompute it."""
    found: list[Any] = []
    kind: type = type(grad_fn)
    for name in _saved_names(kind):
        with suppress(RuntimeError):  # Freed, or changed in place since.
            saved = getattr(grad_fn, name)
            found += saved if isinstance(saved, tuple) else [saved]
    return [tensor for tensor in found if tensor is not None]


@cache
def _saved_names(kind: type) -> list[str]:
    if issubclass(kind, torch.autograd.function.BackwardCFunction):
        return ["saved_tensors"]
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]


def accelerators_in_use() -> list[ModuleType]:
    """The modules, such as `torch.cuda`, of the kinds of device that the program has started.

    `is_available()` would start CUDA's driver, after which a forked process cannot use it.
    """
    backends = [getattr(torch, name, None) for name in ("cuda", "xpu", "mtia", "npu", "hpu")]
    started = [backend for backend in backends if backend and backend.is_initialized()]
    return [*started, torch.mps] if torch.backends.mps.is_available() else started


def storage_id(tensor: Tensor) -> int | None:
    """A number that tensors share if they are views of one storage, meta tensors included."""
    try:
        return int(torch._C._storage_id(tensor))  # type: ignore[attr-defined]
    except RuntimeError:  # Sparse and transformed tensors have no storage.
        return None


_is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor


def has_storage(tensor: Tensor) -> bool:
    """Whether `untyped_storage` works. It does not for sparse and transformed tensors."""
    return torch._C._has_storage(tensor) and not _is_wrapped(tensor)


def unwrapped(tensor: Tensor) -> Tensor | None:
    """The tensor that a `torch.func` transform wrapped in this one, if any."""
    if _is_wrapped(tensor):
        return torch._C._functorch.get_unwrapped(tensor)
    return None


def innermost(tensor: Tensor) -> Tensor:
    """The tensor inside all `torch.func` transforms, with the batches of `vmap` in its shape."""
    while _is_wrapped(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def wrapped_tensors(tensor: Any) -> list[Tensor]:
    """The tensors that hold the values of a wrapper subclass, such as a `DTensor`'s shard."""
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return []
    names = (
        tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else vars(tensor)
    )
    return [part for name in names if isinstance(part := getattr(tensor, name), Tensor)]


def packed_weight_shapes(packed: Any) -> list[tuple[int, ...]]:
    """The shapes of the weights in the object that a quantized layer hands to its kernel."""
    kind = packed._type().qualified_name()
    if "Conv" in kind and "PackedParams" in kind:
        return [packed.weight().shape]
    if kind.endswith("CellParamsBase"):
        return [linear.__getstate__()[0][0].shape for linear in packed.__getstate__()[0][4]]
    return []


SCRIPT_CLASSES: list[Any] = [
    getattr(torch._C, name)
    for name in ("ScriptFunction", "ScriptMethod")
    if hasattr(torch._C, name)
]
"""The classes through which Python calls TorchScript."""


def script_attributes(module: Any) -> dict[str, Any]:
    """What a scripted module's C++ object holds besides modules. Its lists come as copies."""
    kind: Any = torch._C.ConcreteModuleType.from_jit_type(module._c._type())
    return {name: module._c.getattr(name) for name in kind.get_attributes()}


def is_scripted(kind: type) -> bool:
    """Whether this is the class of a TorchScript module. Newer versions have none."""
    return issubclass(kind, getattr(torch.jit, "ScriptModule", ()))


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one wraps or is a view of, if any."""
    inner = unwrapped(tensor)
    return tensor._base if inner is None else inner


def describe_operator(func: object) -> tuple[str, tuple[tuple[int, str], ...]] | None:
    """The name of a `torch.ops` operator, and the arguments that its schema says it writes."""
    if isinstance(func, torch._ops.OpOverload):
        schemas = [func._schema]
    elif isinstance(func, torch._ops.OpOverloadPacket):
        schemas = [getattr(func, overload)._schema for overload in func.overloads()]
    else:
        return None
    written = [
        {
            (position, argument.name)
            for position, argument in enumerate(schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        }
        for schema in schemas
    ]
    name = schemas[0].name.removeprefix("aten::").replace("::", ".")
    return name, tuple(sorted(set.intersection(*written)))


OPERATOR_CLASSES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
"""The classes of `torch.ops.aten.add.Tensor` and of `torch.ops.aten.add`."""


def operator_name(operator: Any) -> str:
    """Such as "aten::add", for an instance of one of those classes."""
    is_overload = isinstance(operator, torch._ops.OpOverload)
    return str(operator._schema.name if is_overload else operator._qualified_op_name)


def has_python_kernel(name: str) -> bool:
    """Whether `torch.library` was given a function that computes the operator of this name."""
    kernel = re.compile(rf"{name.replace('::', '/')}(\.\w+)?/(?!Meta|Auto|ADInplace|FuncTorch).*")
    return any(map(kernel.fullmatch, torch.library._impls))


def script_class_namespace(instance: Any) -> str:
    """Such as "quantized", for an instance of a class in `torch.classes.quantized`."""
    return str(instance._type().qualified_name().split(".")[-2])


members: Callable[[nn.Module], tuple[Any, Any, Any]] = attrgetter(
    "_modules", "_parameters", "_buffers"
)
"""The live tables of a module's own children, parameters and buffers."""

_stored_tables = itemgetter("_modules", "_parameters", "_buffers")


def stored_members(module: nn.Module) -> tuple[Any, Any, Any]:
    """The same tables, read without running a property, which may fail in mid-pass."""
    attributes = vars(module)
    if "_actual_script_module" in attributes:  # A traced module keeps them in a scripted one.
        attributes = vars(attributes["_actual_script_module"])
    tables: tuple[Any, Any, Any] = _stored_tables(attributes)
    return tables


WRAPPED_CHILDREN = frozenset(
    {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
)
"""Where the wrappers of `torch.compile`, FSDP1, checkpointing and Fabric hold a module."""

FLAT_PARAMETER = "_flat_param"
"""The name of the one parameter in which FSDP1 keeps those of a whole unit."""


def without_wrappers(module: nn.Module) -> nn.Module:
    """The module inside any such wrappers."""
    while names := WRAPPED_CHILDREN.intersection(members(module)[0].keys()):
        module = members(module)[0][min(names)]
    return module


def flattened_parameters(wrapper: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Each parameter that an FSDP1 wrapper hides: its module, its name there, and a meta tensor."""
    flat = getattr(vars(wrapper).get("_handle"), "flat_param", None)
    if flat is None:
        return
    stand_ins = {}
    for index, (info, shape) in enumerate(zip(flat._param_infos, flat._shapes, strict=True)):
        trainable = (flat if flat._params is None else flat._params[index]).requires_grad
        stand_in = torch.empty(shape, dtype=flat.dtype, device="meta", requires_grad=trainable)
        stand_ins[info.module, info.param_name] = stand_in
        yield info.module, info.param_name, stand_in
    for tied in flat._shared_param_infos:
        yield tied.module, tied.param_name, stand_ins[tied.prim_module, tied.prim_param_name]


def is_replica(module: nn.Module) -> bool:
    """Whether `nn.DataParallel` made this copy of a module for one of its threads."""
    return "_is_replica" in vars(module)


def is_fsdp2_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was applied to the module itself."""
    return hasattr(type(module), "_get_fsdp_state")


def is_shard(parameter: Tensor) -> bool:
    """Whether the parameter is a `DTensor`, or one that DeepSpeed has partitioned."""
    return hasattr(parameter, "device_mesh") or hasattr(parameter, "ds_id")


def fsdp2_restorer(unit: Any) -> Callable[[bool], None]:
    """A function that shards the unit again if it is sharded now. Tell it if the pass raised."""
    state = unit._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    was_sharded = all(group.is_sharded for group in groups if group is not None)

    def restore(raised: bool) -> None:
        if raised:  # FSDP would take the next pass for a part of the broken one.
            state._state_ctx.iter_forward_root = None
            for holder in filter(None, [state, *groups]):
                holder._training_state = type(holder._training_state).IDLE
        if was_sharded:
            unit.reshard()

    return restore


@contextmanager
def hooks_on_all_modules(enter: Callable[..., None], leave: Callable[..., None]) -> Iterator[None]:
    """Call `enter` and `leave` around every module call, and put nothing on any module.

    Scripted modules reject hooks of their own, and a hook on a module would follow it into a
    copy or a pickle that is made during the pass.
    """
    with (
        module_hooks.register_module_forward_pre_hook(enter),
        module_hooks.register_module_forward_hook(
            leave, with_kwargs=True, always_call=True
        ) as hook,
    ):
        try:
            yield
        finally:
            # Removing the hook leaves this entry, and `torch.compile` would warn of it for good.
            module_hooks._global_forward_hooks_with_kwargs.pop(hook.id, None)


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The hooks that run before and after the module's own `forward`."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


hook_tables: Callable[[dict[str, Any]], tuple[dict[int, Any], ...]] = itemgetter(
    *(name for name, value in vars(nn.Module()).items() if "hook" in name and value is not None)
)
"""The live tables of all kinds of hook, from a module's `__dict__`."""


def global_hook_tables() -> list[dict[int, Any]]:
    """The same for the hooks on all modules."""
    return [
        table
        for name, table in vars(module_hooks).items()
        if name.startswith("_global_") and isinstance(table, dict)
    ]


def version_of(tensor: Tensor) -> int:
    """A number that rises with each write to the tensor."""
    return 0 if tensor.is_inference() else tensor._version


def version_kept(tensor: Tensor) -> Any:
    """A context whose writes to the tensor autograd does not count."""
    if tensor.is_inference():
        return nullcontext()
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)


@contextmanager
def optimizer_hooks_set_aside() -> Iterator[None]:
    """Keep the global hooks from this thread. A real step may be looping over their tables."""
    module = sys.modules["torch.optim.optimizer"]
    own = get_ident()

    def elsewhere(hook: Callable[..., Any], /, *args: Any) -> Any:
        return None if get_ident() == own else hook(*args)

    with ExitStack() as stack:
        for name in ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"):
            hooks = {key: partial(elsewhere, hook) for key, hook in getattr(module, name).items()}
            stack.enter_context(patch.object(module, name, OrderedDict(hooks)))
        yield


@contextmanager
def optimizer_hook(key: int, hook: Callable[..., Any]) -> Iterator[None]:
    """Call `hook` before every optimizer's step.

    The public function would give it a new key each time, for which compiled code compiles again.
    """
    hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
    hooks[key] = hook
    try:
        yield
    finally:
        hooks.pop(key, None)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, kept from the compiler if that is in use."""
    return torch.compiler.disable(function) if compiler_is_loaded() else function


def compiler_is_loaded() -> bool:
    """Whether `torch.compile` has been imported, which takes seconds."""
    return "torch._dynamo" in sys.modules


@contextmanager
def warning_filter(action: Any, *, message: str = "", module: str = "") -> Iterator[None]:
    """Add one filter for a while. `catch_warnings` would also undo those that the model sets."""
    filters: Any = warnings.filters
    count = len(filters)
    warnings.filterwarnings(action, message, module=module)
    added = filters[0] if len(filters) > count else None  # An outer recording may have it.
    try:
        yield
    finally:
        if added in filters:
            filters.remove(added)


_PAUSES: list[Any] = []
"""The stance is global, so the latest pause is undone first, whichever thread ends its own."""

_PAUSED_THREADS: list[int] = []


class _StanceByThread:
    """Other threads go on running what is compiled. To compile more would take in our hooks."""

    def __init__(self, outer: Any) -> None:
        self._outer = outer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._outer, name)

    @property
    def stance(self) -> str:
        is_eager = get_ident() in _PAUSED_THREADS or self._outer.stance == "force_eager"
        return "force_eager" if is_eager else "eager_on_recompile"


@contextmanager
def compilation_paused() -> Iterator[None]:
    """Run compiled code eagerly, so that its ops show and its compiled forms stay valid."""
    with warning_filter("ignore", message=r"Using `torch\.compile\(module\)` when there are"):
        eval_frame: Any = sys.modules["torch._dynamo.eval_frame"]
        thread = get_ident()
        _PAUSES.append(eval_frame._set_stance(_StanceByThread(eval_frame._stance)))
        _PAUSED_THREADS.append(thread)
        try:
            yield
        finally:
            _PAUSED_THREADS.remove(thread)
            eval_frame._set_stance(_PAUSES.pop())


@contextmanager
def compiled_calls_reported(report: Callable[[FrameType], None]) -> Iterator[None]:
    """Pause compilation, and call `report` just before the user's compiled code would run eagerly.

    It gets the frame of the compiler's wrapper, and may end this context so that the code runs
    compiled after all. Code that the user has made eager with `set_stance` is not reported, nor
    is the compiler's use by `torch.cond` and other higher-order operators.
    """
    eval_frame: Any = sys.modules["torch._dynamo.eval_frame"]
    choose = eval_frame._callback_from_stance
    # The thread whose calls are reported, for as long as they are.
    threads = [] if eval_frame._stance.stance == "force_eager" else [get_ident()]

    def callback_from_stance(callback: Any) -> Any:
        wrapper = sys._getframe(1)
        caller = wrapper.f_back.f_globals.get("__name__", "") if wrapper.f_back else ""
        is_internal = caller.startswith(("torch._higher_order_ops", "torch.nn.attention"))
        is_paused = isinstance(eval_frame._stance, _StanceByThread) and get_ident() in threads
        if callback and is_paused and not is_internal:
            report(wrapper)
        return choose(callback)

    with compilation_paused():
        eval_frame._callback_from_stance = callback_from_stance
        try:
            yield
        finally:
            threads.clear()
            eval_frame._callback_from_stance = choose


def compiled_call(wrapper: FrameType) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The function and the arguments of a call that `compiled_calls_reported` reports."""
    names = wrapper.f_locals
    return names["fn"], names["args"], names["kwargs"]


def compilation_resumed() -> Any:
    """A context that undoes `compilation_paused` for a while."""
    return torch.compiler.set_stance("default")


def is_higher_order(func: object) -> bool:
    """Whether an operator takes functions, as those behind `cond`, `scan` and `while_loop` do."""
    return isinstance(func, torch._ops.HigherOrderOperator)


def has_closures(args: tuple[Any, ...]) -> bool:
    """Whether a higher-order operator is given functions that may read tensors of their own."""
    return any(
        next(argument.parameters(), None) is not None
        if isinstance(argument, torch.fx.GraphModule)
        # Under `vmap`, a custom autograd function comes as its class, and has no closure.
        else callable(argument) and not isinstance(argument, torch._ops.OperatorBase | type)
        for argument in args
    )


_lifting_for: ContextVar[Any] = ContextVar("lifting_for")


def call_with_closures_lifted(
    mode: Any, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call a higher-order operator as its public function does when compilation is not paused.

    The compiler turns the tensors that the operator's functions read into arguments. Without
    that step, autograd does not know of them. `mode` sees the operator once more, with those
    arguments.
    """
    if func.__name__ == "flex_attention":
        args = args[:7]  # The compiler fills in the last two, which hold the lifted tensors.
    token = _lifting_for.set(mode)
    try:
        with compilation_resumed():
            return torch.compile(_call, backend=_under_the_mode, fullgraph=True)(func, args, kwargs)
    finally:
        _lifting_for.reset(token)


def _under_the_mode(graph: torch.fx.GraphModule, _examples: Any) -> Callable[..., Any]:
    """An eager backend. It is one function for all modes, so that the compiler's cache serves."""

    def run(*inputs: Any) -> Any:
        with _lifting_for.get():
            return graph.forward(*inputs)

    return run


def _call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


@contextmanager
def fast_paths_kept(mode: object) -> Iterator[None]:
    """Keep `mode` from turning off the fused inference kernels of `FAST_PATH_MODULES`.

    They ask `has_torch_function`, which any mode makes true, and their other path rounds
    differently and fills padded positions differently.
    """
    original = torch.overrides.has_torch_function

    def has_torch_function(args: Any) -> bool:
        if torch.overrides._get_current_function_mode() is not mode:
            return original(args)
        with torch.overrides._pop_mode_temporarily():
            return torch.overrides.has_torch_function(args)

    torch.overrides.has_torch_function = has_torch_function
    try:
        yield
    finally:
        torch.overrides.has_torch_function = original


def join_mode_stack(mode: object) -> None:
    """Turn `mode` on for this thread."""
    torch.overrides._push_mode(mode)


def leave_mode_stack(mode: object) -> None:
    """Take `mode` off the stack, even from under one that `set_default_device` pushed since."""
    above = []
    while torch._C._len_torch_function_stack():
        top = torch.overrides._pop_mode()
        if top is mode:
            break
        above.append(top)
    for other in reversed(above):
        torch.overrides._push_mode(other)
