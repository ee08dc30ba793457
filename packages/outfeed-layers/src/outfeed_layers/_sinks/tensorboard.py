"""Records as TensorBoard scalars and histograms."""

import os
import textwrap
import time
from typing import Any

import numpy as np

from outfeed_layers._queue.options import check_positive
from outfeed_layers._record import Phase, Record
from outfeed_layers._reduce import histogram_of
from outfeed_layers._sinks.base import Sink
from outfeed_layers._statistics import Statistics

_SCALARS = ("mean", "std", "min", "max", "zero_share", "nans", "infs")


class TensorBoardSink(Sink):
    """Writes each value's statistics as scalars `<name>/mean` and so on, and its histogram.

    Each phase is a run of its own under `log_dir`. With `statistics=True`, a histogram is that of
    the `Statistics`, which is estimated from a sample. What could not be recorded is named in the
    Text tab, under `left_out`.

    Args:
        log_dir: The folder to pass to `tensorboard --logdir`.
        bins: The number of bins in a histogram of full values.

    Raises:
        ImportError: If TensorBoard is not installed.
    """

    def __init__(self, log_dir: str | os.PathLike[str], *, bins: int = 30) -> None:
        try:
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        except ImportError as error:
            raise ImportError(
                "TensorBoardSink needs TensorBoard. Install it with `pip install tensorboard`."
            ) from error
        self._new_event = Event
        self._new_writer = EventFileWriter
        self._log_dir = os.path.expanduser(log_dir)  # noqa: PTH111 (Path would mangle "gs://")
        self._bins = check_positive("bins", bins)
        self._writers: dict[Phase, Any] = {}
        self._named: dict[str, None] = {}  # What has been named as left out.

    def write(self, record: Record) -> None:
        """Write one record as one event."""
        self._name(record.left_out)
        event = self._new_event(wall_time=time.time(), step=record.step)
        for name, value in record.items():
            summary = Statistics.of(value)
            for scalar in (*_SCALARS, "dead_share") if summary.unit_nonzeros else _SCALARS:
                number = getattr(summary, scalar)
                event.summary.value.add(tag=f"{name}/{scalar}", simple_value=number)
            if summary.histogram:
                self._fill(event.summary.value.add(tag=name).histo, value, summary)
        if record.phase not in self._writers:
            self._writers[record.phase] = self._new_writer(f"{self._log_dir}/{record.phase}")
        self._writers[record.phase].add_event(event)

    def note_gap(self, reason: str) -> None:
        """Write the reason as text."""
        self._name((reason,))

    def flush(self) -> None:
        """Wait until the events are on disk."""
        for writer in self._writers.values():
            writer.flush()

    def close(self) -> None:
        """Close the event files. A later `write` opens new ones."""
        while self._writers:
            self._writers.popitem()[1].close()

    def _name(self, left_out: tuple[str, ...]) -> None:
        if all(each in self._named for each in left_out):
            return
        self._named |= dict.fromkeys(left_out)
        event = self._new_event(wall_time=time.time(), step=len(self._named))
        text = event.summary.value.add(tag="left_out")
        text.metadata.plugin_data.plugin_name = "text"
        text.tensor.dtype = "DT_STRING"
        # The tab reads Markdown, in which indented lines stay as they are.
        text.tensor.string_val.append(textwrap.indent("\n".join(self._named), " " * 4).encode())
        writer = self._new_writer(f"{self._log_dir}/left_out")
        writer.add_event(event)
        writer.close()

    def _fill(self, histogram: Any, value: Any, summary: Statistics) -> None:
        count = summary.size - summary.nans - summary.infs
        if summary.min == summary.max:
            shares: tuple[float, ...] = (1.0,)
        elif value is summary:
            shares = summary.histogram
        else:
            shares = histogram_of(np.ravel(value), summary.min, summary.max, self._bins)
        places = np.linspace(0, 1, len(shares) + 1)[1:]
        histogram.min = summary.min
        histogram.max = summary.max
        histogram.num = count
        histogram.sum = summary.mean * count
        histogram.sum_squares = (summary.std * summary.std + summary.mean * summary.mean) * count
        histogram.bucket_limit.extend(summary.min * (1 - places) + summary.max * places)
        histogram.bucket.extend(round(share * count, 6) for share in shares)
