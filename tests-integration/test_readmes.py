"""Every example in every package's README runs, and every link in the docs leads somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tools.tasks import readme
from tools.tasks.environment import Environment
from tools.tasks.workspace import NO_TENSORRT, ROOT, packages, read_text

PACKAGES = packages()


@pytest.mark.parametrize("package", PACKAGES.values(), ids=list(PACKAGES))
def test_the_examples_run(package, tmp_path):
    if not package.runs_here:
        pytest.skip(NO_TENSORRT)
    examples = readme.package_examples(package)
    assert examples
    variables = Environment(Path(sys.prefix)).variables
    assert readme.run_examples(examples, sys.executable, tmp_path, variables)


def test_links_lead_to_files():
    pages = subprocess.check_output(["git", "ls-files", "*.md"], cwd=ROOT, text=True).splitlines()
    targets = [
        (ROOT / page).parent / link
        for page in pages
        for link in re.findall(r"\]\((?!https?:)([^)#\s]+)", read_text(ROOT / page))
    ]
    assert targets
    assert [target for target in targets if not target.exists()] == []
