"""Knows which module call and which line of the user's code an op belongs to."""

import linecache
import os
import sys
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from types import FrameType

import torch
from torch import nn

from graph_logger.recorder.inventory import Inventory

Site = tuple[str, int]

USER, TORCH, LAYER, MODULE_CALL, BOOKKEEPING, PLUMBING, IGNORED = range(7)
"""Whose file a frame is in.

A library's bookkeeping, such as `self.log`, is drawn only if its result reaches an output. Plumbing
shards, gathers or offloads tensors: it is not drawn, and its results stand for its arguments.
Ignored code initializes or steps parameters.
"""

_TORCH = Path(torch.__file__).parent
_OWN = Path(__file__).parent.parent
_DISTRIBUTED_PLUMBING = ("fsdp/", "_composable/", "tensor/", "_tensor/", "device_mesh.py")
_TORCH_ROLES = (
    ("nn/modules/module.py", MODULE_CALL),
    ("nn/modules/", LAYER),
    (("optim/", "nn/init.py", "nn/parameter.py", "nn/utils/clip_grad.py", "amp/grad_"), IGNORED),
    (tuple(f"distributed/{part}" for part in _DISTRIBUTED_PLUMBING), PLUMBING),
    (("utils/checkpoint.py", "random.py", "nn/parallel/"), BOOKKEEPING),
)
_LIBRARY_ROLES = {
    ("accelerate", "hooks.py"): PLUMBING,
    ("transformers", "trainer.py"): BOOKKEEPING,
}
_BOOKKEEPING_PACKAGES = {
    "accelerate",
    "lightning",
    "lightning_fabric",
    "lightning_utilities",
    "pytorch_lightning",
    "torchmetrics",
    "wandb",
}
_STANDARD_LIBRARY = Path(linecache.__file__).parent


@cache
def role_of(filename: str) -> int:
    """Whose source file this is."""
    if filename.startswith("<frozen importlib"):  # PyTorch runs ops as it imports its compiler.
        return IGNORED
    path = Path(filename)
    if path.is_relative_to(_TORCH):
        inner = path.relative_to(_TORCH).as_posix()
        return next((role for start, role in _TORCH_ROLES if inner.startswith(start)), TORCH)
    if path.is_relative_to(_OWN):
        return TORCH
    if path.parts[-2:] in _LIBRARY_ROLES:
        return _LIBRARY_ROLES[path.parent.name, path.name]
    for package in _BOOKKEEPING_PACKAGES.intersection(path.parts):
        home = getattr(sys.modules.get(package), "__file__", None)
        if home and path.is_relative_to(Path(home).parent) and "demos" not in path.parts:
            return BOOKKEEPING
    # Such as `copy` and `contextlib`, which only pass calls on.
    return TORCH if path.parent == _STANDARD_LIBRARY else USER


def spell(site: Site, cwd: str) -> tuple[str, str]:
    """The site as "file:line", and the text of the line."""
    filename, line = site
    return f"{_short_name(filename, cwd)}:{line}", linecache.getline(filename, line).strip()[:200]


@lru_cache(maxsize=1024)
def _short_name(filename: str, cwd: str) -> str:
    """Leave out where things are installed: graphs are shared, and compared between machines."""
    path = Path(filename)
    for marker in ("site-packages", "dist-packages"):
        if marker in path.parts:
            return "/".join(path.parts[path.parts.index(marker) + 1 :])
    for root in (cwd, *sorted(filter(os.path.isabs, sys.path), key=len)):
        if path.is_relative_to(root):
            return path.relative_to(root).as_posix()
    return "/".join(path.parts[-2:]) if path.is_absolute() else filename


@dataclass(slots=True)
class _Scope:
    """A module's call as its hooks report it.

    Attributes:
        frame: PyTorch's frame that calls `forward`, or the frame that began the recording.
        site: The user's line that led to the call, if there is one.
        methods: The calls of other modules' methods that are open within it.
    """

    module: str
    call: int | None
    frame: FrameType | None
    site: Site | None
    outer: "_Scope | None"
    methods: tuple[int, ...] = ()


class CallStack:
    """The calls so far as (module, parent call), and the innermost open one.

    No hook fires for `self.bank.append(x)` or `self.layer.forward(x)`, so such calls are read off
    Python's stack.
    """

    def __init__(self, inventory: Inventory) -> None:
        self.calls: list[tuple[str, int | None]] = []
        self.current: int | None = None
        self._names = inventory.module_names
        bases = {base for kind in inventory.types for base in kind.__mro__}
        classes = {base.__qualname__ for base in bases if base is not nn.Module}
        self._is_method = cache(lambda name: name.rpartition(".")[0] in classes)
        self.restart(None)

    @property
    def module(self) -> str:
        """The path of the innermost running module."""
        return "" if self.current is None else self.calls[self.current][0]

    @property
    def site(self) -> Site | None:
        """The user's line that called the innermost module."""
        return self._scope.site

    def restart(self, frame: FrameType | None) -> None:
        """Close all calls, and from now on look no further out than `frame`."""
        self._scope = _Scope("", None, frame, None, None)
        self.current = None

    def enter(self, module: str, frame: FrameType, caller: FrameType) -> None:
        """Open the call that `frame` makes for `caller`. The model's own calls are not listed."""
        site = self.locate(caller, module)[0]
        if module:
            self.calls.append((module, self.current))
            self.current = len(self.calls) - 1
        self._scope = _Scope(module, self.current, frame, site, self._scope)

    def leave(self, module: str) -> None:
        """Close a call, unless it began before the recording did."""
        outer = self._scope.outer
        if outer is not None and self._scope.module == module:
            self._scope = outer
            self.current = outer.methods[-1] if outer.methods else outer.call

    def locate(self, frame: FrameType, entering: str = "") -> tuple[Site | None, int]:
        """Bring the calls up to date with the code that runs in `frame`.

        Returns the innermost line outside PyTorch, and the role of the code that made the call.
        """
        scope = self._scope
        code = frame.f_code
        # Most ops and calls stand directly in the running module's `forward`.
        if frame.f_back is scope.frame and code.co_name == "forward" and scope.outer:
            role = role_of(code.co_filename)
            if role <= LAYER and not scope.methods:
                return (code.co_filename, frame.f_lineno) if role == USER else scope.site, USER
        return self._walk(frame, entering)

    def _walk(self, frame: FrameType | None, entering: str) -> tuple[Site | None, int]:
        scope = self._scope
        is_method = self._is_method
        outermost = scope.frame
        methods = []
        site = None
        verdict = USER
        in_module = False
        while frame is not None:
            code = frame.f_code
            if site is None:
                role = role_of(code.co_filename)
                if role == USER:
                    site = (code.co_filename, frame.f_lineno)
                elif role in (LAYER, MODULE_CALL):
                    in_module = True
                elif role != TORCH and not in_module:
                    verdict = max(verdict, role)
            if frame is outermost:
                break
            if is_method(code.co_qualname):
                methods.append(frame)
            frame = frame.f_back
        if methods and scope.outer and methods[-1].f_code.co_name == "forward":
            methods.pop()  # The scope's own.
        if methods or scope.methods:
            self._match(methods, entering)
        return site or scope.site, verdict

    def _match(self, frames: list[FrameType], entering: str) -> None:
        """Open and close calls to match the methods that are running in these frames."""
        scope = self._scope
        self.current = scope.call
        running = scope.module
        depth = 0
        for frame in reversed(frames):
            code = frame.f_code
            owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            module = self._names.get(id(owner))
            if not module or module == entering or f"{running}.".startswith(f"{module}."):
                continue
            if depth == len(scope.methods) or self.calls[scope.methods[depth]][0] != module:
                scope.methods = (*scope.methods[:depth], len(self.calls))
                self.calls.append((module, self.current))
            self.current = scope.methods[depth]
            running = module
            depth = depth + 1
        scope.methods = scope.methods[:depth]
