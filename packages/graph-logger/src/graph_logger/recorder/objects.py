"""Saves and restores the Python objects that a pass can reach: lists, caches, arrays and so on."""

import builtins
import random
import sys
import threading
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import chain
from operator import is_
from types import (
    BuiltinMethodType,
    FrameType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from graph_logger.recorder.extensions import is_compiled_function, unknown_library
from graph_logger.recorder.private_generators import has_private_copy
from graph_logger.recorder.side_effects import (
    ClosedStream,
    Unrepeatable,
    guarded_functions,
    runs_a_thread,
    why_irreversible,
)
from graph_logger.recorder.threads import ids_held_by_other_threads
from graph_logger.recorder.variables import (
    Variable,
    belongs_to_run,
    callbacks_running_in,
    class_variables,
    closure_variables,
    named_globals,
    slot_variables,
    slots_of,
)

_MAX_OBJECTS = 5_000_000
_MAX_COPIED_BYTES = 1 << 28
"""Arrays beyond this much in all are not copied, but made read-only for the pass."""

_SHARES_GENERATOR = (
    "the pass holds a random number generator that another thread holds too, and rewinding it "
    "would give that thread the same numbers twice"
)

_SCALARS = frozenset({str, bytes, int, float, complex, bool, type(None)})
_CONTAINERS = frozenset({dict, list, tuple, set})
_BOUND = (MethodType, BuiltinMethodType, MethodWrapperType)
_PLAIN_RECORDS = ("types", "collections", "argparse")
_STATEFUL_CLASSES = (
    Optimizer,
    LRScheduler,
    threading.local,
    WeakKeyDictionary,
    WeakSet,
    WeakValueDictionary,
)
# The objects of these modules, such as a trainer's loops or a sampler, belong to the step's thread.
_TRAINING_MODULES = (
    *("accelerate.", "lightning.", "lightning_fabric.", "pytorch_lightning."),
    *("torch.distributions.", "torch.nn.", "torch.optim.", "torch.quasirandom"),
    *("torch.utils.data.distributed", "torch.utils.data.sampler"),
)
# Accelerate counts the micro-batches of an accumulation in these.
_STEP_COUNTERS = {"Accelerator", "AcceleratedScheduler", "GradientState"}


class SavedObjects:
    """The contents of objects at one moment, at any depth. The values of tensors are left out.

    Args:
        for_replay: Also save the variables of the functions and classes that are found, and note
            the values whose use cannot be taken back. Those are called streams here.

    Attributes:
        tensors: The tensors that were found. The caller takes them out and saves them.
        modules: The modules that were found, which the caller saves too.
        has_locked_arrays: Some arrays are read-only until `restore`.
    """

    def __init__(self, *, for_replay: bool) -> None:
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.has_locked_arrays = False
        self._for_replay = for_replay
        self._seen: dict[int, object] = {id(each): each for each in (sys.modules, vars(builtins))}
        self._seen_globals: set[tuple[int, str]] = set()
        self._seen_code: set[int] = set()
        self._seen_modules: set[int] = set()
        self._undo: list[Callable[[], object]] = []
        self._copied_bytes = 0
        self._streams: list[Variable] = []
        self._data_sets: list[Any] = []
        self._guarded = guarded_functions() if for_replay else {}
        # The names in the code that has run, and by each other name the objects that wait for it.
        self._named: set[str] = set()
        self._unnamed: dict[str, list[dict[str, Any]]] = {}

    def save(self, values: Iterable[Any]) -> None:
        """Save the values and all that they refer to."""
        pending = list(values)
        while pending:
            value = pending.pop()
            if type(value) in _SCALARS or id(value) in self._seen:
                continue
            if len(self._seen) > _MAX_OBJECTS:
                raise Unrepeatable(f"the pass can reach over {_MAX_OBJECTS:,} Python objects")
            self._seen[id(value)] = value
            pending += self._save_one(value)
            if self._for_replay and type(value) not in _CONTAINERS:
                pending += self._save_code(value)

    def save_for(self, frame: FrameType) -> None:
        """Save what a function that is about to run can reach by name."""
        names = frame.f_code.co_names
        self._named.update(names)
        waiting = [(table, name) for name in names for table in self._unnamed.pop(name, ())]
        attributes = ((table, name) for table, name in waiting if name in table)
        for table, name in chain(named_globals(frame), attributes):
            if (id(table), name) not in self._seen_globals:
                self._seen_globals.add((id(table), name))
                variable = Variable(table[name], partial(table.__setitem__, name))
                self.save(self._save_variables([variable]))
        if id(frame.f_code) not in self._seen_code:
            self.save(callbacks_running_in(frame))
        for data_set in self._data_sets.copy():
            if not vars(data_set).keys().isdisjoint(names):
                self._data_sets = [each for each in self._data_sets if each is not data_set]
                self.save(self._save_attributes(data_set))

    def save_table(self, table: dict[Any, Any]) -> None:
        """Save which keys a dict has and what they refer to, and nothing deeper."""
        saved = _entries(table)
        self._undo.append(partial(_refill_dict, table, saved))
        self._note_streams(saved.items(), partial(_built_in(table).__setitem__, table))

    def note_compiled_functions(self, modules: Iterable[Any]) -> None:
        """Note the compiled functions in Python modules. A step may look one up by any means."""
        for module in modules:
            table = vars(module) if issubclass(type(module), ModuleType) else {}
            if id(module) in self._seen_modules or belongs_to_run(table.get("__name__")):
                continue
            self._seen_modules.add(id(module))
            self._save_variables(
                Variable(value, partial(table.__setitem__, name))
                for name, value in table.copy().items()
                if is_compiled_function(value) and unknown_library(value)
            )

    def close_streams(self) -> None:
        """Put a stand-in in the place of each stream that was noted, until `restore`."""
        while self._streams:
            stream, assign = self._streams.pop()
            assign(self._guarded.get(id(stream)) or ClosedStream(stream))

    def around_restore(self, before: Callable[[], object], after: Callable[[], object]) -> None:
        """Call two functions around the restoring of all that has been saved so far."""
        self._undo = [after, *self._undo, before]

    @contextmanager
    def restored_after(self) -> Iterator[None]:
        """Put back at the end of a block what is saved inside it."""
        count = len(self._undo)
        try:
            yield
        finally:
            self.restore(count)

    def restore(self, keep: int = 0) -> None:
        """Put back all but the first `keep` things. One that fails does not stop the others."""
        errors = []
        while len(self._undo) > keep:
            try:
                self._undo.pop()()
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _save_one(self, value: Any) -> Iterable[Any]:
        """Save one value, and return the values inside it."""
        kind = type(value)  # `isinstance` would ask a proxy, which may be dead.
        if issubclass(kind, Tensor):
            self.tensors.append(value)
        elif issubclass(kind, nn.Module):
            self.modules.append(value)
        elif issubclass(kind, dict):
            self.save_table(value)
            return [*dict.values(value), getattr(value, "__dict__", None)]
        elif issubclass(kind, list | deque | set):
            items = list(_built_in(value).__iter__(value))
            self._undo.append(partial(_refill, value, items))
            if not issubclass(kind, set):
                self._note_streams(enumerate(items), partial(_built_in(value).__setitem__, value))
            return [*items, getattr(value, "__dict__", None)]
        elif issubclass(kind, tuple):
            self._refuse_streams(value)
            return list(value)
        elif kind in (bytearray, array):
            self._undo.append(partial(value.__setitem__, slice(None), value[:]))
        elif "numpy" in sys.modules and issubclass(kind, sys.modules["numpy"].ndarray):
            return self._save_array(value)
        elif "PIL.Image" in sys.modules and issubclass(kind, sys.modules["PIL.Image"].Image):
            return self._save_image(value)
        elif undo := _generator_restorer(value):
            if has_private_copy(value) or id(value) in self._held_elsewhere:
                raise Unrepeatable(_SHARES_GENERATOR)
            self._undo.append(undo)
            return [getattr(value, "__dict__", None)]
        elif self._for_replay and issubclass(kind, Dataset):
            self._data_sets.append(value)  # It may be huge, so it is saved only if used.
        elif self._for_replay and hasattr(kind, "from_datasets"):
            # A LightningDataModule holds data too, so only the attributes in use are searched.
            self._undo.append(partial(_refill_dict, vars(value), vars(value).copy()))
            return self._save_once_named(vars(value))
        elif _holds_own_state(kind) and not runs_a_thread(value):
            if self._for_replay and self._is_shared_record(value):
                self._undo.append(partial(self._drop_added, vars(value), set(vars(value))))
                return self._save_once_named(vars(value))
            return self._save_attributes(value)
        elif self._for_replay and _serves_training(kind):
            return self._save_trainer_attributes(getattr(value, "__dict__", {}))
        return ()

    @cached_property
    def _held_elsewhere(self) -> set[int]:
        return ids_held_by_other_threads()

    def _is_shared_record(self, value: Any) -> bool:
        """Whether another thread may change some of its attributes, which must then stay so."""
        kind = type(value)
        # The classes of PyTorch and of the trainers change theirs in code that is not followed.
        foreign = {base.__module__ for base in kind.__mro__ if belongs_to_run(base.__module__)}
        return (
            id(value) in self._held_elsewhere
            and bool(kind.__dictoffset__)
            and not any(slots_of(kind))
            and foreign <= {"abc", "builtins", "typing", *_PLAIN_RECORDS}
        )

    def _save_once_named(self, attributes: dict[str, Any]) -> list[Any]:
        """Save each attribute when the first function that names it is about to run."""
        found = attributes.copy()
        for name in found.keys() - self._named:
            self._unnamed.setdefault(name, []).append(attributes)
        return self._save_variables(
            Variable(found[name], partial(attributes.__setitem__, name))
            for name in found.keys() & self._named
        )

    def _drop_added(self, attributes: dict[str, Any], earlier: set[str]) -> None:
        for name in self._named.intersection(attributes) - earlier:
            del attributes[name]

    def _save_trainer_attributes(self, attributes: dict[str, Any]) -> list[Any]:
        """A trainer's own data loaders and iterators stay in place, since it checks their types."""
        self._undo.append(partial(_refill_dict, attributes, attributes.copy()))
        held = attributes.values()
        return [each for each in held if type(each) is not tuple and not self._is_stream(each)]

    def _save_attributes(self, value: Any) -> list[Any]:
        attributes = getattr(value, "__dict__", None)
        slots = self._save_variables(slot_variables(value))
        return [attributes, *slots] if isinstance(attributes, dict) else slots

    def _save_code(self, value: Any) -> list[Any]:
        """What a call of the value, or of one of its methods, can reach besides globals."""
        kind = type(value)
        if kind in _BOUND:
            self._refuse_streams([value.__self__])
            return [value.__self__, getattr(value, "__func__", None)]
        if issubclass(kind, ModuleType):  # One that was compiled just now is not in `sys.modules`.
            self.note_compiled_functions([value])
            return []
        if kind is partial:
            return [value.func, value.args, value.keywords]
        if kind in (staticmethod, classmethod, property):
            return [value.fget if kind is property else value.__func__]
        if issubclass(kind, type):
            is_foreign = belongs_to_run(value.__module__) or unknown_library(value)
            own = [] if is_foreign else class_variables(value)
            return [*self._save_variables(own), *value.__bases__]
        if kind is FunctionType and not belongs_to_run(value.__globals__.get("__name__")):
            self._seen_code.add(id(value.__code__))
            shared = self._save_variables(closure_variables(value))
            return [*shared, *self._save_defaults(value), value.__kwdefaults__, vars(value)]
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            self._refuse_streams([value.__wrapped__])
            return [kind, value.__wrapped__]
        return [kind]

    def _save_defaults(self, function: FunctionType) -> list[Any]:
        """A default such as `file=sys.stdout` can get a stand-in, although it is in a tuple."""

        def assign(position: int, value: Any) -> None:
            defaults = function.__defaults__ or ()
            if defaults[position] is not value:
                function.__defaults__ = (*defaults[:position], value, *defaults[position + 1 :])

        defaults = enumerate(function.__defaults__ or ())
        return self._save_variables(Variable(each, partial(assign, i)) for i, each in defaults)

    def _save_variables(self, variables: Iterable[Variable]) -> list[Any]:
        found = list(variables)
        self._undo += [partial(assign, value) for value, assign in found]
        self._streams += [each for each in found if self._is_stream(each.value)]
        return [each.value for each in found]

    def _note_streams(self, items: Iterable[tuple[Any, Any]], assign: Callable[..., None]) -> None:
        for key, value in items if self._for_replay else ():
            if type(value) not in _SCALARS and self._is_stream(value):
                self._streams.append(Variable(value, partial(assign, key)))

    def _refuse_streams(self, values: Iterable[Any]) -> None:
        """A stream in a tuple, or behind a bound method, cannot be given a stand-in."""
        for value in values if self._for_replay else ():
            is_class = issubclass(type(value), type)  # A tuple of them is for `isinstance`.
            if type(value) not in _SCALARS and not is_class and self._is_stream(value):
                reason = why_irreversible(value) or "the step holds a function that writes or sends"
                raise Unrepeatable(reason)

    def _is_stream(self, value: Any) -> bool:
        kind = type(value)
        is_saved = kind in _CONTAINERS or issubclass(kind, nn.Module | ClosedStream)
        if not self._for_replay or is_saved:
            return False
        return id(value) in self._guarded or bool(why_irreversible(value))

    def _save_image(self, image: Any) -> list[Any]:
        """Give a Pillow image other pixels for the pass. Its own come back with its attributes."""
        with suppress(OSError, ValueError):
            if not self._for_replay:  # Loading closes its file, so that could not be undone.
                image.load()
        self.save_table(vars(image))
        pixels = vars(image).get("_im", vars(image).get("im"))
        if type(pixels).__name__ == "ImagingCore":
            self._copied_bytes += 4 * image.width * image.height
            if self._copied_bytes > _MAX_COPIED_BYTES:
                image.readonly = True  # Pillow then copies it before an edit.
            else:
                image.im = pixels.copy()
        return list(vars(image).values())

    def _save_array(self, value: Any) -> list[Any]:
        if not value.flags.writeable:
            return []
        if self._copied_bytes + value.nbytes > _MAX_COPIED_BYTES and _can_be_unlocked(value):
            self.has_locked_arrays = True
            self._undo.append(partial(_unlock, value))
            value.flags.writeable = False
        else:
            self._copied_bytes += value.nbytes
            self._undo.append(partial(_refill_array, value, value.copy()))
        return list(value.flat) if value.dtype == object else []


def _holds_own_state(kind: type) -> bool:
    if issubclass(kind, type | ModuleType | FunctionType):
        return False
    if str(kind.__module__).startswith("numba."):  # Its compiled code is refused at the call.
        return False
    is_counter = issubclass(kind, _STATEFUL_CLASSES) or kind.__name__ in _STEP_COUNTERS
    return is_counter or kind.__module__ in _PLAIN_RECORDS or not belongs_to_run(kind.__module__)


def _serves_training(kind: type) -> bool:
    if issubclass(kind, type) or kind.__name__ == "AsyncCheckpointIO":  # Its thread notes errors.
        return False
    return str(kind.__module__).startswith(_TRAINING_MODULES)


def _can_be_unlocked(values: Any) -> bool:
    """NumPy cannot make some borrowed memory writable again, such as a tensor's."""
    try:
        _unlock(values)
    except ValueError:
        return False
    return True


def _unlock(values: Any) -> None:
    """A view can be made writable only while its base is, and that may be locked too."""
    base = values.base
    is_base_locked = hasattr(base, "setflags") and not base.flags.writeable
    if is_base_locked:
        base.flags.writeable = True
    values.flags.writeable = True
    if is_base_locked:
        base.flags.writeable = False


def _refill_array(values: Any, saved: Any) -> None:
    if values.flags.writeable:
        values[...] = saved


def _generator_restorer(value: Any) -> Callable[[], object] | None:
    """For random number generators, whose state is in no attribute."""
    if type(value) is torch.Generator:
        return partial(value.set_state, value.get_state())
    if issubclass(type(value), random.Random) and not isinstance(value, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    numpy = sys.modules.get("numpy")
    if numpy is None or not str(type(value).__module__).startswith("numpy"):
        return None
    if isinstance(value, numpy.random.Generator):
        value = value.bit_generator
    if isinstance(value, numpy.random.BitGenerator):
        return partial(setattr, value, "state", value.state)
    if isinstance(value, numpy.random.RandomState):
        return partial(value.set_state, value.get_state(legacy=False))
    return None


def _built_in(container: Any) -> Any:
    """The class whose methods read and write a container without running a subclass's code.

    Such code may do anything. To list its keys, a lazy table of transformers imports every model.
    """
    kinds = (OrderedDict, dict, list, deque, set)
    if type(container) in kinds:
        return type(container)
    return next(kind for kind in kinds if issubclass(type(container), kind))


def _entries(table: dict[Any, Any]) -> dict[Any, Any]:
    return table.copy() if type(table) is dict else dict(dict.items(table))


def _refill_dict(table: dict[Any, Any], saved: dict[Any, Any]) -> None:
    kind = _built_in(table)
    present = _entries(table)
    for added in present.keys() - saved.keys():
        kind.__delitem__(table, added)
    for key, value in saved.items():
        if key not in present or present[key] is not value:
            kind.__setitem__(table, key, value)


def _refill(container: Any, items: list[Any]) -> None:
    kind = _built_in(container)
    present = list(kind.__iter__(container))
    if len(present) != len(items) or not all(map(is_, present, items)):
        kind.clear(container)
        (kind.update if kind is set else kind.extend)(container, items)
