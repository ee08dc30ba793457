"""`tools/run alone <package>`: test a package with only its extras and its test group."""

import argparse
import sys
import tempfile
from pathlib import Path

from packaging.requirements import Requirement

from tools.tasks.browser import ensure_chromium
from tools.tasks.environment import Environment
from tools.tasks.suites import run_suites, suites_of
from tools.tasks.workspace import NO_TENSORRT, Package, TaskError, exit_with, packages, pins


def tested_extras(package: Package) -> dict[str, list[str]]:
    extras = package.pyproject["project"].get("optional-dependencies", {})
    untested = package.settings.get("untested-extras", [])
    return {name: needs for name, needs in extras.items() if name not in untested}


def lowest_versions(package: Package) -> list[str]:
    """Pin each dependency, those of the extras too, to the lower bound that it declares."""
    declared = list(package.pyproject["project"].get("dependencies", []))
    declared += [need for needs in tested_extras(package).values() for need in needs]
    lowest = []
    for need in map(Requirement, declared):
        if need.name == package.name:
            continue
        bounds = [rule.version for rule in need.specifier if rule.operator in (">=", "~=", "==")]
        if not bounds:
            raise TaskError(f"{package.name} gives no lower bound for {need.name}: add one (>=).")
        lowest.append(f"{need.name}=={bounds[0]}" + (f"; {need.marker}" if need.marker else ""))
    return lowest


def main(arguments: list[str]) -> int:
    known = packages()
    parser = argparse.ArgumentParser(prog="tools/run alone", description=__doc__)
    parser.add_argument("package", choices=list(known))
    parser.add_argument("--versions", choices=["pinned", "lowest", "newest"], default="pinned")
    options = parser.parse_args(arguments)
    package = known[options.package]
    if not package.runs_here:
        print(f"Left out {package.name}: {NO_TENSORRT}.")
        return 0

    constraints = []
    if options.versions == "pinned":
        constraints = pins()
    elif options.versions == "lowest":
        # The test group may bring torch too, and an open range would pick a CUDA build.
        constraints = lowest_versions(package)
        if not any(rule.startswith("torch=") for rule in constraints):
            constraints += [pin for pin in pins() if pin.startswith("torch=")]
    with tempfile.TemporaryDirectory() as scratch:
        print(f"Installing {package.name} with the {options.versions} versions", file=sys.stderr)
        environment = Environment(Path(scratch))
        target = f"{package.path}[{','.join(tested_extras(package))}]".removesuffix("[]")
        environment.install(target, *package.group("test"), constraints=constraints)
        if package.settings.get("browser"):
            ensure_chromium(environment.python)
        pytest = [environment.python, "-m", "pytest", "--quiet"]
        return run_suites(suites_of(package), pytest, environment.variables)


if __name__ == "__main__":
    exit_with(main)
