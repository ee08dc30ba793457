"""Proves that the indices of a lookup are in range at every size, by interval arithmetic."""

from __future__ import annotations

import math
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import sympy
from onnx import TensorProto

from ..compat.torch_internals import bounds_of
from ..program.intervals import Arithmetic, Interval
from .graphs import all_nodes, attribute, bodies, computed_from, inputs_of
from .guards import named_tensors
from .lookups import Lookup, lookup_in

_KEEP_VALUES = frozenset(
    """
    Expand Flatten Gather GatherElements GatherND Identity Reshape Slice Squeeze Tile Transpose
    Unsqueeze
    """.split()  # noqa: SIM905
)
_LARGEST_SIZE = 2**31 - 1
_MOST_ELEMENTS = 2**16
"""Larger constants are weights, of which only the shape is read."""


_OF_TYPE: dict[int, Interval] = {
    TensorProto.BOOL: Interval(0, 1),
    TensorProto.UINT8: Interval(0, 255),
    TensorProto.INT8: Interval(-128, 127),
    TensorProto.INT32: Interval(-(2**31), 2**31 - 1),
    TensorProto.INT64: Interval(-(2**63), 2**63 - 1),
}
_ANY = _OF_TYPE[TensorProto.INT64]


def unproven_lookups(
    model: onnx.ModelProto, definition: Any, ranges: Mapping[str, tuple[int, int]]
) -> dict[str, int | None]:
    """The names of the lookups that may get an index out of range.

    One in the main graph with a single constant index has the least size that its axis needs.
    `definition` is the parsed network, and `ranges` has the bounds of the inputs' named axes.
    """
    if not any(map(lookup_in, all_nodes(model.graph.node))):
        return {}
    prover = _Prover(model.graph, definition, ranges)
    prover.walk(_with_inferred_shapes(model).graph, is_main=True)
    return prover.unproven


def _with_inferred_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy without the weights. The shapes that a file declares may be stale, and are dropped."""
    graph = onnx.GraphProto(node=model.graph.node, input=inputs_of(model.graph))
    for tensor in model.graph.initializer:
        if _is_readable(tensor):
            graph.initializer.append(tensor)
        else:
            shape = list(tensor.dims)
            graph.input.append(
                onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, shape)
            )
    for body in (body for node in all_nodes(graph.node) for body in bodies(node)):
        del body.value_info[:]
        for value in (*body.input, *body.output):
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    bare = onnx.ModelProto(ir_version=onnx.IR_VERSION, opset_import=model.opset_import, graph=graph)
    return onnx.shape_inference.infer_shapes(bare, data_prop=True)


def _is_readable(tensor: TensorProto) -> bool:
    return not tensor.external_data and math.prod(tensor.dims) <= _MOST_ELEMENTS


def _static_shapes(graph: onnx.GraphProto, definition: Any) -> dict[str, tuple[int, ...]]:
    """TensorRT's shapes, in which a size that varies is -1. The parser keeps the file's names."""
    uses = Counter(name for node in all_nodes(graph.node) for name in node.output)
    tensors = named_tensors(definition)
    # Two branches may each have a tensor of the same name.
    return {name: tuple(tensor.shape) for name, tensor in tensors.items() if uses[name] == 1}


class _Prover:
    def __init__(
        self, graph: onnx.GraphProto, definition: Any, ranges: Mapping[str, tuple[int, int]]
    ) -> None:
        self.unproven: dict[str, int | None] = {}
        self._ranges = ranges
        self._rules = Arithmetic(self._bounds)
        self._static = _static_shapes(graph, definition)
        inputs = (value.name for value in inputs_of(graph))
        self._varying = computed_from(graph, inputs, count_sizes=True)
        self._types: ChainMap[str, Any] = ChainMap()
        self._intervals: ChainMap[str, Interval] = ChainMap()
        self._listed_sizes: ChainMap[str, list[Any]] = ChainMap()
        """The elements of each result of a `Shape` node."""
        self._coordinates: ChainMap[str, list[Interval]] = ChainMap()
        """An interval for each column of the points that a `Concat` node puts together."""
        self._flat_sizes: ChainMap[str, list[Any]] = ChainMap()
        """The two sizes of each result of a `Flatten` node."""

    def walk(self, graph: onnx.GraphProto, is_main: bool = False, counter: Any = None) -> None:
        """`counter` is the interval of the first input, if the graph is the body of a loop."""
        # A body has its own scope. It may use a name that another body or a later node has too.
        scopes: list[ChainMap[str, Any]] = [self._types, self._intervals, self._listed_sizes]
        scopes += [self._coordinates, self._flat_sizes]
        made = [name for node in graph.node for name in node.output]
        for scope in scopes:
            scope.maps.insert(0, dict.fromkeys([*made, *(value.name for value in graph.input)]))
        for value in (*graph.input, *graph.output, *graph.value_info):
            self._types[value.name] = value.type.tensor_type
        for tensor in graph.initializer:
            declared = onnx.helper.make_tensor_type_proto(tensor.data_type, list(tensor.dims))
            self._types[tensor.name] = declared.tensor_type
            self._intervals[tensor.name] = _of_constant(tensor)
        if counter is not None:
            self._intervals[graph.input[0].name] = counter
        for node in graph.node:
            if (lookup := lookup_in(node)) and not self._is_valid(node, lookup, is_main):
                self.unproven[node.name] = self._least_size(node) if is_main else None
            is_loop = node.op_type == "Loop"
            steps = Interval(0, self._interval(node.input[0]).high - 1) if is_loop else None
            for body in bodies(node):
                self.walk(body, counter=steps)
            self._note_layout(node)
            if (result := self._result(node)) is not None:
                self._intervals[node.output[-1]] = result
        for scope in scopes:
            del scope.maps[0]

    def _least_size(self, node: onnx.NodeProto) -> int | None:
        low, high = self._interval(node.input[1])
        is_one = isinstance(low, int) and low == high and node.input[1] not in self._varying
        return max(low + 1, -low) if node.op_type == "Gather" and is_one else None

    def _note_layout(self, node: onnx.NodeProto) -> None:
        """Exporters write `x[rows, columns]` with points, or with a table that they flatten."""
        if node.op_type == "Concat":
            is_last = attribute(node, "axis") in (-1, len(self._dims(node.output[0])) - 1)
            if is_last and all(self._size(name, -1) == 1 for name in node.input):
                self._coordinates[node.output[0]] = list(map(self._interval, node.input))
        if node.op_type == "Flatten" and (rank := len(self._dims(node.input[0]))):
            sizes = [self._size(node.input[0], axis) for axis in range(rank)]
            cut = attribute(node, "axis", 1)
            self._flat_sizes[node.output[0]] = [math.prod(sizes[:cut]), math.prod(sizes[cut:])]

    def _is_valid(self, node: onnx.NodeProto, lookup: Lookup, is_main: bool) -> bool:
        indices = node.input[lookup.indices]
        count = self._size(indices, -1) if lookup.is_point else 1
        if not isinstance(count, int):
            return False
        sizes = [self._size(lookup.table, lookup.axis + step) for step in range(count)]
        if lookup.block:
            sizes = [sizes[0] - self._size(lookup.block, lookup.axis) + 1]
        if is_main and indices not in self._varying and all(isinstance(n, int) for n in sizes):
            return True  # Every run has the same indices, so ONNX Runtime tries them all.
        columns = self._coordinates.get(indices) if lookup.is_point else None
        pairs = zip(columns or [self._interval(indices)] * count, sizes, strict=True)
        return all(self._rules.is_valid_index(*pair, lookup.from_the_end) for pair in pairs)

    def _result(self, node: onnx.NodeProto) -> Interval | None:
        """The interval of a node's last output, if more is known than its type."""
        kind = node.op_type
        operands = [self._interval(name) for name in node.input]
        if kind == "Constant":
            value = attribute(node, "value")
            numbers = attribute(node, "value_ints") or [attribute(node, "value_int")]
            if value is not None:
                return _of_constant(value)
            return None if None in numbers else Interval(min(numbers), max(numbers))
        if kind == "ConstantOfShape" and (value := attribute(node, "value")) is not None:
            return _of_constant(value)
        if kind == "Shape":
            rank = len(self._dims(node.input[0]))
            axes = range(rank)[attribute(node, "start") : attribute(node, "end")]
            sizes = [self._size(node.input[0], axis) for axis in axes]
            self._listed_sizes[node.output[0]] = sizes
            return Interval(sizes[0], sizes[0]) if len(sizes) == 1 else None
        if kind == "Gather" and (sizes := self._listed_sizes.get(node.input[0], [])):
            low, high = operands[1]
            is_one = low == high and low in range(-len(sizes), len(sizes))
            return Interval(sizes[low], sizes[low]) if is_one else None
        if kind in _KEEP_VALUES:
            return operands[0]
        if kind in ("ArgMax", "ArgMin", "TopK"):
            axis = attribute(node, "axis", -1 if kind == "TopK" else 0)
            return Interval(0, self._size(node.input[0], axis) - 1)
        # The rules below would not hold for floats, which may be NaN.
        of_type = self._of_type(node.output[-1])
        result = None if of_type is None else self._arithmetic(node, operands)
        if result is None or of_type is None or not self._rules.lies_in(result, of_type):
            return None
        return result

    def _arithmetic(self, node: onnx.NodeProto, operands: Sequence[Interval]) -> Interval | None:
        """The result on integers that do not overflow."""
        kind = node.op_type
        rules = self._rules
        if kind == "Cast":
            return operands[0]
        if kind == "Neg":
            return operands[0].negated()
        if kind in ("Add", "Sub"):
            return operands[0].plus(operands[1] if kind == "Add" else operands[1].negated())
        if kind in ("Mul", "Div"):
            return rules.product(*operands) if kind == "Mul" else rules.quotient(*operands)
        if kind in ("Min", "Max"):
            return rules.minimum(operands) if kind == "Min" else rules.maximum(operands)
        if kind in ("Concat", "Where"):
            return rules.union(operands if kind == "Concat" else operands[1:])
        if kind == "Clip":
            limits = [self._interval(name) if name else None for name in (*node.input, "", "")]
            return rules.clamp(operands[0], limits[1], limits[2])
        if kind == "Mod" and not attribute(node, "fmod"):
            return rules.remainder(operands[1])
        return rules.steps(*operands) if kind == "Range" else None

    def _bounds(self, size: Any) -> tuple[float, float]:
        ranges = {s: self._ranges.get(s.name, (0, _LARGEST_SIZE)) for s in size.free_symbols}
        return bounds_of(size, ranges)

    def _interval(self, name: str) -> Interval:
        return self._intervals.get(name) or self._of_type(name) or _ANY

    def _of_type(self, name: str) -> Interval | None:
        """None unless the tensor is known to hold integers."""
        return _OF_TYPE.get(self._types[name].elem_type) if self._types.get(name) else None

    def _dims(self, name: str) -> list[int | str]:
        """Each size as a number, as a name, or as ''. The list is empty if the rank is unknown."""
        dims = self._types[name].shape.dim if self._types.get(name) else []
        inferred = [dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in dims]
        static = self._static.get(name, [-1] * len(inferred))
        if len(inferred) != len(static):
            inferred = [""] * len(static)
        return [size if size >= 0 else other for size, other in zip(static, inferred, strict=True)]

    def _size(self, name: str, axis: int) -> Any:
        """A number, or a symbol that equal sizes share."""
        if (flat := self._flat_sizes.get(name)) and -2 <= axis < 2:
            return flat[axis]
        dims = self._dims(name)
        if not -len(dims) <= axis < len(dims):
            return sympy.Dummy(integer=True)
        size = dims[axis]
        if isinstance(size, int):
            return size
        return sympy.Symbol(size or f"{name}_dim{axis % len(dims)}", integer=True)


def _of_constant(tensor: TensorProto) -> Interval:
    if tensor.data_type not in _OF_TYPE or not _is_readable(tensor) or 0 in tensor.dims:
        return _ANY
    values = onnx.numpy_helper.to_array(tensor)
    return Interval(int(values.min()), int(values.max()))
