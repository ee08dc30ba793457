"""The callback that says whether a model's training has failed, and why."""

import atexit
import os
import textwrap
import time
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras

from outfeed_layers._compat.keras_2 import NeedsKeras3
from outfeed_layers._errors import OutfeedWarning
from outfeed_layers._health.diagnosis import Diagnosis, certain_findings, diagnose
from outfeed_layers._health.evidence.case import Case
from outfeed_layers._health.evidence.run import Run
from outfeed_layers._health.finding import Finding
from outfeed_layers._health.page import write as page
from outfeed_layers._health.verdict import Verdict
from outfeed_layers._health.watch.session import Session
from outfeed_layers._queue.options import check_positive
from outfeed_layers._sinks import tables
from outfeed_layers._sinks.base import make_writable_folder
from outfeed_layers._step.selection import Filters, check_layer_filters, check_model

if TYPE_CHECKING:
    import pandas

_FIRST_LOOK = 2  # Mistakes that are certain are printed after this many steps.
_SECONDS_BETWEEN_REPORTS = 30
_TRAINING_PER_REPORT = 200  # The pause after a report is at least this many times its duration.

_unfinished: weakref.WeakSet["HealthCheck"] = weakref.WeakSet()


class HealthCheck(NeedsKeras3, keras.callbacks.Callback):  # type: ignore[misc]
    """Watches `fit`, says whether the run has failed, and names the cause and the change to make.

    It reads the loss of every step, looks inside the layers in a sample of the steps, and at the
    end has the model predict some of its data. Training is not changed or stopped. A mistake that
    is certain is printed after the first steps, and the rest when `fit` ends or is interrupted.

    Args:
        path: Where to write the page, one HTML file that works offline. None writes no page.
        filters: Which layers to look inside, as in `tap`. None takes all.
        every: Look inside every Nth step. By default the gap grows from 1 to 100 steps.
        verbose: Whether to print the verdict and the findings.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> from outfeed_layers import HealthCheck
        >>> model = keras.Sequential([keras.layers.Dense(1, "sigmoid", name="price")])
        >>> model.compile("adam", "mse")
        >>> x = np.random.default_rng(0).normal(size=(64, 1))
        >>> check = HealthCheck("health.html", verbose=False)
        >>> _ = model.fit(x, 3 * x, verbose=0, callbacks=[check])
        >>> finding = check.findings[0]
        >>> finding.kind, finding.layer, finding.remedy
        ('output', 'price', 'Remove the activation, so that the output is linear.')
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        filters: Filters = None,
        every: int | None = None,
        verbose: bool = True,
    ) -> None:
        super().__init__()
        self._path = None if path is None else _check_path(path)
        self._filters = check_layer_filters(filters)
        self._every = None if every is None else check_positive("every", every)
        self._verbose = verbose
        self._run = Run("")
        self._session: Session | None = None
        self._diagnosis = Diagnosis(Verdict("No step has run."))
        self._diagnosed_steps = 0
        self._said: set[tuple[str, str | None]] = set()
        self._has_looked = False
        self._next_report = 0.0

    @property
    def findings(self) -> list[Finding]:
        """What is wrong with the latest `fit`, the likeliest cause first.

        While it runs, or if it ended in an error, these are the findings of its steps so far.
        """
        return self._current().findings

    @property
    def verdict(self) -> str:
        """Whether the latest `fit` has failed, with its loss beside a constant prediction's."""
        return self._current().verdict.text

    def to_frame(self) -> "pandas.DataFrame":
        """The sampled steps of the latest `fit` as a tidy table. At most 64 steps are kept.

        It has one row for each step and name, with a column for each statistic. The names are
        those of `tap(model, gradients=True, weights=True)`, without the weights' full gradients.
        """
        records = (sample.record for sample in self._run.samples)
        return tables.records_to_frame(records, self._run.notes)

    def on_train_begin(self, logs: Any = None) -> None:
        self._close()  # Keras does not tell its callbacks of a run that fails.
        check_model(self.model)
        self._session = Session(
            self.model, self.params or {}, self._filters, self._every, self._finish_early
        )
        self._run = self._session.run
        self._diagnosis = Diagnosis(Verdict("No step has run."))
        self._diagnosed_steps = 0
        self._said = set()
        self._has_looked = False
        self._next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        _unfinished.add(self)
        self._write(None, "running")  # An earlier run's page must not pass for this one's.

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._session:
            self._session.before_epoch(epoch)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not (session := self._session):
            return
        is_due = not self._has_looked and session.monitor.steps + 1 >= _FIRST_LOOK
        if is_due or session.has_unexamined_break:
            self._look(session)
        session.before_step(batch)

    def on_test_begin(self, logs: Any = None) -> None:
        if self._session:
            self._session.monitor.validating = True

    def on_test_end(self, logs: Any = None) -> None:
        if self._session:
            self._session.monitor.validating = False

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not (session := self._session):
            return
        session.after_epoch(logs or {})
        is_last = epoch + 1 == (self.params or {}).get("epochs")
        if not is_last and time.monotonic() >= self._next_report:
            self._assess("running")
            # Do not report a run that may simply need more steps.
            if self._diagnosis.verdict.failure not in ("constant", "poor", "inference"):
                self._announce(self._diagnosis.findings)

    def on_train_end(self, logs: Any = None) -> None:
        self._finish("ended")

    def _current(self) -> Diagnosis:
        if self._session:
            self._session.monitor.catch_up()
            if self._session.monitor.steps != self._diagnosed_steps:
                self._assess("running")
        return self._diagnosis

    def _look(self, session: Session) -> None:
        """Print what is certain already: a mistake in the setup, or where a NaN began."""
        self._has_looked = True
        if session.monitor.broken:
            self._assess("running")
            self._announce(self._diagnosis.findings)
            return
        with self._guarded():
            self._announce(certain_findings(session.case(ended=False)))

    def _announce(self, findings: list[Finding]) -> None:
        new = [each for each in findings if (each.kind, each.layer) not in self._said]
        self._said |= {(each.kind, each.layer) for each in new}
        if new and self._verbose and self._session:
            title = f"HealthCheck, after {self._session.monitor.steps} steps:"
            tables.print_beside_progress_bar(self.params, "\n".join([title, *map(_listed, new)]))

    def _assess(self, stage: page.Stage) -> bool:
        """Diagnose the steps so far, and return whether the page was written."""
        assert self._session is not None
        start = time.monotonic()
        case = None
        with self._guarded():
            case = self._session.case(ended=stage != "running")
            self._diagnosis = diagnose(case)
        self._diagnosed_steps = self._session.monitor.steps
        written = self._write(case, stage)
        pause = _TRAINING_PER_REPORT * (time.monotonic() - start)
        self._next_report = time.monotonic() + max(_SECONDS_BETWEEN_REPORTS, pause)
        return written

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """A fault in the diagnosis must not cost the user a trained model."""
        try:
            yield
        except Exception as error:
            problem = f"The diagnosis failed with {type(error).__name__}: {error}"
            finding = Finding("unexplained", None, problem, "The run has not been judged.", {})
            self._diagnosis = Diagnosis(Verdict("The run could not be judged."), [finding])
            warnings.warn(f"HealthCheck: {problem}", OutfeedWarning, stacklevel=2)

    def _write(self, case: Case | None, stage: page.Stage) -> bool:
        if self._path is None:
            return False
        try:
            page.write(self._path, self._run, case, self._diagnosis, stage)
        except OSError as error:
            message = f"HealthCheck could not write {self._path}: {error.strerror or error}."
            warnings.warn(message, OutfeedWarning, stacklevel=2)
            return False
        return True

    def _finish_early(self) -> None:
        self._finish("interrupted")

    def _finish(self, stage: page.Stage) -> None:
        if self._session is None:
            return
        try:
            written = self._assess(stage)
        finally:
            self._close()
        if self._verbose:
            print(self._summary(stage, written), flush=True)

    def _close(self) -> None:
        _unfinished.discard(self)
        if self._session:
            self._session.close()
            self._session = None

    def _summary(self, stage: page.Stage, written: bool) -> str:
        diagnosis = self._diagnosis
        title = "HealthCheck" if stage == "ended" else "HealthCheck, on the interrupted run"
        lines = [textwrap.fill(f"{title}: {diagnosis.verdict.text}", 100)]
        lines += map(_listed, diagnosis.findings)
        if not diagnosis.findings:
            lines.append(f"There are no findings in {page.scope(self._run)}.")
        lines += [textwrap.fill(f"Not checked: {note}", 100) for note in diagnosis.not_checked]
        return "\n".join([*lines, *([f"The page is {self._path}"] if written else [])])


@atexit.register
def _finish_all() -> None:
    """Report the runs that ended between two steps. Keras tells no callback of those."""
    for check in list(_unfinished):
        check._finish_early()


def _listed(finding: Finding) -> str:
    lines = f"- {finding}".splitlines()
    return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)


def _check_path(path: str | os.PathLike[str]) -> Path:
    checked = Path(path).expanduser().absolute()
    make_writable_folder(checked.parent, "HealthCheck", path)
    if checked.is_dir():
        raise IsADirectoryError(
            f"HealthCheck cannot write to {path}, which is a folder. Name a file."
        )
    return checked
