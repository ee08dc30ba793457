"""Activations and gradients from inside Keras's compiled training step."""

from outfeed_layers._callback import OutfeedCallback
from outfeed_layers._errors import OutfeedError, OutfeedWarning, QueueFullError
from outfeed_layers._graphcore.layers import MaybeOutfeed, Outfeed
from outfeed_layers._graphcore.optimizer import OutfeedOptimizer, OutfeedOptimizerMode
from outfeed_layers._health.check import HealthCheck
from outfeed_layers._health.finding import Finding
from outfeed_layers._loop import recorded
from outfeed_layers._non_finite import NonFinite
from outfeed_layers._probe import probe
from outfeed_layers._queue.options import OutfeedMode
from outfeed_layers._queues import MaybeOutfeedQueue, OutfeedQueue
from outfeed_layers._record import Record
from outfeed_layers._sinks.base import Sink
from outfeed_layers._sinks.npz import NpzSink, read_npz
from outfeed_layers._sinks.tensorboard import TensorBoardSink
from outfeed_layers._statistics import Statistics
from outfeed_layers._tap import tap

__all__ = [
    "Finding",
    "HealthCheck",
    "MaybeOutfeed",
    "MaybeOutfeedQueue",
    "NonFinite",
    "NpzSink",
    "Outfeed",
    "OutfeedCallback",
    "OutfeedError",
    "OutfeedMode",
    "OutfeedOptimizer",
    "OutfeedOptimizerMode",
    "OutfeedQueue",
    "OutfeedWarning",
    "QueueFullError",
    "Record",
    "Sink",
    "Statistics",
    "TensorBoardSink",
    "probe",
    "read_npz",
    "recorded",
    "tap",
]
__version__ = "0.2.0"
