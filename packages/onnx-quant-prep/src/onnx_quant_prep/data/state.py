"""Samples for a model that is fed its own outputs: a language model's cache, or an RNN's state."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from itertools import chain, pairwise

import numpy as np

from onnx_quant_prep.data.batching import Padding, Piece, PieceReader, digest
from onnx_quant_prep.data.signature import TensorSpec
from onnx_quant_prep.data.sources import Data, Preprocessing, Source
from onnx_quant_prep.data.split import Batches, Feed, Run, Samples, fixed_rows, no_rows
from onnx_quant_prep.errors import InputError, listing, suggestion
from onnx_quant_prep.model import Array
from onnx_quant_prep.progress import Progress

CACHE_INPUTS = "past_key_values."
CACHE_OUTPUTS = ("present_key_values.", "present.")
HIDDEN = "encoder_hidden_states"
_IDS = "input_ids"
_MASK = "attention_mask"
# A decoder's inputs that follow from its tokens.
_DERIVED = (_MASK, "position_ids", "token_type_ids", "cache_position", "use_cache_branch")
# This many of each line's last tokens are fed one at a time.
_DECODE_STEPS = 4
# This many tokens of a line are compared, because the logits of each take 200 kB or more.
_COMPARED_TOKENS = 256
# A few long texts stand for the rest. Their length is that of the longest line, within these ends.
_LONG_TEXTS = 4
_SHORTEST_LONG_TEXT = 1024
_LONGEST_LINE = 4096
# Nodes may be ranked on the last step of a long text, so it has at most this many tokens.
_LAST_STEP = 32
# A given state is the one that the step before left if they differ by less than this share.
_SAME_STATE = 1e-2


def pair_state(
    given: Mapping[str, str] | None, inputs: Mapping[str, TensorSpec], outputs: list[str]
) -> dict[str, str]:
    """Output to input: the pairs given, and a cache's unless `given` is empty."""
    if given is not None and not isinstance(given, Mapping):
        raise InputError(f"`state` is a dict from output name to input name, not {given!r}.")
    for output, name in (given or {}).items():
        for kind, word, known in ("output", output, outputs), ("input", name, list(inputs)):
            if word not in known:
                raise InputError(
                    f"the state pair {output}:{name} is OUTPUT:INPUT, but the model has no {kind} "
                    f"{word!r}.{suggestion(str(word), known)} Its {kind}s are {listing(known)}."
                )
    if given is not None and len(set(given.values())) < len(given):
        raise InputError("two state outputs go to the same input. Give each its own.")
    if given is not None and not given:
        return {}
    cache = {
        output: name
        for output in outputs
        for prefix in CACHE_OUTPUTS
        if output.startswith(prefix)
        and (name := CACHE_INPUTS + output.removeprefix(prefix)) in inputs
    }
    return cache | dict(given or {})


def read_samples(
    data: Data | Samples,
    specs: dict[str, TensorSpec],
    state: Mapping[str, str],
    batch_size: int | None,
    *,
    labels: bool,
    preprocessing: Preprocessing,
) -> Samples:
    """Samples of the kind that suits the model. The caller closes them."""
    if isinstance(data, Samples):
        return data
    with ExitStack() as stack:
        if not state:
            samples = stack.enter_context(closing(Samples()))
            samples.fill(data, specs, batch_size, labels=labels, preprocessing=preprocessing)
        else:
            made = (*state.values(), *_DERIVED[1:])
            source = Source(
                data,
                specs,
                preprocessing,
                labels=labels,
                made_later=made,
                longest_line=_COMPARED_TOKENS if labels else _LONGEST_LINE,
            )
            tables = iter(source.tables)
            if (first := next(tables, None)) is None:
                raise no_rows()
            source.tables = chain([first], tables)
            takes_tokens = _IDS in specs and first.columns.keys().isdisjoint(state.values())
            samples = DecoderSamples(state, specs) if takes_tokens else StreamSamples(state, specs)
            stack.enter_context(closing(samples))
            samples.read(source, batch_size, labels=labels)
            samples.notes += source.notes
        stack.pop_all()
    return samples


class DecoderSamples(Samples):
    """Lines of tokens. Each becomes a prompt, and then decode steps that feed its last tokens.

    `long_texts` has rows of joined lines, if those are longer than what is compared of any line.
    """

    step = "token"

    def __init__(self, state: Mapping[str, str], specs: dict[str, TensorSpec]) -> None:
        super().__init__(state)
        self._specs = specs
        self.long_texts: Array | None = None
        self._uncut: dict[bytes, Array] = {}

    def read(self, source: Source, batch_size: int | None, *, labels: bool) -> None:
        specs = {
            name: spec for name, spec in self._specs.items() if name not in self.state.values()
        }
        fixed = fixed_rows([specs[_IDS]], batch_size)
        specs |= {name: TensorSpec(name, np.dtype(np.int64), ("n", "t")) for name in (_IDS, _MASK)}
        reader = PieceReader(specs, 1, labels=labels, optional=_DERIVED)
        pad_id = source.padding.values[_IDS] if source.padding else 0
        padding = Padding({_IDS: pad_id, _MASK: 0}, left=True) if _MASK in self._specs else None
        lines = map(_unpadded, reader.read(source.tables))
        if source.token_limit is not None:
            lines = map(self._cut, lines)
        self._deal_rows(lines, fixed or batch_size or 1, padding, specs, exact=bool(fixed))
        self._require_both_halves(fixed or 1)
        # Labels and other inputs belong to one line, so joined lines have none.
        if not labels and self.held_out.feeds.shapes(0).keys() <= {_IDS, _MASK}:
            self.long_texts = self._joined(source.token_limit or _LONGEST_LINE)

    def _cut(self, line: Piece) -> Piece:
        """Both ends stay, since lines may share a long start, such as a system prompt."""
        ids = line.rows[_IDS]
        if ids.size <= _COMPARED_TOKENS:
            return line
        ends = np.hstack([ids[:, : _COMPARED_TOKENS // 2], ids[:, -_COMPARED_TOKENS // 2 :]])
        self._uncut[ends.tobytes()] = ids[0]
        return Piece(line.rows | {_IDS: ends, _MASK: np.ones_like(ends)}, line.shared)

    def _joined(self, limit: int) -> Array | None:
        """Each text ends with other held-out lines, and the first with the longest of them."""
        held_out = _lines(self.held_out)
        compared = max(map(len, held_out))
        lines = [self._uncut.get(line.tobytes(), line) for line in held_out]
        longest = max(range(len(lines)), key=lambda n: len(lines[n]))
        stream = np.concatenate(lines)
        ends = np.cumsum([len(line) for line in lines])
        stops = np.roll(ends, -longest)[:: -(-len(lines) // _LONG_TEXTS)]
        length = min(limit, max(_SHORTEST_LONG_TEXT, len(lines[longest])))
        lead_in = np.concatenate(_lines(self.search))
        texts = [np.concatenate([lead_in, np.roll(stream, -stop)])[-length:] for stop in stops]
        return np.stack(texts) if len(texts[0]) > compared else None

    def record_ends(self, texts: Array, run: Run, outputs: list[str]) -> Batches:
        """The texts in steps, of which only those at the end of each text are compared."""
        length = texts.shape[1]
        compared = max(1, min(_COMPARED_TOKENS, length // 4))
        size = 1 if self._takes_single_tokens else compared
        stops = sorted({*range(length, 0, -size), length - min(_LAST_STEP, size)})
        rows = self._specs[_IDS].fixed_rows or 1
        steps = Batches()
        self.extra_batches.append(steps)
        for text in texts:
            ids = np.tile(text, (rows, 1))
            piece = Piece({_IDS: ids, _MASK: np.ones_like(ids)}, {})
            state = {k: empty_cache(self._specs[k], rows) for k in self.state.values()}
            for start, stop in pairwise([0, *stops]):
                # A model is measured on its own cache, so the steps in between store none.
                step = self._step(piece, start, stop, state if start == 0 or stop == length else {})
                feed = step.feed | state
                values = run(feed)
                counts = stop > length - compared
                steps.add(step, continues=start > 0, counts=counts)
                steps.expected.append({name: values[name] for name in outputs if counts})
                state = self.carried(feed, values)
        return steps

    def record(self, run: Run, outputs: list[str], progress: Progress) -> None:
        with closing(self.search) as search, closing(self.held_out) as held_out:
            self.search = Batches()
            self.held_out = Batches()
            pairs = (search, self.search), (held_out, self.held_out)
            work = [(lines, steps, n) for lines, steps in pairs for n in range(len(lines))]
            for lines, steps, n in progress.over(work, "Running the float model", len(work)):
                piece = lines.piece(n)
                state = {k: empty_cache(self._specs[k], len(piece)) for k in self.state.values()}
                for start, stop in self._spans(piece.rows[_MASK]):
                    step = self._step(piece, start, stop, state)
                    values = run(step.feed)
                    steps.add(step, continues=start > 0)
                    steps.expected.append({name: values[name] for name in outputs})
                    state = self.carried(step.feed, values)
        if not any(self.held_out.continues):
            raise InputError(
                "no held-out line has two tokens, so the model cannot be confirmed on its own "
                "cache. Give longer lines."
            )
        if not any(self.search.continues):
            self.step = "batch"

    @property
    def held_out_count(self) -> int:
        return sum(self.held_out.rows[steps[0]] for steps in self.held_out.sequences())

    @property
    def _takes_single_tokens(self) -> bool:
        shape = self._specs[_IDS].shape
        return shape is not None and shape[-1] == 1

    def _spans(self, mask: Array) -> list[tuple[int, int]]:
        length = mask.shape[1]
        decoded = min(_DECODE_STEPS, int(mask.sum(axis=1).min()) // 2)
        prompt = 1 if self._takes_single_tokens else length - decoded
        return [(0, prompt), *((position, position + 1) for position in range(prompt, length))]

    def _step(self, lines: Piece, start: int, stop: int, state: Feed) -> Piece:
        mask = lines.rows[_MASK][:, :stop]
        made = {
            _IDS: lines.rows[_IDS][:, start:stop],
            _MASK: mask,
            "position_ids": np.maximum(mask.cumsum(axis=1) - 1, 0)[:, start:],
            "token_type_ids": np.zeros_like(mask[:, start:]),
            "cache_position": np.arange(start, stop),
            "use_cache_branch": np.array([start > 0]),
        }
        feed = {name: values for name, values in lines.feed.items() if name not in made} | state
        feed |= {n: made[n].astype(spec.dtype) for n, spec in self._specs.items() if n in made}
        return Piece({_IDS: feed.pop(_IDS)}, feed)


def empty_cache(spec: TensorSpec, rows: int) -> Array:
    return _zeros(spec, [rows if axis == 0 else 0 for axis in range(len(spec.shape or ()))])


def _lines(half: Batches) -> list[Array]:
    rows = (row for feed in half.feeds for row in zip(feed[_IDS], feed[_MASK], strict=True))
    return [ids[mask != 0] for ids, mask in rows]


def _unpadded(line: Piece) -> Piece:
    ids = line.rows[_IDS]
    ids = ids[line.rows.get(_MASK, np.ones_like(ids)) != 0][None]
    if not ids.size:
        raise InputError("a row of the samples has no tokens: its attention mask is all zero.")
    others = {name: values for name, values in line.rows.items() if name not in _DERIVED}
    return Piece(others | {_IDS: ids, _MASK: np.ones_like(ids)}, line.shared)


class StreamSamples(Samples):
    """Steps in their order. Each file, and each step with a state of its own, starts a sequence."""

    step = "step"

    def __init__(self, state: Mapping[str, str], specs: dict[str, TensorSpec]) -> None:
        super().__init__(state)
        self._specs = specs
        self._given = Batches()

    def close(self) -> None:
        super().close()
        self._given.close()

    def read(self, source: Source, batch_size: int | None, *, labels: bool) -> None:
        stateless = [spec for name, spec in self._specs.items() if name not in self.state.values()]
        rows = None if source.batched else fixed_rows(stateless, batch_size) or batch_size or 1
        reader = PieceReader(self._specs, rows, labels=labels, optional=tuple(self.state.values()))
        for table in source.tables:
            for number, piece in enumerate(reader.read([table])):
                follows = number > 0 or (len(self._given) > 0 and not table.is_sequence)
                self._given.add(piece, continues=follows)
        if len(self._given) < 2:
            self._require_both_halves(rows or 1)

    def record(self, run: Run, outputs: list[str], progress: Progress) -> None:
        with closing(Batches()) as steps:
            state: Feed = {}
            for n in progress.over(
                range(len(self._given)), "Running the float model", len(self._given)
            ):
                piece = self._given.piece(n)
                given = {
                    name: piece.feed[name] for name in self.state.values() if name in piece.feed
                }
                follows = self._given.continues[n] and all(_same(given[k], state[k]) for k in given)
                missing = [name for name in self.state.values() if name not in given]
                added = {k: state[k] if follows else self._initial(k, piece) for k in missing}
                step = Piece(piece.rows, piece.shared | added)
                values = run(step.feed)
                steps.add(step, continues=follows)
                steps.expected.append({name: values[name] for name in outputs})
                state = self.carried(step.feed, values)
            self._deal_sequences(steps)
        if not any(self.held_out.continues):
            raise InputError(
                "no held-out step continues the one before it, so the model cannot be confirmed on "
                "its own state. Give several steps of each sequence, in their order. If you never "
                "feed the state back, pass `state={}` in Python."
            )

    def _deal_sequences(self, steps: Batches) -> None:
        def copy(positions: Iterable[int], half: Batches, first_counted: int = 0) -> None:
            for n in positions:
                half.add(steps.piece(n), continues=steps.continues[n], counts=n >= first_counted)
                half.expected.append(steps.expected[n])

        sequences = steps.sequences()
        if len(sequences) == 1:  # Its second half is held out. The first half builds up the state.
            copy(range(len(steps) // 2), self.search)
            copy(range(len(steps)), self.held_out, len(steps) // 2)
            return
        # The longest is held out, since errors add up along a sequence.
        keys = {s: (-len(s), [digest(steps.feeds[n]) for n in (s[0], s[-1])]) for s in sequences}
        for sequence in sorted(sequences, key=keys.__getitem__):
            copy(sequence, self.search if len(self.search) < len(self.held_out) else self.held_out)

    def _initial(self, name: str, step: Piece) -> Array:
        """Zeros. An open axis is as long as its namesake in another input, or as the batch."""
        known = {
            axis: length
            for other, values in step.feed.items()
            if other in self._specs
            for axis, length in zip(self._specs[other].shape or (), values.shape, strict=False)
            if axis != "?"
        }
        spec = self._specs[name]
        return _zeros(spec, [known.get(axis, len(step)) for axis in spec.shape or ()])


def _zeros(spec: TensorSpec, open_lengths: list[int]) -> Array:
    if spec.shape is None:
        raise InputError(
            f"the model does not declare the shape of its state {spec.name!r}. "
            "Give the state with the first sample."
        )
    pairs = zip(spec.shape, open_lengths, strict=True)
    return np.zeros([axis if isinstance(axis, int) else other for axis, other in pairs], spec.dtype)


def _same(given: Array, left: Array) -> bool:
    if given.shape != left.shape:
        return False
    difference = np.linalg.norm(given.astype(np.float64) - left)
    return bool(difference <= _SAME_STATE * np.linalg.norm(left.astype(np.float64)))
