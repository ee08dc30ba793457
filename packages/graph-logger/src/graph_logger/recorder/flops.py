"""Counts FLOPs from shapes: two per multiply-add, for the ops that dominate a model's cost."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, lru_cache
from math import isqrt, prod

import torch
from torch.backends import opt_einsum

from graph_logger.recorder import compat
from graph_logger.recorder.steps import Step

Shape = tuple[int, ...]
Shapes = Sequence[Shape]
Formula = Callable[[Shapes, Shape, Step], int | None]

_LIGHT_NAMESPACES = ("quantized", "quantized_decomposed", "prims", "_c10d_functional", "c10d")
_HEAVY = re.compile(
    r"conv(?!ert)|mm_?$|matmul|attention|(?<!sample_)(?<!sample_bi)(?<!sample_tri)linear|rnn|lstm"
    r"|gru|fft|stft|[cp]dist|svd|(?<![a-z])(eig|qr|solve)|cholesky|lstsq|inverse|det$"
    r"|matrix_(power|exp)|^linalg_(p?inv|lu|ldl|tensor)|^cov$|corrcoef"
)


def count_flops(step: Step) -> tuple[int | None, bool]:
    """The step's FLOPs or None, and whether it may do matrix work that this leaves out."""
    formula, is_heavy = _lookup(step.op)
    if formula is None or not step.outputs:
        return None, bool(step.outputs) and (is_heavy or bool(step.hides))
    try:
        adds = formula(step.input_shapes, step.outputs[0][0], step)
    except (TypeError, IndexError, ValueError):  # Ragged sizes, or an unusual signature.
        adds = None
    if type(adds) is not int or step.work is None:
        return None, True
    return int(2 * adds * step.work) or None, False


def sparse_share(op: str, tensors: list[torch.Tensor]) -> Fraction | int | None:
    """The share of a dense product's work that this one does, or None if shapes do not tell."""
    factors = tensors[1:] if "add" in op else tensors
    sparse = [tensor for tensor in factors if "sparse" in str(tensor.layout)]
    if not sparse:
        return 1
    if len(sparse) > 1:
        return None
    return Fraction(compat.sparse_parts(sparse[0])[0].numel(), sparse[0].numel() or 1)


def has_formula(op: str) -> bool:
    """Whether the op's FLOPs are counted."""
    return op in _FORMULAS


@lru_cache(maxsize=4096)
def _lookup(op: str) -> tuple[Formula | None, bool]:
    namespace, _, name = op.rpartition(".")
    is_custom = bool(namespace) and namespace not in _LIGHT_NAMESPACES
    return _FORMULAS.get(op), is_custom or bool(_HEAVY.search(name))


def _product(left: int) -> Formula:
    return lambda inputs, output, _: prod(output) * inputs[left][-1]


def _contraction(inputs: Shapes, output: Shape, _: Step) -> int:
    """(m·k)(k·n)(m·n) is the square of the m·k·n multiply-adds, whichever axes are summed."""
    return isqrt(prod(inputs[0]) * prod(inputs[1]) * prod(output))


def _grouped_product(inputs: Shapes, output: Shape, _: Step) -> int:
    # With two matrices, the groups divide the summed axis among them.
    shares_axis = len(inputs[0]) == len(inputs[1]) == 2
    return prod(output[1:] if shares_axis else output) * inputs[0][-1]


def _chain(inputs: Shapes, output: Shape, _: Step) -> int:
    """`multi_dot` multiplies in the cheapest order."""
    sizes = [prod(inputs[0][:-1]), *(shape[0] for shape in inputs[1:]), prod(inputs[-1][1:])]

    @cache
    def cost(i: int, j: int) -> int:
        splits = range(i + 1, j)
        return min(
            (cost(i, k) + cost(k, j) + sizes[i] * sizes[k] * sizes[j] for k in splits), default=0
        )

    return cost(0, len(inputs))


def _convolution(inputs: Shapes, output: Shape, _: Step) -> int:
    return prod(output) * prod(inputs[1][1:])


def _transposed_convolution(inputs: Shapes, output: Shape, _: Step) -> int:
    return prod(inputs[0]) * prod(inputs[1][1:])


def _any_convolution(inputs: Shapes, output: Shape, step: Step) -> int:
    flags = [argument for argument in step.arguments if type(argument) is bool]
    transposed = flags[0] if flags else (step.keywords or {}).get("transposed")
    return (_transposed_convolution if transposed else _convolution)(inputs, output, step)


def _attention(inputs: Shapes, output: Shape, _: Step) -> int:
    query, key, value = inputs[:3]
    return prod(output[:-1]) * key[-2] * (query[-1] + value[-1])


def _multi_head_attention(inputs: Shapes, output: Shape, step: Step) -> int:
    query, key, value = inputs[:3]
    width = query[-1]
    keys = key[-2] if step.op.startswith("_native") else key[0]  # The fused op is batch first.
    # `add_bias_kv` and `add_zero_attn` each append one key and one value.
    keys += inputs[3:].count((1, 1, width)) > 1
    if not step.op.startswith("_native"):
        keys += next((flag for flag in step.arguments if type(flag) is bool), False)
    projections = (2 * prod(query) + prod(key) + prod(value)) * width
    return projections + 2 * prod(query) * keys


def _encoder_layer(inputs: Shapes, output: Shape, _: Step) -> int:
    source = inputs[0]
    hidden = inputs[9][0]
    return prod(source) * (4 * source[-1] + 2 * source[-2] + 2 * hidden)


def _recurrent(inputs: Shapes, output: Shape, _: Step) -> int | None:
    # States have three dimensions, and biases and a packed sequence's batch sizes have one.
    weights = sum(prod(shape) for shape in inputs[1:] if len(shape) == 2)
    return prod(inputs[0][:-1]) * weights if weights else None


def _cell(states: int) -> Formula:
    return lambda inputs, *_: prod(inputs[0][:-1]) * sum(map(prod, inputs[1 + states :][:2]))


def _einsum(inputs: Shapes, output: Shape, step: Step) -> int | None:
    """Contract the operands in pairs, in the order that PyTorch takes."""
    if not isinstance(step.arguments[0], str):
        return None
    equation = step.arguments[0].replace(" ", "")
    terms, arrow, result = equation.partition("->")
    operands = list(map(_axes, terms.split(","), inputs))
    uses = Counter(terms)
    kept = set(result) if arrow else {letter for letter in uses if uses[letter] == 1}
    if not arrow or "..." in result:
        kept |= {axis for operand in operands for axis in operand if not axis.isalpha()}
    path = [(0, 1)] * (len(operands) - 1)
    optimized = len(operands) > 2 and opt_einsum.is_available() and opt_einsum.enabled
    if optimized:
        planner = opt_einsum.get_opt_einsum().contract_path
        path = planner(equation, *inputs, shapes=True, optimize=opt_einsum.strategy)[0]
    total = 0
    for pair in path:
        a, b = (operands.pop(position) for position in sorted(pair, reverse=True))
        needed = kept.union(*operands)
        axes = {axis: size for axis, size in (a | b).items() if axis in needed}
        summed = [a[axis] for axis in a if axis in b and axis not in needed]
        total += prod(axes.values()) * prod(summed) if summed else 0
        operands.insert(len(operands) if optimized else 0, axes)
    return total


def _axes(term: str, shape: Shape) -> dict[str, int]:
    """An operand's axes by letter, and those of an ellipsis by their place from its end."""
    head, _, tail = term.partition("...")
    middle = [str(place) for place in range(len(shape) - len(head) - len(tail), 0, -1)]
    sizes = zip([*head, *middle, *tail], shape, strict=True)
    return {axis: size for axis, size in sizes if size != 1}


def _each(names: str, formula: Formula) -> dict[str, Formula]:
    return dict.fromkeys(names.split(), formula)


_RANKS = ("1d", "2d", "3d")
_FORMULAS: dict[str, Formula] = {
    **_each(
        """_sparse_mm spmm dsmm smm hspmm
        linear matmul linalg_matmul mm bmm mv dot vdot _int_mm _scaled_mm _scaled_mm_v2 scaled_mm
        _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu _dyn_quant_matmul_4bit
        quantized.linear quantized.linear_relu quantized.linear_dynamic quantized.matmul
        quantized.linear_relu_dynamic quantized.linear_dynamic_fp16 quantized.linear_tanh
        quantized.linear_relu_dynamic_fp16 quantized.linear_leaky_relu""",
        _product(0),
    ),
    **_each("_sparse_addmm sspaddmm", _product(1)),
    **_each("addmm addmm_ addmv addmv_ baddbmm baddbmm_ _addmm_activation rmatmul", _product(1)),
    **_each("addbmm addbmm_", lambda inputs, output, _: prod(inputs[1]) * output[-1]),
    **_each("tensordot inner", _contraction),
    **_each("linalg_multi_dot chain_matmul", _chain),
    **_each(
        """_grouped_mm grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2 scaled_grouped_mm
        transformers.grouped_mm_fallback""",
        _grouped_product,
    ),
    "linear_cross_entropy": lambda inputs, *_: prod(inputs[0]) * prod(inputs[1][:-1]),
    "linalg_vecdot": lambda inputs, *_: max(map(prod, inputs)),
    "bilinear": lambda inputs, output, _: prod(output) * (inputs[0][-1] + 1) * inputs[1][-1],
    "einsum": _einsum,
    **_each("convolution _convolution", _any_convolution),
    **_each("mkldnn_convolution cudnn_convolution _slow_conv2d_forward", _convolution),
    **{
        name.format(rank): _convolution
        for name in (
            "conv{}",
            "quantized.conv{}",
            "quantized.conv{}_relu",
            "quantized.conv{}_dynamic",
        )
        for rank in _RANKS
    },
    **{
        f"{namespace}conv_transpose{rank}": _transposed_convolution
        for namespace in ("", "quantized.")
        for rank in _RANKS
    },
    **_each("lstm gru rnn_tanh rnn_relu quantized_lstm quantized_gru", _recurrent),
    **_each("gru_cell rnn_tanh_cell rnn_relu_cell", _cell(1)),
    "lstm_cell": _cell(2),
    **_each(
        """scaled_dot_product_attention flex_attention _scaled_dot_product_attention_math
        _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
        _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention""",
        _attention,
    ),
    **_each("multi_head_attention_forward _native_multi_head_attention", _multi_head_attention),
    "_transformer_encoder_layer_fwd": _encoder_layer,
}
