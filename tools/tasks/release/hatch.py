"""Call the hatch that `tools/run` installed."""

import os
from pathlib import Path

from tools.tasks.environment import outside_variables, run
from tools.tasks.workspace import ROOT


def hatch(project: Path, *arguments: str | Path) -> str:
    program = ROOT / ".tools" / "hatch" / ("Scripts" if os.name == "nt" else "bin") / "hatch"
    return run([program, *arguments], project, outside_variables())
