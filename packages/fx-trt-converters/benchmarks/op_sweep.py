"""Converts PyTorch's own operator samples (`op_db`) in float32 and compares the results.

Every tensor of a sample becomes an input of the network, so nothing is folded away, and every
other argument stays as the sample has it.
"""

from __future__ import annotations

import logging
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from records import collect
from torch.utils import _pytree as pytree

import fx_trt_converters as fx_trt

RTOL = ATOL = 1e-4
GROUP = 16
MAX_REFUSALS = 2
"""After so many refused samples, the rest of an entry is skipped."""
# Their results are uninitialised memory, so only types and shapes can be compared.
UNDEFINED = {"empty", "empty_like", "empty_strided", "empty_permuted"}
UNDEFINED |= {"new_empty", "new_empty_strided"}


@dataclass
class Entry:
    name: str
    outcomes: dict[str, int] = field(default_factory=dict)
    """Samples by outcome: match, constant (a match with no tensor input), refused, wrong, crash."""
    detail: str = ""

    @property
    def status(self) -> str:
        kinds = set(self.outcomes)
        if kinds & {"wrong", "crash"}:
            return "wrong" if "wrong" in kinds else "crash"
        if not kinds:
            return "no float32 samples"
        if "refused" in kinds:
            return "refused"
        if self.name in UNDEFINED:
            return "shape only"
        return "full" if "match" in kinds else "constant"


def entries() -> dict[str, Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    return {".".join(filter(None, [op.name, op.variant_test_name])): op for op in op_db}


class Call(torch.nn.Module):
    def __init__(self, function: Any, arguments: Any) -> None:
        super().__init__()
        leaves, self.tree = pytree.tree_flatten(arguments, lambda x: isinstance(x, torch.Size))
        self.slots = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self.fixed = [None if i in self.slots else leaf for i, leaf in enumerate(leaves)]
        self.function = lambda *args, **kwargs: function(*args, **kwargs)
        self.examples = lambda: tuple(leaves[i].detach().clone() for i in self.slots)

    def forward(self, *tensors: torch.Tensor) -> Any:
        leaves = list(self.fixed)
        for slot, tensor in zip(self.slots, tensors, strict=True):
            leaves[slot] = tensor
        first, args, kwargs = pytree.tree_unflatten(leaves, self.tree)
        return self.function(first, *args, **kwargs)


class Calls(torch.nn.Module):
    """Several samples side by side. One export of them all is much quicker than one of each."""

    def __init__(self, calls: Sequence[Call]) -> None:
        super().__init__()
        self.calls = torch.nn.ModuleList(calls)

    def examples(self) -> tuple[Any, ...]:
        return tuple(call.examples() for call in self.calls)

    def forward(self, *groups: tuple[torch.Tensor, ...]) -> list[Any]:
        return [call(*tensors) for call, tensors in zip(self.calls, groups, strict=True)]


def try_samples(
    name: str, op: Any, samples: list[Any], built: set[int]
) -> Iterator[tuple[str, str]]:
    """The outcome of each sample. A group that does not match as a whole is tried one by one."""
    for first in range(0, len(samples), GROUP):
        group = samples[first : first + GROUP]
        calls = [Call(op.op, (sample.input, sample.args, sample.kwargs)) for sample in group]
        build = not built.isdisjoint(range(first, first + GROUP))
        together = len(calls) > 1 and try_call(name, Calls(calls), build)[0] == "match"
        for sample, call in zip(group, calls, strict=True):
            outcome, detail = ("match", "") if together else try_call(name, call, build)
            if outcome == "wrong":
                detail += f" on {sample.summary()}"
            yield "constant" if outcome == "match" and not call.slots else outcome, detail


def try_call(name: str, call: Call | Calls, build: bool) -> tuple[str, str]:
    try:
        expected = call(*call.examples())
    except Exception as error:
        return "refused", f"PyTorch fails on the sample: {error}"
    try:
        network = fx_trt.convert(call, call.examples(), verify=name not in UNDEFINED)
        if build:
            network.build()
    except fx_trt.MismatchError as error:
        return "wrong", " ".join(str(error).split())
    except fx_trt.UnsupportedError as error:
        return "refused", error.unsupported[0].reason
    except (fx_trt.TraceError, fx_trt.BuildError) as error:
        return "refused", f"{type(error).__name__}: {error}"
    except Exception as error:
        return "crash", f"{type(error).__name__}: {error}"
    try:
        actual = network.evaluate(*call.examples())
        if name in UNDEFINED:
            actual, expected = pytree.tree_map(torch.zeros_like, (actual, expected))
        pair = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
        torch.testing.assert_close(*pair, rtol=RTOL, atol=ATOL, equal_nan=True)
    except Exception as error:
        return "wrong", " ".join(str(error).split())
    return "match", ""


def sweep(names: Iterable[str], limit: int | None = None, builds: int = 1) -> Iterator[Entry]:
    """`limit` tries that many samples of each entry, evenly spaced. `builds` of them are built."""
    known = entries()
    logging.getLogger("torch").setLevel(logging.CRITICAL)
    for name in names:
        op = known[name]
        entry = Entry(name)
        outcomes = Counter[str]()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.manual_seed(0)
            usable = torch.float32 in op.supported_dtypes("cpu")
            samples = list(op.sample_inputs_func(op, "cpu", torch.float32, False)) if usable else []
            samples = _spaced(samples, limit)
            built = set(_spaced(list(range(len(samples))), builds))
            for outcome, detail in try_samples(name, op, samples, built):
                outcomes[outcome] += 1
                if detail and (
                    not entry.detail or (outcome != "refused" and outcomes[outcome] == 1)
                ):
                    entry.detail = detail
                if outcomes["refused"] == MAX_REFUSALS:
                    break
        entry.outcomes = dict(outcomes)
        yield entry


def _spaced(items: list[Any], count: int | None) -> list[Any]:
    if count is None or len(items) <= count:
        return items
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def main(only: Sequence[str], builds: int, path: Path | None) -> list[Entry]:
    torch.set_num_threads(1)
    done = collect(Entry, lambda names: sweep(names, None, builds), list(entries()), only, path)
    print("entries:", dict(Counter(entry.status for entry in done)))
    return done
