"""Compares the network that NVIDIA's parser made with ONNX Runtime."""

from __future__ import annotations

import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx
import onnxruntime
import torch

from ..compat.library import TORCH_TYPES
from ..errors import InputError
from ..findings import Divergence, Trial
from ..program.comparison import Difference, compare, default_atol, default_rtol
from ..program.eager import repeatable
from ..program.profile import Point
from ..program.signature import check_tensors
from ..reference.reading import read
from ..reference.running import run
from ..verification.judging import INT8_OF_PEAK, OF_PEAK
from ..verification.outcome import TF32_OF_PEAK, Outcome
from ..verification.sizes import distinct, smallest_sizes, spread
from .memory import Memory

if TYPE_CHECKING:
    from .model import OnnxModel

Tensors = dict[str, torch.Tensor]

_NUDGE = 1e-5
"""A change of the inputs that is a little larger than the rounding errors of float32."""
_MOST_TIES = 0.01
"""The share of an output's elements that may depend on rounding."""


class OnnxVerdict:
    def __init__(
        self, model: OnnxModel, tf32: bool | None, rtol: float | None, atol: float | None
    ) -> None:
        self._model = model
        self._outcome = Outcome.start("ONNX Runtime", tf32)
        self._session = _session(model.proto, model.path)
        self._plan = read(model.assembly.net.definition)
        self._atol = atol
        # ONNX Runtime computes half precision in float32, and both sides round Q/DQ on their own.
        shares = [OF_PEAK.get(TORCH_TYPES.get(name, torch.float32), 0) for name in model.types]
        if any(node.op_type == "QuantizeLinear" for node in model.proto.graph.node):
            shares.append(INT8_OF_PEAK)
        self._lossy = any(shares)
        self._rtol = max([default_rtol([]), *shares]) if rtol is None else rtol

    def run(self, memory_limit: int | None) -> Outcome:
        model, outcome = self._model, self._outcome
        usual = model.profile.at(1)
        with repeatable():
            outcome.trials += [self._on_real(call) for call in model.examples]
            outcome.add_data([self._on_real(call) for call in model.data])
            points = [] if outcome.trials else [usual]
            if memory_limit is None:
                points += smallest_sizes(model.profile)
            else:
                wanted, notes = spread(
                    model.profile, Memory(model.profile, self._tensor_bytes).at, memory_limit
                )
                points += [point for _, point in wanted]
                outcome.notes += notes
            for point in distinct(points):
                outcome.trials.append(self._at(point))
        if all(trial.outcome == "skipped" for trial in outcome.trials):
            raise InputError(
                "ONNX Runtime gives no finite result on generated inputs, so give real ones with "
                f"`--data`, or other sizes with `--axis`. {outcome.trials[0].reason}"
            )
        return outcome

    def _on_real(self, call: list[torch.Tensor]) -> Trial:
        sizes = check_tensors(self._model.assembly.inputs, call)
        feed = self._feed(call)
        return self._compare(sizes, feed, _run(self._session, feed), with_tf32=True)

    def _at(self, point: Point) -> Trial:
        reason = ""
        for call in self._model.inputs_at(point):
            feed = self._feed(call)
            try:
                expected = _run(self._session, feed)
            except InputError as error:
                reason = f"The model itself fails: {error}"
                continue
            if not any(result.isnan().any() for result in expected.values()):
                is_first = all(trial.outcome == "skipped" for trial in self._outcome.trials)
                return self._compare(point, feed, expected, with_tf32=is_first)
            reason = "The model itself gives NaN."
        return Trial(point, "skipped", None, reason)

    def _feed(self, call: list[torch.Tensor]) -> Tensors:
        return {spec.name: x for spec, x in zip(self._model.assembly.inputs, call, strict=True)}

    def _compare(self, sizes: Point, feed: Tensors, expected: Tensors, with_tf32: bool) -> Trial:
        try:
            actual = run(self._plan, feed)
        except InputError as error:
            return Trial(sizes, "differs", math.inf, f"The network fails: {error}")
        error_size, matches = self._judge(actual, expected, feed, tf32=False)
        if not matches:
            self._outcome.divergence = self._outcome.divergence or self._first_divergence(feed)
            return Trial(sizes, "differs", error_size)
        if all(result.numel() and result.isnan().all() for result in expected.values()):
            return Trial(sizes, "differs", error_size, "Every result is NaN, which proves nothing.")
        trial = Trial(sizes, "matches", error_size)
        if not with_tf32 or not self._outcome.tf32:
            return trial
        rounded = run(self._plan, feed, tf32=True)
        return self._outcome.with_tf32(trial, *self._judge(rounded, expected, feed, tf32=True))

    def _differ(self, actual: torch.Tensor, expected: torch.Tensor, tf32: bool) -> Difference:
        atol = default_atol(expected) if self._atol is None else self._atol
        rtol = max(self._rtol, TF32_OF_PEAK) if tf32 else self._rtol
        return compare(actual, expected, rtol, atol, self._lossy or tf32)

    def _judge(
        self, actual: Tensors, expected: Tensors, feed: Tensors, tf32: bool
    ) -> tuple[float, bool]:
        found = {name: self._differ(actual[name], expected[name], tf32) for name in actual}
        if wrong := [name for name in found if not found[name].within_tolerance]:
            nudged = self._nudged_results(feed)
            for name in wrong:
                others = [results[name] for results in nudged]
                settled = _with_ties_settled(actual[name], expected[name], others)
                found[name] = self._differ(actual[name], settled, tf32)
        differences = found.values()
        error = max(difference.max_abs_error for difference in differences)
        return error, all(difference.within_tolerance for difference in differences)

    def _nudged_results(self, feed: Tensors) -> list[Tensors]:
        generator = torch.Generator().manual_seed(0)
        floats = {name: x for name, x in feed.items() if x.is_floating_point()}
        results = []
        for _ in range(3 if floats else 0):
            steps = {
                n: x * _NUDGE * torch.randn(x.shape, generator=generator) for n, x in floats.items()
            }
            for sign in (1, -1):
                moved = {n: (x + sign * steps[n]).to(x.dtype) for n, x in floats.items()}
                with suppress(InputError):
                    results.append(_run(self._session, feed | moved))
        return results

    def _tensor_bytes(self, point: Point) -> dict[str, int]:
        """The size of every tensor of the network. Empty if it does not run at these sizes."""
        sizes: dict[str, int] = {}
        for call in self._model.inputs_at(point):
            with suppress(InputError):
                run(self._plan, self._feed(call), lambda n, x: sizes.update({n: 4 * x.numel()}))
                return sizes
        return {}

    def _first_divergence(self, feed: Tensors) -> Divergence | None:
        """The parser keeps the names of the file's tensors, so each can be compared."""
        actual: Tensors = {}
        run(self._plan, feed, actual.__setitem__)
        proto = onnx.ModelProto()
        proto.CopyFrom(self._model.proto)
        known = {value.name for value in proto.graph.output}
        for node in proto.graph.node:
            for name in set(node.output) & actual.keys() - known:
                proto.graph.output.add(name=name)
        with suppress(InputError):
            expected = _run(_session(proto, self._model.path), feed)
            for node in proto.graph.node:
                for name in (name for name in node.output if name in actual):
                    difference = self._differ(actual[name], expected[name], False)
                    if not difference.within_tolerance:
                        error = difference.max_abs_error
                        return Divergence(node.name, node.op_type, "", "", "", error)
        return None


def _with_ties_settled(
    actual: torch.Tensor, expected: torch.Tensor, nudged: list[torch.Tensor]
) -> torch.Tensor:
    """`expected`, with the network's elements wherever slightly changed inputs give those too."""
    if not nudged or any(other.shape != expected.shape for other in (actual, *nudged)):
        return expected
    results = torch.stack([expected, *nudged])
    if expected.is_floating_point():
        is_possible = (results.amin(0) <= actual) & (actual <= results.amax(0))
    else:
        is_possible = (results == actual).any(0)
        if (is_possible & (actual != expected)).sum() > max(2, _MOST_TIES * actual.numel()):
            return expected
    return torch.where(is_possible, actual.to(expected.dtype), expected)


def _session(proto: onnx.ModelProto, path: str) -> Any:
    options = onnxruntime.SessionOptions()
    # Its fused integer kernels saturate on some CPUs, where the operators as written do not.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    folder = str(Path(path).resolve().parent)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    try:
        return onnxruntime.InferenceSession(
            proto.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
    except Exception as error:
        raise InputError(
            f"ONNX Runtime cannot load {path}, so there is nothing to compare with: {error} "
            "`--no-verify` or `verify=False` builds it unchecked."
        ) from None


def _run(session: Any, feed: Tensors) -> Tensors:
    names = [output.name for output in session.get_outputs()]
    try:
        results = session.run(None, {name: x.numpy() for name, x in feed.items()})
        return {name: torch.tensor(result) for name, result in zip(names, results, strict=True)}
    except Exception as error:
        raise InputError(f"ONNX Runtime fails: {' '.join(str(error).split())}") from None
