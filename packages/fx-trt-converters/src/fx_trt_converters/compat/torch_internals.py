"""With `substitutes`, every use of PyTorch's private API. A test fails when one changes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch.utils import _pytree as pytree

__all__ = ["pytree"]

sym_sqrt: Callable[[Any], Any] = torch._sym_sqrt  # type: ignore[attr-defined]


def schema_of(target: Any) -> Any:
    """The schema of an operator's overload; None for anything else."""
    return getattr(target, "_schema", None)


def named_arguments(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of an operator by name, in the order of its schema, with the defaults."""
    return {
        formal.name: args[i] if i < len(args) else kwargs.get(formal.name, formal.default_value)
        for i, formal in enumerate(schema_of(target).arguments)
    }


def storage_of(tensor: torch.Tensor) -> int | None:
    """A number that views of the same memory share, even fake ones."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else None


def set_cudnn_tf32(allowed: bool) -> None:
    """Set `cudnn.allow_tf32`, also where `torch.testing` has frozen the public switch."""
    torch._C._set_cudnn_allow_tf32(allowed)


def expression_of(size: Any) -> Any:
    """The SymPy expression of a symbolic number."""
    return size.node.expr


def hint_of(size: Any) -> Any:
    """The value that a symbolic number had in the example, or None if it depends on data."""
    return size.node.hint if hasattr(size, "node") else size


def bounds_of(expression: Any, ranges: Mapping[Any, Sequence[int]]) -> tuple[float, float]:
    """Numbers between which a SymPy expression stays, while each symbol stays in its range."""
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

    known = {symbol: ValueRanges(min(sizes), max(sizes)) for symbol, sizes in ranges.items()}
    found = bound_sympy(expression, known)
    return float(found.lower), float(found.upper)


def size_guards(program: torch.export.ExportedProgram) -> list[str]:
    """Python conditions on input sizes under which the graph was traced."""
    if hasattr(program, "_guards_code"):
        return list(program._guards_code)
    # torch 2.8 leaves them in the shape environment, which a saved program does not keep.
    import sympy
    from torch.utils._sympy.functions import FloorDiv
    from torch.utils._sympy.printers import PythonPrinter

    placeholders = program.graph.find_nodes(op="placeholder")
    kinds = (spec.kind.name for spec in program.graph_signature.input_specs)
    inputs = [node for node, kind in zip(placeholders, kinds, strict=True) if kind == "USER_INPUT"]
    spellings: dict[Any, Any] = {}
    guards = []
    for index, node in enumerate(inputs):
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if isinstance(size, torch.SymInt) and not expression_of(size).is_number:
                guards = node.meta["val"].fake_mode.shape_env.guards
                written = sympy.Symbol(f"L['flat_args'][{index}].size()[{axis}]", integer=True)
                offset, term = expression_of(size).as_coeff_Add()
                factor, symbol = term.as_coeff_Mul()
                spellings.setdefault(symbol, FloorDiv(written - offset, factor))
    conditions = [guard.expr for guard in guards if guard.expr.free_symbols <= spellings.keys()]
    return [PythonPrinter().doprint(condition.xreplace(spellings)) for condition in conditions]


def has_lost_guards(program: torch.export.ExportedProgram) -> bool:
    """Whether torch 2.8 has loaded a program with dynamic sizes, and so without its guards."""
    if hasattr(program, "_guards_code") or not program.range_constraints:
        return False
    fakes = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    modes = (fake.fake_mode for fake in fakes if hasattr(fake, "fake_mode"))
    return not any(mode.shape_env.var_to_sources for mode in modes)


def call_on_fakes(function: Callable[[], list[Any]], fake: Any) -> list[Any]:
    """Call `function` inside a fake kernel, where reading a tensor's values makes new symbols.

    Export insists that each of those shows in a result's shape, so the others are forgotten.
    """
    from torch.fx.experimental.symbolic_shapes import free_symbols

    environment = fake.fake_mode.shape_env
    kept = set(environment.pending_fresh_unbacked_symbols)
    try:
        results = function()
        kept |= set(free_symbols([r for r in results if isinstance(r, torch.Tensor)]))
        return results
    finally:
        pending = environment.pending_fresh_unbacked_symbols
        pending[:] = [symbol for symbol in pending if symbol in kept]


def fake_result(function: Callable[[], Any], fake: Any) -> Any:
    """What `function` gives, for a function of fake tensors that belong with `fake`."""
    from torch._dispatch.python import enable_python_dispatcher

    with fake.fake_mode, enable_python_dispatcher(), torch.no_grad():
        return function()


def decomposition_of(target: Any) -> Callable[..., Any] | None:
    """PyTorch's own definition of an operator in terms of others."""
    from torch._decomp import decomposition_table

    if schema_of(target) is None:
        return None
    if is_composite(target):
        return target.decompose  # type: ignore[no-any-return]
    return decomposition_table.get(target)


def trace_call(
    function: Callable[..., Any], examples: Sequence[Any]
) -> tuple[torch.fx.GraphModule, list[Any], dict[Any, Any]]:
    """Trace a function of fake tensors and sizes into ATen operations.

    It runs with symbols of its own, so that it cannot narrow those of the caller's graph. It also
    returns the conditions on the caller's symbols that it relied on, and what its own stand for.
    """
    import sympy
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.source import ConstantSource
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    environment = ShapeEnv()
    mode = FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True)
    twins: dict[Any, Any] = {}
    originals: dict[Any, Any] = {}

    def twin(size: Any) -> Any:
        if isinstance(size, torch.SymFloat | torch.SymBool):
            raise NotImplementedError("an argument is computed from dynamic sizes")
        if not isinstance(size, torch.SymInt):
            return size
        expression = expression_of(size)
        hint = hint_of(size)
        if expression.is_number:
            return int(expression)
        if expression not in twins:
            source = ConstantSource(f"size{len(twins)}")
            symbol = environment.create_symbol(hint, source, DimDynamic.DYNAMIC, positive=None)
            twins[expression] = environment.create_symintnode(symbol, hint=hint, source=source)
            originals[symbol] = expression
            if hint in (0, 1):  # PyTorch takes these for constants.
                fixed.append(sympy.Eq(expression, hint))
        return twins[expression]

    def fake(example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return twin(example)
        sizes = [twin(size) for size in example.shape]
        with mode:
            return torch.empty(sizes, dtype=example.dtype)

    fixed: list[Any] = []
    fakes = [fake(example) for example in examples]
    # With oneDNN on, recurrent layers are defined as one opaque kernel.
    had_onednn = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        with mode, enable_python_dispatcher():
            module = make_fx(function, tracing_mode="real")(*fakes)
    finally:
        torch._C._set_mkldnn_enabled(had_onednn)
    conditions = fixed + [guard.expr.xreplace(originals) for guard in environment.guards]
    return module, conditions, originals


@contextmanager
def recurrent_layers_whole() -> Iterator[None]:
    """Have tracing take the shapes of recurrent layers from a rule.

    PyTorch finds them by unrolling the layer, which is slow and fixes the sequence's length.
    """
    from torch._decomp import decomposition_table
    from torch._subclasses.fake_tensor import is_fake

    def with_rule(original: Callable[..., Any]) -> Callable[..., Any]:
        def kernel(x: torch.Tensor, hidden: Any, *settings: Any) -> Any:
            if not is_fake(x):
                return original(x, hidden, *settings)
            states = [hidden] if isinstance(hidden, torch.Tensor) else hidden
            bidirectional = settings[5]
            width = states[0].shape[2] * (2 if bidirectional else 1)
            return x.new_empty(*x.shape[:2], width), *(x.new_empty(s.shape) for s in states)

        return kernel

    key = torch._C.DispatchKey.CompositeImplicitAutograd
    layers = [getattr(torch.ops.aten, n).input for n in ("lstm", "gru", "rnn_tanh", "rnn_relu")]
    originals = {layer: layer.py_kernels[key] for layer in layers}
    # Fake tensors look there first while a graph is made functional.
    decompositions = {layer: decomposition_table[layer] for layer in layers}
    try:
        decomposition_table.update({layer: with_rule(f) for layer, f in decompositions.items()})
        for layer, original in originals.items():
            layer.py_kernels[key] = with_rule(original)
            layer._dispatch_cache.clear()
        yield
    finally:
        decomposition_table.update(decompositions)
        for layer, original in originals.items():
            layer.py_kernels[key] = original
            layer._dispatch_cache.clear()


@contextmanager
def watching_branches(see: Callable[[Any, FrameType], None]) -> Iterator[None]:
    """Show `see` each condition on sizes that Python decides, as decided, and the frame that asks.

    Export keeps no record of those that follow from every size being at least 2.
    """
    original: Any = torch.SymBool.__bool__

    def decide(condition: torch.SymBool, depth: int = 1) -> bool:
        expression = expression_of(condition)
        frame = sys._getframe(depth)
        outcome = bool(original(condition))
        is_size = frame.f_code is torch.SymInt.__bool__.__code__  # As in `if size - 1`.
        see(expression if outcome else ~expression, sys._getframe(2) if is_size else frame)
        return outcome

    def as_number(condition: torch.SymBool) -> int:
        return int(decide(condition, depth=2))

    original_int = torch.SymBool.__int__
    torch.SymBool.__bool__ = decide  # type: ignore[method-assign]
    torch.SymBool.__int__ = as_number  # type: ignore[method-assign]
    try:
        yield
    finally:
        torch.SymBool.__bool__ = original  # type: ignore[method-assign]
        torch.SymBool.__int__ = original_int  # type: ignore[method-assign]


def is_composite(target: Any) -> bool:
    """Whether an operator has no kernel of its own, only a definition in terms of others."""
    return schema_of(target) is not None and bool(target._can_decompose())


def serialized_dtype(code: int) -> torch.dtype:
    from torch._export.serde.serialize import _SERIALIZE_TO_TORCH_DTYPE

    return _SERIALIZE_TO_TORCH_DTYPE[code]  # type: ignore[no-any-return]


def deserialize_program(
    document: dict[str, Any], weights: dict[str, Any], constants: dict[str, Any]
) -> torch.export.ExportedProgram:
    """An exported program from its JSON. Given tensors rather than bytes, it unpickles nothing."""
    from torch._export.serde import schema, serialize

    parsed = serialize._dict_to_dataclass(schema.ExportedProgram, document)
    return serialize.ExportedProgramDeserializer().deserialize(parsed, weights, constants, None)


def children_of(tree: Any) -> list[Any]:
    """The subtrees of a `TreeSpec`."""
    return list(tree.children() if hasattr(tree, "children") else tree.children_specs)


def axis_names(fakes: Sequence[torch.Tensor]) -> dict[Any, str]:
    """The names that the symbols of exported inputs had in `dynamic_shapes`. A file has none."""
    sizes: list[Any] = [n for fake in fakes for n in fake.shape if isinstance(n, torch.SymInt)]
    if not sizes:
        return {}
    environment = sizes[0].node.shape_env
    found = {}
    for symbol, sources in environment.var_to_sources.items():
        for source in sources[:1]:
            spelled = source.name() if callable(source.name) else source.name
            name = environment.source_name_to_debug_name.get(spelled, spelled)
            if name.isidentifier() and name != str(symbol):
                found[symbol] = name
    return found


def keeping_small_sizes(model: Any) -> AbstractContextManager[Any]:
    """For a program traced at size 0 or 1, where an operation on its fakes would fix that size."""
    is_program = isinstance(model, torch.export.ExportedProgram)
    inputs = model.graph.find_nodes(op="placeholder") if is_program else []
    sizes = [size for node in inputs for size in getattr(node.meta.get("val"), "shape", ())]
    if any(isinstance(size, torch.SymInt) and hint_of(size) in (0, 1) for size in sizes):
        from torch.fx.experimental import _config

        return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined,no-any-return]
    return nullcontext()
