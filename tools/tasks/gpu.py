"""`tools/run gpu [package]`: run the tests marked `gpu` from the checkout, installing nothing."""

import argparse
import dataclasses
import os
import shutil
import sys
from collections.abc import Iterable
from importlib.util import find_spec

from tools.tasks.suites import Suite, run_suites, suites_of
from tools.tasks.workspace import Package, TaskError, exit_with, packages, read_text


def gpu_suites(chosen: Iterable[Package]) -> list[Suite]:
    """Return the suites that this Python has the frameworks for, and name the others."""
    suites = []
    for package in chosen:
        # Collect only the files with the marker. Others may import packages that are missing here.
        tests = sorted(package.path.glob("tests/**/test_*.py"))
        files = tuple(path for path in tests if "pytest.mark.gpu" in read_text(path))
        search = os.pathsep.join([str(package.path / "src"), os.environ.get("PYTHONPATH", "")])
        variables = {**os.environ, "PYTHONPATH": search.rstrip(os.pathsep)}
        for suite in suites_of(package, sys.executable, variables) if files else []:
            needs = [*package.settings["frameworks"]]
            if "keras-backends" in package.settings:
                needs.append(suite.variables["KERAS_BACKEND"])
            if missing := [name for name in needs if not find_spec(name)]:
                print(f"Left out {suite.name}: this Python lacks {' and '.join(missing)}.")
            else:
                suites.append(dataclasses.replace(suite, paths=files))
    return suites


def main(arguments: list[str]) -> int:
    known = packages()
    parser = argparse.ArgumentParser(prog="tools/run gpu", description=__doc__)
    parser.add_argument("package", nargs="?", choices=list(known), help="default: all")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="passed to pytest")
    options = parser.parse_args(arguments)
    chosen = [known[options.package]] if options.package else known.values()
    if not shutil.which("nvidia-smi"):
        raise TaskError("The gpu tests need an NVIDIA GPU, and nvidia-smi is not on the PATH.")
    # Side by side, JAX and TensorFlow would each claim the whole GPU's memory.
    return run_suites(gpu_suites(chosen), ["-m", "gpu", *options.options], most_at_once=1)


if __name__ == "__main__":
    exit_with(main)
