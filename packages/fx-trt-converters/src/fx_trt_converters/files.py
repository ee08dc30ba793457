"""Writes a file whole or not at all, opens zip archives, and reads tensors from raw bytes."""

from __future__ import annotations

import os
import secrets
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import torch

from .errors import FormatError, FxTrtError, InputError


@contextmanager
def atomic(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    target = Path(path)
    require_writable(target)
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def require_writable(target: Path) -> None:
    if target.is_dir():
        raise InputError(f"Cannot write {target}: it is a folder. Give the name of a file.")
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {target}: there is no folder {target.parent}.")


@contextmanager
def open_archive(path: str | os.PathLike[str], verb: str, writer: str) -> Iterator[zipfile.ZipFile]:
    """Open a zip that `writer` should have written. Damage met in the block is a `FormatError`."""
    # Once the file is open, an `OSError` comes from a damaged offset or a damaged compression.
    with Path(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield archive
        except FormatError as error:
            raise FormatError(f"Cannot {verb} {path}. {error}") from None
        except (FxTrtError, MemoryError):
            raise
        except Exception as error:
            raise FormatError(
                f"Cannot {verb} {path}. It is damaged, or {writer} did not write it "
                f"({type(error).__name__}: {str(error)[:300]})."
            ) from error


def tensor_from(data: bytes, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)


def bytes_of(tensor: torch.Tensor) -> bytes:
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes() if dense.numel() else b""
