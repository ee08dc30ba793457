"""Spells an op's arguments, and keeps the numbers that may be data out of the graph.

A number can come from the batch once the batch has been in Python: as the model's argument, or
through `item()` or `tolist()`. From then on a number is shown only if it is known to be something
else: it is written in the call, is a setting of the module, or is a size or an axis. One that
comes straight from the batch is given by the name of its source, so that `diff` can compare it.
"""

import dis
import inspect
import math
import re
import zlib
from collections.abc import Container, Iterable, Iterator
from functools import lru_cache, partial
from itertools import islice
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import Tensor, nn

from graph_logger.recorder.scopes import USER, role_of
from graph_logger.recorder.steps import Step

_MAX_ITEMS = 12
_MAX_LENGTH = 160
_MAX_FRAMES = 8
_MAX_DEPTH = 6
_CONFIGURATIONS = ("config", "cfg", "_hparams")
_NUMBERS = (int, float, complex)
_AXES = frozenset((int, axis) for axis in range(-5, 6))
# The ops whose numbers are values and never axes.
_TAKE_VALUES = re.compile(
    r"[gs]etitem|(as_|new_)?tensor|asarray|r?(add|sub|mul|div|truediv|floordiv|pow|mod)_?"
    r"|eq|ne|[lg][te]|where|clamp(_min|_max)?_?|(masked_)?fill_?"
)


class DataSources:
    """Names the numbers and lists of numbers that a pass was given, or read from a tensor."""

    def __init__(self) -> None:
        # By id: the value, a copy of it, and its name. Holding the value keeps its id from reuse.
        self._known: dict[int, tuple[Any, Any, str | None]] = {}
        self._reads = 0

    def add_argument(self, name: str, value: Any, keys: Container[object], depth: int = 0) -> None:
        """Note an argument of the model, what is in its tuples, and what is under these keys."""
        if depth < _MAX_DEPTH and isinstance(value, dict | tuple):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(value, tuple) or (str(key).isidentifier() and key in keys):
                    self.add_argument(f"{name}.{key}", item, keys, depth + 1)
        else:
            self._add(name, value)

    def add_read(self, op: str, value: Any) -> None:
        """Note the result of an op such as `item` or `tolist`."""
        self._reads += 1
        self._add(f"{op}_{self._reads}", value)

    def names_in(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int, str]:
        """The names of the op's arguments that are known, by the ids of those in the step."""
        given = [argument for argument in args if not isinstance(argument, Tensor)]
        pairs = list(zip(given, step.arguments, strict=True))
        pairs += [(kwargs[key], kept) for key, kept in (step.keywords or {}).items()]
        pairs += [(number, number) for _, number in numbers_in([*given, *kwargs.values()])]
        names = {}
        for argument, kept in pairs:
            _, copy, name = self._known.get(id(argument), (None, None, None))
            if name and (copy is argument or copy == _copy_of_numbers(argument)):
                names[id(kept)] = f"<{name}>"
        return names

    def _add(self, name: str, value: Any) -> None:
        if (copy := _copy_of_numbers(value)) is not None:
            # Python has one object for each small integer, which may thus have two sources.
            is_ambiguous = self._known.get(id(value), (None, None, name))[2] != name
            self._known[id(value)] = (value, copy, None if is_ambiguous else name)


def _copy_of_numbers(value: Any, depth: int = 0) -> Any:
    """A number, or a copy of nested lists of numbers. None for anything else."""
    if type(value) is list and depth < _MAX_DEPTH:
        items = [_copy_of_numbers(item, depth + 1) for item in value]
        return None if None in items else items
    return value if type(value) in _NUMBERS else None


def numbers_in(values: Iterable[Any]) -> Iterator[Any]:
    """The numbers among the values and in their tuples and slices, each as (type, value)."""
    for value in values:
        if type(value) in _NUMBERS:
            yield type(value), value
        elif isinstance(value, tuple):
            yield from numbers_in(value)
        elif isinstance(value, slice):
            yield from numbers_in((value.start, value.stop, value.step))


def settings_of(module: nn.Module) -> frozenset[Any]:
    """The numbers among a module's attributes and in its configuration."""
    return configuration_of(module).union(numbers_in(vars(module).values()))


def configuration_of(module: nn.Module) -> frozenset[Any]:
    """The numbers in a module's `config`, or in the hyperparameters that Lightning saved for it."""
    found: set[Any] = set()
    for name in _CONFIGURATIONS:
        held = vars(module).get(name)
        table = held if isinstance(held, dict) else getattr(held, "__dict__", {})
        found.update(numbers_in(table.values()))
    return frozenset(found)


def holds_python_data(arguments: Any) -> bool:
    """Whether a module's arguments may carry numbers outside of tensors."""
    pending = [arguments]
    seen = set()
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list | tuple):
            if id(value) not in seen:
                seen.add(id(value))
                pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str):
            if any(map(str.isdigit, value)):
                return True
        elif not isinstance(value, Tensor | bool | None) and not callable(value):
            return True
    return False


def written_numbers(frame: FrameType | None) -> set[Any]:
    """The numbers that are written in the running call, from `frame` out to the user's line."""
    found: set[Any] = set()
    for _ in range(_MAX_FRAMES):
        if frame is None:
            break
        found |= _literals(frame.f_code, frame.f_lasti)
        found.update(_defaults(frame))
        if role_of(frame.f_code.co_filename) == USER:
            break
        frame = frame.f_back
    return found


def _defaults(frame: FrameType) -> Iterator[Any]:
    """The numbers in the signature of the frame's function, such as `ignore_index=-100`."""
    owner, *path = frame.f_code.co_qualname.split(".")
    function = frame.f_globals.get(owner)
    for name in path:
        function = vars(function).get(name) if isinstance(function, type) else None
    if isinstance(function, FunctionType):
        function = inspect.unwrap(function)
        keywords = getattr(function, "__kwdefaults__", None) or {}
        yield from numbers_in([getattr(function, "__defaults__", None), *keywords.values()])


@lru_cache(maxsize=4096)
def _literals(code: CodeType, offset: int) -> frozenset[Any]:
    first, last, _, _ = next(islice(code.co_positions(), offset // 2, None))
    lines = range(first or 0, (last or 0) + 1)
    return frozenset(number for line, number in _constants(code) if line in lines)


@lru_cache(maxsize=256)
def _constants(code: CodeType) -> list[tuple[int | None, Any]]:
    return [
        (instruction.positions.lineno, number)
        for instruction in dis.get_instructions(code)
        if instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and instruction.positions
        for number in numbers_in([instruction.argval])
    ]


def spell_arguments(step: Step) -> str:
    """The arguments as they would be typed, leaving out tensors and unset options."""
    safe = step.safe_numbers
    if safe is not None:
        sizes = set(numbers_in([*step.input_shapes, *(shape for shape, _ in step.outputs)]))
        if not _TAKE_VALUES.fullmatch(step.op):
            safe |= sizes | _AXES
        elif step.input_shapes and not step.data_names:
            safe |= sizes
    spell = partial(_spell, safe=safe, names=step.data_names or {})
    if safe is not None and "." in step.op:  # A custom operator may take the batch's text.
        spell = partial(spell, hides_text=True)
    parts = [spell(value) for value in step.arguments if not _is_blank(value)]
    for key, value in (step.keywords or {}).items():
        if key[0] != "_" and not _is_blank(value):
            parts.append(f"{key}={spell(value)}")
    text = ", ".join(parts)
    return text if len(text) <= _MAX_LENGTH else text[:_MAX_LENGTH] + _cut(text[_MAX_LENGTH:])


def spell_operands(step: Step) -> str:
    """Such as "#1, weight, _, min=#2". See `Node.operands`."""
    numbers: dict[object, str] = {}
    parts = [
        operand if type(operand) is str else numbers.setdefault(operand, f"#{len(numbers) + 1}")
        for operand in step.operands
    ]
    while parts and parts[-1] == "None":
        parts.pop()
    return ", ".join(parts).replace("=, ", "=")


def _cut(rest: str) -> str:
    """Stands for the end of a long text. Its checksum lets `diff` see a change in that part."""
    return f"…x{zlib.crc32(rest.encode()):08x}"


def _is_blank(value: Any) -> bool:
    return value is None or (type(value) is list and value.count(Tensor) == len(value))


def _spell(
    value: Any, safe: frozenset[Any] | None, names: dict[int, str], hides_text: bool = False
) -> str:
    spell = partial(_spell, safe=safe, names=names, hides_text=hides_text)
    if type(value) in _NUMBERS:
        is_safe = safe is None or (type(value), value) in safe or value in (math.inf, -math.inf)
        return repr(value) if is_safe else names.get(id(value), type(value).__name__)
    if id(value) in names:
        return names[id(value)]
    if isinstance(value, slice):
        ends = (value.start, value.stop, value.step)
        text = ":".join(["" if end is None else spell(end) for end in ends])
        return text[:-1] if value.step is None else text
    if isinstance(value, list | tuple):
        items = value if safe is None else value[:_MAX_ITEMS]
        if safe is not None and len(items) > 1:  # A list of flags is a mask, which may be data.
            items = [bool if type(item) is bool else item for item in items]
        spelled = [spell(item) for item in items]
        # Of a list that may be data, not even the length of the rest is kept.
        rest = [_cut(", ".join(spelled[_MAX_ITEMS:])) if safe is None else "…"]
        return f"[{', '.join(spelled[:_MAX_ITEMS] + rest * (len(value) > _MAX_ITEMS))}]"
    if isinstance(value, type):
        return value.__name__
    if hides_text and type(value) is str:
        return "str"
    return "..." if value is ... else repr(value)
