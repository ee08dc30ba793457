"""ONNX Runtime sessions on the CPU, and their timing."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto

from onnx_quant_prep.errors import InputError, ModelRunError, first_line
from onnx_quant_prep.model import Array
from onnx_quant_prep.model.model import Model
from onnx_quant_prep.runtime.mapped import data_file_of, release_pages
from onnx_quant_prep.runtime.memory import free_dropped_models, return_freed_memory
from onnx_quant_prep.runtime.randomness import fix_draws

# ONNX Runtime would report each of a search's hundreds of sessions to Microsoft, and leave files
# in the home and temporary folders. It reads this once, on import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

Values = dict[str, Any]
# With fewer weights than this, starting threads and trimming the heap cost more than they save.
_TINY_BYTES = 2**17
_ACTIVATIONS_PER_INPUT = 4
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_USE_BUFFERS = "session.use_external_initializer_file_buffers_directly"


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Session:
    """Runs a model. A session that is timed is given its `threads`.

    An `arena` keeps buffers between runs, as a deployed model does. That takes memory while the
    session is idle, but less while a whole model runs, since the heap is not cut into pieces.
    """

    def __init__(self, model: Model, *, threads: int | None = None, arena: bool = False) -> None:
        model = fix_draws(model)
        weights = model.weights
        size = sum(array.nbytes for array in weights.values())
        is_tiny = size < _TINY_BYTES
        free_dropped_models(size)
        if not is_tiny:
            return_freed_memory()
        self._arena = arena
        self.threads = threads or (1 if is_tiny else min(available_cores(), 8))
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = self.threads
        options.enable_cpu_mem_arena = arena
        options.enable_mem_pattern = False
        # Many sessions are alive at once, and idle ones must not hold the cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        spinning = "0" if threads is None else "1"
        options.add_session_config_entry("session.intra_op.allow_spinning", spinning)
        proto = model.to_external_proto("weights")
        # ONNX Runtime keeps pointers into these.
        self._buffers = _hand_over(weights, proto, options)
        graph = proto.SerializeToString()
        try:
            self._session = onnxruntime.InferenceSession(
                graph, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise InputError(f"ONNX Runtime cannot load the model: {first_line(error)}.") from error
        return_freed_memory(size)
        self.inputs: list[str] = [value.name for value in self._session.get_inputs()]
        self.output_types: dict[str, str] = {v.name: v.type for v in self._session.get_outputs()}

    def run(self, values: Mapping[str, Any]) -> Values:
        feed = {name: values[name] for name in self.inputs}
        if not self._arena:  # What the last run freed lies in pieces that this one cannot all use.
            size = sum(getattr(value, "nbytes", 0) for value in feed.values())
            return_freed_memory(size * _ACTIVATIONS_PER_INPUT)
        try:
            outputs = self._session.run(None, feed)
        except Exception as error:
            raise ModelRunError(
                f"the model fails on the samples: {first_line(error)}. "
                "Check their shapes and values, and the batch size."
            ) from error
        # ONNX Runtime 1.22 returns an input that is also an output as a view that does not keep
        # its memory alive.
        pairs = zip(self.output_types, outputs, strict=True)
        return {name: feed.get(name, output) for name, output in pairs}


def _hand_over(weights: Mapping[str, Array], proto: ModelProto, options: Any) -> list[Any]:
    """Give ONNX Runtime the weights with as few copies as it allows."""
    if (file := data_file_of(weights)) is not None:
        release_pages(weights)
        options.add_session_config_entry(_DATA_FOLDER, str(file.path.parent))
        _relocate(proto, {name: (file.path.name, offset) for name, offset in file.offsets.items()})
        weights = {name: array for name, array in weights.items() if name not in file.offsets}
    arrays = [np.ascontiguousarray(array) for array in weights.values()]
    if not arrays:
        return []

    # It reads files in memory without a copy, but not beside a real file, and not in release 1.22.
    if file is None and hasattr(options, "add_external_initializers_from_files_in_memory"):
        files = [f"weight{number}" for number in range(len(arrays))]
        buffers = [array.reshape(-1).view(np.uint8) for array in arrays]
        _relocate(proto, {name: (each, 0) for name, each in zip(weights, files, strict=True)})
        options.add_session_config_entry(_USE_BUFFERS, "1")
        options.add_external_initializers_from_files_in_memory(files, buffers, [*map(len, buffers)])
        return buffers
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in arrays]
    options.add_external_initializers(list(weights), values)
    return [*arrays, *values]


def _relocate(proto: ModelProto, places: Mapping[str, tuple[str, int]]) -> None:
    """Give each named weight its file and its offset there."""
    for tensor in proto.graph.initializer:
        if tensor.name in places:
            location, offset, _ = tensor.external_data
            location.value, offset.value = map(str, places[tensor.name])


def _clock(threads: int) -> Callable[[], float]:
    """One thread's CPU time ignores other programs. On Windows it is too coarse."""
    return time.thread_time if threads == 1 and sys.platform != "win32" else time.perf_counter


def time_runs(sessions: Sequence[Session], feed: Mapping[str, Any], budget: float) -> list[float]:
    """Median seconds a run for each session, taken in turns after a warm-up.

    It takes 3 to 25 rounds, as `budget` seconds allow. Short runs are repeated within a round, so
    that the clock's grain does not matter.
    """
    clock = _clock(sessions[0].threads)

    def seconds(session: Session, repeats: int) -> float:
        start = clock()
        for _ in range(repeats):
            session.run(feed)
        return max(clock() - start, 1e-9) / repeats

    warm_up = sum(seconds(session, 1) for session in sessions)
    repeats = max(1, min(5, int(1e-3 / warm_up)))
    rounds = max(3, min(25, int(budget / warm_up / repeats)))
    times = [[seconds(session, repeats) for session in sessions] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]
