"""`tools/run alone <package>`: test a package with only its extras and its test group."""

import argparse
import sys
import tempfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tools.tasks import readme
from tools.tasks.browser import ensure_chromium
from tools.tasks.environment import Environment, has_conda_forge
from tools.tasks.suites import run_suites, suites_of
from tools.tasks.workspace import NO_TENSORRT, Package, TaskError, exit_with, packages, pins

NEWEST_PYTHON = "3.13"


def declared(package: Package) -> list[Requirement]:
    """Return the package's dependencies, and those of the extras that are tested."""
    project = package.pyproject["project"]
    needs = list(project.get("dependencies", []))
    for name, extra in project.get("optional-dependencies", {}).items():
        if name not in package.settings.get("untested-extras", []):
            needs += extra
    return [need for need in map(Requirement, needs) if need.name != package.name]


def lowest_versions(package: Package) -> list[str]:
    """Pin each dependency, those of the extras too, to the lower bound that it declares."""
    lowest = []
    for need in declared(package):
        bounds = [rule.version for rule in need.specifier if rule.operator in (">=", "~=", "==")]
        if not bounds:
            raise TaskError(f"{package.name} gives no lower bound for {need.name}: add one (>=).")
        lowest.append(f"{need.name}=={bounds[0]}" + (f"; {need.marker}" if need.marker else ""))
    return lowest


def install_frameworks(package: Package, versions: str, python: str | None) -> Environment:
    """Return an environment with all that the package and its tests need, as a user's would be."""
    name = "-".join(filter(None, [package.name, versions, python]))
    environment = Environment(package.root / ".tools" / "alone" / name)
    needs = [*map(str, declared(package)), *package.group("test"), *package.group("test-alone")]
    if versions == "newest":
        # This one is gigabytes with torch's CUDA build, so it is brought up to date in place.
        if not environment.path.exists():
            environment.create(python or NEWEST_PYTHON)
        environment.install(*needs, "--upgrade", "--exact")
        return environment

    constraints = pins(package.root)
    conda = []
    if versions == "lowest":
        needs += package.group("test-lowest")
        # The test group may bring torch, and an open range would pick a CUDA build.
        pinned_torch = [pin for pin in constraints if pin.startswith("torch==")]
        constraints = lowest_versions(package)
        torch = [pin for pin in constraints if pin.startswith("torch==")]
        if not torch:
            constraints += pinned_torch
        elif has_conda_forge():
            conda = [torch[0].replace("torch", "pytorch-cpu", 1)]
            # torchvision is compiled against one build of torch, so both come from one place.
            if "torchvision" in needs:
                conda.append("torchvision")
    stamp = environment.path / "wanted.txt"
    wanted = "\n".join([*needs, *constraints])
    if not (stamp.exists() and stamp.read_text() == wanted):
        environment.create(python, conda).install(*needs, constraints=constraints)
        stamp.write_text(wanted)
    return environment


def install_beside(package: Package, environment: Environment) -> None:
    """Install the package with no constraint, and raise if that changes anything else."""
    before = environment.distributions()
    environment.install("--reinstall-package", package.name, str(package.path))
    after = environment.distributions()
    changed = [
        f"{name} {version} to {after.get(name)}"
        for name, version in before.items()
        if name != package.name and after.get(name) != version
    ]
    if changed:
        raise TaskError(f"Installing {package.name} changed {', '.join(changed)}.")
    names = sorted({canonicalize_name(need.name) for need in declared(package)} & set(after))
    beside = ", ".join(f"{name} {after[name]}" for name in names)
    python = environment.output("import platform; print(platform.python_version())")
    print(f"{package.name} is installed on Python {python} beside {beside}", flush=True)


def run_readme(package: Package, environment: Environment) -> None:
    versions = environment.distributions()
    chosen = []
    for example in readme.package_examples(package):
        if example.runs_beside(versions):
            chosen.append(example)
        else:
            print(f"Left out an example after line {example.line}, which needs {example.needs}")
    with tempfile.TemporaryDirectory() as folder:
        readme.run_examples(chosen, environment.python, Path(folder), environment.variables)
    print(f"The {len(chosen)} examples in its README run", flush=True)


def main(arguments: list[str]) -> int:
    known = packages()
    parser = argparse.ArgumentParser(
        prog="tools/run alone",
        description=__doc__,
        epilog="Other arguments go to pytest. With them, the README's examples are not run.",
        allow_abbrev=False,
    )
    parser.add_argument("package", choices=[*known, "all"])
    parser.add_argument("--versions", choices=["pinned", "lowest", "newest"], default="pinned")
    parser.add_argument(
        "--python", metavar="X.Y", help=f"default: this one; newest: {NEWEST_PYTHON}"
    )
    parser.add_argument("--quick", action="store_true", help="run only the tests marked quick")
    options, rest = parser.parse_known_args(arguments)

    suites = []
    for package in known.values() if options.package == "all" else [known[options.package]]:
        if not package.runs_here:
            print(f"Left out {package.name}: {NO_TENSORRT}.")
            continue
        print(f"Installing the {options.versions} versions for {package.name}", file=sys.stderr)
        environment = install_frameworks(package, options.versions, options.python)
        install_beside(package, environment)
        if package.settings.get("browser"):
            ensure_chromium(environment.python)
        if not rest:
            run_readme(package, environment)
        suites += suites_of(package, environment.python, environment.variables)
    return run_suites(suites, [*["-m", "quick"] * options.quick, *rest]) if suites else 0


if __name__ == "__main__":
    exit_with(main)
