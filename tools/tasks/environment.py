"""Virtual environments beside the workspace's own."""

import os
import subprocess
import sys
from pathlib import Path


class Environment:
    """A virtual environment that this process's pip installs into."""

    def __init__(self, path: Path) -> None:
        self.scripts = path / ("Scripts" if os.name == "nt" else "bin")
        self.python = str(self.scripts / "python")
        if not (path / "pyvenv.cfg").exists():
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", str(path)], check=True)

    def pip(self, *arguments: str) -> None:
        command = [sys.executable, "-m", "pip", "--python", self.python, *arguments]
        subprocess.run(command, check=True)

    def output(self, code: str) -> str:
        """Run Python code here and return what it prints."""
        return subprocess.check_output([self.python, "-I", "-c", code], text=True).strip()
