"""Messages between ranks that wait for nobody: they go through the process group's store.

Only rank zero knows the log folders and has the trackers, but a failure may be any rank's.
"""

import gzip
import json

from torch import distributed

from graph_logger.formats import json_file
from graph_logger.graph import Graph
from graph_logger.recorder import compat
from graph_logger.recorder.isolation import is_distributed


def rank() -> int:
    """This process's rank, or 0 if it is alone."""
    return distributed.get_rank() if is_distributed() else 0


def share_folders(name: str, folders: list[str]) -> None:
    """On rank zero, at the start of a run: tell the others where the files go."""
    _put(f"{name}/failure", b"")
    _put(f"{name}/folders", json.dumps(folders).encode())


def shared_folders(name: str) -> list[str] | None:
    """Rank zero's folders, if it has shared them."""
    text = _get(f"{name}/folders")
    return json.loads(text) if text else None


def claim(name: str, folders: list[str]) -> bool:
    """Whether this rank is the first to ask for the files of this name in these folders."""
    key = f"graph_logger/{name}/owner/{json.dumps(folders)}"
    return int(compat.process_group_store().compare_set(key, "", str(rank()))) == rank()


def send_failure(name: str, graph: Graph) -> None:
    """Leave a graph for rank zero to give to its trackers."""
    _put(f"{name}/failure", json_file.to_json(graph).encode())


def received_failure(name: str) -> Graph | None:
    """The graph that another rank has left, if there is one yet."""
    text = _get(f"{name}/failure")
    return json_file.parse(text, "another rank's graph") if text else None


def _put(key: str, value: bytes) -> None:
    compat.process_group_store().set(f"graph_logger/{key}", gzip.compress(value, 1))


def _get(key: str) -> bytes:
    store = compat.process_group_store()
    key = f"graph_logger/{key}"
    return gzip.decompress(store.get(key)) if store.check([key]) else b""
