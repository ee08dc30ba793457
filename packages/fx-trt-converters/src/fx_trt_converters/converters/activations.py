"""Activations and softmax."""

from __future__ import annotations

import math

from ..builder.arithmetic import maximum, minimum, reduce, where
from ..builder.movement import along
from ..builder.value import Value
from .table import Op, converts
from .unary import log1p

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


@converts("relu")
def relu(op: Op, x: Value) -> Value:
    return x.activation("RELU") if x.is_float else maximum(x, 0)


@converts("sigmoid tanh", cast="result")
def plain(op: Op, x: Value) -> Value:
    return x.activation(op.name.upper())


@converts("hardtanh relu6")
def hardtanh(op: Op, x: Value, low: float = 0, high: float = 6) -> Value:
    if x.is_float and math.isfinite(low) and math.isfinite(high) and low <= high:
        return x.activation("CLIP", alpha=low, beta=high)
    return minimum(maximum(x, op.value(low)), op.value(high))


@converts("leaky_relu")
def leaky_relu(op: Op, x: Value, slope: float) -> Value:
    return x.activation("LEAKY_RELU", alpha=slope)


@converts("elu")
def elu(op: Op, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    if input_scale != 1:
        return where(x > 0, x, ((x * input_scale).unary("EXP") - 1) * alpha) * scale
    if scale != 1:
        return x.activation("SELU", alpha=alpha, beta=scale)
    return x.activation("ELU", alpha=alpha)


@converts("selu")
def selu(op: Op, x: Value) -> Value:
    return x.activation("SELU", alpha=_SELU_ALPHA, beta=_SELU_SCALE)


@converts("celu")
def celu(op: Op, x: Value, alpha: float) -> Value:
    return elu(op, x, alpha, 1, 1 / alpha)


@converts("gelu")
def gelu(op: Op, x: Value, *, approximate: str) -> Value:
    return x.activation("GELU_TANH" if approximate == "tanh" else "GELU_ERF")


@converts("silu")
def silu(op: Op, x: Value) -> Value:
    return x * x.activation("SIGMOID")


@converts("hardsigmoid")
def hardsigmoid(op: Op, x: Value) -> Value:
    return x.activation("HARD_SIGMOID", alpha=1 / 6, beta=0.5)


@converts("hardswish")
def hardswish(op: Op, x: Value) -> Value:
    return x * hardsigmoid(op, x)


@converts("softplus", cast="wide")
def softplus(op: Op, x: Value, beta: float, threshold: float) -> Value:
    return where(x * beta > threshold, x, log1p(op, (x * beta).unary("EXP")) / beta)


@converts("mish", cast="wide")
def mish(op: Op, x: Value) -> Value:
    return x * softplus(op, x, 1, 20).activation("TANH")


@converts("log_sigmoid", cast="wide")
def log_sigmoid(op: Op, x: Value) -> Value:
    return minimum(x, 0) - log1p(op, (-abs(x)).unary("EXP"))


@converts("prelu _prelu_kernel")
def prelu(op: Op, x: Value, slopes: Value) -> Value:
    if x.rank == 0:
        return where(x > 0, x, x * slopes.reshape([]))
    if op.name == "prelu":
        slopes = along(slopes, min(1, x.rank - 1), x.rank)
    return op.net.emit("parametric_relu", x, slopes.lift(x.rank))


@converts("softmax.int _softmax", cast="result")
def softmax(op: Op, x: Value, dim: int, _: object = None) -> Value:
    if x.rank < 2:  # The layer needs two axes.
        return softmax(op, x.lift(2), 1).reshape(x.shape)
    return op.net.emit("softmax", x, axes=1 << x.axis(dim))


@converts("_safe_softmax", cast="result")
def safe_softmax(op: Op, x: Value, dim: int, _: object = None) -> Value:
    return where(reduce("MAX", x, dim, keep=True).eq(-math.inf), 0, softmax(op, x, dim))


@converts("log_softmax.int _log_softmax", cast="wide")
def log_softmax(op: Op, x: Value, dim: int, _: object = None) -> Value:
    # The logarithm of a softmax layer would be -inf wherever that underflows.
    shifted = x - reduce("MAX", x, dim, keep=True)
    return shifted - reduce("SUM", shifted.unary("EXP"), dim, keep=True).unary("LOG")
