"""Looks into TorchScript, whose ops and attributes a pass of our own would not see otherwise."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from graph_logger.recorder import compat

# An operator in the text of a graph, as in "%y : Tensor = aten::relu_(%x)".
_OPERATOR = re.compile(r"(?<= = )\w+::\w+")


@contextmanager
def script_calls_reported(report: Callable[[set[str], Any], None]) -> Iterator[None]:
    """Before this thread calls TorchScript, `report` its operators and its arguments."""
    thread = threading.get_ident()

    def reporting(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                report(_operators_in(script), (args, kwargs))
            return original(script, *args, **kwargs)

        return call

    with ExitStack() as stack:
        for kind in compat.SCRIPT_CLASSES:
            stack.enter_context(patch.object(kind, "__call__", reporting(kind.__call__)))
        yield


def _operators_in(script: Any) -> set[str]:
    try:
        return set(_OPERATOR.findall(str(script.inlined_graph)))
    except RuntimeError:  # A method of a C++ class, such as packed weights, has no graph.
        return set()
