"""Finds the other threads that run the user's code."""

import sys
import threading
import traceback
from types import FrameType

from graph_logger.recorder.variables import belongs_to_run, own_attributes

# The threads of notebooks, debuggers and progress bars, and of what the trackers send with.
BYSTANDERS = (
    *("ipykernel", "IPython", "tornado", "zmq", "debugpy", "pydevd", "_pydev"),
    *("rich.", "requests", "sentry_sdk", "urllib3", "fsspec", "decorator"),
)
# A thread in one of these functions may call the user's code at any time.
DISPATCHERS = ("Timer.run", "BaseServer.serve_forever", "BaseEventLoop.run_forever")
_WAITS = ("Thread.join", "Future.result")


def frames_of_other_threads() -> list[list[FrameType]]:
    """The open calls, innermost first, of each other thread that may run the user's code now."""
    stacks = {
        thread: [frame for frame, _ in traceback.walk_stack(innermost)]
        for thread, innermost in sys._current_frames().items()
    }
    own = stacks.pop(threading.get_ident())
    return [each for each in stacks.values() if _works_for_user(each) and not _awaits(each, own)]


def module_of(frame: FrameType) -> str:
    """The name of the module whose code runs in the frame."""
    return str(frame.f_globals.get("__name__"))


def is_users(module: str) -> bool:
    """Whether a thread in this module works for the user."""
    # A pool's thread that fetches from a data loader is in the user's code only part of the time.
    if module == "torch.utils.data.dataloader":
        return True
    return not belongs_to_run(module) and not module.startswith(BYSTANDERS)


def in_standard_library(module: str) -> bool:
    """Whether the module comes with Python."""
    return module.partition(".")[0] in sys.stdlib_module_names


def is_installed(module: str) -> bool:
    """Whether the module lies among the installed packages."""
    file = str(own_attributes(sys.modules.get(module)).get("__file__"))
    return "site-packages" in file or "dist-packages" in file


def _works_for_user(stack: list[FrameType]) -> bool:
    """A thread that a tracker or a notebook started does not, whichever libraries it calls."""
    modules = [each for each in map(module_of, stack) if not in_standard_library(each)]
    if not modules:
        return any(frame.f_code.co_qualname in DISPATCHERS for frame in stack)
    return is_users(modules[-1]) or any(is_users(e) and not is_installed(e) for e in modules)


def _awaits(stack: list[FrameType], own: list[FrameType]) -> bool:
    """Whether a thread stands still until this one, or its task in a pool, has ended."""
    tasks = [each.f_locals["self"] for each in own if each.f_code.co_qualname == "_WorkItem.run"]
    ours = {id(threading.current_thread()), *(id(task.future) for task in tasks)}
    waits = [frame.f_locals for frame in stack if frame.f_code.co_qualname in _WAITS]
    return any(id(each.get("self")) in ours and each.get("timeout") is None for each in waits)
