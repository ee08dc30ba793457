"""Reading settings files, and writing results all at once or not at all."""

import codecs
import json
import os
import tomllib
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from onnx_quant_prep.errors import InputError, first_line

PathLike = str | os.PathLike[str]
_LARGEST_DOCUMENT = 256 * 2**20


def read_document(path: Path, *, toml: bool = False) -> Any:
    """Parse JSON or TOML as editors save it: UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        if path.stat().st_size > _LARGEST_DOCUMENT:
            raise InputError(f"{path} is larger than 256 MB, so it is no config or recipe.")
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        return tomllib.loads(text) if toml else json.loads(text, object_pairs_hook=_no_repeats)
    except (ValueError, RecursionError) as error:
        language = "TOML" if toml else "JSON"
        raise InputError(f"{path} is not valid {language}: {first_line(error)}.") from error


def check_version(found: object, known: int, label: object) -> None:
    text = str(found).strip()
    if text != str(known):
        remedy = (
            "Upgrade onnx-quant-prep"
            if text.isdecimal() and text.strip("0")
            else f"Set it to {known}"
        )
        raise InputError(
            f"{label} has version {found!r}, and this release reads {known}. {remedy}."
        )


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice")
        result[key] = value
    return result


def check_destinations(paths: Iterable[PathLike | None], inputs: Iterable[Path]) -> None:
    """Refuse, before any work, what could not be written or would overwrite an input."""
    protected, seen = [path for path in inputs if path.exists()], set[Path]()
    for path in (Path(each) for each in paths if each is not None):
        if path.exists() and not path.is_file():
            raise InputError(f"cannot write {path}: it is a folder or a device. Name a file.")
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {path.parent}.")
        if not os.access(path.parent, os.W_OK):
            raise InputError(f"cannot write {path}: the folder {path.parent} is read-only.")
        if path.exists() and any(path.samefile(each) for each in protected):
            raise InputError(f"{path} is an input and would be overwritten. Choose another name.")
        if path.resolve() in seen:
            raise InputError(f"{path} is named for two results. Give each its own file.")
        seen.add(path.resolve())


class Transaction:
    """Files written under temporary names, to be renamed together."""

    def __init__(self) -> None:
        self.pending: dict[Path, Path] = {}

    def open(self, path: Path) -> BinaryIO:
        self.pending[path] = path.with_name(f".{uuid.uuid4().hex}.part")
        return self.pending[path].open("xb")

    def write(self, path: Path, content: bytes) -> None:
        with self.open(path) as file:
            file.write(content)


@contextmanager
def transaction() -> Iterator[Transaction]:
    files = Transaction()
    try:
        yield files
        for path, temporary in files.pending.items():
            temporary.replace(path)
    except OSError as error:
        names = ", ".join(map(str, files.pending))
        raise InputError(f"cannot write {names}: {error.strerror}.") from error
    finally:
        for temporary in files.pending.values():
            temporary.unlink(missing_ok=True)
