"""Dealing the samples into two halves: one for the search, one held out to confirm it.

A hash of its content decides where a sample goes, so the order of the samples does not matter.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import chain, islice, pairwise

import numpy as np

from onnx_quant_prep.data.batching import (
    Padding,
    Piece,
    PieceReader,
    blocks,
    digest,
    light_rows,
    stack,
)
from onnx_quant_prep.data.signature import TensorSpec
from onnx_quant_prep.data.sources import Data, Preprocessing, Source
from onnx_quant_prep.data.spool import Spool
from onnx_quant_prep.errors import InputError
from onnx_quant_prep.model import Array
from onnx_quant_prep.progress import Progress

DEFAULT_BATCH_SIZE = 8
# An entry of a feed that is no input: which tokens of the outputs are compared.
COUNTED_TOKENS = "counted tokens"
# Samples that are mostly repeats are refused, unless this many distinct ones are left.
_ENOUGH_DISTINCT = 100
_COMPARED_ROWS = 4096
Feed = dict[str, Array]
Run = Callable[[Mapping[str, Array]], Feed]


class Batches:
    """Batches of inputs, their row counts, and the float model's outputs once they are known.

    Each feed is complete, with the float model's state if there is any. One that `continues` the
    one before it can take its state from there instead. One of 0 rows only builds up state.
    """

    def __init__(self, feeds: Spool | None = None) -> None:
        self.feeds = Spool() if feeds is None else feeds
        self.expected = Spool()
        self.rows: list[int] = []
        self.row_names: list[tuple[str, ...]] = []
        self.continues: list[bool] = []

    def __len__(self) -> int:
        return len(self.rows)

    def add(self, piece: Piece, *, continues: bool = False, counts: bool = True) -> None:
        self.feeds.append(piece.feed)
        self.rows.append(len(piece) * counts)
        self.row_names.append(tuple(piece.rows))
        self.continues.append(continues)

    def piece(self, position: int) -> Piece:
        shared = self.feeds[position]
        return Piece({name: shared.pop(name) for name in self.row_names[position]}, shared)

    def sequences(self) -> list[range]:
        """The runs of positions that hand state on. Without state, each holds one batch."""
        starts = [position for position, follows in enumerate(self.continues) if not follows]
        return [range(*ends) for ends in pairwise([*starts, len(self)])]

    def spread(self, rows: int) -> list[int]:
        """Positions of evenly spaced whole sequences that hold about `rows` rows, or all."""
        whole = self.sequences()
        count = min(len(whole), max(1, round(rows * len(whole) / sum(self.rows))))
        return [position for n in range(count) for position in whole[n * len(whole) // count]]

    def typical(self) -> int:
        """The position of a full batch of median size. Steps that are fed state come first."""
        kinds = list(zip(self.continues, self.rows, strict=True))
        fullest = max(kinds)
        sizes = sorted(
            (sum(map(math.prod, self.feeds.shapes(position).values())), position)
            for position, kind in enumerate(kinds)
            if kind == fullest
        )
        return sizes[len(sizes) // 2][1]

    def row_hashes(self, inputs: Collection[str]) -> list[int]:
        pieces = (self.piece(position) for position, rows in enumerate(self.rows) if rows)
        rows = (piece.take(slice(n, n + 1)) for piece in pieces for n in range(len(piece)))
        return [_input_digest(row.feed, inputs) for row in islice(rows, _COMPARED_ROWS)]

    def close(self) -> None:
        self.feeds.close()
        self.expected.close()


class Samples:
    """The two halves, for a model without state.

    `shuffled` tells that rows were moved between batches, and so may be moved again. `state` maps
    each output that is fed back to its input, and `step` names what one timed run takes. Each
    step of a search is scored on about `search_rows` rows. If there are `later_outputs`, another
    model makes them from this one's, and the target is about those.
    """

    step = "batch"
    search_rows = 256
    later_outputs: tuple[str, ...] = ()

    def __init__(self, state: Mapping[str, str] | None = None) -> None:
        self.search = Batches()
        self.held_out = Batches()
        self.state = dict(state or {})
        self.shuffled = False
        self.notes: list[str] = []
        self.extra_batches: list[Batches] = []

    def close(self) -> None:
        for batches in self.search, self.held_out, *self.extra_batches:
            batches.close()

    def fill(
        self,
        data: Data,
        specs: dict[str, TensorSpec],
        batch_size: int | None,
        *,
        labels: bool,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        source = Source(data, specs, preprocessing or Preprocessing(), labels=labels)
        as_given = source.batched and batch_size is None
        size = batch_size or DEFAULT_BATCH_SIZE
        pieces = PieceReader(specs, None if as_given else size, labels=labels).read(source.tables)
        head = list(islice(pieces, 2))
        if not head:
            raise no_rows()
        fixed = fixed_rows([specs[name] for name in head[0].rows if name in specs], batch_size)
        pieces = chain(head, pieces)
        if not head[0].rows or (as_given and len(head) > 1 and not fixed):
            self._deal_batches(pieces)
        elif fixed and fixed > 1 and source.padding is None:
            # A fixed first axis may be no batch axis, so its rows stay together.
            self._deal_batches(self._whole(blocks(pieces, fixed), fixed))
        else:
            size = fixed or (len(head[0]) if as_given else size)
            self._deal_rows(pieces, size, source.padding, specs, exact=bool(fixed))
            self.shuffled = not fixed
        self.notes += source.notes
        self._require_both_halves(fixed or 1)

    def record(self, run: Run, outputs: list[str], progress: Progress) -> None:
        """Run the float model once over all samples, and keep the named outputs on disk."""
        work = [(half, n) for half in (self.search, self.held_out) for n in range(len(half))]
        for half, position in progress.over(work, "Running the float model", len(work)):
            values = run(half.feeds[position])
            half.expected.append({name: values[name] for name in outputs})

    def calibration_feeds(self, progress: Progress) -> Iterator[Feed]:
        """The search's batches, in parts where they are large and their rows are independent."""
        count = len(self.search)
        for piece in map(self.search.piece, progress.over(range(count), "Calibrating", count)):
            step = light_rows(piece) if self.shuffled else len(piece)
            yield from (piece.take(slice(n, n + step)).feed for n in range(0, len(piece), step))

    def run_later_models(self, feed: Feed, outputs: Mapping[str, Array]) -> Feed:
        return {}

    def carried(self, feed: Mapping[str, Array], outputs: Mapping[str, Array]) -> Feed:
        """The state that one step leaves for the next. An empty output leaves it as it was."""
        return {
            name: outputs[output] if outputs[output].size else feed[name]
            for output, name in self.state.items()
        }

    @property
    def held_out_count(self) -> int:
        """How many of the user's samples are held out."""
        return sum(self.held_out.rows)

    def require_distinct(self, inputs: Collection[str]) -> None:
        """Refuse batches whose held-out rows were mostly seen before, since they confirm nothing.

        This is for rows that stay in their batches. Dealing leaves the repeats of others out.
        """
        seen, held_out = (half.row_hashes(inputs) for half in (self.search, self.held_out))
        new = len(set(held_out) - set(seen))
        if 2 * new < len(held_out):
            raise _mostly_repeats(f"{len(held_out) - new:,} of {len(held_out):,} held-out rows")

    def _require_both_halves(self, rows: int) -> None:
        if not self.held_out.rows or not self.search.rows:
            raise InputError(
                f"the samples have too few rows to fill two batches of {rows}, and half of them "
                "are held out to confirm the result. Give a hundred or more."
            )

    def _whole(self, batches: Iterable[Piece], size: int) -> Iterator[Piece]:
        dropped = 0
        for batch in batches:
            if len(batch) == size or not batch.rows:
                yield batch
            else:
                dropped += len(batch)
        if dropped:
            self.notes.append(f"{dropped} rows were left out: they fill no whole batch.")

    def _deal_batches(self, batches: Iterable[Piece]) -> None:
        """In turns, from the smallest up, so that both halves get batches of every size."""
        with closing(Batches()) as given:
            keys = []
            for batch in batches:
                given.add(batch)
                keys.append((sum(each.size for each in batch.feed.values()), digest(batch.feed)))
            for turn, position in enumerate(sorted(range(len(keys)), key=keys.__getitem__)):
                (self.held_out if turn % 2 else self.search).add(given.piece(position))

    def _deal_rows(
        self,
        pieces: Iterable[Piece],
        size: int,
        padding: Padding | None,
        inputs: Collection[str],
        *,
        exact: bool,
    ) -> None:
        """Halve each group of rows that can share a batch. Equal `inputs` count only once."""
        hashes = array("Q")
        groups = defaultdict[str, "array[int]"](lambda: array("I"))
        names: dict[str, tuple[str, ...]] = {}
        with closing(Spool()) as rows:
            for piece in pieces:
                key = piece.layout(padding)
                names[key] = tuple(piece.rows)
                for row in range(len(piece)):
                    feed = piece.take(slice(row, row + 1)).feed
                    groups[key].append(len(rows))
                    hashes.append(_input_digest(feed, inputs))
                    rows.append(feed)

            def batches(key: str, members: Array) -> Iterator[Piece]:
                for start in range(0, len(members), size):
                    feeds = [rows[member] for member in members[start : start + size]]
                    yield stack(feeds, names[key], padding)

            dealt: list[list[Iterator[Piece]]] = [[], []]
            lead = 0
            distinct = 0
            for key in sorted(groups):
                members = np.asarray(groups[key])
                members = members[np.unique(np.asarray(hashes)[members], return_index=True)[1]]
                distinct += len(members)
                middle = (len(members) + (lead <= 0)) // 2
                lead += 2 * middle - len(members)
                dealt[0].append(batches(key, members[:middle]))
                dealt[1].append(batches(key, members[middle:]))
            if repeats := len(rows) - distinct:
                if repeats > distinct and distinct < _ENOUGH_DISTINCT:
                    raise _mostly_repeats(f"{repeats:,} of the {len(rows):,} samples")
                self.notes.append(f"{repeats:,} samples repeat others, and were left out.")
            for half, parts in zip((self.search, self.held_out), dealt, strict=True):
                for batch in self._whole(chain(*parts), size) if exact else chain(*parts):
                    half.add(batch)


def _input_digest(feed: Feed, inputs: Collection[str]) -> int:
    return digest({name: values for name, values in feed.items() if name in inputs})


def _mostly_repeats(which: str) -> InputError:
    return InputError(
        f"{which} repeat others, so they cannot confirm a target. "
        "Give a hundred or more distinct real inputs."
    )


def fixed_rows(specs: list[TensorSpec], batch_size: int | None) -> int | None:
    """The batch size that the first of these inputs insists on, if any."""
    fixed = specs[0].fixed_rows if specs else None
    if fixed and batch_size not in (None, fixed):
        raise InputError(
            f"the model takes batches of exactly {fixed}, not {batch_size}. "
            "Leave the batch size out, or export the model with a dynamic batch axis."
        )
    return fixed


def no_rows() -> InputError:
    return InputError("the samples have no rows. Give a few dozen or more real inputs.")
