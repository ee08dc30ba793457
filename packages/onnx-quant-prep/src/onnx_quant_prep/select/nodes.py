"""The nodes that can be quantized, each described as `y = weight · x + bias`."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import onnx_ir as ir

from onnx_quant_prep.model import Array
from onnx_quant_prep.model.walk import name_of

Kind = Literal["matmul", "conv", "table", "attention", "lstm"]
_GRAPH_BYTES = 560
_TABLE_GRAPH_BYTES = 360
# Rounding such a Conv saves little, and ruins a blank or noisy image whose pixels are all in range.
_RAW_CHANNELS = 4


@dataclass(frozen=True)
class ResidualSum:
    """The Add `name` of two activations. `output` is its result, after a Relu if `rectified`."""

    name: str
    terms: tuple[str, ...]
    output: str
    rectified: bool


@dataclass(eq=False)
class QuantizableNode:
    """A node with a constant weight. Values go by name, so it describes any copy of the model.

    `weight` is a view of the stored tensor `source`, as [outputs, inputs, *kernel]. For a table
    that is [rows, *columns]. `gain` and `bias` are per output channel, and include the nodes in
    `absorbed`, which the integer form replaces along with `node`.
    """

    node: ir.Node
    kind: Kind
    input: str
    output: str
    source: str
    weight: Array
    stored_bytes: int
    gain: Array | None = None
    bias: Array | None = None
    absorbed: list[ir.Node] = field(default_factory=list)
    # Which input of the node the weight is, and whether that is the transpose of `weight`.
    weight_position: int = 1
    transposed: bool = False
    # MatMul: permutations that put the channels last, and a Gemm's C that is no plain bias.
    input_permutation: list[int] | None = None
    output_permutation: list[int] | None = None
    addend: tuple[str, float] | None = None
    # Conv: the Relu or Clip to [0, ceiling] that alone reads the output, and the Conv that alone
    # reads that.
    groups: int = 1
    rectifier: ir.Node | None = None
    ceiling: float = math.inf
    feeds: str | None = None
    input_ceiling: float = math.inf
    # Conv: if a Relu or such a Clip makes the input, that node.
    input_rectifier: ir.Node | None = None
    keep_output_exact: bool = False
    # Conv: the MaxPool that alone reads the output, or the rectifier's.
    pool: ir.Node | None = None
    # Conv: the sum that alone reads the output, if only Convs and Adds read that.
    residual: ResidualSum | None = None
    # LSTM: its second weight, which multiplies the hidden state.
    recurrence: "QuantizableNode | None" = None

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def in_channels(self) -> int:
        return int(self.weight.shape[1]) * self.groups

    @property
    def out_channels(self) -> int:
        return int(self.weight.shape[0])

    @property
    def is_calibrated(self) -> bool:
        """Whether its schemes are fitted to statistics of its input."""
        return self.kind not in ("table", "lstm")

    @property
    def is_depthwise(self) -> bool:
        return self.kind == "conv" and self.in_channels == self.out_channels == self.groups

    @property
    def reads_raw_signal(self) -> bool:
        """Whether it is taken to read pixels or sound."""
        return self.kind == "conv" and self.in_channels <= _RAW_CHANNELS

    @property
    def computed_values(self) -> list[str]:
        """The output, and the later values that the integer form may compute along with it."""
        names = [self.output]
        names += [name_of(n.outputs[0]) for n in (self.rectifier, self.pool) if n is not None]
        return names if self.residual is None else [*names, self.residual.output]

    @property
    def layout(self) -> tuple[object, ...]:
        """Equal for nodes whose rounded weights can be one tensor."""
        gain = None if self.gain is None else self.gain.tobytes()
        return self.source, self.kind, self.groups, self.weight.shape, self.weight.strides, gain

    @property
    def overhead_bytes(self) -> int:
        """About what a quantized form adds to the file beside its weights: scales and nodes."""
        if self.kind == "table":
            return _TABLE_GRAPH_BYTES + 4 * self.out_channels
        per_output = 1 + (self.kind == "conv") + (self.bias is None)
        return _GRAPH_BYTES + 4 * (per_output * self.out_channels + self.in_channels)

    def blocks(self, size: int = 2**18) -> list[slice]:
        """Ranges of output channels of about `size` weights, so that temporaries stay small."""
        step = max(1, size // math.prod(self.weight.shape[1:]))
        return [slice(start, start + step) for start in range(0, self.out_channels, step)]

    def block(self, outputs: slice) -> Array:
        """Those channels' weights, gain included, as a new [outputs, inputs, taps] array."""
        # The stored order of the axes is kept, because transposing costs more than all the rest.
        block = np.array(self.weight[outputs], np.float32, order="K")
        block = block[:, :, None] if block.ndim == 2 else block.reshape(*block.shape[:2], -1)
        if self.gain is not None:
            block *= self.gain[outputs, None, None]
        return block

    def per_input(self, vector: Array, outputs: slice) -> Array:
        """A value per input channel, shaped to multiply `block(outputs)`."""
        if self.groups == 1:
            return vector[None, :, None]
        return vector.reshape(self.groups, -1)[self.group_of(outputs), :, None]

    def group_of(self, outputs: slice) -> Array:
        return np.arange(self.out_channels)[outputs] // (self.out_channels // self.groups)


# Nodes that share a stored weight change together, or the file would hold it twice.
WeightGroup = tuple[QuantizableNode, ...]
