"""Which float64 operations may be computed in float32, as TensorRT has no wider type.

An operation on sizes and constants may, since the comparison with the model tries the sizes,
unless it is a step function or the sine of a large angle. An operation on data may only if its
result is within a few roundings of float64's for every input.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ..builder.angles import reduced_product
from ..builder.movement import unsqueeze
from ..builder.value import Value
from ..compat.torch_internals import pytree
from ..errors import UnsupportedError
from ..program.eager import call_node
from ..program.source import aten_name
from .ranges import SizeRanges

_WIDE_TYPES = {torch.float64, torch.complex128}
_EXACT = frozenset(
    """
    to _to_copy type_as alias clone contiguous detach view _unsafe_view reshape flatten unflatten
    squeeze unsqueeze permute transpose t expand repeat repeat_interleave slice select narrow split
    split_with_sizes chunk unbind cat stack index index_select gather embedding flip roll
    view_as_real view_as_complex real imag complex conj _conj neg
    """.split()  # noqa: SIM905
)
_VIEWS = ("alias", "detach", "expand", "narrow", "select", "slice", "unsqueeze", "view")
_SCALING = frozenset(("mul", "div", "outer", "abs", "sqrt", "rsqrt", "reciprocal"))
"""One of these is right in float32. In a chain, an inner result might overflow float32."""
_JUMPING = frozenset(
    """
    ceil floor floor_divide fmod frac heaviside remainder round sgn sign trunc
    """.split()  # noqa: SIM905
)
_NEEDS_FLOAT64 = (
    "It needs float64, which TensorRT does not have, and float32 could change its result. "
    "Use float32 or int64 here if they are enough."
)
_LARGEST_ANGLE = 2**11
"""Beyond it, rounding an angle to float32 moves its sine by more than 1e-4."""
_MOST_ELEMENTS = 2**24
_PERIODIC = ("sin", "cos", "polar")
_READ_NO_VALUES = ("sym_size", "sym_numel", "new_zeros", "new_ones", "zeros_like", "ones_like")


def refuse_lossy_float64(node: Node, values: Mapping[Node, Any], sizes: SizeRanges) -> None:
    """For a node that is not constant. `values` has what the earlier nodes were converted to."""
    if node.target is operator.getitem or not _is_wide(node, *node.all_input_nodes):
        return
    name = aten_name(node)
    data = [source for source in node.all_input_nodes if _depends_on_values(source)]
    if name in _READ_NO_VALUES:
        return
    if not data:
        divisors = [x for x in node.args if isinstance(x, float) and _divides(node)]
        is_rounded = any(torch.tensor(x, dtype=torch.float32).item() != x for x in divisors)
        if _jumps(node) and (is_rounded or any(map(_is_rounded, node.all_input_nodes))):
            raise UnsupportedError(_NEEDS_FLOAT64)
        if name in _PERIODIC and _is_inexact(angle := node.all_input_nodes[-1], values):
            _refuse_large_angle(angle, values, sizes)
        return
    is_lookup = name in ("index", "index_select", "gather", "embedding")
    types = _types(node, *(node.all_input_nodes[:1] if is_lookup else data))
    has_integers = any(not (t.is_floating_point or t.is_complex) for t in types)
    if name in _PERIODIC:
        # The error of a sine is that of its angle, which grows with the angle's size.
        is_safe = not _is_inexact(node.all_input_nodes[-1], values)
        is_safe &= not any(map(_is_scaled, node.all_input_nodes[:-1]))
    elif name in _SCALING:
        is_safe = not any(map(_is_scaled, data)) and not node.kwargs.get("rounding_mode")
        is_safe &= all(_fits_float32(_constant(operand, values)) for operand in node.args)
    else:
        is_safe = name in _EXACT or _terms(node, values) is not None
    if has_integers or not is_safe:
        raise UnsupportedError(_NEEDS_FLOAT64)


def _is_inexact(angle: Node, values: Mapping[Node, Any]) -> bool:
    return _is_rounded(angle) and _factors(angle, values) is None


def _refuse_large_angle(angle: Node, values: Mapping[Node, Any], sizes: SizeRanges) -> None:
    """Compute an angle at the largest sizes, at which the whole model may be too large to try."""

    def largest(node: Node) -> Any:
        fake = node.meta["val"]
        if isinstance(fake, torch.SymInt):
            return int(sizes.bounds(fake)[1])
        if (constant := getattr(values.get(node), "const", None)) is not None:
            return constant
        is_huge = torch.is_tensor(fake) and sizes.bounds(fake.numel())[1] > _MOST_ELEMENTS
        if is_huge or node.op != "call_function":
            raise UnsupportedError(_NEEDS_FLOAT64)
        args, kwargs = map_arg((node.args, node.kwargs), largest)
        on_cpu = {**kwargs, "device": "cpu"} if "device" in kwargs else kwargs
        return call_node(node, args, on_cpu)

    if (largest(angle).abs() > _LARGEST_ANGLE).any():
        raise UnsupportedError(_NEEDS_FLOAT64)


def _jumps(node: Node) -> bool:
    """Whether the result is a step function of the operands, as a floor or a comparison is."""
    gives_integers = any(not (t.is_floating_point or t.is_complex) for t in _types(node))
    return gives_integers or _divides(node)


def _divides(node: Node) -> bool:
    """Whether it rounds a number or a quotient to a whole one, or takes the rest."""
    return aten_name(node) in _JUMPING or bool(node.kwargs.get("rounding_mode"))


def with_exact_sum(
    node: Node, values: Mapping[Node, Any], convert: Callable[[Node, Value], Value]
) -> dict[Node, Value]:
    """For data plus a float64 table, as in a positional encoding: operands that lose nothing.

    The table's float32 part is added first, and the node then adds what that part lacks. So the
    sum is right where the two cancel. `convert` applies a view to another tensor than its own.
    """
    terms = _terms(node, values)
    if terms is None:
        return {}
    data, table = terms
    if not _is_wide(node) and table.meta["val"].dim() == 0:
        return {}  # PyTorch, too, rounds a single number to the data's type.
    root, *views = _views_to(table, values)
    exact = values[root].const
    rest = values[root].net.value((exact - exact.float()).nan_to_num(0, 0, 0))
    for view in views:
        rest = convert(view, rest)
    x, rounded = values[data], values[table].to(torch.float32)
    return {data: x + rounded if aten_name(node) == "add" else x - rounded, table: rest}


def _terms(node: Node, values: Mapping[Node, Any]) -> tuple[Node, Node] | None:
    """If a node adds or subtracts data that float32 holds exactly, and part of a constant."""
    operands = node.all_input_nodes
    if aten_name(node) not in ("add", "sub") or node.kwargs or len(operands) != 2:
        return None
    for data, table in (operands, operands[::-1]):
        types = _types(data)
        if _types(table) != {torch.float64} or not types or types - {torch.float32, torch.float64}:
            continue
        constant = _constant(_views_to(table, values)[0], values)
        is_exact = _constant(data, values) is None and not _is_rounded(data)
        if is_exact and constant is not None and _fits_float32(constant):
            return data, table
    return None


def _views_to(node: Node, values: Mapping[Node, Any]) -> list[Node]:
    """The nearest constant or computed tensor, and the views that lead from it to `node`."""
    if _constant(node, values) is not None or aten_name(node) not in _VIEWS:
        return [node]
    return [*_views_to(node.all_input_nodes[0], values), node]


def with_exact_angle(node: Node, values: Mapping[Node, Any]) -> dict[Node, Value]:
    """For the sine of a float64 product, as in a rotary embedding: that angle less whole turns."""
    if aten_name(node) not in _PERIODIC or not _is_wide(angle := node.all_input_nodes[-1]):
        return {}
    factors = _factors(angle, values)
    return {} if factors is None else {angle: reduced_product(*factors)}


def _factors(node: Node, values: Mapping[Node, Any]) -> tuple[Value, torch.Tensor] | None:
    """If a node is the product of numbers that float32 holds exactly and of a constant."""
    name = aten_name(node)
    if name not in ("mul", "outer", "div") or node.kwargs:
        return None
    constants = [_constant(operand, values) for operand in node.args]
    for varying, fixed in ((0, 1),) if name == "div" else ((0, 1), (1, 0)):
        source, factor = node.args[varying], constants[fixed]
        if factor is None or constants[varying] is not None or _is_rounded(source):
            continue
        x = values[source]  # type: ignore[index]
        factor = factor.double().reciprocal() if name == "div" else factor.double()
        if name == "outer":
            x, factor = (unsqueeze(x, 1), factor) if varying == 0 else (x, factor[:, None])
        return (x, factor) if factor.isfinite().all() else None
    return None


def _constant(operand: Any, values: Mapping[Node, Any]) -> torch.Tensor | None:
    value = values[operand] if isinstance(operand, Node) else operand
    if isinstance(value, int | float):
        return torch.tensor(value, dtype=torch.float64)
    return getattr(value, "const", None)


def _fits_float32(constant: torch.Tensor | None) -> bool:
    if constant is None or constant.dtype not in _WIDE_TYPES:
        return True
    sizes = constant.abs()
    limits = torch.finfo(torch.float32)
    sizes = sizes[(sizes != 0) & sizes.isfinite()]
    return bool(((limits.tiny <= sizes) & (sizes <= limits.max)).all())


def _is_rounded(node: Any) -> bool:
    """Whether float64 may hold more digits of a tensor than the network does."""
    if not _is_wide(node):
        return False
    if node.target is operator.getitem or aten_name(node) in _EXACT:
        return any(map(_is_rounded, node.all_input_nodes))
    if aten_name(node) == "arange":
        return not all(isinstance(x, int) for x in _start_and_step(node))
    return bool(node.op != "placeholder")


def _start_and_step(node: Node) -> tuple[Any, ...]:
    return () if node.target is torch.ops.aten.arange.default else node.args[::2]


def _is_scaled(node: Node) -> bool:
    """Whether data may have left the range of float32 on its way to a float64 tensor."""
    if not _is_wide(node) or not _depends_on_values(node) or aten_name(node) in _PERIODIC:
        return False
    return aten_name(node) in _SCALING or any(map(_is_scaled, node.all_input_nodes))


def _depends_on_values(node: Node) -> bool:
    pending = [node]
    seen = {node}
    while pending:
        current = pending.pop()
        if current.op == "placeholder":
            return True
        if aten_name(current) not in _READ_NO_VALUES:
            pending += [source for source in current.all_input_nodes if source not in seen]
            seen.update(current.all_input_nodes)
    return False


def _is_wide(*nodes: Node) -> bool:
    return bool(_WIDE_TYPES & _types(*nodes))


def _types(*nodes: Node) -> set[torch.dtype]:
    fakes = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    return {fake.dtype for fake in fakes if isinstance(fake, torch.Tensor)}
