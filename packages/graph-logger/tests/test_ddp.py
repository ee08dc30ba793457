import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import expect, found, only, wires

from graph_logger import Graph


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, Path(__file__).with_name("ddp_run.py")]
    ranks = [
        subprocess.Popen(command, cwd=folder, env=os.environ | shared | {"LOCAL_RANK": rank})
        for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    return folder


def report(runs, name, rank):
    return json.loads((runs / f"{name}-{rank}.json").read_text())


@pytest.mark.parametrize("name", ["batch", "example"])
def test_rank_zero_logs_and_training_is_bit_identical(runs, name):
    for rank in (0, 1):
        plain, logged = report(runs, "plain", rank), report(runs, name, rank)
        assert (logged["error"], logged["has_graph"]) == ("", [rank == 0])
        assert logged["state"] == plain["state"]
        assert len(logged["state"]["bank"]) == 24
    (events,) = (runs / name / "version_0").glob("events.*")
    assert events.read_bytes().count(b"head/weight") == 2  # As a node and as an input: one graph.


def test_the_graph_follows_a_collective_into_the_bank(runs):
    graph = Graph.load(runs / "batch/version_0/model_graph.json")
    assert wires(graph) >= expect("batch[0]>all_gather all_gather>stack flatten>cat cat>bank")
    assert only(graph, kind="update", name="bank").shapes == ((12, 4),)
    assert not graph.findings


def test_the_graph_names_the_cause_of_ddps_error(runs):
    assert "not used in producing the loss" in report(runs, "unused", 0)["error"]
    graph = Graph.load(runs / "unused/version_0/model_graph.json")
    assert found(graph, "unused_parameter") == {"unused.weight", "unused.bias"}
