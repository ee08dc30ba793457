"""A correction for the rounding of the weights that follows the row.

The corrected bias is right for a row like the samples. For a much fainter one it is a fixed error.
Here the correction is multiplied by how much of the samples' mean the row holds, which is 1 on
average. The node's output is then linear in its input again, apart from its own bias.
"""

import math

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.model import Array
from onnx_quant_prep.rewrite.emitter import Emitter
from onnx_quant_prep.rewrite.rounding import TINY, Rounded
from onnx_quant_prep.rewrite.scheme import Scheme
from onnx_quant_prep.select.nodes import QuantizableNode


def add_correction(
    emit: Emitter,
    node: QuantizableNode,
    scheme: Scheme,
    weight: Rounded,
    smoothed: ir.Value,
    product: ir.Value,
) -> ir.Value:
    """`product` is that of the node's `smoothed` input, with no correction in its bias."""
    assert weight.correction is not None
    gauge = _gauge(node, scheme).ravel()
    if node.kind == "conv":
        weighted = emit.op("Mul", smoothed, emit.channels(node, gauge * node.weight.shape[1]))
        share = emit.reduce_rows("ReduceMean", weighted, node.weight.ndim)
    else:
        share = emit.op("MatMul", smoothed, emit.constant(gauge[:, None]))
    return emit.op("Add", product, emit.op("Mul", share, emit.channels(node, weight.correction)))


def weight_correction(
    emit: Emitter, node: QuantizableNode, scheme: Scheme, weight: Rounded
) -> ir.Value:
    """The same correction, as a term to add to the smoothed weight where that is a float."""
    assert weight.correction is not None
    trailing = node.weight.shape[2:]
    outputs = emit.constant(weight.correction.reshape(node.groups, -1, 1))
    inputs = emit.constant(_gauge(node, scheme)[:, None] / math.prod(trailing), np.float32)
    shape = emit.constant([*node.weight.shape[:2], *(1,) * len(trailing)], np.int64)
    return emit.op("Reshape", emit.op("Mul", outputs, inputs), shape)


def _gauge(node: QuantizableNode, scheme: Scheme) -> Array:
    """For each group of input channels, the shortest vector whose product with the mean is 1."""
    assert scheme.mean is not None
    mean = scheme.mean.astype(np.float64) / (1 if scheme.divisor is None else scheme.divisor)
    mean[scheme.float_channels] = 0
    mean = mean.reshape(node.groups, -1)
    power = np.square(mean).sum(axis=1, keepdims=True)
    gauge: Array = (mean / np.maximum(power, TINY)).astype(np.float32)
    return gauge
