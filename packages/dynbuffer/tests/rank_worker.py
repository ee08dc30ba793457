"""One of the two ranks behind the `on_two_ranks` fixture. It takes tasks on standard input."""

import json
import os
import runpy
import sys
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist


def main(store, rank):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ.update(LOCAL_RANK=rank, MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", Path(store).as_uri(), rank=int(rank), world_size=2)
    for line in sys.stdin:
        path, name, folder, expected_warnings = json.loads(line)
        failure = None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                for entry in expected_warnings:
                    warnings.filterwarnings("ignore", entry.split(":")[1])
                torch.manual_seed(0)
                runpy.run_path(path)[name](int(rank), Path(folder))
        except BaseException:  # pytest's failures are not Exceptions.
            failure = f"On rank {rank}: {traceback.format_exc()}"
        print(json.dumps(failure), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
