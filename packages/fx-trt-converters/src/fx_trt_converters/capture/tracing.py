"""From a module or an exported program to a `Program`."""

from __future__ import annotations

import dataclasses
import functools
import io
import itertools
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr
from typing import Any

import torch
from torch.export import ExportedProgram, ShapesCollection

from ..compat import autocast
from ..compat.substitutes import torchvision_substitutes, traceable_layers
from ..compat.torch_internals import (
    has_lost_guards,
    pytree,
    recurrent_layers_whole,
    watching_branches,
)
from ..errors import DataDependentError, FxTrtError, InputError, StateError, TraceError
from ..program import caches
from ..program.examples import Axes, Call, axes_of, call_of, for_tracing, in_order, signature_for
from ..program.program import Program
from ..program.shared_state import SharedState
from ..program.signature import TensorInput
from ..program.source import last_user_line
from ..program.state import preserved
from . import user_calls
from .branches import compare_small_branches, record_branch
from .interface import program_of
from .naming import Names
from .probing import probe_draws, probe_small_sizes, probe_state
from .quantized import FloatTwin, is_quantized, keep_grids
from .redirect import redirect_forward, redirect_function

_FIXED_SIZE = (
    "\nA size becomes a constant where Python needs its value, as in `range(n)`, `len(x)` and "
    "`math.sqrt(n)`, and in a few of PyTorch's operators. `x.shape[0]` and `n**0.5` stay dynamic."
)


def trace(
    model: Any,
    inputs: Any,
    dynamic_shapes: Any = None,
    kwargs: Any = None,
    labels: Names | None = None,
) -> Program:
    if not isinstance(model, torch.nn.Module | ExportedProgram):
        raise InputError(
            "The model must be an nn.Module, a GraphModule or an ExportedProgram, "
            f"not {type(model).__name__}."
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError("TorchScript modules cannot be exported. Pass the original nn.Module.")
    labels = labels or Names()
    with autocast.suspended() as settings:
        if isinstance(model, ExportedProgram):
            if dynamic_shapes is not None:
                raise InputError(
                    "An ExportedProgram has its dynamic shapes already. Pass `dynamic_shapes` to "
                    "`torch.export.export`, or convert the module itself."
                )
            program = _from_exported(model, inputs, kwargs, labels)
            probe_small_sizes(program)
        else:
            call, names, positional = in_order(model, call_of(inputs, kwargs))
            axes = axes_of(model, call, dynamic_shapes)
            program = _from_module(model, call, axes, labels, settings)
            signature = program.signature
            program.signature = dataclasses.replace(signature, names=names, positional=positional)
    program.refresh_signature()
    return program


def _from_module(
    model: torch.nn.Module,
    call: Call,
    axes: list[Axes],
    labels: Names,
    settings: autocast.Autocast,
) -> Program:
    twin = FloatTwin(model, call.args) if is_quantized(model, call.args) else None
    module = twin.module if twin else model
    examples = for_tracing(Call(twin.inputs, call.kwargs) if twin else call, axes)
    interceptor = user_calls.Interceptor(
        module, examples.args, examples.kwargs, keep_grids if twin else None
    )
    shared = SharedState(model)
    changes: list[str] = []
    branches: dict[Any, str] = {}

    def forward(original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        args, kwargs = caches.pack((args, kwargs))
        branches.clear()  # An earlier attempt had other symbols.
        with (
            preserved(module, tracing=True) as snapshot,
            autocast.resumed(settings),
            watching_branches(functools.partial(record_branch, branches)),
        ):
            given = pytree.tree_leaves((args, kwargs))
            result = original(*args, **kwargs)
            _refuse_lost_items(given, (args, kwargs), result)
            changes.extend(snapshot.changes())
        return caches.unpack(result)

    with (
        _explained(),
        preserved(module),
        twin.tracing() if twin else nullcontext(),
        redirect_forward(module, forward),
    ):
        module.forward.__signature__ = signature_for(module, call)  # type: ignore[attr-defined]
        exported = interceptor.run(lambda: _export(module, examples, axes))
    with _explained():
        program = program_of(exported, call, axes, labels, twin.output_grids if twin else [])
    interceptor.restore_calls(program.graph)
    program.model = model
    program.autocast = settings
    after = SharedState(model)
    if after.generators != shared.generators:
        probe_draws(program)
    if changes or after.changed_since(shared):
        probe_state(program)
    probe_small_sizes(program)

    def retrace(call: Call, axes: list[Axes]) -> Program:
        small = _from_module(model, call, axes, Names(labels.outputs), settings)
        small.refresh_signature()
        return small

    compare_small_branches(program, branches, axes, retrace)
    return program


def _refuse_lost_items(given: list[Any], arguments: Any, result: Any) -> None:
    """An engine cannot put a tensor into a list or dict of its caller's."""
    known = {id(leaf) for leaf in (*given, *pytree.tree_leaves(result))}
    for leaf in pytree.tree_leaves(arguments):
        if isinstance(leaf, torch.Tensor) and id(leaf) not in known:
            raise StateError(
                "The model stores a new tensor in a list or dict that it was given, which an "
                "engine cannot do. Return that tensor too, write into the old one with `copy_`, "
                "or work on a copy of the container."
            )


def _from_exported(exported: ExportedProgram, inputs: Any, kwargs: Any, labels: Names) -> Program:
    spec = exported.call_spec.in_spec
    args, keywords = pytree.tree_unflatten(range(spec.num_leaves), spec)
    if inputs is None and kwargs is None and exported.example_inputs is not None:
        inputs, kwargs = exported.example_inputs
    call = call_of(inputs, kwargs)
    signature = exported.module_call_graph[0].signature
    leading = (signature.forward_arg_names if signature else None) or []
    names = (*[*leading, *[""] * len(args)][: len(args)], *keywords)
    rest = names[len(call.args) :]
    if len(call.values) != len(names) or set(call.kwargs) != set(rest):
        raise InputError(
            f"The program takes the {len(names)} inputs {list(names)}, but got {len(call.args)} "
            f"by position and the keywords {list(call.kwargs)}."
        )
    call = Call(call.args, {name: call.kwargs[name] for name in rest})
    with _explained():
        program = program_of(exported, call, None, labels, [])
    # A program does not record the order of `forward`, only that in which the keywords came.
    by_keyword = program.signature.inputs[len(pytree.tree_leaves(args)) :]
    is_ambiguous = len(keywords) > 1 and any(
        itertools.starmap(_could_swap, itertools.combinations(by_keyword, 2))
    )
    positional = len(args) if is_ambiguous else None
    program.signature = dataclasses.replace(program.signature, names=names, positional=positional)
    program.notes += user_calls.missed_in(exported)
    if has_lost_guards(exported):
        raise TraceError(
            "torch 2.8 saves no conditions on sizes, so this program may not hold at every size in "
            "its range. Convert the module itself, or save and load it with torch 2.9 or later."
        )
    return program


def _could_swap(a: Any, b: Any) -> bool:
    if not isinstance(a, TensorInput) or not isinstance(b, TensorInput):
        return False
    if a.dtype != b.dtype or len(a.extents) != len(b.extents):
        return False
    return all(
        x.low <= y.high and y.low <= x.high for x, y in zip(a.extents, b.extents, strict=True)
    )


def _export(module: torch.nn.Module, call: Call, axes: list[Axes]) -> ExportedProgram:
    shapes: Any = ShapesCollection()
    for tensor, dynamic in zip(call.tensors, axes, strict=True):
        if dynamic:
            shapes[tensor] = dynamic
    with _quiet(), torch.no_grad(), recurrent_layers_whole(), _substituted():
        return torch.export.export(
            module, call.args, call.kwargs, dynamic_shapes=shapes or None, strict=False
        )


@contextmanager
def _substituted() -> Iterator[None]:
    with traceable_layers(), ExitStack() as stack:
        for function, substitute in torchvision_substitutes().items():
            stack.enter_context(redirect_function(function, substitute))
        yield


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (FxTrtError, MemoryError):
        raise
    except Exception as error:
        raise _explain(error) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Keep PyTorch from printing the whole graph for a failure that we are about to explain."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    printed = io.StringIO()
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        with warnings.catch_warnings(), redirect_stderr(printed):
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            warnings.filterwarnings("ignore", ".*_flat_weights", UserWarning)  # From nn.LSTM.
            yield
        if printed.getvalue():
            sys.stderr.write(printed.getvalue())
    finally:
        logger.disabled = was_disabled


def _explain(error: Exception) -> FxTrtError:
    kind = type(error).__name__
    where = last_user_line(error)
    if "DataDependent" in kind:
        return DataDependentError(
            f"The model's control flow depends on the values in a tensor{where}, and an engine "
            "is one fixed graph. Compute both branches and choose with `torch.where`."
        )
    message = str(error).split("\nThe error above occurred when calling")[0].strip()
    if kind == "ConstraintViolationError":
        return InputError(f"An example lies outside the bounds in `dynamic_shapes`: {message}.")
    if "dynamic_shapes" in message or "Constraints violated" in message:
        advice = _FIXED_SIZE if "specialized it to be a constant" in message else ""
        return InputError(f"`dynamic_shapes` does not fit the model: {message}{advice}")
    return TraceError(f"torch.export could not trace the model{where}: {kind}: {message}")
