"""The samples of both searches, made from what the float encoder and decoder generate."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from onnx_quant_prep.data.batching import Piece
from onnx_quant_prep.data.split import COUNTED_TOKENS, Batches, Feed, Run, Samples
from onnx_quant_prep.data.spool import Spool
from onnx_quant_prep.data.state import HIDDEN
from onnx_quant_prep.encoder_decoder.generation import (
    ENCODED,
    LOGITS,
    Generator,
    is_about_encoder,
)
from onnx_quant_prep.model import Array
from onnx_quant_prep.progress import Progress

_DECODER_TOKENS = "decoder tokens"
# A share of a few in a hundred takes more tokens to estimate than a search usually looks at.
_SEARCH_TOKENS = 1024
_CALIBRATED_STEPS = 256


class _StepFeeds(Spool):
    """Keeps what all steps of a text share only once. For Whisper, that is 20 MB a step."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden = Spool()
        self.caches = Spool()
        self._texts: list[int] = []
        self._loaded: tuple[int, Feed] | None = None

    def append(self, batch: Mapping[str, Array]) -> None:
        self._texts.append(len(self.caches))
        is_first = not batch["use_cache_branch"].all()
        shared = [name for name in batch if is_about_encoder(name) and not is_first]
        super().append({k: v for k, v in batch.items() if k != HIDDEN and k not in shared})

    def end_text(self, last_feed: Feed) -> None:
        self.caches.append({k: v for k, v in last_feed.items() if is_about_encoder(k)})

    def set_hidden(self, hidden: Spool) -> None:
        self.hidden.close()
        self.hidden = hidden
        self._loaded = None

    def __getitem__(self, position: int) -> Feed:  # type: ignore[override]
        text = self._texts[position]
        if self._loaded is None or self._loaded[0] != text:
            self._loaded = text, self.hidden[text] | self.caches[text]
        return self._loaded[1] | super().__getitem__(position)

    def close(self) -> None:
        super().close()
        self.hidden.close()
        self.caches.close()


@dataclass
class Half:
    """One half of the user's samples: the encoder's batches, and the decoder's steps for them."""

    sources: Batches
    steps: Batches
    step_feeds: _StepFeeds
    texts: list[Array]


class Reference:
    """What the float models generate for the samples. It owns the files that hold that."""

    def __init__(self, inputs: Samples, generator: Generator) -> None:
        self.generator = generator
        self._inputs = inputs
        self.notes = list(inputs.notes)
        feeds = _StepFeeds(), _StepFeeds()
        self.search, self.held_out = (Half(Batches(), Batches(each), each, []) for each in feeds)

    def record(self, encode: Run, decode: Run, progress: Progress) -> None:
        pairs = (self._inputs.search, self.search), (self._inputs.held_out, self.held_out)
        work = [(given, half, n) for given, half in pairs for n in range(len(given))]
        cut = 0
        for given, half, n in progress.over(work, "Generating with the float model", len(work)):
            tokens = self._record_batch(given.piece(n), half, encode, decode)
            cut += int(np.isin(tokens[:, -1], self.generator.rules.ends, invert=True).sum())
        if cut:
            longest = self.generator.rules.longest
            self.notes.append(f"{cut} of the generated texts were cut to {longest} tokens.")

    def _record_batch(self, source: Piece, half: Half, encode: Run, decode: Run) -> Array:
        hidden = encode(source.feed)[ENCODED]
        fed = []
        generated = []
        counted = []
        for position, step in enumerate(self.generator.steps(decode, source.feed, hidden)):
            # A forced token is no prediction. The first step counts all the same, since only
            # there can the nodes that read the encoder's output be ranked.
            counts = position == 0 or not self.generator.rules.is_forced(position + 1)
            shared = dict(step.feed)
            rows = {"input_ids": shared.pop("input_ids"), COUNTED_TOKENS: step.unfinished[:, None]}
            half.steps.add(Piece(rows, shared), continues=position > 0, counts=counts)
            half.steps.expected.append({LOGITS: step.logits})
            fed.append(rows["input_ids"])
            generated.append(step.tokens)
            counted.append(rows[COUNTED_TOKENS] & counts)
        half.step_feeds.end_text(step.feed)
        half.texts.append(np.stack(generated, axis=1))

        labels = {_DECODER_TOKENS: np.hstack(fed), COUNTED_TOKENS: np.hstack(counted)}
        half.sources.add(Piece(source.rows | labels, source.shared))
        whole_text = self.generator.feed(source.feed, hidden, labels[_DECODER_TOKENS])
        half.sources.expected.append({ENCODED: hidden, LOGITS: decode(whole_text)[LOGITS]})
        return half.texts[-1]

    def close(self) -> None:
        for half in self.search, self.held_out:
            half.sources.close()
            half.steps.close()


class _Recorded(Samples):
    """Samples that a `Reference` has recorded already, and still owns."""

    def __init__(self, search: Batches, held_out: Batches, state: Mapping[str, str]) -> None:
        super().__init__(state)
        super().close()
        self.search = search
        self.held_out = held_out

    def record(self, run: Run, outputs: list[str], progress: Progress) -> None:
        pass

    def require_distinct(self, inputs: Collection[str]) -> None:
        """The user's samples were checked. Texts may well begin alike."""

    def close(self) -> None:
        pass


class EncoderSamples(_Recorded):
    """The encoder is judged by the logits of the float decoder, which reads the float text."""

    later_outputs = (LOGITS,)

    def __init__(self, reference: Reference, decode: Run) -> None:
        super().__init__(reference.search.sources, reference.held_out.sources, {})
        self._generator = reference.generator
        self._decode = decode

    def run_later_models(self, feed: Feed, outputs: Mapping[str, Array]) -> Feed:
        whole_text = self._generator.feed(feed, outputs[ENCODED], feed[_DECODER_TOKENS])
        return {LOGITS: self._decode(whole_text)[LOGITS]}


class DecoderSteps(_Recorded):
    """The decoder reads the output of the encoder that ships with it.

    The expected logits are those of the float pair, so each score is that of both together.
    """

    step = "token"
    search_rows = _SEARCH_TOKENS

    def __init__(self, reference: Reference, encode: Run, progress: Progress) -> None:
        super().__init__(
            reference.search.steps, reference.held_out.steps, reference.generator.state
        )
        self._reference = reference
        self.notes = list(reference.notes)
        for half in reference.search, reference.held_out:
            hidden = Spool()
            half.step_feeds.set_hidden(hidden)
            feeds = half.sources.feeds
            for feed in progress.over(feeds, "Running the encoder", len(feeds)):
                hidden.append({HIDDEN: encode(feed)[ENCODED]})

    @property
    def held_out_count(self) -> int:
        return sum(self._reference.held_out.sources.rows)

    def calibration_feeds(self, progress: Progress) -> Iterator[Feed]:
        """Each whole text for the branch without a cache, and single steps for the other."""
        half = self._reference.search
        generator = self._reference.generator
        later = np.flatnonzero(self.search.continues)
        steps = set(later[:: max(1, len(later) // _CALIBRATED_STEPS)].tolist())
        texts = self.search.sequences()
        for number, positions in enumerate(progress.over(texts, "Calibrating", len(texts))):
            source = half.sources.feeds[number]
            hidden = half.step_feeds.hidden[number][HIDDEN]
            yield generator.feed(source, hidden, source[_DECODER_TOKENS])
            yield from (self.search.feeds[position] for position in positions if position in steps)

    def carried(self, feed: Mapping[str, Array], outputs: Mapping[str, Array]) -> Feed:
        is_first = not feed["use_cache_branch"].all()
        return {
            name: outputs[output] if is_first or not is_about_encoder(name) else feed[name]
            for output, name in self.state.items()
        }
