"""Lines of text, turned into the feeds that transformers' tokenizers give."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onnx_quant_prep.data.batching import Padding
from onnx_quant_prep.data.records import Line
from onnx_quant_prep.data.signature import TensorSpec
from onnx_quant_prep.errors import InputError, first_line, listing, missing_extra
from onnx_quant_prep.io.files import exists, open_text, read_settings, refuse_pointer
from onnx_quant_prep.model import Array

# What each input is, by the names that transformers and TensorFlow's BERT give it.
_ROLES = {
    "input_ids": "ids",
    "attention_mask": "attention_mask",
    "input_mask": "attention_mask",
    "token_type_ids": "type_ids",
    "segment_ids": "type_ids",
    "position_ids": "positions",
}
_LENGTH_KEYS = {
    "tokenizer_config.json": ("model_max_length",),
    "sentence_bert_config.json": ("max_seq_length",),
    "config.json": ("max_position_embeddings", "n_positions"),
}
# transformers writes 1e30 where there is no limit.
_UNLIMITED = 10**9
# A text that is shortened before it is cut keeps this many tokens more than the limit.
_SPARE_TOKENS = 8


def plain_text(line: Line) -> str:
    """A chat's turns stand on a line each. A space keeps a prompt's last word from the answer."""
    if line.chat:
        return "\n".join(turn["content"] for turn in line.chat)
    is_apart = not line.completion or line.text[-1].isspace() or line.completion[0].isspace()
    return line.text + ("" if is_apart else " ") + line.completion


class TextEncoder:
    """Does what `tokenizer(lines, padding=True, truncation=True)` does, from the same files."""

    def __init__(self, path: Path, specs: Mapping[str, TensorSpec], longest: int | None) -> None:
        self._roles = _roles(specs)
        self._path = path
        self._tokenizer = _load(path)
        configs = {
            name: read_settings(path.with_name(name), optional=True) for name in _LENGTH_KEYS
        }
        settings = configs["tokenizer_config.json"]
        limits = [configs[name].get(key) for name, keys in _LENGTH_KEYS.items() for key in keys]
        limits = [each for each in limits if isinstance(each, int) and 0 < each < _UNLIMITED]
        if not limits and self._tokenizer.truncation:
            limits.append(self._tokenizer.truncation["max_length"])
        shape = next(specs[name].shape for name, role in self._roles.items() if role == "ids")
        # A model with state takes a long line in several steps, whatever its input's length.
        fixed = shape[-1] if shape and isinstance(shape[-1], int) and longest is None else None
        self.limit: int | None = min(filter(None, [*limits, longest, fixed]), default=None)
        self._cut_lines = 0
        self._plain_chats = 0
        self._cuts_left = settings.get("truncation_side") == "left"

        left = settings.get("padding_side") == "left"
        pad_id = self._pad_id(settings)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        if self.limit:
            side = "left" if self._cuts_left else "right"
            self._tokenizer.enable_truncation(self.limit, direction=side)
        if fixed:
            side = "left" if left else "right"
            self._tokenizer.enable_padding(direction=side, pad_id=pad_id, length=fixed)
        values = {name: pad_id * (role == "ids") for name, role in self._roles.items()}
        # Without a mask, padding would change what the model sees.
        self.padding = Padding(values, left) if "attention_mask" in self._roles.values() else None

    def _pad_id(self, settings: Mapping[str, Any]) -> int:
        for token in settings.get("pad_token"), settings.get("eos_token"):
            text = token.get("content") if isinstance(token, dict) else token
            if isinstance(text, str) and (found := self._tokenizer.token_to_id(text)) is not None:
                return int(found)
        return int((self._tokenizer.padding or {}).get("pad_id", 0))

    @property
    def notes(self) -> list[str]:
        notes = []
        if self._cut_lines:
            notes.append(f"{self._cut_lines} of the lines were cut to {self.limit} tokens.")
        if self._plain_chats:
            notes.append("The tokenizer has no chat template, so each chat's turns were joined.")
        return notes

    def encode(self, line: Line) -> dict[str, Array]:
        template = self._chat_template if line.chat else None
        self._plain_chats += bool(line.chat) and template is None
        try:
            if line.chat and template is not None:
                is_open = line.chat[-1]["role"] != "assistant"
                text = template(line.chat, tokenize=False, add_generation_prompt=is_open)
                encoding = self._tokenizer.encode(text, add_special_tokens=False)
            elif line.pair is None:
                encoding = self._tokenizer.encode(plain_text(line))
            else:
                encoding = self._tokenizer.encode(*self._shortened(line.text, line.pair))
        except Exception as error:  # The libraries raise plain exceptions.
            raise InputError(f"cannot tokenize {line.place}: {first_line(error)}.") from error
        if not encoding.ids:
            raise InputError(f"{line.place} has no tokens. Remove it.")
        self._cut_lines += bool(encoding.overflowing)
        positions = np.maximum(np.cumsum(encoding.attention_mask) - 1, 0)
        return {
            name: np.array([positions if role == "positions" else getattr(encoding, role)])
            for name, role in self._roles.items()
        }

    def _shortened(self, *pair: str) -> list[str]:
        """tokenizers pairs each cut-off part of one text with each of the other, in gigabytes."""
        if not self.limit or sum(map(len, pair)) <= self.limit:
            return list(pair)
        offsets = [self._uncut.encode(text, add_special_tokens=False).offsets for text in pair]
        shorter = min(map(len, offsets))
        texts = []
        for text, spans in zip(pair, offsets, strict=True):
            # The longer text stays the longer, since it gets the odd token.
            kept = self.limit + _SPARE_TOKENS * (1 if len(spans) == shorter else 2)
            if len(spans) > kept:
                text = text[spans[-kept][0] :] if self._cuts_left else text[: spans[kept - 1][1]]
            texts.append(text)
        return texts

    @cached_property
    def _uncut(self) -> Any:
        tokenizer = _load(self._path)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    @cached_property
    def _chat_template(self) -> Any:
        """transformers' `apply_chat_template` for this model, or None if it has no template."""
        folder = self._path.parent
        settings = read_settings(folder / "chat_template.json", optional=True)
        settings = read_settings(folder / "tokenizer_config.json", optional=True) | settings
        template = settings.get("chat_template")
        if exists(folder / "chat_template.jinja"):
            with open_text(folder / "chat_template.jinja") as file:
                template = file.read()
        if not template:
            return None
        try:
            import jinja2  # noqa: F401 (transformers renders the template with it)
            from transformers import PreTrainedTokenizerFast
        except ImportError as error:
            raise missing_extra("text", "transformers jinja2") from error
        # Templates write tokens such as `bos_token`, which special_tokens_map.json may hold.
        settings = read_settings(folder / "special_tokens_map.json", optional=True) | settings
        special = {
            key: token["content"] if isinstance(token, dict) else token
            for key in ("bos_token", "eos_token", "pad_token", "sep_token", "unk_token")
            if (token := settings.get(key))
        }
        return PreTrainedTokenizerFast(  # type: ignore[no-untyped-call,unused-ignore]
            tokenizer_object=self._uncut, chat_template=template, **special
        ).apply_chat_template


def _roles(specs: Mapping[str, TensorSpec]) -> dict[str, str]:
    roles = {name: _ROLES.get(name.removesuffix(":0"), "") for name in specs}
    if len(specs) == 1 and all(spec.dtype.kind in "iu" for spec in specs.values()):
        return dict.fromkeys(specs, "ids")
    unknown = [name for name, role in roles.items() if not role]
    if unknown or "ids" not in roles.values():
        raise InputError(
            f"the model takes {listing(map(repr, unknown or specs))}, which a tokenizer does not "
            "make from text. Give the samples as arrays, in an .npz file keyed by input name."
        )
    return roles


def _load(path: Path) -> Any:
    try:
        from tokenizers import Tokenizer  # type: ignore[import-untyped,unused-ignore]
    except ImportError as error:
        raise missing_extra("text", "tokenizers") from error
    refuse_pointer(path, "a tokenizer")
    with open_text(path) as file:
        content = file.read()
    try:
        return Tokenizer.from_str(content)
    except Exception as error:  # The library raises plain exceptions.
        raise InputError(
            f"{path} is not a tokenizer ({first_line(error)}). "
            "Give the tokenizer.json that `tokenizer.save_pretrained` writes."
        ) from error
