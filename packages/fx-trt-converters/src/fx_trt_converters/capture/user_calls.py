"""Keeps the calls that users have converters for whole, where export would open them up.

While the model is exported, each such call is replaced by one opaque operator. Afterwards that
operator's nodes get a `UserCall` as their target.
"""

from __future__ import annotations

import inspect
import itertools
import operator
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.export import ExportedProgram
from torch.fx import Graph
from torch.overrides import TorchFunctionMode

from .. import registry
from ..compat.torch_internals import call_on_fakes, hint_of, pytree
from ..errors import TraceError
from .redirect import redirect_forward, redirect_function

_T = TypeVar("_T")
_SLOT = object()
_handles = itertools.count()
_by_handle: weakref.WeakValueDictionary[int, UserCall] = weakref.WeakValueDictionary()


class ShapesNeeded(Exception):
    """A call cannot run on fake tensors, so the model must run once for its results' shapes."""


@dataclass(eq=False)
class UserCall:
    """One call of a module, function or method. As a function it runs the original."""

    converter: registry.Converter
    target: Any
    original: Callable[..., Any]
    path: str | None = None
    leaves: list[Any] = field(default_factory=list)
    tree: Any = None
    recorded: Any = None
    result_tree: Any = None

    @property
    def __name__(self) -> str:
        if isinstance(self.target, str):
            return self.target
        return str(getattr(self.target, "__name__", type(self.target).__name__))

    def arguments(self, tensors: Sequence[Any], sizes: Sequence[Any]) -> Any:
        """The call's `(args, kwargs)`, with these tensors and sizes in their places."""
        pools = {torch.Tensor: iter(tensors), torch.SymInt: iter(sizes)}
        leaves = [next(pools[kind]) if slot is _SLOT else kind for slot, kind in self.leaves]
        return pytree.tree_unflatten(leaves, self.tree)

    def __call__(self, tensors: Sequence[Any], sizes: Sequence[Any]) -> list[Any]:
        args, kwargs = self.arguments([tensor.clone() for tensor in tensors], sizes)
        results, self.result_tree = pytree.tree_flatten(self.original(*args, **kwargs))
        return list(results)


@torch.library.custom_op("fx_trt::user_call", mutates_args=())
def _user_call(tensors: list[torch.Tensor], sizes: list[int], index: int) -> list[torch.Tensor]:
    raise TraceError("This operator only stands for a call while a model is being traced.")


@_user_call.register_fake
def _(tensors: list[torch.Tensor], sizes: list[int], index: int) -> list[torch.Tensor]:
    call = _by_handle[index]
    if call.recorded is None:
        try:
            results = call_on_fakes(lambda: call(tensors, sizes), tensors[0])
        except Exception as error:
            raise ShapesNeeded(call.converter) from error
    else:
        recorded, call.result_tree = pytree.tree_flatten(call.recorded)
        results = [_like(result, tensors) for result in recorded]
    if not all(isinstance(result, torch.Tensor) for result in results):
        raise TraceError(f"{call.__name__} has a converter, so it may return only tensors.")
    return [torch.empty(r.shape, dtype=r.dtype, device=r.device) for r in results]


def _like(result: Any, tensors: list[torch.Tensor]) -> Any:
    """A fake of a real result. An axis as long as the same axis of an input varies with it."""
    if not isinstance(result, torch.Tensor):
        return result
    sizes = list(result.shape)
    for tensor in reversed(tensors):
        for axis, size in enumerate(tensor.shape[: len(sizes)]):
            if isinstance(size, torch.SymInt) and hint_of(size) == result.shape[axis]:
                sizes[axis] = size
    return torch.empty(sizes, dtype=result.dtype, device=result.device)


class Interceptor(TorchFunctionMode):
    def __init__(
        self,
        model: torch.nn.Module,
        inputs: tuple[Any, ...],
        keywords: dict[str, Any],
        annotate: Callable[[torch.nn.Module, Callable[..., Any], Any, Any], None] | None = None,
    ) -> None:
        """`annotate` sees each replaced module with its forward, its arguments and the result."""
        super().__init__()
        self._model = model
        self._inputs = (inputs, keywords)
        self._annotate = annotate
        self._calls: list[UserCall] = []
        self._results: list[Any] = []
        self._untraceable: list[registry.Converter] = []
        self._recording = self._inside = False
        self._owner = threading.get_ident()

    def run(self, export: Callable[[], _T]) -> _T:
        if all(map(registry.is_operator, registry.USER_CONVERTERS)):
            return export()
        with self._redirected():
            while True:
                try:
                    return export()
                except ShapesNeeded as error:
                    (converter,) = error.args
                    if converter in self._untraceable:
                        cause = error.__cause__
                        raise TraceError(f"A call that has a converter failed: {cause}") from error
                if not self._untraceable:
                    self._record()
                # Do not try fakes again: even a failed attempt may fix a dynamic size.
                self._untraceable.append(converter)
                self._calls.clear()

    def _record(self) -> None:
        self._recording = True
        buffers = {name: buffer.clone() for name, buffer in self._model.named_buffers()}
        inputs = pytree.tree_map_only(torch.Tensor, torch.clone, self._inputs)
        with torch.no_grad():
            torch.func.functional_call(self._model, buffers, *inputs)
        self._recording = False

    @contextmanager
    def _redirected(self) -> Iterator[None]:
        with ExitStack() as stack:
            for path, module in self._model.named_modules():
                target = getattr(module, "quantized_original", module)
                if converter := registry.for_module(target):
                    hook = self._hook(converter, target, path)
                    stack.enter_context(redirect_forward(module, hook))
            for key, converter in registry.USER_CONVERTERS.items():
                if isinstance(key, types.FunctionType):
                    stack.enter_context(redirect_function(key, self._hook(converter, key, None)))
            stack.enter_context(redirect_forward(self._model, self._as_mode))
            yield

    def _as_mode(self, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The mode is active only inside the model, so that it sees none of export's own calls."""
        with self:
            return original(*args, **kwargs)

    def _hook(self, converter: registry.Converter, target: Any, path: str | None) -> Any:
        def hook(original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            return self._intercept(UserCall(converter, target, original, path), args, kwargs)

        return hook

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for key in _keys_of(func):
            if key in registry.USER_CONVERTERS and not registry.is_operator(key):
                call = UserCall(registry.USER_CONVERTERS[key], key, func)
                return self._intercept(call, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def _intercept(self, call: UserCall, args: Any, kwargs: Any) -> Any:
        leaves, call.tree = pytree.tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if self._inside or not tensors or threading.get_ident() != self._owner:
            return call.original(*args, **kwargs)
        self._inside = True
        try:
            if self._recording:
                self._results.append(call.original(*args, **kwargs))
                return self._results[-1]
            call.leaves = [_slot(leaf) for leaf in leaves]
            index = len(self._calls)
            if call.converter in self._untraceable and index < len(self._results):
                call.recorded = self._results[index]
            self._calls.append(call)
            sizes = [leaf for leaf in leaves if isinstance(leaf, torch.SymInt)]
            _by_handle[handle := next(_handles)] = call
            result = pytree.tree_unflatten(_user_call(tensors, sizes, handle), call.result_tree)
            if self._annotate is not None and call.path:
                module = self._model.get_submodule(call.path)
                self._annotate(module, call.original, (args, kwargs), result)
            return tensors[0].copy_(result) if _in_place(call, kwargs) else result
        finally:
            self._inside = False

    def restore_calls(self, graph: Graph) -> None:
        placeholder = torch.ops.fx_trt.user_call.default
        for node in graph.find_nodes(op="call_function", target=placeholder):
            call = _by_handle[node.args[2]]
            node.target = call
            node.args = node.args[:2]
            if call.path is not None:
                node.meta["module_path"] = call.path


def _slot(leaf: Any) -> tuple[object, Any]:
    for kind in (torch.Tensor, torch.SymInt):
        if isinstance(leaf, kind):
            return _SLOT, kind
    return None, leaf


def _in_place(call: UserCall, kwargs: dict[str, Any]) -> bool:
    """Whether the call is one of PyTorch's that overwrite their first argument."""
    named = call.__name__.endswith("_") and not call.__name__.endswith("__")
    return bool(kwargs.get("inplace") or getattr(call.target, "inplace", False) is True or named)


def _keys_of(func: Any) -> list[Any]:
    """What a call may be registered under: itself, its method name, or its Python operator."""
    name = getattr(func, "__name__", "")
    if getattr(torch.Tensor, name, None) is not func:
        return [func]
    spelled = {"div": "truediv"}.get(name, name)
    return [func, name, *filter(None, [getattr(operator, spelled, None)])]


def missed_in(exported: ExportedProgram) -> list[str]:
    """Notes on users' converters that an already exported graph can no longer use."""
    stacks = (node.meta.get("nn_module_stack") or {} for node in exported.graph.nodes)
    present = {str(cls) for _, cls in itertools.chain.from_iterable(s.values() for s in stacks)}
    called = {str(n.meta.get("torch_fn", ("", ""))[1]).split(".")[-1] for n in exported.graph.nodes}
    missed = []
    for key in registry.USER_CONVERTERS:
        name = key if isinstance(key, str) else getattr(key, "__name__", "")
        if inspect.isclass(key):
            is_missed = f"{key.__module__}.{key.__qualname__}" in present
        else:
            is_missed = not registry.is_operator(key) and name in called
        if is_missed:
            missed.append(name)
    return [
        f"Your converter for {name} is not used: exporting has already turned its calls into "
        "ATen operations. Convert the module itself."
        for name in missed
    ]
