"""Times one op or autograd node, less what runs inside it, and gives it the memory it allocates."""

from collections.abc import Iterable
from contextlib import suppress
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from graph_logger.recorder import compat
from graph_logger.recorder.measuring.memory import Activity, MemoryLog, has_temporaries
from graph_logger.recorder.ops import flat_tensors
from graph_logger.recorder.steps import Step


class Clock:
    """The time, and the timings that are open. A backward pass can run inside another."""

    def __init__(self, memory: MemoryLog) -> None:
        self.memory = memory
        self.open: list[Timing] = []
        self._accelerators: set[torch.device] = set()

    def add_devices(self, tensors: Iterable[Tensor]) -> None:
        """Wait for the devices of these tensors from now on."""
        for tensor in tensors:
            if not tensor.is_cpu and not tensor.is_meta:
                self._accelerators.add(tensor.device)

    def now(self) -> float:
        """The time, once every device in use has done all that it was given."""
        if self._accelerators:
            with suppress(RuntimeError):  # A device's error lasts, so the step's next op raises it.
                self.wait()
        return perf_counter()

    def wait(self) -> None:
        """Wait for the devices in use, and raise the error that one has stopped at."""
        for device in self._accelerators:
            torch.accelerator.synchronize(device)

    def pause(self) -> None:
        """Stop counting for the innermost timing, as while the recorder works."""
        if self.open and (timing := self.open[-1]).since is not None:
            timing.seconds += self.now() - timing.since
            timing.since = None

    def resume(self) -> None:
        """Count for the innermost timing again."""
        if self.open:
            self.memory.begin(Activity(self.open[-1].phase, self.open[-1].step))
            self.open[-1].since = self.now()


class Timing:
    """Starts when it is made. `stop` adds the time to the step's forward or backward time."""

    def __init__(
        self, clock: Clock, name: str, phase: str, step: Step | None, inputs: list[Tensor]
    ) -> None:
        self.name = name
        self.phase = phase
        self.step = step
        self.seconds = 0.0
        self.since: float | None = None
        self._clock = clock
        self._inputs = inputs
        clock.pause()
        clock.add_devices(inputs)
        self._was_inside = bool(clock.open) and compat.innermost_dispatch_mode() is clock.memory
        self._is_inside = _may_look_inside(name, inputs)
        self._look_inside(self._was_inside, self._is_inside)
        if phase == "backward":  # Holding a gradient would keep autograd from reusing it.
            self._inputs = []
        clock.open.append(self)
        clock.resume()

    def wait(self) -> None:
        """Have a kernel's error raised at its own op."""
        self._clock.wait()

    def stop(self) -> None:
        """End the timing. The one around it goes on at the next `Clock.resume`."""
        self._clock.pause()
        if self in self._clock.open:
            self._clock.open.remove(self)
        self._look_inside(self._is_inside, self._was_inside)
        measurement = self.step and self.step.measurement
        if measurement and self.phase == "forward":
            measurement.seconds = self.seconds
        elif measurement:
            measurement.backward_seconds = (measurement.backward_seconds or 0) + self.seconds

    def note_result(self, result: Any) -> None:
        """Follow the memory of what the op returned."""
        outputs = flat_tensors(result)
        self._clock.add_devices(outputs)
        self._clock.memory.begin(Activity(self.phase, self.step))
        self._clock.memory.note(outputs, self._inputs)
        self._inputs = []

    def _look_inside(self, is_on: bool, wanted: bool) -> None:
        if wanted and not is_on:
            compat.push_dispatch_mode(self._clock.memory)
        elif is_on and not wanted and compat.innermost_dispatch_mode() is self._clock.memory:
            compat.pop_dispatch_mode()


def _may_look_inside(name: str, tensors: list[Tensor]) -> bool:
    if not has_temporaries(name) or compat.transform_level() is not None:
        return False
    # `linear` makes a temporary only to cast or copy its input, and the dispatch mode is slow.
    if name == "linear" and tensors[0].is_contiguous() and not compat.autocast_is_on():
        return False
    return all(
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_complex())
        for tensor in tensors
    )
