"""A float twin of an eager-quantized or fake-quantized model, which `torch.export` cannot trace.

A quantized tensor becomes a float tensor of its real values, tagged with its grid. Wherever the
original would quantize, the twin rounds to the grid with the operator `fx_trt::quantize`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..compat.torch_internals import pytree
from ..errors import StateError, TraceError
from ..program.rounding import quantize, quantize_channels
from ..program.signature import Grid
from .redirect import redirect_forward

_TAG = "_fx_trt_grid"
# PyTorch is removing the quantized types and modules, so they are known here only by name.
_LEVELS = {"torch.quint8": (0, 255), "torch.qint8": (-128, 127)}
_STATIC = ("torch.ao.nn.quantized.modules", "torch.ao.nn.intrinsic.quantized.modules")
_FUSED_RELU = ("ConvReLU1d", "ConvReLU2d", "ConvReLU3d", "LinearReLU")
_WEIGHTED = ("Conv1d", "Conv2d", "Conv3d", "Linear", *_FUSED_RELU)
_MOVES = frozenset(
    """
    relu relu_ max_pool1d max_pool2d max_pool3d flatten reshape view permute transpose squeeze
    unsqueeze contiguous clone detach chunk split __getitem__ dropout pixel_shuffle
    """.split()  # noqa: SIM905
)
_ROUNDS = frozenset(
    """
    avg_pool2d avg_pool3d adaptive_avg_pool2d adaptive_avg_pool3d interpolate mean hardtanh
    relu6 clamp cat pad
    """.split()  # noqa: SIM905
)


def _is_quantized_module(module: nn.Module) -> bool:
    return ".quantized" in type(module).__module__ and type(module).__module__.startswith("torch.")


def is_quantized(model: nn.Module, inputs: tuple[Any, ...]) -> bool:
    return any(map(_needs_twin, model.modules())) or any(
        getattr(leaf, "is_quantized", False) for leaf in pytree.tree_leaves(inputs)
    )


def _needs_twin(module: nn.Module) -> bool:
    if _is_quantized_module(module):
        return _kind(module) not in ("FloatFunctional", "FXFloatFunctional")
    return _is_fake_quantizer(module)


def _kind(module: nn.Module) -> str:
    """The class's name, for a module of PyTorch's static quantization."""
    return type(module).__name__ if type(module).__module__.startswith(_STATIC) else ""


def _is_fake_quantizer(module: nn.Module) -> bool:
    """PyTorch and torchao each have this class, which branches on the values of its buffers."""
    ours = type(module).__module__.startswith(("torch.", "torchao."))
    return ours and any(cls.__name__ == "FakeQuantize" for cls in type(module).__mro__)


def _fake_quantizer(module: Any, path: str) -> Callable[[Tensor], Tensor]:
    if module.observer_enabled.item():
        raise StateError(
            f"The fake quantizer '{path}' still observes, so every call would change its scale. "
            "Call `disable_observer()` on it, or `model.apply(disable_observer)` for all."
        )
    if not module.fake_quant_enabled.item():
        return lambda x: x
    limits = module.activation_post_process.quant_min, module.activation_post_process.quant_max
    scale, zero = module.scale.detach().clone(), module.zero_point.clone()
    if module.is_per_channel:
        return lambda x: quantize_channels(x, scale, zero, module.ch_axis, *limits)
    step = float(scale)
    point = int(zero)
    return lambda x: quantize(x, step, point, *limits)


def _grid(x: Any) -> Grid | None:
    return getattr(x, _TAG, None)


def _tag(x: Tensor, grid: Grid | None) -> Tensor:
    setattr(x, _TAG, grid)
    return x


def _real(x: Tensor) -> Tensor:
    """An untagged view, on which any float operation is allowed."""
    return torch.ops.aten.alias.default(x)  # type: ignore[no-any-return]


def _round(x: Tensor, grid: Grid) -> Tensor:
    if str(grid.dtype) not in _LEVELS:
        raise TraceError(f"Only quint8 and qint8 tensors convert, not {grid.dtype}.")
    return _tag(quantize(_real(x), grid.scale, grid.zero_point, *_LEVELS[str(grid.dtype)]), grid)


def _output_grid(module: Any) -> Grid:
    return Grid(float(module.scale), int(module.zero_point), getattr(module, "dtype", torch.quint8))


class _Twin(nn.Module):
    def __init__(self, original: nn.Module, compute: Callable[..., Tensor]) -> None:
        super().__init__()
        # Not as a submodule: export would try to trace its packed weights.
        vars(self)["quantized_original"] = original
        self._compute = compute

    def forward(self, input: Tensor) -> Tensor:
        return self._compute(input)


class _Weighted(_Twin):
    """A quantized convolution or linear layer, with or without ReLU."""

    def __init__(self, original: Any) -> None:
        super().__init__(original, lambda x: x)
        weight = original.weight()
        bias = original.bias()
        if weight.qscheme() == torch.per_tensor_affine:
            scales = torch.full((len(weight),), weight.q_scale())
            zeros = torch.full((len(weight),), weight.q_zero_point())
        else:
            scales = weight.q_per_channel_scales()
            zeros = weight.q_per_channel_zero_points()
        self.weight = weight.dequantize()
        self.scales = scales.float()
        self.zeros = zeros.int()
        self.bias = None if bias is None else bias.detach()
        self.grid = _output_grid(original)

    def forward(self, input: Tensor) -> Tensor:
        layer: Any = self.quantized_original
        x = _real(input)
        weight = quantize_channels(self.weight, self.scales, self.zeros, 0, -128, 127)
        if _kind(layer).startswith("Linear"):
            x = functional.linear(x, weight, self.bias)
        else:
            padding = layer.padding
            if layer.padding_mode != "zeros":
                widths = [width for width in reversed(padding) for _ in range(2)]
                x = functional.pad(x, widths, mode=layer.padding_mode)
                padding = 0
            convolve = getattr(functional, f"conv{weight.dim() - 2}d")
            x = convolve(x, weight, self.bias, layer.stride, padding, layer.dilation, layer.groups)
        return _round(x.relu() if _kind(layer) in _FUSED_RELU else x, self.grid)


class _Functional(nn.Module):
    """`QFunctional`: arithmetic between quantized tensors, onto a grid of its own."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.grid = _output_grid(original)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return _round(_real(x) + _real(y), self.grid)

    def add_relu(self, x: Tensor, y: Tensor) -> Tensor:
        return _round((_real(x) + _real(y)).relu(), self.grid)

    def mul(self, x: Tensor, y: Tensor) -> Tensor:
        return _round(_real(x) * _real(y), self.grid)

    def cat(self, x: list[Tensor], dim: int = 0) -> Tensor:
        return _round(torch.cat([_real(part) for part in x], dim), self.grid)


def _twin_of(module: nn.Module, path: str) -> nn.Module | None:
    kind = _kind(module)
    if _is_fake_quantizer(module):
        return _Twin(module, _fake_quantizer(module, path))
    if kind in _WEIGHTED:
        return _Weighted(module)
    if kind == "QFunctional":
        return _Functional(module)
    if kind == "Quantize":
        grid = _output_grid(module)
        return _Twin(module, lambda x: _round(x, grid))
    if kind == "DeQuantize":
        return _Twin(module, _real)
    if kind == "ReLU6":
        return _Twin(module, functional.relu6)
    return _Twin(module, lambda x: x) if kind == "Dropout" else None


def keep_grids(module: nn.Module, forward: Callable[..., Any], call: Any, result: Any) -> None:
    """Tag the results of a module that a user's converter replaces, as its own would be."""
    has_twins = any(isinstance(part, _Twin | _Functional) for part in module.modules())
    if has_twins or any(map(_grid, pytree.tree_leaves(call))):
        # Nothing reads what this traces, so it is dropped from the graph.
        args, kwargs = pytree.tree_map_only(Tensor, torch.clone, call)
        own = pytree.tree_leaves(forward(*args, **kwargs))
        for tensor, like in zip(pytree.tree_leaves(result), own, strict=True):
            _tag(tensor, _grid(like))


class FloatTwin(TorchFunctionMode):
    def __init__(self, model: nn.Module, inputs: tuple[Any, ...]) -> None:
        super().__init__()
        memo: dict[int, Any] = {id(t): t for t in (*model.parameters(), *model.buffers())}
        self._swap(model, "", memo)
        self.module: nn.Module = copy.deepcopy(model, memo)
        leaves = pytree.tree_leaves(inputs)
        self._input_grids = [Grid.of(x) if getattr(x, "is_quantized", 0) else None for x in leaves]
        self.inputs = pytree.tree_map_only(
            Tensor, lambda x: x.dequantize() if x.is_quantized else x, inputs
        )
        self.output_grids: list[Grid | None] = []

    def _swap(self, module: nn.Module, path: str, memo: dict[int, Any]) -> None:
        if not _needs_twin(module):
            for name, child in module.named_children():
                self._swap(child, f"{path}.{name}".lstrip("."), memo)
        elif (twin := _twin_of(module, path)) is not None:
            memo[id(module)] = twin
        else:
            raise TraceError(
                f"The quantized module '{path}' ({type(module).__module__}."
                f"{type(module).__name__}) does not convert. Those that do: Quantize, DeQuantize, "
                "Linear, Conv1d to Conv3d, their forms with ReLU, ReLU6 and QFunctional. "
                "Leave it in floating point by setting its `qconfig` to None."
            )

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with redirect_forward(self.module, self._forward):
            yield

    def _forward(self, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        leaves, tree = pytree.tree_flatten(args)
        pairs = zip(leaves, self._input_grids, strict=True)
        args = pytree.tree_unflatten([_round(x, grid) if grid else x for x, grid in pairs], tree)
        with self:
            result = original(*args, **kwargs)
        self.output_grids = [_grid(leaf) for leaf in pytree.tree_leaves(result)]
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").lstrip("_") if func is not Tensor.__getitem__ else ""
        grid = next(filter(None, map(_grid, pytree.tree_leaves((args, kwargs)))), None)
        if grid is not None and name == "dequantize":
            return _real(args[0])
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
        if grid is None or not tensors or name in ("alias.default", "user_call.default"):
            return result
        if name in _ROUNDS:
            return _round(result, grid)
        if name and name not in _MOVES:
            raise TraceError(
                f"`{name}` of a quantized tensor does not convert. Dequantize the tensor first."
            )
        for tensor in tensors:
            _tag(tensor, grid)
        return result
