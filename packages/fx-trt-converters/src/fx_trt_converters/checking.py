"""`check`: does the model convert, compute the same numbers, and build?"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from . import library
from .builder.value import Value
from .comparison import compare, default_rtol
from .compiling import notes_of, schedule_of
from .errors import BuildError, InputError
from .findings import Divergence
from .lowering.building import build
from .lowering.partition import Partition, Segment, partition
from .reference.reading import read
from .reference.running import run
from .report import Report
from .torch_internals import pytree
from .tracing.capture import trace
from .tracing.program import Program
from .tracing.source import place_of

_CPU = torch.device("cpu")
_ROUNDING = torch.ops.fx_trt.quantize.default
_TRACED_DIFFERS = (
    "The graph from `torch.export` already differs from the model, so the model takes another "
    "path when it is traced. `nn.TransformerEncoder` does: it zeroes padded positions only when "
    "not traced, unless it is made with `enable_nested_tensor=False`."
)


def check(
    model: torch.nn.Module | ExportedProgram,
    inputs: tuple[Any, ...] | None = None,
    dynamic_shapes: Any = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Convert the model, compare it with PyTorch on `inputs`, and build it. No GPU is needed.

    An output element may be off by `atol + rtol * (|expected| + median |expected|)`. `rtol` is by
    default 1e-4, or 1e-2 with float16 and 8e-2 with bfloat16 in the model. `atol` is by default
    1e-6, or one step of a quantized output.
    """
    if not all(tolerance is None or tolerance >= 0 for tolerance in (rtol, atol)):
        raise InputError(f"Tolerances cannot be negative, but rtol={rtol} and atol={atol}.")
    library.load()
    program = trace(model, inputs, dynamic_shapes)
    parts = partition(program)
    fakes = pytree.tree_leaves([node.meta.get("val") for node in program.graph.nodes])
    if rtol is None:
        rtol = default_rtol({fake.dtype for fake in fakes if isinstance(fake, torch.Tensor)})

    def differ(node: Node, actual: Any, expected: Any) -> Any:
        return compare(actual, expected, rtol, _default_atol(node) if atol is None else atol)

    expected = _seeded(lambda: _run_model(model, program))
    actual = _seeded(lambda: _run_converted(program, parts, None))
    differences = list(map(differ, program.outputs, actual, expected))
    matches = all(difference.within_tolerance for difference in differences)
    notes = notes_of(program, parts)
    if not matches:
        traced = _seeded(lambda: _run_graph(program))
        pairs = zip(program.outputs, expected, strict=True)
        if not all(differ(node, traced[node], value).within_tolerance for node, value in pairs):
            notes += (_TRACED_DIFFERS,)
    return Report(
        operations=sum(node.target is not operator.getitem for node in program.calls),
        unsupported=tuple(parts.unsupported),
        engines=len(parts.segments),
        max_abs_error=max(difference.max_abs_error for difference in differences),
        matches=matches,
        first_divergence=None if matches else _first_divergence(program, parts, differ),
        build_error=_build_error(parts),
        notes=notes,
    )


def _default_atol(node: Node) -> float:
    """One step of the quantization that the value last went through, if any."""
    while node.target is not _ROUNDING and node.all_input_nodes:
        node = node.all_input_nodes[0]
    step = node.args[1] if node.target is _ROUNDING else 0
    return 1e-6 + (step if isinstance(step, float) else 0)


def _seeded(function: Callable[[], Any]) -> Any:
    """Random operations stay in PyTorch, and draw the same numbers on both sides."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        return function()


def _inputs(program: Program) -> list[torch.Tensor]:
    return [tensor.detach().cpu().clone() for tensor in program.signature.flatten(program.examples)]


def _run_model(model: Any, program: Program) -> list[Any]:
    if isinstance(model, ExportedProgram):
        values = _run_graph(program)
        return [values[node] for node in program.outputs]
    try:
        results = model(*pytree.tree_map_only(torch.Tensor, torch.clone, program.examples))
    except (RuntimeError, IndexError) as error:
        raise InputError(f"The model itself fails on the examples in PyTorch: {error}") from error
    pairs = zip(program.signature.outputs, pytree.tree_leaves(results), strict=True)
    return [leaf for output, leaf in pairs if output.name]


def _run_graph(program: Program) -> dict[Node, Any]:
    """PyTorch's value of every node."""
    values = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, program.constants)
    values.update(zip(program.inputs, _inputs(program), strict=True))
    for node in program.calls:
        arguments = map_arg((node.args, node.kwargs), values.__getitem__)
        args, kwargs = pytree.tree_map_only(torch.device, lambda _: _CPU, arguments)
        target: Any = node.target
        values[node] = target(*args, **kwargs)
    return values  # type: ignore[no-any-return]


def _run_converted(
    program: Program, parts: Partition, observe: Callable[[Node, Any], None] | None
) -> list[Any]:
    def engine(name: str) -> Callable[..., list[torch.Tensor]]:
        segment = parts.segments[int(name.removeprefix("engine_"))]
        return lambda *tensors: _run_segment(segment, tensors, observe)

    schedule = schedule_of(program, parts)
    values = {node.name: value for node, value in parts.constants.items()}
    values.update(zip(schedule.inputs, _inputs(program), strict=True))
    return schedule.run(values, engine, _CPU)


def _run_segment(
    segment: Segment, tensors: tuple[Any, ...], observe: Callable[[Node, Any], None] | None
) -> list[torch.Tensor]:
    assembly = segment.assembly
    makers: dict[str, Node] = {}
    for node, value in assembly.values.items():
        if isinstance(value, Value) and value.const is None:
            makers.setdefault(value.trt.name, node)

    def show(name: str, tensor: torch.Tensor) -> None:
        if observe is not None and name in makers:
            observe(makers[name], tensor)

    feed = {spec.name: tensor for spec, tensor in zip(assembly.inputs, tensors, strict=True)}
    results = run(read(assembly.net.definition), feed, show)
    return [results[name] for name in assembly.outputs]


def _first_divergence(
    program: Program, parts: Partition, differ: Callable[[Node, Any, Any], Any]
) -> Divergence | None:
    expected = _seeded(lambda: _run_graph(program))
    errors: dict[Node, float] = {}

    def observe(node: Node, actual: Any) -> None:
        difference = differ(node, actual, expected[node])
        if not difference.within_tolerance:
            errors[node] = difference.max_abs_error

    _seeded(lambda: _run_converted(program, parts, observe))
    for node in program.calls:
        if node in errors:
            maker = node.all_input_nodes[0] if node.target is operator.getitem else node
            return Divergence(**dataclasses.asdict(place_of(maker)), max_abs_error=errors[node])
    return None


def _build_error(parts: Partition) -> str | None:
    try:
        for segment in parts.segments:
            build(segment.assembly)
    except BuildError as error:
        return str(error)
    return None
