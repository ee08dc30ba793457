"""How a bank moves between devices, and how it is copied, saved and loaded.

A bank's entries are registered as buffers that are None, and its tensors live in its `State`. So
they can be found by name, but `model.buffers()` does not list them. Code that goes through that
list assumes fixed shapes, and would broadcast, average or round the rows. It gets a `Marker`.

An entry's *slot* is its place in `_buffers`. Only `functional_call` and loaders put tensors there.
"""

import copy
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dynbuffer import _compat
from dynbuffer._bank import checkpoints, sync
from dynbuffer._bank.callers import NEEDS_ROOM, Change, Marker, check_loader, check_same_rows
from dynbuffer._bank.channel import Channel, Group, channel_of
from dynbuffer._bank.checks import count_rows
from dynbuffer._bank.saved import HEADER, MARKER, TABLE, Header, is_data, is_entry
from dynbuffer._bank.store import Columns, State, Store, checksums
from dynbuffer._errors import InvalidValueError, UnsupportedError
from dynbuffer._load.declare import DynamicBufferModule, load_buffers_and_parameters
from dynbuffer._load.placeholders import Unset, substitutes
from dynbuffer._load.replace import Load
from dynbuffer._load.tensors import compact, holds_exactly


class BankModule(DynamicBufferModule):
    dynamic_buffers = ("rows",)
    _max_rows: int | None
    _policy: str
    _state: State
    _lock: threading.RLock
    _change: Change
    # These defaults also serve older pickles.
    group: Group = None
    _name = "bank"  # Its name in its parent.
    _declared: tuple[str, ...] = ("rows",)  # The columns that an empty bank has.
    _replicated = False
    _local = False
    _channel: Channel | None = None  # There is one while other ranks hold the bank too.
    _is_compiled = False
    _awaits_loader = False  # Whether `make_room` has filled the slots for a loader to replace.
    _lone_header: Header | None = None  # A loaded header whose rows are in a later file.

    def _replace(self, state: State, is_same_form: bool = False) -> None:
        """Install a new state. `is_same_form` says that the columns and the device stay."""
        if self._is_compiled:
            state = state.readable(self._max_rows)
        changes: dict[str, Any] = {"_state": state, "_change": Change(), "_lone_header": None}
        if not is_same_form or self._awaits_loader:
            own = {name: t for name, t in self._buffers.items() if not is_entry(name)}
            own[MARKER] = Marker.of(self, state.device)
            self._non_persistent_buffers_set.add(MARKER)
            entries = dict.fromkeys([*state.columns, HEADER])
            changes.update(_buffers=entries | own, _awaits_loader=False)
        vars(self).update(changes)
        if not is_same_form:  # The caller may still hold these tensors, and edit them.
            self._current(readable=False)

    def _leave(self, is_overwritten: bool = False) -> None:
        """Note any edit for later, because the rows, the bank, its group or the process end."""
        if channel := vars(self).pop("_channel", None):
            edits = channel.overwritten_edits if is_overwritten else channel.last_edits
            with _compat.outside_modes():  # The collector may free a bank during a trace.
                if (state := self._state.readable(None)).has_edits():
                    edits.append(f"editing '{self._name}' to {sync.summary(state.columns)}")

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then, working on tensors can abort the process.
            self._leave()

    def _check_outside_changes(self) -> None:
        self._change.check_state_dicts()
        marker = self._buffers.get(MARKER)
        if type(marker) is Marker:  # `functional_call` may have put another bank's here.
            check_same_rows(self, marker.bank())

    def _current(self, readable: bool = True) -> State:
        """The state, brought up to date with edits and moves of the tensors that readers hold."""
        with self._lock, _compat.outside_transforms():
            if self._awaits_loader:
                self._finish_loading()
            if self._local or _compat.position(self.group)[1] <= 1:
                self._leave()
            elif channel := channel_of(self.group):
                vars(self)["_channel"] = channel
                channel.banks.add(self)
            state = self._state
            if readable or state.views is not None:
                state = state.readable(self._max_rows)
            if self._channel and not (state.agreed or state.is_edited):
                state.agreed = Store.of(checksums(state.readable(None).columns))
            vars(self)["_state"] = state
        return state

    def _changeable(self, readable: bool = True) -> State:
        """`_current`, for a method that holds the lock and will replace the state."""
        self._check_outside_changes()
        state = self._current(readable)
        for name, own in state.columns.items():
            if self._shown(name, own) is not own:
                raise UnsupportedError(
                    f"Other code has put a tensor in place of the bank's '{name}', so this change "
                    "would be lost. Leave the bank's keys out of what you pass to functional_call. "
                    "Before a loader that assigns by name, call dynbuffer.huggingface.make_room."
                )
        return state

    def _columns(self) -> Columns:
        """The rows and columns that a reader gets, all from one state."""
        if torch.compiler.is_compiling() or _compat.is_tracing():
            if self._prepare_for_tracer():
                assert self._is_compiled  # Makes Dynamo recompile for a bank that is unprepared.
            columns = self._state.columns
        else:
            self._change.check_reader()
            self._check_outside_changes()
            columns = self._current().columns
        return {name: self._shown(name, own) for name, own in columns.items()}

    def _shown(self, name: str, own: Tensor) -> Tensor:
        """The tensor in the entry's slot, if any, or else the bank's own."""
        slot = self._buffers.get(name)
        # Offloading leaves a meta tensor until the module's forward pass, and a bank has none.
        return own if slot is None or (slot.is_meta and not self._awaits_loader) else slot

    @_compat.run_while_tracing
    def _prepare_for_tracer(self) -> bool:
        """Give each column a storage of its own. Return whether compiled code reads this bank.

        An exporter saves a view's whole storage, and compiled code cannot join rows.
        """
        _compat.untraced(partial(self._convert, compact))
        vars(self)["_is_compiled"] = self._is_compiled or not _compat.is_tracing()
        return self._is_compiled

    def _convert(self, function: Callable[[Tensor], Tensor]) -> None:
        """Apply a function that changes no values, only how they are held."""
        with self._lock, torch.inference_mode(False):
            state = self._current()
            columns = {name: function(column) for name, column in state.columns.items()}
            vars(self)["_state"] = State.of(columns, state.seen, state.seed, state.has_edits())
            self._current()

    def _empty(self, device: torch.device | None) -> Columns:
        with torch.inference_mode(False):
            return {name: torch.empty(0, device=device) for name in self._declared}

    def __getattr__(self, name: str) -> Any:
        if not is_entry(name) or name not in self._buffers:
            is_awaited = is_data(name) and _compat.dcp_set_arguments()  # See `named_buffers`.
            return Unset if is_awaited else super().__getattr__(name)
        entry = self._buffers[name]
        if entry is None:
            entry = self._entries()[name].to(self._state.device)
        check_loader(entry)
        return entry

    def _entries(self) -> Columns:
        state = self._current()
        header = Header(state.seen, state.seed, columns=len(state.columns) - 1)
        return {**state.columns, HEADER: header.write()}

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        """The bank's entries, for code that asks each module for its own, as FSDP does."""
        start = f"{prefix}." if prefix else ""
        for name, slot in list(self._buffers.items()):
            if slot is None and is_entry(name):
                yield start + name, self.__getattr__(name)
        # `set_model_state_dict` broadcasts only listed keys, and a new bank has no columns.
        awaited = [] if torch.compiler.is_compiling() else checkpoints.broadcast_names(self)
        yield from ((start + name, Unset) for name in awaited if name not in self._buffers)
        yield from super().named_buffers(prefix, recurse, remove_duplicate)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """Follow `to`, `half` and the like, but never to a dtype that would round the rows."""

        def convert(column: Tensor) -> Tensor:
            wanted = fn(column.new_empty(0))
            if holds_exactly(wanted.dtype, column.dtype) or column.is_meta:
                return fn(column)
            return column.to(wanted.device)

        self._convert(convert)
        return super()._apply(fn, *args, **kwargs)  # type: ignore[no-untyped-call]

    def _dynamic_names(self, saved: Collection[str]) -> Collection[str]:
        columns = [name for name in (*self._buffers, *saved) if is_data(name)]
        return list(dict.fromkeys([*columns, HEADER, *super()._dynamic_names(())]))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not torch.compiler.is_compiling():  # To an exporter, the tensors are constants.
            entries = _compat.untraced(self._entries) if _compat.is_tracing() else self._entries()
            is_saving = not (keep_vars or substitutes(self) or _compat.hf_load_arguments())
            if is_saving:
                self._check_savable()
            for name, entry in entries.items():
                entry = entry if keep_vars else compact(entry.detach())
                destination[prefix + name] = self._change.watched(entry) if is_saving else entry
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _check_savable(self) -> None:
        self._check_outside_changes()
        if self._local and _compat.position(self.group)[1] > 1:
            raise UnsupportedError(
                f"'{self._name}' has local=True, so this would save only one rank's rows. Save "
                "the state dict inside `with dynbuffer.gathered(model):`, which all ranks enter."
            )
        with self._lock:
            state = self._current()
            if self._channel and state.has_edits():
                raise UnsupportedError(
                    f"'{self._name}' was edited in place, so this could lose other ranks' edits. "
                    "If all made the same edit, have all run `bank.rows = bank.rows`, which "
                    "compares their banks. For each rank's own rows, use local=True."
                )

    def __getstate__(self) -> dict[str, Any]:
        self._check_savable()
        return self._plain_attributes()

    def _plain_attributes(self) -> dict[str, Any]:
        state = self._current()
        attributes: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        for name in "_state", "_lock", "_change", "_channel", "_is_compiled", "group":
            attributes.pop(name, None)
        columns = {name: compact(column) for name, column in state.columns.items()}
        buffers = {**self._buffers, **columns}
        buffers.pop(MARKER, None)
        return {**attributes, "_buffers": buffers, "_seen": state.seen, "_seed": state.seed}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        columns = {name: t for name, t in attributes["_buffers"].items() if is_data(name)}
        state = State.of(columns, attributes.pop("_seen", 0), attributes.pop("_seed"))
        super().__setstate__(attributes)  # type: ignore[no-untyped-call]
        self._lock = threading.RLock()
        self._replace(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "BankModule":
        self._change.check_state_dicts()
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self._plain_attributes(), memo))
        twin.group = self.group
        return twin

    def _load_dynamic(self, load: Load) -> None:
        load_buffers_and_parameters(load, [n for n in self._dynamic_names(()) if not is_entry(n)])
        notes = {name: note for name in (HEADER, TABLE) if (note := load.take(name)) is not None}
        names = sorted(filter(is_data, load.names()), key=lambda name: name != "rows")
        try:
            columns = {name: load.take_tensor(name) for name in names}
            if not columns:  # PyTorch does not miss a buffer that is None.
                load.missing_keys += [load.prefix + name for name in self._state.columns]
            with self._lock:
                if self._awaits_loader and _compat.hf_load_arguments():
                    self._buffers.update({**columns, **notes})
                elif columns or HEADER in notes:
                    self._load_entries(columns, notes, load.assign)
        except (TypeError, ValueError, RuntimeError) as error:
            load.fail("rows", error)

    def _load_entries(self, columns: Columns, notes: dict[str, Any], assign: bool) -> None:
        old = self._state.readable(self._max_rows)
        header = Header.read(notes[HEADER], notes.get(TABLE)) if HEADER in notes else None
        if header and not columns:  # The rows may have come before the header, or may follow.
            if old.size:
                self._replace(State.of(old.columns, header.seen, header.seed, old.has_edits()))
            self._lone_header = header
            return
        if "rows" not in columns:
            raise InvalidValueError("the checkpoint has columns for this bank, but no rows.")
        expected = self._declared if header else old.columns
        header = header or self._lone_header or Header(count_rows(columns), old.seed)
        checkpoints.check_whole(columns, header, expected)
        if header.world > 1 and not self._replicated:
            message = f"'{self._name}' was saved with the rows of only one of {header.world} ranks."
            warnings.warn(message, stacklevel=2)
        if self._local and header.parts:
            columns, header = checkpoints.own_share(columns, header, *_compat.position(self.group))
        count_rows(columns, self._max_rows)
        device = columns["rows"].device if assign or old.device.type == "meta" else old.device
        columns = {name: column.to(device, copy=not assign) for name, column in columns.items()}
        columns = columns if len(columns["rows"]) else self._empty(device) | columns
        if not self._change.is_written():  # Filling a state dict in order to load it is no edit.
            self._leave(is_overwritten=True)
        self._replace(State.of(columns, header.seen, header.seed))

    def _make_room(self, entries: dict[str, Tensor]) -> None:
        """Load these entries now. A loader that then assigns them only chooses the device.

        Such a loader may cast what it assigns, and cannot check one entry against the others.
        """
        self.load_state_dict(entries, strict=False, assign=self._state.device.type == "meta")
        self._buffers.update({name: t.to("meta") for name, t in entries.items()})
        self._awaits_loader = True

    def _finish_loading(self) -> None:
        rows = self._buffers["rows"]
        slots = [t for name, t in self._buffers.items() if is_entry(name) and t is not None]
        if rows is not None and not any(slot.is_meta for slot in slots):
            state = self._state
            columns = {name: column.to(rows.device) for name, column in state.columns.items()}
            self._replace(State.of(columns, state.seen, state.seed))

    def set_extra_state(self, state: Tensor) -> None:
        """Take the header from Transformers, which assigns the other entries by name."""
        if self._awaits_loader:
            self._buffers[HEADER] = state
        elif Header.read(state).seen:
            raise UnsupportedError(NEEDS_ROOM)
