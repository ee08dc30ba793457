"""The `Callback` base class, from whichever of Lightning's two distributions the program uses.

Both log through one shared setting, which the last to be imported takes over. So this module
imports one only if the program has imported neither, and never the second.
"""

import logging
import sys
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from graph_logger.errors import MissingExtraError

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _imported_bases() -> tuple[type, ...]:
    bases = (getattr(sys.modules.get(package), "Callback", None) for package in _PACKAGES)
    return tuple(dict.fromkeys(filter(None, bases)))


def _first_installed_base() -> type:
    failures = []
    for package in _PACKAGES:
        try:
            base: type = import_module(package).Callback
        except Exception as error:  # A broken copy of one must not rule out the other.
            failures.append(error)
        else:
            return base
    raise MissingExtraError(
        'GraphLogger needs Lightning: run `pip install "graph-logger[lightning]"`. '
        "`capture` and `record` work without it."
    ) from failures[0]


if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
else:

    class Callback(*(_imported_bases() or [_first_installed_base()])):
        """A callback that the Trainers of `lightning` and `pytorch_lightning` both accept.

        If one of the two was imported after this class was made, an instance is of a subclass
        that also derives from that one's `Callback`.
        """

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            missing = tuple(base for base in _imported_bases() if not issubclass(cls, base))
            return super().__new__(_extended(cls, missing) if missing else cls)

        def __reduce__(self) -> tuple[Any, ...]:
            declared = vars(type(self)).get("_declared", type(self))
            return declared.__new__, (declared,), self.__getstate__()


@cache
def _extended(kind: type, bases: tuple[type, ...]) -> type:
    return type(kind.__name__, (kind, *bases), {"_declared": kind, "__module__": kind.__module__})


def log_of(trainer: object) -> logging.Logger:
    """A logger below that of the trainer's distribution, so that it follows that one's level."""
    legacy = any(base.__module__.startswith(f"{_PACKAGES[1]}.") for base in type(trainer).__mro__)
    return logging.getLogger(f"{_PACKAGES[legacy]}.graph_logger")
