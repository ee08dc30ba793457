"""Telling what kind of samples the user gave, and reading any kind as tables of named arrays."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from onnx_quant_prep.data import arrays, tables, tensor_sets
from onnx_quant_prep.data.arrays import UNNAMED, Column, MemoryArray
from onnx_quant_prep.data.batching import Padding, Table
from onnx_quant_prep.data.folders import find_files
from onnx_quant_prep.data.images import ImageEncoder
from onnx_quant_prep.data.records import KNOWN_COLUMNS, to_lines
from onnx_quant_prep.data.signature import TensorSpec
from onnx_quant_prep.data.sound import SoundEncoder
from onnx_quant_prep.data.text import TextEncoder, plain_text
from onnx_quant_prep.errors import InputError, listing
from onnx_quant_prep.io.files import PathLike, is_folder, refuse_pointer
from onnx_quant_prep.model import Array


class DataReader(Protocol):
    """ONNX Runtime's `CalibrationDataReader`."""

    def get_next(self) -> Mapping[str, Any] | None: ...


Data = str | os.PathLike[str] | Mapping[str, Any] | Array | Iterable[Any] | DataReader

_FILE_NAMES = {
    "tokenizer": ("tokenizer.json",),
    "preprocessor_config": ("preprocessor_config.json", "processor_config.json"),
}


@dataclass(frozen=True)
class Preprocessing:
    """How text, images and sound become feeds. By default, the files are in the model's folder.

    `columns` hold the text of a table. With `prompts_only`, answers in the samples are left out.
    """

    tokenizer: PathLike | None = None
    preprocessor_config: PathLike | None = None
    model_folder: Path | None = None
    columns: tuple[str, ...] = ()
    prompts_only: bool = False

    def find(self, option: str, samples: str) -> Path:
        given = getattr(self, option)
        names = _FILE_NAMES[option]
        if given is not None and not is_folder(given):
            return Path(given)
        folder = self.model_folder if given is None else Path(given)
        for name in names:
            if folder is not None and os.path.lexists(folder / name):
                return folder / name
        where = "beside the model" if given is None else f"in {folder}"
        raise InputError(
            f"{samples} need a {names[0]}, and there is none {where}. "
            f"Name it with --{option.replace('_', '-')}."
        )


class Source:
    """The samples as `tables`, which can be read once.

    `batched` tells that each table is a ready batch, and not just some rows. `notes` is complete
    once the tables are read. For a model with state, text and images need not give the inputs
    that are `made_later`, and `longest_line` limits the tokens of a line. `token_limit` is the
    lower of that and the model's own limit, if the samples are text.
    """

    def __init__(
        self,
        data: Data,
        specs: Mapping[str, TensorSpec],
        preprocessing: Preprocessing,
        *,
        labels: bool,
        made_later: Collection[str] = (),
        longest_line: int | None = None,
    ) -> None:
        self._specs = specs
        self._preprocessing = preprocessing
        self._encoded = {name: spec for name, spec in specs.items() if name not in made_later}
        self._labels = labels
        self._longest_line = longest_line
        self._takes_text = all(spec.dtype.kind != "f" for spec in self._encoded.values())
        self._is_text = False
        self.batched = False
        self.padding: Padding | None = None
        self.token_limit: int | None = None
        self.notes: list[str] = []
        is_path = isinstance(data, str | os.PathLike)
        self.tables = self._files(data) if is_path else self._objects(data)  # type: ignore[arg-type]
        if preprocessing.columns and not self._is_text:
            raise InputError("these samples are not a table of text, so leave --column out.")

    def _files(self, data: PathLike) -> Iterable[Table]:
        found = find_files(data, takes_text=self._takes_text)
        if found.passed_over:
            self.notes.append(
                f"The samples are the {found.kind} in {os.fspath(data)}. "
                f"Other files there were passed over: {listing(found.passed_over)}."
            )
        labels = {path: os.fspath(data if path == Path(data) else path) for path in found.files}
        if found.kind == "text":
            known = KNOWN_COLUMNS | {name.lower() for name in self._preprocessing.columns}
            readers = (tables.read_records(path, label, known) for path, label in labels.items())
            return self._text(chain.from_iterable(readers))
        if found.kind in ("images", "recordings"):
            path = self._preprocessing.find("preprocessor_config", found.kind)
            encoder = (ImageEncoder if found.kind == "images" else SoundEncoder)(
                path, self._encoded
            )
            return self._media(encoder, found.files, Path(data))
        if found.kind == "arrays":
            return _array_tables(labels)
        self.batched = True
        sets = tensor_sets.by_set(found.files).items()
        return (Table(str(set_), tensor_sets.read_set(files, self._specs)) for set_, files in sets)

    def _objects(self, data: Any) -> Iterable[Table]:
        tokenizes = all(spec.dtype.kind in "biu" for spec in self._encoded.values())
        if hasattr(data, "to_dict") and hasattr(data, "columns") and self._takes_text:
            data = data.to_dict("list")  # A pandas DataFrame.
        if isinstance(data, Mapping):
            if not self._is_record({name: _first(values) for name, values in data.items()}):
                return [_table(data, "the data")]
            data = _records(data)
        elif hasattr(data, "__array__") and not (tokenizes and isinstance(_first(data), str)):
            return [_table(data, "the data")]
        items = _items(data)
        head = list(islice(items, 1))
        numbered = ((f"item {n} of the data", item) for n, item in enumerate(chain(head, items)))
        if head and (isinstance(head[0], str) or self._is_record(head[0])):
            return self._text(numbered)
        self.batched = True
        return (_table(item, place) for place, item in numbered)

    def _is_record(self, item: Any) -> bool:
        """Whether the item is text in some structure, and not a feed."""
        if not self._takes_text or not isinstance(item, Mapping | list | tuple):
            return False
        if isinstance(item, Mapping) and not self._specs.keys().isdisjoint(item):
            return False
        parts = item.values() if isinstance(item, Mapping) else item
        return any(isinstance(_first(part), str | Mapping) for part in parts)

    def _text(self, records: Iterable[tables.Record]) -> Iterator[Table]:
        self._is_text = True
        lines = to_lines(records, self._preprocessing.columns)
        if self._preprocessing.prompts_only:
            lines = (line.without_answer() for line in lines)
        if [spec.dtype.kind for spec in self._specs.values()] == ["O"]:  # It has its own tokenizer.
            (name,) = self._specs
            return (self._row({name: np.array([plain_text(s)])}, s.labels, s.place) for s in lines)
        path = self._preprocessing.find("tokenizer", "samples of text")
        encoder = TextEncoder(path, self._encoded, self._longest_line)
        self.padding = encoder.padding
        self.token_limit = encoder.limit

        def encoded() -> Iterator[Table]:
            for line in lines:
                yield self._row(encoder.encode(line), line.labels, line.place)
            self.notes += encoder.notes

        return encoded()

    def _media(
        self, encoder: ImageEncoder | SoundEncoder, files: list[Path], root: Path
    ) -> Iterator[Table]:
        for file in files:
            labels = {"file": file.relative_to(root).as_posix()}
            yield self._row(encoder.encode(file), labels, str(file))
        self.notes += encoder.notes

    def _row(self, feed: dict[str, Array], labels: Mapping[str, Any], place: str) -> Table:
        kept = {key: [value] for key, value in labels.items()} if self._labels else {}
        return _table({**kept, **feed}, place)


def _first(values: Any) -> Any:
    """The first item of a list or an array. Any other value stands for itself."""
    if isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0:
        return next(iter(values), None)
    return values


def _records(columns: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    lengths = {len(each) if hasattr(each, "__len__") else None for each in columns.values()}
    if len(lengths) > 1 or any(isinstance(each, str) for each in columns.values()):
        raise InputError("the columns of the data are not lists of one length.")
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _array_tables(labels: Mapping[Path, str]) -> Iterator[Table]:
    for path, label in labels.items():
        refuse_pointer(path, "a NumPy file")
        with arrays.open_columns(path, label) as columns:
            yield Table(label, columns, is_sequence=True)


def _items(data: Any) -> Iterator[Any]:
    if hasattr(data, "get_next"):
        while (item := data.get_next()) is not None:
            yield item
    elif isinstance(data, Iterable) and not isinstance(data, bytes):
        yield from data
    else:
        raise InputError(
            f"samples cannot be read from {type(data).__name__}. Pass a path, a dict of arrays, "
            "an iterable of strings or of dicts, or a CalibrationDataReader."
        )


def _table(item: Any, label: str) -> Table:
    columns: dict[str, Column]
    if isinstance(item, Mapping):
        columns = {name: MemoryArray(value, f"{name!r} in {label}") for name, value in item.items()}
    elif hasattr(item, "__array__"):
        columns = {UNNAMED: MemoryArray(item, label)}
    else:
        raise InputError(f"{label} is {type(item).__name__}, not a dict keyed by input name.")
    return Table(label, columns)
