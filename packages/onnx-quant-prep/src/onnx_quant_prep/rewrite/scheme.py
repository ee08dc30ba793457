"""How one node is quantized: everything that the rewrite needs beside the model."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from onnx_quant_prep.model import Array
from onnx_quant_prep.select.nodes import Kind, QuantizableNode

Format = Literal["integer", "qdq", "ort"]
Mode = Literal["dynamic", "per-row", "static", "weight-only", "8-bit", "4-bit", "int8", "float16"]
# The modes of MatMulNBits, with their bits.
BLOCK_BITS: dict[Mode, int] = {"8-bit": 8, "4-bit": 4}

_INTEGER: dict[Kind, tuple[Mode, ...]] = {
    "matmul": ("dynamic", "per-row", "static", "weight-only"),
    "conv": ("static", "dynamic", "weight-only"),
    "table": ("int8", "float16", "weight-only"),
}
_MODES: dict[Format, dict[Kind, tuple[Mode, ...]]] = {
    "integer": _INTEGER,
    "qdq": {"matmul": ("static",), "conv": ("static",), "table": ("float16",)},
    "ort": {
        **_INTEGER,
        "matmul": (*_INTEGER["matmul"], *BLOCK_BITS),
        "attention": ("dynamic", "static", "weight-only"),
        "lstm": ("dynamic", "weight-only"),
    },
}


@dataclass(frozen=True)
class OutputFormat:
    """The operators to emit, and what they may assume.

    assume_vnni: the CPU does not saturate, so weights may use all 8 bits.
    split_norms: keep ONNX Runtime from fusing layer norms with the additions before them.
    batch_independent: no grid may depend on more than one row.
    guarded: the model looks after rows that are NaN, or that do not fit a static grid.
    positive_axes: a product's channel axis is counted from the front, where its rank is known.
        ONNX Runtime 1.30 and earlier ignore a negative axis when they reduce an empty tensor.
    """

    format: Format = "integer"
    assume_vnni: bool = False
    split_norms: bool = False
    batch_independent: bool = True
    guarded: bool = True
    positive_axes: bool = True

    @property
    def opset(self) -> int:
        return 13 if self.format == "qdq" else 11

    def modes(self, node: QuantizableNode) -> tuple[Mode, ...]:
        """The modes that the node can take in this format, the usual one first."""
        unfit = {"dynamic"} if self.batch_independent else set()
        if node.weight.dtype == np.float16:
            unfit |= {"float16"} if node.kind != "lstm" else {"dynamic"}
        if node.keep_output_exact and self.format != "qdq":
            unfit.add("static")  # QLinearConv would round what an excluded node reads.
        return tuple(mode for mode in _MODES[self.format].get(node.kind, ()) if mode not in unfit)

    def depends_on_batch(self, scheme: "Scheme") -> bool:
        """Whether a row's result depends on the other rows in its batch."""
        if scheme.mode == "per-row":
            has_own_grid = scheme.zero_point is not None or scheme.own_zero_point
            return not (self.batch_independent or has_own_grid)
        return scheme.mode == "dynamic"

    def problem(self, node: QuantizableNode) -> str | None:
        """Why the node has no mode in this format."""
        if node.kind not in _MODES[self.format]:
            return f"standard ONNX has no integer {node.node.op_type}: use the format 'ort'"
        return None if self.modes(node) else "this format has no smaller form of it"


@dataclass(eq=False)
class Scheme:
    """Vectors are float32, per input channel, except `output_reach`, which is per output channel.

    divisor: SmoothQuant's factors. The input is divided by them and the weight multiplied.
    mean: the input's mean, from which the bias makes up for the weight's rounding.
    input_range: the lowest and highest smoothed input that a static grid covers.
    output_reach: the largest magnitude that a static Conv's output grid covers.
    float_channels: a MatMul's input channels that bypass the integer product.
    full_range: the kernel cannot saturate, so the weights use all 8 bits.
    spread, loadings: the input's standard deviations, and its correlations as an int8 matrix of
        [channels, factors]. With them, each weight makes up for the rounding of those before it.
    integer_sum: a static Conv hands integers to the residual sum after it.
    integer_pool: a static Conv hands integers to the MaxPool after it.
    zero_point: the level that stands for zero on each row's grid, in the mode "per-row". With
        none, the grid is symmetric.
    own_zero_point: each row's grid runs from its lowest to its highest value instead. That is
        slower, and never coarser than a static grid or a batch's grid that holds the row.
    """

    mode: Mode
    alpha: float | None = None
    divisor: Array | None = None
    mean: Array | None = None
    input_range: tuple[float, float] | None = None
    output_reach: Array | None = None
    float_channels: list[int] = field(default_factory=list)
    full_range: bool = False
    spread: Array | None = None
    loadings: Array | None = None
    integer_sum: bool = False
    integer_pool: bool = False
    zero_point: int | None = None
    own_zero_point: bool = False

    def __str__(self) -> str:
        alpha = "" if self.alpha is None else f", α={self.alpha:g}"
        count = len(self.float_channels)
        floats = f", {count} float channels" if count else ""
        return f"{self.mode}{alpha}{floats}" + ", integer sum" * self.integer_sum


# Node name to scheme. A node that is absent stays in float.
Plan = dict[str, Scheme]


def has_float_channels(node: QuantizableNode, mode: Mode) -> bool:
    """Whether some input channels can bypass the node's integer product in this mode."""
    return node.kind == "matmul" and mode not in ("weight-only", *BLOCK_BITS)


def without_feedback(plan: Plan) -> Plan:
    """The plan with plain rounding, which is as fast to run and much faster to build."""
    return {name: replace(scheme, spread=None, loadings=None) for name, scheme in plan.items()}
