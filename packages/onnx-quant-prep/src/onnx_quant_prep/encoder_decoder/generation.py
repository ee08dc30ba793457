"""Greedy generation with an encoder and a merged decoder, as transformers' `generate` does it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnx_quant_prep.data.signature import input_specs
from onnx_quant_prep.data.split import Feed, Run
from onnx_quant_prep.data.state import HIDDEN, empty_cache, pair_state
from onnx_quant_prep.errors import InputError, listing
from onnx_quant_prep.io.files import read_settings
from onnx_quant_prep.model import Array
from onnx_quant_prep.model.model import Model

ENCODED = "last_hidden_state"
LOGITS = "logits"
LONGEST_TEXT = 128
_MADE = ("input_ids", HIDDEN, "encoder_attention_mask", "use_cache_branch", "cache_position")


@dataclass(frozen=True)
class Rules:
    """`allowed` has the tokens that may stand at a position, where not all may."""

    start: int
    ends: list[int]
    allowed: dict[int, list[int]]
    suppressed: list[int]
    suppressed_at_first: list[int]
    longest: int

    @classmethod
    def read(cls, folder: Path) -> "Rules":
        config = read_settings(folder / "config.json", optional=True)
        own = read_settings(folder / "generation_config.json", optional=True)
        config |= {key: value for key, value in own.items() if value is not None}
        start = config.get("decoder_start_token_id")
        try:
            return cls(
                start=int(config["bos_token_id"] if start is None else start),
                ends=_tokens(config["eos_token_id"]),
                allowed=_prompt(config),
                suppressed=_tokens(config.get("suppress_tokens")),
                suppressed_at_first=_tokens(config.get("begin_suppress_tokens")),
                longest=min(int(config.get("max_target_positions") or LONGEST_TEXT), LONGEST_TEXT),
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"the configs in {folder} do not say how to generate ({error!r}). "
                "generation_config.json needs `decoder_start_token_id` and `eos_token_id`."
            ) from error

    def choose(self, position: int, logits: Array) -> Array:
        """The token at `position` for each row of logits. The start token is at 0."""
        if position in self.allowed:
            allowed = np.array(self.allowed[position])
            return np.asarray(allowed[logits[:, allowed].argmax(axis=1)])
        scores = logits.copy()
        scores[:, self.suppressed] = -np.inf
        if position == len(self.allowed) + 1:
            scores[:, self.suppressed_at_first] = -np.inf
        return np.asarray(scores.argmax(axis=1))

    def is_forced(self, position: int) -> bool:
        return len(self.allowed.get(position, ())) == 1


def _tokens(setting: Any) -> list[int]:
    return [] if setting is None else [int(token) for token in np.atleast_1d(setting)]


def _prompt(config: Mapping[str, Any]) -> dict[int, list[int]]:
    """Whisper's language, task and request for no timestamps, or BART's first token."""
    if config.get("no_timestamps_token_id") is None:
        first = config.get("forced_bos_token_id")
        return {} if first is None else {1: [int(first)]}
    prompt = []
    if languages := config.get("lang_to_id"):
        language = languages.get(f"<|{config.get('language')}|>")
        prompt.append(_tokens(list(languages.values()) if language is None else language))
        prompt.append(_tokens(config["task_to_id"][config.get("task") or "transcribe"]))
    prompt.append(_tokens(config["no_timestamps_token_id"]))
    return dict(enumerate(prompt, 1))


@dataclass
class Step:
    """One run of the decoder. `unfinished` are the rows that had not ended before it."""

    feed: Feed
    logits: Array
    tokens: Array
    unfinished: Array


class Generator:
    """Makes the decoder's feeds. The runs are passed in, so it serves float and INT8 alike."""

    def __init__(self, encoder: Model, decoder: Model, rules: Rules) -> None:
        self.rules = rules
        self._specs = input_specs(decoder.proto.graph)
        outputs = [str(value.name) for value in decoder.graph.outputs]
        self.state = pair_state(None, self._specs, outputs)
        unknown = [name for name in self._specs if name not in (*_MADE, *self.state.values())]
        missing = {ENCODED} - {value.name for value in encoder.graph.outputs}
        missing |= {LOGITS, "input_ids", HIDDEN, "use_cache_branch"} - {*outputs, *self._specs}
        if unknown or missing:
            problem = f"take {listing(unknown)}" if unknown else f"lack {listing(sorted(missing))}"
            raise InputError(
                f"the encoder and decoder {problem}, unlike those that Optimum exports. "
                "Name each file in turn, with arrays for its inputs."
            )

    def feed(self, source: Feed, hidden: Array, tokens: Array, position: int = 0) -> Feed:
        """For `tokens` that start at `position`. `source` is the encoder's feed."""
        made = {
            "input_ids": tokens,
            HIDDEN: hidden,
            "encoder_attention_mask": source.get("attention_mask", np.ones(hidden.shape[:2])),
            "use_cache_branch": np.array([position > 0]),
            "cache_position": position + np.arange(tokens.shape[1]),
        }
        return {
            name: made[name].astype(spec.dtype, copy=False)
            if name in made
            else empty_cache(spec, len(tokens))
            for name, spec in self._specs.items()
        }

    def steps(self, decode: Run, source: Feed, hidden: Array) -> Iterator[Step]:
        rules = self.rules
        tokens = np.full(len(hidden), rules.start)
        unfinished = np.ones(len(hidden), bool)
        cache: Feed = {}
        for position in range(rules.longest):
            feed = self.feed(source, hidden, tokens[:, None], position) | cache
            outputs = decode(feed)
            chosen = rules.choose(position + 1, outputs[LOGITS][:, -1])
            tokens = np.where(unfinished, chosen, rules.ends[0])
            yield Step(feed, outputs[LOGITS], tokens, unfinished)
            if position >= len(rules.allowed):
                unfinished = unfinished & ~np.isin(tokens, rules.ends)
            if not unfinished.any():
                return
            for output, name in self.state.items():
                # The keys and values of the encoder's output are computed at the first step only.
                if position == 0 or not is_about_encoder(name):
                    cache[name] = outputs[output]

    def generate(self, encode: Run, decode: Run, source: Feed) -> Array:
        """The tokens of each row, filled up with the end token."""
        steps = self.steps(decode, source, encode(source)[ENCODED])
        return np.stack([step.tokens for step in steps], axis=1)


def is_about_encoder(cache_input: str) -> bool:
    return ".encoder." in cache_input
