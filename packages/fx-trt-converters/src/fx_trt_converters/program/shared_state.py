"""The state that a model's code can reach: also in globals, classes, closures and iterators.

Other code may use it too, so it is watched and never restored.
"""

from __future__ import annotations

import ast
import collections
import functools
import inspect
import io
import itertools
import numbers
import operator
import pickle
import random
import re
import sys
import types
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "fx_trt_converters"}
"""Their code is not followed."""
_CHILDREN = ("_modules", "_forward_hooks", "_forward_pre_hooks")
_IMPLICIT = """
    add bool call contains enter eq exit float ge getattr getitem gt index int iter le len lt mul
    next radd rmul
    """.split()  # noqa: SIM905
"""Special methods, which code calls without naming them."""
_CONTAINERS = (dict, list, tuple, set, collections.deque)
_WRAPPERS = (types.MethodType, staticmethod, classmethod, property, functools.partial)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_MOST_ITEMS = 1000
"""Larger containers are vocabularies and the like. Only their length is read."""
_COLLECTING = ("add", "append", "appendleft", "clear", "extend", "pop", "popleft", "update")
_LOGGING = ("print", "debug", "info", "warning")


class SharedState:
    """A reading of all that the functions of a model name, starting from each `forward`."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._readings: dict[str, Any] = {}
        self.generators = [pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))]
        """The states of Python's and NumPy's random numbers, which tracing takes for constants."""
        self._codes: set[types.CodeType] = set()
        self._names = {"forward", *_CHILDREN, *(f"__{name}__" for name in _IMPLICIT)}
        self._unread: list[tuple[str, dict[str, Any]]] = []
        """The attributes of each object that no function has named so far."""
        seen: dict[tuple[int, str], Any] = {}
        pending: list[tuple[str, Any]] = [("", model)]
        while pending:
            found: list[tuple[str, Any]] = []
            for path, item in pending:
                # A container may be written under one name and read under another.
                name = path.rpartition(".")[2] if issubclass(type(item), _CONTAINERS) else ""
                if issubclass(type(item), numbers.Number):
                    self._readings[path.lstrip(".")] = repr(item)
                elif (id(item), name) not in seen:
                    seen[id(item), name] = item
                    found += self._parts(path, item)
            pending = found or list(self._named_attributes())

    def changed_since(self, earlier: SharedState) -> list[str]:
        """The paths of the numbers, lengths and iterators that differ."""
        before = earlier._readings
        return [path for path, now in self._readings.items() if before.get(path, now) != now]

    def is_only_recorded(self, path: str) -> bool:
        """Whether the code only updates or logs a value, so that no result can depend on it."""
        # The keys at the end of a path do not count, since code may read a container whole.
        variables = set().union(*(_names_in(code, strings=False) for code in self._codes))
        named = [name for name in re.findall(r"\w+", path) if name in variables]
        codes = [code for code in self._codes if named and named[-1] in _names_in(code)]
        return bool(codes) and not any(_is_read_by(code, named[-1]) for code in codes)

    def _parts(self, path: str, item: Any) -> Iterator[tuple[str, Any]]:
        kind = type(item)  # A lazy module or a proxy may run code for any attribute.
        if kind is types.FunctionType:
            yield from self._variables(path, item)
        elif issubclass(kind, _WRAPPERS):
            for name in ("__func__", "__self__", "fget", "func", "args", "keywords"):
                yield f"{path}.{name}", getattr(item, name, None)
        elif issubclass(kind, _CONTAINERS):
            self._readings[path.lstrip(".")] = len(item)
            items = dict.items(item) if isinstance(item, dict) else enumerate(item)
            if len(item) <= _MOST_ITEMS or path.endswith("._modules"):
                yield from ((f"{path.removesuffix('._modules')}.{k}", v) for k, v in items)
        elif kind in _GENERATORS:
            self.generators.append(pickle.dumps(item))
        elif issubclass(kind, Iterator) and not issubclass(kind, io.IOBase):
            self._readings[path.lstrip(".")] = _position(item)
        if kind is not types.FunctionType and not issubclass(kind, torch.Tensor):
            yield from self._object(path, item)

    def _object(self, path: str, item: Any) -> Iterator[tuple[str, Any]]:
        kind = type(item)
        if issubclass(kind, type):
            has_state = not is_library(item.__module__)
            yield from ((base.__name__, base) for base in item.__mro__[1:] if has_state)
        elif issubclass(kind, types.ModuleType):
            has_state = not is_library(vars(item).get("__name__"))
        else:
            yield kind.__name__, kind
            has_state = issubclass(kind, torch.nn.Module | types.SimpleNamespace)
            has_state |= not is_library(kind.__module__)
        if has_state:
            with suppress(TypeError):  # It has no `__dict__`.
                self._unread.append((path, dict(vars(item))))

    def _variables(self, path: str, function: Any) -> Iterator[tuple[str, Any]]:
        code = function.__code__
        self._unread.append((path, dict(vars(function))))
        yield path, getattr(function, "__wrapped__", None)
        module = function.__globals__.get("__name__")
        if is_library(module):
            return
        self._codes.add(code)
        names = _names_in(code)
        self._names |= names
        for name in sorted(names & function.__globals__.keys()):
            yield f"{module}.{name}", function.__globals__[name]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has no value yet.
                yield f"{path}.{name}", cell.cell_contents

    def _named_attributes(self) -> Iterator[tuple[str, Any]]:
        for path, attributes in self._unread:
            for name in sorted(self._names & attributes.keys()):
                yield f"{path}.{name}", attributes.pop(name)


def is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _position(iterator: Any) -> Any:
    """Something that changes when an iterator advances."""
    if isinstance(iterator, itertools.count):
        return repr(iterator)
    if type(iterator).__module__ == "itertools" or type(iterator) in (map, filter, zip, enumerate):
        return object()  # These hide their position, so each reading counts as a change.
    if frame := getattr(iterator, "gi_frame", None):
        variables: Mapping[str, Any] = frame.f_locals
        return frame.f_lasti, [repr(x) for x in variables.values() if isinstance(x, numbers.Number)]
    return operator.length_hint(iterator)


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType, strings: bool = True) -> frozenset[str]:
    """The attributes and outer variables that a function uses, and its strings for `getattr`."""
    inner = (_names_in(x, strings) for x in code.co_consts if isinstance(x, types.CodeType))
    texts = (x for x in code.co_consts if strings and isinstance(x, str) and x.isidentifier())
    return frozenset().union(code.co_names, code.co_freevars, texts, *inner)


def _is_read_by(code: types.CodeType, name: str) -> bool:
    """True also if the source is lost, or spells the name otherwise."""
    try:
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        return True
    functions = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
        == code.co_firstlineno
    ]
    nodes = [node for function in functions for node in ast.walk(function)]
    mentions = {node for node in nodes if _spelling(node) == name}
    harmless = {part for node in nodes if _only_records(node, name) for part in ast.walk(node)}
    return not mentions or not mentions <= harmless


def _only_records(node: ast.AST, name: str) -> bool:
    """Whether a statement does nothing but log, or write to `name`."""
    if any(isinstance(part, ast.NamedExpr) for part in ast.walk(node)):
        return False
    match node:
        case ast.If(body=body, orelse=orelse):
            return all(_only_records(part, name) for part in (*body, *orelse))
        case ast.Assign(targets=[target]) | ast.AugAssign(target=target):
            return _leads_through(target, name)
        case ast.Expr(value=ast.Call(func=called)) | ast.Lambda(body=ast.Call(func=called)):
            method = _spelling(called)
            is_update = method in _COLLECTING and _leads_through(called, name)
            # The caller of a lambda may use what it returns.
            is_dropped = isinstance(node, ast.Expr) or method in ("append", "extend")
            return method in _LOGGING or (is_update and is_dropped)
    return False


def _leads_through(target: ast.AST, name: str) -> bool:
    """As `self.log[key]` leads through 'log'."""
    if isinstance(target, ast.Subscript):
        return _spelling(target.slice) == name or _leads_through(target.value, name)
    is_inside = isinstance(target, ast.Attribute) and _leads_through(target.value, name)
    return is_inside or _spelling(target) == name


def _spelling(node: ast.AST) -> Any:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Constant(value=str(name)):
            return name
    return None
