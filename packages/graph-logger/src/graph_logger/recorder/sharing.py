"""Finds what other threads can read or write while a pass of our own runs."""

import dis
import gc
import os
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import takewhile
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from graph_logger.recorder import compat
from graph_logger.recorder.inventory import MODULE_MACHINERY
from graph_logger.recorder.threads import (
    BYSTANDERS,
    DISPATCHERS,
    frames_of_other_threads,
    in_standard_library,
    is_installed,
    is_users,
    module_of,
)
from graph_logger.recorder.variables import (
    CLOSURES,
    SCALARS,
    belongs_to_run,
    closure_variables,
    is_array,
    own_attributes,
    slot_variables,
)

_PLAIN_BASES = ("abc", "builtins", "typing", "types", "argparse", "threading", "torch.nn")
_USE_GRADIENTS = frozenset({"backward", "grad", "requires_grad_"})


class Reach:
    """All that the other threads may read or write from now on.

    The search follows the user's functions, and the attributes and globals that those name. It does
    not read a library's code, and so follows every attribute of a library's object.

    Attributes:
        has_threads: Another thread runs the user's code.
    """

    def __init__(self) -> None:
        stacks = frames_of_other_threads()
        self.has_threads = bool(stacks)
        self._found: dict[int, object] = {}
        self._whole: set[object] = {id(sys.path), id(os.environ)}
        self._by_name: dict[int, object] = {}
        self._names = {"forward", *MODULE_MACHINERY}
        self._unnamed: dict[str, list[Any]] = {}
        self._cells: set[str] = set()
        self._pending: list[Any] = []
        self._calls = {frame.f_code.co_name for stack in stacks for frame in stack}
        # The user's program may be installed like a library.
        starts = [[*filter(is_users, map(module_of, stack))][-1:] for stack in stacks]
        self._programs = {name.partition(".")[0] for start in starts for name in start}
        for frame in (frame for stack in stacks for frame in stack):
            self._search_frame(frame)
        while self._pending:
            value = self._pending.pop()
            if type(value) not in SCALARS and id(value) not in self._found:
                self._found[id(value)] = value
                self._search(value)

    def has(self, owner: object, key: object = None) -> bool:
        """Whether they reach this attribute or item of the owner. No key stands for any."""
        if not self.has_threads:
            return False
        if owner is CLOSURES:  # A frame does not tell which cells it has, only their names.
            return key in self._cells
        if id(owner) in self._by_name and (not isinstance(key, str) or key in self._names):
            return True
        return memory_of(owner) in self._whole

    def has_variables(self, owner: object) -> bool:
        """Whether the owner's keys are names in the code, and no data."""
        return owner is CLOSURES or id(owner) in self._by_name

    def names_any(self, names: Iterable[str]) -> bool:
        """Whether their code mentions one of these names."""
        return not self._names.isdisjoint(names)

    def trains(self, module: nn.Module) -> bool:
        """Whether they may use the gradients of the module, which a pass sets aside."""
        if id(module) not in self._found:
            return False
        return self.names_any(_USE_GRADIENTS) or not self._calls.isdisjoint(("fit", "train"))

    def _search_frame(self, frame: FrameType) -> None:
        code, module = frame.f_code, module_of(frame)
        if code.co_name == "<module>":
            self._add_names(_names_ahead(frame))
            self._add_table(frame.f_globals, frame.f_globals.copy().items())
        elif module not in ("threading", "queue") or code.co_qualname in DISPATCHERS:
            spent = _about_to_be_replaced(frame)
            self._pending += [v for k, v in dict(frame.f_locals).items() if k not in spent]
            if is_users(module):
                self._search_code(code, frame.f_globals)

    def _search_code(self, code: CodeType, table: dict[str, Any]) -> None:
        self._cells.update(code.co_cellvars, code.co_freevars)
        self._add_names(_names_in(code))
        self._pending += [sys.modules.get(name) for name in code.co_names]  # It may import them.
        self._add_table(table, table.copy().items())

    def _add_names(self, names: Iterable[str]) -> None:
        for name in set(names) - self._names:
            self._names.add(name)
            self._pending += self._unnamed.pop(name, ())

    def _add_table(self, owner: object, items: Iterable[tuple[str, Any]]) -> None:
        if id(owner) not in self._by_name:
            self._by_name[id(owner)] = owner
            for name, value in items:
                is_named = name in self._names
                (self._pending if is_named else self._unnamed.setdefault(name, [])).append(value)

    def _is_followed(self, module: object) -> bool:
        """Whether a module is the user's own, and no library."""
        is_program = str(module).partition(".")[0] in self._programs
        return not belongs_to_run(str(module)) and (is_program or not is_installed(str(module)))

    def _search(self, value: Any) -> None:
        kind = type(value)
        if kind is FunctionType:
            if self._is_followed(value.__globals__.get("__name__")):
                self._search_code(value.__code__, value.__globals__)
                self._pending += [value.__defaults__, value.__kwdefaults__]
                self._pending += [each.value for each in closure_variables(value)]
            self._pending.append(vars(value).get("__wrapped__"))
        elif issubclass(kind, ModuleType):
            if self._is_followed(own_attributes(value).get("__name__")):
                self._add_table(vars(value), vars(value).copy().items())
        elif issubclass(kind, type):
            self._search_class(value)
        elif issubclass(kind, Tensor):
            self._whole.add(memory_of(value))
        elif kind is not FrameType and not issubclass(kind, threading.local):
            self._search_object(value)

    def _search_class(self, kind: type) -> None:
        if not self._is_followed(kind.__module__):
            return
        members = dict(vars(kind))
        self._add_table(kind, members.items())
        self._pending += kind.__bases__
        # Python calls the special methods, and a library may call any, as a server calls `do_GET`.
        bases = [base.__module__ for base in kind.__mro__]
        is_plain = all(self._is_followed(base) or base.startswith(_PLAIN_BASES) for base in bases)
        self._pending += [
            member
            for name, member in members.items()
            if type(member) is FunctionType
            and not name.endswith("init__")
            and (name.startswith("__") or not is_plain)
        ]

    def _search_object(self, value: Any) -> None:
        kind, attributes = type(value), own_attributes(value)
        module = str(kind.__module__)
        self._pending.append(kind)
        is_machinery = in_standard_library(module) or module.startswith("torch.utils.data")
        is_record = kind.__name__ in ("SimpleNamespace", "Namespace", "Thread")
        if module == "logging" or module.startswith(BYSTANDERS):
            return
        if issubclass(kind, nn.Module):
            self._add_table(attributes, attributes.copy().items())
            self._pending.append(None if self._is_followed(module) else attributes)
        elif not issubclass(kind, dict | list | set | tuple | deque) and (
            is_record or self._is_followed(module) or (belongs_to_run(module) and not is_machinery)
        ):
            self._add_table(attributes, attributes.copy().items())
            self._add_table(value, [(str(each.key), each.value) for each in slot_variables(value)])
        else:
            self._whole.add(memory_of(value))
            self._pending += [attributes or None, *gc.get_referents(value)]


def memory_of(value: Any) -> object:
    """A key that all views of one tensor or array have in common."""
    if issubclass(type(value), Tensor):
        with compat.unobserved():
            return "storage", compat.storage_id(value) or id(value)
    if is_array(value) and value.base is not None:
        return memory_of(value.base)
    return id(value)


def _names_in(code: CodeType) -> Iterator[str]:
    """Strings count as names too, since `getattr` and `setattr` take them."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


def _names_ahead(frame: FrameType) -> Iterator[str]:
    """The names in the part of a script that is still to run, or to run again."""
    steps = list(dis.get_instructions(frame.f_code))
    jumps = [e.argval for e in steps if e.offset > frame.f_lasti and e.opcode in dis.hasjrel]
    start = min([frame.f_lasti, *jumps])
    for step in steps:
        if step.offset >= start and step.opcode in dis.hasname:
            yield step.argval
        elif step.offset >= start and isinstance(step.argval, CodeType):
            yield from _names_in(step.argval)


def _about_to_be_replaced(frame: FrameType) -> set[str]:
    """The locals that get the running call's result, such as the last batch of a prefetcher."""
    ahead = (step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
    stores = takewhile(lambda step: step.opname in ("STORE_FAST", "UNPACK_SEQUENCE"), ahead)
    return {step.argval for step in stores}
