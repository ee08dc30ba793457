"""Follows a value through the source of the running functions, to see whether they return it."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

_LOOPS = ast.For | ast.While
_STORING = ("add", "append", "extend", "insert", "update")
_REPORTING = ("print", "debug", "info", "warning", "setattr", "__setitem__")


class Running(NamedTuple):
    """A function on the stack."""

    code: CodeType
    line: int
    owner: int
    """The id of its `self`."""


def is_returned(calls: Sequence[Running]) -> bool:
    """Whether the outermost function's result depends on what the innermost one gets from a call.

    `calls` go from the innermost outwards. A function whose source is lost passes the value on.
    """
    attributes: dict[int, set[str]] = {}
    returns = True
    for code, line, owner in calls:
        if body := _body_of(code):
            flow = _Flow(body, line if returns else 0, attributes.get(owner, set()))
            attributes[owner] = {name for name in flow.names if name.startswith("self.")}
            returns = flow.returns
    return returns


@functools.lru_cache(maxsize=1024)
def _body_of(code: CodeType) -> list[ast.stmt]:
    try:
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        return []
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=code.co_name, decorator_list=decorators):
                if (decorators[0] if decorators else node).lineno == code.co_firstlineno:
                    return node.body
            case ast.Lambda(lineno=code.co_firstlineno, body=ast.Call(func=called) as call):
                gives_none = ast.unparse(called).rpartition(".")[2] in (*_STORING, *_REPORTING)
                if gives_none and code.co_name == "<lambda>":
                    return [ast.Expr(call)]
    return []


class _Flow:
    """The variables of one function that depend on the calls in `line`, or on `names`."""

    def __init__(self, body: list[ast.stmt], line: int, names: set[str]) -> None:
        self._line = line
        self.names = set(names)
        self.returns = False
        known = -1
        while known < len(self.names):
            known = len(self.names)
            for statement in body:
                self._visit(statement, steered=False)

    def _visit(self, node: ast.AST, steered: bool) -> None:
        """A node is `steered` if the value decides whether it runs."""
        depends = steered or self._depends(node)
        match node:
            case ast.If(test=test) | ast.While(test=test) | ast.Match(subject=test):
                steered = steered or self._depends(test)
            case ast.For(target=target, iter=items) if steered or self._depends(items):
                steered = True
                self._store(target)
            case ast.Return() | ast.Yield() | ast.YieldFrom():
                self.returns |= depends
            case ast.Assign(targets=targets) if depends:
                self._store(*targets)
            case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if depends:
                self._store(node.target)
            case ast.withitem(optional_vars=ast.expr() as target) if depends:
                self._store(target)
            case ast.Call(func=ast.Attribute(value=owner, attr=method)) if depends:
                if method in _STORING or (method.endswith("_") and not method.endswith("__")):
                    self._store(owner)
        if isinstance(node, _LOOPS) and any(map(self._jumps, ast.walk(node))):
            steered = True
        for child in ast.iter_child_nodes(node):
            self._visit(child, steered)

    def _jumps(self, node: ast.AST) -> bool:
        """Whether the value decides on a `break` or `continue` here."""
        has_jump = any(isinstance(part, ast.Break | ast.Continue) for part in ast.walk(node))
        return isinstance(node, ast.If) and has_jump and self._depends(node.test)

    def _depends(self, node: ast.AST) -> bool:
        for part in ast.walk(node):
            if isinstance(part, ast.Name | ast.Attribute) and ast.unparse(part) in self.names:
                return True
            if isinstance(part, ast.Call) and part.lineno <= self._line <= (part.end_lineno or 0):
                return True
        return False

    def _store(self, *targets: ast.expr) -> None:
        self.names.update(name for target in targets for name in _variables(target))
        self.names.discard("self")  # Its attributes are followed one by one.


def _variables(target: ast.expr) -> Iterator[str]:
    match target:
        case ast.Tuple(elts=parts) | ast.List(elts=parts):
            for part in parts:
                yield from _variables(part)
        case ast.Subscript(value=whole) | ast.Starred(value=whole):
            yield from _variables(whole)
        case _:
            yield ast.unparse(target)
