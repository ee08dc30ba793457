"""Measures fx-trt-converters: `speed` and `memory` beside the ONNX route, and the two sweeps."""

from __future__ import annotations

import argparse
import platform
import re
import sys
from pathlib import Path

import onnx
import onnx_cases
import op_sweep
import support_table
import torch

from fx_trt_converters import library

PARTS = ("speed", "memory", "onnx", "ops")
TABLE = Path(__file__).parents[1] / "docs" / "operators.md"


def machine() -> str:
    info = Path("/proc/cpuinfo")
    cpus = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    cpu = f"{len(cpus)} × {cpus[0]}" if cpus else platform.processor()
    return (
        f"{cpu}, Python {platform.python_version()}, torch {torch.__version__}, "
        f"{library.version()}, onnx {onnx.__version__}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=5, help="of `speed`, after the warm-up")
    parser.add_argument("--only", nargs="+", default=[], metavar="ENTRY", help="of `ops`")
    parser.add_argument("--builds", type=int, default=1, help="samples to build for each entry")
    parser.add_argument("--results", type=Path, help="a file from which `ops` can be resumed")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}, not {', '.join(sorted(unknown))}")
    parts, sound = options.parts or PARTS, True

    print(machine(), flush=True)
    if "speed" in parts or "memory" in parts:
        import speed

        if "speed" in parts:
            speed.speed(options.rounds)
        if "memory" in parts:
            speed.memory()
    if "onnx" in parts:
        sound &= onnx_cases.main()
    if "ops" in parts:
        entries = op_sweep.main(options.only, None, options.builds, options.results)
        sound &= not any(entry.status in ("wrong", "crash") for entry in entries)
        if options.results or not options.only:
            page = support_table.render(entries, op_sweep.entries())
            TABLE.write_text(page, encoding="utf-8")
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
