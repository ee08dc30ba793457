"""Conv in INT8.

ONNX Runtime's fast kernel is QLinearConv, which rounds its output too, on one grid for the whole
tensor. Each channel is therefore stretched to fill that grid, and shrunk back afterwards.
"""

from collections.abc import Iterable
from functools import partial

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.model import Array
from onnx_quant_prep.model.walk import attribute, name_of
from onnx_quant_prep.rewrite.checks import bottom_level, float_level, top_level
from onnx_quant_prep.rewrite.correction import add_correction, weight_correction
from onnx_quant_prep.rewrite.emitter import UINT8_REDUCTION_OPSET, Emitter
from onnx_quant_prep.rewrite.matmul import static_product
from onnx_quant_prep.rewrite.qdq import on_grid, stored_weight
from onnx_quant_prep.rewrite.rounding import TINY, Rounded, round_weight, unsigned_grid
from onnx_quant_prep.rewrite.scheme import Plan, Scheme
from onnx_quant_prep.rewrite.streams import Block
from onnx_quant_prep.select.nodes import QuantizableNode

# A term of a sum can take it across its whole grid in either direction, in steps of this many.
_TERM_STEP = 2


class ConvEmitter:
    """Emits the Convs of one model. A static Conv that feeds only another hands it integers.

    `blocks` has the residual sums that are to be integer ones, by the name of their Add.
    """

    def __init__(self, plan: Plan, blocks: Iterable[Block]) -> None:
        self._plan = plan
        self.blocks = {block.sum.name: block for block in blocks}
        self._integer_inputs: dict[str, ir.Value] = {}
        # By the name of the float value, and in steps of its stream's grid.
        self._terms: dict[str, ir.Value] = {}
        self._products: set[QuantizableNode] = set()

    def __call__(self, emit: Emitter, node: QuantizableNode, scheme: Scheme) -> None:
        if emit.output_format.format == "qdq":
            _qdq(emit, node, scheme)
        elif scheme.mode == "dynamic":
            _dynamic(emit, node, scheme)
        else:
            self._static(emit, node, scheme)

    def add(self, emit: Emitter, block: Block) -> None:
        """The pattern that ONNX Runtime fuses into one integer addition."""
        lead = block.writers[0]
        steps, zero = _grid(lead, self._plan[block.readers[0].name])
        grid = emit.constant(1, np.float32), emit.constant(zero, np.uint8)
        for reader in (each for each in block.readers if each.input != block.sum.output):
            if reader.input not in self._terms:
                integers = self._integers(emit, reader)
                self._terms[reader.input] = emit.unshared("DequantizeLinear", integers, *grid)
                emit.checks[lead.name] += emit.checks[reader.name]
        value = emit.like(emit.original, "Add", *map(self._terms.pop, block.sum.terms))
        value = emit.op("QuantizeLinear", value, *grid)
        _check(emit, lead, value, rectified=block.sum.rectified)
        for reader in (each for each in block.readers if each.input == block.sum.output):
            self._integer_inputs[reader.name] = value
        value = emit.op("DequantizeLinear", value, *grid)
        value = emit.op("Mul", value, emit.channels(lead, steps))
        emit.finish(lead, value, block.sum.output)

    def in_float(self, emit: Emitter, node: QuantizableNode, scheme: Scheme) -> None:
        """A float Conv that reads the integer weights of the static one."""
        weight = emit.rounded(node, scheme)
        if node in self._products:
            # ONNX Runtime 1.22 gives wrong weights if a Transpose reads the DequantizeLinear.
            matrix = emit.expanded(weight.values.reshape(node.out_channels, -1).T)
            matrix = emit.op("Transpose", emit.op("Mul", matrix, emit.constant(weight.scale)))
            kernel = emit.op("Reshape", matrix, emit.constant(node.weight.shape, np.int64))
        else:
            scale = weight.scale.reshape(-1, *(1,) * (node.weight.ndim - 1))
            kernel = emit.op("Mul", emit.expanded(weight.values), emit.constant(scale))
        if emit.correction_follows_row(node, weight):
            kernel = emit.op("Add", kernel, weight_correction(emit, node, scheme, weight))
        bias = emit.fixed_bias(node, weight)
        inputs = [_input(emit, node, scheme), kernel]
        inputs += [] if bias is None else [emit.constant(bias)]
        emit.finish(node, emit.like(node.node, "Conv", *inputs, **node.node.attributes))

    def _integers(self, emit: Emitter, node: QuantizableNode) -> ir.Value:
        if node.name in self._integer_inputs:
            return self._integer_inputs[node.name]
        scheme = self._plan[node.name]
        grid = map(emit.constant, unsigned_grid(scheme))
        value = _input(emit, node, scheme)
        emit.checks[node.name].append(partial(float_level, emit, node, scheme, value))
        return emit.op("QuantizeLinear", value, *grid)

    def _static(self, emit: Emitter, node: QuantizableNode, scheme: Scheme) -> None:
        step, zero = unsigned_grid(scheme)
        # The bias is an int32 in steps of input times weight, and must not overflow.
        smallest = None if node.bias is None else np.abs(node.bias) / step / np.float32(2**29)
        safe = emit.pair_safe(scheme)
        weight = emit.rounded(
            node,
            scheme,
            lambda: round_weight(node, scheme, pair_safe=safe, smallest_scale=smallest),
        )
        emit.zeros_are_faint |= emit.correction_follows_row(node, weight)
        grid = emit.constant(step), emit.constant(zero)
        value = self._integers(emit, node)
        follower = self._follower(node)
        block = None if node.residual is None else self.blocks.get(node.residual.name)
        if block is not None:
            stream = self._plan[block.readers[0].name]
            out_steps = _grid(node, stream)[0] * _TERM_STEP
            out_zero = 128
        elif follower is not None:
            out_steps, out_zero = _grid(node, follower)
        elif _is_pointwise(node):
            self._products.add(node)
            _as_product(emit, node, scheme, value, weight)
            return
        else:
            out_steps, out_zero = _own_grid(node, scheme)
        out_grid = emit.constant(1, np.float32), emit.constant(out_zero, np.uint8)
        inputs = [value, *grid, emit.constant(weight.values)]
        inputs += [emit.constant(weight.scale / out_steps, np.float32), emit.constant(0, np.int8)]
        inputs += out_grid
        if weight.bias is not None:
            bias = np.rint(weight.bias / (np.float64(step) * weight.scale))
            inputs.append(emit.constant(bias.clip(-(2**30), 2**30), np.int32))
        value = emit.like(node.node, "QLinearConv", *inputs, **node.node.attributes)

        if block is not None:
            # Where the other term is the stream itself, a clipped term shows in the sum.
            if len(block.writers) > 1:
                _check(emit, node, value, rectified=block.sum.rectified)
            term_grid = emit.constant(_TERM_STEP, np.float32), out_grid[1]
            self._terms[node.output] = emit.unshared("DequantizeLinear", value, *term_grid)
            return

        # A channel whose grid ends at a Clip's ceiling is meant to stop there.
        may_clip = out_steps * 255.5 < node.ceiling
        _check(emit, node, value, rectified=node.rectifier is not None, channels=may_clip)
        if follower is not None and node.feeds is not None:
            self._integer_inputs[node.feeds] = value
            return
        output = node.output
        if node.pool is not None and scheme.integer_pool and emit.opset >= UINT8_REDUCTION_OPSET:
            # The grid has done the rectifier's work, and keeps the order of the values.
            value = emit.like(node.pool, "MaxPool", value, **node.pool.attributes)
            output = name_of(node.pool.outputs[0])
        value = emit.op("DequantizeLinear", value, *out_grid)
        emit.finish(node, emit.op("Mul", value, emit.channels(node, out_steps)), output)

    def _follower(self, node: QuantizableNode) -> Scheme | None:
        """The next Conv's scheme, if rounding to its grid does all that lies between the two."""
        follower = self._plan.get(node.feeds or "")
        if follower is None or follower.input_range is None:
            return None
        if node.rectifier is None:
            return follower
        if unsigned_grid(follower)[1] != 0:
            return None
        highest = _grid(node, follower)[0].max() * 255
        return follower if highest <= node.ceiling * (1 + 1e-5) else None


def _input(emit: Emitter, node: QuantizableNode, scheme: Scheme) -> ir.Value:
    return emit.smoothed(node, emit.read(node, node.input), scheme)


def _check(
    emit: Emitter,
    node: QuantizableNode,
    codes: ir.Value,
    *,
    rectified: bool,
    channels: Array | None = None,
) -> None:
    """Have the ends of an output grid checked. A rectifier's lower end is meant to clip."""
    if channels is None or channels.any():
        emit.checks[node.name].append(partial(top_level, emit, node, codes, channels))
    if not rectified:
        emit.checks[node.name].append(partial(bottom_level, emit, node, codes))


def _qdq(emit: Emitter, node: QuantizableNode, scheme: Scheme) -> None:
    weight = emit.rounded(node, scheme)
    bias = emit.fixed_bias(node, weight)
    # A row that is scaled back after the Conv must get its bias after that.
    bias_comes_last = emit.output_format.guarded

    def product(rounded: ir.Value) -> ir.Value:
        inputs = [rounded, stored_weight(emit, weight.values, weight.scale, axis=0)]
        if bias is not None and not bias_comes_last:
            inputs.append(emit.constant(bias))
        return emit.like(node.node, "Conv", *inputs, **node.node.attributes)

    reduce = partial(emit.reduce_rows, rank=node.weight.ndim)
    smoothed = _input(emit, node, scheme)
    value = on_grid(emit, smoothed, scheme, product, reduce)
    if bias is not None and bias_comes_last:
        value = emit.op("Add", value, emit.channels(node, bias))
    if emit.correction_follows_row(node, weight):
        value = add_correction(emit, node, scheme, weight, smoothed, value)
    emit.finish(node, value)


def _dynamic(emit: Emitter, node: QuantizableNode, scheme: Scheme) -> None:
    """ConvInteger with unsigned weights, whose kernel cannot saturate."""
    weight = emit.rounded(node, scheme, lambda: round_weight(node, scheme, pair_safe=False))
    value, step, zero = emit.ops("DynamicQuantizeLinear", 3, _input(emit, node, scheme))
    scale = emit.op("Mul", step, emit.channels(node, weight.scale))
    unsigned = emit.constant(weight.values.view(np.uint8) ^ np.uint8(128))
    inputs = value, unsigned, zero, emit.constant(128, np.uint8)
    value = emit.like(node.node, "ConvInteger", *inputs, **node.node.attributes)
    value = emit.op("Mul", emit.to_float32(value), scale)
    if weight.bias is not None:
        value = emit.op("Add", value, emit.channels(node, weight.bias))
    emit.finish(node, value)


def _as_product(
    emit: Emitter, node: QuantizableNode, scheme: Scheme, value: ir.Value, weight: Rounded
) -> None:
    """A matrix product's kernel writes floats, which saves rounding them and two passes."""
    last = node.weight.ndim - 1
    value = emit.op("Transpose", value, perm=[0, *range(2, last + 1), 1])
    strides = attribute(node.node, "strides", [1])
    if max(strides) > 1:
        bounds = [0] * len(strides), [2**62] * len(strides), range(1, last), strides
        value = emit.op("Slice", value, *(emit.constant(each, np.int64) for each in bounds))
    value = static_product(emit, node, scheme, value, weight)
    if weight.bias is not None:
        value = emit.op("Add", value, emit.constant(weight.bias))
    emit.finish(node, emit.op("Transpose", value, perm=[0, last, *range(1, last)]))


def _is_pointwise(node: QuantizableNode) -> bool:
    padded = any(attribute(node.node, "pads", [])) or "SAME" in attribute(node.node, "auto_pad", "")
    return not padded and node.groups == 1 and set(node.weight.shape[2:]) == {1}


def _grid(node: QuantizableNode, follower: Scheme) -> tuple[Array, int]:
    step, zero = unsigned_grid(follower)
    divisor = np.ones(node.out_channels) if follower.divisor is None else follower.divisor
    return step * divisor, int(zero)


def _own_grid(node: QuantizableNode, scheme: Scheme) -> tuple[Array, int]:
    assert scheme.output_reach is not None
    levels, zero = (127, 128) if node.rectifier is None else (255, 0)
    return np.maximum(scheme.output_reach / np.float32(levels), TINY), zero
