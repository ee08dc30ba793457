"""Search, coreset and PatchCore beside `cdist`, anomalib and faiss."""

import contextlib
import io
import statistics
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import torch

from dynbuffer import MemoryBank

Contenders = dict[str, Callable[[], object]]


def peak_bytes(run: Callable[[], object]) -> int:
    """How far resident memory rises during the call. This works on Linux only."""

    def resident(field: str) -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024

    before = resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    run()
    return resident("VmHWM") - before


def take_turns(contenders: Contenders, rounds: int, describe: Callable[[object], str]) -> None:
    """Print each one's time, and its ratio to the first's. The warm-up measures memory."""
    peaks = {name: peak_bytes(run) for name, run in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    results = {}
    for _ in range(rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            results[name] = run()
            times[name].append(time.perf_counter() - start)
    ours = next(iter(times.values()))
    for name, own in times.items():
        ratios = [a / b for a, b in zip(own, ours, strict=True)]
        print(
            f"  {name:<10}{statistics.median(own):7.3f} s {statistics.median(ratios):6.2f}x "
            f"({min(ratios):.2f} to {max(ratios):.2f}) {peaks[name] / 1e6:6.0f} MB  "
            f"{describe(results[name])}",
            flush=True,
        )


def bank_of(rows: torch.Tensor) -> MemoryBank:
    bank = MemoryBank()
    bank.rows = rows
    return bank


def bench_search(rounds: int) -> None:
    print(f"anomalib {version('anomalib')}, faiss {version('faiss-cpu')}")
    for size, count, offset in (500_000, 256, 0), (4_096, 4_096, 0), (4_096, 4_096, 100):
        print(f"The nearest of {size:,} x 384 rows for {count:,} queries, around {offset}")
        compare_searches(size, count, offset, rounds)


def compare_searches(size: int, count: int, offset: int, rounds: int) -> None:
    import faiss
    from anomalib.models.image.patchcore.torch_model import PatchcoreModel

    torch.manual_seed(0)
    rows = torch.randn(size, 384).add_(offset)
    queries = torch.randn(count, 384) + offset
    bank = bank_of(rows)
    patchcore = SimpleNamespace(memory_bank=rows, euclidean_dist=PatchcoreModel.euclidean_dist)
    index = faiss.IndexFlatL2(384)
    index.add(rows.numpy())
    contenders = {
        "dynbuffer": lambda: bank.search(queries)[1],
        "cdist": lambda: torch.cdist(queries, rows).min(1).indices,
        "anomalib": lambda: PatchcoreModel.nearest_neighbors(patchcore, queries, 1)[1],
        "faiss": lambda: torch.from_numpy(index.search(queries.numpy(), 1)[1]),
    }
    peak = peak_bytes(contenders["dynbuffer"])
    print(f"  The first search raises resident memory by {peak / 1e6:.0f} MB")
    exact = queries.double()
    truth = torch.cat([torch.cdist(exact, part.double()).float() for part in rows.split(2**13)], 1)
    truth = truth.argmin(1)
    take_turns(contenders, rounds, lambda found: f"{(found.flatten() != truth).sum()} wrong")


def crops(count: int) -> torch.Tensor:
    """Random crops of scikit-image's sample photographs."""
    from skimage import data

    photos = [torch.tensor(load()).permute(2, 0, 1) / 255 for load in (data.astronaut, data.coffee)]
    corners = torch.randint(140, (count, 2)).tolist()
    return torch.stack(
        [photos[i % 2][:, y : y + 256, x : x + 256] for i, (y, x) in enumerate(corners)]
    )


def anomalib_patchcore():
    from anomalib.models.image.patchcore.torch_model import PatchcoreModel

    return PatchcoreModel(["layer2", "layer3"], "resnet18", pre_trained=False, num_neighbors=1)


def bench_coreset(rounds: int) -> None:
    torch.manual_seed(0)
    model = anomalib_patchcore().train()
    features = torch.cat([model(images) for images in crops(40).split(8)])
    for label, rows in ("normal numbers", torch.randn(40_960, 384)), ("patch features", features):
        print(f"A coreset of 1% of {len(rows):,} x {rows.shape[1]} {label}")
        compare_coresets(rows, rounds)


def compare_coresets(rows: torch.Tensor, rounds: int) -> None:
    from anomalib.models.components import KCenterGreedy

    def theirs() -> list[int]:
        with contextlib.redirect_stderr(io.StringIO()):
            return KCenterGreedy(rows, 0.01).select_coreset_idxs()

    def cover(picks: object) -> str:
        return f"farthest row at {bank_of(rows[picks]).search(rows)[0].max():.3f}"

    bank = bank_of(rows)
    take_turns(
        {"dynbuffer": lambda: bank.coreset(len(rows) // 100), "anomalib": theirs}, rounds, cover
    )


def bench_patchcore(rounds: int) -> None:
    """The README's class against anomalib's model, with the same features and the same coreset."""
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    names: dict = {}
    exec(readme.split("```python\n")[1].split("\nmodel = ")[0], names)
    torch.manual_seed(0)
    theirs = anomalib_patchcore().eval()

    class Backbone(torch.nn.Module):
        def forward(self, images: torch.Tensor) -> torch.Tensor:
            layers = theirs.feature_extractor(images)
            return theirs.generate_embedding(
                {n: theirs.feature_pooler(t) for n, t in layers.items()}
            )

    ours = names["PatchCore"](Backbone())
    normal, test = crops(16).split(8)
    ours.bank.append(ours.patches(normal).flatten(0, 1))
    ours.bank.keep(ours.bank.coreset(len(ours.bank) // 10))
    theirs.memory_bank = ours.bank.rows
    test[::2, :, 100:130, 100:130] = 1
    expected = theirs(test).pred_score
    error = ((ours(test) - expected) / expected).abs().max()
    print(f"The README's PatchCore differs from anomalib's scores by at most {error:.1e} of each")
    torch.testing.assert_close(ours(test), expected, rtol=1e-3, atol=0)
