"""Tests the CPU evaluator without our converters.

NVIDIA's `OnnxParser` builds a network from each node test case of the `onnx` package. The evaluator
computes it, and the result is compared with the case's expected outputs.
"""

from __future__ import annotations

import re
import warnings
from collections import Counter
from typing import Any

import numpy as np
import onnx
import tensorrt_rtx as trt
import torch

from fx_trt_converters import reference
from fx_trt_converters.compat import library

# The cause of each mismatch, which shows in the layers that the parser made.
EXPLAINED = {
    r"triu(_(neg|pos|square|square_neg|one_row|out_pos|out_neg_out))?": (
        "The parser takes a missing `upper` for 0, not 1. With the attribute set, they match."
    ),
    r"attention_4d_(gqa_)?causal_nonpad_\w+": "No layer reads the input `nonpad_kv_seqlen`.",
    r"attention_(local|bidirectional)_window": "The parser drops the window: there is no mask.",
    r"attention_23_boolmask_fullymasked_row_nan_robustness": (
        "The softmax of a wholly masked row is NaN, and the parser adds nothing to make it 0."
    ),
    r"hammingwindow(_symmetric|_alpha_beta)?": (
        "The parser always uses the coefficient 25/46, where the cases have 0.54 or 0.5."
    ),
    r"globallppool_(1d_p3|3d)": "The parser takes no absolute value before an odd power.",
    r"logsoftmax_(tied_maxima|large_finite_gap)": (
        "The parser takes the logarithm of a softmax layer, which underflows."
    ),
    r"averagepool_2d_ceil_last_window_starts_on_pad|maxpool_2d_ceil_output_size_reduce_by_one": (
        "ONNX drops a last window that starts in the padding. TensorRT's own shapes keep it."
    ),
    r"mvn_epsilon": "The parser uses 1e-9, whatever `epsilon` says.",
    r"negative_pad_wrap": "The parser wraps the whole axis, where ONNX crops it first.",
    r"spacetodepth_crd_mode_example": "The parser ignores `mode`.",
    r"(gru|lstm|simple_rnn)_batchwise": "The parser ignores `layout`, and loops over the batch.",
    r"cast(like)?_no_saturate_\w+": "The parser ignores `saturate`.",
    r"nonmaxsuppression_two_classes": "TensorRT orders boxes by score, and ONNX by class first.",
}


def explanation(name: str) -> str | None:
    return next(
        (why for key, why in EXPLAINED.items() if re.fullmatch(f"test_({key})", name)), None
    )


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
    # In the graph's order, but not always under its names: the parser renames a loop's inputs.
    declared = [network.get_input(i).name for i in range(network.num_inputs)]
    try:
        for inputs, outputs in case.data_sets:
            # The parser narrows float64 to float32.
            feed = [x.astype("float32") if x.dtype == "float64" else x for x in map(_array, inputs)]
            results = reference.evaluate(network, dict(zip(declared, feed, strict=True)))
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
        np.testing.assert_array_equal(actual.numpy(), expected.astype(actual.numpy().dtype))
        return
    # The case's own tolerance, widened to two rounding steps of the output's type.
    step = 2 * torch.finfo(actual.dtype).eps if actual.itemsize > 1 else 0  # FP8 must be exact.
    rtol, atol = max(case.rtol, step), max(case.atol, step)
    np.testing.assert_allclose(actual.double().numpy(), expected.astype(np.float64), rtol, atol)


def main() -> bool:
    """Print the totals and the reasons. True if every mismatch is explained."""
    totals, reasons = Counter[str](), Counter[str]()
    for case in cases():
        outcome, detail = try_case(case)
        if outcome == "not implemented":
            reasons[f"{outcome}: " + detail.split(" '")[0]] += 1  # Without the layer's name.
        elif outcome == "mismatch":
            why = explanation(case.name)
            outcome = "explained mismatch" if why else outcome
            reasons[f"{outcome}: {why or f'{case.name}: {detail[:250]}'}"] += 1
        totals[outcome] += 1
    for reason, number in sorted(reasons.items()):
        print(f"{number:4} {reason}")
    print("ONNX node cases:", dict(totals))
    return "mismatch" not in totals
