"""Bounds that hold for every input, from the weights behind an embedding or a norm.

A bound describes the rows of a tensor, which are its vectors along the last axis. A node has no
bound if it reads one that has none, or if there is no rule for its operator.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..compat.torch_internals import named_arguments
from .operations import ATTENTION, Weights, is_float32, is_same_type_cast, kind_of

_ZERO = torch.zeros(())


@dataclass(frozen=True)
class Bound:
    """Each row lies in an ellipsoid: it is `centre + radii * u` for a `u` no longer than 1."""

    peaks: Tensor
    """The largest magnitude at each place of a row. This and the next two may be scalars."""
    radii: Tensor
    centre: Tensor = _ZERO
    total: float = math.inf
    """The largest sum of a row's magnitudes."""

    @classmethod
    def of(
        cls, peaks: Any, width: float, length: float = math.inf, total: float = math.inf
    ) -> Bound:
        """For rows of `width` numbers, whose Euclidean length is at most `length`."""
        peaks = torch.as_tensor(peaks, dtype=torch.float32).clamp(max=length)
        longest = float(peaks.norm()) * (1 if peaks.dim() else math.sqrt(width))
        if math.isnan(longest):  # Zeros, in a row of unknown width.
            longest = 0
        return cls(peaks, torch.tensor(min(length, longest)), total=total)

    @classmethod
    def of_constant(cls, constant: Tensor) -> Bound:
        rows = torch.atleast_2d(constant.detach().float()).flatten(0, -2)
        peaks = torch.maximum(rows.amax(0), -rows.amin(0))
        return cls.of(peaks, rows.shape[1], float(rows.norm(dim=1).max()))

    @property
    def peak(self) -> float:
        return float(self.peaks.nan_to_num(math.inf).max())

    @property
    def length(self) -> float:
        return float(self.radii.max() + self.centre.norm())


class Bounds:
    """Computes the bounds while it observes one run of the graph. It reads only constants."""

    def __init__(self, varying: Collection[Node]) -> None:
        self._varying = varying
        self._constants: dict[Node, Any] = {}
        self.results: dict[Node, Bound] = {}
        self.scores: dict[Node, float] = {}
        """The largest score inside each attention."""

    def observe(self, node: Node, constants: dict[Node, Any], weights: Weights | None) -> None:
        """`constants` has the values of the node's constant operands."""
        if node not in self._varying or not is_float32(node):
            return
        self._constants = constants
        kind = "alias" if is_same_type_cast(node) else kind_of(node)
        rule = _getitem if node.target is operator.getitem else _RULES.get(kind)
        try:
            if weights is not None and weights.is_linear:
                self.results[node] = _linear(self.of(weights.source), weights)
            elif rule is not None:
                self.results[node] = rule(self, node)
        except _UnboundedError:
            pass

    def constant(self, argument: Any) -> Any:
        if not isinstance(argument, Node):
            return argument
        if argument not in self._constants:
            raise _UnboundedError
        return self._constants[argument]

    def of(self, argument: Any) -> Bound:
        if isinstance(argument, Node) and argument in self.results:
            return self.results[argument]
        constant = torch.as_tensor(self.constant(argument))
        if constant.numel() == 0:
            return Bound(_ZERO, _ZERO)
        if not constant.isfinite().all():
            raise _UnboundedError
        return Bound.of_constant(constant)

    def broadcast(self, argument: Any, node: Node) -> Bound:
        """The bound of an operand, once it is as wide as the result of `node`."""
        bound = self.of(argument)
        if isinstance(argument, Node) and _width(argument) == _width(node) < math.inf:
            return bound
        return Bound.of(bound.peak, _width(node))


class _UnboundedError(Exception):
    """The weights do not bound an operand."""


_Rule = Callable[[Bounds, Node], Bound]
_RULES: dict[str, _Rule] = {}


def _rule(kinds: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(kinds.split(), rule))
        return rule

    return register


def _width(node: Any) -> float:
    """The size of the last axis. Infinite if it is dynamic, or if there are several results."""
    shape = getattr(node.meta["val"], "shape", [None]) or [1]
    return shape[-1] if isinstance(shape[-1], int) else math.inf


def _arguments(node: Node) -> dict[str, Any]:
    return named_arguments(node.target, node.args, dict(node.kwargs))


def _linear(x: Bound, weights: Weights) -> Bound:
    matrix = weights.matrix
    bias = _ZERO if weights.bias is None else weights.bias
    magnitudes = matrix.abs()
    peaks = magnitudes @ x.peaks.expand(matrix.shape[1])
    if x.total < math.inf:
        peaks = torch.minimum(peaks, magnitudes.amax(1) * x.total)
    stretched = matrix * x.radii
    centre = matrix @ x.centre.expand(matrix.shape[1]) + bias
    peaks = torch.minimum(peaks + bias.abs(), stretched.norm(dim=1) + centre.abs())
    return Bound.of(peaks, len(matrix), _spectral_norm(stretched) + float(centre.norm()))


def _spectral_norm(matrix: Tensor) -> float:
    """By power iteration. That approaches it from below, so a quarter is added."""
    vectors = torch.randn(matrix.shape[1], 4, generator=torch.Generator().manual_seed(0))
    for _ in range(6):
        images = matrix @ torch.nn.functional.normalize(vectors, dim=0)
        vectors = matrix.T @ torch.nn.functional.normalize(images, dim=0)
    return 1.25 * float(vectors.norm(dim=0).nan_to_num(math.inf).max())


@_rule("embedding")
def _embedding(bounds: Bounds, node: Node) -> Bound:
    return bounds.of(node.args[0])


@_rule("layer_norm rms_norm")
def _norm(bounds: Bounds, node: Node) -> Bound:
    given = _arguments(node)
    if len(given["normalized_shape"]) != 1 or _width(node) == math.inf:
        raise _UnboundedError
    gain, shift = bounds.constant(given["weight"]), bounds.constant(given.get("bias"))
    radii = math.sqrt(_width(node)) * (torch.ones(()) if gain is None else gain.abs())
    centre = _ZERO if shift is None else shift
    return Bound(radii + centre.abs(), radii, centre)


def _divides_by_rms(node: Node) -> bool:
    """Whether it is `x * rsqrt(mean(x ** 2, -1) + eps)`, or the same with `/ sqrt`."""
    root = "rsqrt" if kind_of(node) == "mul" else "sqrt"
    x, step = node.args[:2]
    for kind in (root, "add", "mean", "pow"):
        if not isinstance(step, Node) or kind_of(step) != kind:
            return False
        last = step
        step = step.args[0]
        if kind == "mean" and (last.args[2:3] != (True,) or last.args[1] != [-1]):
            return False
    return bool(last.args[1] == 2) and _uncast(step) is _uncast(x)


def _uncast(node: Any) -> Any:
    while isinstance(node, Node) and is_same_type_cast(node):
        node = node.args[0]
    return node


@_rule("mul div")
def _multiply(bounds: Bounds, node: Node) -> Bound:
    if _divides_by_rms(node) and _width(node) < math.inf:
        return Bound.of(math.inf, _width(node), math.sqrt(_width(node)))
    a = bounds.broadcast(node.args[0], node)
    if kind_of(node) == "mul":
        b = bounds.broadcast(node.args[1], node)
    else:
        least = float(torch.as_tensor(bounds.constant(node.args[1])).abs().min())
        b = Bound.of(1 / least if least else math.inf, _width(node))
    choices = [(x.length if x.centre.any() else x.radii) * y.peaks for x, y in ((a, b), (b, a))]
    radii = min(choices, key=lambda choice: float(choice.nan_to_num(math.inf).max()))
    return Bound(a.peaks * b.peaks, radii, total=a.length * b.length)


@_rule("add sub")
def _add(bounds: Bounds, node: Node) -> Bound:
    if node.kwargs:
        raise _UnboundedError
    a, b = (bounds.broadcast(operand, node) for operand in node.args[:2])
    return Bound.of(a.peaks + b.peaks, _width(node), a.length + b.length)


@_rule("relu relu6 gelu silu hardswish mish neg abs")
def _shrink(bounds: Bounds, node: Node) -> Bound:
    """No result is larger in magnitude than its argument."""
    x = bounds.of(node.args[0])
    return Bound.of(x.peaks, _width(node), x.length, x.total)


@_rule("tanh sigmoid hardsigmoid erf sin cos")
def _squash(bounds: Bounds, node: Node) -> Bound:
    return Bound.of(1.0, _width(node))


@_rule("softmax _softmax")
def _softmax(bounds: Bounds, node: Node) -> Bound:
    if node.args[1] in (-1, node.meta["val"].dim() - 1):
        return Bound.of(1.0, _width(node), 1, 1)
    return Bound.of(1.0, _width(node))


@_rule("alias detach clone contiguous dropout")
def _same(bounds: Bounds, node: Node) -> Bound:
    return bounds.of(node.args[0])


@_rule("view _unsafe_view reshape flatten unflatten squeeze unsqueeze expand")
def _reshape(bounds: Bounds, node: Node) -> Bound:
    x = bounds.of(node.args[0])
    before, after = _width(node.args[0]), _width(node)
    if math.inf in (before, after) or 0 in (before, after) or (before % after and after % before):
        return Bound.of(x.peak, after)
    if before == after:
        return x
    return Bound.of(x.peak, after, x.length * math.sqrt(max(after / before, 1)))


@_rule("slice narrow split split_with_sizes chunk")
def _part(bounds: Bounds, node: Node) -> Bound:
    x = bounds.of(node.args[0])
    is_whole = _width(node.args[0]) == _width(node) < math.inf
    return x if is_whole else Bound.of(x.peak, _width(node), x.length)


def _getitem(bounds: Bounds, node: Node) -> Bound:
    x = bounds.of(node.args[0])
    return Bound.of(x.peak, _width(node), x.length)


@_rule("transpose permute select unbind")
def _move(bounds: Bounds, node: Node) -> Bound:
    x = bounds.of(node.args[0])
    given = _arguments(node)
    last = (-1, given["self"].meta["val"].dim() - 1)
    if kind_of(node) == "permute":
        keeps_rows = bool(given["dims"]) and given["dims"][-1] in last
    else:
        keeps_rows = not any(given.get(name) in last for name in ("dim", "dim0", "dim1"))
    return x if keeps_rows else Bound.of(x.peak, _width(node))


@_rule("t roll flip repeat index index_select gather mean")
def _pick(bounds: Bounds, node: Node) -> Bound:
    return Bound.of(bounds.of(node.args[0]).peak, _width(node))


@_rule("cat")
def _concatenate(bounds: Bounds, node: Node) -> Bound:
    parts = [bounds.of(part) for part in _arguments(node)["tensors"]]
    length = math.hypot(*(part.length for part in parts))
    return Bound.of(max(part.peak for part in parts), _width(node), length)


@_rule("matmul bmm")
def _product(bounds: Bounds, node: Node) -> Bound:
    left, right = _arguments(node).values()
    a, b = bounds.of(left), bounds.of(right)
    if right.meta["val"].dim() < 2:
        raise _UnboundedError
    if kind_of(right) == "transpose" and right in bounds.results:
        rank = right.meta["val"].dim()
        if {axis % rank for axis in right.args[1:]} == {rank - 2, rank - 1}:
            return Bound.of(a.length * bounds.of(right.args[0]).length, _width(node))
    total = min(a.total, a.length * math.sqrt(_width(left)))
    if total == math.inf:
        raise _UnboundedError
    return Bound.of(total * b.peak, _width(node), total * b.length)


@_rule(ATTENTION)
def _attention(bounds: Bounds, node: Node) -> Bound:
    """Each result is a weighted mean of the values."""
    query, key, value = node.args[:3]
    if query in bounds.results and key in bounds.results:
        scale = bounds.constant(node.kwargs.get("scale")) or _width(query) ** -0.5
        bounds.scores[node] = abs(scale) * bounds.of(query).length * bounds.of(key).length
    mean = bounds.of(value)
    return Bound.of(mean.peaks, _width(node), mean.length)
