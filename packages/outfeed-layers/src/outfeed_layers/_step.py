"""The function that `fit`, `evaluate` and `predict` call in place of Keras's own."""

import functools
from collections.abc import Callable, Collection
from typing import Any

from outfeed_layers._backends import steps
from outfeed_layers._channel import Channel
from outfeed_layers._loss_scale import LossScaleWatch
from outfeed_layers._options import OutfeedMode, Phase
from outfeed_layers._parcel import Cargo, Parcel
from outfeed_layers._recorder import Recorder

# Small records are fetched together, which takes far less time than one after each step.
_FETCH_RECORDS = 8
_FETCH_BYTES = 2**22


class Step:
    """Runs the compiled step, and hands its extra outputs to the queues.

    It has two variants, each compiled on first use. One records. The other returns nothing
    extra, and runs when no queue keeps any of the coming steps.
    """

    def __init__(
        self,
        model: Any,
        phase: Phase,
        known: frozenset[Channel],
        make_stock: Callable[[], Any],
        previous: Any,
    ) -> None:
        self.known = known
        self.previous = previous
        self._model = model
        self._phase = phase
        self._listening = [channel for channel in known if phase in channel.options.phases]
        self._recording, self._silent = (
            steps.build(
                model, phase, functools.partial(Recorder, model, phase, known, chosen), make_stock
            )
            for chosen in (self._listening, ())
        )
        self._watch = LossScaleWatch(model)
        self._in_flight: list[Parcel] = []
        self._in_flight_bytes = 0
        # A callback drains only what has been fetched, so the rest must not fill a queue.
        self._fetch_bytes = min(_FETCH_BYTES, *(each.options.max_bytes // 4 for each in known))

    def __call__(self, *arguments: Any) -> Any:
        count = self._model.steps_per_execution
        wanted = any(channel.keeps(self._phase, count) for channel in self._listening)
        result = None
        try:
            with self._watch:
                result, cargoes = (self._recording if wanted else self._silent)(*arguments)
            self._fetch(in_a_pause=not wanted)
            for parcel in deliver(self.known, self._phase, cargoes):
                self._in_flight.append(parcel)
                self._in_flight_bytes += parcel.unopened_bytes
        except StopIteration:
            raise
        except Exception:
            steps.rescue(self._model, self._phase, arguments, result)
            raise
        return result

    def _fetch(self, *, in_a_pause: bool) -> None:
        """Open earlier executions' parcels, while the device has the latest one to work on."""
        full = len(self._in_flight) >= _FETCH_RECORDS or self._in_flight_bytes >= self._fetch_bytes
        if full or in_a_pause:
            for parcel in self._in_flight:
                parcel.open()
            self._in_flight, self._in_flight_bytes = [], 0


def deliver(channels: Collection[Channel], phase: Phase, cargoes: list[Cargo]) -> list[Parcel]:
    """Count the steps and store those that are kept. Returns the parcels worth fetching early."""
    parcels = []
    for cargo in cargoes:
        for manifest, parts in cargo.items():
            channel = manifest.channel
            if not channel.keeps(phase):
                continue
            parcel = Parcel(manifest, parts, channel.steps[phase], phase)
            if not parcel.empty:
                channel.put(parcel)
                if channel.options.outfeed_mode is OutfeedMode.ALL:
                    parcels.append(parcel)
        for channel in channels:
            channel.steps[phase] += 1
    for channel in channels:
        channel.buffer.report_overflow()
    return parcels
