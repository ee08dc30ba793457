"""`convert`, and the network that it returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from .. import reference
from ..compat import autocast, gpus
from ..compat.float32 import full_float32
from ..compat.gpus import Gpu
from ..compat.library import INetworkDefinition
from ..errors import InputError, UnsupportedError
from ..findings import MixedPrecision, count, describe, summarize
from ..lowering.assembly import Assembly, assemble_whole
from ..lowering.building import Target, build
from ..lowering.index_checks import IndexChecks, index_checks_of
from ..lowering.partition import whole
from ..program.signature import Signature
from ..runtime.stale_caches import refuse_stale_caches
from .checking import check_onnx, check_program
from .description import describe_engine
from .options import Model, Options, Precision, is_onnx, needing_the_evaluator
from .parts import advice_on_parts
from .report import Report

Verify: TypeAlias = bool | Literal["full"]


class Network:
    """A model as a TensorRT network. `convert` makes these, and the arguments are internal.

    Attributes:
        notes: How the model was mapped to TensorRT, such as its quantization.
        precision: What `precision=` chose, or None without it.
        report: The report of `check` if the network was made with `verify="full"`, or else None.
    """

    def __init__(
        self,
        assembly: Assembly,
        signature: Signature,
        target: Target,
        shapes: Mapping[str, Sequence[int | str]],
        notes: Sequence[str],
        precision: MixedPrecision | None,
        report: Report | None,
        index_checks: IndexChecks | None = None,
    ) -> None:
        self._assembly = assembly
        self._signature = signature
        self._target = target
        self._shapes = shapes
        self._index_checks = index_checks
        self.notes: tuple[str, ...] = summarize([*notes, *assembly.net.notes])
        self.precision: MixedPrecision | None = precision
        self.report: Report | None = report

    @property
    def definition(self) -> INetworkDefinition:
        """The real, strongly typed `INetworkDefinition`."""
        return self._assembly.net.definition

    @property
    def input_names(self) -> tuple[str, ...]:
        """The engine's inputs, in the order of the tensors in the model's arguments."""
        return tuple(spec.name for spec in self._assembly.inputs)

    @property
    def output_names(self) -> tuple[str, ...]:
        """The engine's outputs, in the order of the tensors in the model's result."""
        return tuple(self._assembly.outputs)

    @property
    def gpus(self) -> tuple[str, ...]:
        """The compute capabilities that `build` makes an engine for, such as "8.9"."""
        return tuple(map(gpus.spell, self._target.capabilities_for(self._assembly)))

    def describe(self) -> dict[str, Any]:
        """The engine's inputs, outputs, profiles, GPUs and self-tests, as plain data for JSON."""
        return describe_engine(
            self._assembly, self._target, self._shapes, self._signature, self.precision, self.notes
        )

    def build(self, *, configure: Callable[[Any], object] | None = None) -> bytes:
        """Build the engine.

        Args:
            configure: Called with the `IBuilderConfig` before the build, and may change it.

        Returns:
            The serialized engine.

        Raises:
            BuildError: TensorRT made no engine. `check` finds the operations that are the cause.
        """
        return build(self._assembly, dataclasses.replace(self._target, configure=configure))

    def evaluate(self, *inputs: Any, **kwargs: Any) -> Any:
        """Work out on the CPU what the network computes. Call it as you call the model.

        Raises:
            InputError: An input has the wrong type, a size outside the profile, or an index
                out of range.
        """
        tensors = self._signature.flatten(inputs, kwargs)
        refuse_stale_caches(self, [*inputs, *kwargs.values()])
        if self._index_checks is not None:
            self._index_checks.run(tensors)
        feed = dict(zip(self.input_names, tensors, strict=True))
        with full_float32():
            results = reference.evaluate(self.definition, feed)
        return self._signature.unflatten([results[name] for name in self.output_names], tensors)

    def __repr__(self) -> str:
        inputs, outputs = ", ".join(self.input_names), ", ".join(self.output_names)
        return f"Network(({inputs}) -> ({outputs}), {count(self.definition.num_layers, 'layer')})"


def convert(
    model: Model,
    inputs: tuple[Any, ...] | None = None,
    dynamic_shapes: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    output_names: Sequence[str] | Literal["keys"] | None = None,
    profiles: Sequence[Mapping[str, int | tuple[int, ...]]] | None = None,
    precision: Precision | None = None,
    data: Iterable[Any] | None = None,
    keep_float32: Sequence[str] = (),
    keep_half: Sequence[str] = (),
    max_error: float | None = None,
    tf32: bool | None = None,
    gpu: Gpu | None = None,
    verify: Verify = True,
) -> Network:
    """Convert a whole model to a TensorRT network, and compare that with the model.

    Args:
        model: An `nn.Module` in eval mode, a `GraphModule`, an `ExportedProgram`, or the path of
            an ONNX file. It is left as it was.
        inputs: A tuple of positional examples. An `ExportedProgram` brings its own.
        dynamic_shapes: The axes that vary, as in `torch.export`. Their bounds set the optimization
            profile, and the examples give its optimum. For an ONNX file, a dict that gives each
            axis by name a size, `(min, max)` or `(min, optimum, max)`.
        kwargs: Examples that the model takes by keyword.
        output_names: A name for each tensor of the result, or "keys" to name them after the
            result's keys. By default they are `output_0`, `output_1` and so on.
        profiles: Several optimization profiles in place of one. Each maps the names of some axes
            to a size, to `(min, max)` or to `(min, optimum, max)`.
        precision: "fp16" or "bf16" moves a float32 model to half precision, except where it
            would overflow or lose too much. Inputs and outputs stay float32.
            "int8" and "fp8" quantize it, and need `data`.
        data: Real inputs, one call in each item: a tensor, a tuple or a dict of keywords. The
            network is compared on all. A precision is chosen on half, and confirmed on the rest.
        keep_float32: Names of modules that must stay in float32. `*` matches any text.
        keep_half: Names of modules that must be in half precision, whatever the examples show.
        max_error: The error that `precision` may add on the data or the examples, as a share of
            each output's largest value. The default is 0.01 for "fp16", 0.04 for "bf16", and 0.1
            for "int8" and "fp8".
        tf32: Whether a GPU may round the factors of float32 products to ten bits, for speed. By
            default it may, unless that changes the result by more than 2%.
        gpu: The GPU to build for, as a name ("RTX 4090") or a compute capability ("8.9"), or a
            list of them. By default, all that TensorRT-RTX serves except Turing.
        verify: False skips the comparison with the model. "full" does all that `check` does, and
            keeps its result as `Network.report`.

    Raises:
        UnsupportedError: Some operations do not convert. The error lists all of them.
        MismatchError: The network differs from the model, or rejects sizes that were asked for.
        TraceError: The model cannot be captured as one graph for inference.
        InputError: An argument does not fit the model.
        MissingTensorRTError: No TensorRT is installed, or none that serves `gpu`.

    Examples:
        >>> import torch
        >>> import fx_trt_converters as fx_trt
        >>> network = fx_trt.convert(torch.nn.ReLU(), (torch.ones(2),), output_names=["positive"])
        >>> network.input_names, network.output_names
        (('input',), ('positive',))
        >>> network.evaluate(torch.tensor([-1.0, 2.0]))
        tensor([0., 2.])
    """
    options = Options(
        kwargs=kwargs,
        output_names=output_names,
        profiles=profiles,
        precision=precision,
        data=data,
        keep_float32=keep_float32,
        keep_half=keep_half,
        max_error=max_error,
        tf32=tf32,
        gpu=gpu,
    )
    return network_of(model, inputs, dynamic_shapes, options, verify)


def network_of(
    model: Any, inputs: Any, dynamic_shapes: Any, options: Options, verify: Verify
) -> Network:
    if verify not in (True, False, "full"):
        raise InputError(f'`verify` must be True, False or "full", not {verify!r}.')
    route = _from_onnx if is_onnx(model) else _from_pytorch
    with needing_the_evaluator():
        return route(model, inputs, dynamic_shapes, options, verify)


def _from_pytorch(
    model: Any, inputs: Any, dynamic_shapes: Any, options: Options, verify: Verify
) -> Network:
    prepared = options.prepare(model, inputs, dynamic_shapes)
    program = prepared.program
    target = prepared.target
    notes = list(prepared.program.notes)
    with autocast.suspended():
        assembly = assemble_whole(program)
        remedy = "\n`compile` leaves such operations in PyTorch."
        if not all(program.profile.covers(node.meta.get("val")) for node in assembly.unsupported):
            remedy += advice_on_parts(model, inputs, options.kwargs)
        _require_support(assembly, remedy)
        report = None
        if verify:
            if verify == "full":
                report, outcome = check_program(prepared)
                outcome.require_match()
            else:
                outcome = prepared.verify(whole(program, assembly))
            target = dataclasses.replace(target, tf32=outcome.tf32)
            notes += outcome.notes
    names = [*(spec.name for spec in assembly.inputs), *assembly.outputs]
    shapes = {
        name: [program.profile.spell(size) for size in getattr(node.meta["val"], "shape", ())]
        for name, node in zip(names, (*program.inputs, *program.outputs), strict=True)
    }
    signature = program.signature
    checks = index_checks_of(program)
    return Network(assembly, signature, target, shapes, notes, prepared.precision, report, checks)


def _from_onnx(
    path: Any, inputs: Any, dynamic_shapes: Any, options: Options, verify: Verify
) -> Network:
    model = options.open_onnx(path, inputs, dynamic_shapes)
    _require_support(model.assembly, "")
    target = options.target()
    notes = []
    report = None
    if verify:
        if verify == "full":
            report, outcome = check_onnx(model, options)
        else:
            outcome = model.compare(options.tf32)
        outcome.require_match()
        target = dataclasses.replace(target, tf32=outcome.tf32)
        notes = outcome.notes
    return Network(model.assembly, model.signature, target, model.shapes, notes, None, report)


def _require_support(assembly: Assembly, remedy: str) -> None:
    if found := list(assembly.unsupported.values()):
        raise UnsupportedError(
            f"{count(len(found), 'operation')} cannot be converted:\n{describe(found)}{remedy}",
            found,
        )
