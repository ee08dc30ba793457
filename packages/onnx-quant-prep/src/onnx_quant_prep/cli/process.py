"""The `onnx-quant-prep` command as a process: its exit codes, its output streams and signals."""

import io
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

from onnx_quant_prep.errors import InputError, TargetNotMetError, printable

_NAME = "onnx-quant-prep"
_MISSED = 1
_BAD_INPUT = 2
_INTERRUPTED = 130
_CLOSED_PIPE = 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    from onnx_quant_prep.cli.commands import execute

    arguments = sys.argv[1:] if arguments is None else arguments
    as_json = "--json" in arguments
    try:
        data, text = execute(arguments)
    except (InputError, TargetNotMetError) as error:
        missed = isinstance(error, TargetNotMetError)
        message = printable(str(error))
        print(f"{_NAME}: {'' if missed else 'error: '}{message}", file=sys.stderr)
        if as_json:
            best = {"best": error.best} if isinstance(error, TargetNotMetError) else {}
            print(json.dumps({"ok": False, "error": message, **best}))
        return _MISSED if missed else _BAD_INPUT
    except KeyboardInterrupt:
        print(f"{_NAME}: interrupted", file=sys.stderr)
        return _INTERRUPTED
    print(json.dumps({"ok": True, **data}, indent=2) if as_json else text)
    return 0


def run() -> None:
    """The console script: `main`, with the process set up for it."""
    # An exception inside an extension's import comes out as an ImportError, or as a crash.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda number, _: os._exit(128 + number))
    import_module("onnx_quant_prep.cli.commands")
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, _terminate)
        try:
            code = main()
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        code = _INTERRUPTED
    except OSError as error:
        code = _CLOSED_PIPE if isinstance(error, BrokenPipeError) else _BAD_INPUT
        if code == _BAD_INPUT:
            where = error.filename or "cannot write to standard output"
            with suppress(OSError):
                print(f"{_NAME}: error: {where}: {error.strerror}.", file=sys.stderr, flush=True)
        # Keep Python from flushing the streams again at exit.
        for stream in sys.stdout, sys.stderr:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(code)


def _terminate(number: int, _: Any) -> NoReturn:
    """Leave by an exception, so that temporary files are removed on the way."""
    sys.exit(128 + number)
