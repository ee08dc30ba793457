"""The step that both callbacks and `guard` share: recorded once, watched always, and reported."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from graph_logger.graph import Graph
from graph_logger.integrations import ranks
from graph_logger.integrations.diagnosis import describe, diagnose
from graph_logger.integrations.reporting import Reporter, announcement
from graph_logger.integrations.watch import Symptom, Watch
from graph_logger.recorder.device_errors import has_stopped_device
from graph_logger.recorder.inventory import Inventory
from graph_logger.recorder.isolation import is_distributed
from graph_logger.recorder.measuring.ranges import coarsen_ranges
from graph_logger.recorder.own_pass import StepCall, replay
from graph_logger.recorder.session import Recorder

_MAX_LOOKS = 20
"""For how many steps after a failure elsewhere rank zero looks for that rank's graph."""

_FAILURES: list[tuple[str, list[str]]] = []
"""The name and the folders of each failure in this process. A GAN's two guards may share both."""


@dataclass
class Run:
    """What the monitor must know of a trainer. The functions are called when they are needed."""

    model: nn.Module
    folders: Callable[[], list[str]]
    trackers: Callable[[], Iterable[Any]]
    log: logging.Logger
    optimizers: Callable[[], Iterable[Any]] = tuple
    scaler: Callable[[], Any] = lambda: None
    wrapper: Callable[[], Any] = lambda: None


class Monitor:
    """Runs a trainer's steps. None of its own failures reaches the run, unless it is `strict`."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter
        self.graph: Graph | None = None
        self.files: dict[str, Path | str] = {}
        self.failure: Graph | None = None
        self.failure_files: dict[str, Path | str] = {}
        self._run: Run | None = None
        self._watch: Watch | None = None
        # The recorded step, until its backward pass is over, and its copy for a pass of our own.
        self._open: tuple[Recorder, StepCall] | None = None
        self._looks_left = 0
        self._failures_before = len(_FAILURES)
        self._is_raising = False
        self._is_published = False
        self._gave_up = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as for a spawned process, leaves behind what belongs to the present run."""
        return vars(self) | {"_run": None, "_watch": None, "_open": None}

    @property
    def is_watching(self) -> bool:
        """Whether steps must go through `step` even when none is to be recorded."""
        return self._run is not None and self.reporter.replay and not self._is_over

    @property
    def _is_over(self) -> bool:
        return self._gave_up or (self._watch is not None and not self._watch.is_on)

    def start(self, run: Run) -> None:
        """A run begins. An earlier run's failure stays until this one has its own."""
        self._run = run
        self._watch = None
        self._looks_left = 0
        self._is_raising = False
        self._gave_up = False
        if self.reporter.replay and is_distributed() and ranks.rank() == 0:
            with self.reporter.shielded("tell the other ranks its folder"):
                ranks.share_folders(self.reporter.name, run.folders())

    def step(self, call: StepCall, *, record: bool, backward_follows: bool = False) -> Any:
        """Make the call. A recorded one is complete at `end_recording`, which may come later."""
        assert self._run is not None
        if self.is_watching:
            if is_distributed():
                call.occasion += f", rank {ranks.rank()}"
            self._watching(lambda watch: watch.begin(call))
        if record:
            with self.reporter.shielded("record the model"):
                self._open = self._begin_recording(call)
        if self._open is None or not record:
            result = call.function(*call.args, **call.kwargs)
        else:
            result = self._open[0].watch(
                call.function,
                call.args,
                call.kwargs,
                signature_of=call.function if call.names_inputs else None,
                returns_loss=call.trains and call.names_inputs,
            )
            if not backward_follows or result is None:
                self.end_recording()
        self._watching(lambda watch: watch.add_result(result))
        return result

    def _begin_recording(self, call: StepCall) -> tuple[Recorder, StepCall]:
        assert self._run is not None
        model = self._run.model
        kept = self._watch.running if self._watch and self.is_watching else None
        kept = kept or Watch(model, bool).keep(call)
        recorder = Recorder(Inventory(model), measure=self.reporter.measure)
        recorder.context.is_evaluation = not call.trains
        if call.trains:
            recorder.add_optimizers(self._run.optimizers())
        if self.reporter.measure and (scaler := self._run.scaler()) is not None:
            recorder.context.loss_scale = scaler.get_scale()
        return recorder, kept

    def end_recording(
        self, error: BaseException | None = None, *, backward_ran: bool = False
    ) -> None:
        """Build the graph of the recorded step, if one is open. `publish` logs it."""
        if self._open is None:
            return
        assert self._run is not None
        (recorder, call), self._open = self._open, None
        recorder.close(error, backward_ran=backward_ran)
        if error is not None and not isinstance(error, Exception):
            return
        with self.reporter.shielded("record the model", raising=error is not None):
            if recorder.withdrew_at is None:
                graph = recorder.graph()
            else:
                graph = replay(
                    self._run.model,
                    call,
                    measure=self.reporter.measure,
                    optimizers=self._run.optimizers() if call.trains else (),
                ).graph
            self.graph = graph.ignore(*self.reporter.ignore)

    def forget_graph(self) -> None:
        """Another graph is to be recorded."""
        self.graph = None
        self.files = {}
        self._is_published = False

    def publish(self) -> None:
        """Log the recorded graph, if there is one that has not been logged."""
        if self.graph is None or self._is_published or self._run is None:
            return
        self._is_published = True
        self.files = self._publish(self.graph, self.reporter.name)
        if self.files:
            level = logging.WARNING if self.graph.warnings else logging.INFO
            self._run.log.log(level, announcement(self.graph, self.files))

    def before_update(self, *, is_inside: bool = False) -> None:
        """An optimizer is about to step. `is_inside` says that the step function called it."""
        scaler = self._run and self._run.scaler()
        is_scaled = scaler is not None and getattr(scaler, "is_enabled", lambda: True)()
        wrapper = self._run and self._run.wrapper()
        self._watching(
            lambda watch: watch.before_update(wrapper, is_scaled=is_scaled, is_inside=is_inside)
        )

    def after_update(self) -> None:
        """The step is over, and its optimizers have stepped."""
        self._watching(Watch.after_update)
        if self._looks_left:
            self._looks_left -= 1
            self._relay()

    def end_batch(self) -> None:
        """The micro-batch is over, so a later exception is not blamed on it."""
        if self._watch is not None:
            self._watch.running = None

    def on_error(self, error: BaseException) -> None:
        """The run is raising. Nothing here replaces its exception."""
        self._is_raising = True
        try:
            if self._open is not None:
                self.end_recording(error)
                self.publish()
            if isinstance(error, Exception):
                self._watching(lambda watch: watch.on_error(error))
                self._relay()
        finally:
            self._is_raising = False

    def finish(self) -> None:
        """The run has ended."""
        self._watching(Watch.finish)
        if self._looks_left:
            self._relay()
        self.release()

    def release(self) -> None:
        """Let go of the trainer and of the batches."""
        self._run = self._watch = None

    def _watching(self, action: Callable[[Watch], None]) -> None:
        if not self.is_watching:
            return
        assert self._run is not None
        with self.reporter.shielded("watch the run for failures", raising=self._is_raising):
            try:
                if self._watch is None:
                    self._watch = Watch(self._run.model, self._examine)
                action(self._watch)
            except Exception as error:
                self._gave_up = True  # One warning, not one for each step.
                if self._watch is None or not has_stopped_device(error):
                    raise
                # The step's own error, which its next use of the device will raise again.
                self._watch.on_error(error)

    def _examine(self, symptom: Symptom) -> bool:
        """Replay and report. Returns whether this was a failure, which ends the watch."""
        assert self._run is not None
        optimizers = list(self._run.optimizers()) if symptom.calls[-1].trains else []
        graph, recurred = diagnose(self._run.model, symptom, optimizers)
        has_nan = any("nan" in kinds for kinds in symptom.tensors.values())
        if recurred is False and symptom.place == "overflow":
            self._looks_left = _MAX_LOOKS * is_distributed()
            return False
        if recurred is None and symptom.place == "overflow" and self._run.scaler().get_scale() > 1:
            return False
        if not recurred and symptom.place == "buffers" and not has_nan:
            return False  # A mask that the model made on purpose.
        if recurred is False and symptom.place == "gradients" and is_distributed():
            self._looks_left = _MAX_LOOKS
            if ranks.rank() == 0:
                self._run.log.warning(
                    f"{describe(symptom, graph)} at {graph.occasion}. "
                    "This rank's batch is not the cause."
                )
            return True

        if not self.reporter.measure:
            coarsen_ranges(graph)
        self.failure = graph.ignore(*self.reporter.ignore)
        is_unproven = recurred is False or (recurred is None and symptom.place == "error")
        self.failure_files = self._publish_failure(self.failure, is_unproven=is_unproven)
        where = f": {self.failure_files['html']}" if self.failure_files else "."
        self._run.log.warning(f"The run failed at {graph.occasion}. Its graph is logged{where}")
        return True

    def _publish_failure(self, graph: Graph, *, is_unproven: bool) -> dict[str, Path | str]:
        """The first failure gets the plain name. No later one replaces its files."""
        name = f"{self.reporter.name}_failure"
        folders: list[str] = []
        with self.reporter.shielded("find its folder", raising=self._is_raising):
            folders = self._folders()
        earlier = _FAILURES[self._failures_before :].count((name, folders))
        _FAILURES.append((name, folders))
        if earlier:
            name += f"_{earlier + 1}"
        if is_distributed():
            is_first = False
            with suppress(RuntimeError):  # Rank zero, which holds the store, may have ended.
                # A failure that no replay repeated may only follow from another rank's.
                is_first = not is_unproven and ranks.claim(name, folders)
                if is_first and ranks.rank() and not earlier:
                    ranks.send_failure(self.reporter.name, graph)
            if not is_first:
                name += f"_rank{ranks.rank()}"
                self._looks_left = _MAX_LOOKS
        return self._publish(graph, name)

    def _publish(self, graph: Graph, name: str) -> dict[str, Path | str]:
        assert self._run is not None
        with self.reporter.shielded("log the graph", raising=self._is_raising):
            trackers = () if ranks.rank() else self._run.trackers()
            return self.reporter.publish(
                graph, name, self._folders(), trackers, raising=self._is_raising
            )
        return {}

    def _folders(self) -> list[str]:
        """Rank zero's folders, or this rank's own if those are not known."""
        assert self._run is not None
        shared = None
        if ranks.rank():
            with suppress(RuntimeError):
                shared = ranks.shared_folders(self.reporter.name)
        return shared or self._run.folders()

    def _relay(self) -> None:
        """On rank zero, log the failure of another rank, which has no trackers of its own."""
        if self._run is None or not self.reporter.replay or not is_distributed() or ranks.rank():
            return
        with self.reporter.shielded("log another rank's failure", raising=self._is_raising):
            if (graph := ranks.received_failure(self.reporter.name)) is not None:
                self._looks_left = 0
                self._publish(graph, f"{self.reporter.name}_failure")


class Results:
    """What a callback has found."""

    _monitor: Monitor

    @property
    def graph(self) -> Graph | None:
        """The recorded graph. None until then, and on ranks other than zero."""
        return self._monitor.graph

    @property
    def files(self) -> dict[str, Path | str]:
        """Its "html" and "json" files in the log folder: paths, or URLs if that is remote."""
        return self._monitor.files

    @property
    def failure(self) -> Graph | None:
        """The graph of the first step that failed on this rank. Its `occasion` says which."""
        return self._monitor.failure

    @property
    def failure_files(self) -> dict[str, Path | str]:
        """The "html" and "json" files of that graph."""
        return self._monitor.failure_files
