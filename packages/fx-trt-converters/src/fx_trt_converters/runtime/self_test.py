"""A generated input of an engine and the evaluator's result for it, as plain data for JSON.

An input is a short pattern that repeats to fill its shape. Of an output, only evenly spaced
elements are kept. So a test stays small, and holds nothing of the user's data.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import torch

from ..compat.float32 import full_float32
from ..errors import EngineError, InputError
from ..program.comparison import peak_of
from ..program.signature import TensorInput
from ..reference.plan import Plan
from ..reference.running import run

SelfTest: TypeAlias = dict[str, Any]
Tensors: TypeAlias = dict[str, torch.Tensor]

_PERIOD = 251
"""A prime, so that rows of the usual widths differ from each other."""
_SAMPLES = 512
_GROSS = 0.25
"""An element is grossly wrong if it is off by this share of a typical one."""
_STEADY = _GROSS / 5


def make_self_tests(plan: Plan, profiles: Sequence[Sequence[TensorInput]]) -> list[SelfTest]:
    """A test at the optimum of each profile for which some generated input is valid."""
    tests = []
    for index, specs in enumerate(profiles):
        for inputs in _candidates(specs):
            with suppress(InputError):
                if outputs := _samples(plan, inputs_of(inputs)):
                    tests.append({"profile": index, "inputs": inputs, "outputs": outputs})
                    break
    return tests


def require_well_formed(test: Any) -> None:
    """Raise `ValueError`, `TypeError` or `KeyError` for a test that is damaged."""
    counts = [test["profile"]]
    for entry in test["inputs"].values():
        counts += entry["shape"]
        if not isinstance(vars(torch)[entry["dtype"]], torch.dtype) or not [
            *map(float, entry["pattern"])
        ]:
            raise ValueError
    for entry in test["outputs"].values():
        sampled = range(0, math.prod(entry["shape"]), entry["step"])
        if len([float(value or 0) for value in entry["values"]]) != len(sampled):
            raise ValueError
    if not test["outputs"] or not all(type(count) is int and count >= 0 for count in counts):
        raise ValueError


def inputs_of(patterns: Mapping[str, Any]) -> Tensors:
    tensors = {}
    for name, entry in patterns.items():
        pattern = torch.tensor(entry["pattern"]).to(vars(torch)[entry["dtype"]])
        count = math.prod(entry["shape"])
        tensors[name] = pattern.repeat(count // len(pattern) + 1)[:count].reshape(entry["shape"])
    return tensors


def run_self_test(test: SelfTest, engine: Callable[[Tensors], Tensors]) -> None:
    """Raise if `engine` gives other shapes, or is far off in more than half of an output."""
    results = engine(inputs_of(test["inputs"]))
    for name, entry in test["outputs"].items():
        result = results[name]
        if list(result.shape) != entry["shape"]:
            problem = f"has the shape {list(result.shape)}, not {entry['shape']}"
        else:
            expected = torch.tensor([math.nan if v is None else v for v in entry["values"]])
            actual = _every(entry["step"], result)
            # Zeros are left out, or an engine that writes nothing would pass behind a ReLU.
            telling = expected.isfinite() & ((expected != 0) | (actual != 0))
            wrong = telling & ~_is_near(actual, expected, _GROSS, result.is_floating_point())
            if 2 * wrong.sum() <= telling.sum():
                continue
            problem = f"is far off in {int(wrong.sum())} of {int(telling.sum())} sampled elements"
        raise EngineError(
            f"The engine fails its self-test on this GPU: output '{name}' {problem}, against the "
            "CPU evaluator's result for a generated input. Do not serve it. Try float32, "
            "`tf32=False`, or another driver or TensorRT version."
        )


def _candidates(specs: Sequence[TensorInput]) -> Iterator[dict[str, Any]]:
    """Inputs to try in turn. Later ones suit models that need valid indices or positive floats."""
    generator = torch.Generator().manual_seed(0)
    for lowest_float, integers in ((-1, (0, 1, 1)), (0.125, (1,)), (0.125, (0,))):
        inputs = {}
        for spec in specs:
            steps = torch.randint(0, 256, (_PERIOD,), generator=generator).tolist()
            if spec.dtype.is_floating_point:
                pattern = [lowest_float + step / 128 for step in steps]
            elif spec.dtype == torch.uint8 and len(integers) > 1:
                pattern = steps
            else:
                pattern = [integers[step % len(integers)] for step in steps]
            shape = [extent.optimum for extent in spec.extents]
            inputs[spec.name] = {
                "dtype": str(spec.dtype).removeprefix("torch."),
                "shape": shape,
                "pattern": pattern[: max(math.prod(shape), 1)],
            }
        yield inputs


def _samples(plan: Plan, inputs: Tensors) -> dict[str, Any]:
    """Elements that rounding can move, as it does a choice among equal scores, become None."""
    generator = torch.Generator().manual_seed(0)

    def nudged(x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point():
            return x
        return (x * (1 + 2e-3 * torch.randn(x.shape, generator=generator))).to(x.dtype)

    with full_float32():
        results = run(plan, inputs)
        others = run(plan, {name: nudged(x) for name, x in inputs.items()}, tf32=True)
    samples = {}
    for name, result in results.items():
        count = result.numel()
        if count == 0 or result.shape != others[name].shape:
            continue
        # A step that shares no factor with the shape visits every column.
        step = next(n for n in itertools.count(-(-count // _SAMPLES)) if math.gcd(n, count) == 1)
        values = _every(step, result)
        is_float = result.is_floating_point()
        steady = values.isfinite() & _is_near(_every(step, others[name]), values, _STEADY, is_float)
        if 2 * steady.sum() > len(values):
            pairs = zip(values.tolist(), steady.tolist(), strict=True)
            kept = [float(f"{value:.9g}") if keep else None for value, keep in pairs]
            samples[name] = {"shape": list(result.shape), "step": step, "values": kept}
    return samples


def _every(step: int, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten()[::step].cpu().float()


def _is_near(actual: torch.Tensor, expected: torch.Tensor, share: float, is_float: bool) -> Any:
    if not is_float:
        return actual == expected
    size = expected.abs()
    ordinary = size[(size > 0) & (size <= peak_of(expected))]
    typical = float(ordinary.median()) if len(ordinary) else 1e-6
    return (actual - expected).abs() <= share * size.clamp(min=typical)
