"""Tells guarded steps that their thread calls an optimizer or a gradient scaler.

A scaler has no hooks, and does not call the optimizer at all when it skips a step. So its methods
are replaced, from the start of the first guarded step to the end of the last on any thread.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from graph_logger.recorder import compat


@dataclass(eq=False)
class UpdateListener:
    """Its function is called just before each update. It also gets the last scaler in use."""

    before_update: Callable[[], None]
    scaler: Any = None


_LISTENERS: ContextVar[tuple[UpdateListener, ...]] = ContextVar("listeners", default=())
_LOCK = threading.Lock()
_INSTALLED = ExitStack()
_RUNNING: list[UpdateListener] = []


@contextmanager
def methods_replaced(listener: UpdateListener) -> Iterator[None]:
    """Hold this through a step's replay too, which replaces the same methods and puts them back."""
    with _LOCK:
        if not _RUNNING:
            _install()
        _RUNNING.append(listener)
    try:
        yield
    finally:
        with _LOCK:
            _RUNNING.remove(listener)
            if not _RUNNING:
                _INSTALLED.close()


@contextmanager
def updates_reported(listener: UpdateListener) -> Iterator[None]:
    """Inside `methods_replaced`, report the updates that this thread makes in the block."""
    token = _LISTENERS.set((*_LISTENERS.get(), listener))
    try:
        yield
    finally:
        _LISTENERS.reset(token)


def _install() -> None:
    kind = torch.amp.GradScaler
    is_compiling = compat.compiler_is_loaded()
    for name, hook in (("scale", _scale), ("step", _step)):
        original = getattr(kind, name)
        _INSTALLED.callback(setattr, kind, name, original)
        setattr(kind, name, _wrapper(hook, original, is_compiling))
    before_step = _wrapper(_before_step, None, is_compiling)
    _INSTALLED.enter_context(compat.optimizer_hook(id(_RUNNING), before_step))


@cache
def _wrapper(hook: Callable[..., Any], original: Any, _is_compiling: bool) -> Callable[..., Any]:
    """Made once, so that compiled code that calls an optimizer is not compiled again."""
    return compat.uncompiled(lambda *args, **kwargs: hook(original, *args, **kwargs))


def _scale(original: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    for listener in _LISTENERS.get():
        listener.scaler = scaler
    return original(scaler, *args, **kwargs)


def _step(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    _report()
    token = _LISTENERS.set(())  # The optimizer that the scaler calls makes the same update.
    try:
        return original(*args, **kwargs)
    finally:
        _LISTENERS.reset(token)


def _before_step(_: None, optimizer: Any, args: Any, kwargs: Any) -> Any:
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if closure is None or not _LISTENERS.get():
        return _report()

    def checked_closure() -> Any:  # The gradients come only now.
        loss = closure()
        compat.uncompiled(_report)()
        return loss

    return args[:1], kwargs | {"closure": checked_closure}


def _report() -> None:
    for listener in _LISTENERS.get():
        listener.before_update()
