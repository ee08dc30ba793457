"""A module that collects rows."""

import random
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, fx, nn

from dynbuffer import _compat
from dynbuffer._bank import checks, search, sync
from dynbuffer._bank.callers import check_loader, check_writer
from dynbuffer._bank.channel import Channel, Group, channel_of
from dynbuffer._bank.checkpoints import gathered_entries
from dynbuffer._bank.coreset import greedy_k_center
from dynbuffer._bank.module import BankModule
from dynbuffer._bank.policies import POLICIES, appended, priorities
from dynbuffer._bank.saved import COLUMN, HEADER, LABELS, PRIORITY, column_names, is_entry
from dynbuffer._bank.store import Columns, State, checksums, length, selected
from dynbuffer._compat import T
from dynbuffer._errors import InvalidValueError, UnknownColumnError, UnsupportedError
from dynbuffer._load.declare import as_names, walk
from dynbuffer._load.placeholders import substituted
from dynbuffer._load.tensors import compact


class MemoryBank(BankModule):
    """Collects batches of rows into one tensor that saves, loads and exports with the model.

    Named columns, such as labels, have one entry for each row. Read one as `bank["labels"]`.
    `len(bank)` is the number of rows. A bank is safe to use from several threads.

    In distributed training a bank is the same on every rank, because `append` gathers the batches
    of all ranks. So all ranks must call `append` and `keep` together.

    Args:
        max_rows: The most rows to hold, or None for no limit.
        policy: What a full bank keeps: the newest rows ("fifo"), a uniform sample of all the rows
            appended ("reservoir"), or equally large uniform samples of each value of the column
            `labels` ("balanced").
        seed: Fixes those samples. It is saved with the bank.
        columns: The names of the columns. The first append or a load also sets them, so this is
            needed only to read an empty column, and for loaders that look at a model's keys first,
            as PEFT does.
        replicated: Says that you have gathered each batch already, so all ranks append the same.
        local: Says that each rank has rows of its own, and that the bank never communicates. On
            several ranks, save it inside `gathered`.
        group: The data-parallel ranks, where others hold other parts of the model. The default is
            all ranks. You may also set `bank.group` later.

    Examples:
        >>> import torch, dynbuffer
        >>> bank = dynbuffer.MemoryBank()
        >>> bank.append(torch.tensor([[0.0], [1.0], [9.0]]), labels=torch.tensor([3, 4, 5]))
        >>> distances, indices = bank.search(torch.tensor([[7.0]]))
        >>> distances.item(), bank["labels"][indices].item()
        (2.0, 5)
    """

    def __init__(
        self,
        max_rows: int | None = None,
        policy: Literal["fifo", "reservoir", "balanced"] = "fifo",
        *,
        seed: int = 0,
        columns: Iterable[str] = (),
        replicated: bool = False,
        local: bool = False,
        group: Group = None,
    ) -> None:
        super().__init__()
        checks.one_of("policy", policy, POLICIES)
        if replicated and local:
            raise InvalidValueError("A local bank is not replicated. Drop one of the two options.")
        self._max_rows = None if max_rows is None else checks.integer("max_rows", max_rows, least=1)
        vars(self).update(_policy=policy, _replicated=replicated, _local=local, group=group)
        keys = ["rows", *map(checks.column_key, as_names(columns))]
        if policy == "balanced" and len(keys) > 1:
            keys += LABELS, PRIORITY
        self._declared = tuple(dict.fromkeys(keys))
        self._lock = threading.RLock()
        self._replace(State.of(self._empty(None), 0, checks.integer("seed", seed, least=0)))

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
        """All rows, oldest first except in a full sample. Later appends never change them.

        The shape is `(0,)` before the first append. Assign a tensor to replace the rows. It must be
        as long as the columns, and the same on all ranks.
        """
        rows = self._columns()["rows"]
        check_loader(rows)
        return rows

    @rows.setter
    def rows(self, rows: Tensor) -> None:
        self._assign("rows", rows)

    @property
    def columns(self) -> dict[str, Tensor]:
        """The named columns, as a new dict."""
        columns = self._columns()
        return {name: columns[COLUMN + name] for name in column_names(columns)}

    def __getitem__(self, name: str) -> Tensor:
        columns = self._columns()
        key = name if name == "rows" else f"{COLUMN}{name}"
        if key not in columns:
            raise UnknownColumnError(
                f"The bank has no column {name!r}, only {column_names(columns)}. The first append "
                "sets the columns, as does MemoryBank(columns=...). For rows, index bank.rows."
            )
        return columns[key]

    def append(self, rows: Tensor, **columns: Tensor) -> None:
        """Copy a batch, detached, to the bank's device. An error or interrupt changes nothing.

        The first dimension counts the rows, and each named column has one entry for each. The
        first append sets the shape and dtype of a row, and which columns there are. Later batches
        may have a narrower float dtype, as under autocast.

        On several ranks, this adds the batches of all of them in rank order. They may differ in
        length, and a rank that has no rows passes an empty batch.
        """
        if _compat.is_tracing() or isinstance(rows, fx.Proxy):
            raise UnsupportedError(
                "An exported or traced model cannot append to a MemoryBank. Append only when "
                "`self.training` is true, and call `model.eval()` before exporting or tracing."
            )
        _compat.uncompiled(self._append)(rows, columns)

    def keep(self, indices: Tensor | Sequence[int]) -> None:
        """Keep only some rows, given by their numbers in the order wanted or by a boolean mask.

        On several ranks, all keep the rows that the first rank chose. A reservoir or a balanced
        bank that is then no longer full starts a new sample from the rows that it kept.
        """
        with self._lock:
            state = self._changeable()
            chosen = checks.row_indices(indices, state.size)
            chosen = self._together("keep", sync.first_ranks_indices, chosen)
            self._replace_rows(selected(state.columns, chosen))

    def sample(self, n: int, generator: torch.Generator | None = None) -> "MemoryBank":
        """Draw `n` rows uniformly and without replacement, as a new local bank with all columns.

        The default generator is PyTorch's global one. Each rank draws by itself.
        """
        self._change.check_reader()
        self._check_outside_changes()
        with self._lock:
            # Nobody gets a view of the rows, so the next append may still write in place.
            state = self._current(readable=False).joined(self._max_rows)
            vars(self)["_state"] = state
            count = checks.row_count("n", n, state.size, least=0)
            device = "cpu" if generator is None else generator.device
            seed = int(torch.randint(2**62, (), generator=generator, device=device))
            chosen = random.Random(seed).sample(range(state.size), count)  # Unlike randperm, O(n).
            indices = torch.tensor(chosen, dtype=torch.int64, device="cpu")
            columns = selected(state.store.window(), indices)
        drawn = MemoryBank(local=True)
        drawn._replace(State.of(columns, count, 0))
        return drawn

    def search(
        self, queries: Tensor, k: int = 1, metric: Literal["euclidean", "cosine"] = "euclidean"
    ) -> tuple[Tensor, Tensor]:
        """Find the `k` nearest rows of each query, exactly and in bounded memory.

        The queries' last dimensions are those of a row. This returns the distances, nearest first,
        and the rows' indices. Both have the queries' device and leading dimensions, and then `k`.
        The cosine distance is one minus the cosine. Gradients flow to the queries.
        """
        rows = self.rows
        checks.one_of("metric", metric, search.METRICS)
        k = checks.row_count("k", k, rows.shape[0], least=1)
        leading = checks.query_dimensions(queries, rows)
        rows = rows.reshape(rows.shape[0], -1)
        queries = queries.reshape(-1, rows.shape[1])
        distances, indices = _compat.uncompiled(search.search)(queries, rows, k, metric)
        return distances.reshape(*leading, k), indices.reshape(*leading, k)

    def coreset(self, n: int) -> Tensor:
        """Choose `n` rows that cover all the others, and return their indices for `keep`.

        This is the exact greedy k-center algorithm. It starts with row 0, and then always picks
        the row that is farthest from all earlier picks. A long run shows a progress bar.
        """
        rows = self.rows
        count = checks.row_count("n", n, len(rows), least=1)
        return greedy_k_center(rows.reshape(len(rows), -1), count)

    def clear(self) -> None:
        """Forget the rows and columns, and their shapes, as if nothing had been appended."""
        with self._lock:
            state = self._changeable(readable=False)
            self._leave(is_overwritten=True)
            self._replace(State.of(self._empty(state.device), 0, state.seed))

    def __len__(self) -> int:
        if torch.compiler.is_compiling() or self._buffers.get("rows") is not None:
            return self._columns()["rows"].shape[0]
        self._change.check_reader()
        return self._state.size

    def __bool__(self) -> bool:
        """Always true, like other modules: frameworks write `if module` for `is not None`."""
        return True

    def __setattr__(self, name: str, value: Any) -> None:
        if not is_entry(name) or name not in self._buffers:
            super().__setattr__(name, value)
        elif self._awaits_loader:
            self._buffers[name] = value
        elif name != HEADER:  # Transformers assigns random bytes to a header that a file lacks.
            self._assign(name, value)

    def extra_repr(self) -> str:
        names = column_names(self._state.columns)
        bound = f", max_rows={self._max_rows}, policy={self._policy!r}" if self._max_rows else ""
        return f"{self._state.size} rows{f', columns={names}' if names else ''}{bound}"

    def _together(self, call: str, collective: Callable[[Channel, State, T], T], value: T) -> T:
        """Run a function of `sync` on all ranks. A bank that is not shared just gets `value`."""
        channel = None if self._local else channel_of(self.group)
        if channel is None or _compat.hf_load_arguments():  # One rank may load a model alone.
            return value
        state = self._current(readable=False)
        if state.views is not None and state.has_edits():  # An edit needs a read first.
            self._replace(State.of(state.views, state.seen, state.seed))  # To be compared whole.
        with channel.meeting(f"{self._name}.{call}"):
            return collective(channel, self._state, value)

    def _append(self, rows: Tensor, columns: Columns) -> None:
        check_writer(self)
        batch = {"rows": rows} | {checks.column_key(name): t for name, t in columns.items()}
        checks.count_rows(batch)
        batch = {name: t.detach() if t.requires_grad else t for name, t in batch.items()}
        with self._lock:
            self._changeable(readable=False)
            is_gathered = self._replicated or rows.is_meta
            collective = sync.same_rows if is_gathered else sync.gathered_batch
            batch = self._together("append", collective, batch)
            state = self._state
            store = appended(state, batch, self._policy, self._max_rows)
            if agreed := state.agreed:
                sums = checksums({name: t.to(store.block[name]) for name, t in batch.items()})
                before = State(agreed, state.seen, state.seed)
                agreed = appended(before, sums, self._policy, self._max_rows)
            seen = max(state.seen, state.size) + length(batch)
            is_compared = self._channel is not None
            new = State(store, seen, state.seed, agreed, is_compared, was_read=state.was_read)
            is_same_form = state.size > 0 and store.block.keys() == state.columns.keys()
            self._replace(new, is_same_form)

    def _assign(self, name: str, value: Tensor) -> None:
        with self._lock, torch.inference_mode(False):  # Rows set in validation must train.
            columns = {**self._changeable().columns, name: value}
            checks.count_rows(columns)
            value = value.detach()
            # A slice would keep all of its base alive.
            columns[name] = compact(value.clone() if value.is_inference() else value)
            self._replace_rows(self._together(name, sync.same_rows, columns))

    def _replace_rows(self, columns: Columns) -> None:
        count = checks.count_rows(columns, self._max_rows)
        seen = max(self._state.seen, count)
        if self._policy != "fifo" and count != self._max_rows:  # A new sample starts.
            seen = count
            if count and PRIORITY in columns:
                columns[PRIORITY] = priorities(self._state.seed, 0, count).to(self._state.device)
        self._replace(State.of(columns, seen, self._state.seed))


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Inside this block, the model's state dict has the rows of all ranks in its local banks.

    All ranks must enter the block. Any of them may then save the state dict, by any means. A local
    bank loads its own share of the result at any world size, and another bank loads all the rows.
    """
    banks = dict.fromkeys(m for _, m in walk(model) if isinstance(m, MemoryBank) and m._local)
    entries = {b: gathered_entries(b._current(), b.group, f"gathered({b._name})") for b in banks}
    with substituted(entries):
        yield
