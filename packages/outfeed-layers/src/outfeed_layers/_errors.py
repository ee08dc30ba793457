"""The package's errors and its warning."""

from collections.abc import Iterable

_MOST_LISTED = 200


class OutfeedError(Exception):
    """Something cannot be recorded or read as asked. The message gives the remedy.

    This is the base class of the package's own errors.
    """


class QueueFullError(OutfeedError):
    """A queue holds more than its `max_bytes`. All its records can still be read."""


class OutfeedWarning(UserWarning):
    """Something was not recorded, checked or written, and training goes on."""


class Unrecordable(Exception):
    """A backend cannot bring a tensor out of the step. The message completes "'name' ..."."""


def listing(names: Iterable[object]) -> str:
    """Names for an error message."""
    quoted = [repr(name) for name in names]
    rest = len(quoted) - _MOST_LISTED
    return (", ".join(quoted[:_MOST_LISTED]) or "none") + (f" and {rest} more" if rest > 0 else "")


def missing(name: object, left_out: Iterable[str]) -> KeyError:
    """The error for a name that was not recorded. A mapping's `in` and `get` need a `KeyError`."""
    causes = " ".join(left_out)
    return KeyError(f"{name!r} was not recorded. {causes}" if causes else name)
