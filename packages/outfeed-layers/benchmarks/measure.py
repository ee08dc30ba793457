"""One mode's measurements. `run.py` starts this with the right backend."""

import contextlib
import gc
import importlib
import math
import os
import platform
import random
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from models import CASES, Case

from outfeed_layers import tap

TAPS: dict[str, dict[str, Any]] = {
    "statistics": {"statistics": True},
    "activations": {},
    "gradients": {"gradients": True},
}


class Timer(keras.callbacks.Callback):
    """Runs until every recorded value is in the user's hands, on the host.

    It starts after the first execution, whose wait for the input pipeline would dilute the ratios.
    """

    def __init__(self, each_step: Callable[[], Any] | None, collect: Callable[[], Any]) -> None:
        super().__init__()
        self.each_step, self.collect = each_step, collect

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch == self.model.steps_per_execution:
            if keras.backend.backend() == "jax":  # The only one that runs ahead on a CPU.
                import jax

                jax.block_until_ready(jax.live_arrays())
            self.collect()
            self.start = time.perf_counter()
        if self.each_step:
            self.each_step()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.collect()
        self.seconds = time.perf_counter() - self.start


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

        # Fixed weights spare it the synchronisation that a real callback pays for.
        weights = [weight.value.copy() for weight in probe.trainable_variables]
        fixed = [variable.value.copy() for variable in probe.non_trainable_variables]
        forward = jax.jit(lambda weights, x: probe.stateless_call(weights, fixed, x)[0])
        return lambda: [np.asarray(output) for output in forward(weights, batch)]
    import tensorflow as tf

    forward = tf.function(probe, jit_compile=mode == "tf-xla", autograph=False)
    return lambda: [np.asarray(output) for output in forward(batch)]


def contender(
    variant: str, case: Case, mode: str, per_execution: int, stack: contextlib.ExitStack
) -> Callable[[], float]:
    """A function that trains one round and returns the seconds per step."""
    rng = np.random.default_rng(0)
    steps = math.ceil(case.steps / per_execution) * per_execution
    x = rng.random((case.batch_size * (per_execution + steps), *case.input_shape), "float32")
    y = rng.integers(10, size=len(x))
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(case.input_shape), *case.layers()])
    model.compile(
        "adam",
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        jit_compile=mode in ("tf-xla", "jax"),
        steps_per_execution=per_execution,
    )
    if variant in TAPS:
        timer = Timer(None, stack.enter_context(tap(model, "tapped", **TAPS[variant])).dequeue)
    elif variant == "second-pass":
        forward, kept = second_pass(model, mode, x[: case.batch_size]), []
        timer = Timer(lambda: kept.extend(forward() for _ in range(per_execution)), kept.clear)
    else:
        timer = Timer(None, lambda: None)

    def one_round() -> float:
        model.fit(x, y, batch_size=case.batch_size, shuffle=False, verbose=0, callbacks=[timer])
        return timer.seconds / steps

    return one_round


def measure(name: str, mode: str, rounds: int, per_execution: int, chosen: list[str]) -> None:
    variants = ["untapped", *chosen]
    with contextlib.ExitStack() as stack:
        contenders = {v: contender(v, CASES[name], mode, per_execution, stack) for v in variants}
        for warm_up in contenders.values():
            warm_up()
        gc.collect()
        gc.freeze()  # A full collection over the frameworks' objects would land on one contender.
        seconds: dict[str, list[float]] = {variant: [] for variant in variants}
        order = random.Random(0)
        for _ in range(rounds):
            for variant in order.sample(variants, len(variants)):
                seconds[variant].append(contenders[variant]())

    print(f"{mode}, {name}: untapped step {np.median(seconds['untapped']) * 1e3:.2f} ms")
    for variant in chosen:
        ratios = np.divide(seconds[variant], seconds["untapped"])
        low, median, high = np.percentile(ratios, [25, 50, 75])
        print(f"  {variant:12} {median:.3f}×  (quartiles {low:.2f} to {high:.2f})", flush=True)


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor()


def main(mode: str, rounds: str, per_execution: str, variants: str, *names: str) -> None:
    backend = importlib.import_module(keras.backend.backend())
    print(
        f"{cpu_name()}, {os.cpu_count()} cores; Python {platform.python_version()}, "
        f"Keras {keras.__version__}, {backend.__name__} {backend.__version__}"
    )
    scope: Any = contextlib.nullcontext()
    if mode == "tf-mirrored":
        cpu = backend.config.list_physical_devices("CPU")[0]
        halves = [backend.config.LogicalDeviceConfiguration()] * 2
        backend.config.set_logical_device_configuration(cpu, halves)
        scope = backend.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope()
    with scope:
        for name in names:
            measure(name, mode, int(rounds), int(per_execution), variants.split())


if __name__ == "__main__":
    main(*sys.argv[1:])
