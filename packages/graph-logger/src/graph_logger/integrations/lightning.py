"""`GraphLogger` for Lightning."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Literal
from unittest.mock import patch

from graph_logger.errors import ArgumentError, RecordingError
from graph_logger.formats.wording import counted
from graph_logger.graph import Graph
from graph_logger.integrations.lightning_base import Callback, log_of
from graph_logger.integrations.monitor import Monitor, Results, Run
from graph_logger.integrations.next_call import NextCall
from graph_logger.integrations.reporting import Reporter
from graph_logger.recorder.own_pass import StepCall, capture_call
from graph_logger.trackers import lightning, wandb

_WATCH_CHOICES = (None, "all", "gradients", "parameters")
_MAX_IDLE_STEPS = 100


class GraphLogger(Callback, Results):
    """A Lightning callback that logs the graph of a real batch, and of the first one that fails.

    The first graph is logged once for each pair of trainer and model, on rank zero. At the first
    exception, NaN or infinity, the rank where it happened replays that batch under `measure=True`.
    The run goes on, or fails, exactly as it would have.

    Args:
        example_input: Record `model(example_input)` instead, in a pass of its own as by
            `capture`. A tuple is spread as arguments and a mapping as keywords.
        watch: Also turn on W&B's histograms during training: "all", "gradients" or "parameters".
        strict: Raise a failure to record or log, where the default is to warn and go on.
        name: The stem of the files' names, and the key in the trackers.
        measure: Also note the peak of memory and each op's times and range of values.
        at_step: Record the first batch once `trainer.global_step` has reached this number. In
            validate, test and predict it is the index of the batch.
        ignore: The findings to leave out, by kind or by name, as for `Graph.ignore`.
        replay: Watch every step, and replay the first that fails.
    """

    def __init__(
        self,
        *,
        example_input: Any = None,
        watch: Literal["all", "gradients", "parameters"] | None = None,
        strict: bool = False,
        name: str = "model_graph",
        measure: bool = False,
        at_step: int = 0,
        ignore: str | Iterable[str] = (),
        replay: bool = True,
    ) -> None:
        if watch not in _WATCH_CHOICES:
            raise ArgumentError(f"watch must be one of {_WATCH_CHOICES}, but is {watch!r}.")
        self._reporter = Reporter(
            name=name, strict=strict, measure=measure, at_step=at_step, ignore=ignore, replay=replay
        )
        self._monitor = Monitor(self._reporter)
        self._example_input = example_input
        self._histogram_kind = watch
        self._handled: tuple[weakref.ref[Any], weakref.ref[Any]] | None = None
        self._next_step: NextCall | None = None
        self._next_loop: NextCall | None = None
        self._is_started = False
        self._has_updated = False
        self._idle_steps = 0
        self._early_steps = 0
        self._histograms: list[wandb.Histograms] = []

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as for a spawned process, leaves behind what belongs to the present run."""
        fresh = dict.fromkeys(["_handled", "_next_step", "_next_loop"])
        return vars(self) | fresh | {"_is_started": False, "_histograms": []}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # `on_exception` is not called in a spawned process, so wrap the whole loop.
        with self._reporter.shielded("watch the run for exceptions"):
            loop = getattr(trainer, f"{getattr(stage, 'value', stage)}_loop")
            self._next_loop = NextCall(loop, "run", self._run_loop)

    def _run_loop(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            return run(*args, **kwargs)
        except BaseException as error:
            self._cancel_next_step()
            self._monitor.on_error(error)
            self._monitor.release()
            raise

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(trainer, pl_module)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any = None, batch_idx: int = 0
    ) -> None:
        if self._histograms:
            self._step_histograms()
        occasion = f"step {trainer.global_step}"
        if trainer.accumulate_grad_batches > 1:
            occasion += f", micro-batch {batch_idx % trainer.accumulate_grad_batches}"
        self._has_updated = False
        self._before_step(trainer, pl_module, "training_step", trainer.global_step, occasion)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        # A fit shows its training step, so its validation steps are only watched.
        number = None if trainer.state.fn == "fit" else batch_idx
        occasion = f"validation batch {batch_idx}"
        self._before_step(trainer, pl_module, "validation_step", number, occasion)

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._before_step(trainer, pl_module, "test_step", batch_idx, f"test batch {batch_idx}")

    def on_predict_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        occasion = f"prediction batch {batch_idx}"
        self._before_step(trainer, pl_module, "predict_step", batch_idx, occasion)

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if pl_module.automatic_optimization:
            self._monitor.end_recording(backward_ran=True)
            self._monitor.publish()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._has_updated = True
        self._monitor.before_update(is_inside=not pl_module.automatic_optimization)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self._monitor.end_recording()
        self._monitor.publish()
        if self._has_updated:
            self._monitor.after_update()
        elif not pl_module.automatic_optimization:  # It may never call an optimizer.
            self._monitor.before_update()
        self._monitor.end_batch()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        kind = self._histogram_kind
        if kind is None or not trainer.is_global_zero:
            return
        loggers = [lg for lg in trainer.loggers if lightning.kind_of(lg) == "WandbLogger"]
        with self._reporter.shielded(f"turn on watch={kind!r}"):
            if not loggers and not trainer.fast_dev_run:
                raise ArgumentError("it needs a WandbLogger on the Trainer")
            for logger in loggers:
                every = trainer.log_every_n_steps
                self._histograms.append(wandb.Histograms(logger, pl_module, kind, every))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._monitor.finish()
        self._clean_up()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._idle_steps = self._early_steps = 0
        self._cancel_next_step()
        self._monitor.on_error(exception)
        self._clean_up(raising=True)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        idle_steps = self._idle_steps
        early_steps = self._early_steps
        self._idle_steps = self._early_steps = 0
        self._clean_up()
        if early_steps and trainer.is_global_zero and not trainer.fast_dev_run:
            self._reporter.report_missed_step(early_steps)
        if idle_steps:
            with self._reporter.shielded("record the model"):
                raise RecordingError(
                    f"{counted(idle_steps, 'step')} returned None without using the model, "
                    "and then the run ended. Run more batches, or pass example_input."
                )

    def _start(self, trainer: Any, model: Any) -> None:
        self._is_started = True
        self._monitor.start(
            Run(
                model,
                folders=lambda: lightning.log_folders(trainer),
                trackers=lambda: trainer.loggers,
                log=log_of(trainer),
                optimizers=lambda: trainer.optimizers,
                scaler=lambda: getattr(trainer.precision_plugin, "scaler", None),
                wrapper=lambda: trainer.strategy.model,
            )
        )

    def _before_step(
        self, trainer: Any, model: Any, method: str, number: int | None, occasion: str
    ) -> None:
        """Wrap the coming step, to watch it and, if its number is due, to record it."""
        if not self._is_started:
            self._start(trainer, model)
        self._cancel_next_step()
        record = number is not None and self._is_due(trainer, model, number)
        if record or self._monitor.is_watching:
            with self._reporter.shielded("record the model"):
                handler = functools.partial(self._step, trainer, model, occasion, record)
                self._next_step = NextCall(model, method, handler)

    def _is_due(self, trainer: Any, model: Any, number: int) -> bool:
        """Whether to record the coming step. With an example input, that is recorded now."""
        if self._handled and self._handled[0]() is trainer and self._handled[1]() is model:
            return False
        self._early_steps = number + 1 if number < self._reporter.at_step else 0
        if self._early_steps:
            return False
        monitor = self._monitor
        monitor.forget_graph()
        if self._example_input is not None:
            # Every rank runs the example, since the model may wait for the others in it.
            with self._reporter.shielded("record example_input, and records a batch instead"):
                graph = self._capture_example(trainer, model)
                if trainer.is_global_zero:
                    monitor.graph = graph.ignore(*self._reporter.ignore)
            monitor.publish()
        if monitor.graph is None and trainer.is_global_zero:
            return True  # `_handled` is set later, since the model may skip this batch.
        self._handled = (weakref.ref(trainer), weakref.ref(model))
        return False

    def _capture_example(self, trainer: Any, model: Any) -> Graph:
        example = trainer.precision_plugin.convert_input(self._example_input)
        example = trainer.strategy.batch_to_device(example)
        args = example if type(example) is tuple else (example,)
        kwargs = {}
        if isinstance(example, Mapping):
            args = ()
            kwargs = dict(example)
        with trainer.precision_plugin.forward_context():
            return capture_call(model, args, kwargs, measure=self._reporter.measure)[0]

    def _step(
        self,
        trainer: Any,
        model: Any,
        occasion: str,
        record: bool,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        self._next_step = None
        monitor = self._monitor
        call = StepCall(
            function,
            args,
            kwargs,
            occasion,
            names_inputs=True,
            trains=trainer.training,
            owners=(trainer, *trainer.lr_scheduler_configs),
            surroundings=functools.partial(_unseen_by_trainer, trainer, model),
        )
        if record:
            self._handled = (weakref.ref(trainer), weakref.ref(model))
        backward_follows = trainer.training and model.automatic_optimization
        result = monitor.step(call, record=record, backward_follows=backward_follows)
        if not trainer.training:
            monitor.end_batch()
        if record:
            is_skipped = result is None and monitor.graph is not None and _is_idle(monitor.graph)
            if is_skipped and self._idle_steps < _MAX_IDLE_STEPS:
                monitor.forget_graph()
                self._handled = None
                self._idle_steps += 1
            else:
                self._idle_steps = 0
            monitor.publish()
        return result

    def _step_histograms(self) -> None:
        stepped = False
        with self._reporter.shielded("log W&B's histograms"):
            for histograms in self._histograms:
                histograms.step()
            stepped = True
        if not stepped:  # One warning, not one for each step.
            self._close_histograms()

    def _cancel_next_step(self) -> None:
        if self._next_step is not None:
            self._next_step.cancel()
            self._next_step = None

    def _clean_up(self, *, raising: bool = False) -> None:
        self._cancel_next_step()
        if self._next_loop is not None:
            self._next_loop.cancel()
            self._next_loop = None
        self._monitor.release()
        self._is_started = False
        self._close_histograms(raising=raising)

    def _close_histograms(self, *, raising: bool = False) -> None:
        while self._histograms:
            with self._reporter.shielded("turn off W&B's histograms", raising=raising):
                self._histograms.pop().close()


@contextmanager
def _unseen_by_trainer(trainer: Any, model: Any) -> Iterator[None]:
    """Keep a replayed step from logging, from counting as a step, and from calling any hook."""
    with ExitStack() as stack:
        for method in ("log", "log_dict", "clip_gradients", "print"):
            stack.enter_context(patch.object(model, method, lambda *_, **__: None))
        backward = patch.object(model, "manual_backward", lambda x, *a, **k: x.backward(*a, **k))
        stack.enter_context(backward)
        optimizers = model.optimizers() if trainer.optimizers else []
        for each in optimizers if isinstance(optimizers, list) else [optimizers]:
            stack.enter_context(patch.object(each, "step", each.optimizer.step))
        yield


def _is_idle(graph: Graph) -> bool:
    """Whether a step left the model's parameters and modules alone, as one that skips its batch."""
    used = graph.calls or any(node.parameters or node.kind == "buffer" for node in graph.nodes)
    return bool(graph.parameters) and not used
