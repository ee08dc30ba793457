"""Finds the other threads that run the user's code, and the objects that they hold."""

import gc
import sys
import threading
import traceback
from types import FrameType, FunctionType, ModuleType

from torch import Tensor, nn

from graph_logger.recorder.variables import belongs_to_run, named_globals

# The threads of notebooks, debuggers and progress bars, and of what the trackers send with.
_BYSTANDERS = (
    *("ipykernel", "IPython", "tornado", "zmq", "debugpy", "pydevd", "_pydev"),
    *("rich.", "requests", "sentry_sdk", "urllib3"),
)
_NOT_SEARCHED = (type, ModuleType, FunctionType, FrameType, Tensor, nn.Module)


def frames_of_other_threads() -> list[FrameType]:
    """The calls of the user's code that are open on any thread but this one."""
    own = threading.get_ident()
    return [
        frame
        for thread, innermost in sys._current_frames().items()
        if thread != own
        for frame, _ in traceback.walk_stack(innermost)
        if _works_for_user(str(frame.f_globals.get("__name__")))
    ]


def _works_for_user(module: str) -> bool:
    # A pool's thread that fetches from a data loader is in the user's code only part of the time.
    if module == "torch.utils.data.dataloader":
        return True
    return not belongs_to_run(module) and not module.startswith(_BYSTANDERS)


def ids_held_by_other_threads() -> set[int]:
    """The ids of what those calls hold in their variables, at any depth outside of models."""
    pending: list[object] = []
    for frame in frames_of_other_threads():
        if frame.f_code.co_name != "<module>":
            pending += dict(frame.f_locals).values()
            pending += [table.get(name) for table, name in named_globals(frame)]
    found = set()
    while pending:
        value = pending.pop()
        if id(value) not in found and not issubclass(type(value), _NOT_SEARCHED):
            found.add(id(value))
            pending += gc.get_referents(value)
    return found
