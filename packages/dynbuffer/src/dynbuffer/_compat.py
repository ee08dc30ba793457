"""The private parts of PyTorch and Python that this package uses, and how versions differ."""

import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from multiprocessing import parent_process, util
from operator import attrgetter
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

ASSIGN_FLAG = "assign_to_params_buffers"
EXTRA_STATE = "_extra_state"
DDP_IGNORED = "_ddp_params_and_buffers_to_ignore"  # A model lists its own buffers here.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
ignoring_subclasses: Any = torch._C.DisableTorchFunctionSubclass
# A context in which `torch.func` wraps no tensors, so that they can outlive a transform.
outside_transforms: Any = torch._C._DisableFuncTorch
outside_modes: Any = torch._C._DisableTorchDispatch
tree_leaves = torch.utils._pytree.tree_leaves
# A module's own tables. Unlike `named_buffers()`, they include the entries that are None.
buffers: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_buffers")
parameters: Callable[[nn.Module], dict[str, nn.Parameter | None]] = attrgetter("_parameters")
edit_count: Callable[[Tensor], int] = attrgetter("_version")
ddp_is_joining: Callable[[DistributedDataParallel], bool] = attrgetter("_join_config.enable")
# The number that the next autograd node of this thread will get.
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]
join_threads = vars(threading)["_shutdown"]  # Before Python 3.12.4, a child does this too late.

T = TypeVar("T")


def persistent_names(module: nn.Module) -> list[str]:
    skipped = module._non_persistent_buffers_set
    return [name for name, _ in module._buffers.items() if name not in skipped]


def is_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase)


def with_edit_count_of(counter: Tensor, tensor: Tensor) -> Tensor:
    """A tensor with the memory of `tensor`, whose edits add to those of `counter`."""
    if tensor.is_inference() or not torch._has_compatible_shallow_copy_type(counter, tensor):
        return tensor
    alias = counter.detach()
    alias.data = tensor
    return alias


def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def registries(module: nn.Module) -> list[Any]:
    """The dicts and sets in which a module keeps its attributes, tensors and children."""
    if is_scripted(module):
        return []
    tables = module._buffers, module._parameters, module._modules
    return [*tables, module._non_persistent_buffers_set, vars(module)]


@contextmanager
def buffers_hidden(hidden: Iterable[tuple[nn.Module, Collection[str]]]) -> Iterator[None]:
    with ExitStack() as stack:
        for module, names in hidden:
            table = module._buffers
            stack.callback(vars(module).update, _buffers=table)
            vars(module)["_buffers"] = {k: v for k, v in table.items() if k not in names}
        yield


def run_while_tracing(method: T) -> T:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    vars(method)["_dynamo_marked_constant"] = True
    return method


def untraced(function: Callable[[], T]) -> T:
    """Call a function on real tensors during a trace, on a thread that the tracer cannot see."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def uncompiled(function: Callable[..., T]) -> Callable[..., T]:
    """`torch.compiler.disable`, without importing Dynamo for a program that does not compile."""
    is_compiling = torch.compiler.is_compiling() and not is_tracing()
    return torch.compiler.disable(function) if is_compiling else function


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP owns the memory of the module's parameters."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


def is_replica(module: nn.Module) -> bool:
    """Whether this is one of the short-lived copies that `nn.DataParallel` runs."""
    return "_is_replica" in vars(module)


def is_in_a_graph(parameter: Tensor) -> bool:
    """Whether a graph or DDP holds the node that sums this parameter's gradients, at its shape."""
    if not parameter.requires_grad or parameter.is_inference():
        return False
    get_gradient_edge(parameter).node.metadata["dynbuffer"] = True  # type: ignore[index]
    return "dynbuffer" in get_gradient_edge(parameter).node.metadata  # type: ignore[operator]


def state_prefix(path: str) -> str:
    """The state dict prefix of the module at this path, which leaves out two kinds of wrapper."""
    hidden = "", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"
    return "".join(f"{name}." for name in path.split(".") if name not in hidden)


def position(group: Any = None) -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(group), dist.get_world_size(group)
    return 0, 1


def store_and_timeout(group: Any) -> tuple[Any, timedelta]:
    backend = group._get_backend(group._device_types[0])
    default = dist.constants.default_pg_timeout
    timeout = getattr(getattr(backend, "options", None), "_timeout", default)
    return dist.distributed_c10d._get_process_group_store(group), timeout


def ddp_will_copy_buffers(ddp: DistributedDataParallel) -> bool:
    """Whether the coming forward pass gives every rank the buffers of rank 0."""
    option = "forward_sync_buffers" if "forward_sync_buffers" in vars(ddp) else "broadcast_buffers"
    return bool(getattr(ddp, option) and ddp.require_forward_param_sync)


def is_tracing() -> bool:
    """Whether `torch.export` or `torch.jit.trace` is running. `torch.compile` is not that."""
    if not torch.compiler.is_compiling():
        return bool(torch._C._is_tracing())
    # PyTorch 2.6 has no such flag, and some later versions' `is_exporting` is true when compiling.
    return getattr(torch.compiler, "_is_exporting_flag", not torch.compiler.is_dynamo_compiling())


def is_recomputing() -> bool:
    """Whether activation checkpointing is repeating a forward pass. A backward hook is not that."""
    if torch._C._current_graph_task_id() == -1:
        return False
    for frame, _ in traceback.walk_stack(None):
        caller = frame.f_globals.get("__name__")
        if caller in ("torch.utils.checkpoint", "torch.autograd"):
            return bool(caller == "torch.utils.checkpoint")
    return False


def running_node_number() -> int:
    return torch._C._current_autograd_node()._sequence_nr()


# The library functions named below call no hook, so only the call stack shows that they run.


def _arguments(packages: tuple[str, ...], *functions: str) -> dict[str, Any]:
    """The arguments of one of these functions, if it is running. Otherwise there are none."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name in functions and frame.f_globals["__name__"].startswith(packages):
            return frame.f_locals
    return {}


_HF = "transformers.", "diffusers.", "accelerate."
_DISTRIBUTED = ("torch.distributed.",)
hf_load_arguments = partial(_arguments, _HF, "from_pretrained", "load_checkpoint_in_model")
hf_save_arguments = partial(_arguments, _HF, "save_pretrained")
load_arguments = partial(_arguments, ("torch.nn.modules.module",), "load_state_dict")
fully_shard_arguments = partial(_arguments, _DISTRIBUTED, "fully_shard")
dcp_get_arguments = partial(_arguments, _DISTRIBUTED, "get_model_state_dict", "get_state_dict")
dcp_set_arguments = partial(_arguments, _DISTRIBUTED, "set_model_state_dict", "set_state_dict")
_child_arguments = partial(_arguments, ("multiprocessing.",), "_bootstrap")
# Since Python 3.12.4, a child process has dropped its error by the time that exit handlers run.
_excuses: list[int | None] = []
vars(threading)["_register_atexit"](lambda: _excuses.append(_child_arguments().get("exitcode")))
util.register_after_fork(dist, lambda _: _excuses.append(position()[1] > 1))


def is_excused_at_exit() -> bool:
    """Whether this process is known to fail, or is a rank's fork, as a DataLoader's worker is."""
    error = sys.exception() if parent_process() else getattr(sys, "last_value", None)
    return bool(getattr(error, "code", error)) or any(_excuses)


def value_being_assigned() -> Tensor | None:
    """The tensor that Accelerate is about to assign, if it has asked a module for the old one."""
    if torch.compiler.is_compiling():
        return None
    frame = sys._getframe(3)  # Above this function, its caller and the module's getter.
    is_loader = frame.f_code.co_name == "set_module_tensor_to_device"
    return frame.f_locals.get("value") if is_loader else None
