"""Saves and restores the Python objects that a pass can reach: lists, caches, arrays and so on."""

import builtins
import random
import sys
import threading
import traceback
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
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
from graph_logger.recorder.sharing import Reach, memory_of
from graph_logger.recorder.side_effects import (
    ClosedStream,
    Unrepeatable,
    guarded_functions,
    hides_state,
    runs_a_thread,
    why_irreversible,
)
from graph_logger.recorder.threads import is_users, module_of
from graph_logger.recorder.variables import (
    SCALARS,
    Variable,
    belongs_to_run,
    callbacks_running_in,
    class_variables,
    closure_variables,
    is_array,
    item_variable,
    named_globals,
    own_attributes,
    slot_variables,
    slots_of,
)
from graph_logger.recorder.writes import EDITING_METHODS

_MAX_OBJECTS = 5_000_000
_MAX_COPIED_BYTES = 1 << 28
"""Arrays beyond this much in all are not copied, but made read-only for the pass."""

_SHARES_GENERATOR = (
    "the pass holds a random number generator that another thread holds too, and rewinding it "
    "would give that thread the same numbers twice"
)

_CONTAINERS = frozenset({dict, list, tuple, set})
_NO_STREAMS = SCALARS | _CONTAINERS | {OrderedDict, Tensor, nn.Parameter}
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

    What another thread can reach is not saved, since putting it back would undo that thread's
    writes. The pass must be stopped before it writes there, which `before_write` does.

    Args:
        for_replay: Also save the variables of the functions and classes that are found, and note
            all values whose use cannot be taken back. Those are called streams here. Otherwise
            only the objects that hide their state count as streams.

    Attributes:
        tensors: The tensors that were found. The caller takes them out and saves them.
        modules: The modules that were found, which the caller saves too.
        reach: What other threads can reach.
        has_locked_arrays: Some arrays are read-only until `restore`.
    """

    def __init__(self, *, for_replay: bool) -> None:
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.has_locked_arrays = False
        self.reach = Reach()
        self._left: set[object] = set()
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
            if type(value) in SCALARS or id(value) in self._seen:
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
                self.save(self._save_variables([item_variable(table, name, table[name])]))
        if id(frame.f_code) not in self._seen_code:
            self.save(callbacks_running_in(frame))
        for data_set in self._data_sets.copy():
            if not vars(data_set).keys().isdisjoint(names):
                self._data_sets = [each for each in self._data_sets if each is not data_set]
                self.save(self._save_attributes(data_set))

    def save_table(self, table: dict[Any, Any]) -> None:
        """Save which keys a dict has and what they refer to, and nothing deeper."""
        saved = _entries(table)
        self._save_entries(table, saved)
        self._note_streams(table, saved.items())

    def before_write(self, owner: object, key: object = None) -> None:
        """End the pass if it is about to change what was left to another thread."""
        if memory_of(owner) in self._left and self.reach.has(owner, key):
            is_named = isinstance(key, str) and self.reach.has_variables(owner)
            what = f"`{key}`" if is_named else f"a {type(owner).__name__} object"
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            writer = next((e.f_code.co_name for e in frames if is_users(module_of(e))), "the pass")
            raise Unrepeatable(f"{writer} changes {what}, which another thread uses too")

    def is_left(self, owner: object, key: object = None) -> bool:
        """Whether another thread can reach this place. The pass may then only read it."""
        is_shared = self.reach.has(owner, key)
        if is_shared:
            self._left.add(memory_of(owner))
        return is_shared

    def _save_entries(self, table: dict[Any, Any], saved: dict[Any, Any]) -> None:
        is_theirs = partial(self.reach.has, table) if self.is_left(table) else None
        self._undo.append(partial(_refill_dict, table, saved, is_theirs))

    def note_compiled_functions(self, modules: Iterable[Any]) -> None:
        """Note the compiled functions in Python modules. A step may look one up by any means."""
        for module in modules:
            table = vars(module) if issubclass(type(module), ModuleType) else {}
            if id(module) in self._seen_modules or belongs_to_run(table.get("__name__")):
                continue
            self._seen_modules.add(id(module))
            self._save_variables(
                item_variable(table, name, value)
                for name, value in table.copy().items()
                if is_compiled_function(value) and unknown_library(value)
            )

    def close_streams(self) -> None:
        """Put a stand-in in the place of each stream that was noted, until `restore`."""
        while self._streams:
            stream = self._streams.pop()
            self.swap(stream, self._guarded.get(id(stream.value)) or ClosedStream(stream.value))

    def swap(self, variable: Variable, stand_in: Any) -> None:
        """Put a stand-in in a variable until `restore`, even in one that another thread uses."""
        self._undo.append(partial(_replace, variable, stand_in, variable.value))
        _replace(variable, variable.value, stand_in)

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
            if not self.is_left(value):
                self._undo.append(partial(_refill, value, items))
            if not issubclass(kind, set):
                self._note_streams(value, enumerate(items))
            return [*items, getattr(value, "__dict__", None)]
        elif issubclass(kind, tuple):
            self._refuse_streams(value)
            return list(value)
        elif kind is BuiltinMethodType and value.__name__ in EDITING_METHODS:
            if self.is_left(value.__self__):  # No instruction would show a call's target.
                self.before_write(value.__self__)
        elif kind in (bytearray, array):
            if not self.is_left(value):
                self._undo.append(partial(value.__setitem__, slice(None), value[:]))
        elif is_array(value):
            return self._save_array(value)
        elif "PIL.Image" in sys.modules and issubclass(kind, sys.modules["PIL.Image"].Image):
            return self._save_image(value)
        elif undo := _generator_restorer(value):
            if has_private_copy(value) or self.reach.has(value):
                raise Unrepeatable(_SHARES_GENERATOR)
            self._undo.append(undo)
            return [getattr(value, "__dict__", None)]
        elif self._for_replay and issubclass(kind, Dataset):
            self._data_sets.append(value)  # It may be huge, so it is saved only if used.
        elif self._for_replay and hasattr(kind, "from_datasets"):
            # A LightningDataModule holds data too, so only the attributes in use are searched.
            self._save_entries(vars(value), vars(value).copy())
            return self._save_once_named(vars(value))
        elif _holds_own_state(kind) and not runs_a_thread(value):
            if self._for_replay and self._is_shared_record(value):
                self._undo.append(partial(self._drop_added, vars(value), set(vars(value))))
                return self._save_once_named(vars(value))
            return self._save_attributes(value)
        elif self._for_replay and _serves_training(kind):
            return self._save_trainer_attributes(getattr(value, "__dict__", {}))
        return ()

    def _is_shared_record(self, value: Any) -> bool:
        """Whether another thread holds it too, and may keep its own generators there."""
        kind = type(value)
        # The classes of PyTorch and of the trainers change theirs in code that is not followed.
        foreign = {base.__module__ for base in kind.__mro__ if belongs_to_run(base.__module__)}
        return (
            self.is_left(own_attributes(value))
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
            item_variable(attributes, name, found[name]) for name in found.keys() & self._named
        )

    def _drop_added(self, attributes: dict[str, Any], earlier: set[str]) -> None:
        for name in self._named.intersection(attributes) - earlier:
            if not self.reach.has(attributes, name):
                del attributes[name]

    def _save_trainer_attributes(self, attributes: dict[str, Any]) -> list[Any]:
        """A trainer's own data loaders and iterators stay in place, since it checks their types."""
        self._save_entries(attributes, attributes.copy())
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

        def read(position: int) -> Any:
            return (function.__defaults__ or ())[position]

        return self._save_variables(
            Variable(each, partial(read, i), partial(assign, i), function, i)
            for i, each in enumerate(function.__defaults__ or ())
        )

    def _save_variables(self, variables: Iterable[Variable]) -> list[Any]:
        found = list(variables)
        own = [each for each in found if not self.is_left(each.owner, each.key)]
        self._undo += [partial(each.assign, each.value) for each in own]
        self._streams += [each for each in found if self._is_stream(each.value)]
        return [each.value for each in found]

    def _note_streams(self, owner: Any, items: Iterable[tuple[Any, Any]]) -> None:
        for key, value in items:
            if type(value) not in _NO_STREAMS and self._is_stream(value):
                self._streams.append(item_variable(owner, key, value, _built_in(owner)))

    def _refuse_streams(self, values: Iterable[Any]) -> None:
        """A stream in a tuple, or behind a bound method, cannot be given a stand-in."""
        for value in values if self._for_replay else ():
            is_class = issubclass(type(value), type)  # A tuple of them is for `isinstance`.
            if type(value) not in SCALARS and not is_class and self._is_stream(value):
                reason = why_irreversible(value) or "the step holds a function that writes or sends"
                raise Unrepeatable(reason)

    def _is_stream(self, value: Any) -> bool:
        kind: type = type(value)
        if not self._for_replay:
            return hides_state(kind)
        if kind in _CONTAINERS or issubclass(kind, nn.Module | ClosedStream):
            return False
        return id(value) in self._guarded or bool(why_irreversible(value))

    def _save_image(self, image: Any) -> list[Any]:
        """Give a Pillow image other pixels for the pass. Its own come back with its attributes."""
        if self.is_left(image):
            self.save_table(vars(image))
            return []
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
        if not value.flags.writeable or self.is_left(value):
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


def _replace(variable: Variable, old: Any, new: Any) -> None:
    """Another thread may have put something else there, which then stays."""
    with suppress(LookupError, AttributeError, ValueError):
        if variable.read() is old:
            variable.assign(new)


def _refill_dict(
    table: dict[Any, Any], saved: dict[Any, Any], is_theirs: Callable[[Any], bool] | None
) -> None:
    kind = _built_in(table)
    present = _entries(table)
    if is_theirs is not None:
        present, saved = ({k: e[k] for k in e if not is_theirs(k)} for e in (present, saved))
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
