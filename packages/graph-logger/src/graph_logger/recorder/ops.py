"""What each PyTorch function means for the graph: its name, and what it reads and writes."""

from dataclasses import dataclass
from functools import lru_cache
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from graph_logger.recorder import compat, flops


def _names(words: str) -> frozenset[str]:
    return frozenset(words.split())


# Any function that returns no tensor is left out of the graph. Naming the common ones saves time,
# and keeps those that return their argument or a gradient from passing for computation.
_QUERIES = _names("""
    size dim ndimension numel nelement stride storage_offset is_contiguous is_floating_point
    is_complex element_size data_ptr get_device untyped_storage __len__ __repr__ __format__
    __hash__ __reduce_ex__ requires_grad_ share_memory_ retain_grad register_hook record_stream
    _record_function_enter_new _record_function_exit
""")
_TENSOR_PROPERTIES = _names("T mT H mH data real imag")
_ARRAY_EXPORTS = _names("numpy __array__ __dlpack__ tolist")
_SCALAR_EXPORTS = _names("""
    item __bool__ __int__ __float__ __complex__ __index__ __contains__ is_nonzero equal allclose
""")
_IMPORTS = _names("tensor as_tensor asarray new_tensor")
_DETACHES = _names("detach detach_ data")
_METADATA_WRITES = _names("""
    detach_ squeeze_ unsqueeze_ t_ transpose_ swapdims_ swapaxes_ as_strided_ resize_ resize_as_
    rename_ set_ set_data
""")
_AUGMENTED = _names("""
    __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__ __iand__
    __ior__ __ixor__ __ilshift__ __irshift__
""")
_COLLECTIVES = _names("""
    broadcast all_reduce all_reduce_coalesced reduce all_gather all_gather_single recv irecv
    all_gather_into_tensor all_gather_coalesced scatter reduce_scatter reduce_scatter_single
    reduce_scatter_tensor all_to_all all_to_all_single
""")
_SHAPE_OF_FIRST = _names("""
    zeros_like ones_like empty_like full_like rand_like randn_like randint_like new new_zeros
    new_ones new_empty new_full new_tensor new_empty_strided
""")
_SHAPE_OF_SECOND = _names("type_as to view_as expand_as reshape_as resize_as_")

COPYING_IMPORTS = _names("tensor new_tensor")
"""The ops that copy a tensor's values and leave its gradient behind."""

RUNNING_STATISTICS = _names("batch_norm instance_norm native_batch_norm")
"""The ops whose kernels update some of their arguments, although no schema says so."""

WRITE_KEYWORDS = _names("out inplace max_norm")
"""The keywords that can make any op write in place."""


@dataclass(slots=True, frozen=True)
class Op:
    """How to record the calls of one function.

    Attributes:
        name: The name in the graph.
        query: It computes nothing, as `size`.
        special: One of the attributes below is set, so it needs `Tracer.finish_special`.
        writes: The position and name of each argument that it changes in place.
        keeps_values: What it changes is the tensor's metadata, not its memory.
        shape_only: The position of the tensor whose values it ignores, or -1.
        export: "array" or "scalar" if it hands a tensor's values to Python.
        imports: It makes a tensor of Python data.
        detaches: Gradients stop at it.
        backward: It starts a backward pass.
        sets_grad_mode: It turns gradients on or off.
        higher_order: It takes functions, as `cond` does.
        product: Its FLOPs are counted.
        in_python: It is a Python function, which hands its arguments to the mode itself.
        defaults: The default values of such a function's arguments.
    """

    name: str
    query: bool = False
    special: bool = False
    writes: tuple[tuple[int, str], ...] = ()
    keeps_values: bool = False
    shape_only: int = -1
    export: str = ""
    imports: bool = False
    detaches: bool = False
    backward: bool = False
    sets_grad_mode: bool = False
    higher_order: bool = False
    product: bool = False
    in_python: bool = False
    defaults: tuple[Any, ...] = ()


@lru_cache(maxsize=4096)  # Some libraries make a new function for each call.
def describe(func: Any) -> Op:
    """How to record a function that reaches `__torch_function__`."""
    operator = compat.describe_operator(func)
    name, writes = operator or (getattr(func, "__name__", type(func).__name__), ())
    if name in ("__get__", "__set__"):
        descriptor = func.__self__
        attribute = getattr(descriptor, "__name__", "")
        if name == "__get__" and attribute in _TENSOR_PROPERTIES:
            name = attribute
        elif name == "__set__" and attribute == "data":
            name = "set_data"
        else:
            return Op(attribute, query=True)
    if name.removeprefix("profiler.") in _QUERIES:
        return Op(name, query=True)
    if name == "_set_grad_enabled":
        return Op(name, query=True, sets_grad_mode=True)
    if compat.is_higher_order(func):
        return Op(name, higher_order=True)
    if operator is None and _writes_first_argument(func, name):
        writes = ((0, ""),)

    export = "array" if name in _ARRAY_EXPORTS else "scalar" if name in _SCALAR_EXPORTS else ""
    shape_only = 0 if name in _SHAPE_OF_FIRST else 1 if name in _SHAPE_OF_SECOND else -1
    imports = name in _IMPORTS
    detaches = name in _DETACHES
    backward = name == "backward"
    return Op(
        name=_plain_name(name),
        special=bool(writes or export or imports or detaches or backward),
        writes=writes,
        keeps_values=name in _METADATA_WRITES,
        shape_only=shape_only,
        export=export,
        imports=imports,
        detaches=detaches,
        backward=backward,
        product=flops.has_formula(_plain_name(name)),
        # `backward` keeps only a deprecated argument from the mode, and has applied it already.
        in_python=isinstance(func, FunctionType) and not backward,
        defaults=getattr(func, "__defaults__", None) or (),
    )


def _writes_first_argument(func: Any, name: str) -> bool:
    if name in _COLLECTIVES:
        return str(getattr(func, "__module__", "")).startswith("torch.distributed")
    in_place = name.endswith("_") and not name.endswith("__")
    return in_place or name in _AUGMENTED or name in ("__setitem__", "set_data")


def _plain_name(name: str) -> str:
    if name in _AUGMENTED:
        return name[3:-2] + "_"
    if name == "__array__":
        return "numpy"
    return name[2:-2] if name.startswith("__") and name.endswith("__") else name


def written_tensors(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that this call changes in place."""
    targets = [kwargs.get("out")]
    writes = ((0, ""),) if kwargs.get("inplace") is True else op.writes
    for position, name in writes:
        if position < len(args):
            targets.append(args[position])
        else:
            targets.append(kwargs.get(name) if name else next(iter(kwargs.values()), None))
    if op.name == "embedding" and kwargs.get("max_norm") is not None:
        targets.append(args[1])
    return [
        tensor
        for target in targets
        for tensor in (target if isinstance(target, list | tuple) else [target])
        if isinstance(tensor, Tensor)
    ]


def running_statistics(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that one of `RUNNING_STATISTICS` may update."""
    given = [] if kwargs.get("training") is False else flat_tensors([args[1:], kwargs])
    return [tensor for tensor in given if not isinstance(tensor, nn.Parameter)]


_SCALARS = frozenset({int, float, bool, str, type(None)})
_PLAIN_TENSORS = frozenset({Tensor, nn.Parameter})


def flat_tensors(value: Any) -> list[Tensor]:
    """The tensors in an op's result or arguments."""
    if type(value) is Tensor:
        return [value]
    if type(value) is dict:
        value = value.values()
    elif not isinstance(value, (list, tuple)):
        return [value] if isinstance(value, Tensor) else []
    found = []
    for part in value:  # This runs several times for each op, so the common parts take no call.
        if type(part) in _PLAIN_TENSORS:
            found.append(part)
        elif type(part) not in _SCALARS:
            found += flat_tensors(part)
    return found
