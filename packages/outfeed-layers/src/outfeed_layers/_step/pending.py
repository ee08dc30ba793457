"""One step's tensors for one queue, from the device to a `Record`."""

import enum
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outfeed_layers import _reduce as reduce
from outfeed_layers._backends import tensors
from outfeed_layers._backends.interface import StepOutputs
from outfeed_layers._queue.options import OutfeedMode
from outfeed_layers._queue.state import QueueState
from outfeed_layers._record import Phase, Record
from outfeed_layers._statistics import Statistics

# The bytes of Python objects that count against `max_bytes`.
_OVERHEAD = 512  # For each record and each value.
_BYTES_PER_NUMBER = 32  # For each bin and each unit of a `Statistics`.


class Kind(enum.IntEnum):
    """What a value is. A record lists its values in this order."""

    DATA = 0  # The batch, of which the record gets a hidden summary.
    VALUE = 1
    GRADIENT = 2
    WEIGHT_GRADIENT = 3  # Summed over the replicas on the device, so each has the whole.
    ACCUMULATED_GRADIENT = 4  # The same, but meaningful only when the weights are updated.
    WEIGHT_MEASURE = 5  # A weight's norm or update ratio, also the same on each replica.

    @property
    def is_gradient(self) -> bool:
        return Kind.GRADIENT <= self <= Kind.ACCUMULATED_GRADIENT


@dataclass(frozen=True, eq=False)
class OutputLayout:
    """What is known while tracing about the tensors that a step returns for one queue.

    Each replica returns one tensor per name or, if `summarised`, two in all. The first has
    `[mean, std, min, max, *sample]` of every name in a row, and the second likewise
    `[zeros, nans, infs, rank, *shape, *nonzeros by unit]`, the last for two axes or more. Then
    come the loss scale and the update flag, if any.
    """

    queue: QueueState
    names: Sequence[str]
    kinds: Sequence[Kind]
    summarised: bool
    has_loss_scale: bool
    has_update_flag: bool

    @property
    def width(self) -> int:
        values = 2 if self.summarised else len(self.names)
        return values + self.has_loss_scale + self.has_update_flag

    def __lt__(self, other: "OutputLayout") -> bool:
        """TensorFlow and JAX sort the keys of a returned dict."""
        return self.queue.serial < other.queue.serial


class PendingRecord:
    """A record whose tensors may still be on the device. Making one does not wait for them."""

    def __init__(
        self, layout: OutputLayout, parts: list[Any], step: int, phase: Phase, epoch: int | None
    ) -> None:
        self.step = step
        self.phase = phase
        self.epoch = epoch
        self._layout = layout
        self._content: list[Any] | Record = parts
        self._updated = not layout.has_update_flag or bool(tensors.to_numpy(parts[-1]))
        overhead = _OVERHEAD * (1 + len(layout.names))
        held = sum(tensors.nbytes(part) for part in parts if not isinstance(part, Statistics))
        self.nbytes = self.unopened_bytes = overhead + held
        if layout.queue.options.statistics and not layout.summarised:
            self.nbytes = overhead + sum(map(_summary_bytes, parts[: len(layout.names)]))

    @property
    def empty(self) -> bool:
        kinds = set(self._layout.kinds) - {Kind.DATA}
        return not self._updated and kinds == {Kind.ACCUMULATED_GRADIENT}

    @property
    def arrived(self) -> bool:
        return isinstance(self._content, Record)

    @property
    def names(self) -> Sequence[str]:
        return self._layout.names

    def peek(self, name: str) -> NDArray[Any]:
        """One full value on the host, while the others stay on the device."""
        if isinstance(self._content, Record):
            return np.asarray(self._content[name])
        index = self.names.index(name)
        parts = self._content[index :: self._layout.width]
        if self._layout.kinds[index] >= Kind.WEIGHT_GRADIENT:
            parts = parts[:1]
        return np.asarray(_join([tensors.to_numpy(part) for part in parts]))

    def open(self) -> Record:
        """Move the values to the host, which frees the device's memory."""
        content = self._content
        if not isinstance(content, Record):
            self._content = content = self._unpack([_on_host(part) for part in content])
        return content

    def _unpack(self, arrays: list[Any]) -> Record:
        layout = self._layout
        width = self._layout.width
        replicas = [arrays[at : at + width] for at in range(0, len(arrays), width)]
        scale = replicas[0][-1 - layout.has_update_flag] if layout.has_loss_scale else None
        if layout.summarised:
            replicas = [_unpack_statistics(*replica[:2]) for replica in replicas]

        values: dict[str, Any] = {}
        data: dict[str, Any] = {}
        for index, (name, kind) in enumerate(zip(layout.names, layout.kinds, strict=True)):
            if kind is Kind.ACCUMULATED_GRADIENT and not self._updated:
                continue
            sources = replicas[:1] if kind >= Kind.WEIGHT_GRADIENT else replicas
            parts = [replica[index] for replica in sources]
            if layout.queue.options.statistics or kind is Kind.DATA:
                parts = [Statistics.of(part) for part in parts]
            (data if kind is Kind.DATA else values)[name] = _join(parts)
        kinds = zip(layout.names, layout.kinds, strict=True)
        record = Record(
            values,
            step=self.step,
            phase=self.phase,
            epoch=self.epoch,
            gradients=[name for name, kind in kinds if kind.is_gradient and name in values],
            loss_scale=None if scale is None else float(scale),
            left_out=layout.queue.diagnostics.left_out,
        )
        record._data = data
        return record


class HostRecord:
    """A record that was made on the host, outside any step."""

    arrived = True

    def __init__(self, record: Record) -> None:
        self._record = record
        held = (
            _summary_bytes(v) if isinstance(v, Statistics) else v.nbytes for v in record.values()
        )
        self.nbytes = sum(held) + _OVERHEAD * (1 + len(record))

    def open(self) -> Record:
        return self._record


def deliver(
    queues: Collection[QueueState],
    phase: Phase,
    source: Any,
    steps: list[StepOutputs],
    epoch: int | None = None,
) -> list[PendingRecord]:
    """Count the steps and store those that are kept. Returns the records worth fetching early."""
    records = []
    for extras in steps:
        for layout, parts in extras.items():
            queue = layout.queue
            if not queue.schedule.keeps(phase, source):
                continue
            pending = PendingRecord(layout, parts, queue.schedule.steps(phase), phase, epoch)
            if not pending.empty:
                queue.put(pending)
                if queue.options.outfeed_mode is OutfeedMode.ALL:
                    records.append(pending)
        for queue in queues:
            queue.schedule.count_step(phase, source)
    for queue in queues:
        queue.buffer.report_overflow()
    return records


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Some backends give read-only arrays. Make all so, for the same behaviour on each."""
    array.flags.writeable = False
    return array


def _summary_bytes(part: Any) -> int:
    return _BYTES_PER_NUMBER * (reduce.BINS + reduce.unit_count(tuple(part.shape)))


def _on_host(part: Any) -> Any:
    return part if isinstance(part, Statistics) else tensors.to_numpy(part)


def _unpack_statistics(reals: NDArray[Any], integers: NDArray[Any]) -> list[Statistics]:
    summaries = []
    counts = integers.tolist()
    at = 0
    while at < len(counts):
        zeros, nans, infs, rank = counts[at : at + 4]
        shape = tuple(counts[at + 4 : at + 4 + rank])
        start = at + 4 + rank
        at = start + (shape[-1] if rank > 1 else 0)
        units = tuple(counts[start:at]) if reduce.unit_count(shape) else ()
        size = math.prod(shape)
        moments, sample, reals = np.split(reals, [4, 4 + min(size, reduce.SAMPLE_SIZE)])
        mean, std, low, high = moments.tolist() if size > nans + infs else reduce.UNDEFINED
        histogram = reduce.histogram_of(sample, low, high)
        summaries.append(
            Statistics(shape, size, mean, std, low, high, zeros, nans, infs, histogram, units)
        )
    return summaries


def _join(parts: list[Any]) -> Any:
    """Join the replicas' parts in batch order. Scalars give one value per replica."""
    first = parts[0]
    if not isinstance(first, Statistics):
        if len(parts) > 1:
            first = np.concatenate(_without_empty(parts)) if first.ndim else np.stack(parts)
        return read_only(first)
    if len(parts) == 1:
        return first
    rows = sum(part.shape[0] if part.shape else 1 for part in parts)
    merged = Statistics.merge(_without_empty(parts))
    return replace(merged, shape=(rows, *merged.shape[1:]))


def _without_empty(parts: list[Any]) -> list[Any]:
    """A replica that got no data has length 0 on its other unknown axes too."""
    return [part for part in parts if part.size] or parts
