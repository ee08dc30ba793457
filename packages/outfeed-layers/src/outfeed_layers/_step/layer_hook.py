"""Wraps a layer's `call` while the layer is tapped."""

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from outfeed_layers._backends import tensors
from outfeed_layers._compat import keras_layers
from outfeed_layers._compat.overrides import overridden
from outfeed_layers._queue.state import QueueState
from outfeed_layers._step import feed
from outfeed_layers._step.call_order import CallOrder
from outfeed_layers._step.pending import deliver
from outfeed_layers._step.recorder import Recorder, StepInfo, current_recorder
from outfeed_layers._step.selection import LOOPS

if TYPE_CHECKING:
    from outfeed_layers._step.observer import Observer

_ATTRIBUTE = "_outfeed_hook"


def hook(layer: Any, observer: "Observer") -> None:
    observers = (vars(layer).get(_ATTRIBUTE) or _Hook(layer)).observers
    if observer not in observers:
        observers.append(observer)


def unhook(layer: Any, observer: "Observer") -> None:
    if (existing := vars(layer).get(_ATTRIBUTE)) and observer in existing.observers:
        existing.observers.remove(observer)
        if not existing.observers:
            existing.overrides.close()


class _Hook(feed.Feeder):
    """A layer has one hook for all open taps, so that the taps can end in any order."""

    def __init__(self, layer: Any) -> None:
        self.observers: list[Observer] = []
        self.overrides = ExitStack()
        self._layer = layer
        self._last_recorder: weakref.ref[Recorder] | None = None
        calls = {name: self._wrap(getattr(layer, name)) for name in ("call", "quantized_call")}
        rematerialise = layer.rematerialized_call

        def outside_remat(call: Any, *args: Any, **kwargs: Any) -> Any:
            if call not in calls.values():
                return rematerialise(call, *args, **kwargs)
            return self._wrap(rematerialise(call.__wrapped__, *args, **kwargs))

        for name, value in {
            **calls,
            "rematerialized_call": outside_remat,
            _ATTRIBUTE: self,
        }.items():
            self.overrides.enter_context(overridden(layer, name, value))

    def _wrap(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compute)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            if (call := self._begin(args)) is None:
                return compute(*args, **kwargs)
            with call.outer:
                with call.inner:
                    outputs = compute(*args, **kwargs)
                return self._end((args, kwargs), outputs, call)

        return hooked

    @tensors.uncompiled
    def _begin(self, args: Any) -> "_Call | None":
        recorder = current_recorder()
        for observer in self.observers:
            observer.note_call(recorder)
        if (recorder is not None and not recorder.listening) or keras_layers.in_symbolic_scope():
            return None
        outermost = False
        if tensors.recomputing():  # Perhaps on a thread of the backward pass, with no recorder.
            recorder = self._last_recorder() if self._last_recorder else None
        else:
            for observer in self.observers:
                observer.before(self._layer)
            if outermost := recorder is None:
                recorder = self._direct_call_recorder()
            self._last_recorder = weakref.ref(recorder) if recorder else None
        if recorder is None:
            return None

        call = _Call(recorder, outermost)
        with ExitStack() as outer, ExitStack() as inner:
            if outermost:
                outer.enter_context(recorder.active())
                outer.enter_context(CallOrder([self._layer]).followed())
            for observer in self.observers:
                if observer.queue in recorder.listening:
                    observer.around(self._layer, args, recorder, inner)
            if isinstance(self._layer, LOOPS):
                recorder.loops.append(self._layer)
                inner.callback(recorder.loops.pop)
            call.outer = outer.pop_all()
            call.inner = inner.pop_all()
        return call

    @tensors.uncompiled
    def _end(self, inputs: Any, outputs: Any, call: "_Call") -> Any:
        recorder = call.recorder
        for observer in self.observers:
            if observer.queue in recorder.listening:
                outputs = observer.after(self._layer, inputs, outputs, recorder)
        if call.outermost:
            for pending in deliver(recorder.known, "call", self._layer, [recorder.finish()]):
                pending.open()
        return outputs

    def _direct_call_recorder(self) -> Recorder | None:
        """For a call outside any step, as in `model(x)`."""
        hooks = (vars(layer).get(_ATTRIBUTE) for layer in keras_layers.all_layers(self._layer))
        queues = {queue for hook in hooks if hook for queue in hook._queue_states()}
        known = [queue for queue in queues if feed.reaches_host(queue)]
        listening = [queue for queue in known if queue.schedule.keeps("call", self._layer)]
        return Recorder(StepInfo([self._layer], "call"), known, listening) if known else None

    def _queue_states(self) -> list[QueueState]:
        return [observer.queue for observer in self.observers]


class _Call:
    """One call of a hooked layer, and what has to be undone after it."""

    inner: ExitStack[bool | None]  # Closed when the layer has computed.
    outer: ExitStack[bool | None]  # Closed when its outputs have been recorded.

    def __init__(self, recorder: Recorder, outermost: bool) -> None:
        self.recorder = recorder
        self.outermost = outermost
