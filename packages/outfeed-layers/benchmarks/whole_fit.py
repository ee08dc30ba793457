"""The CPU time of a whole `fit` with HealthCheck. `run.py` starts this with the right backend.

Each contender has a new process, so that none gains from another's caches or allocator. All run
at once on one core, so that the machine's drift falls on all alike and no thread waits by spinning.
A second plain `fit` is the control, whose ratio shows the noise.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
from measure import machine, prepared, wait_for_backend
from models import CASES

from outfeed_layers import HealthCheck

STEPS_PER_EPOCH = 50
FIRST_STEPS = 10  # By then every variant of the step has been compiled.
CONTENDERS = ("plain", "control", "HealthCheck")
# By default, glibc returns memory to the system at thresholds that drift. The page faults that
# follow slow one of two equal fits by several per cent.
KEEP_MEMORY = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
}


@dataclass(frozen=True)
class Seconds:
    """`fixed` is what the fit takes beyond its steps: compilation, the diagnosis and the page."""

    total: float
    per_step: float
    fixed: float


class Clock(keras.callbacks.Callback):
    """Reads the CPU time after the first steps and after each epoch."""

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch == FIRST_STEPS and not hasattr(self, "first"):
            wait_for_backend()
            self.first = time.process_time()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.last = time.process_time()


def time_fit(contender: str, name: str, mode: str, epochs: int) -> Seconds:
    case = CASES[name]
    model, x, y = prepared(case, mode, 1)
    model.train_on_batch(x, y)  # Keeps the backend's start-up out of the timed fits.
    model, x, y = prepared(case, mode, STEPS_PER_EPOCH)
    with tempfile.TemporaryDirectory() as folder:
        start, clock = time.process_time(), Clock()
        is_checked = contender == "HealthCheck"
        checks = [HealthCheck(Path(folder, "health.html"), verbose=False)] if is_checked else []
        model.fit(x, y, case.batch_size, epochs, 0, [*checks, clock], shuffle=False)
        total = time.process_time() - start
    steps = epochs * STEPS_PER_EPOCH
    per_step = (clock.last - clock.first) / (steps - FIRST_STEPS)
    return Seconds(total, per_step, total - steps * per_step)


def main(mode: str, steps: str, *names: str) -> None:
    print(machine())
    if hasattr(os, "sched_setaffinity"):  # Linux only. The contenders inherit it.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.environ.update(KEEP_MEMORY)
    epochs = max(int(steps) // STEPS_PER_EPOCH, 1)
    context = multiprocessing.get_context("spawn")
    for name in names:
        with ProcessPoolExecutor(len(CONTENDERS), context, max_tasks_per_child=1) as pool:
            jobs = [pool.submit(time_fit, each, name, mode, epochs) for each in CONTENDERS]
            results = [job.result() for job in jobs]
        print(f"{mode}, {name}, {epochs * STEPS_PER_EPOCH} steps, in CPU time:")
        plain = results[0]
        for contender, each in zip(CONTENDERS, results, strict=True):
            print(
                f"  {contender:12} whole fit {each.total:6.2f} s ({each.total / plain.total:.3f}×)"
                f"  step {each.per_step * 1e3:7.2f} ms ({each.per_step / plain.per_step:.3f}×)"
                f"  fixed {each.fixed:5.2f} s ({each.fixed - plain.fixed:+.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
