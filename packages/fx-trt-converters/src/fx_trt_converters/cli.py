"""The `fx-trt` command."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import __version__, library, registry
from .checking import check
from .converters.table import BUILTINS
from .errors import BuildError, ConversionError, FxTrtError, InputError, UnsupportedError
from .files import atomic, require_writable
from .network import convert
from .pt2 import load_program
from .tracing.source import last_user_line, name_of

DONE, NO, BAD_INPUT = 0, 1, 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fx-trt",
        description="PyTorch to a TensorRT engine, built and checked without a GPU.",
        epilog="Exit codes: 0 done, 1 the model does not convert, match or build, 2 bad input.",
    )
    parser.add_argument("--version", action="version", version=f"fx-trt {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(run=run)
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        sub.add_argument(
            "--import",
            dest="modules",
            action="append",
            default=[],
            metavar="MODULE",
            help="first import a module of yours that defines operators or converters",
        )
        if name != "ops":
            sub.add_argument("model", type=Path, help="a .pt2 file from torch.export.save")
        return sub

    checking = command("check", _check, "say whether a model converts, matches PyTorch and builds")
    checking.add_argument("--rtol", type=float, help="relative tolerance (default: by precision)")
    checking.add_argument("--atol", type=float, help="absolute tolerance (default: 1e-6)")
    building = command("build", _build, "build a serialized engine")
    building.add_argument("-o", "--output", type=Path, help="default: the model's name, .engine")
    listing = command("ops", _ops, "list the operators that have a converter")
    listing.add_argument("pattern", nargs="?", default="", help="only names that contain this")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        for name in options.modules:
            _import(name)
        code, data, text = options.run(options)
    except (FxTrtError, OSError, NotImplementedError) as error:
        print(f"fx-trt: {error}", file=sys.stderr)
        if options.json:
            found = error.unsupported if isinstance(error, UnsupportedError) else ()
            unsupported = [dataclasses.asdict(item) for item in found]
            print(json.dumps({"ok": False, "error": str(error), "unsupported": unsupported}))
        return NO if isinstance(error, ConversionError | BuildError) else BAD_INPUT
    print(json.dumps(data, indent=2) if options.json else text)
    return int(code)


def _import(name: str) -> None:
    sys.path.insert(0, str(Path.cwd()))
    try:
        importlib.import_module(name.removesuffix(".py"))
    except Exception as error:
        where = "" if isinstance(error, SyntaxError) else last_user_line(error)
        raise InputError(f"Cannot import '{name}': {error}{where}") from None
    finally:
        sys.path.remove(str(Path.cwd()))


def _check(options: argparse.Namespace) -> tuple[int, Any, str]:
    program, inputs = load_program(options.model)
    print(f"Checking {options.model} with {library.version()}", file=sys.stderr)
    report = check(program, inputs, rtol=options.rtol, atol=options.atol)
    return DONE if report.ok else NO, report.to_dict(), str(report)


def _build(options: argparse.Namespace) -> tuple[int, Any, str]:
    program, inputs = load_program(options.model)
    output = options.output or options.model.with_suffix(".engine")
    require_writable(output)
    if output.exists() and output.samefile(options.model):
        raise InputError(f"The output {output} is the model itself. Choose another name with -o.")
    print(f"Building {options.model} with {library.version()}", file=sys.stderr)
    network = convert(program, inputs)
    engine = network.build()
    with atomic(output) as file:
        file.write(engine)
    data = {
        "ok": True,
        "engine": str(output),
        "bytes": len(engine),
        "tensorrt": library.version(),
        "inputs": network.input_names,
        "outputs": network.output_names,
        "notes": network.notes,
    }
    lines = [f"Wrote {output}: {len(engine):,} bytes", *(f"Note: {n}" for n in network.notes)]
    return DONE, data, "\n".join(lines)


def _ops(options: argparse.Namespace) -> tuple[int, Any, str]:
    keys = filter(registry.is_operator, [*BUILTINS, *registry.USER_CONVERTERS])
    names = {name_of(key) if hasattr(key, "overloadpacket") else str(key) for key in keys}
    names = {name for name in names if not name.startswith("fx_trt.")}
    found = sorted(name for name in names if options.pattern.lower() in name.lower())
    print("Other operators convert where PyTorch decomposes them into these.", file=sys.stderr)
    return DONE if found else NO, found, "\n".join(found)
