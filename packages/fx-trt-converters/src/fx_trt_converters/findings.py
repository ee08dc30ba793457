"""The findings of a report on single nodes, sizes and modules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

_LISTED = 8
DENSE_EXPERTS = (
    "Every expert of a mixture computes all tokens, because an engine's shapes cannot depend on "
    "the routing"
)


@dataclass(frozen=True)
class Place:
    """A node of the traced graph, and where it came from."""

    node: str
    op: str
    module: str
    """The path of the submodule, as in `named_modules()`. The model itself is ''."""
    source: str
    """`file:line`, or '' where the graph does not say."""
    code: str

    def __str__(self) -> str:
        module = f" in module '{self.module}'" if self.module else ""
        source = f" at {self.source}" if self.source else ""
        return f"{self.op} (node '{self.node}'){module}{source}"


@dataclass(frozen=True)
class Unsupported(Place):
    """An operation that does not convert or does not build.

    Attributes:
        node: The node's name in the traced graph.
        op: Its operator, such as "aten.add.Tensor".
        module: The path of its submodule, as in `named_modules()`. The model itself is "".
        source: `file:line` in the model's code, or "" where the graph does not say.
        code: That line of code.
        reason: Why, and what to do about it.
    """

    reason: str


@dataclass(frozen=True)
class Divergence(Place):
    """The first node at which the network and PyTorch disagree.

    Attributes:
        node: The node's name in the traced graph.
        op: Its operator, such as "aten.add.Tensor".
        module: The path of its submodule, as in `named_modules()`. The model itself is "".
        source: `file:line` in the model's code, or "" where the graph does not say.
        code: That line of code.
        max_abs_error: The largest difference in the node's result.
    """

    max_abs_error: float


@dataclass(frozen=True)
class Overflow(Place):
    """The first node whose values are too large for float16.

    Attributes:
        node: The node's name in the traced graph.
        op: Its operator, such as "aten.add.Tensor".
        module: The path of its submodule, as in `named_modules()`. The model itself is "".
        source: `file:line` in the model's code, or "" where the graph does not say.
        code: That line of code.
        peak: The largest magnitude that the node has in float32.
    """

    peak: float


@dataclass(frozen=True)
class Trial:
    """One comparison of the network with PyTorch.

    Attributes:
        sizes: The size of each dynamic axis, by name.
        outcome: "matches" or "differs"; "refused" if the network rejects these sizes and the
            model does not; "skipped" if the model itself fails at them.
        max_abs_error: The largest difference over all outputs, or None if nothing was compared.
        reason: What went wrong, where more is known than the error.
    """

    sizes: dict[str, int]
    outcome: Literal["matches", "differs", "refused", "skipped"]
    max_abs_error: float | None
    reason: str = ""


@dataclass(frozen=True)
class Float32Module:
    """A module in which some operations keep more bits than `precision=` asked for.

    Attributes:
        module: Its path, as in `named_modules()`. The model itself is "".
        op: The operator with the most work among those that were kept.
        reason: Why.
    """

    module: str
    op: str
    reason: str


@dataclass(frozen=True)
class MixedPrecision:
    """What `precision=` chose.

    Attributes:
        precision: "fp16", "bf16", "int8" or "fp8".
        half_share: The share of the multiply-adds of matrix products, convolutions and attention
            that are in half precision, at the sizes of the examples.
        error: The largest error, as a share of that output's largest value. It is that of the
            held-out half of `data`, or without `data` that of the examples.
        max_error: The error that was allowed.
        float32: The modules that were kept in float32, those with the most work first.
        narrow_share: The share of the multiply-adds that are in int8 or FP8.
        half: The modules that were kept in float16 rather than int8 or FP8.
        held_out: The number of inputs on which the choice was confirmed.
        confirmations: How many choices were tried on those inputs. Each that fails is widened.
    """

    precision: str
    half_share: float
    error: float
    max_error: float
    float32: tuple[Float32Module, ...]
    narrow_share: float = 0.0
    half: tuple[Float32Module, ...] = ()
    held_out: int = 0
    confirmations: int = 0

    def __str__(self) -> str:
        shares = f"{self.half_share:.0%} of the multiply-adds"
        if self.precision in ("int8", "fp8"):
            shares = f"{self.narrow_share:.0%} of the multiply-adds and fp16 for "
            shares += f"{self.half_share:.0%}"
        inputs = count(self.held_out, "held-out input") if self.held_out else "the examples"
        tries = f" (choice {self.confirmations} on them)" if self.confirmations > 1 else ""
        lines = [
            f"{self.precision} for {shares}, off by {self.error:.2%} of the peak on {inputs}{tries}"
        ]
        for name, modules in (("float32", self.float32), ("float16", self.half)):
            for kept in modules[:_LISTED]:
                module = f"'{kept.module}'" if kept.module else "the model's own code"
                lines.append(f"  {name} in {module} ({kept.op}): {kept.reason}")
            if len(modules) > _LISTED:
                lines.append(f"  {name} in {count(len(modules) - _LISTED, 'more module')}")
        return "\n".join(lines)


def describe(unsupported: Iterable[Unsupported]) -> str:
    """One indented paragraph for each operation."""
    lines = []
    for item in unsupported:
        lines.append(f"  {item}")
        if item.code:
            lines.append(f"      {item.code}")
        lines.append(f"    {item.reason}")
    return "\n".join(lines)


def summarize(notes: Iterable[str]) -> tuple[str, ...]:
    """Each note once, with the number of times that it was made."""
    return tuple(note if n == 1 else f"{note} ({n} times)" for note, n in Counter(notes).items())


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
