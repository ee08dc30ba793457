"""From a module or an exported program to a `Program`."""

from __future__ import annotations

import io
import itertools
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ..errors import FxTrtError, InputError, TraceError
from ..signature import Fixed, Grid, Signature, TensorInput, TensorOutput, leaves_of
from ..torch_internals import pytree, size_guards
from . import user_calls
from .examples import for_tracing
from .flattening import Flattened
from .guards import add_assertions
from .layout import layout_sources
from .profile import Profile
from .program import Program
from .quantized import FloatTwin, is_quantized, keep_grids
from .source import label_of, last_user_line


def trace(model: Any, inputs: Any, dynamic_shapes: Any = None) -> Program:
    if not isinstance(model, torch.nn.Module | ExportedProgram):
        raise InputError(
            "The model must be an nn.Module, a GraphModule or an ExportedProgram, "
            f"not {type(model).__name__}."
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError("TorchScript modules cannot be exported. Pass the original nn.Module.")
    if isinstance(model, ExportedProgram):
        return _from_exported(model, inputs, dynamic_shapes)
    _check_examples(inputs)
    twin = FloatTwin(model, inputs) if is_quantized(model, inputs) else None
    module, examples = (twin.module, twin.inputs) if twin else (model, inputs)
    examples = for_tracing(module, examples, dynamic_shapes)
    interceptor = user_calls.Interceptor(module, examples, keep_grids if twin else None)
    with twin.tracing() if twin else nullcontext():
        exported = interceptor.run(lambda: _export(module, examples, dynamic_shapes))
    program = _program(exported, inputs, twin.output_grids if twin else [])
    interceptor.restore_calls(program.graph)
    return program


def _check_examples(inputs: Any) -> None:
    if not isinstance(inputs, tuple):
        raise InputError(
            f"`inputs` must be a tuple of examples, not {type(inputs).__name__}. "
            "For one input, write `(x,)`."
        )


def _from_exported(exported: ExportedProgram, inputs: Any, dynamic_shapes: Any) -> Program:
    if dynamic_shapes is not None:
        raise InputError(
            "An ExportedProgram has its dynamic shapes already. "
            "Pass `dynamic_shapes` to `torch.export.export`, or convert the module itself."
        )
    if inputs is None and exported.example_inputs is not None:
        args, kwargs = exported.example_inputs
        inputs = (*args, *kwargs.values())
    _check_examples(inputs)
    program = _program(exported, inputs, [])
    program.notes += user_calls.missed_in(exported)
    return program


def _export(module: torch.nn.Module, inputs: tuple[Any, ...], shapes: Any) -> ExportedProgram:
    try:
        with _quiet(), torch.no_grad():
            return torch.export.export(module, inputs, dynamic_shapes=shapes, strict=False)
    except (FxTrtError, user_calls.ShapesNeeded):
        raise
    except Exception as error:
        raise _explain(error) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Keep PyTorch from printing the whole graph for a failure that we are about to explain."""
    logger, printed = logging.getLogger("torch._subclasses.fake_tensor"), io.StringIO()
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(), redirect_stderr(printed):
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            warnings.filterwarnings("ignore", ".*_flat_weights", UserWarning)  # Of nn.LSTM's own.
            yield
        if printed.getvalue():
            sys.stderr.write(printed.getvalue())
    finally:
        logger.disabled = was_disabled


def _explain(error: Exception) -> FxTrtError:
    kind, where = type(error).__name__, last_user_line(error)
    if "DataDependent" in kind:
        return TraceError(
            f"The model's control flow depends on the values in a tensor{where}, and an engine "
            "is one fixed graph. Compute both branches and choose with `torch.where`."
        )
    message = str(error).split("\nThe error above occurred when calling")[0].strip()
    if kind == "ConstraintViolationError":
        return InputError(f"An example lies outside the bounds in `dynamic_shapes`: {message}.")
    if "dynamic_shapes" in message or "Constraints violated" in message:
        return InputError(f"`dynamic_shapes` does not fit the model: {message}")
    return TraceError(f"torch.export could not trace the model{where}: {kind}: {message}")


def _program(exported: ExportedProgram, inputs: tuple[Any, ...], grids: list[Any]) -> Program:
    flat = Flattened(exported)
    spec = exported.call_spec.in_spec
    args, kwargs = pytree.tree_unflatten(range(spec.num_leaves), spec)
    tree = pytree.tree_structure((*args, *kwargs.values()))
    examples = dict(zip(flat.inputs, leaves_of(tree, inputs), strict=True))

    profile = Profile()
    tensors = [node for node in flat.inputs if isinstance(node.meta.get("val"), torch.Tensor)]
    for node in tensors:
        if isinstance(examples[node], torch.Tensor):
            profile.add(label_of(node), node.meta["val"], examples[node], flat.bounds)
    strided = layout_sources(flat.graph)
    specs = tuple(_input(n, example, profile, n in strided) for n, example in examples.items())

    outputs = [result for result in flat.outputs if isinstance(result, Node)]
    if not outputs:
        raise TraceError("The model returns no tensor, so there is nothing to convert.")
    numbers, padded = itertools.count(), itertools.chain(grids, itertools.repeat(None))
    results = tuple(_output(result, next(padded), numbers) for result in flat.outputs)
    signature = Signature(tree, specs, exported.call_spec.out_spec, results)
    signature.flatten(inputs)

    checks = flat.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default)
    checks += add_assertions(flat.graph, size_guards(exported), _spellings(exported, flat.inputs))
    flat.graph.eliminate_dead_code(lambda n: n.op in ("placeholder", "output") or n in checks)
    return Program(
        flat.graph, flat.constants, tensors, outputs, checks, signature, profile, inputs, flat.notes
    )


def _input(node: Node, example: Any, profile: Profile, contiguous: bool) -> TensorInput | Fixed:
    fake = node.meta.get("val")
    if isinstance(fake, torch.SymInt):
        raise InputError(f"The number '{node.name}' cannot be dynamic. Pass it as a tensor.")
    if not isinstance(fake, torch.Tensor):
        return Fixed(label_of(node), example if fake is None else fake)
    grid = Grid.of(example) if getattr(example, "is_quantized", False) else None
    return TensorInput(label_of(node), fake.dtype, profile.extents(fake), grid, contiguous)


def _output(result: Any, grid: Grid | None, numbers: Iterator[int]) -> TensorOutput | Fixed:
    if not isinstance(result, Node):
        return Fixed("", result)
    is_number = not isinstance(result.meta["val"], torch.Tensor)
    return TensorOutput(f"output_{next(numbers)}", grid, is_number)


def _spellings(exported: ExportedProgram, placeholders: list[Node]) -> dict[str, Node]:
    """How guards may spell each input, such as `L['batch']['ids']`."""
    spec = exported.call_spec.in_spec
    args, kwargs = pytree.tree_unflatten(placeholders, spec)
    signature = exported.module_call_graph[0].signature
    names = (signature.forward_arg_names if signature else None) or []
    roots = {"args": args, "flat_args": placeholders, **dict(zip(names, args, strict=False))}
    for name, arg in zip(names, args, strict=False):  # `*rest` is listed as rest_0, rest_1, ...
        stem, _, index = name.rpartition("_")
        if index.isdigit() and stem not in names:
            roots[stem] = (*roots.get(stem, ())[: int(index)], arg)
    found, _ = pytree.tree_flatten_with_path({**roots, **kwargs})
    return {f"L{pytree.keystr(path)}": node for path, node in found}
