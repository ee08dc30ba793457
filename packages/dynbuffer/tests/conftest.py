import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import pytest
import torch

os.environ.update(
    HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1"
)
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
torch.set_num_threads(1)

FRAMEWORK_WARNINGS = [
    "ignore:invalid escape sequence",  # In a library that was installed without compiling it.
    r"ignore:`isinstance\(treespec, LeafSpec\)` is deprecated:FutureWarning",
    "ignore:The '.*_dataloader' does not have many workers",
    "ignore:(GPU|TPU) available but not used",
    "ignore:torch.distributed is .*unavailable or uninitialized:UserWarning",
    "ignore:The .grad attribute of a Tensor that is not a leaf:UserWarning",  # At a graph break.
    "ignore:Be aware that when using `ckpt_path`, callbacks used to create:UserWarning",
    r"ignore:FSDP\.state_dict_type:FutureWarning",
    "ignore:.*ShardedTensor",
    "ignore:TypedStorage is deprecated",
    "ignore:.*`NO_SHARD`",
    "ignore:`load_state_dict` is deprecated:FutureWarning",
    "ignore:Multiple backends are registered with this ProcessGroup",
    "ignore:`_get_pg_default_device` will be deprecated",
    r"ignore:`torch\.jit\.\w+` is deprecated",
]


def pytest_configure(config):
    for line in FRAMEWORK_WARNINGS:
        config.addinivalue_line("filterwarnings", line)
    if importlib.util.find_spec("hypothesis"):  # The GPU tests do without it.
        configure_hypothesis(config)


def configure_hypothesis(config):
    from hypothesis import HealthCheck, configuration, settings

    settings.register_profile(
        "repeatable",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    settings.load_profile("repeatable")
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
    """Processes that form a gloo group for each task. Starting them takes seconds."""

    def __init__(self, folders):
        self.folders = folders
        self.processes = []

    def run(self, function, folder, world):
        for rank in range(len(self.processes), world):
            command = [sys.executable, "-B", Path(__file__).with_name("rank_worker.py"), str(rank)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            env = {**os.environ, "OMP_NUM_THREADS": "1"}  # As under torchrun, or Accelerate warns.
            self.processes.append(subprocess.Popen(command, env=env, **pipes))
        store = (self.folders.mktemp("group") / "store").as_uri()
        task = [function.__code__.co_filename, function.__name__, str(folder), store, world]
        for process in self.processes[:world]:
            print(json.dumps([*task, FRAMEWORK_WARNINGS]), file=process.stdin, flush=True)
        with ThreadPoolExecutor() as pool:
            answers = [pool.submit(process.stdout.readline) for process in self.processes[:world]]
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
def on_ranks(ranks, tmp_path):
    """Call a function of the test's file as `function(rank, tmp_path)` on `world` ranks."""
    return lambda world, function: ranks.run(function, tmp_path, world)
