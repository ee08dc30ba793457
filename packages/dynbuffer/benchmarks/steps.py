"""The cost of one training step's calls, beside torchrl, hand-written code and an older release."""

import importlib
import statistics
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from types import ModuleType

import torch

from dynbuffer import MemoryBank


def import_release(folder: str) -> ModuleType:
    """Import the dynbuffer in this folder, without replacing the installed one."""

    def take_modules() -> dict[str, ModuleType]:
        names = [name for name in sys.modules if name.split(".")[0] == "dynbuffer"]
        return {name: sys.modules.pop(name) for name in names}

    installed = take_modules()
    sys.path.insert(0, folder)
    release = importlib.import_module("dynbuffer")
    sys.path.pop(0)
    take_modules()
    sys.modules.update(installed)
    return release


def time_steps(contenders: dict[str, Callable[[], object]], count: int, rounds: int) -> str:
    """Each one's time for a step and its ratio to the first's, after a round of warm-up."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, step in contenders.items():
            start = time.perf_counter()
            for _ in range(count):
                step()
            times[name].append((time.perf_counter() - start) / count)
    ours = next(iter(times.values()))[1:]
    lines = []
    for name, (_, *own) in times.items():
        ratios = [a / b for a, b in zip(own, ours, strict=True)]
        lines.append(
            f"  {name:<18}{statistics.median(own) * 1e6:9.0f} us {statistics.median(ratios):6.2f}x "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )
    return "\n".join(lines)


def bench_steps(rounds: int, baseline: str | None) -> None:
    kinds = {"dynbuffer": MemoryBank}
    if baseline:
        kinds["baseline"] = import_release(baseline).MemoryBank
    batch = torch.rand(8, 128)

    def step(kind: type, max_rows: int | None, is_read: bool) -> Callable[[], object]:
        bank = kind(max_rows)
        bank.append(torch.rand(8000, 128))
        return lambda: (bank.append(batch), is_read and bank.rows)

    print("Appending 8 rows of 128 numbers to a growing bank")
    print(time_steps({name: step(kind, None, False) for name, kind in kinds.items()}, 1000, rounds))
    print("Appending them to a full queue of 8,000, and reading it")
    queue = [torch.rand(8000, 128)]
    contenders = {name: step(kind, 8000, True) for name, kind in kinds.items()}
    contenders["torch.cat"] = lambda: queue.append(torch.cat([queue.pop()[8:], batch]))
    print(time_steps(contenders, 1000, rounds))


def bench_sample(rounds: int) -> None:
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    print(f"torchrl {version('torchrl')}")
    batch = torch.rand(32, 3, 32, 32)

    def compare(size: int) -> str:
        bank = MemoryBank(size, "reservoir")
        buffer = ReplayBuffer(storage=LazyTensorStorage(size))
        for _ in range(size // 500):
            bank.append(rows := batch[:1].expand(500, -1, -1, -1))
            buffer.extend(rows)
        contenders = {
            "dynbuffer": lambda: (bank.sample(32).rows, bank.append(batch)),
            "torchrl": lambda: (buffer.sample(32), buffer.extend(batch)),
        }
        return time_steps(contenders, 50, rounds)

    for size in 1000, 10_000, 50_000:
        print(f"Drawing 32 images of 3 x 32 x 32 from a full {size:,}, and adding 32")
        print(compare(size))
