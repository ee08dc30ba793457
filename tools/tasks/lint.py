"""`tools/run lint`: ruff on all code, strict mypy on the source."""

import argparse
import subprocess
import sys

from tools.tasks.workspace import ROOT, packages


def main() -> int:
    known = packages()
    parser = argparse.ArgumentParser(prog="tools/run lint", description=__doc__)
    parser.add_argument("package", nargs="?", choices=list(known))
    name = parser.parse_args().package

    if name:
        code = [str(known[name].path)]
        source = [str(known[name].path / "src")]
    else:
        code = ["."]
        source = [str(package.path / "src") for package in known.values()]
        source += ["tools/run", "tools/tasks", "tools/demo"]
    checks = [
        ["ruff", "check", *code],
        ["ruff", "format", "--check", *code],
        ["mypy", "--cache-dir", f".mypy_cache/{name or 'all'}", *source],
    ]
    failed = [subprocess.call([sys.executable, "-m", *check], cwd=ROOT) for check in checks]
    return int(any(failed))


if __name__ == "__main__":
    sys.exit(main())
