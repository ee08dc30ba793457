"""The time of one step, in one mode. `run.py` starts this with the right backend."""

import contextlib
import gc
import importlib
import math
import os
import platform
import random
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from models import CASES, Case

from outfeed_layers import HealthCheck, tap

TAPS: dict[str, dict[str, Any]] = {
    "statistics": {"statistics": True, "gradients": True},
    "values": {"gradients": True},
}
CHECKS = {"sampled": 1, "unsampled": 10**9}  # HealthCheck's `every`.


class Timer(keras.callbacks.Callback):
    """Holds its `fit` until `one_round` is called, and then times one epoch.

    The clock runs until every recorded value is in the user's hands, on the host.
    """

    def __init__(self, lead_in: int) -> None:
        super().__init__()
        self.lead_in = lead_in
        self.each_step: Callable[[], Any] = lambda: None
        self.collect: Callable[[], Any] = lambda: None
        self.turn, self.done = threading.Semaphore(0), threading.Semaphore(0)
        self.is_last = False
        self.seconds = math.nan  # Of the latest whole epoch.

    def start_fit(self, model: keras.Model, *args: Any, callbacks: list[Any]) -> None:
        """Run `fit` on a thread of its own, up to its first epoch."""

        def run() -> None:
            try:
                model.fit(*args, shuffle=False, verbose=0, callbacks=[*callbacks, self])
            except Exception:
                traceback.print_exc()
                os._exit(1)  # The other contenders would wait for their turn forever.
            self.done.release()

        threading.Thread(target=run, daemon=True).start()
        self.done.acquire()

    def one_round(self, is_last: bool) -> float:
        self.is_last = is_last
        self.turn.release()
        self.done.acquire()
        return self.seconds

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.done.release()
        self.turn.acquire()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch == self.lead_in:
            wait_for_backend()
            if batch:
                self.collect()
            self.start = time.perf_counter()
        self.each_step()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.collect()
        self.seconds = time.perf_counter() - self.start
        self.model.stop_training = self.is_last


def wait_for_backend() -> None:
    if keras.backend.backend() == "jax":  # The only one that runs ahead on a CPU.
        import jax

        jax.block_until_ready(jax.live_arrays())


def second_pass(model: keras.Model, mode: str, batch: Any) -> Callable[[], Any]:
    """The cheapest form of the usual method: compiled, and only as far as the last tap."""
    outputs = [layer.output for layer in model.layers if layer.name.startswith("tapped")]
    probe = keras.Model(model.inputs[0], outputs)
    batch = keras.ops.convert_to_tensor(batch)
    if mode == "torch":
        import torch

        forward = torch.no_grad()(probe)
        return lambda: [output.numpy() for output in forward(batch)]
    if mode == "jax":
        import jax

        # The weights are read once, so this omits the synchronisation of a real callback.
        weights = [weight.value.copy() for weight in probe.trainable_variables]
        fixed = [variable.value.copy() for variable in probe.non_trainable_variables]
        forward = jax.jit(lambda weights, x: probe.stateless_call(weights, fixed, x)[0])
        return lambda: [np.asarray(output) for output in forward(weights, batch)]
    import tensorflow as tf

    forward = tf.function(probe, jit_compile=mode == "tf-xla", autograph=False)
    return lambda: [np.asarray(output) for output in forward(batch)]


def prepared(case: Case, mode: str, steps: int, per_execution: int = 1) -> tuple[Any, Any, Any]:
    """A compiled model, and random data for that many steps. Every call gives the same."""
    keras.utils.set_random_seed(0)
    model, rng = case.build(), np.random.default_rng(0)
    model.compile(
        "adam",
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        jit_compile=mode in ("tf-xla", "jax"),
        steps_per_execution=per_execution,
    )
    x = rng.random((case.batch_size * steps, *model.input_shape[1:]), "float32")
    x = (1000 * x).astype("int32") if model.inputs[0].dtype == "int32" else x
    return model, x, rng.integers(10, size=len(x))


def contender(
    variant: str, case: Case, mode: str, per_execution: int, stack: contextlib.ExitStack
) -> tuple[keras.Model, Timer]:
    """Each trains in one long `fit`, on a thread of its own, and only one runs at a time."""
    lead_in = case.lead_in * per_execution
    steps = lead_in + math.ceil(case.steps / per_execution) * per_execution
    model, x, y = prepared(case, mode, steps, per_execution)
    timer, callbacks = Timer(lead_in), []
    if variant in TAPS:
        timer.collect = stack.enter_context(tap(model, case.filters, **TAPS[variant])).dequeue
    elif variant in CHECKS:
        callbacks.append(HealthCheck(every=CHECKS[variant], verbose=False))
    elif variant == "second-pass":
        forward, kept = second_pass(model, mode, x[: case.batch_size]), []
        timer.each_step = lambda: kept.extend(forward() for _ in range(per_execution))
        timer.collect = kept.clear

    timer.start_fit(model, x, y, case.batch_size, 10**6, callbacks=callbacks)
    timer.one_round(False)  # Compiles.
    return model, timer


def measure(name: str, mode: str, rounds: int, per_execution: int, chosen: list[str]) -> None:
    case = CASES[name]
    chosen = [variant for variant in chosen if variant != "second-pass" or case.filters]
    variants = ["untapped", *chosen]
    seconds: dict[str, list[float]] = {variant: [] for variant in variants}
    with contextlib.ExitStack() as stack:
        contenders = {v: contender(v, case, mode, per_execution, stack) for v in variants}
        gc.collect()
        gc.freeze()  # A full collection over the frameworks' objects would land on one contender.
        order = random.Random(0)
        for number in range(rounds):
            for variant in order.sample(variants, len(variants)):
                seconds[variant].append(contenders[variant][1].one_round(number + 1 == rounds))

    steps = math.ceil(case.steps / per_execution) * per_execution
    print(f"{mode}, {name}: untapped step {np.median(seconds['untapped']) / steps * 1e3:.1f} ms")
    for variant in chosen:
        ratios = np.divide(seconds[variant], seconds["untapped"])
        low, median, high = np.percentile(ratios, [25, 50, 75])
        weights = compare(contenders[variant][0], contenders["untapped"][0])
        print(
            f"  {variant:12} {median:.3f}×  (quartiles {low:.2f} to {high:.2f})  {weights}",
            flush=True,
        )


def compare(model: keras.Model, other: keras.Model) -> str:
    gap = max(
        np.abs(a - b).max() for a, b in zip(model.get_weights(), other.get_weights(), strict=True)
    )
    return f"weights differ by up to {gap:.1e}" if gap else "weights bit-identical"


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor()


def machine() -> str:
    backend = importlib.import_module(keras.backend.backend())
    return (
        f"{cpu_name()}, {os.cpu_count()} cores; Python {platform.python_version()}, "
        f"Keras {keras.__version__}, {backend.__name__} {backend.__version__}"
    )


def main(mode: str, rounds: str, per_execution: str, variants: str, *names: str) -> None:
    print(machine())
    for name in names:
        measure(name, mode, int(rounds), int(per_execution), variants.split())


if __name__ == "__main__":
    main(*sys.argv[1:])
