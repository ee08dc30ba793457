"""Proves the CPU evaluator without our converters.

NVIDIA's `OnnxParser` builds a network from each node test case of the `onnx` package. The evaluator
computes it, and the result is compared with the case's expected outputs.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import tensorrt_rtx as trt
import torch

from fx_trt_converters import library, reference


def cases() -> list[Any]:
    from onnx.backend.test.case.node import collect_testcases

    np.random.seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(collect_testcases(None))


def _array(value: Any) -> np.ndarray:
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def try_case(case: Any) -> tuple[str, str]:
    builder = trt.Builder(library.logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.logger())
    if not parser.parse(case.model.SerializeToString()):
        return "not parsed", ""
    graph = case.model.graph
    declared = {network.get_input(i).name: network.get_input(i) for i in range(network.num_inputs)}
    try:
        for inputs, outputs in case.data_sets:
            feed = {i.name: _array(x) for i, x in zip(graph.input, inputs, strict=True)}
            # The parser narrows float64 to float32.
            feed = {
                n: x.astype(np.float32) if x.dtype == np.float64 else x for n, x in feed.items()
            }
            results = reference.evaluate(network, {name: feed[name] for name in declared})
            for output, expected in zip(graph.output, outputs, strict=True):
                _compare(results[output.name], _array(expected), case)
    except NotImplementedError as error:
        return "not implemented", str(error)
    except Exception as error:
        return "mismatch", f"{type(error).__name__}: {' '.join(str(error).split())}"
    return "match", ""


def _compare(actual: torch.Tensor, expected: np.ndarray, case: Any) -> None:
    assert tuple(actual.shape) == expected.shape, f"shape {actual.shape}, not {expected.shape}"
    if not actual.is_floating_point():
        np.testing.assert_array_equal(actual.numpy(), expected)
        return
    # The case's own tolerance, widened to two rounding steps of the output's type.
    step = 2 * torch.finfo(actual.dtype).eps
    rtol, atol = max(case.rtol, step), max(case.atol, step)
    np.testing.assert_allclose(actual.double().numpy(), expected.astype(np.float64), rtol, atol)


def run() -> Iterator[tuple[str, str, str]]:
    for case in cases():
        yield case.name, *try_case(case)


def main() -> None:
    totals = Counter[str]()
    for name, outcome, detail in run():
        totals[outcome] += 1
        if detail:
            print(outcome, name, detail[:250], flush=True)
    print(dict(totals))
