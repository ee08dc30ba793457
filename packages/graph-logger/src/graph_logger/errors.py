"""The errors and the warning that this package raises."""


class GraphFileError(ValueError):
    """A file is not a graph that this release can read."""


class RecordingError(RuntimeError):
    """The recorder failed. The model's pass itself ran as it would have."""


class GraphLoggerWarning(UserWarning):
    """`GraphLogger` could not record or log the graph, and training goes on."""
