import doctest
import re
import subprocess
import sys
from pathlib import Path

import pytest

import dynbuffer
import dynbuffer.lightning

ROOT = Path(__file__).parents[1]


def test_the_public_names():
    assert dynbuffer.__all__ == [
        "AveragedModel",
        "DynamicBufferMixin",
        "DynamicBufferModule",
        "MemoryBank",
        "PreTrainedMixin",
        "gather",
        "gather_state_dict",
        "keep_per_rank",
        "load_state_dict",
        "make_dynamic",
        "sized_state_dict",
    ]
    assert dynbuffer.lightning.__all__ == ["EMAWeightAveraging", "PerRankBanks", "WeightAveraging"]


def test_only_torch_is_needed_and_a_missing_lightning_is_explained():
    script = """
import sys
sys.modules.update(dict.fromkeys(["lightning", "transformers", "safetensors"]))
import dynbuffer
assert not {"torch._dynamo", "torch.distributed.checkpoint"} & set(sys.modules)
import dynbuffer.lightning
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install lightning" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("module", [dynbuffer._bank, dynbuffer._module])
def test_docstring_examples(module):
    result = doctest.testmod(module)
    assert result.attempted > 0
    assert result.failed == 0


PAGES = [p for p in sorted(ROOT.glob("**/*.md")) if "```python" in p.read_text(encoding="utf-8")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    exec(compile("\n".join(blocks), page.name, "exec"), {"__name__": __name__})
