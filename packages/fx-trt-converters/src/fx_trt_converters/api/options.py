"""The options that `convert`, `check` and `compile` share, and the steps that all three take."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import torch
from torch.export import ExportedProgram

from ..capture.naming import Names
from ..capture.small_sizes import leave_out_small_sizes
from ..capture.tracing import trace
from ..compat import autocast, gpus, library
from ..compat.torch_internals import keeping_small_sizes
from ..errors import DataDependentError, InputError, TraceError, UnknownLayerError
from ..lowering.building import Target
from ..lowering.partition import Partition
from ..lowering.scheduling import notes_of
from ..precision import Request, lower_precision
from ..program.data import read_calls
from ..verification.outcome import Outcome
from ..verification.sizes import risky_sizes
from ..verification.verdict import Conversion, Verdict
from .parts import advice_on_parts

if TYPE_CHECKING:
    from ..onnx_files.model import OnnxModel

Model: TypeAlias = "torch.nn.Module | ExportedProgram | str | os.PathLike[str]"
Precision: TypeAlias = Literal["fp32", "fp16", "bf16", "int8", "fp8"]


@dataclass(frozen=True)
class Prepared(Conversion):
    target: Target
    data: list[list[torch.Tensor]]
    """The flat tensors of each call in the user's `data`."""

    def verify(self, parts: Partition) -> Outcome:
        """Raise unless the network matches on the examples, the data and the smallest sizes."""
        verdict = Verdict(self, parts)
        verdict.try_examples()
        verdict.try_data(self.data)
        for point in risky_sizes(self.traced):
            verdict.try_size(point, lossy=False)
        verdict.outcome.notes += notes_of(self.program, parts) if verdict.outcome.failures else ()
        verdict.outcome.require_match()
        return verdict.outcome


@dataclass(frozen=True, kw_only=True)
class Options:
    """`convert` documents them."""

    kwargs: Any = None
    output_names: Any = None
    profiles: Any = None
    precision: Any = None
    keep_float32: Sequence[str] = ()
    keep_half: Sequence[str] = ()
    max_error: float | None = None
    tf32: bool | None = None
    gpu: Any = None
    data: Any = None
    axis_names: Sequence[tuple[str, str, int]] = ()
    """From `--axis`, since a `.pt2` file names no axes: a name, an input and that input's axis."""

    def target(self) -> Target:
        return Target(gpus.chosen(self.gpu), self.tf32 is not False)

    def prepare(self, model: Any, inputs: Any, dynamic_shapes: Any) -> Prepared:
        with keeping_small_sizes(model):
            return self._prepare(model, inputs, dynamic_shapes)

    def _prepare(self, model: Any, inputs: Any, dynamic_shapes: Any) -> Prepared:
        library.load()
        request = Request.of(self.precision, self.keep_float32, self.keep_half, self.max_error)
        target = self.target()
        if request is not None:
            gpus.targets(target.capabilities, request.least_capability)
        names = Names(self.output_names, self.axis_names)
        try:
            traced = trace(model, inputs, dynamic_shapes, self.kwargs, names)
        except DataDependentError as error:
            advice = advice_on_parts(model, inputs, self.kwargs)
            raise TraceError(f"{error}{advice}") from error.__cause__
        if self.profiles is not None:
            traced.profile.split(self.profiles)
        if isinstance(model, ExportedProgram):
            leave_out_small_sizes(traced, self.profiles or ())
        traced.refresh_signature()
        data = read_calls(self.data, traced.signature)
        if request is None:
            return Prepared(traced, traced, None, self.tf32, target, data)
        tf32 = self.tf32
        with autocast.suspended():
            program, precision = lower_precision(traced, request, data, target.tf32)
            if tf32 is None and precision.error > precision.max_error:
                # TF32 in the products that stay in float32 may be what loses too much.
                without, stricter = lower_precision(traced, request, data, False)
                if stricter.error <= max(precision.max_error, 0.5 * precision.error):
                    note = f"TF32 is off, because with it the error would be {precision.error:.2%}."
                    program = dataclasses.replace(without, notes=[*without.notes, note])
                    precision = stricter
                    tf32 = False
                    target = dataclasses.replace(target, tf32=False)
        return Prepared(traced, program, precision, tf32, target, data)

    def open_onnx(self, path: Any, inputs: Any, dynamic_shapes: Any) -> OnnxModel:
        library.load()
        if self.precision not in (None, "fp32") or self.keep_float32 or self.keep_half:
            raise InputError(
                "An ONNX file is built in the types that it has, so `precision` does not apply. "
                "Export or quantize it in those types, or convert the PyTorch model."
            )
        if self.output_names is not None or self.max_error is not None:
            raise InputError("`output_names` and `max_error` do not apply to an ONNX file.")
        try:
            from ..onnx_files.model import OnnxModel
        except ModuleNotFoundError as error:
            raise InputError(
                f"ONNX files need {error.name}. Run `pip install onnx onnxruntime` (the extra "
                "[onnx])."
            ) from None
        model = OnnxModel(path, self.axis_names)
        if not model.assembly.unsupported:
            model.set_sizes(dynamic_shapes, self.profiles, inputs, self.kwargs, self.data)
            model.guard_lookups()
        return model


@contextmanager
def needing_the_evaluator() -> Iterator[None]:
    """A user's converter or an ONNX file may bring a layer, such as a plugin, that it lacks."""
    try:
        yield
    except UnknownLayerError as error:
        raise UnknownLayerError(
            f"{error} So the network cannot be compared with the model. `verify=False` or "
            "`--no-verify` builds it unchecked."
        ) from None


def is_onnx(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)
