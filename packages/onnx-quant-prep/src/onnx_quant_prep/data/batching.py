"""From tables of named arrays to a stream of checked pieces, and from pieces to batches."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from onnx_quant_prep.data.arrays import Column, MemoryArray
from onnx_quant_prep.data.signature import TensorSpec, match_names
from onnx_quant_prep.errors import InputError
from onnx_quant_prep.model import Array

_LIGHT_BYTES = 2_500_000


@dataclass
class Table:
    """Arrays that came together. For a model with state, one that `is_sequence` starts afresh."""

    label: str
    columns: Mapping[str, Column]
    is_sequence: bool = False


@dataclass(frozen=True)
class Padding:
    """The value that fills up each of these inputs, where rows of tokens differ in length."""

    values: Mapping[str, int]
    left: bool = False

    def apply(self, name: str, rows: list[Array]) -> list[Array]:
        longest = max(row.shape[1] for row in rows)
        gaps = [(0, longest - row.shape[1])[:: -1 if self.left else 1] for row in rows]
        return [
            np.pad(row, [(0, 0), gap], constant_values=self.values[name])
            for row, gap in zip(rows, gaps, strict=True)
        ]


@dataclass
class Piece:
    """`rows` may be cut and joined along their first axis; `shared` goes with any cut of them."""

    rows: dict[str, Array]
    shared: dict[str, Array]

    def __len__(self) -> int:
        return len(next(iter(self.rows.values()))) if self.rows else 1

    @property
    def feed(self) -> dict[str, Array]:
        return self.shared | self.rows

    def layout(self, padding: Padding | None = None) -> str:
        """Equal for pieces whose rows can share a batch."""
        padded = padding.values if padding else ()
        shapes = sorted((n, () if n in padded else a.shape[1:]) for n, a in self.rows.items())
        return f"{shapes} {digest(self.shared)}"

    def take(self, selection: slice | Array) -> "Piece":
        return Piece({name: array[selection] for name, array in self.rows.items()}, self.shared)

    def joined(self, other: "Piece") -> "Piece | None":
        """Both as one, if their rows are alike."""
        if not self.rows or self.layout() != other.layout():
            return None
        rows = {name: np.concatenate([a, other.rows[name]]) for name, a in self.rows.items()}
        return Piece(rows, self.shared)


def light_rows(piece: Piece) -> int:
    """How many rows may run at once if their activations, which are far larger, are kept."""
    size = sum(array.nbytes for array in piece.rows.values())
    return max(1, _LIGHT_BYTES * len(piece) // max(size, 1))


def digest(feed: Mapping[str, Array]) -> int:
    """A hash of the values that is the same in every process. Adding zero turns -0.0 into 0.0."""
    state = hashlib.blake2b(digest_size=8)
    for _, values in sorted(feed.items()):
        state.update((values + 0 if values.dtype.kind == "f" else values).tobytes())
    return int.from_bytes(state.digest())


def stack(feeds: list[dict[str, Array]], names: tuple[str, ...], padding: Padding | None) -> Piece:
    """One batch from feeds of one layout, in which `names` have rows."""
    rows = {}
    for name in names:
        column = [feed.pop(name) for feed in feeds]
        padded = padding.apply(name, column) if padding and name in padding.values else column
        rows[name] = np.concatenate(padded)
    return Piece(rows, feeds[0])


def blocks(pieces: Iterable[Piece], size: int) -> Iterator[Piece]:
    """Join and cut into runs of `size` rows, or fewer where the rows change their shape."""
    pending: Piece | None = None
    for piece in pieces:
        joined = None if pending is None else pending.joined(piece)
        if pending is not None and joined is None:
            yield pending
        pending = piece if joined is None else joined
        while len(pending) > size:
            yield pending.take(slice(size))
            pending = pending.take(slice(size, None))
    if pending is not None:
        yield pending


@dataclass
class PieceReader:
    """With `block`, rows come at most that many at a time; without, as they were given."""

    specs: dict[str, TensorSpec]
    block: int | None
    labels: bool
    optional: Collection[str] = ()

    def read(self, tables: Iterable[Table]) -> Iterator[Piece]:
        for table in tables:
            yield from self._pieces(table.columns, table.label)

    def _pieces(self, columns: Mapping[str, Column], label: str) -> Iterator[Piece]:
        specs = {n: s for n, s in self.specs.items() if n in columns or n not in self.optional}
        named = match_names(columns, specs, label, labels=self.labels)
        layouts = {name: self._layout(name, column.shape, label) for name, column in named.items()}
        if "single" in layouts.values():
            for name, layout in layouts.items():
                if layout == "single" or name not in self.specs:
                    named[name] = MemoryArray(named[name].whole()[None], label)
                    layouts[name] = "rows"
        counts = {n: named[n].shape[0] for n, layout in layouts.items() if layout != "shared"}
        if len(set(counts.values())) > 1 or "feeds" in layouts.values():
            # An input with no batch axis, such as a sample rate, is the same for every row.
            whole = [
                name
                for name, spec in self.specs.items()
                if name in counts and spec.fixed_rows and spec.fits(named[name].shape)
            ]
            batched = [name for name in counts if name in self.specs and name not in whole]
            rows_given = max(counts[name] for name in batched or counts)
            for name in (each for each in whole if counts[each] != rows_given):
                del counts[name]
        shared = {
            n: self._convert(n, c.whole(), label) for n, c in named.items() if n not in counts
        }
        if len(set(counts.values())) > 1:
            if self.block is not None:
                sizes = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
                raise InputError(f"the arrays in {label} differ in their rows: {sizes}.")
            shared |= {name: self._convert(name, named[name].whole(), label) for name in counts}
            counts = {}
        if not counts:
            yield Piece({}, shared)
            return

        total = max(counts.values())
        one_by_one = "feeds" in layouts.values()
        step = 1 if one_by_one else self.block or max(total, 1)
        for start in range(0, total, step):
            rows = {n: self._convert(n, named[n].rows(start, start + step), label) for n in counts}
            if one_by_one:
                feed = {n: a[0, ...] if layouts[n] == "feeds" else a for n, a in rows.items()}
                yield Piece({}, shared | feed)
            else:
                yield Piece(rows, shared)

    def _layout(self, name: str, shape: tuple[int, ...], label: str) -> str:
        """How an array relates to its input: by rows, as one row, as stacked feeds, or whole."""
        spec = self.specs.get(name)
        if spec is None or spec.fits(shape, from_axis=1):
            return "rows" if shape else "shared"
        if shape and spec.fits(shape[1:]):
            return "feeds"
        if spec.fits((1, *shape), from_axis=1):
            return "single"
        raise spec.mismatch(shape, label)

    def _convert(self, name: str, array: Array, label: str) -> Array:
        if name in self.specs:
            return self.specs[name].convert(array, label)
        if array.dtype.hasobject:
            raise InputError(
                f"{name!r} in {label} holds a null or an object. Labels are numbers or strings."
            )
        return array
