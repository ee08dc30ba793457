"""One grid for all the Convs that read a residual stream, so that its sums can be integer ones."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from onnx_quant_prep.calibrate.smoothing import smoothing_factors, summarize
from onnx_quant_prep.calibrate.statistics import Calibration
from onnx_quant_prep.rewrite.scheme import Plan
from onnx_quant_prep.rewrite.streams import Block, streams_of

# Rounding errors stay in the stream, so the smoothing favours it over the weights.
_ALPHA = 0.8


def with_integer_sums(plan: Plan, blocks: Iterable[Block], calibration: Calibration) -> Plan:
    plan = dict(plan)
    for stream in streams_of(blocks):
        readers = list(dict.fromkeys(node for block in stream for node in block.readers))
        seen = [calibration.inputs[node.name] for node in readers]
        lows = [each.low * each.headroom for each in seen]
        highs = [each.static_high for each in seen]
        peaks = [each.static_peak for each in seen]
        # Two Convs may cancel each other, so each can be far larger than their sum.
        for block in (each for each in stream if len(each.writers) > 1):
            for term in (calibration.outputs[node.name] for node in block.writers):
                highs.append(term.high * term.headroom)
                peaks.append(highs[-1])
                if not block.sum.rectified:
                    lows.append(term.low * term.headroom)
                    peaks.append(-lows[-1])
        weight = np.max([summarize(node)[0] for node in readers], axis=0)
        divisor = smoothing_factors(_ALPHA, np.max(peaks, axis=0).astype(np.float64), weight)
        bounds = float(np.min(lows / divisor)), float(np.max(highs / divisor))
        for name in (node.name for node in readers):
            plan[name] = replace(plan[name], alpha=_ALPHA, divisor=divisor, input_range=bounds)
        for name in (node.name for block in stream for node in block.writers):
            plan[name] = replace(plan[name], integer_sum=True)
    return plan
