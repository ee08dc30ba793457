"""The function that runs in place of a training step, and fills the queues."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from outfeed_layers._backends import steps, tensors
from outfeed_layers._backends.interface import Build, RecordingFunction, StepOutputs
from outfeed_layers._compat import keras_layers
from outfeed_layers._queue.options import OutfeedMode
from outfeed_layers._queue.state import QueueState
from outfeed_layers._record import Phase
from outfeed_layers._step import optimizers, trace_keys
from outfeed_layers._step.call_order import CallOrder
from outfeed_layers._step.pending import PendingRecord, deliver
from outfeed_layers._step.recorder import Recorder, StepInfo

# Small records are fetched together, which takes far less time than one after each step.
_FETCH_RECORDS = 8
_FETCH_BYTES = 2**22

_Variant = tuple[RecordingFunction, list[AbstractContextManager[None]]]

_traces: WeakKeyDictionary[Any, Iterator[int]] = WeakKeyDictionary()  # By the steps' source.


class Step:
    """Runs the compiled step, and hands its extra outputs to the queues.

    Queues may keep different steps. Each set of queues that keeps a step gets its own variant of
    the function, compiled on first use. The variant for the empty set has no extra outputs.
    """

    def __init__(
        self,
        info: StepInfo,
        source: Any,
        known: frozenset[QueueState],
        build: Build,
    ) -> None:
        self.known = known
        self.epoch: int | None = None
        self._info = info
        self._source = source
        self._build = build
        # Every process must compile the same program, and a set's order differs between them.
        self._in_order = sorted(known, key=lambda queue: queue.serial)
        self._listening = [each for each in self._in_order if info.phase in each.options.phases]
        self._variants: dict[tuple[tuple[QueueState, bool], ...], _Variant] = {}
        self._counting: Collection[QueueState] = known
        self._has_run = False
        self._in_flight: list[PendingRecord] = []
        self._in_flight_bytes = 0
        # A callback drains only fetched records. Fetch before the others could fill a queue.
        self._fetch_bytes = min(_FETCH_BYTES, *(each.options.max_bytes // 4 for each in known))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result, extras = self._run(args, kwargs)
        self._deliver(extras)
        return result

    def resume(self, step: int) -> None:
        for queue in self.known:
            queue.schedule.resume(self._info.phase, self._source, step)

    @contextmanager
    def only_for(self, queues: Collection[QueueState]) -> Iterator[None]:
        """A context whose steps the other queues neither record nor count."""
        self._counting = queues
        try:
            yield
        finally:
            self._counting = self.known

    def _run(self, args: Any, kwargs: Any) -> tuple[Any, list[StepOutputs]]:
        info = self._info
        chosen = [
            queue
            for queue in self._listening
            if queue in self._counting
            and queue.schedule.listens(
                info.phase, self._source, info.steps_per_execution, is_first=not self._has_run
            )
        ]
        function, patches = self._variant(chosen)
        with ExitStack() as stack:
            stack.enter_context(tensors.retracing(trace_keys.of_other_taps(self.known)))
            for queue in self._in_order:
                if queue.observer:
                    stack.enter_context(queue.observer.during_steps())
            # An observer that hooks no layer has no calls to number.
            if any(not queue.observer or queue.observer.sees_layers for queue in chosen):
                stack.enter_context(self._call_order.followed())
            for patch in patches:
                stack.enter_context(patch)
            returned = function(*args, **kwargs)
        self._has_run = True
        return returned

    @functools.cached_property
    def _call_order(self) -> CallOrder:
        return CallOrder(self._info.models)

    def _variant(self, chosen: list[QueueState]) -> _Variant:
        key = tuple((queue, queue.checks_data) for queue in chosen)
        if key not in self._variants:
            info = self._info
            known = self._in_order
            traces = _traces.setdefault(self._source, itertools.count())

            @contextmanager
            def new_recorder(data: Any, state: Any = None) -> Iterator[Recorder]:
                with ExitStack() as stack:
                    for queue in chosen:
                        if queue.observer and queue.observer.on_demand:
                            stack.enter_context(queue.observer.hooked())
                    recorder = Recorder(info, known, chosen)
                    yield stack.enter_context(recorder.active(data, state, next(traces)))

            self._variants[key] = self._build(new_recorder), optimizers.patches_for(known, chosen)
        return self._variants[key]

    def _deliver(self, extras: list[StepOutputs]) -> None:
        # Earlier executions' records are opened while the device has the latest one to work on.
        full = len(self._in_flight) >= _FETCH_RECORDS or self._in_flight_bytes >= self._fetch_bytes
        layouts = (layout for outputs in extras for layout in outputs)
        if full or not any(each.queue.options.outfeed_mode is OutfeedMode.ALL for each in layouts):
            for pending in self._in_flight:
                pending.open()
            self._in_flight = []
            self._in_flight_bytes = 0
        for pending in deliver(self._counting, self._info.phase, self._source, extras, self.epoch):
            self._in_flight.append(pending)
            self._in_flight_bytes += pending.unopened_bytes


class KerasStep(Step):
    """What `fit`, `evaluate` and `predict` call in place of Keras's own function, `previous`."""

    def __init__(
        self,
        model: Any,
        phase: Phase,
        known: frozenset[QueueState],
        make_stock: Callable[[], Any],
        previous: Any,
    ) -> None:
        stock = keras_layers.has_stock_step(model)
        info = StepInfo([model], phase, model.steps_per_execution, whole_backward=stock)
        super().__init__(info, model, known, steps.builder(model, phase, make_stock))
        self.previous = previous

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = None
        try:
            result, extras = self._run(args, kwargs)
            self._deliver(extras)
        except StopIteration:
            raise
        except KeyboardInterrupt:
            steps.rescue(self._source, self._info.phase, args, result)
            for queue in self._in_order:
                if queue.observer:
                    queue.observer.interrupted()
            raise
        except Exception:
            steps.rescue(self._source, self._info.phase, args, result)
            raise
        return result
