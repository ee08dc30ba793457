import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, configuration, settings

os.environ.update(
    HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1"
)
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
torch.set_num_threads(1)

settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("repeatable")

FRAMEWORK_WARNINGS = [
    r"ignore:`isinstance\(treespec, LeafSpec\)` is deprecated:FutureWarning",
    "ignore:The '.*_dataloader' does not have many workers",
    "ignore:(GPU|TPU) available but not used",
    "ignore:torch.distributed is disabled, unavailable or uninitialized:UserWarning",
    "ignore:The .grad attribute of a Tensor that is not a leaf:UserWarning",  # At a graph break.
    "ignore:Be aware that when using `ckpt_path`, callbacks used to create:UserWarning",
    r"ignore:`torch\.jit\.\w+` is deprecated",
]


def pytest_configure(config):
    for line in FRAMEWORK_WARNINGS:
        config.addinivalue_line("filterwarnings", line)
    # Hypothesis caches what it reads from the source even without a database.
    config.hypothesis_home = tempfile.TemporaryDirectory()
    configuration.set_hypothesis_home_dir(config.hypothesis_home.name)
    config.add_cleanup(config.hypothesis_home.cleanup)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[False, True], ids=["copying", "swapping"])
def swap_mode(request):
    """Both of PyTorch's ways to load a tensor."""
    torch.__future__.set_swap_module_params_on_conversion(request.param)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


class Ranks:
    """Two processes in one gloo group, started once because importing takes seconds."""

    def __init__(self, folders):
        self.folders, self.processes = folders, []

    def run(self, function, folder):
        if not self.processes:
            store = self.folders.mktemp("group") / "store"
            command = [sys.executable, "-B", Path(__file__).with_name("rank_worker.py"), store]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self.processes = [subprocess.Popen([*command, rank], **pipes) for rank in "01"]
        task = [function.__code__.co_filename, function.__name__, str(folder), FRAMEWORK_WARNINGS]
        for process in self.processes:
            print(json.dumps(task), file=process.stdin, flush=True)
        with ThreadPoolExecutor() as pool:
            answers = [pool.submit(process.stdout.readline) for process in self.processes]
            for answer in as_completed(answers):
                if failure := json.loads(answer.result() or '"a rank died"'):
                    self.stop()  # The other rank may be waiting for this one.
                    pytest.fail(failure, pytrace=False)

    def stop(self):
        for process in self.processes:
            process.kill()
        while self.processes:
            with self.processes.pop():
                pass


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    ranks = Ranks(tmp_path_factory)
    yield ranks
    ranks.stop()


@pytest.fixture
def on_two_ranks(ranks, tmp_path):
    """Call a function of the test's file as `function(rank, tmp_path)` on both ranks."""
    return lambda function: ranks.run(function, tmp_path)
