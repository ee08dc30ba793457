"""Measure dynbuffer beside stock PyTorch: `tools/run bench dynbuffer [load] [append] [memory] ...`.

Contenders take turns in one process after a warm-up. A ratio is the median over the rounds,
followed by its quartiles.
"""

import argparse
import gc
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import neighbours
import steps
import torch
import training
from torch import nn

import dynbuffer
from dynbuffer import DynamicBufferModule, MemoryBank

WIDTH = 128
TOTAL_ROWS = (64 << 20) // (4 * WIDTH)
APPENDS = (257, 1025, 2000)

# Prepares a run, and returns the part of it that is timed.
Contender = Callable[[], Callable[[], object]]


def compare(label: str, ours: Contender, peer: Contender, rounds: int) -> None:
    times: dict[Contender, list[float]] = {ours: [], peer: []}
    for turn in range(rounds + 1):
        for contender in (ours, peer) if turn % 2 else (peer, ours):
            run = contender()
            gc.collect(1)
            start = time.perf_counter()
            result = run()
            times[contender].append(time.perf_counter() - start)
            del result, run
    mine = times[ours][1:]
    theirs = times[peer][1:]
    low, ratio, high = statistics.quantiles([a / b for a, b in zip(mine, theirs, strict=True)])
    print(
        f"{label:<46}{statistics.median(mine) * 1e3:8.1f} ms{statistics.median(theirs) * 1e3:8.1f}"
        f" ms  {ratio:5.2f}x ({low:.2f} to {high:.2f})",
        flush=True,
    )


def model_of(cls: type[nn.Module], layout: tuple[int, ...], shape: tuple[int, ...]) -> nn.Module:
    """A tree with `layout[i]` children at depth i, and `layout[-1]` buffers in each leaf."""
    if len(layout) > 1:
        return nn.ModuleList(model_of(cls, layout[1:], shape) for _ in range(layout[0]))
    module = cls()
    for index in range(layout[0]):
        module.register_buffer(f"b{index}", torch.rand(shape))
    return module


def loader(cls: type[nn.Module], layout: tuple[int, ...], load: Callable[..., object]) -> Contender:
    state = model_of(nn.Module, layout, (8, 16)).state_dict()

    def prepare() -> Callable[[], object]:
        model = model_of(cls, layout, (8, 16) if cls is nn.Module else (0,))
        return lambda: load(model, state)

    return prepare


def bench_load(rounds: int) -> None:
    print("Loading into empty dynamic buffers, beside a stock load into buffers of the right shape")
    stock = nn.Module.load_state_dict
    for label, layout, load in [
        ("5,000 buffers in one module", (5000,), stock),
        ("5,000 buffers, one to a module", (50, 100, 1), stock),
        ("5,000 buffers in one module, all or nothing", (5000,), dynbuffer.load_state_dict),
        ("5,000 buffers, one to a module, all or nothing", (50, 100, 1), dynbuffer.load_state_dict),
    ]:
        ours = loader(DynamicBufferModule, layout, load)
        peer = loader(nn.Module, layout, stock)
        compare(label, ours, peer, rounds)


def batches(count: int):
    """Each batch is a new tensor, as it is when a model computes it."""
    source = torch.rand(-(-TOTAL_ROWS // count), WIDTH)
    for index in range(count):
        size = TOTAL_ROWS * (index + 1) // count - TOTAL_ROWS * index // count
        yield source[:size] + index


def with_bank(source) -> torch.Tensor:
    bank = MemoryBank()
    for batch in source:
        bank.append(batch)
    return bank.rows


def with_list(source) -> torch.Tensor:
    return torch.cat(list(source))


def with_copies(source) -> torch.Tensor:
    """A list that, like a bank, is safe from later changes to a batch."""
    return torch.cat([batch.clone() for batch in source])


def bench_append(rounds: int) -> None:
    def filler(fill: Callable[..., object], count: int, ready: bool) -> Contender:
        def prepare() -> Callable[[], object]:
            source = list(batches(count)) if ready else batches(count)
            return lambda: fill(source)

        return prepare

    print("Appending 64 MiB and reading once, beside a list and one cat")
    for ready, how, fill in [
        (False, "made in the loop", with_list),
        (True, "in memory, list of copies", with_copies),
        (True, "in memory, list of references", with_list),
    ]:
        for count in APPENDS:
            ours = filler(with_bank, count, ready)
            peer = filler(fill, count, ready)
            compare(f"{count:,} batches {how}", ours, peer, rounds)


def print_peak(name: str, count: str) -> None:
    """Run in a process of its own, so that no run inherits another's heap."""
    fill = {"bank": with_bank, "list": with_list}[name]
    fill(torch.rand(64, WIDTH) + 1 for _ in range(20))
    peak = neighbours.peak_bytes(lambda: fill(batches(int(count))))
    print(f"{name}: {peak / (TOTAL_ROWS * WIDTH * 4):.2f}x at {count} appends")


def bench_memory(rounds: int) -> None:
    if sys.platform != "linux":
        print("Peak memory is measured on Linux only")
        return
    print("Peak resident memory over the data's 64 MiB")
    for name in "bank", "list":
        for count in APPENDS:
            subprocess.run([sys.executable, __file__, "--peak-of", name, str(count)], check=True)


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return next(names, platform.processor())


def main() -> None:
    parts = {"load": bench_load, "append": bench_append, "memory": bench_memory}
    parts |= {"steps": steps.bench_steps, "ranks": training.bench_ranks}
    parts |= {"replay": training.bench_replay}
    default = list(parts)
    # These need the environment of `tools/run bench dynbuffer --env vision`.
    parts |= {
        "search": neighbours.bench_search,
        "coreset": neighbours.bench_coreset,
        "patchcore": neighbours.bench_patchcore,
    }
    parts["sample"] = steps.bench_sample  # This needs `--env rl`.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--baseline", help="the src folder of release 0.1, for steps and ranks")
    parser.add_argument("--peak-of", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peak_of:
        print_peak(*options.peak_of)
        return
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no part is named {', '.join(sorted(unknown))}")
    for name in "steps", "ranks":
        parts[name] = partial(parts[name], baseline=options.baseline)
    pages = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    print(
        f"{cpu_name()}, {torch.get_num_threads()} threads, Python {platform.python_version()}, "
        f"torch {torch.__version__}, dynbuffer {dynbuffer.__version__}"
        + (f", huge pages: {pages.read_text().strip()}" if pages.exists() else "")
    )
    for name in options.parts or default:
        print()
        parts[name](options.rounds)


if __name__ == "__main__":
    main()
