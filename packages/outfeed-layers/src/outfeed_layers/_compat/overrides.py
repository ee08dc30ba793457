"""Replaces a method for a while, on one object or on a class."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType
from typing import Any

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


@contextmanager
def overridden(instance: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute unseen by Keras's tracking, and put back what was there."""
    attributes = vars(instance)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


class ClassPatch:
    """A context in which a class has `wrap(method)` for a method. Threads may overlap in it."""

    def __init__(self, owner: type | ModuleType, name: str, wrap: Wrap) -> None:
        self._owner = owner
        self._name = name
        self._original = vars(owner)[name]
        self._wrapper = functools.wraps(self._original)(wrap(self._original))
        self._users = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            setattr(self._owner, self._name, self._wrapper)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                setattr(self._owner, self._name, self._original)


def class_patches(member: type, name: str, wrap: Wrap) -> list[ClassPatch]:
    """A patch for each definition of the method in the family of classes that has `member`."""
    family = [next(base for base in reversed(member.__mro__) if name in vars(base))]
    for each in family:
        children: list[type] = type.__subclasses__(each)
        family += [child for child in children if child not in family]
    return [_shared_patch(each, name, wrap) for each in family if callable(vars(each).get(name))]


@contextmanager
def listening(
    listener: Any, listeners: list[Any], patches: Iterable[AbstractContextManager[None]]
) -> Iterator[None]:
    """A context with the patches, in which `listener` is among the `listeners` that they call."""
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        listeners.append(listener)
        stack.callback(listeners.remove, listener)
        yield


_shared_patch = functools.cache(ClassPatch)
