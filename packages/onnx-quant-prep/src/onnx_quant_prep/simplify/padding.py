"""Running the work that treats each token by itself on real tokens only.

The tokens of a batch of [rows, tokens, features] are packed into [1, real tokens, features].
Attention, and whatever else looks across tokens, gets them back in their padded places.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.model.constants import source, stored
from onnx_quant_prep.model.model import Model, is_weight
from onnx_quant_prep.model.naming import values_by_name
from onnx_quant_prep.model.walk import (
    attribute,
    is_op,
    name_of,
    reads,
    reads_only_shape,
    replace_value,
)
from onnx_quant_prep.runtime.session import Values
from onnx_quant_prep.simplify.axes import has_weight, operand_axes
from onnx_quant_prep.simplify.editor import END, Editor
from onnx_quant_prep.simplify.shapes import Shapes, is_broadcast

_BOOL = ir.DataType.BOOL.value
_INT64 = ir.DataType.INT64.value


@dataclass(frozen=True)
class SkipPadding:
    """`nodes` leave out the tokens where the input `mask` is zero.

    `nodes` has, by a node's name, the positions of its inputs that hold tokens. `zeroed` has the
    rank of each output that gets zeros at padded positions.
    """

    mask: str
    nodes: dict[str, tuple[int, ...]]
    zeroed: dict[str, int] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"tokens that {self.mask!r} marks as padding are skipped"

    def apply(self, model: Model) -> Model:
        result = model.copy()
        editor = Editor(result)
        region = editor.nodes(self.nodes)
        packer = _Packer(editor, values_by_name(result.graph)[self.mask])
        inside = set(region)
        for node in region:
            for position in self.nodes[name_of(node)]:
                value = node.inputs[position]
                if value is not None and value.producer() not in inside:
                    node.replace_input_with(position, packer.pack(value))
        for node in region:
            for value in node.outputs:
                packer.unpack(value, inside)
        return self.with_zeros(result.pruned())

    def with_zeros(self, model: Model) -> Model:
        """The model with no other change than the zeros in its outputs."""
        result = model.copy()
        editor = Editor(result)
        values = values_by_name(result.graph)
        editor.place_after(result.graph[-1])
        for name, rank in self.zeroed.items():
            output = values[name]
            assert output.dtype is not None
            real = editor.op("Cast", values[self.mask], to=_BOOL)
            real = editor.op("Reshape", real, editor.integers([0, 0] + [1] * (rank - 2)))
            zero = editor.op("Cast", editor.integers(0), to=output.dtype.value)
            _put_in_place(output, editor.op("Where", real, output, zero))
        return result


class _Packer:
    """Padding before a row's first real token is computed too, and so is a row without any.

    A model may read its first position whatever the mask says, and a row that is all padding
    attends to all of it. Every skipped position then has a computed one before it in its own row.
    It is filled with a copy of that one, so that no row ever holds another row's values.
    """

    def __init__(self, editor: Editor, mask: ir.Value) -> None:
        self._editor = editor
        self._packed: dict[ir.Value, ir.Value] = {}
        op = editor.op
        integers = editor.integers
        editor.place_after(None)
        real = op("Cast", mask, to=_BOOL)
        real_so_far = op("CumSum", op("Cast", real, to=_INT64), integers(1))
        computed = op("Or", real, op("Equal", real_so_far, integers(0)))
        coordinates = op("Transpose", op("NonZero", computed))
        self._coordinates = op("Reshape", coordinates, integers([1, -1, 2]))

        self._mask_shape = op("Shape", mask)
        flat = op("Reshape", op("Cast", computed, to=_INT64), integers([-1]))
        places = op("Sub", op("CumSum", flat, integers(0)), integers(1))
        self._places = op("Reshape", places, self._mask_shape)
        self._ready = self._places.producer()

    def pack(self, value: ir.Value) -> ir.Value:
        if value not in self._packed:
            self._editor.place_after(value.producer() or self._ready)
            self._packed[value] = self._editor.op("GatherND", value, self._coordinates)
        return self._packed[value]

    def unpack(self, packed: ir.Value, inside: set[ir.Node]) -> None:
        """Give the readers outside the packed nodes the value as it was."""
        editor = self._editor
        outside = [(user, n) for user, n in packed.uses() if user not in inside]
        editor.place_after(packed.producer())
        # What only asks for the shape is spared the copy.
        features = editor.slice(editor.op("Shape", packed), 2, END)
        shape = editor.op("Concat", self._mask_shape, features, axis=0)
        padded = editor.op("Gather", editor.op("Flatten", packed, axis=2), self._places)
        for user, position in outside:
            if is_op(user, "Shape") and not user.outputs[0].is_graph_output():
                editor.place_after(user)
                start = attribute(user, "start", 0)
                end = attribute(user, "end", END)
                replace_value(user.outputs[0], editor.slice(shape, start, end))
            else:
                user.replace_input_with(position, padded)
        if packed.is_graph_output():
            _put_in_place(packed, padded)
        packed.shape = None


def _put_in_place(output: ir.Value, new: ir.Value) -> None:
    """Make `new` the graph's output, while the nodes that read the old one go on doing so."""
    uses = list(output.uses())
    unused_name = new.name
    replace_value(output, new)
    output.name = f"{unused_name}/source"
    for user, position in uses:
        user.replace_input_with(position, output)


def padding_masks(feeds: Sequence[Values]) -> Iterator[str]:
    """The inputs that could be one: matrices of ones and zeros, where a zero follows a one."""
    for name in feeds[0]:
        arrays = [np.asarray(feed.get(name)) for feed in feeds]
        if not all(each.ndim == 2 and each.dtype.kind in "biuf" for each in arrays):
            continue
        if not all(np.isin(each, (0, 1)).all() for each in arrays):
            continue
        if any((each[:, 1:] < each[:, :-1]).any() for each in arrays):
            yield name


def find_skip_padding(model: Model, mask: str, shapes: Shapes) -> SkipPadding | None:
    mask_values = _derived_from(model, mask)
    found: dict[ir.Node, tuple[int, ...]] = {}
    for node in model.graph:
        # Such a node is what silences the padding, so it has to see the padding.
        applies_the_mask = not mask_values.isdisjoint(node.inputs)
        if not applies_the_mask and (inputs := _token_inputs(node, mask, shapes, model.opset)):
            found[node] = inputs

    # Packing pays only for nodes that are connected to a matrix product.
    connected = [node for node in found if has_weight(node)]
    seen = set(connected)
    for node in connected:
        for neighbour in (*node.predecessors(), *node.successors()):
            if neighbour in found and neighbour not in seen:
                seen.add(neighbour)
                connected.append(neighbour)
    nodes = {name_of(node): inputs for node, inputs in found.items() if node in seen}
    return SkipPadding(mask, nodes) if nodes else None


def _token_inputs(node: ir.Node, mask: str, shapes: Shapes, opset: int) -> tuple[int, ...]:
    """Which inputs hold tokens, if the node treats each token by itself. Otherwise none."""

    def holds_tokens(value: ir.Value) -> bool:
        axes = shapes.of(value)
        return len(axes) == 3 and axes[:2] == shapes.axes[mask]

    if is_op(node, "Reshape", "Transpose") or not shapes.knows(node):
        return ()
    if not all(map(holds_tokens, node.outputs)):
        return ()
    axes = operand_axes(node, 1, shapes, opset)
    if axes is None:
        return ()
    for value, axis in zip(node.inputs, axes, strict=True):
        if value is None:
            continue
        if axis is not None and (not holds_tokens(value) or stored(value) is not None):
            return ()  # It is shared by the rows, as a table of positions is.
        if axis is None and not all(map(is_broadcast, shapes.of(value)[:-2])):
            return ()  # It differs from row to row.
    return tuple(position for position, axis in enumerate(axes) if axis is not None)


def _derived_from(model: Model, mask: str) -> set[ir.Value | None]:
    """The mask in all its forms: what is computed from its content without any weight."""
    derived: set[ir.Value | None] = {values_by_name(model.graph)[mask]}
    learned: set[ir.Value] = set()
    for node in model.graph:
        if reads_only_shape(node):
            continue
        inputs = reads(node)
        origins = filter(None, map(source, inputs))
        reads_weights = any(_is_float_weight(stored(origin)) for origin in origins)
        if reads_weights or not learned.isdisjoint(inputs):
            learned.update(node.outputs)
        elif not derived.isdisjoint(inputs):
            derived.update(node.outputs)
    return derived


def _is_float_weight(tensor: ir.TensorProtocol | None) -> bool:
    return tensor is not None and is_weight(tensor) and tensor.dtype.is_floating_point()
