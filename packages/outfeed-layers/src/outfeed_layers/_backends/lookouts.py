"""Tells the open taps of compiled code whose Python cannot be run again."""

from collections.abc import Callable
from typing import Any

from outfeed_layers._backends.interface import Lookout
from outfeed_layers._errors import OutfeedError, OutfeedWarning


def retrace_or_report(trace: Any, trace_again: Callable[[], Any], lookouts: list[Lookout]) -> None:
    """What a trace's Python reads may be gone by now, and the program needs none of it."""
    try:
        trace_again()
    except (OutfeedError, OutfeedWarning):
        raise
    except Exception:
        for lookout in lookouts:
            lookout.report(trace)


def reported(lookouts: list[Lookout], call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the `__call__` of functions that were compiled ahead of time."""

    def reporting(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        for lookout in list(lookouts):
            lookout.report(function)
        return call(function, *args, **kwargs)

    return reporting
