"""Finding the text in a record: a line, a pair of sentences, a prompt or a chat."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnx_quant_prep.data.tables import Record
from onnx_quant_prep.errors import InputError, listing, suggestion

Chat = list[dict[str, Any]]

_CHATS = ("messages", "conversations", "conversation")
_COMPLETIONS = (("prompt", "completion"), ("prompt", "response"))
_PAIRS = (
    *(("text", "text_pair"), ("premise", "hypothesis"), ("question", "sentence")),
    *(("question", "context"), ("query", "passage"), ("query", "document")),
    *((f"{word}1", f"{word}2") for word in ("sentence", "question", "text")),
    *((f"{word}_a", f"{word}_b") for word in ("sentence", "text")),
)
# The columns that are read where a record has them all, in the order of precedence.
_USUAL = (*((name,) for name in _CHATS), *_COMPLETIONS, _PAIRS[0], ("text",), *_PAIRS[1:])
KNOWN_COLUMNS = frozenset(name for names in _USUAL for name in names) | {"label", "id"}
# Columns that describe a sample, and never are one.
_METADATA = re.compile(
    r"(.*[_ .-])?(u?u?id|idx|index|key|label|class|category|sentiment|split|lang|language|url|"
    r"date|time|timestamp|file|filename|path|hash)"
)
_NUMBER = re.compile(r"[-+]?\d[\d.,:/ %-]*")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass
class Line:
    """One sample. `place` says where it stands, and `labels` holds the record's other fields.

    A `completion` continues the text. A `chat` takes the place of the text.
    """

    place: str
    text: str = ""
    pair: str | None = None
    completion: str = ""
    chat: Chat | None = None
    labels: dict[str, Any] = field(default_factory=dict)

    def without_answer(self) -> "Line":
        is_answered = self.chat and len(self.chat) > 1 and self.chat[-1]["role"] == "assistant"
        chat = self.chat[:-1] if self.chat and is_answered else self.chat
        return replace(self, completion="", chat=chat)


def to_lines(records: Iterable[Record], columns: Sequence[str]) -> Iterator[Line]:
    """Every record that has some text. `columns` are those that the user named, if any."""
    chosen: dict[tuple[str, ...], list[str]] = {}
    for place, record in records:
        if not isinstance(record, Mapping):
            if columns:
                raise InputError(f"{place} has no columns, so leave --column out.")
            record = _as_fields(record, place)
        fields = {str(name): _plain(value) for name, value in record.items()}
        if (key := tuple(fields)) not in chosen:
            chosen[key] = _named(fields, columns, place) if columns else _obvious(fields, place)
        line = _line(place, fields, chosen[key])
        if line.chat or line.text.strip():
            yield line


def _plain(value: Any) -> Any:
    """pandas gives a list as an array, and an empty cell as NaN."""
    if isinstance(value, float) and np.isnan(value):
        return None
    return value.tolist() if isinstance(value, np.ndarray) else value


def _as_fields(record: Any, place: str) -> dict[str, Any]:
    record = _plain(record)
    if record is None or isinstance(record, str) or _is_chat(record):
        return {"text": record}
    if isinstance(record, list | tuple) and len(record) == 2:
        return {"text": record[0], "text_pair": record[1]}
    raise InputError(f"{place} is not a string, a pair of strings, a chat or an object.")


def _named(fields: Mapping[str, Any], columns: Sequence[str], place: str) -> list[str]:
    """A column goes by its name in any letter case, or by its number from 1."""
    names = {str(number): name for number, name in enumerate(fields, 1)}
    names |= {name.lower(): name for name in fields} | {name: name for name in fields}
    for column in columns:
        if column not in names and column.lower() not in names:
            raise InputError(
                f"{place} has no column {column!r}.{suggestion(column, fields)} "
                f"Its columns are {listing(map(repr, fields), 20)}."
            )
    return [names.get(column) or names[column.lower()] for column in columns]


def _obvious(fields: Mapping[str, Any], place: str) -> list[str]:
    names = {name.lower(): name for name in fields}
    for usual in _USUAL:
        is_other_than_chat = usual[0] in _CHATS and not _is_chat(
            fields.get(names.get(usual[0], ""))
        )
        if all(name in names for name in usual) and not is_other_than_chat:
            return [names[name] for name in usual]
    texts = [
        name
        for name, value in fields.items()
        if (value is None or _holds_text(value)) and not _METADATA.fullmatch(name.lower())
    ]
    if len(texts) > 1:  # A number may be a string too, as "4,5" is.
        texts = [name for name in texts if not _NUMBER.fullmatch(str(fields[name]))]
    if len(texts) == 1:
        return texts
    raise InputError(
        f"it is not clear which column of {place} holds the text: it has "
        f"{listing(map(repr, fields), 20)}. Name one with --column, or two for a pair."
    )


def _holds_text(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(each, str | Mapping | list) for each in value)
    return isinstance(value, str | Mapping)


def _line(place: str, fields: dict[str, Any], columns: list[str]) -> Line:
    values = [fields.pop(name) for name in columns]
    if _is_chat(values[0]) and all(map(_is_chat, values[1:])):
        return Line(place, chat=[_turn(turn) for chat in values for turn in chat], labels=fields)
    for name, value in zip(columns, values, strict=True):
        if not isinstance(value, str | None):
            raise InputError(
                f"{name!r} in {place} holds {type(value).__name__}, not text or a chat. "
                "Name the column of the text with --column."
            )
    text = values[0] or ""
    second = values[1] if len(values) > 1 else None
    if tuple(name.lower() for name in columns) in _COMPLETIONS:
        return Line(place, text, completion=second or "", labels=fields)
    return Line(place, text, pair=second, labels=fields)


def _is_chat(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(turn, Mapping) and ("role" in turn or "from" in turn) for turn in value)
    )


def _turn(turn: Mapping[str, Any]) -> dict[str, Any]:
    """In transformers' form, from OpenAI's or ShareGPT's."""
    role = str(turn.get("role", turn.get("from")))
    content = turn.get("content", turn.get("value")) or ""
    if isinstance(content, list):
        parts = (part.get("text") if isinstance(part, Mapping) else part for part in content)
        content = "".join(str(part) for part in parts if part)
    others = {key: value for key, value in turn.items() if value is not None}
    return others | {"role": _SHAREGPT_ROLES.get(role, role), "content": str(content)}
