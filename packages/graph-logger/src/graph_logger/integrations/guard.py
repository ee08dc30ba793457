"""`guard`: the callbacks' watch for failures, for a training loop of one's own."""

import functools
import logging
import os
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar

from torch import nn

from graph_logger import trackers
from graph_logger.integrations.monitor import Monitor, Results, Run
from graph_logger.integrations.reporting import Reporter
from graph_logger.integrations.updates import UpdateListener, methods_replaced, updates_reported
from graph_logger.recorder.own_pass import StepCall
from graph_logger.recorder.side_effects import IS_REPLAYING
from graph_logger.recording import checked_model

P = ParamSpec("P")
T = TypeVar("T")


def guard(
    model: nn.Module,
    tracker: Any = ".",
    /,
    *,
    name: str = "model_graph",
    ignore: str | Iterable[str] = (),
    strict: bool = False,
) -> Callable[[Callable[P, T]], "GuardedStep[P, T]"]:
    """Decorate a step function, so that the first call that fails is replayed and logged.

    A call fails if it raises, or leaves a NaN or an infinity in the loss that it returns, or in
    the model's gradients, weights or buffers. The function must run the backward pass, and
    may also step the optimizer. Pass it the batch: one that it takes from an iterator cannot be
    replayed.

    Args:
        model: The model that the function trains.
        tracker: Where the graph goes: anything that `log_graph` takes.
        name: The files are called `<name>_failure.html` and `<name>_failure.json`.
        ignore: The findings to leave out, by kind or by name, as for `Graph.ignore`.
        strict: Raise a failure to watch or log, where the default is to warn and go on.

    Examples:
        >>> import torch
        >>> from graph_logger import guard
        >>> model = torch.nn.Linear(2, 1)
        >>> @guard(model, "runs")
        ... def step(x):
        ...     (model(x) * x.log()).sum().backward()
        >>> step(torch.ones(2))
        >>> step(-torch.ones(2))
        >>> step.failure.occasion, step.failure.warnings[0].message
        ('step 1', 'NaN begins at log')
    """
    checked_model(model, "guard")
    folder = "." if tracker is None else trackers.folder_of(tracker)  # Other ranks may pass None.
    is_folder = tracker is None or isinstance(tracker, str | os.PathLike)
    run = Run(
        model,
        folders=lambda: [folder or "."],
        trackers=lambda: [] if is_folder else [tracker],
        log=logging.getLogger("graph_logger"),
        wrapper=lambda: model,
    )
    reporter = Reporter(name=name, strict=strict, ignore=ignore)
    return lambda function: GuardedStep(function, run, reporter)


class GuardedStep(Results, Generic[P, T]):
    """A step function under `guard`. Its `failure` is the graph of the first call that failed."""

    def __init__(self, function: Callable[P, T], run: Run, reporter: Reporter) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._monitor = Monitor(reporter)
        self._calls = 0
        self._has_updated = False
        self._listener = UpdateListener(self._before_update)
        run.scaler = lambda: self._listener.scaler
        self._monitor.start(run)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        if IS_REPLAYING.get():  # An outer guard is replaying the step.
            return self._function(*args, **kwargs)
        monitor = self._monitor
        if not monitor.is_watching:
            monitor.after_update()
            return self._function(*args, **kwargs)
        call = StepCall(self._function, args, kwargs, f"step {self._calls}")
        self._calls += 1
        self._has_updated = False
        with methods_replaced(self._listener):
            try:
                with updates_reported(self._listener):
                    result: T = monitor.step(call, record=False)
            except BaseException as error:
                monitor.on_error(error)
                raise
            if not self._has_updated:
                monitor.before_update()
            monitor.after_update()
        return result

    def _before_update(self) -> None:
        self._has_updated = True
        self._monitor.before_update(is_inside=True)
