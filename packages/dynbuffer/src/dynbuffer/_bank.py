"""A module that collects rows."""

import warnings
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dynbuffer import _ranks
from dynbuffer._callers import NO_EXPORT, check_caller, check_reader
from dynbuffer._checks import check_batch, check_fit, check_match, integer
from dynbuffer._header import Header
from dynbuffer._loading import Load
from dynbuffer._module import DynamicBufferModule, dynamic_names
from dynbuffer._reservoir import choose_slots
from dynbuffer._store import RowStore
from dynbuffer._tensors import compact, loaded_dtype
from dynbuffer._torch import EXTRA_STATE


class MemoryBank(DynamicBufferModule):
    """Collects batches of rows into one tensor that saves, loads and exports with the model.

    Args:
        max_rows: The most rows to hold, or None for no limit.
        policy: What a full bank keeps: the newest rows ("fifo"), or a uniform sample of all the
            rows appended ("reservoir").
        seed: Fixes the reservoir's sample. It is saved with the bank.

    >>> bank = MemoryBank(max_rows=3)
    >>> bank.append(torch.tensor([[1], [2]]))
    >>> bank.append(torch.tensor([[3], [4]]))
    >>> len(bank), bank.rows.tolist()
    (3, [[2], [3], [4]])
    """

    # The buffer "rows" is None from an append until the next look at `_buffers`, which fetches it
    # from the store. Whatever else is put in its place becomes the start of a new store.
    dynamic_buffers = ("rows",)
    _given = 0  # How many of the first rows were assigned or loaded, maybe alike on every rank.
    _seen_at_read = 0

    def __init__(
        self,
        max_rows: int | None = None,
        policy: Literal["fifo", "reservoir"] = "fifo",
        *,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if policy not in ("fifo", "reservoir"):
            raise ValueError(f"policy must be 'fifo' or 'reservoir', but is {policy!r}.")
        self._max_rows = None if max_rows is None else integer("max_rows", max_rows, least=1)
        self._policy = policy
        self._seed = integer("seed", seed, least=0)
        self._seen = 0
        self._is_part = False  # Whether other ranks hold rows that are not here.
        self._store: RowStore | None = None
        self._buffers["rows"] = torch.empty(0)

    @property
    def max_rows(self) -> int | None:
        """The most rows that the bank holds, or None."""
        return self._max_rows

    @property
    def policy(self) -> str:
        """What a full bank keeps."""
        return self._policy

    @property
    def rows(self) -> Tensor:
        """All rows, oldest first except in a full reservoir. Later appends never change them.

        The shape is (0,) before the first append. Assign a tensor to replace the rows.
        """
        if not torch.compiler.is_compiling() and self._seen_at_read != self._seen:
            check_reader()
            vars(self)["_seen_at_read"] = self._seen
        return self._buffers["rows"]  # type: ignore[return-value]

    @rows.setter
    def rows(self, rows: Tensor) -> None:
        check_fit(rows, self._max_rows)
        if rows.is_inference():  # Rows set in validation must serve in training.
            with torch.inference_mode(False):
                rows = rows.clone()
        # A slice would keep all of its base alive, and put it in an exported model.
        self._table()["rows"] = compact(rows.detach() if rows.requires_grad else rows)
        self._given = rows.shape[0]
        self._store, self._seen, self._is_part = None, max(self._seen, rows.shape[0]), False

    def append(self, rows: Tensor) -> None:
        """Copy a batch of rows, detached, to the bank's device. The first dimension counts them.

        The first append sets the shape and dtype of a row.
        """
        if torch.compiler.is_compiling():
            if torch.compiler.is_exporting():
                raise RuntimeError(NO_EXPORT)
            torch.compiler.disable(self._append_and_read)(rows)
        else:
            self._append(rows)

    def clear(self) -> None:
        """Forget the rows, their shape and their dtype, as if nothing had been appended."""
        unread = self._store if self._table()["rows"] is None else None
        device = (self.rows if unread is None else unread.like).device
        self.rows, self._seen = torch.empty(0, device=device), 0

    def __len__(self) -> int:
        if self._table()["rows"] is None and self._store is not None:
            return self._store.size
        return self.rows.shape[0]

    def __bool__(self) -> bool:
        """Always true, like other modules: frameworks write `if module` for `is not None`."""
        return True

    def extra_repr(self) -> str:
        bound = f", max_rows={self._max_rows}, policy={self._policy!r}" if self._max_rows else ""
        return f"{len(self)} rows{bound}"

    def _append(self, rows: Tensor) -> None:
        check_caller(self, rows)
        store = self._store_for(rows)
        if rows.requires_grad:
            rows = rows.detach()
        count, limit = rows.shape[0], self._max_rows
        # Let go of the last read, so that the store sees whether anybody else still has it.
        self._table()["rows"] = store.lent = None
        if limit is None or store.size + count < limit:
            store.extend(rows)
        elif self._policy == "fifo":
            store.reserve()
            store.slide(rows[-limit:], limit)
        else:
            store.reserve()
            free = limit - store.size
            slots = choose_slots(self._seed, self._seen + free, count - free, limit)
            store.extend(rows[:free])
            store.overwrite(rows[free:], slots)
        vars(self).update(_seen=self._seen + count, _is_part=True)  # Module's setattr is slow.

    def _append_and_read(self, rows: Tensor) -> Tensor:
        """Reading at once spares compiled code a second graph break."""
        self._append(rows)
        return self.rows

    def _store_for(self, rows: Tensor) -> RowStore:
        """The store to add `rows` to, once they are known to match."""
        check_batch(rows)
        store, current = self._store, self._table()["rows"]
        if store is not None and (current is None or store.has_lent(current)) and store.size:
            if rows.dtype is not store.dtype or rows.shape[1:] != store.row_shape or rows.is_meta:
                check_match(rows, store.like)
            return store
        start = self.rows
        if start.shape == (0,):
            device = rows.device if start.is_meta else start.device
            start = rows.new_empty((0, *rows.shape[1:]), device=device)
        check_match(rows, start)
        check_fit(start, self._max_rows)
        limit = self._max_rows
        if self._policy == "reservoir" and limit and start.shape[0] < min(limit, self._seen):
            warnings.warn(
                f"This reservoir has seen {self._seen} rows but holds {start.shape[0]} of "
                f"max_rows={limit}. The next rows fill the gap, so its sample will favour them. "
                "Give it as many rows as max_rows, or clear() it and append its rows again to "
                "start a new sample.",
                stacklevel=4,
            )
        # A queue slides through half as much room again, so that its rows are always in order.
        capacity = limit + (limit + 1) // 2 if limit and self._policy == "fifo" else limit
        self._store, self._seen = RowStore(start, capacity), max(self._seen, start.shape[0])
        return self._store

    # What follows ties the bank into nn.Module.

    def _table(self) -> dict[str, Tensor | None]:
        return self.__dict__["_buffers"]  # type: ignore[no-any-return]

    @property
    def _buffers(self) -> dict[str, Tensor | None]:
        table = self._table()
        if "rows" in table and table["rows"] is None and self._store is not None:
            read = self._store.read
            if torch.compiler.is_compiling():
                read = torch.compiler.disable(read)
            table["rows"] = read()
        return table

    @_buffers.setter
    def _buffers(self, table: dict[str, Tensor | None]) -> None:
        self.__dict__["_buffers"] = table

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "rows":  # nn.Module would skip the property's setter.
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        table = {**self._buffers, "rows": compact(self.rows)}
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {**state, "_buffers": table, "_store": None}

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        before = self.rows
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        if self.rows is not before:
            self._store = None  # Free the old memory now, not at the next append.
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            destination[prefix + "rows"] = compact(destination[prefix + "rows"])

    def get_extra_state(self) -> Tensor:
        is_part = self._is_part and _ranks.per_rank(self)
        return Header(self._seen, self._seed, *(_ranks.position() if is_part else (0, 1))).write()

    def set_extra_state(self, state: Tensor) -> None:
        header = Header.read(state)
        self._seen, self._seed, self._is_part = header.seen, header.seed, header.world > 1
        if self._is_part:
            self._given = 0

    def _dtype_for(self, saved: torch.dtype) -> torch.dtype:
        """The dtype that saved rows get. A bank without rows has none yet, unless it was cast."""
        own = self.rows
        if own.shape == (0,) and own.dtype == torch.float32:
            return saved
        return loaded_dtype(own.dtype, saved)

    def _load_dynamic(self, load: Load) -> None:
        load.replace_all(name for name in dynamic_names(self) if name != "rows")
        saved = load.take(EXTRA_STATE)
        if load.prefix + "rows" not in load.state:
            return
        try:
            rows, part = load.take_share("rows")
            check_fit(rows, self._max_rows)
            header = Header(len(rows), self._seed) if saved is None else Header.read(saved)
            if header.world > 1 and (header.rank, header.world) != _ranks.position():
                warnings.warn(
                    f"'{load.prefix}rows' holds only the rows of rank {header.rank} of "
                    f"{header.world}. To save those of all ranks, use dynbuffer.gather_state_dict "
                    "or the Lightning callback dynbuffer.lightning.PerRankBanks.",
                    stacklevel=2,
                )
            load.replace("rows", rows, self._dtype_for(rows.dtype))
        except (TypeError, ValueError, RuntimeError) as error:
            load.fail("rows", error)
            return
        self._seen, self._seed = (part or header).seen, (part or header).seed
        self._store, self._is_part = None, part is not None or header.world > 1
        is_share = header.world > 1 or (part is not None and "rows" in _ranks.per_rank(self))
        self._given = 0 if is_share else len(rows)


def is_bank_rows(module: nn.Module, name: str) -> bool:
    return name == "rows" and isinstance(module, MemoryBank)
