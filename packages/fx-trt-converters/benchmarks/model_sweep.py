"""Runs `check` on each public architecture, and writes docs/models.md."""

from __future__ import annotations

import importlib.metadata
import logging
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from architectures import CASES, Case
from records import collect

import fx_trt_converters as fx_trt
from fx_trt_converters.compat.torch_internals import pytree
from fx_trt_converters.program.comparison import compare, default_atol

_LIBRARIES = ("torch", "tensorrt-rtx", "torchvision", "timm", "transformers", "diffusers")
_PAGE = """\
# Models

**{whole} of {total} public architectures ({share:.0%}) convert whole, match PyTorch and build.
Wrong results, at any size that was tried: {wrong}.**

`tools/run bench fx-trt-converters --env vision models` writes this page. Add `--only NAME` to try
one model, or `--results FILE` to be able to stop the run and continue it. These results are for
{versions}.

Each model is its library's own class, with random weights and no wrapper. Most have fewer and
narrower layers than the published ones, which keeps every kind of operation. The sweep calls
`check` with its default options, which compares the smallest sizes, the largest and odd ones
between. The batch varies from 1 to 4 and the length of a text from 1 to 48. Decoders run without
their cache here. Random weights can let the input fade, so that any network would match. A row
therefore counts only if the model's result for another input is ten times outside the tolerance.
Where it is not, the layer scales are first raised, and the batch norms get real statistics.

| Model | Dynamic sizes | Sizes compared | Largest error | Result |
|---|---|---|---|---|
"""


@dataclass
class Result:
    name: str
    status: str
    """whole, partly (the rest stays in PyTorch), refused (a clear error), blind or wrong."""
    dynamic: str
    sizes: int = 0
    error: float = 0
    detail: str = ""


def _with_varied_weights(model: torch.nn.Module) -> torch.nn.Module:
    """Libraries start some layers at 0 or 1, which would hide mistakes in converting them."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.numel() > 1 and tensor.std() == 0:
                tensor.mul_(torch.empty_like(tensor).uniform_(0.8, 1.2))
                tensor.add_(torch.randn_like(tensor), alpha=0 if "running_var" in name else 0.05)
    return model.eval()


def _shuffled(inputs: dict[str, Any]) -> dict[str, Any]:
    def shuffle(x: torch.Tensor) -> torch.Tensor:
        return x.flatten()[torch.randperm(x.numel())].view(x.shape)

    return pytree.tree_map_only(torch.Tensor, shuffle, inputs)


@torch.no_grad()
def _responds(model: torch.nn.Module, inputs: dict[str, Any]) -> bool:
    """Whether the comparison can tell the results for two inputs apart, by a wide margin."""
    first, second = (pytree.tree_leaves(model(**given)) for given in (inputs, _shuffled(inputs)))
    return any(
        not compare(a, b, 1e-3, 10 * default_atol(b)).within_tolerance
        for a, b in zip(first, second, strict=True)
        if torch.is_tensor(a)
    )


@torch.no_grad()
def _normalize(model: torch.nn.Module, inputs: dict[str, Any]) -> None:
    """Give the layer scales and the batch norms values like those after training."""
    for name, parameter in model.named_parameters():
        if "gamma" in name:
            parameter.uniform_(0.5, 1)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        model(**{name: torch.randn(16, *x.shape[1:]) for name, x in inputs.items()})
    model.eval()


def try_model(name: str, case: Case) -> Result:
    names = (getattr(d, "root", d).__name__ for axes in case.axes.values() for d in axes.values())
    dynamic = ", ".join(dict.fromkeys(names))
    shapes = {key: case.axes.get(key) for key in case.inputs} if case.axes else None
    try:
        model = _with_varied_weights(case.model)
        if not _responds(model, case.inputs):
            _normalize(model, case.inputs)
        report = fx_trt.check(model, (), shapes, kwargs=case.inputs)
    except fx_trt.FxTrtError as error:
        return Result(name, "refused", dynamic, detail=str(error))
    status, detail = "whole", ""
    if not report.matches:
        status = "wrong"
        detail = str(report)
    elif not _responds(model, case.inputs):
        status, detail = "blind", "Its result hardly depends on its input."
    elif not report.ok:
        reasons = (f"`{item.op}`: {item.reason}" for item in report.unsupported)
        status = "partly"
        detail = next(reasons, report.build_error or "")
    compared = sum(trial.outcome in ("matches", "differs") for trial in report.sizes)
    return Result(name, status, dynamic, compared, report.max_abs_error, detail)


def sweep(names: Iterable[str]) -> Iterator[Result]:
    logging.getLogger("torch").setLevel(logging.CRITICAL)
    for name in names:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.manual_seed(0)
            result = try_model(name, CASES[name]())
        yield result


def render(results: Sequence[Result]) -> str:
    counts = Counter(result.status for result in results)
    versions = (f"{n} {importlib.metadata.version(n).partition('+')[0]}" for n in _LIBRARIES)
    page = _PAGE.format(
        whole=counts["whole"],
        total=len(results),
        share=counts["whole"] / len(results),
        wrong=counts["wrong"],
        versions=", ".join(versions),
    )
    for result in results:
        # The first sentence, without the path of a file on this machine.
        cause = re.sub(r" at /\S+ \(`.*?`\)", "", result.detail).split("\n")[0].split(". ")[0]
        verdict = f"{result.status.capitalize()}. {cause}".strip(". ").replace("|", "/")
        measured = f"{result.sizes} | {result.error:.0e}" if result.sizes else " | "
        page += f"| `{result.name}` | {result.dynamic or 'none'} | {measured} | {verdict} |\n"
    return page


def main(only: Sequence[str], path: Path | None, page: Path) -> bool:
    """True unless a model is wrong or blind. `page` is written once every model has a result."""
    results = collect(Result, sweep, list(CASES), only, path)
    print("models:", dict(Counter(result.status for result in results)))
    if len(results) == len(CASES):
        page.write_text(render(results), encoding="utf-8")
    return not any(result.status in ("wrong", "blind") for result in results)
