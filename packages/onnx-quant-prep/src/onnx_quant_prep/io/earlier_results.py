"""A file that the user names for a result is replaced only if it is an earlier one, unedited.

Such a file has no manifest beside it. It ends in a seal instead: the digest of all its other bytes.
"""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from onnx_quant_prep.errors import InputError
from onnx_quant_prep.io.files import PathLike, exists, file_digest, reading

_DIGITS = 64
_MARK = "onnx-quant-prep sha256:"
BLANK_SEAL = _MARK + "0" * _DIGITS
_SEAL = re.compile(f"{_MARK}([0-9a-f]{{{_DIGITS}}})".encode())
_TAIL_BYTES = 512
_CHUNK_BYTES = 2**20


def sealed(pieces: Sequence[bytes | memoryview]) -> list[bytes | memoryview]:
    """The pieces of a file, with the digest in place of the blank seal that the last one holds."""
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    before, _, after = bytes(pieces[-1]).rpartition(BLANK_SEAL.encode())
    return [*pieces[:-1], before + (_MARK + digest.hexdigest()).encode() + after]


def is_sealed(path: Path) -> bool:
    tail = _tail(path)
    if (seal := _SEAL.search(tail)) is None:
        return False
    digest = hashlib.sha256()
    left = path.stat().st_size - len(tail)
    with path.open("rb") as file:
        while chunk := file.read(min(left, _CHUNK_BYTES)):
            digest.update(chunk)
            left -= len(chunk)
    digest.update(tail.replace(seal[0], BLANK_SEAL.encode()))
    return digest.hexdigest().encode() == seal[1]


def is_sealed_data(path: Path) -> bool:
    """The digest of a data file stands in its model, just before the seal."""
    model = path.with_name(path.name.removesuffix("_data"))
    return exists(model) and is_sealed(model) and file_digest(path).encode() in _tail(model)


def require_replaceable(path: PathLike | None, is_ours: Callable[[Path], bool] = is_sealed) -> None:
    """An empty file, as `tempfile` makes one, has nothing to lose."""
    if path is None or not exists(path):
        return
    with reading(os.fspath(path)):
        if Path(path).stat().st_size and not is_ours(Path(path)):
            raise InputError(
                f"{os.fspath(path)} would be overwritten, and onnx-quant-prep did not write it as "
                "it is now. Move it away, or choose another name."
            )


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        return file.read()
