"""Virtual environments beside the workspace's own."""

import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from tools.tasks.workspace import TaskError


def run(command: Sequence[str | Path], cwd: Path, env: dict[str, str] | None = None) -> str:
    """Return a command's standard output; if it fails, raise with all that it printed."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words, cwd=cwd, env=env, capture_output=True, encoding="utf-8", errors="replace"
    )
    if done.returncode:
        raise TaskError(f"`{' '.join(words)}` failed:\n{done.stdout}{done.stderr}".rstrip())
    return done.stdout.strip()


def outside_variables() -> dict[str, str]:
    """Return this process's variables, less those that tie a child to the workspace."""
    ties = {"HATCH_ENV", "HATCH_ENV_ACTIVE", "KERAS_BACKEND", "PYTHONPATH", "VIRTUAL_ENV"}
    return {name: value for name, value in os.environ.items() if name not in ties}


class Environment:
    """A virtual environment that this process's pip installs into."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.scripts = path / ("Scripts" if os.name == "nt" else "bin")
        self.python = str(self.scripts / "python")
        if not (path / "pyvenv.cfg").exists():
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", str(path)], check=True)

    @property
    def variables(self) -> dict[str, str]:
        search = os.pathsep.join([str(self.scripts), os.environ.get("PATH", "")])
        return {**outside_variables(), "PATH": search}

    def install(self, *arguments: str, constraints: Iterable[str] = ()) -> None:
        limits = self.path / "constraints.txt"
        limits.write_text("\n".join(constraints), encoding="utf-8")
        pip = [sys.executable, "-m", "pip", "--python", self.python]
        options = ["--quiet", "--no-compile", "--constraint", str(limits)]
        run([*pip, "install", *options, *arguments], self.path, self.variables)

    def output(self, code: str) -> str:
        """Run Python code here and return what it prints."""
        return run([self.python, "-I", "-c", code], self.path, self.variables)

    def distributions(self) -> set[str]:
        names = self.output(
            "import importlib.metadata as m; print(*(d.name for d in m.distributions()))"
        )
        return {canonicalize_name(name) for name in names.split()}
