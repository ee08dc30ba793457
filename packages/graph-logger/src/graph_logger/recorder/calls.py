"""Knows which module is running, whether it was called or one of its methods was."""

from types import FrameType

from torch import nn

from graph_logger.recorder.inventory import Inventory


class _Scope:
    """A module's call as its hooks report it, and the calls of methods that are open within it."""

    __slots__ = ("call", "frame", "methods", "module")

    def __init__(self, module: str, call: int | None, frame: FrameType | None) -> None:
        self.module = module
        self.call = call
        self.frame = frame
        self.methods: list[int] = []


class _MethodNames(dict[str, bool]):
    """Whether a function's qualified name is that of a method of one of these classes."""

    def __init__(self, types: set[type]) -> None:
        bases = {base for kind in types for base in kind.__mro__}
        self._classes = {base.__qualname__ for base in bases if base is not nn.Module}

    def __missing__(self, name: str) -> bool:
        found = self[name] = name.rpartition(".")[0] in self._classes
        return found


class CallStack:
    """The calls so far as (module, parent call), and the innermost open one.

    No hook fires for `self.bank.append(x)` or `self.layer.forward(x)`, so such calls are read off
    Python's stack.
    """

    def __init__(self, inventory: Inventory) -> None:
        self.calls: list[tuple[str, int | None]] = []
        self.current: int | None = None
        self._names = inventory.module_names
        self._is_method = _MethodNames(inventory.types)
        self._scopes = [_Scope("", None, None)]

    @property
    def module(self) -> str:
        """The path of the innermost running module."""
        return "" if self.current is None else self.calls[self.current][0]

    def restart(self, frame: FrameType | None) -> None:
        """Close all calls, and from now on look no further out than `frame`."""
        self._scopes, self.current = [_Scope("", None, frame)], None

    def enter(self, module: str, frame: FrameType) -> None:
        """Open a call that `frame` is about to make. The model's own calls are not listed."""
        self.follow(frame, module)
        if module:
            self.calls.append((module, self.current))
            self.current = len(self.calls) - 1
        self._scopes.append(_Scope(module, self.current, frame))

    def leave(self, module: str) -> None:
        """Close a call, unless it began before the recording did."""
        if len(self._scopes) > 1 and self._scopes[-1].module == module:
            self._scopes.pop()
            scope = self._scopes[-1]
            self.current = scope.methods[-1] if scope.methods else scope.call

    def follow(self, frame: FrameType | None, entering: str = "") -> None:
        """Open and close calls to match the methods that are running at `frame`."""
        scope, is_method = self._scopes[-1], self._is_method
        outermost, frames = scope.frame, []
        while frame is not outermost and frame is not None:
            if is_method[frame.f_code.co_qualname]:
                frames.append(frame)
            frame = frame.f_back
        if frames and len(self._scopes) > 1 and frames[-1].f_code.co_name == "forward":
            frames.pop()  # The scope's own, and nearly always the only one.
        if frames or scope.methods:
            self._match(scope, frames, entering)

    def _match(self, scope: _Scope, frames: list[FrameType], entering: str) -> None:
        self.current, running, depth = scope.call, scope.module, 0
        for frame in reversed(frames):
            code = frame.f_code
            owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            module = self._names.get(id(owner))
            if not module or module == entering or f"{running}.".startswith(f"{module}."):
                continue
            if depth == len(scope.methods) or self.calls[scope.methods[depth]][0] != module:
                scope.methods[depth:] = [len(self.calls)]
                self.calls.append((module, self.current))
            self.current, running, depth = scope.methods[depth], module, depth + 1
        del scope.methods[depth:]
