"""Writes docs/operators.md from the results of the operator sweep."""

from __future__ import annotations

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from op_sweep import ATOL, Entry

from fx_trt_converters import library

_INTRODUCTION = """\
# Operators

`tools/run bench fx-trt-converters ops` writes this page, from PyTorch's own operator samples in
float32 ({versions}). Names are those of `op_db`: paths under `torch`,
with a variant after the last dot for some. [Benchmarks](benchmarks.md#operator-sweep) has the
method.

The samples have fixed sizes, and every tensor is an input. To learn about your own model, with its
types and dynamic sizes, run `check`. `fx-trt ops` lists the ATen operators with a converter of
their own; the others here convert through PyTorch's decompositions.
"""
_PARTLY = """\
An empty result needs no layer, so such samples convert for any operator. Where the cause is a
missing converter, random numbers or a shape from data, they may be the only ones that do."""
_LISTS = {
    "full": ("Converts", f"Every sample converts, and matches PyTorch within {ATOL}."),
    "constant": ("Becomes a constant", "These take no tensor, so PyTorch computes them once."),
    "shape only": ("Converts, with no values to compare", "PyTorch leaves their memory unset."),
    "wrong": ("Gives a wrong answer", "These are bugs."),
    "crash": ("Fails without a clear error", "These are bugs."),
}
_CAUSES = {
    "BuildError": "TensorRT cannot build it",
    "PyTorch fails": "PyTorch itself rejects a sample",
    "random numbers|training mode": "It draws random numbers, or is in training mode",
    "depends? on (the values|data)": "A shape or number depends on the data",
    "sparse": "Sparse tensors",
    "complex": "Complex numbers",
    "TensorRT has no torch": "A type that TensorRT lacks",
    "returns no tensor": "It returns no tensor",
    "TraceError": "`torch.export` cannot trace it",
    "no converter": "No converter for it, or for a step of its decomposition",
    "": "An argument that TensorRT cannot honour",
}


def cause_of(entry: Entry) -> str:
    return next(cause for pattern, cause in _CAUSES.items() if re.search(pattern, entry.detail))


def _names(entries: Iterable[Entry]) -> str:
    names = sorted((entry.name for entry in entries), key=str.lower)
    return textwrap.fill(", ".join(f"`{name}`" for name in names), 100, break_long_words=False)


def render(entries: Sequence[Entry], known: Iterable[str] = ()) -> str:
    """Names in `known` that have no entry are listed as not swept."""
    by_status: dict[str, list[Entry]] = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: entry.name.lower()):
        by_status[entry.status].append(entry)
    versions = f"torch {torch.__version__.partition('+')[0]}, {library.version()}"
    parts = [_INTRODUCTION.format(versions=versions).rstrip()]
    for status, (title, meaning) in _LISTS.items():
        if found := by_status[status]:
            parts += [f"## {title} ({len(found)})", meaning, _names(found)]

    rows = ["| Entry | Samples that convert and match | Why the first refusal |", "|---|---|---|"]
    for entry in by_status["partial"]:
        total = sum(entry.outcomes.values())
        share = f"{total - entry.outcomes['refused']} of {total}"
        rows.append(f"| `{entry.name}` | {share} | {cause_of(entry)} |")
    parts += [f"## Some samples convert ({len(by_status['partial'])})", _PARTLY, "\n".join(rows)]

    parts += [f"## Refused ({len(by_status['refused'])})"]
    for cause in _CAUSES.values():
        if found := [entry for entry in by_status["refused"] if cause_of(entry) == cause]:
            parts += [f"### {cause} ({len(found)})", _names(found)]
    untried = by_status["no float32 samples"]
    parts += [f"## Not tried: no float32 samples on the CPU ({len(untried)})", _names(untried)]
    if rest := set(known) - {entry.name for entry in entries}:
        parts += [f"## Not swept ({len(rest)})", _names(map(Entry, rest))]
    return "\n\n".join(parts) + "\n"
