"""A callback for the `Trainer` of Hugging Face's transformers."""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from graph_logger.errors import MissingExtraError, RecordingError
from graph_logger.integrations.monitor import Monitor, Results, Run
from graph_logger.integrations.next_call import NextCall
from graph_logger.integrations.reporting import Reporter
from graph_logger.recorder.own_pass import StepCall

try:
    from transformers import Trainer, TrainerCallback, integrations
    from transformers.utils import logging
except ImportError as error:
    raise MissingExtraError(
        'this callback needs transformers: run `pip install "graph-logger[huggingface]"`.'
    ) from error


class GraphLogger(TrainerCallback, Results):  # type: ignore[misc]
    """Logs the graph of one real step, and of the first training step that fails.

    The graphs go to the Trainer's `output_dir`, and to TensorBoard, W&B, Comet and MLflow if
    `report_to` names them. The main process logs the first graph once for each call of `train`,
    or for the first `evaluate` or `predict` of a Trainer that has not trained. At the first
    exception, NaN or infinity, the rank where it happened replays that batch under
    `measure=True`. The run goes on, or fails, exactly as it would have.

    Args:
        measure: Also note the peak of memory and each op's times and range of values.
        at_step: Record the first batch once this many optimizer steps are done.
        ignore: The findings to leave out, by kind or by name, as for `Graph.ignore`.
        strict: Raise a failure to record or log, where the default is to warn and go on.
        name: The stem of the files' names, and the key in the trackers.
        replay: Watch every training step, and replay the first that fails.
    """

    def __init__(
        self,
        *,
        measure: bool = False,
        at_step: int = 0,
        ignore: str | Iterable[str] = (),
        strict: bool = False,
        name: str = "model_graph",
        replay: bool = True,
    ) -> None:
        self._reporter = Reporter(
            name=name, strict=strict, measure=measure, at_step=at_step, ignore=ignore, replay=replay
        )
        self._monitor = Monitor(self._reporter)
        self._trainer: Any = None
        self._next_step: NextCall | None = None
        self._watched_calls: list[NextCall] = []
        self._is_due = False
        self._has_run = False
        self._micro_batch = 0

    def __getstate__(self) -> dict[str, Any]:
        """A copy leaves behind what belongs to the present run."""
        return vars(self) | {"_trainer": None, "_next_step": None, "_watched_calls": []}

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # No hook comes before the first batch of `evaluate`.
        self._has_run = False
        self._await_evaluation(args, state)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._has_run and self._next_step is None:  # It came by `add_callback`.
            self._await_evaluation(args, state)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._has_run and state.is_world_process_zero:
            self._has_run = True
            self._cancel_next_step()
            with self._reporter.shielded("record the model"):
                _refuse_several_gpus(args)
                raise RecordingError(
                    "the evaluation ended before the callback could see a batch. "
                    "Pass the callback as Trainer(callbacks=[...])."
                )

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._cancel_next_step()
        self._monitor.forget_graph()
        self._has_run = True
        self._is_due = False
        self._trainer = None
        with self._reporter.shielded("record the model"):
            _refuse_several_gpus(args)
            self._trainer = _calling_trainer()
            self._monitor.start(_run_of(self._trainer))
            self._is_due = state.is_world_process_zero

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if hasattr(self._trainer, "_run_epoch"):
            self._watch_for_errors((self._trainer, "_run_epoch"))

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._micro_batch = 0
        trainer = self._trainer
        if trainer is not None and not hasattr(trainer, "_run_epoch"):  # As in transformers 4.
            self._watch_for_errors(
                (trainer.accelerator, "clip_grad_norm_"),
                (trainer.optimizer, "step"),
                (trainer.lr_scheduler, "step"),
            )
        self._await_training_step(args, state)

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._micro_batch += 1
        self._await_training_step(args, state)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._monitor.before_update()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._monitor.after_update()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._cancel_watched_calls()
        self._monitor.end_batch()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._cancel_next_step()
        self._cancel_watched_calls()
        self._monitor.finish()
        self._trainer = None
        if self._is_due and self._reporter.at_step:
            self._reporter.report_missed_step(state.global_step)

    def _await_evaluation(self, args: Any, state: Any) -> None:
        self._cancel_next_step()
        if state.is_world_process_zero and args.n_gpu <= 1:
            with self._reporter.shielded("record the model"):
                trainer = _calling_trainer()
                handler = partial(self._evaluation_step, trainer)
                self._next_step = NextCall(trainer, "prediction_step", handler)

    def _await_training_step(self, args: Any, state: Any) -> None:
        self._cancel_next_step()
        record = self._is_due and state.global_step >= self._reporter.at_step
        if self._trainer is not None and (record or self._monitor.is_watching):
            occasion = f"step {state.global_step}"
            if args.gradient_accumulation_steps > 1:
                occasion += f", micro-batch {self._micro_batch}"
            handler = partial(self._training_step, occasion, record)
            self._next_step = NextCall(self._trainer, "training_step", handler)

    def _cancel_next_step(self) -> None:
        if self._next_step is not None:
            self._next_step.cancel()
            self._next_step = None

    def _watch_for_errors(self, *methods: tuple[object, str]) -> None:
        """No hook reports an exception, so wrap the next call of each of these methods."""
        self._cancel_watched_calls()
        for owner, name in methods if self._monitor.is_watching else ():
            with self._reporter.shielded("watch the run for exceptions"):
                self._watched_calls.append(NextCall(owner, name, self._watched_call))

    def _cancel_watched_calls(self) -> None:
        while self._watched_calls:
            self._watched_calls.pop().cancel()

    def _training_step(
        self, occasion: str, record: bool, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        self._is_due &= not record
        return self._step(
            StepCall(function, args, kwargs, occasion, owners=(self._trainer,)), record
        )

    def _watched_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            self._cancel_watched_calls()
            self._monitor.on_error(error)
            raise

    def _evaluation_step(
        self, trainer: Any, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        self._has_run = True
        self._monitor.forget_graph()
        self._monitor.start(_run_of(trainer))
        call = StepCall(function, args, kwargs, "evaluation", trains=False, owners=(trainer,))
        try:
            return self._step(call, record=True)
        finally:
            self._monitor.release()

    def _step(self, call: StepCall, record: bool) -> Any:
        self._next_step = None
        result = self._watched_call(self._monitor.step, (call,), {"record": record})
        self._monitor.publish()
        return result


def _refuse_several_gpus(args: Any) -> None:
    if args.n_gpu > 1:
        raise RecordingError(
            "with several GPUs in one process the model runs in other threads, where it "
            "cannot be seen. Start one process for each GPU with torchrun, or use one GPU."
        )


def _run_of(trainer: Any) -> Run:
    def optimizers() -> list[Any]:
        inner = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # Inside accelerate's.
        # DeepSpeed steps copies, and a layer-wise optimizer holds one optimizer for each parameter.
        is_opaque = trainer.is_deepspeed_enabled or "LayerWise" in type(inner).__name__
        return [] if inner is None or is_opaque else [inner]

    return Run(
        trainer.model,
        folders=lambda: [trainer.args.output_dir],
        trackers=lambda: filter(None, _trackers(trainer)),
        log=logging.get_logger("transformers.graph_logger"),
        optimizers=optimizers,
        scaler=lambda: trainer.accelerator.scaler,
        wrapper=lambda: trainer.model_wrapped,
    )


def _calling_trainer() -> Any:
    """A callback is given neither the Trainer nor its exceptions, so it looks for its caller."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if isinstance(owner := frame.f_locals.get("self"), Trainer):
            return owner
    raise RecordingError("no Trainer is running. Pass the callback as Trainer(callbacks=[...]).")


def _trackers(trainer: Any) -> Iterator[Any]:
    """The writers, runs and experiments of the callbacks that `report_to` gave the Trainer."""
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, integrations.TensorBoardCallback):
            yield callback.tb_writer
        elif isinstance(callback, integrations.WandbCallback):
            yield sys.modules["wandb"].run
        elif isinstance(callback, integrations.CometCallback):
            yield sys.modules["comet_ml"].get_running_experiment()
        elif isinstance(callback, integrations.MLflowCallback):
            yield sys.modules["mlflow"].active_run()
