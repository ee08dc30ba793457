"""From a model to a serialized engine: this package beside `torch.onnx.export` and `OnnxParser`.

Every route starts from the same module, has the same dynamic axes, and ends in the same call of the
same builder on a strongly typed network.
"""

from __future__ import annotations

import gc
import json
import logging
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch.export import Dim

import fx_trt_converters as fx_trt
from fx_trt_converters.compat import library
from fx_trt_converters.compat.library import trt

Build = Callable[[], Any]


@dataclass
class Case:
    model: torch.nn.Module
    inputs: tuple[torch.Tensor, ...]
    limits: dict[int, int]
    """For each dynamic axis of all inputs, its greatest size."""

    @property
    def dynamic_shapes(self) -> Any:
        axes = {axis: Dim(f"axis{axis}", min=1, max=high) for axis, high in self.limits.items()}
        return ((axes,) * len(self.inputs),)


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs)[0]


def resnet() -> Case:
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
    return Case(FirstOutput(model).eval(), (torch.randn(2, 3, 224, 224),), {0: 16})


def distilbert() -> Case:
    model = hf.DistilBertModel(hf.DistilBertConfig())
    ids = torch.randint(1000, (2, 128))
    mask = torch.ones(2, 128, dtype=torch.int64)
    mask[0, 100:] = 0
    return Case(FirstOutput(model).eval(), (ids, mask), {0: 16, 1: 512})


def ours(case: Case) -> Build:
    return fx_trt.convert(case.model, case.inputs, case.dynamic_shapes).build


def through_onnx(case: Case, dynamo: bool) -> Build:
    names = [f"input_{index}" for index in range(len(case.inputs))]
    if dynamo:
        options = {"dynamic_shapes": case.dynamic_shapes}
    else:
        options = {"dynamic_axes": {name: {a: f"axis{a}" for a in case.limits} for name in names}}
    builder = trt.Builder(library.logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.logger())
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.onnx"
        torch.onnx.export(
            case.model,
            case.inputs,
            path,
            input_names=names,
            dynamo=dynamo,
            verbose=False,
            **options,
        )
        if not parser.parse_from_file(path):
            raise RuntimeError(f"OnnxParser failed: {parser.get_error(0)}")

    def build(_owner_of_the_weights: object = parser) -> Any:
        config = builder.create_builder_config()
        profile = builder.create_optimization_profile()
        for name, example in zip(names, case.inputs, strict=True):
            low = [1 if axis in case.limits else n for axis, n in enumerate(example.shape)]
            high = [case.limits.get(axis, n) for axis, n in enumerate(example.shape)]
            profile.set_shape(name, low, example.shape, high)
        config.add_optimization_profile(profile)
        engine = builder.build_serialized_network(network, config)
        if engine is None:
            raise RuntimeError(f"The build failed: {library.take_errors()}")
        return engine

    return build


MODELS = {"ResNet-50": resnet, "DistilBERT": distilbert}
OURS = "fx-trt-converters"
ROUTES: dict[str, Callable[[Case], Build]] = {
    OURS: ours,
    "ONNX": partial(through_onnx, dynamo=True),
    "ONNX, dynamo=False": partial(through_onnx, dynamo=False),
}


def timed(route: str, case: Case) -> tuple[float, float]:
    """Seconds until there is a network, and until there is an engine."""
    gc.collect()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        start = time.perf_counter()
        build = ROUTES[route](case)
        converted = time.perf_counter()
        build()
        return converted - start, time.perf_counter() - start


def speed(rounds: int) -> None:
    print("| Model | Route | To a network | To an engine | Times ours (range) |")
    print("|---|---|---|---|---|")
    for name, make in MODELS.items():
        case = make()
        # The first round is the warm-up.
        results = [{route: timed(route, case) for route in ROUTES} for _ in range(rounds + 1)][1:]
        for route in ROUTES:
            network, engine = (statistics.median(r[route][i] for r in results) for i in (0, 1))
            ratios = [r[route][1] / r[OURS][1] for r in results]
            ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            ratio = "" if route == OURS else ratio
            print(f"| {name} | {route} | {network:.2f} s | {engine:.2f} s | {ratio} |", flush=True)


def memory() -> None:
    """Each route runs once, in a process of its own."""
    print("| Model | Route | With the model loaded | Peak |")
    print("|---|---|---|---|")
    for name in MODELS:
        for route in ROUTES:
            printed = subprocess.check_output([sys.executable, __file__, name, route], text=True)
            loaded, peak = json.loads(printed.splitlines()[-1])
            print(f"| {name} | {route} | {loaded:,} MiB | {peak:,} MiB |", flush=True)


def _peak_mib() -> int:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


if __name__ == "__main__":
    chosen = MODELS[sys.argv[1]]()
    before = _peak_mib()
    timed(sys.argv[2], chosen)
    print(json.dumps([before, _peak_mib()]))
