"""The package's errors and its warning."""


class OutfeedError(ValueError):
    """Something cannot be recorded or read as asked. The message gives the remedy."""


class QueueFullError(OutfeedError):
    """A queue with `overflow="error"` holds more than its `max_bytes`."""


class OutfeedWarning(UserWarning):
    """Training goes on, but some values are not in the queue."""


class Unrecordable(Exception):
    """A backend cannot bring a tensor out of the step. The message completes "'name' ..."."""
