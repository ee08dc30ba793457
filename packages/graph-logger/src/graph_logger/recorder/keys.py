"""Decides which keys of a dict a graph may show. A key can be data, such as a patient's name."""

import inspect
import linecache
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from types import CodeType, FunctionType

from torch import nn

from graph_logger.recorder.variables import belongs_to_run

# Tokenizers, processors and collators make these, so the model's code need not name them.
_STANDARD_KEYS = frozenset(
    {"input_ids", "attention_mask", "token_type_ids", "position_ids", "special_tokens_mask"}
    | {"offset_mapping", "decoder_input_ids", "decoder_attention_mask", "label", "labels"}
    | {"pixel_values", "pixel_mask", "input_values", "input_features"}
)


class WrittenKeys:
    """The keys that name a submodule, or that the model's code or its callers' code spells out."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules

    def __contains__(self, key: object) -> bool:
        if isinstance(key, tuple):
            return all(part in self for part in key)
        if not isinstance(key, str):
            return False
        if key in _STANDARD_KEYS or key in self._names:
            return True
        # A key such as "obs/image" may be joined from names.
        return all(part.isidentifier() and part in self._names for part in re.split("[/.]", key))

    @cached_property
    def _names(self) -> set[str]:
        names = {*self._modules, *(path.rpartition(".")[2] for path in self._modules)}
        found = {_names_in_file(c.co_filename) or frozenset(_names_in(c)) for c in self._code()}
        return names.union(*found)

    def _code(self) -> Iterator[CodeType]:
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if not belongs_to_run(frame.f_globals.get("__name__")):
                yield frame.f_code
        kinds = {base for module in self._modules.values() for base in type(module).__mro__}
        for kind in kinds:
            for member in () if belongs_to_run(kind.__module__) else vars(kind).values():
                if type(member) is FunctionType:
                    yield getattr(inspect.unwrap(member), "__code__", member.__code__)


@lru_cache(maxsize=256)
def _names_in_file(filename: str) -> frozenset[str]:
    """Empty if the source is not at hand, as at Python's prompt."""
    try:
        code = compile("".join(linecache.getlines(filename)), filename, "exec")
    except SyntaxError:
        return frozenset()
    return frozenset(_names_in(code))


def _names_in(constant: object) -> Iterator[str]:
    """Whole strings and the names of parameters. A word of a comment or a message is neither."""
    if isinstance(constant, str):
        yield from (constant, constant.strip("/."))
    elif isinstance(constant, CodeType):
        yield from constant.co_varnames[: constant.co_argcount + constant.co_kwonlyargcount]
        yield from _names_in(constant.co_consts)
    elif isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from _names_in(item)
