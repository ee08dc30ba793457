"""Lets a callback wrap a trainer's step."""

import functools
from collections.abc import Callable
from typing import Any

Handler = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class NextCall:
    """Shadows a method until it is called, then passes method and arguments to `handler`.

    A trainer's hooks do not enclose a step exactly. The hook for the batch's end comes after the
    backward pass and the optimizer, and does not come at all after an exception.
    """

    def __init__(self, owner: object, name: str, handler: Handler) -> None:
        method = getattr(owner, name)
        functools.update_wrapper(self, method)
        # Lightning looks through one wrapper to choose the step's arguments. It must find what
        # it would find without this one.
        self.__wrapped__ = getattr(method, "__wrapped__", method)
        self._owner = owner
        self._name = name
        self._method = method
        self._handler = handler
        self._was_shadowed = name in vars(owner)  # As `torch.compile` leaves it.
        setattr(owner, name, self)

    def cancel(self) -> None:
        """Leave the owner as it was."""
        if vars(self._owner).get(self._name) is self:
            if self._was_shadowed:
                setattr(self._owner, self._name, self._method)
            else:
                delattr(self._owner, self._name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.cancel()
        return self._handler(self._method, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or pickle of the owner gets its own plain method."""
        return getattr, (self._owner, self._name)
