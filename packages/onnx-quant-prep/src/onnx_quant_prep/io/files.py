"""Reading the user's text files and settings."""

import hashlib
import json
import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from onnx_quant_prep.errors import InputError, first_line

PathLike = str | os.PathLike[str]
_LARGEST_DOCUMENT = 256 * 2**20
_LFS_POINTER = b"version https://git-lfs"
# Unlike pathlib's, these answer no for a path in a closed folder. Opening it then says why.
exists = os.path.exists
is_file = os.path.isfile
is_folder = os.path.isdir


@contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {what}: {error.strerror or error}.") from error


def first_bytes(path: Path) -> bytes:
    """Nothing if the file cannot be read, which its reader then reports."""
    if not is_file(path) or not os.access(path, os.R_OK):
        return b""
    with path.open("rb") as file:
        return file.read(64)


def refuse_pointer(path: Path, wanted: str) -> None:
    """A clone of a model's repository has these in place of its large files."""
    if first_bytes(path).startswith(_LFS_POINTER):
        raise InputError(
            f"{path} is a Git LFS pointer, not {wanted}. Run `git lfs pull` to fetch the file."
        )


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and with any line ends."""
    encoding = json.detect_encoding(first_bytes(path))
    try:
        with reading(str(path)), path.open(encoding=encoding) as file:
            yield file
    except UnicodeError as error:
        raise InputError(
            f"{path} is not Unicode text. If it is text, save it with the encoding UTF-8."
        ) from error


def read_document(path: Path, *, toml: bool = False) -> Any:
    with open_text(path) as file:
        if path.stat().st_size > _LARGEST_DOCUMENT:
            raise InputError(f"{path} is larger than 256 MB, which is the limit for a document.")
        text = file.read()
    try:
        return tomllib.loads(text) if toml else json.loads(text, object_pairs_hook=_no_repeats)
    except (ValueError, RecursionError) as error:
        language = "TOML" if toml else "JSON"
        raise InputError(f"{path} is not valid {language}: {first_line(error)}.") from error


def read_settings(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """A JSON config of a model folder. One that is `optional` and absent has no settings."""
    if optional and not os.path.lexists(path):
        return {}
    refuse_pointer(path, "a config")
    if not isinstance(settings := read_document(path), dict):
        raise InputError(f"{path} is not a config: it must hold one JSON object.")
    return settings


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


def file_digest(path: Path) -> str:
    with reading(str(path)), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
