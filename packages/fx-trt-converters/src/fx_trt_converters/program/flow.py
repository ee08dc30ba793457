"""Follows a value through the source of the running functions, to see whether they return it."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Iterator, Sequence, Set
from types import CodeType
from typing import NamedTuple

_BRANCHES = ast.If | ast.Try | ast.Match | ast.For | ast.While
_OWNERS = (("self",), ("cls",))
_STORING = ("add", "append", "extend", "insert", "update")
_REPORTING = ("print", "debug", "info", "warning", "setattr", "__setitem__")

Parts = frozenset[int | None]
"""The places in a tuple that depend on the value. None stands for the whole of anything."""
_WHOLE: Parts = frozenset([None])
_NOTHING: Parts = frozenset()


class Running(NamedTuple):
    """A function on the stack."""

    code: CodeType
    line: int
    callee: str
    """The name of the function that it is calling."""
    owner: int
    """The id of its `self`."""


def is_returned(calls: Sequence[Running], helpers: Set[CodeType]) -> bool:
    """Whether the outermost function's result depends on what the innermost one gets from a call.

    `calls` go from the innermost outwards. The value is followed into the `helpers` that it is
    passed to. Any other function passes it on, and so does one whose source is lost.
    """
    attributes: dict[int, set[str]] = {}
    parts = _WHOLE
    for call in calls:
        if body := _body_of(call.code):
            sources = dict.fromkeys(_expressions_of(call, body), parts)
            flow = _Flow(body, sources, attributes.get(call.owner, set()), helpers)
            attributes[call.owner], parts = flow.attributes, flow.returned
    return bool(parts)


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
            case ast.Lambda(lineno=code.co_firstlineno, body=ast.Call() as call):
                if _name_of(call) in (*_STORING, *_REPORTING) and code.co_name == "<lambda>":
                    return [ast.Expr(call)]
    return []


def _expressions_of(call: Running, body: list[ast.stmt]) -> list[ast.expr]:
    """The call or property in its line that has the callee's name, or else every call there."""
    in_line = [
        node
        for statement in body
        for node in ast.walk(statement)
        if isinstance(node, ast.Call | ast.Attribute)
        and node.lineno <= call.line <= (node.end_lineno or 0)
    ]
    named: list[ast.expr] = [node for node in in_line if _name_of(node) == call.callee]
    calls: list[ast.expr] = [node for node in in_line if isinstance(node, ast.Call)]
    return [node for node in calls if node in named] or named or calls


def _name_of(node: ast.expr) -> str:
    return ast.unparse(node.func if isinstance(node, ast.Call) else node).rpartition(".")[2]


class _Flow:
    """What depends on the `sources` or on the variables `names`, in one function."""

    def __init__(
        self,
        body: list[ast.stmt],
        sources: dict[ast.expr, Parts],
        names: set[str],
        helpers: Set[CodeType],
    ) -> None:
        self._sources = sources
        self._names = set(names)
        self._helpers = helpers
        self.returned = _NOTHING
        self._repeat(body, steered=False)  # A closure reads variables that are set after it.
        self.attributes = {name for name in self._names if name.startswith("self.")}

    def _repeat(self, nodes: Sequence[ast.AST], steered: bool) -> None:
        known = None
        while known != self._names:
            known = set(self._names)
            for node in nodes:
                self._visit(node, steered)
            self._names |= known

    def _visit(self, node: ast.AST, steered: bool) -> None:
        """A node is `steered` if the value decides whether it runs."""

        def parts(value: ast.AST) -> Parts:
            return _WHOLE if steered else self._parts(value)

        match node:
            case ast.FunctionDef(name=name):
                self._store(ast.Name(name), parts(node))
                return
            case ast.If(test=test) | ast.While(test=test) | ast.Match(subject=test):
                steered = bool(parts(test))
            case ast.For(target=target, iter=items):
                steered = bool(parts(items))
                self._assign(target, _WHOLE if steered else _NOTHING)
            case ast.Return(value=value):
                self.returned |= parts(value or node)
            case ast.Yield() | ast.YieldFrom() if parts(node):
                self.returned = _WHOLE
            case ast.Assign(targets=targets, value=value):
                assigned = parts(value)
                for target in targets:
                    self._assign(target, assigned)
            case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr():
                self._store(node.target, parts(node))
            case ast.withitem(context_expr=value, optional_vars=ast.expr() as target):
                self._store(target, parts(value))
            case ast.Call(func=ast.Attribute(value=owner, attr=method)):
                if method in _STORING or (method.endswith("_") and not method.endswith("__")):
                    self._store(owner, parts(ast.List([*node.args, *_keywords(node).values()])))
            case ast.Expr(value=value):
                self._parts(value)  # A helper may keep its argument in an attribute.
        children, known = list(ast.iter_child_nodes(node)), set(self._names)
        if isinstance(node, ast.For | ast.While):
            self._repeat(children, steered)
            steered = steered or any(map(self._jumps, ast.walk(node)))
        for child in children:
            self._visit(child, steered)
            if isinstance(node, _BRANCHES):  # What one overwrites stays if it does not run.
                known |= self._names
                self._names |= known

    def _jumps(self, node: ast.AST) -> bool:
        """Whether the value decides on a `break` or `continue` here."""
        has_jump = any(isinstance(part, ast.Break | ast.Continue) for part in ast.walk(node))
        return isinstance(node, ast.If) and has_jump and bool(self._parts(node.test))

    def _parts(self, node: ast.AST) -> Parts:
        match node:
            case ast.Name() | ast.Attribute() if ast.unparse(node) in self._names:
                return _WHOLE
            case ast.Tuple(elts=items) if _is_plain(items):
                return frozenset(place for place, item in enumerate(items) if self._parts(item))
            case ast.Call() if (returned := self._through_helpers(node)) is not None:
                return returned | self._sources.get(node, _NOTHING)
            case ast.ListComp(generators=loops) | ast.GeneratorExp(generators=loops):
                hidden = self._names & {name for loop in loops for name in _variables(loop.target)}
                self._names -= hidden
                depends = any(map(self._parts, ast.iter_child_nodes(node)))
                self._names |= hidden
                return _WHOLE if depends else _NOTHING
        if any(map(self._parts, ast.iter_child_nodes(node))):
            return _WHOLE
        return self._sources.get(node, _NOTHING) if isinstance(node, ast.expr) else _NOTHING

    def _through_helpers(self, call: ast.Call) -> Parts | None:
        """What a call returns of its arguments, or None if the function is unknown."""
        keywords, called = _keywords(call), _name_of(call)
        codes = {code for code in self._helpers if code.co_name == called}
        if not codes or not _is_plain(call.args) or self._parts(call.func):
            return None
        places = [place for place, value in enumerate(call.args) if self._parts(value)]
        names = {name for name, value in keywords.items() if self._parts(value)}
        returned = _NOTHING
        for code in codes if places or names else ():
            parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            is_bound = isinstance(call.func, ast.Attribute) and parameters[:1] in _OWNERS
            positional = parameters[is_bound : code.co_argcount]
            body = _body_of(code)
            if not body or len(call.args) > len(positional) or not names.issubset(parameters):
                return None
            given = names | {positional[place] for place in places}
            flow = _Flow(body, {}, given, self._helpers - codes)
            returned |= flow.returned
            if ast.unparse(call.func) == f"self.{called}":
                self._names |= flow.attributes
        return returned

    def _assign(self, target: ast.expr, parts: Parts) -> None:
        match target:
            case ast.Tuple(elts=items) if _is_plain(items):
                for place, item in enumerate(items):
                    self._assign(item, _WHOLE if parts & {place, None} else _NOTHING)
            case ast.Name(id=name) if not parts:
                self._names.discard(name)
            case _:
                self._store(target, parts)

    def _store(self, target: ast.expr, parts: Parts) -> None:
        if parts:
            self._names.update(_variables(target))
            self._names.discard("self")  # Its attributes are followed one by one.


def _is_plain(items: Sequence[ast.expr]) -> bool:
    return not any(isinstance(item, ast.Starred) for item in items)


def _keywords(call: ast.Call) -> dict[str, ast.expr]:
    return {item.arg or f"**{place}": item.value for place, item in enumerate(call.keywords)}


def _variables(target: ast.expr) -> Iterator[str]:
    match target:
        case ast.Tuple(elts=parts) | ast.List(elts=parts):
            for part in parts:
                yield from _variables(part)
        case ast.Subscript(value=whole) | ast.Starred(value=whole):
            yield from _variables(whole)
        case _:
            yield ast.unparse(target)
