"""Decides which keys of a dict a graph may show. A key can be data, such as a patient's name."""

import inspect
import linecache
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from types import FunctionType

from torch import nn

from graph_logger.recorder.variables import belongs_to_run

_WORD = re.compile(r"\w+")
_QUOTED = re.compile(r"""["']([^"'\n]+)["']""")


class WrittenKeys:
    """The keys that name a submodule, or stand in the code of the model or of its callers."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules

    def __contains__(self, key: object) -> bool:
        if isinstance(key, tuple):
            return all(part in self for part in key)
        if not isinstance(key, str):
            return False
        # A key such as "obs/image" may be joined from parts. One with spaces must be written whole.
        return self._words.issuperset([key] if " " in key else _WORD.findall(key))

    @cached_property
    def _words(self) -> set[str]:
        names = set(_WORD.findall(" ".join(self._modules)))
        return names.union(*map(_words_in, set(self._source_files())))

    def _source_files(self) -> Iterator[str]:
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if not belongs_to_run(frame.f_globals.get("__name__")):
                yield frame.f_code.co_filename
        kinds = {base for module in self._modules.values() for base in type(module).__mro__}
        for kind in kinds:
            for member in () if belongs_to_run(kind.__module__) else vars(kind).values():
                if type(member) is FunctionType:
                    function = inspect.unwrap(member)
                    yield getattr(function, "__code__", member.__code__).co_filename


@lru_cache(maxsize=256)
def _words_in(filename: str) -> frozenset[str]:
    text = "".join(linecache.getlines(filename))
    return frozenset(_WORD.findall(text) + _QUOTED.findall(text))
