"""Calls an op as if from the user's line, which is where its warnings must point."""

import ast
import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from graph_logger.recorder.sites import Site


def _template() -> CodeType:
    tree = ast.parse("lambda f, a, k: f(*a, **k) if k else f(*a)", mode="eval")
    for node in ast.walk(tree):  # With columns, a traceback would underline part of their line.
        vars(node).update(col_offset=-1, end_col_offset=-1)
    constants = compile(tree, __file__, "eval").co_consts
    return next(constant for constant in constants if isinstance(constant, CodeType))


_TEMPLATE = _template()


@lru_cache(maxsize=4096)
def _code_at(site: Site) -> CodeType:
    return _TEMPLATE.replace(co_filename=site[0], co_firstlineno=site[1], co_name="<recorded op>")


class Relays(dict[Site, Callable[..., Any]]):
    """For each running line, a function of (op, args, kwargs) that claims to stand on it."""

    def __missing__(self, site: Site) -> Callable[..., Any]:
        # Warning filters take the module's name, and what was shown already, from the globals.
        frame = sys._getframe(1)
        while frame.f_code.co_filename != site[0] and frame.f_back is not None:
            frame = frame.f_back
        relay = self[site] = FunctionType(_code_at(site), frame.f_globals)
        return relay
