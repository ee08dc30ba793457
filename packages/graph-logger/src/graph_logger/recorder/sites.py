"""Tells the user's lines of code from those of the libraries, and spells them."""

import linecache
import os
import sys
from functools import lru_cache
from pathlib import Path

import torch

Site = tuple[str, int]

USER, TORCH, MODULE_CALL, CHORE, IGNORED = range(5)
"""Whose file a frame is in. A chore is a library's bookkeeping, such as `self.log`, and is drawn
only if its result reaches an output. Ignored code initializes or steps parameters."""

_TORCH = Path(torch.__file__).parent
_RECORDER = Path(__file__).parent
_TORCH_ROLES = (
    ("nn/modules/module.py", MODULE_CALL),
    (("optim/", "nn/init.py", "nn/parameter.py", "nn/utils/clip_grad.py", "amp/grad_"), IGNORED),
    (("utils/checkpoint.py", "random.py", "nn/parallel/"), CHORE),
)
_CHORE_PACKAGES = {
    "lightning",
    "lightning_fabric",
    "lightning_utilities",
    "pytorch_lightning",
    "torchmetrics",
    "wandb",
}
_STANDARD_LIBRARY = Path(linecache.__file__).parent


def _role(filename: str) -> int:
    path = Path(filename)
    if path.is_relative_to(_TORCH):
        inner = path.relative_to(_TORCH).as_posix()
        return next((role for start, role in _TORCH_ROLES if inner.startswith(start)), TORCH)
    if path.is_relative_to(_RECORDER):
        return TORCH
    for package in _CHORE_PACKAGES.intersection(path.parts):
        home = getattr(sys.modules.get(package), "__file__", None)
        if home and path.is_relative_to(Path(home).parent) and "demos" not in path.parts:
            return CHORE
    # Such as `copy` and `contextlib`, which only pass calls on.
    return TORCH if path.parent == _STANDARD_LIBRARY else USER


class _Roles(dict[str, int]):
    def __missing__(self, filename: str) -> int:
        role = self[filename] = _role(filename)
        return role


ROLES = _Roles()
"""The role of each source file."""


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
