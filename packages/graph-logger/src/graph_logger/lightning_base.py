"""The `Callback` base class, from whichever of Lightning's two distributions are installed."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
else:
    _bases, _failures = [], []
    for _package in ("lightning.pytorch", "pytorch_lightning"):
        try:
            _bases.append(import_module(_package).Callback)
        except Exception as _error:  # A broken copy of one must not rule out the other.
            _failures.append(_error)
    if not _bases:
        raise ImportError(
            'GraphLogger needs Lightning: run `pip install "graph-logger[lightning]"`. '
            "`capture` and `record` work without it."
        ) from _failures[0]

    class Callback(*_bases):
        """A callback that the Trainers of `lightning` and `pytorch_lightning` both accept."""
