"""A bank in training: a queue on two ranks, and replay in continual learning."""

import itertools
import statistics
import tempfile
from pathlib import Path

import steps
import torch
import torch.distributed as dist
from torch import nn

from dynbuffer import MemoryBank


def time_queues(rank: int, store: str, size: int, rounds: int, baseline: str | None) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", store, rank=rank, world_size=2)
    bank = MemoryBank(size)
    ring = torch.rand(size, 128)
    bank.rows = ring.clone()
    keys = torch.rand(128, 128) + rank
    starts = itertools.cycle(range(0, size, 256))

    def by_hand() -> torch.Tensor:
        parts = [torch.empty_like(keys) for _ in range(2)]
        dist.all_gather(parts, keys)
        start = next(starts)
        ring[start : start + 256] = torch.cat(parts)
        return ring

    contenders = {
        "dynbuffer": lambda: (bank.append(keys), bank.rows),
        "ring buffer": by_hand,
        "ring with clone": lambda: by_hand().clone(),  # A pending backward pass needs this.
    }
    if baseline:  # Release 0.1 kept each rank's own rows, and gathered what a step needed.
        release = steps.import_release(baseline)
        own = release.MemoryBank(size // 2)
        whole = release.MemoryBank(size, replicated=True)
        own.append(ring[: size // 2] + rank)
        whole.append(ring)
        contenders["0.1, gather bank"] = lambda: (own.append(keys), release.gather(own))
        contenders["0.1, gather batch"] = lambda: (whole.append(release.gather(keys)), whole.rows)
    count = size // 512  # The bank moves its rows once in this many steps.
    report = steps.time_steps(contenders, count, rounds)
    if rank == 0:
        print(report)
    dist.barrier()


def bench_ranks(rounds: int, baseline: str | None) -> None:
    for size in 16_384, 65_536:
        print(f"Two gloo ranks each add 128 rows to a queue of {size:,} and read it", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            arguments = Path(folder, "store").as_uri(), size, rounds, baseline
            torch.multiprocessing.spawn(time_queues, arguments, nprocs=2)


def replay_accuracy(policy: str, seed: int) -> float:
    """Learn the digits two at a time, from a stream in which the odd ones are rare."""
    from sklearn.datasets import load_digits

    torch.manual_seed(seed)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    train, test = torch.randperm(len(labels)).split(1400)
    train = train[(labels[train] % 2 == 0) | (torch.rand(1400) < 0.1)]
    train = train[(labels[train] // 2).argsort(stable=True)]
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    bank = MemoryBank(50, policy, seed=seed)
    for batch in train.split(10):
        bank.append(images[batch], labels=labels[batch])
        for _ in range(5):
            old = bank.sample(10)
            inputs = torch.cat([images[batch], old.rows])
            targets = torch.cat([labels[batch], old["labels"]])
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
    return (model(images[test]).argmax(1) == labels[test]).float().mean().item()


def bench_replay(rounds: int) -> None:
    print(f"Test accuracy on digits with 50 rows of replay, over {rounds} seeds")
    for policy in "fifo", "reservoir", "balanced":
        scores = [replay_accuracy(policy, seed) for seed in range(rounds)]
        print(
            f"  {policy:<10}{statistics.mean(scores):5.0%} ({min(scores):.0%} to {max(scores):.0%})"
        )
