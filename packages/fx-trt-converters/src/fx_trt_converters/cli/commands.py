"""What `fx-trt check`, `build`, `verify` and `ops` do."""

from __future__ import annotations

import hashlib
import importlib
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import registry
from ..api.checking import report_on
from ..api.description import description_text, read_engine
from ..api.network import network_of
from ..api.options import Options
from ..compat import library
from ..converters.table import operator_names
from ..errors import EngineError, InputError
from ..io.files import require_writable, write_together
from ..io.pt2 import load_program
from ..program.data import Files
from ..program.source import last_user_line, name_of
from ..runtime.cuda import latency, require_version
from ..runtime.engine import gpu_of, start
from ..runtime.self_test import inputs_of
from ..verification.sizes import MEMORY_LIMIT
from .signals import unwinding_on_signals


class Result(NamedTuple):
    ok: bool
    data: Any
    text: str


def run(options: Namespace) -> Result:
    for name in options.modules:
        _import(name)
    commands = {"check": _check, "build": _build, "verify": _verify, "ops": _ops}
    return commands[options.command](options)


def _import(name: str) -> None:
    sys.path.insert(0, str(Path.cwd()))
    try:
        importlib.import_module(name.removesuffix(".py"))
    except Exception as error:
        where = "" if isinstance(error, SyntaxError) else last_user_line(error)
        raise InputError(f"Cannot import '{name}': {error}{where}") from None
    finally:
        sys.path.remove(str(Path.cwd()))


def _progress(message: str) -> None:
    """Only on a terminal, so that a log holds nothing but an error."""
    if sys.stderr.isatty():
        print(message, file=sys.stderr)


def _arguments(options: Namespace, verb: str) -> tuple[Any, Any, Any, Options]:
    """The model, its examples, its dynamic shapes and the options."""
    ranges = {
        name: sizes
        for axis in options.axis
        if isinstance(axis, dict)
        for name, sizes in axis.items()
    }
    profiles = options.profile or None
    if Path(options.model).suffix.lower() == ".onnx":
        model = options.model
        inputs = None
        shapes = ranges
    else:
        (model, inputs), shapes = load_program(options.model), None
        if ranges:  # The file has its ranges, and a profile narrows them.
            profiles = [ranges | profile for profile in profiles or [{}]]
    _progress(f"{verb} {options.model} with {library.version()}")
    return (
        model,
        inputs,
        shapes,
        Options(
            output_names=getattr(options, "output_names", None),
            profiles=profiles,
            precision=options.precision,
            keep_float32=options.keep_float32,
            keep_half=options.keep_half,
            max_error=options.max_error,
            tf32=False if options.no_tf32 else None,
            gpu=options.gpu or None,
            data=Files(options.data) if options.data else None,
            axis_names=[axis for axis in options.axis if isinstance(axis, tuple)],
        ),
    )


def _check(options: Namespace) -> Result:
    memory = MEMORY_LIMIT if options.memory_limit is None else options.memory_limit
    report = report_on(*_arguments(options, "Checking"), options.rtol, options.atol, memory)
    return Result(report.ok, report.to_dict(), str(report))


def _build(options: Namespace) -> Result:
    model = Path(options.model)
    output = options.output or str(model.parent / f"{model.stem}.engine")
    if model.is_file():  # Otherwise the missing model is the error to report.
        for path in (output, f"{output}.json"):
            with unwinding_on_signals():
                require_writable(path)
            if Path(path).exists():
                if model.samefile(path):
                    raise InputError(
                        f"The output {path} is the model itself. Choose another with -o."
                    )
                if any(Path(data).exists() and Path(data).samefile(path) for data in options.data):
                    raise InputError(f"The output {path} holds the data. Choose another with -o.")
    network = network_of(*_arguments(options, "Building"), not options.no_verify)
    engine = network.build()
    description = network.describe() | {"sha256": hashlib.sha256(engine).hexdigest()}
    with unwinding_on_signals():
        write_together({output: engine, f"{output}.json": description_text(description).encode()})
    data = {
        "ok": True,
        "engine": output,
        "bytes": len(engine),
        "description": f"{output}.json",
        "inputs": network.input_names,
        "outputs": network.output_names,
        **{key: description[key] for key in ("tensorrt", "gpus", "precision", "notes")},
    }
    lines = [
        f"Wrote {output}: {len(engine):,} bytes, for compute capability {', '.join(network.gpus)}",
        f"Wrote {output}.json",
    ]
    lines += [f"Types: {network.precision}"] if network.precision else []
    return Result(True, data, "\n".join([*lines, *(f"Note: {note}" for note in network.notes)]))


def _verify(options: Namespace) -> Result:
    engine, description = read_engine(options.engine)
    require_version(description["tensorrt"])
    if not torch.cuda.is_available():
        raise EngineError("`verify` needs an NVIDIA GPU and a CUDA build of PyTorch.")
    device = gpu_of([])
    gpu = torch.cuda.get_device_name()
    try:
        session = start(engine, device, description["self_tests"])
    except EngineError as error:
        return Result(False, {"ok": False, "gpu": gpu, "error": str(error)}, str(error))
    timings, lines = [], [f"{options.engine} passes its self-test on the {gpu}."]
    for test in description["self_tests"]:
        inputs = {name: x.to(device) for name, x in inputs_of(test["inputs"]).items()}
        milliseconds = latency(session, inputs, test["profile"])
        shapes = {name: entry["shape"] for name, entry in test["inputs"].items()}
        timings.append({"profile": test["profile"], "shapes": shapes, "milliseconds": milliseconds})
        lines.append(f"Profile {test['profile']}: {milliseconds:.3f} ms at {shapes}")
    return Result(True, {"ok": True, "gpu": gpu, "latency": timings}, "\n".join(lines))


def _ops(options: Namespace) -> Result:
    keys = filter(registry.is_operator, registry.USER_CONVERTERS)
    names = {name_of(key) if hasattr(key, "overloadpacket") else str(key) for key in keys}
    names.update(operator_names())
    found = sorted(name for name in names if options.pattern.lower() in name.lower())
    _progress("Other operators convert where PyTorch decomposes them into these.")
    return Result(bool(found), found, "\n".join(found))
